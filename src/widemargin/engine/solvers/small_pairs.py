"""Solves the pairs of small classes in batches, since one at a time they would be mostly overhead.

Classes of similar size form a bucket, and the pairs between two buckets form one or a few batches.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.tile import build_pair_tile
from widemargin.engine.problems.dual import Dual
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.certification import bound_tile_error, compute_refined_tolerance
from widemargin.engine.solvers.interface import (
    BatchSolution,
    Folds,
    PairBatch,
    PairBatchPlan,
    Resources,
    Settings,
)
from widemargin.engine.solvers.storage import StoragePolicy, is_single_tile
from widemargin.engine.solvers.tile_pairs import PairTiles, refit_pairs

MIN_CLASSES = 3
# A pair that needs more steps probably needs Newton steps. MAX_STEPS also limits the duration of
# the compiled call.
STEPS_PER_VARIABLE, MAX_STEPS = 40, 10_000
# These limit a batch to a few megabytes and tens of milliseconds. Lazy tiles need no kernel blocks,
# and so allow larger classes and buckets.
MAX_CLASS_ROWS, BUCKET_ROWS, BUCKET_CLASSES = 576, 1280, 48
# If a kernel value takes longer than this, larger classes are faster in the float32 outer loop.
MAX_EXPENSIVE_CLASS_ROWS, EXPENSIVE_VALUE_SECONDS = 384, 6e-9
LAZY_BUCKET_ROWS = 3072
ROWS_PER_THREAD = 200
# Pairs with this many variables in total take about a millisecond, which justifies a separate task.
MIN_TASK_VARIABLES = 4000
# Up to this many rows (32 MB), all the buckets share one kernel block, computed by all threads.
MAX_SHARED_ROWS = 2048


class _Bucket(NamedTuple):
    classes: Array
    rows: Array  # (classes, size), padded by repeating a row
    weights: Array  # zero for the padding
    block_rows: Array  # the rows of `compute_block`, sorted by class and without padding
    starts: Array  # the offset of each class in `block_rows`
    block: Array | None  # the kernel matrix of `block_rows`, or None if tiles are lazy


def plan_pair_batches(
    gram: Gram, resources: Resources, class_rows: Sequence[Array], weights: Array
) -> PairBatchPlan:
    is_lazy = StoragePolicy(gram, resources).has_lazy_pair_tiles
    max_rows = (
        MAX_EXPENSIVE_CLASS_ROWS
        if gram.seconds_per_value > EXPENSIVE_VALUE_SECONDS
        else MAX_CLASS_ROWS
    )
    sizes = {
        class_index: size
        for class_index, size in enumerate(map(len, class_rows))
        if size and (is_single_tile(2 * size) if is_lazy else size <= max_rows)
    }
    n_rows, executor = sum(sizes.values()), resources.executor
    max_block_rows = np.inf if is_lazy else resources.cache_bytes / 8 / max(1, n_rows)
    if len(sizes) < MIN_CLASSES or max_block_rows < max(sizes.values()):
        return PairBatchPlan()
    bucket_rows = LAZY_BUCKET_ROWS if is_lazy else BUCKET_ROWS
    has_one_block = not is_lazy and n_rows <= min(MAX_SHARED_ROWS, max_block_rows)
    class_groups = _group_classes_by_size(
        sizes, np.inf if has_one_block else min(bucket_rows, max_block_rows)
    )
    needs_cross_blocks = not (is_lazy or has_one_block)
    if needs_cross_blocks:
        buckets = executor.map(
            lambda classes: _build_buckets(
                gram, [classes], class_rows, weights, Executor(), is_lazy
            )[0],
            class_groups,
        )
    else:
        buckets = _build_buckets(gram, class_groups, class_rows, weights, executor, is_lazy)
    bucket_pairs, n_parts = list(itertools.combinations_with_replacement(buckets, 2)), 1
    if not needs_cross_blocks:  # split the class pairs of a bucket pair among idle threads
        max_tasks = (len(sizes) - 1) * n_rows // MIN_TASK_VARIABLES
        n_parts = max(1, min(executor.size, max_tasks) // len(bucket_pairs))
    builders = [
        functools.partial(_build_batch, gram, *bucket_pair, slice(part, None, n_parts))
        for bucket_pair in bucket_pairs
        for part in range(n_parts)
    ]
    return PairBatchPlan(builders, 1 + n_rows // ROWS_PER_THREAD)


def _group_classes_by_size(sizes: dict[int, int], bucket_rows: float) -> list[list[int]]:
    """Within a group, padding adds at most a quarter to a class, plus 64 rows, which cost less than
    a separate batch."""
    buckets: list[list[int]] = [[]]
    for class_index in sorted(sizes, key=sizes.__getitem__):
        last = buckets[-1]
        is_full = len(last) == BUCKET_CLASSES or (len(last) + 1) * sizes[class_index] > bucket_rows
        if last and (is_full or sizes[class_index] > 1.25 * sizes[last[0]] + 64):
            buckets.append([])
        buckets[-1].append(class_index)
    return buckets


def _build_buckets(
    gram: Gram,
    class_groups: list[list[int]],
    class_rows: Sequence[Array],
    weights: Array,
    executor: Executor,
    is_lazy: bool,
) -> list[_Bucket]:
    """Build buckets that share one kernel block. Classes are in ascending order of size, so the
    padding of a class stays inside the block, where it overlaps the following classes."""
    block_rows = np.concatenate(
        [class_rows[class_index] for classes in class_groups for class_index in classes]
    )
    block = None if is_lazy else gram.compute_block(block_rows, block_rows, executor)
    buckets, offset = [], 0
    for classes in class_groups:
        sizes = np.array([len(class_rows[class_index]) for class_index in classes])[:, None]
        positions, starts = np.arange(sizes[-1, 0]), offset + sizes.cumsum() - sizes[:, 0]
        rows = block_rows[starts[:, None] + np.minimum(positions, sizes - 1)]
        offset = offset + sizes.sum()
        padded_weights = weights[rows] * (positions < sizes)
        buckets.append(_Bucket(np.array(classes), rows, padded_weights, block_rows, starts, block))
    return buckets


def _build_tiles(
    gram: Gram, first: _Bucket, second: _Bucket, starts: Array, rows: Array
) -> PairTiles:
    if first.block is None or second.block is None:
        tile, diagonal = gram.build_reusable_tile(rows)
        return PairTiles(tile, starts, diagonal)
    if first.block is second.block:
        cross_blocks = first.block, first.block
    else:
        cross_blocks = gram.compute_block_and_transpose(
            first.block_rows, second.block_rows, Executor()
        )
    sizes = first.rows.shape[1], second.rows.shape[1]
    return PairTiles(
        build_pair_tile((first.block, second.block), cross_blocks, sizes), starts, np.empty(0)
    )


def _build_batch(
    gram: Gram, first: _Bucket, second: _Bucket, pair_slice: slice
) -> PairBatch | None:
    is_ascending = first.classes[:, None] < second.classes
    is_included = is_ascending if first is second else np.ones_like(is_ascending)
    a, b = np.argwhere(is_included)[pair_slice].T
    return _TileBatch(gram, first, second, a, b) if len(a) else None


class _TileBatch(PairBatch):
    """The pairs of the classes at indices `a` of the first bucket and `b` of the second."""

    def __init__(self, gram: Gram, first: _Bucket, second: _Bucket, a: Array, b: Array) -> None:
        classes = np.column_stack((first.classes[a], second.classes[b]))
        self.classes = np.sort(classes, axis=1)
        self.rows = np.concatenate((first.rows[a], second.rows[b]), axis=1)
        self.weights = np.concatenate((first.weights[a], second.weights[b]), axis=1)
        is_first_bucket = np.arange(self.rows.shape[1]) < first.rows.shape[1]
        self.signs = np.where((classes[:, :1] < classes[:, 1:]) == is_first_bucket, 1.0, -1.0)
        starts = np.column_stack((first.starts[a], second.starts[b]))
        self._gram = gram
        self._tiles = _build_tiles(gram, first, second, starts, self.rows[0].copy())

    def solve_pairs(self, problems: Dual, settings: Settings) -> BatchSolution:
        if settings.refines_tiny_problems:
            settings = settings._replace(tol=compute_refined_tolerance(settings.tol, 1.0))
        factors = np.ones((len(self.rows), 1, self.rows.shape[1]))
        folds = self.solve_folds(problems, factors, problems.start, settings)
        multipliers, sums, rho, gaps, steps = (array[:, 0] for array in folds)
        errors = bound_tile_error(
            self._gram, problems.start, multipliers, sums + problems.linear, steps
        )
        gaps = np.where(gaps <= settings.tol, gaps, np.inf)
        return BatchSolution(multipliers, sums, errors, rho, gaps, steps)

    def solve_folds(
        self, problems: Dual, factors: Array, starts: Array, settings: Settings
    ) -> Folds:
        _, fold_count, variable_count = factors.shape
        folds = Folds.from_start(starts, np.zeros(starts.shape), fold_count, problems.n_groups)
        max_steps = int(min(STEPS_PER_VARIABLE * variable_count, MAX_STEPS, settings.max_steps))
        refit_pairs(self._tiles, problems, factors, folds, settings.tol, max_steps)
        return folds
