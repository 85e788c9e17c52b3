import numpy as np
import pandas as pd
import pytest
from reference import make_blobs
from scipy import sparse

from widemargin import SVC, SVR, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM

X, y = make_blobs(128, 3)


def replace_element(array, index, value, dtype=float):
    modified = array.astype(dtype)
    modified[index] = value
    return modified


def make_frame(values):
    return pd.DataFrame(values, columns=["age", "height", "mass"])


@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC, SVR, LinearSVR])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((replace_element(X, (5, 2), np.nan), y), "NaN at row 5, column 2"),
        ((make_frame(replace_element(X, (5, 1), np.inf)), y), "infinity at row 5, column 'height'"),
        ((sparse.csr_array(replace_element(X, (9, 1), np.nan)), y), "NaN at row 9, column 1"),
        (
            (make_frame(replace_element(X, (3, 2), "heavy", object)), y),
            "'heavy' at row 3, column 'mass'",
        ),
        ((X, replace_element(y, 4, np.nan)), "y contains NaN at row 4"),
        ((X, y[1:]), "128 rows, but y has 127"),
        ((X[:, 0], y), "2D array"),
        ((X[:0], y[:0]), "0 sample"),
        (
            (X, y, replace_element(np.ones(128), 7, np.inf)),
            "sample_weight contains infinity at row 7",
        ),
        ((X, y, np.zeros(128)), "zero or negative weights"),
        ((X, y, np.ones(3)), "incompatible shapes"),
        ((X * 1e200, y), "Scale the columns"),
        ((sparse.csr_array((128, 2**31)), y), "the limit is 2,147,483,647"),
    ],
)
def test_invalid_data_raises_and_preserves_previous_fit(estimator_class, data, message):
    model = estimator_class().fit(X[:, :2], y)
    expected = model.predict(X[:, :2])
    with pytest.raises(ValueError, match=message):
        model.fit(*data)
    np.testing.assert_array_equal(model.predict(X[:, :2]), expected)


@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, np.ones(128, int)), "1 class: every label is 1"),
        ((X, X[:, 0]), "continuous"),
        ((X, replace_element(y.astype(str), 6, None, object)), "label at row 6 is missing"),
        ((np.zeros((3000, 1)), np.arange(3000)), "3,000 classes; the limit is 2,000"),
        ((X, y, y), "belong to the same class"),
    ],
)
def test_invalid_labels_raise(estimator_class, data, message):
    with pytest.raises(ValueError, match=message):
        estimator_class().fit(*data)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVC(C=0), "'C' parameter of SVC must be a number above 0. Got 0"),
        (SVC(C=np.nan), "'C'"),
        (SVC(kernel="gauss"), "'linear', 'poly', 'rbf', 'sigmoid', .*'precomputed' or a callable"),
        (SVC(gamma=-1), "'gamma'"),
        (SVC(n_jobs=0), "'n_jobs'"),
        (SVC(class_weight={2: 1}), "not in class_weight"),
        (SVC(class_weight={0: -1}), "finite weights"),
        (SVC(kernel="precomputed"), "square"),
        (SVC(kernel=lambda A, B: np.ones((2, 2))), r"should be \(128, 128\)"),
        (SVC(kernel="poly", degree=500, gamma=9), "overflow"),
        (NuSVR(C=np.inf), "finite"),
        (OneClassSVM(nu=1.5), "at most 1"),
        (LinearSVC(penalty="l1", loss="hinge"), "Unsupported set of arguments"),
        (LinearSVR(dual=False), "Unsupported set of arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_parameters_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_infeasible_nu_error_states_maximum_nu():
    labels = np.arange(128) < 32
    with pytest.raises(ValueError, match=r"classes of 96 and 32 rows, nu is at most 0\.5\."):
        NuSVC(nu=0.51).fit(X, labels)
    assert NuSVC(nu=0.51, class_weight="balanced").fit(X, labels).fit_status_ == 0


def test_oversized_precomputed_kernel_raises_before_conversion():
    with pytest.raises(ValueError, match="may span 200,000"):
        SVC(kernel="precomputed").fit(np.broadcast_to(1.0, (10**6, 10**6)), y)


def test_out_of_range_sparse_indices_raise():
    invalid_matrix = sparse.csr_array(X)
    invalid_matrix.indices[5] = 10**6
    with pytest.raises(ValueError, match="indices"):
        SVC().fit(invalid_matrix, y)


@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC])
def test_sparse_indices_edited_in_place_are_canonicalized(estimator_class):
    modified = sparse.csr_matrix(X)
    assert modified.has_canonical_format
    modified.indices[:3], modified.indices[3:6] = [2, 1, 0], [1, 1, 2]
    expected = estimator_class().fit(modified.toarray(), y).decision_function(X)
    np.testing.assert_allclose(
        estimator_class().fit(modified, y).decision_function(X), expected, atol=1e-8
    )


def test_predict_validates_input():
    model = SVC().fit(make_frame(X), y)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(make_frame(X)[["mass", "age", "height"]])
    with pytest.raises(ValueError, match="NaN at row 1, column 'age'"):
        model.predict(make_frame(replace_element(X, (1, 0), np.nan)))
