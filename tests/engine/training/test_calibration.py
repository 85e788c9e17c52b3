import itertools
import warnings

import numpy as np
import pytest
from reference import make_blobs
from scipy.special import logit
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsOneClassifier

from widemargin import SVC, AutoSVC, LinearSVC, MaxMarginClassifier, NuSVC, NystromSVC, RobustSVC
from widemargin.engine.models.probability import calibrate_scores, couple_probabilities
from widemargin.engine.training.fold_solver import FoldSolver
from widemargin.engine.training.formulations import Formulation

MODELS = [SVC(C=30, gamma=1), NuSVC(nu=0.3), LinearSVC(), LinearSVC(multi_class="crammer_singer")]


class OneVsOneCalibrated:
    """Calibrates each class pair with scikit-learn, and couples the pairs with widemargin."""

    def __init__(self, model):
        self.pairs = OneVsOneClassifier(CalibratedClassifierCV(model, ensemble=False))

    def fit(self, X, y):
        self.pairs.fit(X, y)

    def predict_proba(self, X):
        log_odds = np.array([logit(pair.predict_proba(X)[:, 0]) for pair in self.pairs.estimators_])
        return couple_probabilities(
            log_odds, np.ones(len(log_odds)), np.zeros(len(log_odds)), len(self.pairs.classes_)
        )


@pytest.mark.parametrize(("row_count", "class_count"), [(400, 2), (3500, 2), (600, 3)])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_log_loss_matches_full_cross_validation(model, row_count, class_count):
    X, y = make_blobs(row_count + 3000, k=class_count, gap=1.3)
    train, test = (X[:row_count], y[:row_count]), X[row_count:]
    calibrated = clone(model).set_params(probability=True).fit(*train)
    reference = CalibratedClassifierCV(model, ensemble=False)
    if class_count > 2 and not isinstance(model, LinearSVC):
        reference = OneVsOneCalibrated(model)
    reference.fit(*train)
    probabilities = calibrated.predict_proba(test)
    assert log_loss(y[row_count:], probabilities) < 1.03 * log_loss(
        y[row_count:], reference.predict_proba(test)
    )
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(calibrated.predict(test), probabilities.argmax(axis=1))
    np.testing.assert_array_equal(
        calibrated.decision_function(test), model.fit(*train).decision_function(test)
    )


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (1, 30), (2, 30)])
@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC])
def test_tiny_classes_keep_the_order_of_the_scores(estimator_class, sizes, rng):
    y = np.repeat([0, 1], sizes)
    model = estimator_class(C=100, probability=True).fit(
        rng.normal(size=(len(y), 2)) + 6 * y[:, None], y
    )
    queries = np.linspace([-3, -3], [9, 9])
    sorted_probabilities = model.predict_proba(queries)[
        np.argsort(model.decision_function(queries)), 1
    ]
    assert (np.diff(sorted_probabilities) >= 0).all()
    assert model.predict([[6, 6]]) == 1


def generate_few_shot_data(class_sizes, feature_count, distance, rng):
    """Return training rows and labels, then balanced test rows and labels. Each class is Gaussian,
    and its mean lies at `distance` from the origin."""
    class_count = len(class_sizes)
    means = rng.normal(size=(class_count, feature_count))
    means -= means.mean(axis=0)
    means *= distance / np.linalg.norm(means, axis=1, keepdims=True)
    y, y_test = np.arange(class_count).repeat(class_sizes), np.arange(300) % class_count
    X, X_test = (
        means[labels] + rng.normal(size=(len(labels), feature_count)) for labels in (y, y_test)
    )
    return X, y, X_test, y_test


FEW_SHOT_MODELS = [SVC(), SVC(kernel="linear"), NuSVC(nu=0.05), LinearSVC(), NystromSVC()]
FEW_SHOT_MODELS += [LinearSVC(multi_class="crammer_singer"), RobustSVC(), MaxMarginClassifier()]


@pytest.mark.parametrize("model", FEW_SHOT_MODELS, ids=str)
def test_calibration_preserves_accuracy_for_any_class_sizes(model):
    """With class weights, the accuracy is weighted by them, as the model's objective is."""
    for seed in range(24):
        rng = np.random.default_rng(seed)
        sizes = rng.integers(2, 14, rng.choice([2, 2, 3, 5]))
        sizes = np.full_like(sizes, sizes[0]) if seed % 2 else sizes
        X, y, X_test, y_test = generate_few_shot_data(sizes, 400, rng.uniform(2, 6), rng)
        weights = rng.uniform(0.5, 2, len(y)) * 10.0 ** (seed % 4) if seed % 3 == 1 else None
        class_weights = rng.uniform(0.5, 2, len(sizes)) if seed % 3 == 2 else np.ones(len(sizes))
        uncalibrated = clone(model).set_params(class_weight=dict(enumerate(class_weights)))
        calibrated = clone(uncalibrated).set_params(probability=True, random_state=seed)
        expected, actual = (
            estimator.fit(X, y, weights).score(X_test, y_test, (sizes * class_weights)[y_test])
            for estimator in (uncalibrated, calibrated)
        )
        assert actual >= expected - 0.05, f"seed={seed}, sizes={sizes}"


@pytest.mark.parametrize("sizes", [(3, 3), (8, 8), (13, 13), (4, 4, 4)], ids=str)
@pytest.mark.parametrize("model", [SVC(), LinearSVC(), AutoSVC(C=1, kernel="rbf")], ids=str)
def test_few_shot_probabilities_are_informative(model, sizes, rng):
    X, y, X_test, y_test = generate_few_shot_data(sizes, 400, 7, rng)
    model = clone(model).set_params(probability=True).fit(X, y)
    assert model.score(X, y) == 1 and model.score(X_test, y_test) > 0.95
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.9 * np.log(len(sizes))


def test_calibration_corrects_the_bias_towards_the_larger_class(rng):
    X, y, X_test, y_test = generate_few_shot_data((10, 30), 400, 4, rng)
    assert SVC().fit(X, y).score(X_test, y_test) < 0.7
    assert SVC(probability=True).fit(X, y).score(X_test, y_test) > 0.9


@pytest.mark.parametrize("weight", [1e-3, 1, 1e3])
def test_uninformative_scores_keep_the_neutral_offset(weight):
    scores, signs = np.array([-0.1, 0.2, -0.3, 0.1, 0.3, 0.0]), np.repeat([1.0, -1.0], 3)
    slope, offset = calibrate_scores(scores, signs, np.full(6, weight), 0.5)
    assert slope > 0.5 and offset == 0.5


def test_calibration_uses_sample_weights():
    X, y = make_blobs(1000, gap=0)
    model = SVC(probability=True).fit(X, y, sample_weight=np.where(y, 3, 1))
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    "class_fractions", [(0.92, 0.08), (0.7, 0.2, 0.1), (0.3, *[0.1] * 7)], ids=len
)
@pytest.mark.parametrize(
    "model", [SVC(), NuSVC(nu=0.7), LinearSVC(), NystromSVC(n_components=40)], ids=str
)
def test_class_weights_move_decisions_but_not_probabilities(model, class_fractions, rng):
    y = rng.choice(len(class_fractions), 1000, p=class_fractions)
    X = rng.normal(size=(1000, 2)) + np.c_[np.cos(y), np.sin(y)]
    model = clone(model).set_params(class_weight="balanced", probability=True).fit(X, y)
    probabilities, counts = model.predict_proba(X), np.bincount(y)
    np.testing.assert_allclose(probabilities.mean(axis=0), counts / 1000, atol=0.03)
    np.testing.assert_array_equal(model.predict(X), (probabilities / counts).argmax(axis=1))


@pytest.mark.parametrize(("model", "row_count"), [(SVC(C=100), 900), (LinearSVC(), 2000)], ids=str)
def test_timeout_during_folds_keeps_the_accuracy(model, row_count, monkeypatch):
    """The clock ticks once each time that it is read."""
    X, y = make_blobs(row_count, 12, gap=1.5)
    clock, model = itertools.count(), clone(model).set_params(n_jobs=1, max_time=1e9)
    monkeypatch.setattr("widemargin.engine.runtime.fit_monitor.read_clock", clock.__next__)
    accuracy, solve_ticks = model.fit(X, y).score(X, y), next(clock)
    model.set_params(probability=True).fit(X, y)
    total_ticks, warning_count = next(clock) - solve_ticks, 0
    for limit in np.linspace(solve_ticks + 1, total_ticks, 8):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.set_params(max_time=limit).fit(X, y)
        warning_count += any(warning.category is ConvergenceWarning for warning in caught)
        assert model.score(X, y) > accuracy - 0.03
    assert warning_count


def test_folds_reserve_time_for_remaining_pairs(monkeypatch):
    """A pair takes one second, and its folds four, unless their deadline comes first."""
    clock, solve_pair, solve_folds = [0.0], Formulation.solve, FoldSolver.solve

    def solve_pair_slowly(*arguments):
        result = solve_pair(*arguments)
        clock[0] += 1
        return result

    def solve_folds_slowly(solver, *arguments):
        clock[0] += min(4, solver.context.settings.monitor.get_remaining_seconds())
        return solve_folds(solver, *arguments)

    monkeypatch.setattr("widemargin.engine.runtime.fit_monitor.read_clock", lambda: clock[0])
    monkeypatch.setattr("widemargin.engine.solvers.small_pairs.MIN_CLASSES", 6)
    monkeypatch.setattr(Formulation, "solve", solve_pair_slowly)
    monkeypatch.setattr(FoldSolver, "solve", solve_folds_slowly)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = SVC(probability=True, max_time=25, n_jobs=1).fit(*make_blobs(800, k=5))
    assert model.kkt_gap_ <= model.tol


def test_class_of_zero_weight_has_zero_probability():
    X, y = make_blobs(200, k=4)
    probabilities = SVC(probability=True).fit(X, y, sample_weight=y != 2).predict_proba(X)
    assert not probabilities[:, 2].any()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_binary_sigmoid_has_scikit_learns_signs():
    X, y = make_blobs(200)
    model = SVC(probability=True).fit(X, y)
    expected = 1 / (1 + np.exp(model.probA_ * model.decision_function(X) - model.probB_))
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], expected)


@pytest.mark.parametrize("probability", [False, "deprecated"])
def test_predict_proba_requires_probability_true(probability):
    assert not hasattr(SVC(probability=probability), "predict_proba")
    assert SVC(probability=probability).fit(*make_blobs(20)).probA_.shape == (0,)
