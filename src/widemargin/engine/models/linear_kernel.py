"""The fitted model of a linear kernel."""

import zlib

import numpy as np
from scipy import sparse

from widemargin.engine.models.expansion import Coefficients, DecisionModel
from widemargin.engine.models.linear_weights import compute_weight_vectors
from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import Executor

# Sparse weights are densified for a faster product, if that stores at most this many elements per
# nonzero.
MAX_FILL_IN = 16


class LinearKernelModel(DecisionModel):
    """Predicts through one weight vector per output."""

    def __init__(
        self,
        coefficients: Coefficients,
        vectors: Matrix,
        shift: Array | None,
        weights: Matrix | None = None,
    ) -> None:
        """If `weights` is None, it is computed from `vectors`. `shift` is the solver's column
        shift, which only reduces the rounding error of large offsets."""
        super().__init__(coefficients)
        if weights is None:
            weights = _sum_weights(coefficients, vectors, shift)
        self.weights: Matrix = sparse.csr_matrix(weights) if sparse.issparse(vectors) else weights

    @lazy_property
    def _dense_weights(self) -> tuple[Array, Array] | None:
        """For sparse weights: a dense table with a row of zeros and then one row per used column,
        and each column's index in that table. None if the fill-in would exceed `MAX_FILL_IN`."""
        used_columns, n_outputs = np.unique(self.weights.indices), self.weights.shape[0]
        if len(used_columns) * n_outputs > MAX_FILL_IN * self.weights.nnz:
            return None
        table_rows = np.zeros(self.weights.shape[1], np.int32)
        table = np.zeros((len(used_columns) + 1, n_outputs))
        table_rows[used_columns] = np.arange(1, len(table))
        entries = self.weights.tocoo()
        table[table_rows[entries.col], entries.row] = entries.data
        return table, table_rows

    def _compute_batch_values(self, X: Matrix, executor: Executor) -> Array:
        if sparse.issparse(X) and sparse.issparse(self.weights) and self._dense_weights:
            table, table_rows = self._dense_weights
            shape = X.shape[0], len(table)
            products = (
                sparse.csr_array((X.data, table_rows[X.indices], X.indptr), shape) @ table
            ).T
        else:
            products = to_dense(self.weights @ X.T)
        return np.add(products, self.coefficients.intercepts[:, None], order="C")


def _sum_weights(coefficients: Coefficients, vectors: Matrix, shift: Array | None) -> Matrix:
    if shift is not None:
        vectors = to_dense(vectors) - shift
    if isinstance(vectors, np.ndarray):
        return compute_weight_vectors(coefficients.dual, coefficients.build_routing(), vectors)
    return coefficients.to_sparse_matrix() @ vectors


def compute_checksum(coefficients: Coefficients, vectors: Matrix) -> int:
    """Return a CRC of the values that determine the weights, in any storage or byte order."""
    entries = sparse.csr_array(vectors).sorted_indices()
    checksum = 0
    for values in coefficients.dual, coefficients.counts, entries.data, entries.indices:
        checksum = zlib.crc32(np.ascontiguousarray(values, "<f8").data, checksum)
    return checksum
