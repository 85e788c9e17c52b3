import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import (
    compute_model_kernel,
    compute_outputs,
    make_blobs,
    make_documents,
    make_wave,
    to_dense,
)
from scipy import sparse

import widemargin as wm
from widemargin import explain
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, DEFINITIONS, Kernel
from widemargin.inspection import shapley

X, y = make_blobs(120, d=5)
X3, y3 = make_blobs(120, d=5, k=4, gap=1.5)


def compute_reference_shapley(compute_scores, row, baseline):
    """Return each column's marginal contribution, averaged over all permutations of the columns."""
    ranks = np.array(list(itertools.permutations(range(len(row)))))
    is_present = ranks[:, None] < np.arange(len(row) + 1)[:, None]
    points = np.where(is_present, row, baseline).reshape(-1, len(row))
    scores = compute_scores(points).reshape(len(ranks), -1)
    return np.take_along_axis(np.diff(scores), ranks, axis=1).mean(axis=0)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "model",
    [
        wm.SVC(),
        wm.SVC(gamma=30.0),
        wm.SVC(kernel="linear"),
        wm.SVC(kernel="poly", coef0=1),
        wm.NuSVR(kernel="sigmoid", gamma=0.01),
        wm.SVR(),
        wm.OneClassSVM(),
        wm.LinearSVC(),
        wm.LinearSVR(),
    ],
    ids=repr,
)
def test_contributions_equal_brute_force(model, to_matrix):
    model.fit(to_matrix(X), y)
    explanation = explain(model, to_matrix(X[:2]), baseline=X[5:8])
    for row in range(2):
        expected = [
            compute_reference_shapley(lambda Z: compute_outputs(model, Z), X[row], z)
            for z in X[5:8]
        ]
        np.testing.assert_allclose(
            to_dense(explanation.contributions)[row], np.mean(expected, 0), atol=1e-11
        )
    np.testing.assert_allclose(explanation.scores, compute_outputs(model, X[:2]))
    np.testing.assert_allclose(
        explanation.base_values + explanation.to_frame().sum(axis=1), explanation.scores
    )
    assert explanation.is_exact and "3 given baseline rows" in repr(explanation)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", BUILTIN_KERNEL_NAMES)
def test_explain_matches_reference_for_every_kernel(kernel, to_matrix):
    counts = np.maximum(X, 0)
    model = wm.SVC(kernel=kernel).fit(to_matrix(counts), y)
    explanation = explain(model, to_matrix(counts[:1]), baseline=counts[7], top=1)
    expected = compute_reference_shapley(model.decision_function, counts[0], counts[7])
    np.testing.assert_allclose(to_dense(explanation.contributions)[0], expected, atol=1e-10)
    terms = to_dense(model.dual_coef_) * compute_model_kernel(
        model, counts[:1], model.support_vectors_
    )
    assert abs(explanation.influences[0, 0]) == pytest.approx(abs(terms).max())


@pytest.mark.parametrize("kernel", [kernel.name for kernel in DEFINITIONS if kernel.is_separable])
def test_product_kernel_contributions_are_exact_for_many_columns(kernel, monkeypatch):
    X_wide, labels = make_blobs(60, d=14)
    model = wm.SVC(kernel=kernel).fit(X_wide := abs(X_wide), labels)
    explanation = explain(model, X_wide[:1], baseline=X_wide[1])
    monkeypatch.setattr(shapley, "MAX_ENUMERATED_PLAYERS", 14)
    expected, _ = shapley.compute_generic_values(
        lambda coalitions: model.decision_function(np.where(coalitions, *X_wide[:2])), 14
    )
    assert explanation.is_exact
    np.testing.assert_allclose(explanation.contributions[0], expected, atol=1e-11)


@pytest.mark.parametrize("model", [wm.SVC(decision_function_shape="ovo"), wm.LinearSVC()], ids=repr)
def test_multiclass_score_is_explained_against_runner_up(model):
    explanation = explain(model.fit(X3, y3), X3, baseline=X3.mean(axis=0))
    np.testing.assert_array_equal(explanation.classes[:, 0], model.predict(X3))

    def compute_pair_score(Z, a, b):
        values = model.decision_function(Z)
        if isinstance(model, wm.LinearSVC):
            return values[:, a] - values[:, b]
        pair = list(itertools.combinations(range(4), 2)).index((min(a, b), max(a, b)))
        return np.sign(b - a) * values[:, pair]

    for row, (a, b) in enumerate(explanation.classes[:6]):
        assert explanation.scores[row] == pytest.approx(
            min(compute_pair_score(X3, a, c)[row] for c in {0, 1, 2, 3} - {a})
        )
        expected = compute_reference_shapley(
            lambda Z, a=a, b=b: compute_pair_score(Z, a, b), X3[row], X3.mean(axis=0)
        )
        np.testing.assert_allclose(explanation.contributions[row], expected, atol=1e-11)
    np.testing.assert_allclose(
        explain(model, X3, classes=(3, 1)).scores, compute_pair_score(X3, 3, 1)
    )


@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
def test_reported_support_vectors_have_largest_terms(kernel):
    data = X @ X.T if kernel == "precomputed" else X
    model = wm.SVC(kernel=kernel).fit(data, y)
    values = (
        data[:, model.support_]
        if data is not X
        else compute_model_kernel(model, X, X[model.support_])
    )
    terms, explanation = values * model.dual_coef_, explain(model, data, top=3)
    largest = np.argsort(-abs(terms), axis=1)[:, :3]
    np.testing.assert_array_equal(explanation.support, model.support_[largest])
    np.testing.assert_allclose(explanation.influences, np.take_along_axis(terms, largest, axis=1))
    assert "by training rows" in repr(explanation)


@pytest.mark.parametrize("gamma_scale", [1e-3, 0.1, 1, 30])
def test_adaptive_quadrature_matches_full_order_rule(gamma_scale, rng):
    vectors, weights = rng.normal(size=(300, 2 * shapley.LANES)), rng.normal(size=2 * shapley.LANES)
    row, baseline, gamma = *rng.normal(size=(2, 300)), gamma_scale / 100
    present, absent = (np.exp(-gamma * (vectors - x[:, None]) ** 2) for x in (row, baseline))
    expected = 0
    for node, node_weight in zip(*np.polynomial.legendre.leggauss(150), strict=True):
        factors = absent + (node + 1) / 2 * (present - absent)
        expected += (
            node_weight / 2 * ((present - absent) * factors.prod(axis=0) / factors) @ weights
        )
    distances = ((vectors - baseline[:, None]) ** 2).sum(axis=0)
    actual = shapley.compute_product_values(
        Kernel.from_name("rbf", gamma), vectors, weights, distances, row, baseline, np.arange(300)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-11 * abs(expected).max())


def test_sparse_input_gives_sparse_contributions():
    texts, topics = make_documents(200)
    explanation = explain(wm.SVC().fit(texts, topics), texts[:5])
    assert sparse.issparse(explanation.contributions)
    assert explanation.contributions.nnz <= texts[:5].nnz
    np.testing.assert_allclose(
        explanation.base_values + explanation.contributions.sum(axis=1), explanation.scores
    )


def test_polynomial_contributions_are_estimated_for_many_columns():
    X_wide, target = make_wave(100, d=14)
    explanation = explain(wm.SVR(kernel="poly").fit(X_wide, target), X_wide[:2])
    assert not explanation.is_exact and "Estimated" in repr(explanation)
    np.testing.assert_allclose(
        explanation.base_values + explanation.contributions.sum(axis=1), explanation.scores
    )


def test_automatic_model_is_explained_by_raw_columns():
    table = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")
    mass = table.pop("body_mass_g").fillna(4000)
    table = table[["species", "sex", "bill_length_mm", "flipper_length_mm"]]
    model = wm.AutoSVR(kernel="rbf", C=1.0).fit(table, mass)
    explanation = explain(model, table.iloc[[3]], baseline=table.iloc[200])

    def predict_rows(rows):
        return model.predict(pd.DataFrame(rows, columns=table.columns).infer_objects())

    expected = compute_reference_shapley(predict_rows, *table.iloc[[3, 200]].to_numpy())
    np.testing.assert_allclose(explanation.to_frame().loc[3, table.columns], expected, atol=1e-8)
    support_features = model._transform_input(table.iloc[model.support_])[0]
    np.testing.assert_array_equal(support_features, model.estimator_.support_vectors_)
