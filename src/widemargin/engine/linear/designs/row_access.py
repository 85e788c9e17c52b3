"""Row operations for compiled code on the caller's dense or CSR arrays, in their own dtype.

The linear solvers are written once against the generic functions here.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.jit import jit_internal, register_variant

# Beyond this many elements of a row, the hardware prefetcher takes over.
PREFETCH_ITEMS = 256


class DenseRows(NamedTuple):
    elements: Array  # C-contiguous
    shift: Array  # float64, subtracted from each row as it is read


class SparseRows(NamedTuple):
    starts: Array  # uint64
    columns: Array  # unsigned, in any order; the values of duplicates add up
    values: Array

    def to_csr(self, n_columns: int) -> Matrix:
        """Wrap the same arrays in a SciPy matrix."""
        columns = self.columns.view(f"i{self.columns.itemsize}")
        starts = self.starts.astype(columns.dtype if len(columns) < 2**31 else np.int64)
        return sparse.csr_array((self.values, columns, starts), (len(starts) - 1, n_columns))


AnyRows: TypeAlias = DenseRows | SparseRows


def dot_row(rows: AnyRows, row: int, vector: Array) -> float:
    """Return x . vector, ignoring the elements of `vector` beyond the last column."""
    raise NotImplementedError("only compiled code can call this")


def add_row(rows: AnyRows, row: int, scale: float, vector: Array) -> None:
    """vector += scale x"""
    raise NotImplementedError("only compiled code can call this")


def add_row_squares(rows: AnyRows, row: int, scale: float, vector: Array) -> None:
    """vector += scale x^2, where duplicate entries of a column are squared separately."""
    raise NotImplementedError("only compiled code can call this")


def compute_squared_norm(rows: AnyRows, row: int, zero_buffer: Array) -> float:
    """Return |x|^2. `zero_buffer` is scratch space with a zero per column, and is restored."""
    raise NotImplementedError("only compiled code can call this")


def prefetch_row(rows: AnyRows, row: int, later_row: int) -> None:
    """Prefetch the elements of `row`, and the start offset of `later_row`."""
    raise NotImplementedError("only compiled code can call this")


@jit_internal
def prefetch_next_rows(rows: AnyRows, order: Array, position: int) -> int:
    """Prefetch the next row in `order`. Return a later row, whose offset is prefetched too."""
    later_row = order[min(position + 3, len(order) - 1)]
    prefetch_row(rows, order[min(position + 1, len(order) - 1)], later_row)
    return int(later_row)


@register_variant(prefetch_row, DenseRows)
def _prefetch_dense_row(rows: DenseRows, row: int, later_row: int) -> None:
    width = len(rows.shift)
    for column in range(0, min(width, PREFETCH_ITEMS), 8):
        simd.prefetch(rows.elements, row * width + column)


@register_variant(prefetch_row, SparseRows)
def _prefetch_sparse_row(rows: SparseRows, row: int, later_row: int) -> None:
    simd.prefetch(rows.starts, later_row)
    start = np.intp(rows.starts[row])
    for entry in range(start, min(np.intp(rows.starts[row + 1]), start + PREFETCH_ITEMS), 16):
        simd.prefetch(rows.columns, entry)
        simd.prefetch(rows.values, entry)
        simd.prefetch(rows.values, entry + 8)


@register_variant(dot_row, DenseRows)
def _dot_dense_row(rows: DenseRows, row: int, vector: Array) -> float:
    elements, shift, total = rows.elements[row], rows.shift, 0.0
    for column in range(len(shift)):
        total += (elements[column] - shift[column]) * vector[column]
    return total


@register_variant(add_row, DenseRows)
def _add_dense_row(rows: DenseRows, row: int, scale: float, vector: Array) -> None:
    elements, shift = rows.elements[row], rows.shift
    for column in range(len(shift)):
        vector[column] += scale * (elements[column] - shift[column])


@register_variant(add_row_squares, DenseRows)
def _add_dense_squares(rows: DenseRows, row: int, scale: float, vector: Array) -> None:
    elements, shift = rows.elements[row], rows.shift
    for column in range(len(shift)):
        vector[column] += scale * (elements[column] - shift[column]) ** 2


@register_variant(compute_squared_norm, DenseRows)
def _compute_dense_norm(rows: DenseRows, row: int, zero_buffer: Array) -> float:
    elements, shift, total = rows.elements[row], rows.shift, 0.0
    for column in range(len(shift)):
        total += (elements[column] - shift[column]) ** 2
    return total


@register_variant(dot_row, SparseRows)
def _dot_sparse_row(rows: SparseRows, row: int, vector: Array) -> float:
    columns, values, one = rows.columns, rows.values, np.uint64(1)
    entry, stop = rows.starts[row], rows.starts[row + 1]
    even = odd = 0.0  # two accumulators hide the latency of the additions
    while entry + one < stop:
        even += values[entry] * vector[columns[entry]]
        odd += values[entry + one] * vector[columns[entry + one]]
        entry += one + one
    if entry < stop:
        even += values[entry] * vector[columns[entry]]
    return even + odd


@register_variant(add_row, SparseRows)
def _add_sparse_row(rows: SparseRows, row: int, scale: float, vector: Array) -> None:
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        vector[rows.columns[entry]] += scale * rows.values[entry]


@register_variant(add_row_squares, SparseRows)
def _add_sparse_squares(rows: SparseRows, row: int, scale: float, vector: Array) -> None:
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        vector[rows.columns[entry]] += scale * np.float64(rows.values[entry]) ** 2


@register_variant(compute_squared_norm, SparseRows)
def _compute_sparse_norm(rows: SparseRows, row: int, zero_buffer: Array) -> float:
    span = slice(rows.starts[row], rows.starts[row + 1])
    columns, values, total, descent_count = rows.columns[span], rows.values[span], 0.0, 0
    for entry in range(len(values)):
        total += np.float64(values[entry]) ** 2
    next_columns = columns[1:]
    for entry in range(len(next_columns)):
        descent_count += next_columns[entry] <= columns[entry]
    if descent_count:  # the columns are not strictly ascending, so there may be duplicates
        for entry in range(len(values)):
            total += 2 * zero_buffer[columns[entry]] * values[entry]
            zero_buffer[columns[entry]] += values[entry]
        for column in columns:
            zero_buffer[column] = 0
    return total
