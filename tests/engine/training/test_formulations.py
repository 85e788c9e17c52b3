"""Every training path gives the same model, and a nu without a margin is increased."""

import itertools
import pickle
import warnings

import numpy as np
import pytest
from reference import compute_kkt_gap, make_blobs, make_wave
from scipy.optimize import linprog
from sklearn import datasets
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_score

from widemargin import SVC, SVR, SVRCV, AutoSVC, NuSVC, NuSVR, OneClassSVM, load, margins, save
from widemargin.engine.solvers.decomposition import solve_certified


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (1e-3, 1e4), (1e3, 0)])
def test_c_path_scores_equal_those_of_separate_fits(scale, offset, rng):
    X = rng.uniform(-3, 3, (300, 1))
    y = offset + scale * (np.sin(X[:, 0]) + rng.normal(0, 0.15, 300))
    search = SVRCV(Cs=[scale], gammas=[1.0], epsilons=[scale / 10], cv=KFold(3)).fit(X, y)
    expected_scores = cross_val_score(
        SVR(C=scale, gamma=1.0, epsilon=scale / 10), X, y, cv=KFold(3)
    )
    assert search.best_score_ == pytest.approx(expected_scores.mean(), abs=1e-3)


@pytest.mark.parametrize("model", [NuSVR(C=20, nu=0.9), SVR(C=20, epsilon=1e-4)], ids=str)
def test_regression_gap_is_that_of_the_stored_coefficients(model):
    """The tube is narrower than tol, so the solver leaves both variables of some rows nonzero."""
    for seed in range(12):
        X, y = make_wave(500, seed=seed)
        fitted = clone(model).set_params(gamma=1).fit(X, y)
        assert fitted.kkt_gap_ == pytest.approx(compute_kkt_gap(fitted, X, y), abs=2e-7)
        assert fitted.kkt_gap_ <= fitted.tol


def fit_with_raised_nu(model, *data, match="too small for a margin"):
    with pytest.warns(UserWarning, match=match) as caught:
        model = clone(model).fit(*data)
    assert len(caught) == 1
    return model


def compute_linear_nu_threshold(X, y, weights):
    """Return the largest nu at which w = 0 is feasible, by linear programming."""
    constraints = np.c_[X, np.ones(len(X))].T * (2 * y - 1)
    bounds = np.c_[np.zeros(len(X)), weights]
    result = linprog(-np.ones(len(X)), A_eq=constraints, b_eq=0 * constraints[:, 0], bounds=bounds)
    return -result.fun / weights.sum()


@pytest.mark.parametrize("row_count", [100, 900])
@pytest.mark.parametrize(
    "model", [NuSVC(kernel="linear"), NuSVC(kernel="poly"), OneClassSVM(kernel="linear")], ids=str
)
def test_nu_without_margin_is_raised_and_certified(model, row_count, rng):
    X, y = make_blobs(row_count, 2, gap=0.8)
    X, weights = X + 0.5 - X.mean(axis=0), rng.uniform(0.5, 2, row_count)
    raised = fit_with_raised_nu(clone(model).set_params(nu=0.05), X, y, weights)
    assert raised.nu == 0.05 < np.min(raised.nu_) and raised.fit_status_ == 0
    assert raised.kkt_gap_ == pytest.approx(compute_kkt_gap(raised, X, y, weights), abs=1e-6)
    direct = clone(model).set_params(nu=np.min(raised.nu_)).fit(X, y, weights)
    assert direct.nu_ == raised.nu_
    np.testing.assert_allclose(raised.decision_function(X), direct.decision_function(X), 0.1, 0.1)


@pytest.mark.parametrize("seed", range(6))
def test_raised_nu_is_close_to_the_smallest_with_a_margin(seed):
    rng = np.random.default_rng(seed)
    X, y = make_blobs(300, 3, gap=rng.uniform(0.5, 1.2), seed=seed)
    weights = rng.uniform(0.5, 2, 300)
    threshold, scales = compute_linear_nu_threshold(X, y, weights), 10 ** rng.uniform(-1, 1, 3)
    model = fit_with_raised_nu(NuSVC(kernel="linear", nu=threshold / 3), X * scales, y, weights)
    assert threshold < model.nu_[0] < 1.03 * threshold


def test_nu_is_raised_only_for_the_overlapping_pair(rng, tmp_path):
    y = np.array(list("abcd")).repeat(40)
    X = rng.normal(size=(160, 2)) + 20 * np.array([0, 1, 2, 1]).repeat(40)[:, None]
    model = NuSVC(kernel="linear", nu=0.2, probability=True)
    model = fit_with_raised_nu(model, X, y, match="1 of 6 class pairs.* 'b' and 'd'")
    np.testing.assert_array_equal(np.delete(model.nu_, 4), 0.2)
    assert model.nu_[4] > 0.7 and compute_kkt_gap(model, X, y) <= model.tol
    save(model, tmp_path / "model.wm")
    for restored in load(tmp_path / "model.wm"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(restored.nu_, model.nu_)
    for margin in margins(model, X, y):
        assert margin.primal_objective == pytest.approx(margin.dual_objective, rel=1e-4)


def test_default_nu_fits_blobs_with_an_overlapping_pair():
    X, y = datasets.make_blobs(1125, centers=10, random_state=3)
    assert fit_with_raised_nu(NuSVC(), X, y).score(X, y) > SVC().fit(X, y).score(X, y) - 0.02


def test_raising_nu_takes_few_steps(monkeypatch, rng):
    """With an RBF kernel, the margin at nu=0.5 is positive but takes millions of steps to find."""
    y = rng.integers(0, 2, 3000)
    X, step_counts = rng.normal(size=(3000, 2)) + 0.5 * y[:, None], []

    def solve_and_count(*arguments):
        solution = solve_certified(*arguments)
        step_counts.append(solution.steps)
        return solution

    monkeypatch.setattr("widemargin.engine.solvers.decomposition.solve_certified", solve_and_count)
    model = fit_with_raised_nu(NuSVC(), X, y)
    assert sum(step_counts) < 250_000 and model.fit_status_ == 0
    assert model.score(X, y) > SVC().fit(X, y).score(X, y) - 0.02
    step_counts.clear()
    with pytest.raises(ValueError, match=r"Classes 0 and 1 have no margin .* for any nu"):
        NuSVC().fit(X[:1500].repeat(2, axis=0), np.arange(3000) % 2)
    assert sum(step_counts) < 250_000


def test_nu_search_returns_a_model_at_any_limit(monkeypatch):
    """The clock advances by one second each time that it is read."""
    X, y = make_blobs(900, 2, gap=0.8)
    expected_nu = fit_with_raised_nu(NuSVC(kernel="linear", nu=0.05), X, y).nu_
    monkeypatch.setattr(
        "widemargin.engine.runtime.fit_monitor.read_clock", itertools.count().__next__
    )
    limits = [{"max_time": 2**power} for power in range(8)]
    for limit in [*limits, *({"max_iter": 2**power} for power in range(5, 12))]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = NuSVC(kernel="linear", nu=0.05, n_jobs=1, **limit).fit(X, y)
        assert model.fit_status_ == any(item.category is ConvergenceWarning for item in caught)
        assert model.fit_status_ or model.nu_ == expected_nu


def test_automatic_estimator_reports_the_raised_nu_once():
    model = AutoSVC(kernel="linear", nu=0.05, probability=True)
    model = fit_with_raised_nu(model, *make_blobs(200, 2, gap=0.8))
    assert model.best_params_["nu"] == model.estimator_.nu_[0] > 0.05
    assert "too small for a margin" in model.summary()


@pytest.mark.parametrize("row_count", [50, 3000])
def test_rows_around_the_origin_have_no_linear_boundary(row_count, rng):
    X = rng.normal(size=(row_count, 3))
    with pytest.raises(ValueError, match="no margin with this kernel for any nu"):
        OneClassSVM(kernel="linear").fit(X - X.mean(axis=0))


@pytest.mark.parametrize(("row_count", "class_count"), [(900, 2), (480, 4)])
def test_nu_accuracy_is_independent_of_margin_scale(row_count, class_count):
    X, y = make_blobs(row_count, k=class_count, gap=2.5)
    wide, tiny = (NuSVC(kernel="linear", nu=0.7).fit(scale * X, y) for scale in (1, 1e-4))
    np.testing.assert_allclose(1e-4 * tiny.coef_, wide.coef_, atol=0.02)


def test_narrow_margin_nu_model_equals_c_model():
    X, y = make_blobs(900, 5, gap=0.8)
    model = NuSVC(nu=0.2).fit(X, y)
    C = np.abs(model.dual_coef_).max()
    assert C > 500
    expected_values = SVC(C=C).fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(X), expected_values, atol=0.1)
