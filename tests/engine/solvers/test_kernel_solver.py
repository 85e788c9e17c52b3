"""Optimality, checked independently in float64, on each path through the kernel solver."""

import itertools
import math
import warnings

import numpy as np
import pytest
from reference import (
    compute_kkt_gap,
    compute_model_kernel,
    compute_outputs,
    make_blobs,
    make_documents,
    make_wave,
)
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from widemargin.engine.kernels.gram import ComputedGram
from widemargin.engine.solvers import decomposition

pytestmark = pytest.mark.filterwarnings("ignore:.*drown")
KERNELS = [
    {"kernel": "rbf"},
    {"kernel": "linear"},
    {"kernel": "poly", "coef0": 1.0},
    {"kernel": "sigmoid", "gamma": 0.05},
    {"kernel": "laplacian"},
    {"kernel": "chi2"},
    {"kernel": "exponential"},
]


@pytest.mark.parametrize("n_rows", [150, 2500])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel["kernel"])
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_every_formulation_is_optimal(estimator_class, kernel, n_rows, rng):
    X, y = make_wave(n_rows) if estimator_class in (SVR, NuSVR) else make_blobs(n_rows)
    X = (
        abs(X)
        if kernel["kernel"] == "chi2" or (estimator_class, kernel) == (OneClassSVM, KERNELS[1])
        else X
    )
    weights = rng.uniform(0.5, 2, n_rows)
    model = estimator_class(**kernel).fit(X, y, sample_weight=weights)
    gap = compute_kkt_gap(model, X, y, weights)
    assert gap <= (1e-3 if n_rows > 200 else 1e-8)
    assert model.kkt_gap_ == pytest.approx(gap, abs=2e-7)
    expected = compute_model_kernel(model, X[:99], model.support_vectors_) @ model.dual_coef_[0]
    np.testing.assert_allclose(
        compute_outputs(model, X[:99]), expected + model.intercept_, atol=1e-8
    )


@pytest.mark.parametrize("cache_size", [0.5, 200])
@pytest.mark.parametrize(
    "data",
    [
        make_blobs(2600, 100, 3, 0.3),
        make_blobs(600, 100, 4, 0.3),
        make_documents(2000),
        make_documents(600, k=4),
    ],
    ids=["wide pairs", "small wide pairs", "text", "text pairs"],
)
def test_cached_kernels_are_optimal_and_independent_of_threads(data, cache_size):
    serial, parallel = (
        SVC(C=3, cache_size=cache_size, n_jobs=n_jobs).fit(*data) for n_jobs in (1, 3)
    )
    assert compute_kkt_gap(serial, *data) <= 1e-3
    assert (serial.dual_coef_ != parallel.dual_coef_).sum() == 0


@pytest.mark.parametrize(
    "model", [NuSVC(nu=0.0002, gamma=9), NuSVC(), OneClassSVM(nu=0.2)], ids=str
)
def test_warm_start_from_sample_reaches_optimum(model):
    X, y = make_blobs(4000)
    y = np.arange(4000) == 3999 if model.nu < 0.1 else y  # a class that the sample lacks
    assert compute_kkt_gap(model.fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize("width", [200, 600])
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR])
def test_wide_rows_are_optimal(estimator_class, width):
    X, y = make_blobs(1600, width, gap=0.1)
    assert compute_kkt_gap(estimator_class().fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize(
    "model",
    [SVC(C=100), SVC(shrinking=False), SVC(tol=1e-9), SVC(kernel="linear", tol=1e-7)],
    ids=str,
)
def test_large_problems_are_optimal_and_independent_of_threads(model):
    X, y = make_blobs(5000, 3)
    coefficients = [model.set_params(n_jobs=n_jobs).fit(X, y).dual_coef_ for n_jobs in (1, 3)]
    np.testing.assert_array_equal(*coefficients)
    assert compute_kkt_gap(model, X, y) <= model.tol * 1.001


CANCER, WINE = load_breast_cancer(return_X_y=True), load_wine(return_X_y=True)
DUPLICATE_ROWS = make_blobs(50)[0].repeat(3, axis=0), make_blobs(150)[1]
ILL_CONDITIONED = {
    "raw columns": (SVC(kernel="linear"), CANCER),
    "raw columns, polynomial": (SVC(kernel="poly", C=1e4), CANCER),
    "raw columns, regression": (SVR(kernel="linear"), (WINE[0][:, 1:], WINE[0][:, 0])),
    "huge C, linear": (SVC(kernel="linear", C=1e7), make_blobs(150)),
    "huge C, RBF": (SVC(C=1e10, gamma=0.02), make_blobs(150, gap=0.5)),
    "large C, many rows": (SVC(C=1e6, gamma=0.05), make_blobs(1800, 2)),
    "degree 8": (SVC(kernel="poly", degree=8, gamma=1), make_blobs(150)),
    "indefinite": (SVC(kernel="sigmoid", gamma=1, coef0=-1, C=10), make_blobs(150)),
    "tiny gamma": (SVC(gamma=1e-9, C=1e8), make_blobs(150)),
    "huge gamma": (SVC(gamma=1e12), make_blobs(150)),
    "zero gamma": (SVC(gamma=0), make_blobs(151)),
    "contradictory rows": (SVC(C=1e3), DUPLICATE_ROWS),
    "constant rows": (SVC(), (np.full((99, 3), 3.0), make_blobs(99)[1])),
    "large targets": (SVR(C=1e6), (make_wave(120)[0], 1e6 * make_wave(120)[1])),
    "shifted targets": (SVR(), (make_wave(120)[0], 1e6 + make_wave(120)[1])),
    "hard margin": (SVC(C=np.inf), make_blobs(150)),
}


@pytest.mark.parametrize("case", ILL_CONDITIONED)
def test_ill_conditioned_problems_are_solved(case):
    model, data = ILL_CONDITIONED[case]
    assert compute_kkt_gap(model.fit(*data), *data) <= 1e-3


@pytest.mark.filterwarnings("ignore:Solver stopped at the limit")
@pytest.mark.parametrize("seed", range(20))
def test_large_scale_column_keeps_equality_constraint_and_converges(seed):
    X, y = make_blobs(150, seed=seed)
    model = SVC(kernel="linear", max_iter=10**6).fit(X * [1e6, 1, 1, 1], y)
    assert abs(math.fsum(model.dual_coef_[0])) < 1e-14
    assert model.kkt_gap_ < 0.05 and model.n_iter_[0] < 10**6


@pytest.mark.filterwarnings("ignore::widemargin.ScalingWarning")
def test_precision_limit_stops_solver_with_warning():
    """The linear kernel would be solved in the primal, but this equal polynomial cannot be."""
    X, y = make_blobs(300)
    with pytest.warns(ConvergenceWarning, match="limit of float64.*gap reached.*scale the data"):
        model = SVC(kernel="poly", degree=1, gamma=1.0, C=1e6).fit(X * [1e9, 1, 1, 1], y)
    assert model.fit_status_ == 1


@pytest.mark.parametrize("max_iter", [0, 7, 1300])
def test_max_iter_limits_step_count(max_iter):
    with pytest.warns(ConvergenceWarning, match=f"max_iter={max_iter}"):
        model = SVC(kernel="linear", C=1e7, max_iter=max_iter).fit(*make_blobs(150))
    assert model.n_iter_[0] == max_iter
    assert model.predict(make_blobs(5)[0]).shape == (5,)


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock that advances by one second on every read."""
    monkeypatch.setattr(
        "widemargin.engine.runtime.fit_monitor.read_clock", itertools.count().__next__
    )


def test_max_time_returns_model_with_true_gap(fake_clock):
    X, y = make_blobs(6000, gap=0.2)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = SVC(C=1e7, max_time=8).fit(X, y)
    assert model.kkt_gap_ == pytest.approx(compute_kkt_gap(model, X, y), rel=0.05)


@pytest.mark.filterwarnings("ignore:.*max_time")
@pytest.mark.parametrize("model", [SVC(), SVC(probability=True), SVR()], ids=str)
def test_small_fit_runs_one_round_after_deadline(model):
    X, y = make_wave(700) if isinstance(model, SVR) else make_blobs(900, gap=2.0)
    assert model.set_params(max_time=1e-9).fit(X, y).score(X, y) > 0.7


def test_max_time_interrupts_and_extrapolates_initial_gradient(fake_clock, monkeypatch):
    X, sources, product = make_blobs(6000)[0], [], ComputedGram.compute_product
    monkeypatch.setattr("widemargin.engine.training.nu.MIN_COARSE_ROWS", np.inf)
    monkeypatch.setattr("widemargin.engine.solvers.local.MAX_CALL_SECONDS", 1e-4)
    monkeypatch.setattr(
        ComputedGram,
        "compute_product",
        lambda gram, *arguments: sources.extend(arguments[0]) or product(gram, *arguments),
    )
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = OneClassSVM(max_time=8).fit(X)
    assert 0 < len(sources) < 3000 / 4
    assert model.kkt_gap_ == pytest.approx(compute_kkt_gap(model, X), rel=0.2)


@pytest.mark.parametrize("estimator_class", [SVC, SVR])
def test_high_degree_on_overlapping_classes_needs_few_steps(estimator_class):
    X, y = make_blobs(2000, 3, gap=0.5)
    model = estimator_class(kernel="poly", degree=8, gamma=0.7, coef0=1).fit(X, y)
    assert compute_kkt_gap(model, X, y) <= 1.01e-3
    assert model.n_iter_ < 200 * len(X) * (2 if estimator_class is SVR else 1)


def test_folds_of_tiny_ill_conditioned_problem_need_few_rounds(monkeypatch):
    X, y = make_blobs(12, 3, gap=0.1)
    smo_calls, run_smo = [], decomposition.run_smo
    monkeypatch.setattr(
        decomposition, "run_smo", lambda *arguments: smo_calls.append(1) or run_smo(*arguments)
    )
    SVC(kernel="linear", probability=True).fit(X * [0.01, 3, 1000], y)
    assert len(smo_calls) < 40


def test_tiny_targets_do_not_stop_solver_early():
    X, y = make_wave(900)
    with warnings.catch_warnings(action="error"):
        assert SVR(C=1e-5, epsilon=0).fit(X, 1e-5 * y).score(X, 1e-5 * y) > 0.9


def test_widely_separated_clusters_are_solved():
    X, y = make_blobs(2000, gap=1.5)
    X += 1e6 * (np.arange(2000) % 3)[:, None]
    assert compute_kkt_gap(SVC(gamma=1.0).fit(X, y), X, y) <= 1e-3
