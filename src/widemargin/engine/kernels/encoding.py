"""Conversion of X to `Rows`, in a layout that is then applied to queries as well."""

import numpy as np

from widemargin.engine.kernels.compression import compress
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.rows import CHUNK_COLUMNS, Layout, Rows, compute_norm_and_offset
from widemargin.engine.kernels.shifts import choose_shifts
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, Matrix, as_read_only, make_batches, to_dense
from widemargin.engine.runtime.jit import as_index, jit
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import Executor

# With more columns than this, rare columns are excluded from the panel.
MAX_UNRANKED_COLUMNS = 1024
# For a column that is nonzero in a smaller fraction of the rows, matching its entries is faster
# than multiplying a panel row.
RARE_COLUMN_DENSITY = 0.04
BATCH_ELEMENTS = 1 << 18  # a batch stays in the L2 cache

_NO_STARTS, _NO_RANKS = np.empty((0, 3), np.uint64), np.empty(0, np.uint32)


class Encoding:
    """The layout and shift for X; `rows` is X encoded in float64.

    One encoding is valid for every gamma, and for every kernel of the same `get_family`. `origin`
    is a shift chosen by the caller, which the row offsets do not compensate for.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        origin: Array | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._X, self._executor, self._kernel = X, executor or Executor(), kernel
        n_rows, width = X.shape
        self._shifts = shifts = choose_shifts(kernel.definition, X, origin)
        self.shift, self._reverse_ranks = shifts.float64, _NO_RANKS
        self._compensated_shift = (
            shifts.float64 if shifts.is_compensated and shifts.float64 is not None else np.empty(0)
        )
        shift_length = (
            float(np.square(self._compensated_shift).sum()) ** 0.5 if shifts.is_compensated else 0.0
        )
        traits = kernel.get_metric_index(), kernel.definition.is_radial, shifts.is_dense
        self.layout = Layout(*traits, width, width, shift_length)
        if shifts.is_dense:
            self.rows = self.encode(X)
        else:
            compressed = compress(X, self.shift)
            self._choose_columns(compressed[1], n_rows)
            self.rows = self._build_compressed_rows(*compressed)

    @staticmethod
    def get_family(kernel: Kernel) -> tuple[int, bool, bool]:
        return kernel.get_metric_index(), kernel.definition.is_radial, kernel.definition.is_linear

    @lazy_property
    def float32_rows(self) -> Rows:
        """The rows of X in float32."""
        if self._shifts.float32 is self.shift:
            return self.rows.to_float32()
        return self.encode(self._X, np.float32, self._executor)

    def encode(self, X: Matrix, dtype: type = np.float64, executor: Executor | None = None) -> Rows:
        if self.layout.is_dense:
            return self._build_dense_rows(X, np.dtype(dtype), executor or self._executor)
        rows = self._build_compressed_rows(*compress(X, self.shift))
        return rows if dtype == np.float64 else rows.to_float32()

    def _choose_columns(self, columns: Array, n_rows: int) -> None:
        n_columns = n_panel_columns = self.layout.n_columns
        n_entries = len(columns)
        if n_columns > MAX_UNRANKED_COLUMNS and n_entries < n_rows * n_columns / 2:
            # Unused columns stay zero, in pages that are never touched.
            counts, seen = np.zeros(n_columns, np.uint32), np.empty(n_entries + 1, np.uint32)
            used = np.sort(seen[: _count_columns(columns, counts, seen)]).astype(np.intp)
            is_common = counts[used] > max(1, RARE_COLUMN_DENSITY * n_rows)
            common = used[is_common]
            n_panel_columns = len(common)
            n_columns = len(used) + 1  # the last represents all columns that only queries use
            counts[np.concatenate((common, used[~is_common]))] = np.arange(len(used), 0, -1)
            self._reverse_ranks = counts
        self.layout = self.layout._replace(n_columns=n_columns, n_panel_columns=n_panel_columns)

    def _build_compressed_rows(self, indptr: Array, columns: Array, values: Array) -> Rows:
        layout, n_rows = self.layout, len(indptr) - 1
        _require_valid_signs(self._kernel, values)
        norms, offsets = np.empty((2, n_rows))
        _compute_norms_and_offsets(
            layout,
            layout.metric or None,
            indptr,
            columns,
            values,
            self._compensated_shift,
            norms,
            offsets,
        )
        if len(self._reverse_ranks):
            ranked = np.empty(len(values) + 1, np.uint32), np.empty(len(values) + 1)
            _renumber_columns(layout, self._reverse_ranks, indptr, columns, values, *ranked)
            columns, values = ranked[0][:-1], ranked[1][:-1]
        n_chunks = max(1, -(-layout.n_panel_columns // CHUNK_COLUMNS)) + 1
        starts = np.empty((n_rows, n_chunks + 1), np.uint64)
        _find_chunk_starts(layout, indptr, columns, starts)
        return Rows(starts, columns, as_read_only(values), offsets, norms, layout)

    def _build_dense_rows(self, X: Matrix, dtype: np.dtype, executor: Executor) -> Rows:
        (n_rows, width), layout = X.shape, self.layout
        shift = self.shift if dtype == np.float64 else self._shifts.float32
        is_contiguous_float = (
            type(X) is np.ndarray and X.dtype in (np.float32, np.float64) and X.flags.c_contiguous
        )
        is_in_place = is_contiguous_float and X.dtype == dtype == np.float64 and shift is None
        values = X if is_in_place else np.empty((n_rows, width), dtype)
        norms, offsets = np.empty(n_rows), np.empty(n_rows, dtype)
        columns = np.arange(width, dtype=np.uint32)
        shift = np.zeros(width) if shift is None else shift

        def encode_batch(batch: slice) -> None:
            block = X[batch] if is_contiguous_float else np.ascontiguousarray(to_dense(X[batch]))
            _require_valid_signs(self._kernel, block)
            output = np.empty((0, width)) if is_in_place else values[batch]
            outputs = np.empty(width), output, norms[batch], offsets[batch]
            _shift_rows(
                layout, layout.metric or None, as_read_only(block), shift, columns, *outputs
            )

        executor.map(
            encode_batch,
            make_batches(n_rows, BATCH_ELEMENTS / width),
            1 + values.size // (2 * BATCH_ELEMENTS),
        )
        return Rows(_NO_STARTS, columns, as_read_only(values.reshape(-1)), offsets, norms, layout)


def _require_valid_signs(kernel: Kernel, values: Array) -> None:
    if not kernel.definition.metric.allows_negatives and (values < 0).any():
        raise ValueError(
            f"Negative values in data: the {kernel.name} kernel requires X >= 0, but "
            f"X contains {float(values.min()):g}. Use another kernel, or MinMaxScaler."
        )


@jit
def _shift_rows(
    layout: Layout,
    metric: int | None,
    block: Array,
    shift: Array,
    columns: Array,
    shifted: Array,
    output: Array,
    norms: Array,
    offsets: Array,
) -> None:
    for row in range(len(block)):
        for column in range(len(shift)):
            shifted[column] = block[row, column] - shift[column]
        for column in range(len(shift) if len(output) else 0):
            output[row, column] = shifted[column]
        norms[row], offsets[row] = compute_norm_and_offset(layout, metric, columns, shifted, shift)


@jit
def _compute_norms_and_offsets(
    layout: Layout,
    metric: int | None,
    indptr: Array,
    columns: Array,
    values: Array,
    shift: Array,
    norms: Array,
    offsets: Array,
) -> None:
    simd.disable_loop_optimizations()
    for row in range(len(norms)):
        span = slice(np.intp(indptr[row]), np.intp(indptr[row + 1]))
        norms[row], offsets[row] = compute_norm_and_offset(
            layout, metric, columns[span], values[span], shift
        )


@jit
def _count_columns(columns: Array, counts: Array, seen: Array) -> int:
    """Fill `counts` per column, list the used columns in `seen`, and return their number."""
    n_seen = np.uint64(0)
    for column in columns:
        seen[n_seen] = column
        n_seen += np.uint64(counts[column] == 0)
        counts[column] += 1
    return as_index(n_seen)


@jit
def _renumber_columns(
    layout: Layout,
    reverse_ranks: Array,
    indptr: Array,
    columns: Array,
    values: Array,
    new_columns: Array,
    new_values: Array,
) -> None:
    """The common, rare and unknown columns each keep their order, so no row needs sorting."""
    simd.disable_loop_optimizations()
    last, end = layout.n_columns - 1, np.uint64(0)
    for row in range(len(indptr) - 1):
        for group in range(3):
            for entry in range(
                indptr[row], indptr[row + 1] if end < indptr[row + 1] else indptr[row]
            ):
                rank = last - reverse_ranks[columns[entry]]
                new_columns[end], new_values[end] = rank, values[entry]
                end += np.uint64((rank >= layout.n_panel_columns) + (rank == last) == group)


@jit
def _find_chunk_starts(layout: Layout, indptr: Array, columns: Array, starts: Array) -> None:
    simd.disable_loop_optimizations()
    rare_chunk = starts.shape[1] - 2
    for row in range(len(starts)):
        entry = indptr[row]
        for chunk in range(rare_chunk):
            starts[row, chunk] = entry
            limit = (chunk + 1) * CHUNK_COLUMNS
            limit = limit if limit < layout.n_panel_columns else layout.n_panel_columns
            while entry < indptr[row + 1] and columns[entry] < limit:
                entry += np.uint64(1)
        starts[row, rare_chunk], starts[row, rare_chunk + 1] = entry, indptr[row + 1]
