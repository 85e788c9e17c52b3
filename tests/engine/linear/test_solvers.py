"""Each linear solver must reach the optimum, and its gap must be a true bound."""

import itertools

import numpy as np
import pytest
from reference import compute_linear_objective, make_blobs, make_documents, make_wave
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, LinearSVC, LinearSVR, l1_min_c
from widemargin.engine.runtime import fit_monitor

MODELS = [
    LinearSVC(),
    LinearSVC(loss="hinge"),
    LinearSVC(penalty="l1"),
    LinearSVC(multi_class="crammer_singer"),
    LinearSVR(epsilon=0.1),
    LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive"),
]
SHAPES = {
    "small": make_blobs(90, 4, 3),
    "tall": make_blobs(3000, 8, 3),
    "text": make_documents(400, k=3),
    "wide": make_blobs(45, 600, 3, 0.1),
    "hashed": make_documents(60, 10**5, k=3),
}


@pytest.mark.filterwarnings("ignore:Liblinear failed")
@pytest.mark.parametrize(
    "intercept", [{"intercept_scaling": 2.0}, {"fit_intercept": False}], ids=str
)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_dual_bound_is_below_liblinear_objective(model, shape, intercept):
    X, y = SHAPES[shape]
    if not isinstance(X, np.ndarray):
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    fitted = clone(model).set_params(**intercept).fit(X, y)
    liblinear = getattr(svm, type(model).__name__)(tol=1e-6, max_iter=3000, random_state=0)
    parameters = {
        name: getattr(fitted, name)
        for name in ("loss", "penalty", "multi_class", "epsilon")
        if hasattr(fitted, name)
    }
    liblinear.set_params(**parameters, **intercept).fit(X, y)
    assert fitted.dual_gap_ <= 1e-4
    lower_bound = compute_linear_objective(fitted, X, y) * (1 - fitted.dual_gap_ - 1e-12)
    assert lower_bound <= compute_linear_objective(liblinear, X, y)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_gap_bounds_free_intercept_objective_on_any_thread_count(model, shape, rng):
    X, y = SHAPES[shape]
    weights = rng.integers(0, 3, len(y))
    coarse, threaded = (
        clone(model).set_params(tol=1e-2, n_jobs=n).fit(X, y, weights) for n in (1, 3)
    )
    np.testing.assert_array_equal(coarse.coef_, threaded.coef_)
    tight = (
        clone(model).set_params(tol=1e-7).fit(X[weights > 0], y[weights > 0], weights[weights > 0])
    )
    best_objective, objective = (
        compute_linear_objective(fit, X, y, weights) for fit in (tight, coarse)
    )
    assert objective * (1 - coarse.dual_gap_ - 1e-12) <= best_objective <= objective * (1 + 1e-7)


@pytest.mark.parametrize("n", [80, 3000])
def test_hinge_losses_match_linear_kernel_models(n):
    for linear, kernel, data in [
        (LinearSVC(loss="hinge", tol=1e-10), SVC(kernel="linear", tol=1e-7), make_blobs(n)),
        (
            LinearSVC(loss="hinge", C=1e-4, tol=1e-10),
            SVC(kernel="linear", C=1e-4, tol=1e-7),
            make_blobs(n),
        ),
        (LinearSVR(epsilon=0.1, tol=1e-10), SVR(kernel="linear", tol=1e-7), make_wave(n)),
    ]:
        linear.fit(*data), kernel.fit(*data)
        np.testing.assert_allclose(linear.coef_.ravel(), kernel.coef_[0], atol=1e-4)
        np.testing.assert_allclose(linear.intercept_, kernel.intercept_, atol=1e-4)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_defaults_converge_on_unscaled_columns(model):
    wide = make_blobs(60, 700)[0] * np.logspace(-2, 3, 700) + 5, make_blobs(60)[1]
    digits = tuple(part[:300] for part in load_digits(n_class=4, return_X_y=True))
    for X, y in load_breast_cancer(return_X_y=True), digits, wide:
        assert clone(model).fit(X, y).dual_gap_ <= 1e-4


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_fit_converges_with_large_c(model, seed):
    rng = np.random.default_rng(seed)
    X, y = make_blobs(120, 150, 3, 0.2, seed)
    X[100:] = X[:20]  # duplicates, most with a different label
    X_unscaled, model = X * 10 ** rng.uniform(-1, 2, 150), clone(model).set_params(C=100)
    assert model.fit(X_unscaled, y).dual_gap_ <= 1e-4
    assert model.fit(X[:, :12], y, 10 ** rng.uniform(-4, 4, 120)).dual_gap_ <= 1e-4


@pytest.mark.parametrize("epsilon", [0, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_regression_interpolates_few_wide_unscaled_rows(seed, epsilon):
    rng = np.random.default_rng(seed)
    X, y = (rng.normal(size=(6, 3000)) + 9) * 10 ** rng.uniform(-2, 4, 3000), rng.normal(size=6)
    model = LinearSVR(C=1000, epsilon=epsilon).fit(X, y)
    assert model.dual_gap_ <= 1e-4 and abs(model.predict(X) - y).max() < epsilon + 1e-12


@pytest.mark.parametrize("seed", range(3))
def test_crammer_singer_gap_is_valid_with_extreme_sample_weights(seed):
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=(600, 16)), 10 ** rng.uniform(-4, 4, 600)
    y = np.argsort(np.argsort(X @ rng.normal(size=16))) * 7 // 600
    model = LinearSVC(C=30, multi_class="crammer_singer")
    best_objective = compute_linear_objective(model.fit(X, y, weights), X, y, weights)
    for tol in 0.9, 0.3, 1e-2:
        objective = compute_linear_objective(
            model.set_params(tol=tol).fit(X, y, weights), X, y, weights
        )
        assert objective * (1 - model.dual_gap_ - 1e-9) <= best_objective


def test_classes_after_deadline_are_not_started(monkeypatch):
    clock, (X, y) = itertools.count(), make_blobs(3000, 20, 300, 3)
    monkeypatch.setattr(fit_monitor, "read_clock", lambda: next(clock))
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = LinearSVC(max_time=200, n_jobs=1).fit(X, y)
    is_started = model.coef_.any(axis=1)
    assert 1 < is_started.sum() < 100 and (model.intercept_[~is_started] == -1).all()


def test_coordinate_descent_leaves_rounds_for_newton():
    X, y = make_blobs(150, 900, gap=0.1)
    X, y = np.vstack([X, X[:20]]), np.r_[y, 1 - y[:20]]
    assert LinearSVC(C=10, max_iter=40).fit(X, y).dual_gap_ <= 1e-4


def test_shifting_data_changes_only_intercept():
    X, y = make_wave(500)
    plain, shifted = LinearSVR().fit(X, y), LinearSVR().fit(X + 1e6, y + 1000)
    np.testing.assert_allclose(shifted.coef_, plain.coef_, atol=1e-6)
    np.testing.assert_allclose(shifted.predict(X + 1e6), plain.predict(X) + 1000, atol=1e-6)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_warm_start_reaches_same_optimum_in_no_more_iterations(model):
    X, y = SHAPES["tall"]
    cold = clone(model).set_params(C=1.1).fit(X, y)
    warm = (
        clone(model).set_params(warm_start=True).fit(X[:2900], y[:2900]).set_params(C=1.1).fit(X, y)
    )
    assert compute_linear_objective(warm, X, y) == pytest.approx(
        compute_linear_objective(cold, X, y), rel=1e-4
    )
    assert warm.n_iter_ <= cold.n_iter_


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_time": 1e-9}], ids=str)
def test_iteration_and_time_limits_warn_with_gap(limit):
    with pytest.warns(ConvergenceWarning, match=f"{next(iter(limit))}.*gap reached"):
        assert LinearSVC(loss="hinge", **limit).fit(*SHAPES["tall"]).dual_gap_ > 1e-4


@pytest.mark.parametrize(
    "intercept", [{}, {"intercept_scaling": 1.0}, {"fit_intercept": False}], ids=str
)
@pytest.mark.parametrize("k", [2, 3])
def test_l1_min_c_is_threshold_for_first_nonzero_weight(k, intercept):
    X, y = make_blobs(101, k=k)
    min_c = l1_min_c(X + 1, y, **intercept)
    for factor in 0.99, 1.01:
        model = LinearSVC(penalty="l1", C=factor * min_c, **intercept).fit(X + 1, y)
        penalized_weights = np.append(model.coef_, model.intercept_ if intercept else 0)
        assert penalized_weights.any() == (factor > 1)


def test_zero_weight_class_is_never_predicted():
    X, y = SHAPES["small"]
    model = LinearSVC(probability=True).fit(X, y, sample_weight=y != 1)
    assert set(model.predict(100 * X)) == {0, 2}
    assert set(model.decision_function(100 * X).argmax(axis=1)) == {0, 2}
    assert not model.predict_proba(X)[:, 1].any()
