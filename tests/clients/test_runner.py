"""A program sees what it would under plain `python`, except for the classes in `sklearn.svm`."""

import multiprocessing
import py_compile
import subprocess
import sys
import zipapp

import pytest

RUNNER = ["-m", "widemargin.run"]

INTROSPECTION_SCRIPT = """
import atexit, os, sys

def print_main_module():
    print(vars(sys.modules["__main__"]) is globals())

atexit.register(print_main_module)
print(sorted(globals()), globals().get("__file__"), __name__, __package__, type(__builtins__))
print(__spec__ and __spec__.name, type(__loader__), sys._getframe().f_code.co_filename)
print(sys.argv, sys.path, hash(tuple(sorted(map(hash, os.environ.items())))))
print({"numpy", "joblib", "sklearn", "numba", "multiprocessing", "argparse"} & set(sys.modules))
sys.exit(7)
"""

WORKER_MODULE = """
from sklearn.svm import SVC

messages = []

def record_message(message):
    messages.append(message)

def get_package():
    return SVC.__module__.partition(".")[0], *messages
"""

MULTIPROCESSING_SCRIPT = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import worker

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    context.set_forkserver_preload(["__main__", "worker"])
    with ProcessPoolExecutor(1, context) as executor:
        print(*worker.get_package(), *executor.submit(worker.get_package).result())
"""

JOBLIB_SCRIPT = """
import sys
import joblib
import worker

options = {"initializer": worker.record_message, "initargs": sys.argv[1:]} if sys.argv[1:] else {}
print(*joblib.Parallel(2, **options)([joblib.delayed(worker.get_package)()])[0])
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    (tmp_path / "worker.py").write_text(WORKER_MODULE)
    return tmp_path


@pytest.fixture
def run_python(project_directory):
    def run_process(*arguments):
        command = [sys.executable, *arguments]
        process = subprocess.run(
            command, cwd=project_directory, capture_output=True, text=True, timeout=120
        )
        return process.returncode, process.stdout, process.stderr

    return run_process


@pytest.mark.parametrize("flags", [[], ["-P"]], ids=["default", "safe_path"])
@pytest.mark.parametrize(
    "program",
    [
        ["app/__main__.py"],
        ["./app/../app/__main__.py"],
        ["app"],
        ["app.pyz"],
        ["app.pyc"],
        ["-c", INTROSPECTION_SCRIPT],
    ],
    ids=lambda program: program[0],
)
def test_program_state_matches_plain_python(project_directory, run_python, flags, program):
    (package := project_directory / "app").mkdir()
    (package / "__main__.py").write_text(INTROSPECTION_SCRIPT)
    zipapp.create_archive(package)
    py_compile.compile(package / "__main__.py", project_directory / "app.pyc")
    arguments = [*program, "-m", "--", "--help"]
    expected = run_python(*flags, *arguments)
    assert expected[0] == 7
    assert run_python(*flags, *RUNNER, *arguments) == expected


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]], ids=" ".join)
@pytest.mark.parametrize(
    "source",
    [
        INTROSPECTION_SCRIPT,
        "def fail():\n    1 / 0\nfail()",
        "raise KeyboardInterrupt",
        "import sys\nsys.excepthook = lambda *info: print(info[2].tb_lineno)\n1 / 0",
        "def unfinished(",
    ],
    ids=["exit", "exception", "interrupt", "excepthook", "syntax_error"],
)
def test_output_and_exit_status_match_plain_python(project_directory, run_python, program, source):
    (project_directory / "script.py").write_text(source)
    expected = run_python(*program)
    assert expected[0] != 0
    assert run_python(*RUNNER, *program) == expected


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--unknown"], ["missing.py"]], ids=str)
def test_invalid_arguments_print_usage(run_python, arguments):
    status, _, stderr = run_python(*RUNNER, *arguments)
    assert status == 2
    assert stderr.startswith("usage: python -m widemargin.run")


@pytest.mark.parametrize(
    "first_import", ["sklearn.calibration", "widemargin.formats.exporters.scikit_learn"]
)
def test_indirect_import_of_sklearn_svm_is_patched(run_python, first_import):
    source = (
        f"import {first_import}, sklearn.svm as svm, widemargin\n"
        "print(svm.SVC is widemargin.SVC, type(svm.__loader__).__name__)\n"
        "print(type(widemargin.patching.get_originals()['SVC']()).__module__)"
    )
    expected = "True SourceFileLoader\nsklearn.svm._classes\n"
    assert run_python(*RUNNER, "-c", source) == (0, expected, "")


@pytest.mark.parametrize(
    "start_method", sorted(set(multiprocessing.get_all_start_methods()) - {"fork"})
)
def test_multiprocessing_children_are_patched(project_directory, run_python, start_method):
    (project_directory / "script.py").write_text(MULTIPROCESSING_SCRIPT)
    assert run_python(*RUNNER, "script.py", start_method) == (0, "widemargin widemargin\n", "")


@pytest.mark.parametrize("initargs", [[], ["initialized"]], ids=["default", "user_initializer"])
def test_joblib_workers_are_patched(project_directory, run_python, initargs):
    if initargs:
        pytest.importorskip("joblib", minversion="1.5")  # the first to accept an initializer
    (project_directory / "script.py").write_text(JOBLIB_SCRIPT)
    expected = " ".join(["widemargin", *initargs]) + "\n"
    assert run_python(*RUNNER, "script.py", *initargs) == (0, expected, "")
