"""The compiled kernel loop: all sources against each panel of targets, one strip at a time.

A strip's kernel values are summed or stored while they are still in the CPU cache.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.compiled_formulas import add_distance, apply_kernel
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.panels import (
    compute_compressed_inner_products,
    compute_dense_inner_products,
    compute_pairwise_values,
    count_panel_lanes,
    pack_panels,
)
from widemargin.engine.kernels.rare_columns import (
    RareIndex,
    add_rare_inner_products,
    clear_index,
    index_targets,
)
from widemargin.engine.kernels.rows import CHUNK_COLUMNS, SEGMENT_COLUMNS, Rows, get_row_entries
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, allocate_aligned
from widemargin.engine.runtime.jit import as_index, jit, jit_internal

# A weighted sum accumulates in the rows' dtype over this many sources, whose values fit in the L1
# cache. It is a multiple of the six-source register block, and of every transpose size.
SUMMED_SOURCES = 48
# If a panel is read in parts, each part is loaded once for this many sources.
TALL_STRIP_SOURCES = 5 * SUMMED_SOURCES


class RowSelection(NamedTuple):
    rows: Rows
    indices: Array


class SumOutputs(NamedTuple):
    """Sources sections[g] to sections[g + 1] add weights[k, s] K(s, t) to totals[outputs[g, k], t].

    `totals` is padded to whole panels, or to `simd.SHORT_LANE_COUNT` targets. If `reverse` is not
    empty, the p-th panel of a call writes to reverse[p, s] the sum of weights[0, t] K(s, t) over
    its targets.
    """

    weights: Array
    sections: Array
    outputs: Array
    totals: Array
    reverse: Array


class BlockOutputs(NamedTuple):
    """K(s, t) is written to block[slots[s], t] unless `slots` is empty, and to transposed[t, s]
    unless `transposed` is empty. Rows are padded to whole panels."""

    block: Array
    slots: Array
    transposed: Array
    is_streamed: bool = False  # see `simd.store_nontemporal`


class DirectDistanceRule(NamedTuple):
    """A distance is recomputed from differences if the sum of the two rows' norms exceeds
    `min_norm_sum`, and the distance is below absolute_limit + relative_limit * that sum."""

    min_norm_sum: float
    absolute_limit: float
    relative_limit: float


class EvaluationJob(NamedTuple):
    """If `is_symmetric`, the sources begin with the targets. A panel then skips the sources before
    its targets, and writes transposed outputs only for the sources after its targets."""

    kernel: Kernel
    metric: int | None
    sources: RowSelection
    targets: RowSelection
    sums: SumOutputs
    block_outputs: BlockOutputs
    is_symmetric: bool
    direct_distance_rule: DirectDistanceRule | None


class Workspace(NamedTuple):
    """One thread's scratch arrays."""

    panel: Array  # (n_panel_columns + 1, lanes)
    strip: Array  # (sources, lanes)
    lane_rows: Array  # (lanes,)
    flags: Array  # (lanes,)
    rare: RareIndex

    @classmethod
    def from_targets(cls, rows: Rows) -> "Workspace":
        dtype, layout = rows.values.dtype, rows.layout
        lanes, height = count_panel_lanes(dtype), layout.n_panel_columns + 1
        is_tall = layout.n_panel_columns > (SEGMENT_COLUMNS if layout.is_dense else CHUNK_COLUMNS)
        n_sources = TALL_STRIP_SOURCES if is_tall else SUMMED_SOURCES
        buffer = allocate_aligned((height + n_sources, lanes), dtype)
        buffer[height:] = 0
        rare = RareIndex.from_targets(rows, lanes)
        return cls(
            buffer[:height], buffer[height:], np.empty(lanes, np.intp), np.empty(lanes, dtype), rare
        )


@jit
def evaluate_panels(
    job: EvaluationJob, panel_counter: Array, panel_range: tuple[int, int], workspace: Workspace
) -> None:
    """Evaluate panels in `panel_range`, claiming each from the atomic `panel_counter`."""
    simd.disable_loop_optimizations()
    lanes = simd.count_wide_lanes(workspace.panel)
    height = len(workspace.strip)
    sections = job.sums.sections
    while True:
        panel_index = simd.fetch_and_increment(panel_counter)
        if panel_index >= panel_range[1]:
            return
        first_target = panel_index * lanes
        targets = job.targets.indices[first_target : first_target + lanes]
        pack_panels(job.targets.rows, targets, workspace.panel, workspace.lane_rows)
        if len(workspace.rare.spans):
            index_targets(workspace.rare, job.targets.rows, targets)
        for section in range(len(sections) - 1):
            stop = sections[section + 1]
            start = first_target if job.is_symmetric else sections[section]
            for begin in range(start, stop, height):
                sources = job.sources.indices[begin : min(begin + height, stop)]
                _fill_inner_products(job.metric, job.sources.rows, sources, workspace)
                for offset in range(0, len(sources), SUMMED_SOURCES):
                    batch = sources[offset : offset + SUMMED_SOURCES]
                    first_source, count = begin + offset, len(batch)
                    strip = workspace.strip[offset:]
                    _fill_pairwise_values(job.sources.rows, batch, workspace.panel, strip)
                    rule = job.direct_distance_rule
                    _recompute_distances(rule, job, batch, targets, workspace, strip)
                    apply_kernel(job.kernel, strip, as_index(0), count * lanes)
                    _add_weighted_sums(job.sums, section, first_source, count, first_target, strip)
                    _store_strip(job.block_outputs, first_source, count, first_target, strip)
                    skipped = max(0, first_target + lanes - first_source) if job.is_symmetric else 0
                    reverse_row = panel_index - panel_range[0]
                    _write_transposed(
                        job, reverse_row, first_source, skipped, count, first_target, strip
                    )
        if len(workspace.rare.spans):
            clear_index(workspace.rare, job.targets.rows, targets)


@jit_internal
def _fill_inner_products(
    metric: int | None, rows: Rows, sources: Array, workspace: Workspace
) -> None:
    if rows.layout.is_dense:
        compute_dense_inner_products(metric, rows.values, sources, workspace.panel, workspace.strip)
    else:
        compute_compressed_inner_products(metric, rows, sources, workspace.panel, workspace.strip)
        if len(workspace.rare.spans):
            add_rare_inner_products(metric, workspace.rare, rows, sources, workspace.strip)


@jit_internal
def _fill_pairwise_values(rows: Rows, sources: Array, panel: Array, strip: Array) -> None:
    simd.disable_loop_optimizations()
    lanes = simd.count_wide_lanes(panel)
    target_offsets = simd.load_wide(panel, (len(panel) - 1) * lanes)
    for s in range(len(sources)):
        offsets = target_offsets + rows.offsets[np.uint64(sources[s])]
        simd.store(
            strip,
            s * lanes,
            compute_pairwise_values(rows.layout, simd.load_wide(strip, s * lanes), offsets),
        )


@jit_internal
def _add_weighted_sums(
    sums: SumOutputs, section: int, first_source: int, count: int, first_target: int, strip: Array
) -> None:
    simd.disable_loop_optimizations()
    lanes = simd.count_wide_lanes(strip)
    weights, totals = sums.weights, sums.totals
    for k in range(len(weights)):
        position = sums.outputs[section, k] * totals.shape[1] + first_target
        if totals.shape[1] < lanes:
            short_total = simd.fill_short(strip, 0.0)
            for s in range(count):
                short_total = simd.multiply_add(
                    weights[k, first_source + s], simd.load_short(strip, s * lanes), short_total
                )
            simd.accumulate_float64(totals, position, short_total)
            continue
        total = simd.fill_wide(strip, 0.0)
        for s in range(count):
            weight = weights[k, np.uint64(first_source + s)]
            total = simd.multiply_add(weight, simd.load_wide(strip, s * lanes), total)
        simd.accumulate_float64(totals, position, total)


@jit_internal
def _store_strip(
    block_outputs: BlockOutputs, first_source: int, count: int, first_target: int, strip: Array
) -> None:
    simd.disable_loop_optimizations()
    lanes = simd.count_wide_lanes(strip)
    for s in range(count if len(block_outputs.slots) else 0):
        position = (
            block_outputs.slots[first_source + s] * block_outputs.block.shape[1] + first_target
        )
        if block_outputs.is_streamed:
            simd.store_nontemporal(block_outputs.block, position, simd.load_wide(strip, s * lanes))
        else:
            simd.store(block_outputs.block, position, simd.load_wide(strip, s * lanes))


@jit_internal
def _write_transposed(
    job: EvaluationJob,
    reverse_row: int,
    first_source: int,
    skipped_count: int,
    count: int,
    first_target: int,
    strip: Array,
) -> None:
    """Write the outputs in which sources and targets are swapped."""
    simd.disable_loop_optimizations()
    lanes, square_size = simd.count_wide_lanes(strip), simd.count_register_lanes(strip)
    transposed, width = job.block_outputs.transposed, job.block_outputs.transposed.shape[1]
    if len(job.sums.reverse) and skipped_count < count:
        weights = simd.load_wide(job.sums.weights, first_target)
        for s in range(skipped_count, count):
            job.sums.reverse[reverse_row, first_source + s] = simd.reduce_sum(
                weights * simd.load_wide(strip, s * lanes)
            )
    for lane in range(0, min(lanes, len(transposed) - first_target), square_size):
        for s in range(skipped_count, count, square_size):
            position = s * lanes + lane
            destination = (first_target + lane) * width + first_source + s
            if job.block_outputs.is_streamed:
                simd.transpose_nontemporal(strip, position, lanes, transposed, destination, width)
            else:
                simd.transpose(strip, position, lanes, transposed, destination, width)


@jit_internal
def _recompute_distances(
    rule: DirectDistanceRule | None,
    job: EvaluationJob,
    sources: Array,
    targets: Array,
    workspace: Workspace,
    strip: Array,
) -> None:
    simd.disable_loop_optimizations()
    if rule is not None:
        lanes, rows, panel = simd.count_wide_lanes(strip), job.sources.rows, workspace.panel
        for s, row in enumerate(sources):
            norm_sums = simd.load_wide(panel, (len(panel) - 1) * lanes) + rows.offsets[row]
            limits = simd.where_greater(
                norm_sums,
                rule.min_norm_sum,
                norm_sums * rule.relative_limit + rule.absolute_limit,
                -1.0,
            )
            flags = simd.where_greater(limits, simd.load_wide(strip, s * lanes), 1.0, 0.0)
            simd.store(workspace.flags, 0, flags)
            for lane in range(len(targets) if simd.reduce_max(flags) else 0):
                if workspace.flags[lane]:
                    other_entries = get_row_entries(job.targets.rows, targets[lane])
                    strip[s, lane] = _compute_direct_distance(
                        job.metric, get_row_entries(rows, row), other_entries
                    )


@jit_internal
def _compute_direct_distance(
    metric: int | None, entries: tuple[Array, Array], other_entries: tuple[Array, Array]
) -> float:
    simd.disable_loop_optimizations()
    (columns, values), (other_columns, other_values) = entries, other_entries
    a, b, total = 0, 0, 0.0
    while a < len(values) or b < len(other_values):
        in_a = b == len(other_values) or (a < len(values) and columns[a] <= other_columns[b])
        in_b = a == len(values) or (b < len(other_values) and other_columns[b] <= columns[a])
        x, z = values[a] if in_a else 0.0, other_values[b] if in_b else 0.0
        a, b, total = a + in_a, b + in_b, add_distance(metric, x, z, total)
    return total
