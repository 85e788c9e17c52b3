"""Seeded property tests on random small problems, which are solved to machine precision, and on
a few that are large enough for the sparse code and for threads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import compute_kkt_gap, compute_outputs, make_blobs, make_documents, make_wave
from scipy import sparse
from sklearn.base import clone

from widemargin import SVC, SVR, LinearSVC, LinearSVR, NuSVC, NuSVR, NystromSVC, OneClassSVM
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.runtime.threads import Executor

pytestmark = pytest.mark.filterwarnings("ignore:.*drown")
C_VALUES, KERNELS = st.sampled_from([0.03, 1, 300]), st.sampled_from(["rbf", "linear", "poly"])
OVO = {"decision_function_shape": st.just("ovo")}
KERNEL_MODELS = st.one_of(
    st.builds(
        SVC, C=C_VALUES, kernel=KERNELS, class_weight=st.sampled_from([None, "balanced"]), **OVO
    ),
    st.builds(NuSVC, nu=st.sampled_from([0.3, 0.45]), **OVO),
    st.builds(SVR, C=C_VALUES, kernel=KERNELS),
    st.builds(NuSVR, C=st.sampled_from([0.3, 1])),
    st.builds(OneClassSVM, nu=st.sampled_from([0.1, 0.5])),
)
MODELS = KERNEL_MODELS | st.builds(
    LinearSVC, C=C_VALUES, loss=st.sampled_from(["hinge", "squared_hinge"])
)
MODELS |= st.builds(LinearSVR, C=C_VALUES)


@st.composite
def draw_problem(draw, models=MODELS):
    model, seed = draw(models), draw(st.integers(0, 10**6))
    n_rows, n_features = draw(st.integers(40, 80)), draw(st.integers(2, 6))
    X, y = (
        make_wave(n_rows, n_features, seed)
        if "SVR" in str(model)
        else make_blobs(n_rows, n_features, draw(st.integers(2, 3)), seed=seed)
    )
    return model, X, y, np.random.default_rng(seed)


def assert_same_outputs(model, fit_args, other_fit_args, queries, other_queries=None):
    expected = compute_outputs(clone(model).fit(*fit_args), queries)
    actual = compute_outputs(
        clone(model).fit(*other_fit_args), queries if other_queries is None else other_queries
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5 * max(1, abs(expected).max()))


@given(draw_problem(KERNEL_MODELS))
def test_fit_satisfies_kkt_conditions(problem):
    model, X, y, rng = problem
    weights = rng.uniform(0.7, 1.5, len(y))
    model.fit(X, y, weights)
    if hasattr(model, "classes_"):
        weights *= model.class_weight_[y]
    assert compute_kkt_gap(model, X, y, weights) < 1e-7


@given(draw_problem())
def test_row_order_does_not_change_model(problem):
    model, X, y, rng = problem
    order = rng.permutation(len(y))
    assert_same_outputs(model, (X, y), (X[order], y[order]), X)


@given(draw_problem().filter(lambda problem: getattr(problem[0], "kernel", "") != "poly"))
def test_feature_shift_does_not_change_model(problem):
    model, X, y, _ = problem
    assert_same_outputs(model, (X, y), (X + 1e5, y), X, X + 1e5)


@given(draw_problem())
def test_sparse_equals_dense(problem):
    model, X, y, rng = problem
    X[rng.random(X.shape) < 0.2] = 0
    assert_same_outputs(model, (X, y), (sparse.csc_array(X), y), X, sparse.csr_matrix(X))


@given(draw_problem())
def test_integer_weights_match_repeated_rows(problem):
    model, X, y, rng = problem
    counts = rng.choice([0, 1, 2], len(y), p=[0.1, 0.6, 0.3])
    assert_same_outputs(model, (X, y, counts), (X.repeat(counts, axis=0), y.repeat(counts)), X)


def test_nusvr_weights_match_repeated_rows_when_intercept_is_not_unique():
    X, y = make_wave(40, 2)
    counts = np.random.default_rng(0).choice([0, 1, 2], len(y), p=[0.1, 0.6, 0.3])
    assert_same_outputs(NuSVR(C=0.3), (X, y, counts), (X.repeat(counts, 0), y.repeat(counts)), X)


LARGE_DATA_MODELS = [
    SVC(decision_function_shape="ovo"),
    SVC(kernel="poly", coef0=1, decision_function_shape="ovo"),
    NuSVC(kernel="laplacian", decision_function_shape="ovo"),
    SVR(),
    NuSVR(kernel="chi2"),
    OneClassSVM(kernel="exponential"),
    LinearSVC(),
    LinearSVC(loss="hinge"),
    LinearSVR(),
]


@pytest.mark.parametrize("model", LARGE_DATA_MODELS, ids=str)
def test_sparse_equals_dense_on_text(model):
    X, y = make_documents(300)
    assert not Encoding(Kernel.from_name("rbf"), X).layout.is_dense
    assert_same_outputs(
        clone(model).set_params(tol=1e-11), (X.toarray(), y), (X, y), X.toarray(), X
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "model", [*LARGE_DATA_MODELS, SVC(probability=True), NystromSVC(n_components=100)], ids=str
)
def test_thread_count_does_not_change_model(model, container, monkeypatch):
    is_linear = not hasattr(model, "kernel")
    X, y = make_blobs(*((8000, 200) if is_linear else (2400, 24)), k=3, gap=3)
    X, thread_counts, original_run = container(np.maximum(X - 0.5, 0)), [], Executor.run_parallel

    def record_thread_count(executor, work, threads):
        thread_counts.append(min(threads, executor.size))
        original_run(executor, work, threads)

    serial = clone(model).set_params(n_jobs=1).fit(X, y)
    monkeypatch.setattr(Executor, "run_parallel", record_thread_count)
    parallel = clone(model).set_params(n_jobs=3).fit(X, y)
    assert max(thread_counts, default=1) > 1
    np.testing.assert_array_equal(
        compute_outputs(serial, X[:500]), compute_outputs(parallel, X[:500])
    )


def test_thread_count_does_not_change_model_with_many_classes():
    X, y = make_blobs(1200, 6, k=20, gap=3)
    serial, parallel = (SVC(probability=True, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3))
    np.testing.assert_array_equal(serial.dual_coef_, parallel.dual_coef_)
    np.testing.assert_array_equal(serial.predict_proba(X), parallel.predict_proba(X))
