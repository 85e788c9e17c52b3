import numpy as np
import pandas as pd
import pytest
from reference import (
    compute_model_kernel,
    iterate_pair_multipliers,
    make_blobs,
    make_wave,
    to_dense,
)
from scipy import sparse
from sklearn import svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin as wm
from widemargin import margins
from widemargin.automatic import outliers

X, y = make_blobs(150)
X3, y3 = make_blobs(150, k=3, gap=1.5)
X_regression, y_regression = make_wave(150)


def test_margin_matches_analytic_solution():
    points, labels = [[-1.0], [3], [-2], [5]], ["no", "yes", "no", "yes"]
    model = wm.MaxMarginClassifier().fit(points, labels)
    result = margins(model, points, labels)
    assert (result.width, result.primal_objective) == pytest.approx((4, 1 / 8))
    np.testing.assert_allclose(result.multipliers, [1 / 8, 1 / 8, 0, 0])
    np.testing.assert_allclose(result.distances, [-2, 2, -3, 4])
    assert result.roles.tolist() == ["on the margin"] * 2 + ["outside the margin"] * 2

    held_out = margins(model, [[2.0], [0], [9]], ["yes"] * 3)
    assert held_out.roles.tolist() == ["inside the margin", "misclassified", "outside the margin"]
    np.testing.assert_allclose(held_out.slacks, [0.5, 1.5, 0])
    assert held_out.width == pytest.approx(4)
    assert np.isnan([*held_out.multipliers, held_out.dual_objective]).all()
    assert "objective" not in repr(held_out) and "yes vs no" in repr(held_out)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_pairwise_margins_match_kernel_matrix(kernel, to_matrix):
    model = wm.SVC(kernel=kernel, C=2).fit(to_matrix(X3), y3)
    result = margins(model, to_matrix(X3), y3)
    for margin, (rows, signs, dual_coef, intercept) in zip(
        result, iterate_pair_multipliers(model, y3), strict=True
    ):
        products = compute_model_kernel(model, X3[rows], X3[rows]) @ dual_coef
        assert margin.width == pytest.approx(2 / np.sqrt(dual_coef @ products))
        np.testing.assert_array_equal(margin.rows, rows)
        np.testing.assert_allclose(margin.multipliers, abs(dual_coef))
        slacks = np.maximum(1 - signs * (products + intercept), 0)
        np.testing.assert_allclose(margin.slacks, slacks, atol=1e-9)
        assert ((margin.roles == "outside the margin") == (dual_coef == 0)).all()
    assert result[2, 0] is result[1] and len(result.to_frame()) == 2 * len(y3)
    assert "0 vs 2" in repr(result)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (wm.SVC(class_weight={0: 3}), (X, y)),
        (wm.SVC(kernel="precomputed"), (X @ X.T, y)),
        (wm.SVC(kernel=lambda A, B: (A @ B.T + 1) ** 2), (X3, y3)),
        (wm.NuSVC(nu=0.4), (X3, y3)),
        (wm.MaxMarginClassifier(budget=80), (X, y)),
        (wm.MaxMarginClassifier(kernel="rbf", gamma=2), (X, y)),
        (wm.RobustSVC(), (X, y)),
        (wm.SVR(C=3), (X_regression, y_regression + 100)),
        (wm.NuSVR(nu=0.3), (X_regression, y_regression)),
        (wm.OneClassSVM(nu=0.2), (X, None)),
        (wm.AutoOneClassSVM(), (X, None)),
        (wm.LinearSVC(), (X3, y3)),
        (wm.LinearSVC(loss="hinge", intercept_scaling=1, class_weight="balanced"), (X, y)),
        (wm.LinearSVC(penalty="l1"), (X, y)),
        (wm.LinearSVC(multi_class="crammer_singer"), (X3, y3)),
        (wm.LinearSVC(multi_class="crammer_singer"), (X, y)),
        (wm.LinearSVR(epsilon=0.3), (X_regression, y_regression)),
        (wm.SVCCV(Cs=[1, 10], gammas=[0.1]), (X, y)),
        (wm.AutoSVC(kernel="rbf", class_weight={1: 4}), (X3, y3)),
        (wm.AutoSVR(kernel="rbf", C=1.0), (X_regression, 1000 * y_regression)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_primal_and_dual_objectives_are_equal(model, data):
    weights = 1 + np.arange(150) % 3 / 2
    result = margins(model.fit(*data, weights), *data, weights)
    np.testing.assert_allclose(result.primal_objective, result.dual_objective, rtol=1e-5)
    frame = result.to_frame()
    assert np.all(result.width > 0) and frame.notna().all(axis=None)
    multipliers = frame.multiplier[frame.slack > 1e-2].abs()
    if getattr(model, "multi_class", "") == "crammer_singer":
        # Only the highest-scoring wrong class has a nonzero multiplier.
        multipliers = multipliers.groupby(level=0).sum()
    assert (multipliers > 0).all() or type(model) is wm.RobustSVC


def test_objectives_are_nan_if_the_fit_used_a_subset_of_the_rows(monkeypatch):
    monkeypatch.setattr(outliers, "MAX_FIT_ROWS", 100)
    result = margins(wm.AutoOneClassSVM().fit(X), X)
    assert np.isnan([result.primal_objective, result.dual_objective]).all()
    assert result.multipliers.sum() == pytest.approx(outliers.ROBUST_NU * 100)


def test_linear_estimators_recover_their_multipliers():
    expected = margins(wm.SVC(kernel="linear").fit(X, y), X, y)
    model = wm.LinearSVC(loss="hinge").fit(X, y)
    actual = margins(model, X, y)
    np.testing.assert_allclose(actual.multipliers, expected.multipliers, atol=1e-5)
    assert actual.counts == expected.counts and actual.width == pytest.approx(expected.width)
    assert np.isnan(margins(model, X[:90], y[:90]).multipliers).all()


def test_tube_width_and_slacks_use_target_units():
    X, y = X_regression, 1000 * y_regression
    model = wm.AutoSVR(kernel="rbf", epsilon=200.0).fit(X, y)
    result, residuals = margins(model, X, y), y - model.predict(X)
    assert result.width == pytest.approx(400)
    np.testing.assert_allclose(result.slacks, np.maximum(abs(residuals) - 200, 0), atol=1e-6)


def test_nu_tube_width_is_recovered_for_converted_model():
    X, y = X_regression, y_regression
    native, converted = wm.NuSVR(nu=0.3).fit(X, y), wm.from_sklearn(svm.NuSVR(nu=0.3).fit(X, y))
    assert margins(native, X, y).counts["outside the tube"] <= 0.3 * len(y)
    assert margins(converted, X, y).width == pytest.approx(2 * native.epsilon_, rel=0.01)


def test_pipeline_multipliers_keep_index_and_require_training_order():
    frame = pd.DataFrame(X, index=np.arange(150) + 1000, columns=list("abcd"))
    model = make_pipeline(StandardScaler(), wm.SVC()).fit(frame, y)
    table = margins(model, frame, y).to_frame()
    np.testing.assert_array_equal(
        table.index[table.multiplier > 0], np.sort(model[-1].support_) + 1000
    )
    assert to_dense(np.isnan(margins(model, frame[::-1], y[::-1]).multipliers)).all()


def test_margins_rejects_invalid_labels_and_foreign_estimators():
    model = wm.SVC().fit(X, y)
    with pytest.raises(ValueError, match="none of the model's classes"):
        margins(model, X, y + 1)
    with pytest.raises(ValueError, match="y needs as many labels"):
        margins(model, X)
    with pytest.raises(TypeError, match="from_sklearn"):
        margins(svm.SVC().fit(X, y), X, y)


@pytest.mark.filterwarnings("ignore:Solver terminated early")
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "model",
    [
        wm.SVC(),
        wm.SVC(max_iter=3),
        wm.SVC(probability=True, class_weight={0: 5}),
        wm.LinearSVC(),
        wm.LinearSVC(probability=True, class_weight={0: 5}),
        wm.LinearSVC(multi_class="crammer_singer"),
    ],
    ids=str,
)
def test_misclassified_role_matches_prediction_errors(model, class_count):
    X, y = make_blobs(300, k=class_count, gap=0.7)
    roles = margins(model.fit(X, y), X, y).to_frame().role
    misclassified = np.unique(roles.index[roles == "misclassified"])
    np.testing.assert_array_equal(misclassified, (model.predict(X) != y).nonzero()[0])


def test_outside_boundary_role_matches_predicted_outliers():
    X, _ = make_blobs(900)
    model = wm.OneClassSVM(nu=0.3, tol=0.5).fit(X)
    np.testing.assert_array_equal(
        margins(model, X).roles == "outside the boundary", model.predict(X) < 0
    )


@pytest.mark.parametrize("model", [wm.SVR(epsilon=0.2), wm.LinearSVR(epsilon=0.2)], ids=repr)
def test_margins_ignores_parameters_set_after_fit(model):
    X, y = make_wave(60, 2)
    before = wm.margins(model.fit(X, y), X, y)
    after = wm.margins(model.set_params(epsilon=1.0, C=50), X, y)
    assert after.width == 0.4 and after.format_statistics() == before.format_statistics()
