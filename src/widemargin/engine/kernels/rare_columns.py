"""Inner products over columns so sparse that a panel would hold mostly zeros.

A panel's entries in those columns are grouped by column. For each source entry, the terms with the
matching target entries are appended to a queue in fixed-length vectors, and the queue is then
summed. A loop over the exact matches would be dominated by branch mispredictions.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.compiled_formulas import add_inner_product
from widemargin.engine.kernels.rows import Rows
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit_internal

_GROUPED, _QUEUED = range(2)


class RareIndex(NamedTuple):
    spans: Array  # (columns, 2) uint32: each column's start and count; zero between panels
    lanes: Array  # (2, entries) uint8: of the grouped entries, and of the queue
    values: Array  # (2, entries)

    @classmethod
    def from_targets(cls, rows: Rows, n_lanes: int) -> "RareIndex":
        n_columns = n_entries = 0
        if rows.layout.n_columns > rows.layout.n_panel_columns:
            longest = np.sort(rows.starts[:, -1] - rows.starts[:, -2])[-n_lanes:]
            n_columns, n_entries = rows.layout.n_columns, int(longest.sum()) + simd.SHORT_LANE_COUNT
        lanes, values = (np.zeros((2, n_entries), dtype) for dtype in (np.uint8, rows.values.dtype))
        return cls(np.zeros((n_columns, 2), np.uint32), lanes, values)


@jit_internal
def index_targets(index: RareIndex, rows: Rows, targets: Array) -> None:
    """Group the entries of `targets` by counting sort. Each start counts down from the group's
    end."""
    simd.disable_loop_optimizations()
    spans, rare_chunk, end = index.spans, rows.starts.shape[1] - 2, 0
    for row in targets:
        for entry in range(rows.starts[row, rare_chunk], rows.starts[row, rare_chunk + 1]):
            spans[rows.columns[entry], 1] += 1
    for lane, row in enumerate(targets):
        for entry in range(rows.starts[row, rare_chunk], rows.starts[row, rare_chunk + 1]):
            column = rows.columns[entry]
            is_new = spans[column, 0] == 0  # a start returns to zero only at its last entry
            end += spans[column, 1] * is_new
            position = np.uint64((end if is_new else spans[column, 0]) - 1)
            spans[column, 0] = position
            index.lanes[_GROUPED, position] = lane
            index.values[_GROUPED, position] = rows.values[entry]


@jit_internal
def clear_index(index: RareIndex, rows: Rows, targets: Array) -> None:
    simd.disable_loop_optimizations()
    rare_chunk = rows.starts.shape[1] - 2
    for row in targets:
        for entry in range(rows.starts[row, rare_chunk], rows.starts[row, rare_chunk + 1]):
            index.spans[rows.columns[entry], 0] = index.spans[rows.columns[entry], 1] = 0


@jit_internal
def add_rare_inner_products(
    metric: int | None, index: RareIndex, rows: Rows, sources: Array, strip: Array
) -> None:
    simd.disable_loop_optimizations()
    spans, lanes, values = index
    rare_chunk = rows.starts.shape[1] - 2
    queue_start = lanes.shape[1]
    zeros = simd.fill_short(values, 0.0)
    for s, row in enumerate(sources):
        end = queue_start
        for entry in range(rows.starts[row, rare_chunk], rows.starts[row, rare_chunk + 1]):
            start, count = spans[rows.columns[entry], 0], spans[rows.columns[entry], 1]
            copied_count = 0
            while True:
                target_values = simd.load_short(values, start + copied_count)
                simd.store(
                    values,
                    end + copied_count,
                    add_inner_product(metric, rows.values[entry], target_values, zeros),
                )
                simd.store(lanes, end + copied_count, simd.load_short(lanes, start + copied_count))
                copied_count += simd.SHORT_LANE_COUNT
                if copied_count >= count:
                    break
            end += count
        strip_row = strip[s]
        for match in range(np.uint64(end - queue_start)):
            strip_row[lanes[_QUEUED, match]] += values[_QUEUED, match]
