"""Conversion to and from scikit-learn's SVMs must preserve the predictions."""

import numpy as np
import pytest
from formats.exporters.cases import MODELS, SKLEARN_CLASS_NAMES, make_data
from reference import compute_outputs, make_blobs
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_regressor

import widemargin as wm


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("model", [*MODELS, wm.RobustSVC()], ids=str)
def test_to_sklearn_preserves_predictions(model, n_classes, container):
    X, y, queries = make_data(is_regressor(model), n_classes)
    sklearn_model = wm.to_sklearn(model.fit(container(X), y))
    assert type(sklearn_model) is getattr(svm, type(sklearn_model).__name__)
    for method in "predict", "decision_function", "score_samples":
        if hasattr(model, method):
            expected = getattr(model, method)(queries)
            np.testing.assert_allclose(getattr(sklearn_model, method)(queries), expected, atol=1e-9)


def test_to_sklearn_accepts_precomputed_kernel_and_rejects_unsupported_models():
    X, y = make_blobs(60)
    model = wm.SVC(kernel="precomputed").fit(gram := X @ X.T, y)
    np.testing.assert_allclose(
        compute_outputs(wm.to_sklearn(model), gram), compute_outputs(model, gram)
    )
    unsupported_models = {
        "no laplacian kernel": wm.SVC(kernel="laplacian"),
        "callable kernel": wm.SVC(kernel=lambda a, b: a @ b.T),
        "by its probabilities": wm.LinearSVC(probability=True),
        "prepares its columns": wm.AutoSVC(C=1.0),
    }
    for message, model in unsupported_models.items():
        with pytest.raises(ValueError, match=message):
            wm.to_sklearn(model.fit(X, y))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("name", SKLEARN_CLASS_NAMES)
def test_from_sklearn_preserves_predictions(name, n_classes, container, tmp_path):
    X, y, queries = make_data("SVR" in name, n_classes)
    sklearn_model = getattr(svm, name)().fit(container(X), y)
    wm.save(wm.from_sklearn(sklearn_model), tmp_path / "model.wm")
    converted = wm.load(tmp_path / "model.wm")
    np.testing.assert_allclose(
        compute_outputs(converted, queries), compute_outputs(sklearn_model, queries), atol=1e-10
    )
    np.testing.assert_allclose(
        converted.predict(queries), sklearn_model.predict(queries), atol=1e-10
    )
    assert clone(converted).fit(X, y).n_features_in_ == 3


def test_conversion_preserves_the_fitted_nu():
    X, y = make_blobs(120, 2, gap=0.8)
    with pytest.warns(UserWarning, match="too small for a margin"):
        model = wm.NuSVC(kernel="linear", nu=0.05).fit(X, y)
    exported = wm.to_sklearn(model)
    assert exported.nu == model.nu_[0] > 0.05
    np.testing.assert_array_equal(wm.from_sklearn(exported).nu_, model.nu_, strict=True)
