"""Time every feature at small and large sizes on synthetic data, against scikit-learn and intelex.

    python benchmarks/matrix.py [--only WORD ...] [--peers FILE] [--avx2]

Each case overrides a few settings of `BASE_CASE`. Each library runs in a separate process, and the
best of several runs is reported. `--peers` caches the other libraries' times in a file.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from joblib.externals.loky import get_reusable_executor
from scipy import sparse
from sklearn.datasets import make_classification, make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize, scale

BASE_CASE = {"model": "SVC", "rows": 5000, "features": 20, "classes": 2, "form": "float64"}
KERNEL_MODELS = "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"
LINEAR_MODELS = "LinearSVC", "LinearSVR"
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2",
}


def expand_grid(**axes):
    cases = [{}]
    for name, values in axes.items():
        cases = [case | {name: value} for case in cases for value in values]
    return cases


CASES = [
    *expand_grid(model=KERNEL_MODELS + LINEAR_MODELS, rows=[100, 1000, 10_000]),
    *expand_grid(model=["SVC", "SVR"], kernel=["linear", "poly", "sigmoid"], rows=[100, 5000]),
    *expand_grid(kernel=["precomputed", "callable"], rows=[100, 3000]),
    *expand_grid(model=["SVC", "LinearSVC"], form=["float32", "sparse", "frame"], rows=[100, 5000]),
    *expand_grid(model=["SVC", "LinearSVC"], form=["weighted", "fortran"]),
    *expand_grid(model=["SVC", "LinearSVC"], classes=[3], rows=[150]),
    *expand_grid(model=["SVC", "LinearSVC"], classes=[10, 50, 200]),
    *expand_grid(model=["SVC", "LinearSVC"], features=[2, 200, 2000], rows=[3000]),
    *expand_grid(model=["SVC", "LinearSVC"], features=[100_000], rows=[100]),
    *expand_grid(model=["SVC", "LinearSVC"], features=[100_000], form=["text"], rows=[100, 5000]),
    *expand_grid(model=["LinearSVC"], features=[100_000], form=["text"], classes=[20]),
    *expand_grid(rows=[300, 30_000]),
    *expand_grid(rows=[200_000], features=[5]),
    *expand_grid(model=LINEAR_MODELS, rows=[200_000]),
    *expand_grid(model=["LinearSVC"], penalty=["l1"], rows=[100, 20_000]),
    *expand_grid(
        model=["LinearSVC"], multi_class=["crammer_singer"], classes=[5], rows=[150, 5000]
    ),
    *expand_grid(C=[0.01, 1000]),
    *expand_grid(gamma=[0.001, 1.0]),
    *expand_grid(probability=[True], classes=[2, 10], rows=[100, 5000]),
    *expand_grid(n_jobs=[1], features=[20, 500]),
    *expand_grid(grid=[True], rows=[300, 5000]),
]


def format_case_name(case):
    return " ".join(f"{name}={value}" for name, value in case.items()).removeprefix("model=")


def generate_data(model, rows, features, classes, form):
    n_rows, rng = rows + min(rows, 5000), np.random.default_rng(1)
    if form == "text":
        y = rng.integers(classes, size=n_rows)
        words = (
            rng.zipf(1.2, (n_rows, 100)) + y[:, None] * (rng.random((n_rows, 100)) < 0.1)
        ) % features
        coordinates = np.arange(n_rows).repeat(100), words.ravel()
        X = normalize(sparse.csr_matrix((np.ones(words.size), coordinates), (n_rows, features)))
    elif "SVR" in model:
        X, y = map(scale, make_friedman1(n_rows, features, noise=1, random_state=1))
    else:
        shape = {"n_informative": min(features, 12), "n_redundant": 0, "n_classes": classes}
        X, y = make_classification(n_rows, features, **shape, class_sep=1.5, random_state=1)
        X = scale(X)
    converters = {
        "float32": lambda X: X.astype(np.float32),
        "fortran": np.asfortranarray,
        "frame": lambda X: pd.DataFrame(X).add_prefix("c"),
        "sparse": lambda X: sparse.csr_matrix(X * (abs(X) > 1)),
    }
    convert = converters.get(form, lambda X: X)
    return (
        convert(X[:rows]),
        y[:rows],
        convert(X[rows:]),
        rng.uniform(0.2, 2, rows) if form == "weighted" else None,
    )


def compute_quadratic_kernel(A, B):
    return (A @ B.T / A.shape[1] + 1) ** 2


def measure_best_time(function):
    seconds = []
    while len(seconds) < 200 and sum(seconds) < (0.3 if len(seconds) > 2 else 2):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def measure_case(module_name, case):
    options = BASE_CASE | case
    spec = {name: options.pop(name) for name in BASE_CASE}
    X, y, X_test, weights = generate_data(**spec)
    library, is_grid = importlib.import_module(module_name), options.pop("grid", False)
    if not hasattr(library, spec["model"]):
        return {}
    if options.get("kernel") == "precomputed":
        X, X_test = compute_quadratic_kernel(X, X), compute_quadratic_kernel(X_test, X)
    options |= {"kernel": compute_quadratic_kernel} if options.get("kernel") == "callable" else {}
    model = getattr(library, spec["model"])()
    options |= {"cache_size": 4000} if module_name != "widemargin" else {}
    model.set_params(**{name: options[name] for name in options if name in model.get_params()})
    if is_grid:
        model = GridSearchCV(model, {"C": [0.3, 3, 30], "gamma": [0.02, 0.1]}, n_jobs=-1)
    if module_name == "widemargin" or is_grid:  # warm up the JIT and the worker pool
        model.fit(X, y, sample_weight=weights).predict(X_test)
    times = {"fit": measure_best_time(lambda: model.fit(X, y, sample_weight=weights))}
    for name in "predict", "decision_function", "predict_proba":
        if hasattr(model, name):
            times[name] = measure_best_time(lambda name=name: getattr(model, name)(X_test))
    return times


def measure_cases(module_name, cases):
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"
    times = {format_case_name(case): measure_case(module_name, case) for case in cases}
    get_reusable_executor().shutdown()  # stop the grid search's worker processes
    return times


def measure_in_subprocess(module_name, cases):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_cases, module_name, cases).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the case names")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--avx2", action="store_true", help="compile without AVX-512")
    options = parser.parse_args()
    cases = [
        case for case in CASES if any(word in f"{format_case_name(case)} " for word in options.only)
    ]
    peers = (
        json.loads(options.peers.read_text()) if options.peers and options.peers.exists() else {}
    )
    for module_name in ["sklearn.svm"] + ["sklearnex.svm"] * bool(
        importlib.util.find_spec("sklearnex")
    ):
        cached_times = peers.setdefault(module_name, {})
        if missing := [case for case in cases if format_case_name(case) not in cached_times]:
            cached_times |= measure_in_subprocess(module_name, missing)
    if options.peers:
        options.peers.write_text(json.dumps(peers))
    os.environ.update(AVX2_ENVIRONMENT if options.avx2 else {})
    print("Our milliseconds, then our speed-up over scikit-learn and over the fastest peer.")
    print(f"{'':<56}{'fit':>22}{'predict':>22}{'decision_function':>22}{'predict_proba':>22}")
    for name, step_times in measure_in_subprocess("widemargin", cases).items():
        line = f"{name:<56}"
        for step, seconds in step_times.items():
            peer_seconds = [
                peer_times[name][step] for peer_times in peers.values() if step in peer_times[name]
            ]
            misses_target = peer_seconds[0] < seconds or (
                step == "fit" and peer_seconds[0] > 0.1 and min(peer_seconds) < 2 * seconds
            )
            speedups = peer_seconds[0] / seconds, min(peer_seconds) / seconds
            line += f"{1e3 * seconds:9.2f}{speedups[0]:6.1f}{speedups[1]:6.1f}"
            line += "!" if misses_target else " "
        print(line)


if __name__ == "__main__":
    main()
