import numpy as np
import pytest
from reference import make_blobs, make_documents, to_dense
from scipy import sparse

from widemargin import LinearSVC
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.runtime.threads import Executor


def scramble_entries(X):
    """Return the same matrix, with each entry split in two and each row's columns unsorted."""
    rows = np.tile(X.tocoo().row, 2)
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows))
    values = np.r_[0.25 * X.data, 0.75 * X.data]
    return sparse.csr_array((values[order], np.tile(X.indices, 2)[order], 2 * X.indptr), X.shape)


TEXT = make_documents(400, 600)[0]
MATRICES = {
    "float64": make_blobs(3000, 40)[0],
    "float32": make_blobs(300, 7)[0].astype(np.float32),
    "csr": TEXT,
    "unsorted, with repeats": scramble_entries(TEXT),
    "mostly zeros": TEXT.toarray(),
}


@pytest.mark.parametrize("matrix_name", MATRICES)
def test_products_match_numpy(matrix_name, rng):
    design = StoredDesign(MATRICES[matrix_name], shift=True)
    X = to_dense(MATRICES[matrix_name]) - design.shift
    A, executor = np.c_[X, np.ones(len(X))], Executor(2)
    weights, row_weights = rng.normal(size=(2, A.shape[1])), rng.normal(size=(2, len(A)))
    row_weights[:, ::3] = 0
    normal, indices = A.T @ (row_weights[0, :, None] * A), np.array([1, 2, 5, A.shape[1] - 1])
    for actual, expected in [
        (design.matvec(weights, executor), weights @ A.T),
        (design.rmatvec(row_weights, executor), row_weights @ A),
        (design.squared_norms, (X**2).sum(axis=1)),
        (design.compute_normal_matrix(row_weights[0], executor), normal),
        (
            design.compute_normal_matrix(row_weights[0], executor, indices[:-1]),
            normal[np.ix_(indices, indices)],
        ),
        (
            design.compute_normal_product(row_weights[0], weights[:1], executor),
            weights[:1] @ normal,
        ),
        (
            design.matvec_masked(weights, row_weights > 0, executor),
            weights @ A.T * (row_weights > 0),
        ),
        (
            design.compute_row_products(indices[:2], indices[:3], executor),
            X[indices[:2]] @ X[indices[:3]].T,
        ),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    if "repeats" not in matrix_name:
        np.testing.assert_allclose(
            design.compute_normal_diagonal(row_weights[0], executor), normal.diagonal()
        )


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_fit_is_independent_of_sparse_format_and_thread_count(penalty):
    X, y = make_documents(30_000, 300)  # enough for a second thread in every product
    model, scrambled = LinearSVC(penalty, tol=1e-10), scramble_entries(X)
    columns = scrambled.indices.copy()
    expected = model.set_params(n_jobs=1).fit(X, y).coef_
    np.testing.assert_array_equal(model.set_params(n_jobs=3).fit(X, y).coef_, expected)
    for other in scrambled, X.toarray():
        np.testing.assert_allclose(model.fit(other, y).coef_, expected, atol=1e-3)
    np.testing.assert_array_equal(scrambled.indices, columns)


def test_float32_input_is_not_copied():
    assert np.shares_memory(
        StoredDesign(MATRICES["float32"], True).rows.elements, MATRICES["float32"]
    )
