import pickle

import numpy as np
import pandas as pd
import pytest
from reference import compute_kernel_matrix, compute_outputs, make_blobs, make_wave, to_dense
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import widemargin
from widemargin import SVC, LinearSVC, LinearSVR, MaxMarginClassifier, NuSVC

KERNEL_ESTIMATOR_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
CHECKED_ESTIMATORS = [
    *(getattr(widemargin, name)() for name in KERNEL_ESTIMATOR_NAMES),
    LinearSVC(),
    LinearSVR(),
    MaxMarginClassifier(),
    widemargin.RobustSVC(),
    widemargin.SVR(kernel="chi2"),
    widemargin.NystromSVC(),
    widemargin.NystromSVR(),
    widemargin.AutoSVC(C=1.0, gamma=0.3, max_time=None),
    widemargin.AutoSVR(C=1.0, gamma=0.3, max_time=None),
    widemargin.AutoOneClassSVM(max_time=None),
]


INSEPARABLE_DATA_CHECKS = """
    fit_score_takes_y n_features_in_after_fitting positive_only_tag_during_fit estimators_dtypes
    sample_weights_pandas_series sample_weights_not_an_array sample_weights_list dtype_object
    estimators_nan_inf estimator_sparse_tag estimator_sparse_array estimator_sparse_matrix
    classifier_data_not_an_array classifiers_train supervised_y_2d class_weight_classifiers
    non_transformer_estimators_n_iter fit_idempotent fit_check_is_fitted n_features_in
"""
IMBALANCED_DATA_CHECKS = """
    sample_weight_equivalence_on_dense_data sample_weight_equivalence_on_sparse_data
    class_weight_classifiers
"""
# The checks whose data makes the problem infeasible, and what the error must then say.
EXPECTED_FAILURES = {
    MaxMarginClassifier: {
        f"check_{name}": "are not separable" for name in INSEPARABLE_DATA_CHECKS.split()
    },
    NuSVC: {
        f"check_{name}": "is infeasible: with classes" for name in IMBALANCED_DATA_CHECKS.split()
    },
}
# An automatic estimator assigns rows to folds, and copies of a row can be in different folds.
for estimator_class in widemargin.AutoSVC, widemargin.AutoSVR, widemargin.AutoOneClassSVM:
    EXPECTED_FAILURES[estimator_class] = {
        f"check_sample_weight_equivalence_on_{storage}_data": "not equivalent"
        for storage in ("dense", "sparse")
    }


def format_error_chain(error):
    return (
        ""
        if error is None
        else f"{error} {format_error_chain(error.__cause__ or error.__context__)}"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", CHECKED_ESTIMATORS, ids=str)
def test_estimator_passes_sklearn_checks(model):
    expected = EXPECTED_FAILURES.get(type(model), {})
    results = check_estimator(model, expected_failed_checks=expected, on_fail=None)
    assert len(results) > 40
    for result in results:
        assert result["status"] != "failed", result
        if result["status"] == "xfail":
            assert expected[result["check_name"]] in format_error_chain(result["exception"])


@pytest.mark.filterwarnings("ignore")
def test_nusvc_passes_weight_checks_with_feasible_nu():
    results = check_estimator(NuSVC(nu=0.1), on_fail=None)
    assert [
        result["status"] for result in results if "weight_equivalence" in result["check_name"]
    ] == ["passed"] * 2


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
@pytest.mark.parametrize("name", KERNEL_ESTIMATOR_NAMES)
def test_attributes_match_scikit_learn(name, kernel, n_classes, container):
    X, y = make_wave(80, seed=n_classes) if "SVR" in name else make_blobs(80, k=n_classes, gap=0.7)
    X = container(X + 3 * (name == "OneClassSVM"))
    nu_params = {"NuSVC": {"nu": 0.83}, "OneClassSVM": {"nu": 0.47}}.get(name, {})
    model, sklearn_model = (
        getattr(module, name)(kernel=kernel, tol=1e-9, **nu_params).fit(X, y)
        for module in (widemargin, svm)
    )
    names = "support_ support_vectors_ n_support_ dual_coef_ intercept_ coef_ offset_ classes_"
    for attribute in [*names.split(), "class_weight_", "shape_fit_", "fit_status_"]:
        assert hasattr(model, attribute) == hasattr(sklearn_model, attribute)
        if hasattr(sklearn_model, attribute):
            actual, expected = getattr(model, attribute), getattr(sklearn_model, attribute)
            if attribute == "n_support_" and "SVC" not in name:
                # After a sparse fit, scikit-learn reads this one from uninitialised memory.
                expected = np.array([len(sklearn_model.support_)], expected.dtype)
            assert type(actual) is type(expected)
            assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)
            np.testing.assert_allclose(to_dense(actual), to_dense(expected), rtol=2e-3, atol=2e-3)
    assert np.shape(model.n_iter_) == np.shape(sklearn_model.n_iter_)
    np.testing.assert_allclose(
        compute_outputs(model, X), compute_outputs(sklearn_model, X), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("name", [*KERNEL_ESTIMATOR_NAMES, "LinearSVC", "LinearSVR"])
def test_sklearn_default_parameters_are_accepted(name):
    model = getattr(widemargin, name)(**getattr(svm, name)().get_params()).fit(*make_blobs(40))
    assert not hasattr(model, "predict_proba")


@pytest.mark.parametrize(("n_rows", "cache_size"), [(90, 200), (2000, 1)])
def test_custom_kernels_match_built_in_kernel(n_rows, cache_size):
    X, y = make_blobs(n_rows, k=2 + (n_rows < 100))
    weights, K, column_counts = np.arange(n_rows) % 3, compute_kernel_matrix(X, X), []

    def kernel(A, B):
        column_counts.append(len(B))
        return compute_kernel_matrix(np.array(A), np.array(B))

    options = {"tol": 1e-6, "cache_size": cache_size}
    expected = SVC(gamma=1.0, **options).fit(X, y, weights).decision_function(X)
    for model, data in (
        (SVC(kernel="precomputed", **options), K),
        (SVC(kernel=kernel, **options), list(X)),
    ):
        np.testing.assert_allclose(
            model.fit(data, y, weights).decision_function(data), expected, atol=1e-4
        )
        assert weights[model.support_].all()
    assert column_counts[-1] == len(model.support_)


@pytest.mark.parametrize("model", [SVC(), LinearSVC()], ids=str)
def test_input_container_and_dtype_do_not_change_model(model, rng):
    X, y = rng.integers(0, 9, (60, 3)), make_blobs(60)[1]
    expected = clone(model).fit(X.astype(float), y).decision_function(X)
    flipped = sparse.csr_array(X[:, ::-1])
    non_canonical = sparse.csr_array(
        (flipped.data.repeat(2) / 2, 2 - flipped.indices.repeat(2), 2 * flipped.indptr)
    )
    int64_indexed = sparse.csr_array(X)
    int64_indexed.indices = int64_indexed.indices.astype(np.int64)
    int64_indexed.indptr = int64_indexed.indptr.astype(np.int64)
    read_only = np.frombuffer(X.astype(float).tobytes()).reshape(X.shape)
    inputs = [X.astype(dtype) for dtype in ("u1", "f4", ">f8", object)]
    for data in [
        *inputs,
        X.tolist(),
        pd.DataFrame(X),
        np.asfortranarray(X),
        read_only,
        non_canonical,
        int64_indexed,
    ]:
        np.testing.assert_allclose(
            clone(model).fit(data, y).decision_function(data), expected, atol=1e-7
        )
    assert non_canonical.nnz == 2 * flipped.nnz  # the input is not modified


def test_zero_weight_class_is_listed_but_never_predicted():
    X, y = make_blobs(90, k=3)
    model = SVC().fit(X, y, sample_weight=y > 0)
    assert model.classes_.tolist() == [0, 1, 2] and model.n_support_[0] == 0
    np.testing.assert_array_equal(model.predict(X), SVC().fit(X[y > 0], y[y > 0]).predict(X))
    np.testing.assert_array_equal(model.support_vectors_, X[model.support_])


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_parallel_grid_search_matches_serial(backend):
    from joblib import parallel_config

    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [0.01, 1]}, cv=3)
    expected = clone(search).fit(*make_blobs(200)).cv_results_["mean_test_score"]
    with parallel_config(backend, n_jobs=2):
        np.testing.assert_array_equal(
            search.fit(*make_blobs(200)).cv_results_["mean_test_score"], expected
        )


def test_meta_estimators_accept_the_estimators():
    X, y = make_blobs(120, gap=3)
    y[0] = 2  # absent from many bootstrap samples
    assert BaggingClassifier(SVC(), 12, random_state=0).fit(X, y).score(X, y) > 0.95
    X, y = make_blobs(120, 1, gap=4)
    X_with_noise = np.c_[make_blobs(120, 3, gap=0, seed=1)[0], X]
    for model in SVC(kernel="linear"), LinearSVC():
        assert RFE(model, n_features_to_select=1).fit(X_with_noise, y).support_.tolist() == [
            0,
            0,
            0,
            1,
        ]
    assert cross_val_score(SVC(kernel="precomputed"), X @ X.T, y).mean() > 0.9


@pytest.mark.parametrize(
    "model", [SVC(probability=True), SVC(kernel="linear"), LinearSVC()], ids=str
)
def test_pickles_hold_plain_arrays(model):
    X, y = make_blobs(90, k=3)
    expected, content = model.fit(X, y).decision_function(X), pickle.dumps(model)
    assert b"widemargin.engine.models" not in content
    np.testing.assert_array_equal(pickle.loads(content).decision_function(X), expected)


@pytest.mark.parametrize("model", [SVC(verbose=True), LinearSVC(verbose=1)], ids=str)
def test_verbose_progress_bar_reaches_100_percent(model, capsys):
    model.fit(*make_blobs(900, k=3))
    captured = capsys.readouterr()
    assert "100% gap" in captured.err and not captured.out
