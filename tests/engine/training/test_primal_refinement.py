"""A linear kernel reaches the primal optimum where float64 multipliers cannot represent it."""

import itertools
import pickle

import numpy as np
import onnxruntime
import pytest
from reference import compute_kkt_gap, make_blobs, to_dense
from scipy import optimize, sparse
from sklearn.model_selection import KFold, cross_val_score

import widemargin as wm

LARGE_C = 1e5


def make_unscaled(row_count, class_count=2, seed=0):
    """Return overlapping classes in columns with scales from 0.01 to 1e5, and a linear target."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, class_count, row_count)
    standardized = generator.normal(size=(row_count, 6)) + 0.5 * labels[:, None]
    targets = standardized @ generator.normal(size=6) + generator.normal(size=row_count)
    scales = generator.permutation(np.logspace(-2, 5, 6))
    return (standardized + generator.integers(0, 3, 6)) * scales, labels, targets


def compute_objective(weights, slacks, C):
    return weights @ weights / 2 + C * np.maximum(slacks, 0).sum()


def minimize_slack(X, signs, bounds, epsilon_cost=None):
    """Return the objective at LARGE_C of the solution of the linear program without a penalty:
    signs * (X w + intercept) + epsilon + slacks >= bounds. It is an upper bound on the optimum."""
    scales = X.std(axis=0)
    design = np.c_[signs[:, None] * np.c_[X / scales, np.ones(len(X))], np.ones(len(X))]
    result = optimize.linprog(
        np.r_[np.zeros(X.shape[1] + 1), epsilon_cost or 0, np.ones(len(X))],
        -sparse.hstack([design, sparse.eye_array(len(X))]),
        -bounds,
        bounds=[(None, None)] * (X.shape[1] + 1)
        + [(0, None if epsilon_cost else 0)]
        + [(0, None)] * len(X),
    )
    weights = result.x[: X.shape[1]] / scales
    return weights @ weights / 2 + LARGE_C * result.fun


@pytest.mark.parametrize(
    ("row_count", "class_count", "container"),
    [(200, 2, np.array), (2500, 2, np.array), (300, 3, np.array), (300, 3, sparse.csr_array)],
)
def test_svc_reaches_the_primal_optimum(row_count, class_count, container):
    X, y, _ = make_unscaled(row_count, class_count, seed=row_count)
    model = wm.SVC(kernel="linear", C=LARGE_C, decision_function_shape="ovo").fit(container(X), y)
    assert model.kkt_gap_ <= model.tol
    assert sparse.issparse(model.coef_) == (container is sparse.csr_array)
    assert abs(model.coef_).max() > 0  # SciPy sorts indices in place, and coef_ is read-only
    scores = model.decision_function(container(X)).reshape(row_count, -1)
    np.testing.assert_allclose(scores, X @ to_dense(model.coef_).T + model.intercept_, atol=1e-9)
    for output, pair in enumerate(itertools.combinations(range(class_count), 2)):
        rows = np.isin(y, pair)
        signs = np.where(y[rows] == pair[class_count == 2], 1.0, -1.0)
        slacks = 1 - signs * scores[rows, output]
        objective = compute_objective(to_dense(model.coef_)[output], slacks, LARGE_C)
        assert objective <= (1 + 1e-6) * minimize_slack(X[rows], signs, np.ones(len(signs)))


def test_svc_reaches_the_primal_optimum_with_one_huge_column():
    X, y = make_blobs(300)
    X, signs = X * [1e9, 1, 1, 1], 2.0 * y - 1
    model = wm.SVC(kernel="linear", C=LARGE_C).fit(X, y)
    objective = compute_objective(model.coef_[0], 1 - signs * model.decision_function(X), LARGE_C)
    assert objective <= (1 + 1e-6) * minimize_slack(X, signs, np.ones(len(y)))


@pytest.mark.parametrize("row_count", [150, 2100])
def test_svr_reaches_the_primal_optimum(row_count):
    X, _, y = make_unscaled(row_count, seed=1)
    model = wm.SVR(kernel="linear", C=LARGE_C, epsilon=0.2).fit(X, y)
    objective = compute_objective(model.coef_[0], abs(y - model.predict(X)) - 0.2, LARGE_C)
    signs = np.repeat([1.0, -1.0], row_count)
    assert objective <= (1 + 1e-6) * minimize_slack(np.r_[X, X], signs, np.r_[y, -y] - 0.2)


@pytest.mark.parametrize("nu", [0.3, 1.0])
def test_nu_svr_reaches_the_primal_optimum(nu):
    X, _, y = make_unscaled(150, seed=2)
    model = wm.NuSVR(kernel="linear", C=LARGE_C, nu=nu).fit(X, y)
    residuals = abs(y - model.predict(X))
    objective = min(
        compute_objective(model.coef_[0], residuals - epsilon, LARGE_C)
        + LARGE_C * nu * len(y) * epsilon
        for epsilon in [0.0, *residuals]
    )
    signs = np.repeat([1.0, -1.0], len(y))
    assert objective <= (1 + 1e-6) * minimize_slack(np.r_[X, X], signs, np.r_[y, -y], nu * len(y))


@pytest.mark.parametrize("C", [0.1, 1.0, 10.0])
def test_dual_coefficients_reproduce_the_weights(C):
    X, y, _ = make_unscaled(2500, seed=7)
    model = wm.SVC(kernel="linear", C=C).fit(X, y)
    summed = model.dual_coef_ @ model.support_vectors_
    np.testing.assert_allclose(summed, model.coef_, atol=1e-6 * abs(model.coef_).max())


def test_hard_margin_separates_unscaled_columns():
    X, y = make_blobs(100, 2, gap=8.0)
    X = np.c_[0.03 * X, 1e5 * np.random.default_rng(0).normal(size=100)]
    model = wm.MaxMarginClassifier().fit(X, y)
    assert np.min((2 * y - 1) * model.decision_function(X)) == pytest.approx(1, abs=1e-6)


def score_positive_rate(model, X, y):
    """A callable scorer receives each fold's model, rather than its scores."""
    return np.mean(X @ model.coef_[0] + model.intercept_ > 0)


@pytest.mark.parametrize("row_count", [200, 2600])
@pytest.mark.parametrize("scoring", [None, score_positive_rate])
def test_search_scores_equal_those_of_plain_fits(row_count, scoring):
    X, y, _ = make_unscaled(row_count, seed=3)
    Cs, cv = [1.0, 1e3, LARGE_C], KFold(3)
    search = wm.SVCCV(kernels=["linear"], Cs=Cs, cv=cv, scoring=scoring).fit(X, y)
    results = dict(
        zip(*(search.cv_results_[key] for key in ("param_C", "mean_test_score")), strict=True)
    )
    for C in Cs:
        model = wm.LinearSVC(loss="hinge", C=C, tol=1e-9)
        expected = cross_val_score(model, X, y, cv=cv, scoring=scoring).mean()
        assert results[C] == pytest.approx(expected, abs=2 / row_count)


@pytest.mark.parametrize(
    "model",
    [wm.SVC(probability=True), wm.RobustSVC(), wm.SVC(warm_start=True)],
    ids=["calibrated", "ramp loss", "warm start"],
)
def test_derived_fits_keep_the_accuracy(model):
    X, y, _ = make_unscaled(400, seed=4)
    model.set_params(kernel="linear", C=LARGE_C).fit(X, y).fit(X, y)
    assert model.score(X, y) > wm.LinearSVC(loss="hinge", C=LARGE_C).fit(X, y).score(X, y) - 0.02


@pytest.mark.parametrize(("class_count", "container"), [(2, np.array), (3, sparse.csr_array)])
def test_copies_and_exports_give_the_same_scores(class_count, container, tmp_path):
    X, y, _ = make_unscaled(200, class_count, seed=5)
    model = wm.SVC(kernel="linear", C=LARGE_C).fit(container(X), y)
    wm.save(model, tmp_path / "full.wm")
    wm.save(model, tmp_path / "compact.wm", compact=True)
    wm.to_libsvm(model, tmp_path / "model.txt")
    copies = [
        pickle.loads(pickle.dumps(model)),
        wm.load(tmp_path / "full.wm"),
        wm.load(tmp_path / "compact.wm"),
        wm.from_libsvm(tmp_path / "model.txt"),
        wm.to_sklearn(model),
    ]
    for restored in copies:
        np.testing.assert_allclose(
            restored.decision_function(X), model.decision_function(X), atol=1e-9
        )
    session = onnxruntime.InferenceSession(wm.to_onnx(model).SerializeToString())
    np.testing.assert_array_equal(session.run(["label"], {"X": X})[0], model.predict(X))


@pytest.mark.parametrize("name", ["dual_coef_", "support_vectors_"])
def test_edited_arrays_override_the_stored_weights(name):
    X, y, _ = make_unscaled(200, seed=6)
    model = wm.SVC(kernel="linear", C=LARGE_C).fit(X, y)
    weights = model.coef_.copy()
    model.intercept_ += 1
    np.testing.assert_array_equal(model.coef_, weights)
    getattr(model, name)[:] = 0
    np.testing.assert_allclose(model.coef_, 0, atol=1e-2)
    assert abs(weights).max() > 1


def test_refit_on_scaled_columns_discards_the_stored_weights():
    model = wm.SVC(kernel="linear", C=LARGE_C).fit(*make_unscaled(200)[:2])
    assert "_coef" in model.get_fitted_state()
    X, y = make_blobs(200)
    assert "_coef" not in model.fit(X, y).get_fitted_state()
    assert compute_kkt_gap(model, X, y) <= model.tol
