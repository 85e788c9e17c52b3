import itertools
import tracemalloc

import numpy as np
import pytest
from reference import (
    compute_linear_objective,
    compute_model_kernel,
    compute_outputs,
    make_blobs,
    make_documents,
    make_wave,
    to_dense,
)
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import widemargin as wm
from widemargin.automatic import procedure, time_budget
from widemargin.engine.linear.solvers import newton_equations
from widemargin.engine.runtime import fit_monitor, symmetric
from widemargin.engine.runtime.threads import Executor

X, y = make_blobs(3000, gap=1.5)


def compute_objective(model, X, y, coefficients, intercept):
    vectors = model.landmarks_
    scores = compute_model_kernel(model, X, vectors) @ coefficients + intercept
    excess = (
        1 - (2 * y - 1) * scores if hasattr(model, "classes_") else abs(y - scores) - model.epsilon
    )
    loss = np.sum(np.maximum(excess, 0) ** (2 if model.loss.startswith("squared") else 1))
    return (
        coefficients @ compute_model_kernel(model, vectors, vectors) @ coefficients / 2
        + model.C * loss
    )


@pytest.mark.parametrize("path", ["cached", "streamed", "sampled"])
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (wm.NystromSVC(gamma=1.0), (X, y)),
        (wm.NystromSVC(gamma=1.0, loss="hinge"), (X, y)),
        (wm.NystromSVC(gamma=2.0), make_documents(1500)),
        (wm.NystromSVR(gamma=1.0, C=5), make_wave(3000)),
    ],
    ids=["squared", "hinge", "sparse", "regression"],
)
def test_model_is_optimal_for_its_landmarks(model, data, path, monkeypatch):
    model = clone(model).set_params(
        n_components=40, tol=1e-5, cache_size=200 if path == "cached" else 1e-3
    )
    if path == "sampled":
        monkeypatch.setattr(newton_equations, "MIN_SAMPLED_ORDER", 0)
        monkeypatch.setattr(newton_equations, "MAX_ORDER", 0)
    vectors = model.fit(*data).landmarks_
    monkeypatch.undo()  # the linear model needs its direct solver to reach tol=1e-9
    assert vectors.shape[0] == 40 and model.dual_gap_ <= 1e-5
    basis = np.linalg.inv(np.linalg.cholesky(compute_model_kernel(model, vectors, vectors))).T
    linear_model = (
        wm.LinearSVC() if hasattr(model, "classes_") else wm.LinearSVR(epsilon=model.epsilon)
    )
    linear_model.set_params(C=model.C, loss=model.loss, tol=1e-9)
    linear_model.fit(compute_model_kernel(model, data[0], vectors) @ basis, data[1])
    expected_objective = compute_objective(
        model, *data, basis @ linear_model.coef_.ravel(), linear_model.intercept_
    )
    actual_objective = compute_objective(
        model, *data, to_dense(model.dual_coef_)[0], model.intercept_
    )
    assert actual_objective == pytest.approx(expected_objective, rel=2e-5)


def test_model_is_exact_if_every_row_is_a_landmark():
    rows, labels = make_blobs(150, k=3)
    settings = {"gamma": 0.5, "tol": 1e-9, "decision_function_shape": "ovo"}
    approximate = wm.NystromSVC(loss="hinge", **settings).fit(rows, labels)
    exact = wm.SVC(**settings).fit(rows, labels)
    np.testing.assert_allclose(
        compute_outputs(approximate, rows), compute_outputs(exact, rows), atol=1e-4
    )


@pytest.mark.parametrize("kernel", ["rbf", "poly", "sigmoid", "linear"])
def test_accuracy_is_near_exact_and_independent_of_n_jobs(kernel):
    rows, labels = make_blobs(3000, k=3, gap=2)
    settings = {"kernel": kernel, "gamma": 0.05, "coef0": 0.1}
    serial, parallel = (
        wm.NystromSVC(
            n_components=60, cache_size=0.01, probability=True, n_jobs=n_jobs, **settings
        ).fit(rows, labels)
        for n_jobs in (1, 3)
    )
    np.testing.assert_array_equal(serial.predict_proba(rows), parallel.predict_proba(rows))
    assert (
        serial.score(rows, labels) > wm.SVC(**settings).fit(rows, labels).score(rows, labels) - 0.01
    )


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_recomputed_features_converge_on_ill_conditioned_kernel(loss, is_sampled, monkeypatch):
    rows, labels = make_blobs(1500, 10)
    model = wm.NystromSVC(kernel="poly", n_components=100, loss=loss)
    cached_outputs = compute_outputs(model.fit(rows + 30, labels), rows + 30)
    if is_sampled:
        monkeypatch.setattr(newton_equations, "MIN_SAMPLED_ORDER", 0)
        monkeypatch.setattr(newton_equations, "MAX_ORDER", 0)
    assert model.set_params(cache_size=0.5).fit(rows + 30, labels).dual_gap_ <= model.tol
    assert np.mean((compute_outputs(model, rows + 30) > 0) == (cached_outputs > 0)) > 0.99


def make_unscaled(row_count, column_count):
    """Return overlapping classes in columns with scales from 0.01 to 1e5."""
    rows, labels = make_blobs(row_count, column_count, gap=0.5)
    return (rows + 1) * np.logspace(-2, 5, column_count), labels


@pytest.mark.parametrize("cache_size", [200, 1e-3])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize(("loss", "C"), [("squared_hinge", 1e4), ("hinge", 1.0)])
def test_linear_kernel_equals_linear_svc_on_unscaled_columns(loss, C, container, cache_size):
    rows, labels = make_unscaled(1500, 8)
    settings = {"loss": loss, "C": C, "tol": 1e-5}
    model = wm.NystromSVC(kernel="linear", n_components=50, cache_size=cache_size, **settings)
    linear_model = wm.LinearSVC(**settings).fit(rows, labels)
    expected = compute_linear_objective(linear_model, rows, labels)
    model.fit(container(rows), labels)
    linear_model.coef_, linear_model.intercept_ = model.coef_, model.intercept_
    assert compute_linear_objective(linear_model, rows, labels) == pytest.approx(expected, rel=2e-5)


@pytest.mark.filterwarnings("ignore::widemargin.ScalingWarning")
def test_recomputed_features_converge_if_kernel_sums_are_too_noisy():
    model = wm.NystromSVC(kernel="poly", degree=1, gamma=1.0, n_components=80, C=100.0)
    assert model.set_params(cache_size=1e-3).fit(*make_unscaled(1500, 8)).dual_gap_ <= model.tol


def test_penalty_increase_does_not_amplify_normal_matrix_error():
    """The first Newton step's matrix is whitened last, which only small row weights allow."""
    model, data = wm.NystromSVC(kernel="linear", n_components=120), make_unscaled(1500, 150)
    cached_round_count = model.fit(*data).n_iter_[0]
    assert model.set_params(cache_size=1e-3).fit(*data).dual_gap_ <= model.tol
    assert model.n_iter_[0] <= cached_round_count + 3


@pytest.mark.parametrize("cache_size", [200, 1e-3])
@pytest.mark.parametrize(("kernel", "shift"), [("linear", 1e9), ("rbf", 1e9), ("poly", 3e3)])
def test_large_shift_does_not_reduce_accuracy(kernel, shift, cache_size):
    rows = make_blobs(500, 5)[0]
    target = rows @ np.arange(5.0)
    model = wm.NystromSVR(kernel=kernel, gamma=0.01, C=30, n_components=50, cache_size=cache_size)
    assert model.fit(rows + shift, target).score(rows + shift, target) > 0.99


@pytest.mark.parametrize("max_time", [60, 150, 400])
def test_timeout_returns_the_best_model_so_far(max_time, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(fit_monitor, "read_clock", lambda: next(clock))
    model = wm.NystromSVC(
        n_components=900, cache_size=1, probability=True, max_time=max_time, n_jobs=1
    )
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model.fit(X, y)
    assert next(clock) < max_time + 30
    assert np.mean(model.predict_proba(X).argmax(axis=1) == y) > 0.85


def test_rare_class_gets_a_landmark_for_any_n_components():
    labels = np.where(np.arange(len(y)) == 7, 2, y)
    assert wm.NystromSVC(n_components=10).fit(X, labels).n_support_.min() >= 1
    assert wm.NystromSVC(n_components=2).fit(X, labels).n_support_.tolist() == [1, 1, 1]


def test_memory_map_is_read_in_batches(tmp_path, rng):
    rows = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.int16, (40_000, 400))
    rows[:, :3] = rng.integers(-50, 50, (len(rows), 3))
    labels, rows = rows[:, 0] * rows[:, 1] > 0, np.load(tmp_path / "X.npy", mmap_mode="r")
    model = wm.NystromSVC(n_components=50, cache_size=1, gamma=1e-3, n_jobs=1).fit(
        rows[:3000], labels[:3000]
    )
    tracemalloc.start()
    model.fit(rows, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * 8 * rows.size and model.score(rows[:2000], labels[:2000]) > 0.95


def test_blocked_cholesky_and_products_match_numpy(rng):
    block = rng.normal(size=(1000, 900))
    symmetric.add_products(matrix := np.eye(900), block, 1, Executor(2))
    assert symmetric.factorize_cholesky(matrix, Executor(2))
    np.testing.assert_allclose(matrix, np.linalg.cholesky(np.eye(900) + block.T @ block), atol=1e-9)
    assert not symmetric.factorize_cholesky(-np.eye(3), Executor())


def test_automatic_model_falls_back_to_nystrom_when_time_is_short(monkeypatch, tmp_path):
    def fit_small_prefix(model, rows, seconds):
        return time_budget.fit_with_timeout(model, rows.select_prefix(40), seconds)._replace(
            seconds=1e9
        )

    monkeypatch.setattr(procedure, "fit_largest_prefix", fit_small_prefix)
    monkeypatch.setattr(procedure, "MAX_CROSS_VALIDATION_ROWS", 1000)
    data, target = make_wave(3000)
    model = wm.AutoSVR(kernel="rbf", C=3.0, gamma=0.5).fit(data, target)
    assert isinstance(model.estimator_, wm.NystromSVR) and model.held_out_score_ > 0.9
    assert "an approximate NystromSVR with" in model.summary()
    wm.save(model, tmp_path / "m.wm")
    np.testing.assert_array_equal(wm.load(tmp_path / "m.wm").predict(data), model.predict(data))
    assert np.isnan(wm.margins(model, data, target).multipliers).all()
