"""Time widemargin against scikit-learn and, if it is installed, scikit-learn-intelex.

    python benchmarks/compare.py SUITE [--data DIRECTORY] [--only NAME ...] [--seed N]

The suite "drawn" is generated from the seed, and the others are defined in workloads.toml.

Each library runs in a separate process, after a warm-up. The best of up to five runs is reported.
"""

import argparse
import importlib
import importlib.util
import multiprocessing
import time
import warnings

import numpy as np
from datasets import WORKLOADS, prepare_workload
from random_workloads import draw_workloads
from scipy.stats import gmean
from sklearn.metrics import pairwise_distances
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

# LIBLINEAR's tol has a different meaning, so LIBLINEAR runs at the loosest tol that brings its
# objective within this relative tolerance of widemargin's.
OBJECTIVE_TOLERANCE = 1e-4


def measure_best_time(function):
    seconds = []
    while len(seconds) < 5 and sum(seconds) < 2:
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), result


def compute_objective(model, X, y):
    """Return the primal objective of a linear model with a penalised intercept."""
    weights = np.c_[np.atleast_2d(model.coef_), model.intercept_]
    scores = X @ weights[:, :-1].T + weights[:, -1]
    if hasattr(model, "classes_"):
        violations = 1 - scores * np.where(y[:, None] == model.classes_[-len(weights) :], 1, -1)
    else:
        violations = abs(scores - y[:, None]) - model.epsilon
    loss = np.sum(violations.clip(0) ** (2 if "squared" in model.loss else 1))
    is_l1 = getattr(model, "penalty", "") == "l1"
    return (abs(weights).sum() if is_l1 else np.sum(weights**2) / 2) + model.C * loss


def make_precomputed_pipeline(SVC, X, kernel, gamma, C):
    def compute_kernel(rows):
        if kernel == "exponential":
            return np.exp(-gamma * pairwise_distances(rows, X, n_jobs=-1))
        return pairwise_kernels(rows, X, kernel, gamma=gamma, n_jobs=-1)

    return make_pipeline(FunctionTransformer(compute_kernel), SVC(kernel="precomputed", C=C))


def measure_workload(suite, workload, data_directory, module_name, dtype, extra_params):
    warnings.simplefilter("ignore")
    library, params = importlib.import_module(module_name), workload["params"]
    X, y, X_test, y_test = prepare_workload(workload, data_directory)
    X, X_test = X.astype(dtype, copy=False), X_test.astype(dtype, copy=False)
    if suite == "precomputed" and module_name != "widemargin":
        model = make_precomputed_pipeline(library.SVC, X, **params)
    elif suite != "tuning":
        model = getattr(library, workload["estimator"])(**params, **extra_params)
    elif module_name == "widemargin":
        model = library.SVCCV(Cs=params["C"], gammas=params["gamma"])
    else:
        model = GridSearchCV(library.SVC(), params, n_jobs=-1)
    # widemargin compiles additional functions for large inputs.
    warm_up_rows = 100_000 if module_name == "widemargin" else 500
    if suite != "precomputed" or module_name == "widemargin":
        model.fit(X[:warm_up_rows], y[:warm_up_rows]).predict(X_test[:warm_up_rows])
    fit_seconds, _ = measure_best_time(lambda: model.fit(X, y))
    predict_seconds, predictions = measure_best_time(lambda: model.predict(X_test))
    score = model.score(X_test, y_test) if hasattr(model, "score") else np.mean(predictions > 0)
    objective = compute_objective(model, X, y) if suite == "linear" else None
    return {"fit": fit_seconds, "predict": predict_seconds, "score": score, "objective": objective}


def measure_in_subprocess(timeout, *arguments):
    """Return the result of `measure_workload`, or None after `timeout` seconds."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(measure_workload, arguments).get(timeout)
        except multiprocessing.TimeoutError:
            return None


def measure_peers(suite, workload, measure_library, widemargin_result):
    if suite == "linear":
        params = workload["params"]
        duals = (
            [False] if params.get("penalty") else [True, False][: 1 + ("squared" in params["loss"])]
        )
        for dual in duals:
            for tol in np.logspace(0, -6, 7):
                result = measure_library(
                    "sklearn.svm", float, {"dual": dual, "tol": tol, "max_iter": 10**6}
                )
                if not result or result["objective"] <= widemargin_result["objective"] * (
                    1 + OBJECTIVE_TOLERANCE
                ):
                    yield f"LIBLINEAR dual={dual} tol={tol:g}", result
                    break
        return
    cache_params = {"cache_size": 4000}
    yield "scikit-learn", measure_library("sklearn.svm", float, cache_params)
    has_intelex = suite != "precomputed" and workload["estimator"] != "OneClassSVM"
    if has_intelex and importlib.util.find_spec("sklearnex"):
        for dtype in "float32", "float64":
            yield f"intelex {dtype}", measure_library("sklearnex.svm", dtype, cache_params)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["drawn", *(set(WORKLOADS) - {"openml", "sources"})])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", help="a directory of .npz files; by default, OpenML")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--limit", type=float, default=300, help="seconds per library and workload")
    options, speed_ups = parser.parse_args(), []
    workloads = (
        draw_workloads(options.seed) if options.suite == "drawn" else WORKLOADS[options.suite]
    )
    for name in options.only or workloads:
        workload = workloads[name]

        def measure_library(*library, workload=workload):
            return measure_in_subprocess(
                options.limit, options.suite, workload, options.data, *library
            )

        try:
            widemargin_result = measure_library("widemargin", float, {})
        except FileNotFoundError as error:
            print(f"{name}: skipped ({error})")
            continue
        results = (
            dict(measure_peers(options.suite, workload, measure_library, widemargin_result))
            if widemargin_result
            else {}
        )
        print(name)
        for label, result in [*results.items(), ("widemargin", widemargin_result)]:
            summary = result and (
                f"fit {result['fit']:.4f} s, predict {result['predict']:.4f} s, "
                f"score {result['score']:.4f}"
            )
            print(f"  {label:<32}{summary or 'over the time limit'}", flush=True)
        if finished := [result for result in results.values() if result]:
            speed_ups.append(
                [
                    min(result[step] for result in finished) / widemargin_result[step]
                    for step in ("fit", "predict")
                ]
            )
            print("  speed-up: fit {:.1f}x, predict {:.1f}x".format(*speed_ups[-1]))
    if speed_ups:
        print("geometric mean: fit {:.1f}x, predict {:.1f}x".format(*gmean(speed_ups)))
        print("worst: fit {:.1f}x, predict {:.1f}x".format(*np.min(speed_ups, axis=0)))


if __name__ == "__main__":
    main()
