"""Latency of one row, cold start, and the memory and scaling of linear fits, on synthetic data.

python benchmarks/serving.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import compose, impute, pipeline, preprocessing, svm
from sklearn.datasets import make_classification

import widemargin


def measure_predict_microseconds(model, row):
    model.predict(row)
    return min(timeit.repeat(lambda: model.predict(row), number=200, repeat=7)) / 200 * 1e6


def format_latencies(microseconds, sklearn_microseconds):
    return f"{microseconds:.0f} us, scikit-learn {sklearn_microseconds:.0f} us"


def benchmark_single_row():
    X, y = make_classification(600, 20, random_state=0)
    model, sklearn_model = widemargin.SVC().fit(X, y), svm.SVC().fit(X, y)
    latencies = (
        measure_predict_microseconds(model, X[:1]),
        measure_predict_microseconds(sklearn_model, X[:1]),
    )
    print(f"one row, {len(model.support_)} support vectors:", format_latencies(*latencies))

    frame = pd.read_csv(Path(__file__).parents[1] / "examples" / "penguins.csv")
    species = frame.pop("species")
    numeric_pipeline = pipeline.make_pipeline(
        impute.SimpleImputer(), preprocessing.StandardScaler()
    )
    categorical_step = preprocessing.OneHotEncoder(handle_unknown="ignore"), ["island", "sex"]
    transformer = compose.make_column_transformer(categorical_step, remainder=numeric_pipeline)
    models = widemargin.AutoSVC(kernel="rbf"), pipeline.make_pipeline(transformer, svm.SVC())
    latencies = [
        measure_predict_microseconds(model.fit(frame, species), frame[:1]) for model in models
    ]
    print("one row of a raw table, against a pipeline:", format_latencies(*latencies))


def time_process(*arguments, **environment):
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment
    )
    return time.perf_counter() - start_time


def benchmark_startup():
    def make_fit_arguments(module, n_rows):
        data = f"X = numpy.random.default_rng(0).normal(size=({n_rows}, 5))"
        fit = "m.SVC().fit(X, X[:, 0] > 0).predict(X)"
        return "-c", f"import numpy, {module} as m; {data}; {fit}"

    warm_seconds, sklearn_seconds = (
        min(time_process(*make_fit_arguments(module, 200)) for _ in range(3))
        for module in ("widemargin", "sklearn.svm")
    )
    print(f"import and a small fit: {warm_seconds:.2f} s, scikit-learn {sklearn_seconds:.2f} s")
    for n_rows in 200, 5000:
        with tempfile.TemporaryDirectory() as cache_directory:
            cold_seconds = time_process(
                *make_fit_arguments("widemargin", n_rows), NUMBA_CACHE_DIR=cache_directory
            )
        print(f"compiling for a first fit of {n_rows} rows: {cold_seconds - warm_seconds:.1f} s")
    print(f"--help: {min(time_process('-m', 'widemargin', '--help') for _ in range(3)):.2f} s")


def benchmark_linear_scaling():
    rng = np.random.default_rng(0)
    generators = {
        "float64": lambda n_rows: rng.normal(size=(n_rows, 100)),
        "float32": lambda n_rows: rng.standard_normal((n_rows, 100), np.float32),
        "sparse": lambda n_rows: sparse.random_array(
            (n_rows, 50_000), density=0.002, format="csr", rng=rng
        ),
    }
    for name, generate_matrix in generators.items():
        for n_rows in 50_000, 500_000:
            X = generate_matrix(n_rows)
            scores = X @ rng.normal(size=X.shape[1]).astype(X.dtype)
            y = scores + 0.3 * scores.std() * rng.normal(size=n_rows) > 0
            input_bytes = X.data.nbytes + X.indices.nbytes if sparse.issparse(X) else X.nbytes
            model = widemargin.LinearSVC(C=0.1).fit(X[:20_000], y[:20_000])
            tracemalloc.start()
            seconds = timeit.timeit(lambda: model.fit(X, y), number=1)  # noqa: B023
            peak_ratio = 1 + tracemalloc.get_traced_memory()[1] / input_bytes
            tracemalloc.stop()
            memory = f"peak {peak_ratio:.2f} times the input"
            print(f"LinearSVC, {n_rows:,} {name} rows: {seconds:.2f} s, {memory}")


if __name__ == "__main__":
    benchmark_single_row()
    benchmark_startup()
    benchmark_linear_scaling()
