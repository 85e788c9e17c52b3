"""Kernel sums for a small batch of dense queries, in one compiled call.

A panel of queries would be nearly empty, so the support vectors are packed instead. The operations
and their order match `evaluate_panels`, so the results are bitwise equal.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.compression import append_row
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.evaluator import Routing, choose_direct_distance_rule
from widemargin.engine.kernels.panel_evaluation import SUMMED_SOURCES
from widemargin.engine.kernels.panels import build_panels, fill_row_from_entries
from widemargin.engine.kernels.rows import Layout, compute_norm_and_offset
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import as_index, jit

# With more queries, or over 16 MB of panels to read per query, `Evaluator` is faster.
MAX_SMALL_BATCH_ROWS, MAX_PACKED_ELEMENTS = 12, 1 << 21
# This many terms of weighted sums cost as much as the setup of an `Evaluator` call.
MAX_TERMS = 12_000


class SmallBatchPredictor(NamedTuple):
    kernel: Kernel
    layout: Layout
    metric: int | None
    shift: Array
    panels: Array
    weights: Array
    routing: Routing
    intercepts: Array

    def compute_decision_values(self, X: Array) -> Array:
        width = len(self.shift)
        kernel_row = np.empty(self.panels.size // (width + 1))
        values = np.zeros((len(self.intercepts), len(X)))
        entries = np.arange(width + 1, dtype=np.uint32), np.empty(width + 1)
        _predict_queries(self, X.astype(np.float64, order="C"), entries, kernel_row, values)
        return values


def should_use_small_batch_path(n_queries: int, n_weights: int) -> bool:
    return n_queries <= MAX_SMALL_BATCH_ROWS or n_queries * n_weights <= MAX_TERMS


def build_small_batch_predictor(
    kernel: Kernel, encoding: Encoding, weights: Array, routing: Routing, intercepts: Array
) -> SmallBatchPredictor | None:
    """Return None if the support vectors are too many, too sparse or too far apart for this
    path."""
    rows, layout = encoding.rows, encoding.layout
    has_rare_columns = layout.n_columns > layout.n_panel_columns
    is_small = 0 < rows.n_rows * layout.n_columns <= MAX_PACKED_ELEMENTS
    if (
        has_rare_columns
        or not is_small
        or choose_direct_distance_rule(kernel, rows)
        or not kernel.definition.metric.allows_negatives
    ):
        return None
    shift = np.zeros(layout.n_columns) if encoding.shift is None else encoding.shift
    arrays = shift, build_panels(rows, np.arange(rows.n_rows)), weights
    return SmallBatchPredictor(
        kernel, layout, layout.metric or None, *arrays, routing, np.array(intercepts)
    )


@jit
def _predict_queries(
    predictor: SmallBatchPredictor,
    queries: Array,
    scratch: tuple[Array, Array],
    kernel_row: Array,
    values: Array,
) -> None:
    simd.disable_loop_optimizations()
    layout = predictor.layout
    shift = predictor.shift
    weights = predictor.weights
    sections = predictor.routing.sections
    for query in range(len(queries)):
        entry_count = len(shift)
        if layout.is_dense:
            for column in range(entry_count):
                scratch[1][column] = queries[query, column] - shift[column]
        else:
            entry_count = as_index(
                append_row(queries[query], shift, scratch[0], scratch[1], np.uint64(0))
            )
        entries = scratch[0][:entry_count], scratch[1][:entry_count]
        _, offset = compute_norm_and_offset(layout, predictor.metric, entries[0], entries[1], shift)
        fill_row_from_entries(
            predictor.kernel,
            layout,
            predictor.metric,
            entries,
            offset,
            predictor.panels,
            kernel_row,
        )
        for section in range(len(sections) - 1):
            for begin in range(sections[section], sections[section + 1], SUMMED_SOURCES):
                for k in range(len(weights)):
                    total = 0.0
                    for s in range(begin, min(begin + SUMMED_SOURCES, sections[section + 1])):
                        total = simd.multiply_add(weights[k, s], kernel_row[s], total)
                    values[predictor.routing.outputs[section, k], query] += total
        for output in range(len(predictor.intercepts)):
            values[output, query] += predictor.intercepts[output]
