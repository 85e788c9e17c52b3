"""Kernel values between two sets of rows in one dtype, computed in short multithreaded calls."""

import functools
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.panel_evaluation import (
    SUMMED_SOURCES,
    BlockOutputs,
    DirectDistanceRule,
    EvaluationJob,
    RowSelection,
    SumOutputs,
    Workspace,
    evaluate_panels,
)
from widemargin.engine.kernels.panels import count_panel_lanes
from widemargin.engine.kernels.rows import SEGMENT_COLUMNS, Rows
from widemargin.engine.kernels.tile import allocate_block
from widemargin.engine.runtime.arrays import CACHE_LINE_BYTES, Array, allocate_aligned, round_up
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.simd import REGISTER_BYTES, SHORT_LANE_COUNT
from widemargin.engine.runtime.threads import MAX_CALL_SECONDS, MIN_PARALLEL_SECONDS, Executor

# Estimated float32 costs of a kernel value. Strategies depend on these rather than on timings, so
# that results are deterministic.
SECONDS_PER_VALUE, SECONDS_PER_NONZERO, SECONDS_PER_DENSE_ELEMENT = 3e-10, 3e-11, 1.2e-11
# If gamma times a norm exceeds this, cancellation leaves float64 values fewer than ten digits.
MAX_ACCURATE_EXPONENT = 1e5
NEGLIGIBLE_EXPONENT = 80.0  # exp(-80) is negligible in a float64 sum
# Every panel reads all the sources, so with at least GATHER_PANELS panels, sources that average
# fewer than GATHER_ENTRIES entries are first copied to contiguous memory.
GATHER_PANELS, GATHER_ENTRIES = 24, 200
# Limits the buffer of a symmetric product, which has one element per panel and source.
MAX_REVERSE_ELEMENTS = 1 << 21
STREAMED_BYTES = 4 << 20  # a block this large does not stay in the L1 or L2 cache
# The rounding counts in the error bound, excluding those of the inner product.
PAIRWISE_ROUNDINGS, SUM_ROUNDINGS = 12, SUMMED_SOURCES + 6
# While a value's relative error is below MAX_FIRST_ORDER_ERROR, HIGHER_ORDER_FACTOR covers the
# terms that the first-order bound omits.
MAX_FIRST_ORDER_ERROR, HIGHER_ORDER_FACTOR = 0.005, 1.05

_NO_SLOTS, _NO_SUMS = np.empty(0, np.intp), np.empty((0, 0))
_ONE_OUTPUT = np.zeros((1, 1), np.intp)


class Routing(NamedTuple):
    """Weight row k of sources sections[g] to sections[g + 1] adds to output outputs[g, k]."""

    sections: Array
    outputs: Array
    n_outputs: int

    @classmethod
    def create_identity(cls, n_outputs: int, n_sources: int) -> "Routing":
        return cls(np.array([0, n_sources]), np.arange(n_outputs)[None], n_outputs)


class Evaluator:
    def __init__(self, kernel: Kernel, source_rows: Rows, target_rows: Rows) -> None:
        self.kernel, self.source_rows, self.target_rows = kernel, source_rows, target_rows
        self.dtype, self._lanes = (
            source_rows.values.dtype,
            count_panel_lanes(source_rows.values.dtype),
        )
        self.seconds_per_value = estimate_value_seconds(source_rows)
        self.direct_distance_rule = choose_direct_distance_rule(kernel, source_rows)
        self._empty_matrix = np.empty((0, 0), self.dtype)
        self._idle_workspaces: list[Workspace] = []

    def with_sources(self, source_rows: Rows) -> "Evaluator":
        """Return an evaluator for other sources, which shares this one's target data."""
        evaluator = Evaluator(self.kernel, source_rows, self.target_rows)
        evaluator._target_error = self._target_error
        evaluator._idle_workspaces = self._idle_workspaces
        evaluator._typical_sensitivity = self._typical_sensitivity
        return evaluator

    def with_targets(self, target_rows: Rows) -> "Evaluator":
        """Return an evaluator for other targets, which must have the encoding of the sources."""
        evaluator = object.__new__(Evaluator)
        vars(evaluator).update(vars(self), target_rows=target_rows)
        vars(evaluator).pop("_target_error", None)
        if target_rows.layout.n_columns > target_rows.layout.n_panel_columns:
            evaluator._idle_workspaces = []  # a workspace's size depends on the rare entries
        return evaluator

    def fill_block(
        self,
        sources: Array,
        targets: Array,
        block: Array,
        slots: Array,
        executor: Executor,
        transposed: Array | None = None,
    ) -> None:
        """Write K(sources[s], targets[t]) to block[slots[s], t], and to transposed[t, s] if given.

        If `transposed` is `block`, the sources must equal the targets; only one triangle is
        computed.
        """
        sums = SumOutputs(
            self._empty_matrix, np.array([0, len(sources)]), _ONE_OUTPUT, _NO_SUMS, _NO_SUMS
        )
        if transposed is None:
            block_outputs = BlockOutputs(block, slots, self._empty_matrix)
        else:
            block_outputs = BlockOutputs(
                block, slots, transposed, _should_stream(block, transposed)
            )
        self._run_job(
            self._build_job(sources, targets, sums, block_outputs, transposed is block), executor
        )

    def compute_sums(
        self, sources: Array, weights: Array, targets: Array, routing: Routing, executor: Executor
    ) -> Array:
        """Return weighted sums of kernel values, of shape (outputs, targets)."""
        sums = self._allocate_sums(weights, routing, len(targets))
        self._run_job(self._build_job(sources, targets, sums), executor)
        return sums.totals[:, : len(targets)]

    def compute_symmetric_sums(
        self, sources: Array, weights: Array, n_targets: int, executor: Executor
    ) -> Array:
        """As `sums` with one output, where the targets are sources[:n_targets]."""
        n_panels = -(-n_targets // self._lanes)
        panels_per_call = min(n_panels, max(executor.size, MAX_REVERSE_ELEMENTS // len(sources)))
        sums = self._allocate_sums(
            weights[None], Routing.create_identity(1, len(sources)), n_targets
        )
        sums = sums._replace(reverse=np.empty((panels_per_call, len(sources))))
        job = self._build_job(sources, sources[:n_targets], sums, None, True)
        reversed_sums = np.zeros(n_targets)
        for first in range(0, n_panels, panels_per_call):
            self._run_job(job, executor, first, last := min(first + panels_per_call, n_panels))
            for panel_sums, panel in zip(sums.reverse, range(first, last), strict=False):
                later_targets = slice((panel + 1) * self._lanes, n_targets)
                reversed_sums[later_targets] += panel_sums[later_targets]
        return sums.totals[0, :n_targets] + reversed_sums

    def compute_error_weights(self, sources: Array, weights: Array) -> Array:
        """Return the weights whose kernel sum is the `absolute_sum` argument of
        `compute_error_bound`."""
        return np.abs(weights) * self._source_factor[sources]

    def compute_error_bound(
        self, error_weights: Array, absolute_sum: Array, targets: Array
    ) -> Array:
        """Bound the rounding error of each target's weighted sum, as derived in
        docs/architecture.md."""
        total = error_weights.sum()
        underflow_error = 2.0**-60 * total  # the compiled exp clamps very small values
        is_radial = self.kernel.definition.is_radial
        return self._target_error[targets] * (
            absolute_sum + underflow_error if is_radial else total
        )

    @lazy_property
    def _typical_sensitivity(self) -> float:
        """The p of the error bound. Any p > 0 is valid; this value is tight for a typical row."""
        rows = self.source_rows
        if not (rows.n_rows and self.kernel.definition.is_radial):
            return 1.0
        sample = np.sort(rows.compute_unshifted_norms()[:: max(1, rows.n_rows // 32)])
        mean_entry_count = min(len(rows.values) / rows.n_rows, SEGMENT_COLUMNS)
        typical = self.kernel.compute_sensitivity(sample[len(sample) * 2 // 3])
        return float(typical + 2 * SUM_ROUNDINGS / (mean_entry_count + PAIRWISE_ROUNDINGS))

    @lazy_property
    def _source_factor(self) -> Array:
        norms = self.source_rows.compute_unshifted_norms()
        if self.kernel.definition.is_radial:
            return 1 + self.kernel.compute_sensitivity(norms) / self._typical_sensitivity
        return self.kernel.compute_error_scale(norms)

    @lazy_property
    def _target_error(self) -> Array:
        rows, is_float32 = self.target_rows, self.dtype == np.float32
        norms, unit_roundoff = rows.compute_unshifted_norms(), float(np.finfo(self.dtype).epsneg)
        # The norms and offsets of float32 rows were summed in float64, and are rounded just once.
        rounding_count = (
            rows.count_roundings()
            + PAIRWISE_ROUNDINGS
            + (0 if is_float32 else rows.count_entries())
        )
        if not self.kernel.definition.is_radial:
            return (
                unit_roundoff
                * (rounding_count + SUM_ROUNDINGS)
                * self.kernel.compute_error_scale(norms)
            )
        sensitivity = self.kernel.compute_sensitivity(norms) + 2 * SUM_ROUNDINGS / rounding_count
        error = (HIGHER_ORDER_FACTOR * unit_roundoff / 2 * rounding_count) * np.maximum(
            sensitivity, self._typical_sensitivity
        )
        if is_float32:
            error[~(error < MAX_FIRST_ORDER_ERROR)] = 1e30
        return error

    def _allocate_sums(self, weights: Array, routing: Routing, n_targets: int) -> SumOutputs:
        shape = (
            routing.n_outputs,
            round_up(n_targets, SHORT_LANE_COUNT if n_targets <= SHORT_LANE_COUNT else self._lanes),
        )
        totals = allocate_aligned(shape, np.float64)  # alignment prevents false sharing
        totals.fill(0)
        weights = np.require(weights, self.dtype, ["C", "W"])
        return SumOutputs(weights, routing.sections, routing.outputs, totals, _NO_SUMS)

    def _build_job(
        self,
        sources: Array,
        targets: Array,
        sums: SumOutputs,
        block_outputs: BlockOutputs | None = None,
        is_symmetric: bool = False,
    ) -> EvaluationJob:
        rows = self.source_rows
        has_short_rows = len(rows.values) < GATHER_ENTRIES * rows.n_rows
        if (
            has_short_rows
            and len(targets) >= GATHER_PANELS * self._lanes
            and 0 < len(sources) < rows.n_rows
        ):
            rows, sources = rows.take(sources), np.arange(len(sources))
        return EvaluationJob(
            self.kernel,
            rows.layout.metric or None,
            RowSelection(rows, sources),
            RowSelection(self.target_rows, targets),
            sums,
            block_outputs or BlockOutputs(self._empty_matrix, _NO_SLOTS, self._empty_matrix),
            is_symmetric,
            self.direct_distance_rule,
        )

    def _run_job(
        self, job: EvaluationJob, executor: Executor, first: int = 0, last: int | None = None
    ) -> None:
        last = -(-len(job.targets.indices) // self._lanes) if last is None else last
        value_seconds = self.seconds_per_value + SECONDS_PER_NONZERO * len(job.sums.weights)
        n_sources = len(job.sources.indices) + 30  # packing a panel costs as much as 30 sources
        panel_seconds = self._lanes * n_sources * value_seconds
        thread_count = min(
            executor.size, 1 + int((last - first) * panel_seconds / MIN_PARALLEL_SECONDS)
        )
        step = thread_count * max(1, int(MAX_CALL_SECONDS / panel_seconds))
        for start in range(first, last, step):
            panel_counter = np.array([start], np.int64)
            panel_range = (first, min(start + step, last))
            executor.run_parallel(
                functools.partial(self._run_worker, job, panel_counter, panel_range), thread_count
            )

    def _run_worker(
        self, job: EvaluationJob, panel_counter: Array, panel_range: tuple[int, int]
    ) -> None:
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = Workspace.from_targets(self.target_rows)
        evaluate_panels(job, panel_counter, panel_range, workspace)
        self._idle_workspaces.append(workspace)


def _should_stream(*blocks: Array) -> bool:
    """Whether to use non-temporal stores, which pay off only if a register fills a cache line."""
    return (
        REGISTER_BYTES == CACHE_LINE_BYTES
        and blocks[0].nbytes >= STREAMED_BYTES
        and not any((block.ctypes.data | block.strides[0]) % CACHE_LINE_BYTES for block in blocks)
    )


def compute_kernel_matrix(
    kernel: Kernel,
    source_rows: Rows,
    target_rows: Rows,
    executor: Executor,
    sources: Array | None = None,
) -> Array:
    """Return K(sources, all targets) in the dtype of the rows. `sources` defaults to all rows."""
    sources = np.arange(source_rows.n_rows) if sources is None else sources
    targets, slots = np.arange(target_rows.n_rows), np.arange(len(sources))
    block = allocate_block(len(sources), len(targets), source_rows.values.dtype)
    Evaluator(kernel, source_rows, target_rows).fill_block(sources, targets, block, slots, executor)
    return block[:, : len(targets)]


def choose_direct_distance_rule(kernel: Kernel, rows: Rows) -> DirectDistanceRule | None:
    """Return the rule for recomputing distances from differences, or None if none needs it."""
    definition = kernel.definition
    if definition.direct_distance_fraction:
        return DirectDistanceRule(0.0, 0.0, definition.direct_distance_fraction)
    if rows.values.dtype == np.float32 or not has_large_norms(kernel, rows.norms):
        return None
    return DirectDistanceRule(
        MAX_ACCURATE_EXPONENT / kernel.gamma, NEGLIGIBLE_EXPONENT / kernel.gamma, 1e-10
    )


def has_large_norms(kernel: Kernel, norms: Array) -> bool:
    """Whether a float64 distance from norms and a dot product would lose too many digits."""
    return kernel.definition.is_radial and bool(
        kernel.gamma * norms.max(initial=0) > MAX_ACCURATE_EXPONENT
    )


def estimate_value_seconds(rows: Rows) -> float:
    entry_seconds = SECONDS_PER_DENSE_ELEMENT if rows.layout.is_dense else SECONDS_PER_NONZERO
    entry_seconds *= 4 if rows.layout.metric else 1
    mean_entry_count = len(rows.values) / max(1, rows.n_rows)
    return (SECONDS_PER_VALUE + entry_seconds * mean_entry_count) * rows.values.itemsize / 4


def can_use_float32(kernel: Kernel, norms: Array) -> bool:
    """Whether the computation stays in the range of float32, and most values keep a few digits."""
    largest = norms.max(initial=0, keepdims=True)
    if not (1e-15 < largest[0] < 1e15 and 1e-15 < kernel.gamma < 1e15):
        return False
    if kernel.definition.is_radial:
        return bool(np.count_nonzero(kernel.compute_error_scale(norms) > 2e3) < 0.01 * len(norms))
    return 1e-6 < float(kernel.compute_error_scale(largest)[0]) < 1e9
