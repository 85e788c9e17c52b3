"""A design matrix in local memory. The caller's X is read in place where possible."""

import threading

import numpy as np

from widemargin.engine.kernels import compression
from widemargin.engine.linear.designs.base import (
    MAX_ORDER,
    SECONDS_PER_BLAS_FLOP,
    Design,
    sum_in_parallel,
)
from widemargin.engine.linear.designs.row_access import (
    AnyRows,
    DenseRows,
    SparseRows,
    add_row,
    add_row_squares,
    compute_squared_norm,
    dot_row,
    prefetch_next_rows,
)
from widemargin.engine.runtime.arrays import Array, Matrix, as_read_only, make_batches
from widemargin.engine.runtime.jit import jit, jit_reductions
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import MIN_PARALLEL_SECONDS, Executor

# A dense array is compressed if that takes at most this fraction of its memory. A nonzero costs two
# to three times as much time as a dense element, so a denser array would gain nothing.
MAX_COMPRESSED_FRACTION = 0.36
# Narrow rows are gathered for BLAS in blocks that stay in the level-2 cache.
NORMAL_BLOCK_ELEMENTS = 1 << 15
# With more rows, or fewer columns per row, the rows' Gram matrix costs more than it saves.
MAX_ROW_SPACE_ROWS, MIN_ROW_SPACE_REDUCTION = 500, 10
# Estimated costs. Strategy depends on such estimates and never on measured time.
SECONDS_PER_ELEMENT, SECONDS_PER_NONZERO = 4e-10, 1e-9


class StoredDesign(Design):
    """`shift` is subtracted from the rows of a dense X. True selects each column's mode."""

    has_row_products = True

    def __init__(self, X: Matrix, shift: Array | bool) -> None:
        self.n_rows, self.n_features = X.shape
        self._row_space: tuple[Array, Array] | None = None
        self._lock = threading.Lock()
        if not isinstance(X, np.ndarray) and self.n_rows * self.n_features <= (
            compression.MAX_DENSIFY_ELEMENTS
        ):
            X = X.toarray()
        is_dense = isinstance(X, np.ndarray)
        self.shift = np.zeros(self.n_features)
        if isinstance(shift, np.ndarray):
            self.shift = shift
        elif shift and is_dense:
            self.shift = compression.find_column_modes(X)
        self.rows = _convert_dense_rows(X, self.shift) if is_dense else to_sparse_rows(X)
        if isinstance(self.rows, DenseRows):
            self.row_seconds = 5e-9 + SECONDS_PER_ELEMENT * self.n_features
            self.outer_product_seconds = (
                self.row_seconds * 2 + SECONDS_PER_BLAS_FLOP * self.n_features**2
            )
            self.max_order = max(MAX_ORDER, np.sqrt(self.rows.elements.size))  # no larger than X
        else:
            self.sparse_rows = self.rows
            nonzeros = len(self.rows.values) / self.n_rows
            self.row_seconds = 5e-9 + SECONDS_PER_NONZERO * nonzeros
            self.outer_product_seconds = self.row_seconds * (2 + nonzeros / 2)

    @lazy_property
    def squared_norms(self) -> Array:
        norms = np.empty(self.n_rows)
        _compute_squared_norms(self.rows, np.zeros(self.n_features), norms)
        return norms

    @lazy_property
    def _max_row_nonzeros(self) -> int:
        assert isinstance(self.rows, SparseRows)
        return int(np.diff(self.rows.starts).max())

    def compute_mean_squared_norm(self, executor: Executor) -> float:
        return self._mean_squared_norm

    @lazy_property
    def _mean_squared_norm(self) -> float:
        if isinstance(self.rows, DenseRows):
            return float(self.squared_norms.mean())
        return _sum_squares(self.rows.values) / self.n_rows

    def matvec(self, weights: Array, executor: Executor) -> Array:
        return self.matvec_masked(weights, np.empty((len(weights), 0), bool), executor)

    def matvec_masked(self, weights: Array, mask: Array, executor: Executor) -> Array:
        scores = np.empty((len(weights), self.n_rows))

        def score_batch(batch: slice) -> None:
            for vector, output_mask, out in zip(weights, mask, scores, strict=True):
                _compute_scores(self.rows, batch.start, vector, output_mask[batch], out[batch])

        seconds = self.row_seconds * len(weights)
        batch_size = min(
            max(self.n_rows / executor.size, MIN_PARALLEL_SECONDS / seconds), 1e-2 / seconds
        )
        executor.map(score_batch, make_batches(self.n_rows, batch_size + 1))
        return scores

    def rmatvec(self, multipliers: Array, executor: Executor) -> Array:
        def add_terms(batch: slice, totals: Array) -> None:
            for row_weights, total in zip(multipliers, totals, strict=True):
                _add_weighted_rows(self.rows, batch.start, row_weights[batch], total)

        shape = len(multipliers), self.n_features + 1
        return sum_in_parallel(
            add_terms, shape, self.n_rows, self.row_seconds * len(multipliers), executor
        )

    def compute_normal_product(
        self, row_weights: Array, vector: Array, executor: Executor
    ) -> Array:
        row_indices = (row_weights != 0).nonzero()[0]

        def add_terms(batch: slice, total: Array) -> None:
            _add_normal_product(self.rows, row_indices[batch], row_weights, vector[0], total[0])

        return sum_in_parallel(
            add_terms, vector.shape, len(row_indices), 2 * self.row_seconds, executor
        )

    def compute_normal_diagonal(self, row_weights: Array, executor: Executor) -> Array:
        def add_terms(batch: slice, total: Array) -> None:
            _add_weighted_squares(self.rows, batch.start, row_weights[batch], total[0])

        shape = 1, self.n_features + 1
        return sum_in_parallel(add_terms, shape, self.n_rows, self.row_seconds, executor)[0]

    def compute_row_space(self, executor: Executor) -> tuple[Array, Array] | None:
        """For a few long dense rows, return their coordinates in an orthonormal basis of their
        span, and that basis as combinations of the rows. The optimal L2 weights lie in the span."""
        is_wide = self.n_rows <= min(MAX_ROW_SPACE_ROWS, self.n_features / MIN_ROW_SPACE_REDUCTION)
        if not (is_wide and isinstance(self.rows, DenseRows)):
            return None
        with self._lock:
            if self._row_space is None:
                all_rows = np.arange(self.n_rows)
                eigenvalues, eigenvectors = np.linalg.eigh(
                    self.compute_row_products(all_rows, all_rows, executor)
                )
                is_nonzero = eigenvalues >= 1e-14 * eigenvalues[-1]
                singular_values = np.sqrt(np.maximum(eigenvalues[is_nonzero], 1e-300))
                self._row_space = (
                    eigenvectors[:, is_nonzero] * singular_values,
                    eigenvectors[:, is_nonzero] / singular_values,
                )
        return self._row_space

    def compute_row_products(
        self, left_rows: Array, right_rows: Array, executor: Executor
    ) -> Array:
        if isinstance(rows := self.rows, SparseRows):
            X = rows.to_csr(self.n_features)
            return (X[right_rows].astype(float) @ X[left_rows].astype(float).T).toarray().T

        def add_terms(part: slice, total: Array) -> None:
            for first in range(part.start, part.stop, 1024):
                columns = slice(first, min(first + 1024, part.stop))
                right_block = rows.elements[right_rows, columns] - rows.shift[columns]
                left_block = (
                    right_block
                    if left_rows is right_rows
                    else rows.elements[left_rows, columns] - rows.shift[columns]
                )
                total += left_block @ right_block.T

        seconds = len(right_rows) * (SECONDS_PER_ELEMENT + SECONDS_PER_BLAS_FLOP * len(left_rows))
        return sum_in_parallel(
            add_terms, (len(left_rows), len(right_rows)), self.n_features, seconds, executor
        )

    def compute_normal_matrix(
        self, row_weights: Array, executor: Executor, columns: Array | None = None
    ) -> Array:
        columns = np.arange(self.n_features) if columns is None else columns
        row_indices, size = (row_weights != 0).nonzero()[0], len(columns) + 1
        if isinstance(rows := self.rows, SparseRows):
            column_map = np.full(self.n_features, size, np.uint32)
            column_map[columns] = np.arange(len(columns))

            def add_terms(batch: slice, total: Array) -> None:
                buffers = (
                    np.empty(self._max_row_nonzeros + 1, np.uint32),
                    np.empty(self._max_row_nonzeros + 1),
                )
                _add_outer_products(
                    rows, row_indices[batch], row_weights, column_map, *buffers, total
                )

        else:

            def add_terms(batch: slice, total: Array) -> None:
                batch_rows = row_indices[batch]
                block = np.empty(
                    (min(len(batch_rows), max(256, size // 2, NORMAL_BLOCK_ELEMENTS // size)), size)
                )
                for sign, combine in (1, np.add), (-1, np.subtract):
                    same_sign_rows = batch_rows[sign * row_weights[batch_rows] > 0]
                    for part in make_batches(len(same_sign_rows), len(block)):
                        filled = block[: part.stop - part.start]
                        _gather_scaled_rows(
                            rows, same_sign_rows[part], row_weights, columns, filled
                        )
                        combine(total, filled.T @ filled, out=total)

        column_fraction = size / (self.n_features + 1) if isinstance(rows, DenseRows) else 1
        total = sum_in_parallel(
            add_terms,
            (size, size),
            len(row_indices),
            self.outer_product_seconds * column_fraction,
            executor,
        )
        return total + total.T if isinstance(rows, SparseRows) else total


def _convert_dense_rows(X: Array, shift: Array) -> AnyRows:
    dtype = np.float32 if X.dtype == np.float32 or X.itemsize <= 2 else np.float64
    if X.size > compression.MAX_DENSIFY_ELEMENTS and (
        12 * compression.estimate_density(X, shift)
        <= MAX_COMPRESSED_FRACTION * np.dtype(dtype).itemsize
    ):
        starts, columns, values = compression.compress(X, shift)
        return SparseRows(starts, as_read_only(columns), as_read_only(values))
    return DenseRows(as_read_only(np.ascontiguousarray(X, dtype)), shift)


def to_sparse_rows(X: Matrix) -> SparseRows:
    columns = np.ascontiguousarray(X.indices).view(f"u{X.indices.itemsize}")
    values = np.ascontiguousarray(X.data)
    return SparseRows(X.indptr.astype(np.uint64), as_read_only(columns), as_read_only(values))


@jit
def _compute_scores(
    rows: AnyRows, first_row: int, vector: Array, mask: Array, scores: Array
) -> None:
    """An empty `mask` selects every row."""
    for i in range(len(scores)):
        is_skipped = len(mask) and not mask[i]
        scores[i] = 0.0 if is_skipped else dot_row(rows, first_row + i, vector) + vector[-1]


@jit
def _add_weighted_rows(rows: AnyRows, first_row: int, row_weights: Array, total: Array) -> None:
    weight_sum = 0.0
    for i in range(len(row_weights)):
        if row_weights[i]:
            add_row(rows, first_row + i, row_weights[i], total)
            weight_sum += row_weights[i]
    total[-1] += weight_sum


@jit
def _add_normal_product(
    rows: AnyRows, row_indices: Array, row_weights: Array, vector: Array, total: Array
) -> None:
    for position, row in enumerate(row_indices):
        prefetch_next_rows(rows, row_indices, position)
        scale = row_weights[row] * (dot_row(rows, row, vector) + vector[-1])
        add_row(rows, row, scale, total)
        total[-1] += scale


@jit
def _add_weighted_squares(
    rows: AnyRows, first_row: int, row_weights: Array, diagonal: Array
) -> None:
    for i in range(len(row_weights)):
        if row_weights[i]:
            add_row_squares(rows, first_row + i, row_weights[i], diagonal)
            diagonal[-1] += row_weights[i]


@jit_reductions
def _sum_squares(values: Array) -> float:
    total = 0.0
    for entry in range(len(values)):
        total += np.float64(values[entry]) ** 2
    return total


@jit
def _compute_squared_norms(rows: AnyRows, zero_buffer: Array, norms: Array) -> None:
    for row in range(len(norms)):
        norms[row] = compute_squared_norm(rows, row, zero_buffer)


@jit
def _gather_scaled_rows(
    rows: DenseRows, row_indices: Array, row_weights: Array, columns: Array, block: Array
) -> None:
    shift = rows.shift
    for i in range(len(row_indices)):
        elements, scale = rows.elements[row_indices[i]], np.sqrt(abs(row_weights[row_indices[i]]))
        if len(columns) == len(shift):
            for c in range(len(shift)):
                block[i, c] = scale * (elements[c] - shift[c])
        else:
            for c in range(len(columns)):
                block[i, c] = scale * (elements[columns[c]] - shift[columns[c]])
        block[i, len(columns)] = scale


@jit
def _add_outer_products(
    rows: SparseRows,
    row_indices: Array,
    row_weights: Array,
    column_map: Array,
    columns: Array,
    values: Array,
    total: Array,
) -> None:
    """The result is total + total'. Columns that `column_map` maps out of range are skipped."""
    for row in row_indices:
        count = np.uint64(0)
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            columns[count], values[count] = column_map[rows.columns[entry]], rows.values[entry]
            count += np.uint64(columns[count] < len(total))
        columns[count], values[count] = len(total) - 1, 1.0
        for a in range(count + np.uint64(1)):
            total_row, scale = total[columns[a]], row_weights[row] * values[a]
            for b in range(a):
                total_row[columns[b]] += scale * values[b]
            total_row[columns[a]] += scale * values[a] / 2
