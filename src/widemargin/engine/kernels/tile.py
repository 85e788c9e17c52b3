"""The square kernel matrix of a working set, whose rows can be filled in on first use."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.definitions import LINEAR, Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.panels import build_panels, count_panel_lanes, fill_row, pack_panels
from widemargin.engine.kernels.rows import Rows
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, allocate_aligned, round_up
from widemargin.engine.runtime.jit import jit, jit_internal


class PairBlocks(NamedTuple):
    """The kernel blocks of two lists of rows. A tile covers a contiguous range of each list."""

    first: Array  # the first list against itself
    second: Array
    across: Array  # the first against the second
    transposed: Array  # the second against the first
    ranges: Array  # the starts of the two ranges, and the length of the first


class Tile(NamedTuple):
    """A missing row is copied from `blocks` unless that is empty, and otherwise computed."""

    values: Array  # (size, padded size); the padding is finite
    slots: Array  # (size + 1,) each variable's row of `values`, or -1; last, the used row count
    diagonal: Array  # (size,) float64
    blocks: PairBlocks
    kernel: Kernel
    rows: Rows
    row_indices: Array  # (size,) indices into `rows`
    panels: Array  # the tile's data rows, packed


def allocate_block(n_rows: int, n_columns: int, dtype: np.dtype) -> Array:
    """Allocate a block of kernel values, with each row padded to whole panels."""
    return allocate_aligned((n_rows, round_up(n_columns, count_panel_lanes(dtype))), dtype)


def build_full_tile(values: Array) -> Tile:
    """Wrap a filled block as a tile."""
    size = len(values)
    values[:, size:] = 0
    diagonal = values.diagonal().astype(np.float64)
    return _get_empty_tile(values.dtype)._replace(
        values=values, slots=np.arange(size + 1), diagonal=diagonal
    )


def build_lazy_tile(kernel: Kernel, rows: Rows, row_indices: Array, diagonal: Array) -> Tile:
    """Build a tile that computes each row on first use. `rows` must have no rare columns."""
    size, dtype = len(row_indices), rows.values.dtype
    slots = np.full(size + 1, -1)
    slots[size] = 0
    source = (
        _get_empty_tile(dtype).blocks,
        kernel,
        rows,
        row_indices,
        build_panels(rows, row_indices),
    )
    return Tile(allocate_block(size, size, dtype), slots, diagonal, *source)


def build_pair_tile(
    diagonal_blocks: Sequence[Array], cross_blocks: Sequence[Array], sizes: Sequence[int]
) -> Tile:
    """Build a tile over the start of each list of rows; `set_pair_ranges` selects other ranges."""
    (first, second), (across, transposed), size = diagonal_blocks, cross_blocks, sum(sizes)
    blocks = PairBlocks(first, second, across, transposed, np.array([0, 0, sizes[0]]))
    values, slots = allocate_block(size, size, across.dtype), np.empty(size + 1, int)
    tile = _get_empty_tile(across.dtype)._replace(
        values=values, slots=slots, diagonal=np.empty(size), blocks=blocks
    )
    set_pair_ranges(tile, 0, 0)
    return tile


@functools.cache
def _get_empty_tile(dtype: np.dtype) -> Tile:
    rows = Encoding(LINEAR, np.empty((0, 1))).encode(np.empty((0, 1)), dtype.type)
    empty_matrix, no_indices = np.empty((0, 0), dtype), np.empty(0, np.intp)
    blocks = PairBlocks(empty_matrix, empty_matrix, empty_matrix, empty_matrix, no_indices)
    return Tile(
        empty_matrix, no_indices, np.empty(0), blocks, LINEAR, rows, no_indices, empty_matrix
    )


@jit
def set_pair_ranges(tile: Tile, a: int, b: int) -> None:
    simd.disable_loop_optimizations()
    first, second, pair = tile.blocks.first, tile.blocks.second, tile.blocks.ranges
    pair[0], pair[1], first_size = a, b, pair[2]
    for i in range(len(tile.diagonal)):
        tile.slots[i] = -1
        tile.diagonal[i] = (
            first[a + i, a + i]
            if i < first_size
            else second[b + i - first_size, b + i - first_size]
        )
    tile.slots[len(tile.diagonal)] = 0


@jit_internal
def set_tile_rows(tile: Tile, row_indices: Array, diagonal: Array, lane_rows: Array) -> None:
    """Reuse a lazy tile for equally many other rows. `diagonal` is that of the full matrix."""
    simd.disable_loop_optimizations()
    for i in range(len(row_indices)):
        tile.row_indices[i] = row_indices[i]
        tile.diagonal[i] = diagonal[row_indices[i]]
        tile.slots[i] = -1
    tile.slots[len(row_indices)] = 0
    pack_panels(tile.rows, row_indices, tile.panels, lane_rows)


@jit
def add_tile_product(tile: Tile, weights: Array, sums: Array) -> None:
    """sums += K @ weights, with one weight per row of the tile."""
    for index in range(len(weights)):
        if weights[index]:
            weight, row = weights[index], tile.values[fetch_row_slot(tile, index)]
            for t in range(len(sums)):
                sums[t] += weight * row[t]


@jit
def find_slots(tile: Tile, indices: Array, slots: Array) -> None:
    simd.disable_loop_optimizations()
    for i in range(len(indices)):
        slots[i] = fetch_row_slot(tile, indices[i])


@jit_internal
def fetch_row_slot(tile: Tile, index: int) -> int:
    """Return the row of `tile.values` for `index`, and fill that row on first use."""
    simd.disable_loop_optimizations()
    if tile.slots[index] < 0:
        slot = tile.slots[len(tile.diagonal)]
        if len(tile.blocks.ranges):
            _copy_row(tile.blocks, index, len(tile.diagonal), tile.values[slot])
        else:
            fill_row(
                tile.kernel, tile.rows, tile.row_indices[index], tile.panels, tile.values[slot]
            )
        tile.slots[index], tile.slots[len(tile.diagonal)] = slot, slot + 1
    return tile.slots[index]


@jit_internal
def _copy_row(blocks: PairBlocks, index: int, size: int, output: Array) -> None:
    simd.disable_loop_optimizations()
    a, b, first_size = blocks.ranges[0], blocks.ranges[1], blocks.ranges[2]
    if index < first_size:
        left, right = blocks.first[a + index], blocks.across[a + index]
    else:
        left = blocks.transposed[b + index - first_size]
        right = blocks.second[b + index - first_size]
    _copy_elements(left[a:], output, first_size)
    _copy_elements(right[b:], output[first_size:], size - first_size)
    for i in range(size, len(output)):
        output[i] = 0.0


@jit_internal
def _copy_elements(source: Array, target: Array, count: int) -> None:
    simd.disable_loop_optimizations()
    vectorized_count = count // simd.SHORT_LANE_COUNT * simd.SHORT_LANE_COUNT
    for i in range(0, vectorized_count, simd.SHORT_LANE_COUNT):
        simd.store(target, i, simd.load_short(source, i))
    for i in range(vectorized_count, count):
        target[i] = source[i]
