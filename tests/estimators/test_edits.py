"""After an edit, a model, its single-row predictions, its pickle and its model file must agree."""

import pickle

import numpy as np
import pytest
from reference import compute_kernel_matrix, make_blobs
from scipy import sparse
from sklearn.base import clone

from widemargin import SVC, SVR, LinearSVC, LinearSVR, NystromSVC, OneClassSVM, load, margins, save
from widemargin.estimators.kernel_base import KernelEstimator

X, y = make_blobs(300)


def compute_outputs(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def assert_outputs_after_round_trips(expected, model, directory):
    save(model, directory / "model.wm")
    for restored in model, pickle.loads(pickle.dumps(model)), load(directory / "model.wm"):
        np.testing.assert_allclose(compute_outputs(restored, X), expected, atol=1e-9)
        np.testing.assert_allclose(compute_outputs(restored, X[:1]), expected[:1], atol=1e-9)


@pytest.mark.parametrize(
    "params",
    [{"kernel": "linear"}, {"kernel": "precomputed"}, {"gamma": 9, "degree": 2, "coef0": 1}],
    ids=str,
)
@pytest.mark.parametrize("model", [SVC(kernel="poly"), SVR(), OneClassSVM()], ids=str)
def test_set_params_does_not_change_fitted_model(model, params, tmp_path):
    expected = compute_outputs(model := clone(model).fit(X, y), X)
    assert_outputs_after_round_trips(expected, model.set_params(**params), tmp_path)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ["intercept_", "dual_coef_", "support_vectors_"])
@pytest.mark.parametrize("model", [SVC(gamma=0.3), NystromSVC(gamma=0.3, n_components=20)], ids=str)
def test_attribute_edits_apply_to_predictions_pickles_and_files(model, name, container, tmp_path):
    model = clone(model).fit(container(X), y)
    attribute = getattr(model, name)
    elements = attribute.data if sparse.issparse(attribute) else attribute
    for edit in (
        lambda: np.negative(elements, out=elements),
        lambda: setattr(model, name, attribute * 2),
    ):
        compute_outputs(model, X[:1])
        edit()
        vectors, dual = (
            sparse.csr_array(matrix).toarray()
            for matrix in (model.support_vectors_, model.dual_coef_)
        )
        expected = compute_kernel_matrix(X, vectors, gamma=0.3) @ dual[0] + model.intercept_
        assert_outputs_after_round_trips(expected, model, tmp_path)
        np.testing.assert_array_equal(model.predict(X), expected > 0)


def test_linear_kernel_weights_reflect_edited_dual_coef(tmp_path):
    model = SVC(kernel="linear").fit(X, y)
    expected = 3 * X @ model.coef_[0] + 1
    model.dual_coef_ *= 3
    model.intercept_ = 1
    assert_outputs_after_round_trips(expected, model, tmp_path)


def test_reading_attribute_does_not_rebuild_model_on_each_prediction(monkeypatch):
    model = SVC().fit(X, y)
    assert len(model.support_vectors_) == model.dual_coef_.size
    expected = model.predict(X)
    monkeypatch.setattr(KernelEstimator, "_build_model", None)
    np.testing.assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize("container", [np.array, list])
def test_linear_model_predicts_from_assigned_coef(container, tmp_path):
    classifier, regressor = LinearSVC(), LinearSVR()
    classifier.coef_, classifier.intercept_ = container([[2, 0, 0, 0]]), container([1])
    classifier.classes_ = np.array(["no", "yes"])
    regressor.coef_, regressor.intercept_ = container([2, 0, 0, 0]), 1.0
    for model in classifier, regressor:
        assert_outputs_after_round_trips(2 * X[:, 0] + 1, model, tmp_path)
    labels = np.where(X[:, 0] > -0.5, "yes", "no")
    assert classifier.score(X, labels) == 1
    assert margins(classifier, X, labels).width == 1
    with pytest.raises(ValueError, match="expecting 4 features"):
        classifier.predict(X[:, :3])


def test_save_rejects_non_finite_intercept(tmp_path):
    model = SVC().fit(X, y)
    model.intercept_[0] = np.nan
    with pytest.raises(ValueError, match="intercept_"):
        save(model, tmp_path / "model.wm")
