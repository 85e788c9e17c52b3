import numpy as np
import onnxruntime
import pandas as pd
import pytest
from reference import to_dense
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import softmax

import widemargin as wm
from widemargin.automatic import kernel_learning, kernel_selection
from widemargin.automatic.batch_losses import BrierBatchLoss, SquaredBatchLoss
from widemargin.automatic.leave_one_out import LAPLACIAN, RBF, evaluate_leave_one_out
from widemargin.tables.piecewise_linear import PiecewiseLinearTransform

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (3500, 12))
y = np.sign(X[:, 0]) + 2 * X[:, 1] * (X[:, 2] > 0.3) + RNG.normal(size=3500) / 5
NOISE = RNG.normal(size=3500) / 10
TRAIN, TEST = slice(500), slice(500, None)


def compute_naive_loo_errors(kernel, features, targets, weights, ridge):
    """Refit the least-squares SVM once without each row."""
    row_count, errors = len(targets), targets.copy()
    gram = np.exp(-cdist(features.T, features.T, "sqeuclidean" if kernel == RBF else "cityblock"))
    system = np.block(
        [[gram + np.diag(ridge / weights), np.ones((row_count, 1))], [np.ones(row_count), 0]]
    )
    padded = np.vstack([targets, np.zeros(targets.shape[1])])
    for row in range(row_count):
        is_train = np.arange(row_count + 1) != row
        errors[row] -= system[row, is_train] @ np.linalg.solve(
            system[np.ix_(is_train, is_train)], padded[is_train]
        )
    return errors


@pytest.mark.parametrize("kernel", [LAPLACIAN, RBF], ids=["laplacian", "rbf"])
@pytest.mark.parametrize("loss_type", [SquaredBatchLoss, BrierBatchLoss])
def test_leave_one_out_gradient_matches_finite_differences_of_refits(rng, kernel, loss_type):
    features, targets = rng.normal(size=(3, 20)) / 2, 2 * np.eye(3)[rng.integers(0, 3, 20)]
    weights, direction, loss = rng.uniform(0.5, 2, 20), rng.normal(size=(3, 20)), loss_type()
    float32_arrays = (array.astype("f") for array in (features, targets, weights))
    result = evaluate_leave_one_out(kernel, loss, *float32_arrays, 0.2)
    expected_mse = np.mean(
        weights[:, None] * compute_naive_loo_errors(kernel, features, targets, weights, 0.2) ** 2
    )
    assert result.mean_squared_error == pytest.approx(expected_mse, rel=1e-4)

    def compute_loss(step, ridge):
        errors = compute_naive_loo_errors(
            kernel, features + step * direction, targets, weights, ridge
        )
        terms = errors**2 / 2
        if loss_type is BrierBatchLoss:
            probabilities = softmax(loss.slope * (targets - errors), axis=1)
            terms = 4 / loss.slope * (probabilities - targets / 2) ** 2
        return weights @ terms.mean(axis=1)

    expected_derivative = (compute_loss(1e-6, 0.2) - compute_loss(0, 0.2)) * 1e6
    assert np.sum(result.feature_gradient * direction) == pytest.approx(
        expected_derivative, rel=1e-2
    )
    expected_derivative = (compute_loss(0, 0.2 + 1e-6) - compute_loss(0, 0.2)) * 1e6
    assert result.ridge_gradient == pytest.approx(expected_derivative, rel=1e-2)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_piecewise_linear_transform_interpolates_and_preserves_zeros(rng, container):
    knots, slopes = np.array([[-1, 0.5, 2], [1, 3, 3.0]]), np.array([[2, 0.1], [4, 0.0]])
    inputs = rng.normal(0, 3, (50, 3)) * (rng.random((50, 3)) < 0.6)
    transformed = to_dense(
        PiecewiseLinearTransform(np.array([2, 0]), knots, slopes).transform(container(inputs))
    )
    np.testing.assert_allclose(transformed[:, 0], np.interp(inputs[:, 2], knots[0], [-2, 1, 1.15]))
    np.testing.assert_allclose(transformed[:, 1], np.interp(inputs[:, 0], [1, 3], [0, 8]))


def test_extended_transform_keeps_its_outer_slopes():
    knots, slopes = np.array([[-1, 0.5, 2], [1, 3, 3.0]]), np.array([[2, 0.1], [4, 0.0]])
    transformed = (
        PiecewiseLinearTransform(np.arange(2), knots, slopes)
        .extend_outer_segments(1.0)
        .transform(np.array([[-3, 9], [9, -0.5]]))
    )
    np.testing.assert_allclose(transformed, [[-6, 20], [1.45, -2]])


@pytest.fixture(scope="module")
def laplacian_model():
    return wm.AutoSVR(max_time=None).fit(X[TRAIN], y[TRAIN])


@pytest.fixture(scope="module")
def rbf_model():
    return wm.AutoSVR(max_time=None).fit(X[TRAIN], compute_smooth_target(X[TRAIN]) + NOISE[TRAIN])


def compute_smooth_target(rows):
    return np.sin(2 * (rows[:, 0] - rows[:, 1] + rows[:, 2])) + rows[:, 3]


def test_learned_rbf_kernel_fits_a_sum_of_columns(rbf_model):
    assert rbf_model.best_params_["kernel"] == "rbf" and "then mixed" in rbf_model.summary()
    assert rbf_model.score(X[TEST], compute_smooth_target(X[TEST])) > 0.98
    assert rbf_model.feature_importances_[:4].sum() > 0.98
    boundary_rows, outside_rows = X[TEST].copy(), X[TEST].copy()
    boundary_rows[:, 3], outside_rows[:, 3] = 1, 1.5
    assert np.mean(rbf_model.predict(outside_rows) - rbf_model.predict(boundary_rows)) > 0.25


def test_learned_laplacian_kernel_ignores_noise_columns_and_fits_steps(laplacian_model):
    standard_model = wm.AutoSVR(kernel="rbf", max_time=None).fit(X[TRAIN], y[TRAIN])
    assert 1 - laplacian_model.score(X[TEST], y[TEST]) < 0.4 * (
        1 - standard_model.score(X[TEST], y[TEST])
    )
    assert (
        "the kernel is learned" in laplacian_model.summary()
        and standard_model.preprocessor_.feature_transform is None
    )
    assert (
        laplacian_model.feature_importances_[:3].sum() > 0.99
        and laplacian_model.feature_importances_.argmax() == 0
    )
    assert (
        standard_model.feature_importances_.argmax() == 0
        and "Relevance\n  0 " in laplacian_model.summary()
    )
    lower, upper = laplacian_model.predict_interval(X[TEST]).T
    assert np.mean((lower <= y[TEST]) & (y[TEST] <= upper)) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("name", ["laplacian_model", "rbf_model"])
def test_learned_kernel_model_supports_save_explain_onnx_and_margins(request, name, tmp_path):
    model, target = (
        request.getfixturevalue(name),
        y if name == "laplacian_model" else compute_smooth_target(X) + NOISE,
    )
    wm.save(model, tmp_path / "model.wm")
    loaded, rows = wm.load(tmp_path / "model.wm"), 1.5 * X[:8]
    np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows))
    explanation = wm.explain(loaded, rows)
    total = explanation.base_values + explanation.contributions.sum(axis=1)
    assert explanation.is_exact and total == pytest.approx(model.predict(rows))
    session = onnxruntime.InferenceSession(wm.to_onnx(loaded).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"X": rows})[0][:, 0], total, atol=1e-8)
    margin = wm.margins(loaded, X[TRAIN], target[TRAIN])
    assert margin.primal_objective == pytest.approx(margin.dual_objective, rel=0.01)


def test_column_that_matters_only_in_negligible_rows_is_pruned():
    table = pd.DataFrame(X[:600, :4], columns=["step", "a", "b", "c"])
    target, weights = (
        np.where(np.arange(600) < 400, X[:600, 0] > 0, X[:600, 1] > 0) * 1.0,
        np.ones(600),
    )
    weights[400:] = 1e-5
    model = wm.AutoSVR(max_time=None).fit(table, target, weights)
    assert model.feature_importances_[0] > 0.99 and "pruned" in model.summary()
    assert model.estimator_.n_features_in_ < 4


def test_linear_target_rejects_the_learned_kernel():
    model = wm.AutoSVR(max_time=None).fit(X[:300], X[:300].sum(axis=1))
    assert "did no better" in model.summary() and model.score(X, X.sum(axis=1)) > 0.99
    assert model.feature_importances_ == pytest.approx(np.full(12, 1 / 12), abs=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_linear_trend_is_extrapolated(seed):
    slopes, rows = np.array([3, 1, -1, 0]), slice(600 * seed, 600 * (seed + 1))
    model = wm.AutoSVR(max_time=None).fit(X[rows, :4], X[rows, :4] @ slopes + 3 * NOISE[rows])
    assert model.score(3 * X[:, :4], 3 * X[:, :4] @ slopes) > 0.95


def test_grouped_noise_gives_probabilities_near_one_half(rng):
    groups = np.arange(900) // 3
    rows, labels = X[groups] + rng.normal(size=(900, 12)) / 100, (rng.random(300) < 0.5)[groups]
    model = wm.AutoSVC(probability=True, max_time=None).fit(rows, labels, groups=groups)
    assert abs(model.predict_proba(X[TEST]) - 0.5).mean() < 0.1


def test_learned_kernel_is_independent_of_n_jobs(laplacian_model):
    single_threaded = wm.AutoSVR(max_time=None, n_jobs=1).fit(X[TRAIN], y[TRAIN])
    np.testing.assert_array_equal(single_threaded.predict(X), laplacian_model.predict(X))


def test_kernel_learning_timeout_falls_back_to_standard_kernels(monkeypatch):
    monkeypatch.setattr(kernel_selection, "LEARNING_TIME_FRACTION", 0.0)
    monkeypatch.setattr(kernel_learning, "evaluate_leave_one_out", None)
    assert (
        wm.AutoSVC(max_time=1e9).fit(X[:300, :2], y[:300] > 0).preprocessor_.feature_transform
        is None
    )
