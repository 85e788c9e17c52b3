import tracemalloc

import numpy as np
import pytest
from reference import compute_model_kernel, iterate_pair_multipliers, make_blobs, make_documents
from scipy import sparse
from sklearn.preprocessing import scale

from widemargin import SVC
from widemargin.engine.models import voting
from widemargin.engine.models.expansion import Coefficients
from widemargin.engine.models.linear_kernel import LinearKernelModel
from widemargin.engine.models.probability import couple_probabilities, fit_sigmoid

DATA = {
    "dense": make_blobs(900, 6, 5),
    "wide": make_blobs(300, 300, 3, 0.2),
    "one-hot": (
        scale(np.c_[make_blobs(300)[0], np.eye(30)[np.arange(300) % 30]]),
        make_blobs(300, k=3)[1],
    ),
    "text": make_documents(300, k=3),
}


@pytest.mark.parametrize("kernel", ["rbf", "poly", "laplacian", "exponential"])
@pytest.mark.parametrize("data", DATA)
def test_pair_values_match_reference_in_any_batch(data, kernel):
    X, y = DATA[data]
    model = SVC(kernel=kernel, decision_function_shape="ovo").fit(X[:-99], y[:-99])
    values = model.decision_function(X)
    for column, (rows, _, weights, intercept) in zip(
        values.T, iterate_pair_multipliers(model, y[:-99]), strict=True
    ):
        np.testing.assert_allclose(
            column, compute_model_kernel(model, X, X[rows]) @ weights + intercept, atol=1e-11
        )
    np.testing.assert_array_equal(model.decision_function(X[7:8]), values[7:8])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_labels_match_float64_at_decision_boundary(n_classes):
    X, y = make_blobs(2000, k=n_classes)
    model = SVC(decision_function_shape="ovo").fit(X, y)

    def predict_float64(rows):
        values = model.decision_function(rows)
        return values >= 0 if n_classes == 2 else voting.find_winners(values.T, np.zeros(n_classes))

    inside, outside = X[predict_float64(X) == 0][:400], X[predict_float64(X) != 0][:400]
    for _ in range(35):
        middle = (inside + outside) / 2
        is_inside = (predict_float64(middle) == 0)[:, None]
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    queries = np.r_[inside, outside, X, 1e25 * X[:3], 1e200 * X[:3]]
    np.testing.assert_array_equal(model.predict(queries), predict_float64(queries))


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "chi2", "exponential"])
@pytest.mark.parametrize("n_queries", [1, 200])
def test_distant_query_returns_intercept(kernel, n_queries):
    X, y = make_blobs(500)
    model, queries = SVC(kernel=kernel).fit(abs(X), y), np.tile([1.7e308, 0, 1, 0], (n_queries, 1))
    np.testing.assert_allclose(model.decision_function(queries), model.intercept_[0])
    assert (model.predict(queries) == (model.intercept_[0] > 0)).all()


def test_prediction_memory_is_bounded_with_many_classes():
    X = make_blobs(600, 5)[0]
    model = SVC().fit(X, np.arange(600) % 300)
    single_row_scores = np.vstack([model.decision_function(X[row : row + 1]) for row in range(20)])
    model.predict(X[:256])  # builds the float32 model
    for row_count in 31, 250, 256:  # the last batch fills part of a panel, or all of it
        tracemalloc.start()
        scores = model.decision_function(X[:row_count])
        model.predict(X[:row_count])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20  # all the pairs of 256 rows would take 92 MB
        np.testing.assert_array_equal(scores[:20], single_row_scores)


@pytest.mark.parametrize("index", [np.s_[:, :5], np.s_[::2, 3:], np.s_[::-1], np.s_[:, ::2]])
def test_votes_do_not_depend_on_memory_layout(index, rng):
    values = rng.normal(size=(12 if index == np.s_[::2, 3:] else 6, 8))[index]
    expected = voting.compute_one_vs_rest_scores(values.copy(), 4)
    np.testing.assert_array_equal(voting.compute_one_vs_rest_scores(values, 4), expected)


def test_linear_weights_are_accurate_under_cancellation():
    vectors, dual = np.array([[1e15 + 1], [3.0], [1e15]]), np.array([[0.1, 1.0, -0.1]])
    model = LinearKernelModel(Coefficients(dual, np.zeros(1), np.array([3])), vectors, None)
    assert model.weights[0, 0] == pytest.approx(3.1, rel=1e-15)


def test_winner_is_uncertain_only_if_close_votes_could_change_it():
    values = np.array([[1, 1, 0.01], [0.01, 1, 1], [1, -1, 1]]).T
    winners, is_uncertain = voting.find_winners_with_error(values, np.full(3, 0.1), np.zeros(3))
    assert winners.tolist() == [0, 0, 0]
    assert is_uncertain.tolist() == [False, True, False]


def test_fit_sigmoid_recovers_true_parameters(rng):
    scores = rng.normal(size=50_000)
    signs = np.where(rng.logistic(size=50_000) < 2.5 * scores - 1, 1.0, -1.0)
    np.testing.assert_allclose(fit_sigmoid(scores, signs, np.ones(50_000)), [2.5, -1], atol=0.06)
    assert fit_sigmoid(-scores, signs, np.ones(50_000))[0] > 0


def test_coupling_recovers_consistent_probabilities():
    expected = np.array([0.5, 0.3, 0.15, 0.05])
    first, second = np.triu_indices(4, 1)
    log_odds = np.log(expected[first] / expected[second])[:, None]
    np.testing.assert_allclose(
        couple_probabilities(log_odds, np.ones(6), np.zeros(6), 4)[0], expected
    )


@pytest.mark.parametrize("fill_in", [0, 100])
def test_sparse_linear_weights_match_coef_with_and_without_dense_table(fill_in, monkeypatch):
    monkeypatch.setattr("widemargin.engine.models.linear_kernel.MAX_FILL_IN", fill_in)
    X = sparse.random(200, 3000, density=0.005, format="csr", random_state=0)
    model = SVC(kernel="linear", decision_function_shape="ovo").fit(X[:90], np.arange(90) % 5)
    expected = X.toarray() @ model.coef_.toarray().T + model.intercept_
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-12)
