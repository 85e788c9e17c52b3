"""Small fits that together call every compiled function with every possible signature.

Code is compiled per dtype, metric, and storage format of the rows or the kernel matrix. The sizes
here are close to the smallest that reach each code path. `.ci/run` checks that the tests compile
nothing more.
"""

import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import widemargin as wm
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.linear.problems.crammer_singer import CrammerSingerLoss
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, Primal
from widemargin.engine.linear.solvers.admm import run_admm
from widemargin.engine.linear.solvers.run import LinearRun, LinearSettings
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.training.linear import build_checked_design
from widemargin.formats.readers.libsvm_data import parse_libsvm


def warm_up_jit() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most fits stop before convergence
        _warm_up_kernel_models()
        _warm_up_kernel_storage()
        _warm_up_precomputed_kernels()
        _warm_up_linear_models()
        _warm_up_automatic_estimators()
    parse_libsvm(b"1 1:1", Path(), 1)


def _make_dense_data(n_rows: int, n_features: int, n_classes: int = 2) -> tuple[Array, Array]:
    """Return positive features and the labels of overlapping classes."""
    generator, y = np.random.default_rng(0), np.arange(n_rows) % n_classes
    return generator.random((n_rows, n_features)) + y[:, None] / n_features**0.5 / 2, y


def _make_sparse_matrix(n_rows: int, n_features: int) -> Any:
    return sparse.random_array(
        (n_rows, n_features), density=20 / n_features, format="csr", random_state=0
    )


def _fit_and_predict(model: Any, X: Any, y: Any) -> None:
    model.fit(X, y)
    for rows in X[:1], X:
        model.predict(rows)
        getattr(model, "decision_function", model.predict)(rows)


def _warm_up_kernel_models() -> None:
    (X_small, y_small), (X_large, y_large) = _make_dense_data(150, 4, 3), _make_dense_data(6000, 24)
    for kernel in "linear", "rbf", "laplacian", "exponential":
        for dtype in np.float32, np.float64:
            _fit_and_predict(
                wm.SVC(kernel=kernel, probability=True), X_small.astype(dtype), y_small
            )
            wm.explain(wm.SVC(kernel=kernel).fit(X_small, y_small), X_small[:2].astype(dtype))
            model = wm.SVC(kernel=kernel, cache_size=1, max_iter=3000)
            _fit_and_predict(model, X_large.astype(dtype), y_large)
        _fit_and_predict(wm.SVC(kernel=kernel), _make_sparse_matrix(300, 5000), y_large[:300])
        _fit_and_predict(wm.SVC(kernel=kernel), X_small * (X_small > 0.9), y_small)
    # With this gamma, distances are computed from differences, to avoid cancellation.
    for kernel in "rbf", "laplacian":
        _fit_and_predict(wm.SVC(kernel=kernel, gamma=1e6), X_small, y_small)
    wm.SVC(kernel="linear", C=1e4).fit(X_large[:400], y_large[:400])
    wm.NuSVR().fit(X_large[:400], X_large[:400, 0])
    _fit_and_predict(wm.NystromSVC(n_components=100, cache_size=1), X_large, y_large)


def _warm_up_kernel_storage() -> None:
    """Cover full matrices and row caches, per class pair and shared, in float32 and float64."""
    for n_rows, n_classes in (900, 2), (900, 3), (3000, 2), (4500, 2), (6750, 3), (6000, 2):
        X, y = _make_dense_data(n_rows, 150, n_classes)
        for gamma in "scale", 1e6:
            wm.SVC(gamma=gamma, cache_size=1, probability=True, max_iter=2000).fit(X, y)
    for n_classes in 2, 3, 30:
        X, y = _make_dense_data(3000, 4, n_classes)
        wm.SVCCV(Cs=[1.0, 10.0], gammas=[0.1, 1.0]).fit(X, y)


def _warm_up_precomputed_kernels() -> None:
    X, y = _make_dense_data(3000, 4)
    for n_rows, dtype in itertools.product((100, 3000), (np.float32, np.float64, np.int64)):
        gram = (10 * X[:n_rows] @ X[:n_rows].T).astype(dtype)
        for matrix in gram, gram.T, gram[::2, ::2]:
            wm.SVC(kernel="precomputed", max_iter=100).fit(matrix, y[: len(matrix)])


def _warm_up_linear_models() -> None:
    wm.LinearSVC(probability=True).fit(*_make_dense_data(100, 4, 3))
    wm.LinearSVC(multi_class="crammer_singer").fit(*_make_dense_data(100, 4, 3))
    wm.LinearSVR().fit(*_make_dense_data(100, 4))
    for dtype, index_dtype in itertools.product(
        (np.float32, np.float64), (None, np.int32, np.int64)
    ):
        if index_dtype is None:
            X: Any = _make_dense_data(2000, 2000)[0].astype(dtype)
        else:
            X = _make_sparse_matrix(2000, 10_000).astype(dtype)
            X.indices, X.indptr = X.indices.astype(index_dtype), X.indptr.astype(index_dtype)
            wm.LinearSVC(penalty="l1", C=100, max_iter=12).fit(X, np.arange(2000) % 2)
        y = np.arange(2000) % 3
        for settings in {"loss": "hinge"}, {"penalty": "l1"}, {"multi_class": "crammer_singer"}:
            wm.LinearSVC(C=1e-3, tol=0.1, max_iter=1).set_params(**settings).fit(X, y)
        # Call these products directly, because only much larger fits would use them.
        design = build_checked_design(X, True, Executor())
        weights = (np.arange(2000) < 9) * 1.0
        executor = Executor()
        design.compute_normal_diagonal(weights, executor)
        design.compute_normal_matrix(weights, executor, np.arange(9))
        design.compute_normal_product(weights, np.ones((1, design.n_features + 1)), executor)
        X_narrow = X[:, :200]
        if index_dtype is not None:  # slicing may change the index dtype
            X_narrow.indices, X_narrow.indptr = (
                X_narrow.indices.astype(index_dtype),
                X_narrow.indptr.astype(index_dtype),
            )
        _run_admm_round(X_narrow, y)


def _run_admm_round(X: Any, y: Array) -> None:
    design, loss = StoredDesign(X, False), CrammerSingerLoss(y, 3, np.ones(len(y)))
    settings = LinearSettings(0.1, 1, FitMonitor())
    run_admm(LinearRun(Primal(design, loss, FREE_INTERCEPT), settings, Executor()), design)


def _warm_up_automatic_estimators() -> None:
    X, y = _make_dense_data(400, 6, 3)
    table = pd.DataFrame(X, columns=list("abcdef")).assign(kind=(X[:, 0] > 0.8).astype(str))
    y_regression = (X[:, 0] > 0.7) * (X[:, 1] > 0.7) + X[:, 2] / 10
    for model, target in (
        (wm.AutoSVC(), y),
        (wm.AutoSVR(), y_regression),
        (wm.AutoOneClassSVM(), None),
    ):
        _fit_and_predict(model, table, target)
        wm.explain(model, table[:2])
