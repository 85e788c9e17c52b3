"""Compare the command's wall time with LIBSVM's tools and with a scikit-learn script.

python benchmarks/command.py
"""

import shutil
import subprocess
import sys
import tempfile
import timeit

from sklearn.datasets import dump_svmlight_file, make_classification

LOAD_CODE = (
    "import joblib; from sklearn import datasets, svm; X, y = datasets.load_svmlight_file('data')"
)
FIT_CODE = "joblib.dump(svm.{}.fit(X.toarray(), y), 'script')"
PREDICT_CODE = "joblib.load('script').predict(X.toarray()).tofile('out', '\\n')"
PEERS = {
    "rbf": ("SVC(gamma=0.05)", "svm-train -g 0.05 data tool", "svm-predict data tool out"),
    "linear": ("LinearSVC()", "liblinear-train -s 2 data tool", "liblinear-predict data tool out"),
}


def time_command(directory, *command):
    if not shutil.which(command[0]):
        return "absent"

    def run_command():
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    return f"{min(timeit.repeat(run_command, number=1, repeat=2)):.2f} s"


def compare_commands(kernel, n_rows, directory):
    X, y = make_classification(n_rows, 20, n_informative=12, random_state=0)
    dump_svmlight_file(X.round(4), y, f"{directory}/data", zero_based=False)
    estimator, *tool_commands = PEERS[kernel]
    fixed_options = f"--kernel {kernel} -C 1 --no-scale" + " --gamma 0.05" * (kernel == "rbf")
    commands = f"train data -o model {fixed_options}", "predict model data -o out"
    scripts = FIT_CODE.format(estimator), PREDICT_CODE
    for command, script, tool_command in zip(commands, scripts, tool_commands, strict=True):
        script_time = time_command(directory, sys.executable, "-c", f"{LOAD_CODE}; {script}")
        print(
            f"{kernel}, {n_rows:,} rows, {command.split()[0]}:",
            time_command(directory, sys.executable, "-m", "widemargin", *command.split()),
            f"script {script_time}",
            f"{tool_command.split()[0]} {time_command(directory, *tool_command.split())}",
            sep="  ",
            flush=True,
        )


if __name__ == "__main__":
    for kernel, n_rows in ("rbf", 200), ("rbf", 30_000), ("linear", 500_000):
        with tempfile.TemporaryDirectory() as directory:
            compare_commands(kernel, n_rows, directory)
