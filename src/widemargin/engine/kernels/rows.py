"""The row format that kernels read: dense rows, or compressed rows divided into chunks."""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.compiled_formulas import add_inner_product
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, as_read_only
from widemargin.engine.runtime.jit import jit_internal

# Dense rows are summed in segments of this many columns. That costs 2% in time, and makes the
# rounding error bound almost independent of the row length.
SEGMENT_COLUMNS = 128
# This many columns of a panel (see `panels`) roughly fill the L1 cache.
CHUNK_COLUMNS = 40 * 1024 // simd.WIDE_BYTES


class Layout(NamedTuple):
    """The properties common to all rows of one encoding."""

    metric: int  # index into `METRICS`
    is_radial: bool
    is_dense: bool
    n_columns: int
    n_panel_columns: int  # later columns are rare, and excluded from the panel
    shift_length: float  # the Euclidean length of the shift that the offsets compensate for


class Rows(NamedTuple):
    """Encoded rows. The pairwise value of two rows is the sum of their `offsets` plus their inner
    product, or for a radial kernel, minus twice their inner product.

    Chunk c of compressed row r is entries starts[r, c] to starts[r, c + 1], and the last chunk
    holds the rare columns. Dense rows have no `starts`, and share `columns`.
    """

    starts: Array  # (n, chunks + 1) uint64
    columns: Array  # uint32, ascending within a row
    values: Array  # float32 or float64; flat and read-only, since it may be the caller's X
    offsets: Array  # (n,) in the dtype of `values`
    norms: Array  # (n,) float64
    layout: Layout

    @property
    def n_rows(self) -> int:
        return len(self.norms)

    def to_float32(self) -> "Rows":
        """Return the same rows in float32."""
        with np.errstate(over="ignore"):  # overflow makes the row's error bound unusable
            values, offsets = self.values.astype(np.float32), self.offsets.astype(np.float32)
        return self._replace(values=as_read_only(values), offsets=offsets)

    def take(self, indices: Array) -> "Rows":
        """Return a contiguous copy of the rows at `indices`."""
        if self.layout.is_dense:
            starts, columns = self.starts, self.columns
            values = self.values.reshape(self.n_rows, -1).take(indices, axis=0).ravel()
        else:
            starts = self.starts[indices].view(np.int64)
            lengths = starts[:, -1] - starts[:, 0]
            ends = lengths.cumsum()
            displacements = starts[:, -1] - ends
            entries = displacements.repeat(lengths) + np.arange(ends[-1])
            starts = (starts - displacements[:, None]).view(np.uint64)
            columns, values = self.columns[entries], self.values[entries]
        per_row = self.offsets[indices], self.norms[indices]
        return Rows(starts, columns, as_read_only(values), *per_row, self.layout)

    def count_entries(self) -> Array:
        if self.layout.is_dense:
            return np.full(self.n_rows, self.layout.n_columns)
        return (self.starts[:, -1] - self.starts[:, 0]).astype(np.intp)

    def count_roundings(self) -> Array | int:
        """Per row, return the maximum number of roundings in any term of an inner product."""
        width = self.layout.n_columns
        if self.layout.is_dense:
            return min(width, SEGMENT_COLUMNS) + width // SEGMENT_COLUMNS
        return self.count_entries()

    def compute_unshifted_norms(self) -> Array:
        """Return upper bounds on the norms before the compensated shift, for the error bound."""
        length = self.layout.shift_length
        return (np.sqrt(self.norms) + length) ** 2 if length else self.norms

    def compute_diagonal_pairwise_values(self) -> Array:
        """Return the pairwise value of each row with itself."""
        return np.zeros(self.n_rows) if self.layout.is_radial else self.norms + 2 * self.offsets


@jit_internal
def get_row_entries(rows: Rows, row: int) -> tuple[Array, Array]:
    """Return the columns and values of `row`."""
    if rows.layout.is_dense:
        width = rows.layout.n_columns
        return rows.columns[:], rows.values[row * width : (row + 1) * width]
    start, stop = np.intp(rows.starts[row, 0]), np.intp(rows.starts[row, rows.starts.shape[1] - 1])
    return rows.columns[start:stop], rows.values[start:stop]


@jit_internal
def compute_norm_and_offset(
    layout: Layout, metric: int | None, columns: Array, values: Array, shift: Array
) -> tuple[float, float]:
    """Return the norm and the offset of a float64 row.

    With x = u + shift and z = v + shift, x.z = u.v + (u + shift / 2).shift + (v + shift / 2).shift.
    """
    simd.disable_loop_optimizations()
    lanes, sums = simd.count_lanes(values), simd.fill(values, 0.0)
    vectorized_length = len(values) // lanes * lanes
    for index in range(0, vectorized_length, lanes):
        vector = simd.load(values, index)
        sums = add_inner_product(metric, vector, vector, sums)
    norm = simd.reduce_sum(sums) if vectorized_length else 0.0
    for index in range(vectorized_length, len(values)):
        norm = add_inner_product(metric, values[index], values[index], norm)
    offset = norm if layout.is_radial else layout.shift_length**2 / 2
    for index in range(len(values) if layout.shift_length else 0):
        offset = simd.multiply_add(values[index], shift[columns[index]], offset)
    return norm, offset
