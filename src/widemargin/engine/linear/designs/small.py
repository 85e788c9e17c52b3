"""A design matrix so small that each product is fastest as one BLAS call on a transposed copy."""

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.compression import MAX_DENSIFY_ELEMENTS
from widemargin.engine.linear.designs.row_access import DenseRows
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor


class SmallDesign(StoredDesign):
    transposed_copy: Array

    def __init__(self, X: Matrix, shift: Array | bool) -> None:
        super().__init__(X, shift)
        assert isinstance(self.rows, DenseRows)
        self.transposed_copy = np.ones((self.n_features + 1, self.n_rows))
        np.subtract(self.rows.elements.T, self.shift[:, None], out=self.transposed_copy[:-1])

    def matvec(self, weights: Array, executor: Executor) -> Array:
        return weights @ self.transposed_copy

    def rmatvec(self, multipliers: Array, executor: Executor) -> Array:
        return multipliers @ self.transposed_copy.T

    def compute_normal_matrix(
        self, row_weights: Array, executor: Executor, columns: Array | None = None
    ) -> Array:
        row_indices = row_weights.nonzero()[0]
        block = self.transposed_copy.take(row_indices, axis=1)
        if columns is not None and len(columns) < self.n_features:
            block = block[np.append(columns, -1)]
        return (block * row_weights[row_indices]) @ block.T


def build_local_design(X: Matrix, shift: Array | bool) -> StoredDesign:
    """If a sparse X has more columns than nonzeros, only its nonzero columns are kept."""
    n_rows, n_features = X.shape
    if isinstance(X, np.ndarray) or not 0 < X.nnz < n_features:
        return (SmallDesign if n_rows * n_features <= MAX_DENSIFY_ELEMENTS else StoredDesign)(
            X, shift
        )
    is_used, new_indices = np.zeros(n_features, bool), np.empty(n_features, X.indices.dtype)
    is_used[X.indices[: X.nnz]] = True
    used_columns = is_used.nonzero()[0]
    new_indices[used_columns] = np.arange(len(used_columns))
    csr_arrays = X.data[: X.nnz], new_indices[X.indices[: X.nnz]], X.indptr
    design = build_local_design(sparse.csr_array(csr_arrays, (n_rows, len(used_columns))), shift)
    design.used_columns, design.n_input_features = used_columns, n_features
    return design
