"""Panels, and the inner products of source rows with them.

A panel holds one target row per lane of a wide vector, transposed and dense, with the targets'
offsets in its last row. A source's inner products with all these targets then take one wide
multiply-add per source entry. A strip holds the inner products of a few sources with one panel.

Each inner product uses the same operations regardless of the adjacent rows, so results do not
depend on the batch or the thread count, and K(x, z) is bitwise equal to K(z, x).
"""

from typing import Any

import numpy as np

from widemargin.engine.kernels.compiled_formulas import add_inner_product, apply_kernel
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.rows import (
    CHUNK_COLUMNS,
    SEGMENT_COLUMNS,
    Layout,
    Rows,
    get_row_entries,
)
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, allocate_aligned, round_up
from widemargin.engine.runtime.jit import as_index, jit, jit_internal

# This many columns of a panel stay in the L2 cache while all sources of a strip are processed.
SLAB_COLUMNS = 4 * SEGMENT_COLUMNS
# Long chunks are too far apart for the hardware prefetcher, so they are prefetched explicitly.
PREFETCH_DISTANCE, MIN_PREFETCH_ENTRIES = 4, 16


def count_panel_lanes(dtype: np.dtype) -> int:
    return simd.WIDE_BYTES // dtype.itemsize


def build_panels(rows: Rows, row_indices: Array) -> Array:
    """Return the rows at `row_indices` as consecutive panels."""
    lanes = count_panel_lanes(rows.values.dtype)
    height = round_up(len(row_indices), lanes) // lanes * (rows.layout.n_panel_columns + 1)
    panels = allocate_aligned((height, lanes), rows.values.dtype)
    pack_panels(rows, row_indices, panels, np.empty(lanes, np.intp))
    return panels


@jit
def pack_panels(rows: Rows, row_indices: Array, panels: Array, lane_rows: Array) -> None:
    """`lane_rows` is a scratch array with one element per lane."""
    simd.disable_loop_optimizations()
    lanes, width = simd.count_wide_lanes(panels), rows.layout.n_panel_columns
    for first in range(0, len(row_indices), lanes):
        panel_start, count = first // lanes * (width + 1), min(lanes, len(row_indices) - first)
        for lane in range(lanes):  # unused lanes repeat the last row
            lane_rows[lane] = row_indices[first + min(lane, count - 1)]
            panels[panel_start + width, lane] = rows.offsets[lane_rows[lane]]
        if rows.layout.is_dense:
            _pack_dense(rows.values, lane_rows, width, panels, panel_start)
        else:
            _pack_compressed(rows, lane_rows, count, panels, panel_start)


@jit_internal
def _pack_dense(
    values: Array, lane_rows: Array, width: int, panels: Array, panel_start: int
) -> None:
    simd.disable_loop_optimizations()
    lanes, square_size = simd.count_wide_lanes(panels), simd.count_register_lanes(panels)
    vectorized_width = width // square_size * square_size
    for lane in range(lanes):
        lane_rows[lane] *= width
        for column in range(vectorized_width, width):
            panels[panel_start + column, lane] = values[lane_rows[lane] + column]
    for lane in range(0, lanes, square_size):
        for column in range(0, vectorized_width, square_size):
            destination = (panel_start + column) * lanes + lane
            simd.transpose(values, column, lane_rows[lane:], panels, destination, lanes)


@jit_internal
def _pack_compressed(
    rows: Rows, lane_rows: Array, count: int, panels: Array, panel_start: int
) -> None:
    simd.disable_loop_optimizations()
    lanes, layout = simd.count_wide_lanes(panels), rows.layout
    for chunk in range(rows.starts.shape[1] - 2):
        first = chunk * CHUNK_COLUMNS
        for column in range(first, min(first + CHUNK_COLUMNS, layout.n_panel_columns)):
            simd.store(panels, (panel_start + column) * lanes, simd.fill_wide(panels, 0.0))
        for lane in range(count):
            row = lane_rows[lane]
            for entry in range(rows.starts[row, chunk], rows.starts[row, chunk + 1]):
                panels[np.uint64(panel_start + rows.columns[entry]), lane] = rows.values[entry]


@jit_internal
def compute_dense_inner_products(
    metric: int | None, values: Array, sources: Array, panel: Array, strip: Array
) -> None:
    """Compute a matrix product in register blocks of six sources by several lanes."""
    simd.disable_loop_optimizations()
    lanes, width, last = simd.count_wide_lanes(panel), len(panel) - 1, len(sources) - 1
    for slab in range(0, width, SLAB_COLUMNS):
        for s in range(0, len(sources), 6):
            a, b = sources[s] * width, sources[min(s + 1, last)] * width
            c, d = sources[min(s + 2, last)] * width, sources[min(s + 3, last)] * width
            e, f = sources[min(s + 4, last)] * width, sources[min(s + 5, last)] * width
            for first in range(slab, min(slab + SLAB_COLUMNS, width), SEGMENT_COLUMNS):
                stop = min(first + SEGMENT_COLUMNS, width)
                for lane in range(0, lanes, simd.count_block_lanes(panel)):
                    sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = simd.fill_block(panel, 0.0)
                    for column in range(first, stop):
                        targets = simd.load_block(panel, column * lanes + lane)
                        sum_a = add_inner_product(
                            metric, values[np.uint64(a + column)], targets, sum_a
                        )
                        sum_b = add_inner_product(
                            metric, values[np.uint64(b + column)], targets, sum_b
                        )
                        sum_c = add_inner_product(
                            metric, values[np.uint64(c + column)], targets, sum_c
                        )
                        sum_d = add_inner_product(
                            metric, values[np.uint64(d + column)], targets, sum_d
                        )
                        sum_e = add_inner_product(
                            metric, values[np.uint64(e + column)], targets, sum_e
                        )
                        sum_f = add_inner_product(
                            metric, values[np.uint64(f + column)], targets, sum_f
                        )
                    position = s * lanes + lane
                    if first:
                        sum_a += simd.load_block(strip, position)
                        sum_b += simd.load_block(strip, position + lanes)
                        sum_c += simd.load_block(strip, position + 2 * lanes)
                        sum_d += simd.load_block(strip, position + 3 * lanes)
                        sum_e += simd.load_block(strip, position + 4 * lanes)
                        sum_f += simd.load_block(strip, position + 5 * lanes)
                    simd.store(strip, position, sum_a)
                    simd.store(strip, position + lanes, sum_b)
                    simd.store(strip, position + 2 * lanes, sum_c)
                    simd.store(strip, position + 3 * lanes, sum_d)
                    simd.store(strip, position + 4 * lanes, sum_e)
                    simd.store(strip, position + 5 * lanes, sum_f)


@jit_internal
def compute_compressed_inner_products(
    metric: int | None, rows: Rows, sources: Array, panel: Array, strip: Array
) -> None:
    """Rare columns are excluded. Each chunk of the panel is used for all sources in turn."""
    simd.disable_loop_optimizations()
    starts, columns, values = rows.starts, rows.columns, rows.values
    lanes, n_chunks, count = simd.count_wide_lanes(panel), starts.shape[1] - 2, len(sources)
    should_prefetch = n_chunks > 1 and len(values) > MIN_PREFETCH_ENTRIES * n_chunks * len(starts)
    for chunk in range(n_chunks):
        for s in range(count):
            row, sums = np.uint64(sources[s]), simd.fill_wide(strip, 0.0)
            if chunk:
                sums = simd.load_wide(strip, s * lanes)
            if should_prefetch:
                next_source, next_chunk = s + PREFETCH_DISTANCE, chunk
                if next_source >= count:
                    next_source, next_chunk = next_source % count, chunk + 1
                _prefetch_chunk(rows, sources[next_source], next_chunk)
            for entry in range(starts[row, chunk], starts[row, chunk + 1]):
                targets = simd.load_wide(panel, columns[entry] * lanes)
                sums = add_inner_product(metric, values[entry], targets, sums)
            simd.store(strip, s * lanes, sums)


@jit_internal
def _prefetch_chunk(rows: Rows, row: int, chunk: int) -> None:
    simd.disable_loop_optimizations()
    start, stop = np.intp(rows.starts[row, chunk]), np.intp(rows.starts[row, chunk + 1])
    for entry in range(start, stop + 8, 16):
        simd.prefetch(rows.columns, entry)
        simd.prefetch(rows.values, entry)
        simd.prefetch(rows.values, entry + 8)


@jit_internal
def compute_pairwise_values(layout: Layout, inner_products: Any, offsets: Any) -> Any:
    """Return distances or dot products. A NaN caused by overflow is propagated."""
    factor, lower_bound = (-2.0, 0.0) if layout.is_radial else (1.0, -np.inf)
    return simd.maximum(lower_bound, simd.multiply_add(inner_products, factor, offsets))


@jit_internal
def fill_row_from_entries(
    kernel: Kernel,
    layout: Layout,
    metric: int | None,
    entries: tuple[Array, Array],
    offset: float,
    panels: Array,
    output: Array,
) -> None:
    """Write the kernel values of one row without rare columns against consecutive panels."""
    simd.disable_loop_optimizations()
    (columns, values), lanes, width = entries, simd.count_wide_lanes(panels), layout.n_panel_columns
    segment = SEGMENT_COLUMNS if layout.is_dense else len(values) + 1
    for first in range(0, len(output), lanes):
        panel_start, inner_products = first * (width + 1), simd.fill_wide(panels, 0.0)
        for start in range(0, len(values), segment):
            sums = simd.fill_wide(panels, 0.0)
            for entry in range(np.uint64(start), np.uint64(min(start + segment, len(values)))):
                targets = simd.load_wide(panels, panel_start + columns[entry] * lanes)
                sums = add_inner_product(metric, values[entry], targets, sums)
            inner_products += sums
        offsets = simd.load_wide(panels, panel_start + width * lanes) + offset
        simd.store(output, first, compute_pairwise_values(layout, inner_products, offsets))
    apply_kernel(kernel, output, as_index(0), len(output))


@jit_internal
def fill_row(kernel: Kernel, rows: Rows, row: int, panels: Array, output: Array) -> None:
    layout, entries, offset = rows.layout, get_row_entries(rows, row), rows.offsets[row]
    if layout.metric:
        fill_row_from_entries(kernel, layout, layout.metric, entries, offset, panels, output)
    else:
        fill_row_from_entries(kernel, layout, None, entries, offset, panels, output)
