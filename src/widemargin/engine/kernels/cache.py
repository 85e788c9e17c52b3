"""A cache of kernel rows, for kernels that cost more to compute than to read from memory."""

import functools
import threading

import numpy as np

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.tile import Tile, allocate_block, build_full_tile
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.engine.runtime.jit import jit
from widemargin.engine.runtime.threads import MAX_CALL_SECONDS, MIN_PARALLEL_SECONDS, Executor

SECONDS_PER_READ = 3e-10
MIN_SLOT_COUNT = 16
# One core has the highest read bandwidth on several long contiguous ranges at once.
ROWS_PER_PASS, VECTORS_PER_TASK = 8, 32
_EMPTY, _RELEASED, _CACHED, _REQUESTED = range(4)


class SlotTable:
    """The assignment of sources to cache slots.

    Released slots are evicted first, and then arbitrary ones. Working sets revisit rows cyclically,
    so LRU eviction would remove the row that is needed next.
    """

    def __init__(self, n_sources: int, capacity: int) -> None:
        self.source_slots, self.overflowed = np.full(n_sources, -1), False
        self._slot_sources = np.full(capacity, -1)
        self._priorities = np.zeros(capacity, np.int8)

    def assign_slots(self, requested: Array) -> tuple[Array, Array]:
        """Return the slots of the distinct `requested` sources, and a mask of the cache misses."""
        slots = self.source_slots[requested]
        is_miss = slots < 0
        self._priorities[slots[~is_miss]] = _REQUESTED
        if miss_count := np.count_nonzero(is_miss):
            free_slots = np.argsort(self._priorities, kind="stable")[:miss_count]
            evicted = self._slot_sources[free_slots][self._slot_sources[free_slots] >= 0]
            self.overflowed |= len(evicted) > 0
            self.source_slots[evicted] = -1
            self._slot_sources[free_slots] = requested[is_miss]
            self.source_slots[requested[is_miss]] = slots[is_miss] = free_slots
        self._priorities[slots] = _CACHED
        return slots, is_miss

    def release_sources(self, sources: Array) -> None:
        """Mark `sources` as the first to evict."""
        slots = self.source_slots[sources]
        self._priorities[slots[slots >= 0]] = _RELEASED


class RowCache:
    """Kernel values of source rows against fixed `targets`.

    Cache keys are indices into `sources`. Cached and recomputed values are identical, so the
    cache's contents never affect a result.
    """

    def __init__(self, gram: Gram, sources: Array, targets: Array, n_bytes: float) -> None:
        self.gram, self.sources, self.targets = gram, sources, targets
        max_row_count = n_bytes / gram.dtype.itemsize / max(1, len(targets))
        self.capacity = int(min(len(sources), max(MIN_SLOT_COUNT, max_row_count)))
        self.values = allocate_block(self.capacity, len(targets), gram.dtype)
        self.slots, self.lock = SlotTable(len(sources), self.capacity), threading.Lock()

    def fetch_slots(self, requested: Array, executor: Executor) -> Array:
        """Return the slots of at most `capacity` distinct keys. Hold `lock` while using the
        slots."""
        slots, is_miss = self.slots.assign_slots(requested)
        if is_miss.any():
            sources = self.sources[requested[is_miss]]
            self.gram.fill_block(sources, self.targets, self.values, slots[is_miss], executor)
        return slots

    def accumulate_product(
        self, requested: Array, weight_pair: Array, sums: Array, executor: Executor
    ) -> None:
        """As `add_weighted_rows`, for the kernel rows with the `requested` keys."""
        for batch in make_batches(len(requested), self.capacity):
            with self.lock:
                add_weighted_rows(
                    self.values,
                    self.fetch_slots(requested[batch], executor),
                    weight_pair[:, batch],
                    sums,
                    executor,
                )

    def copy_cached_rows(
        self,
        requested: Array,
        columns: Array,
        block: Array,
        rows: Array,
        first_column: int,
        executor: Executor,
    ) -> Array:
        """Copy `columns` of the cached `requested` rows to `block`; return a mask of the hits."""
        with self.lock:
            slots = self.slots.source_slots[requested]
            is_cached = slots >= 0
            gather_submatrix(
                self.values,
                slots[is_cached],
                columns,
                block,
                rows[is_cached],
                first_column,
                executor,
            )
        return is_cached


class CachedProduct:
    """Tiles and products over one problem's `rows`, with one cache per pair of parts.

    A part is a contiguous range of `rows`: for a class pair, one class. `shared` has the cache of
    each class against itself, which all pairs with that class reuse.
    """

    def __init__(
        self, gram: Gram, rows: Array, n_bytes: float, shared: tuple[RowCache, ...] = ()
    ) -> None:
        self.gram, self.rows = gram, rows
        sizes = [len(cache.targets) for cache in shared] or [len(rows)]
        ends = np.cumsum(sizes)
        self._parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        self._caches = {(part, part): cache for part, cache in enumerate(shared)}
        pairs = [(a, b) for a in range(len(sizes)) for b in range(len(sizes))]
        private_pairs = [pair for pair in pairs if pair not in self._caches]
        self._private_caches = [
            RowCache(gram, rows[self._parts[a]], rows[self._parts[b]], n_bytes / len(private_pairs))
            for a, b in private_pairs
        ]
        self._caches.update(zip(private_pairs, self._private_caches, strict=True))

    @property
    def overflowed(self) -> bool:
        return any(cache.slots.overflowed for cache in self._private_caches)

    def release_rows(self, indices: Array) -> None:
        for (a, _), cache in self._caches.items():
            if cache.capacity < len(cache.sources):
                with cache.lock:
                    cache.slots.release_sources(self._split_indices(indices)[a][1])

    def _split_indices(self, sorted_indices: Array) -> list[tuple[slice, Array]]:
        """Per part, return its slice of `sorted_indices`, and those indices within the part."""
        boundaries = [0, *np.searchsorted(sorted_indices, [part.stop for part in self._parts])]
        spans = map(slice, boundaries, boundaries[1:])
        return [
            (s, sorted_indices[s] - part.start) for s, part in zip(spans, self._parts, strict=True)
        ]

    def compute_product(
        self, indices: Array, weights: Array, executor: Executor
    ) -> tuple[Array, Array]:
        """As `Gram.compute_product`, from the rows at distinct ascending `indices` to all rows."""
        weight_pair = np.array(
            [weights, self.gram.compute_error_weights(self.rows[indices], weights)]
        )
        split, part_sums = self._split_indices(indices), []
        for b, part in enumerate(self._parts):
            sums = np.zeros((2, self._caches[b, b].values.shape[1]))
            for a, (span, requested) in enumerate(split):
                self._caches[a, b].accumulate_product(
                    requested, weight_pair[:, span], sums, executor
                )
            part_sums.append(sums[:, : part.stop - part.start])
        values, absolute_sum = np.hstack(part_sums)
        return values, self.gram.compute_error_bound(weight_pair[1], absolute_sum, self.rows)

    def build_tile(self, indices: Array, executor: Executor) -> Tile:
        """Return the tile of the rows at ascending `indices`."""
        row_indices = self.rows[indices]
        split = self._split_indices(indices)
        order = np.arange(len(indices))
        block = allocate_block(len(indices), len(indices), self.gram.dtype)
        is_cached = np.ones(len(indices), bool)
        for (a, b), cache in self._caches.items():
            (span, requested), (column_span, columns) = split[a], split[b]
            is_cached[span] &= cache.copy_cached_rows(
                requested, columns, block, order[span], column_span.start, executor
            )
        # The matrix is symmetric, so the cached rows also give the other rows' columns.
        cached, uncached = order[is_cached], order[~is_cached]
        uncached_rows = row_indices[uncached]
        _fill_uncached_rows(
            block, cached, uncached, self.gram.compute_block(uncached_rows, uncached_rows, executor)
        )
        return build_full_tile(block)


def add_weighted_rows(
    values: Array, slots: Array, weight_pair: Array, sums: Array, executor: Executor
) -> None:
    """For K = values[slots], add weight_pair[0] @ K and weight_pair[1] @ |K| to the two `sums`."""
    row_seconds = values.shape[1] * SECONDS_PER_READ
    for batch in make_batches(len(slots), MAX_CALL_SECONDS / row_seconds):
        weights, error_weights = weight_pair[:, batch].astype(values.dtype, order="C")
        arguments = values, slots[batch], weights, error_weights, sums, np.zeros(1, np.int64)
        seconds = (batch.stop - batch.start) * row_seconds
        executor.run_parallel(
            functools.partial(_add_weighted_rows, *arguments),
            1 + int(seconds / MIN_PARALLEL_SECONDS),
        )


def gather_submatrix(
    values: Array,
    slots: Array,
    columns: Array,
    block: Array,
    rows: Array,
    first_column: int,
    executor: Executor,
) -> None:
    """Copy values[slots[s], columns[c]] to block[rows[s], first_column + c]."""
    min_batch_size = MIN_PARALLEL_SECONDS / SECONDS_PER_READ / max(1, len(columns))
    executor.map(
        lambda part: _gather_submatrix(
            values, slots[part], columns, block, rows[part], first_column
        ),
        make_batches(len(slots), max(min_batch_size, len(slots) / executor.size + 1)),
    )


@jit
def _add_weighted_rows(
    values: Array,
    slots: Array,
    weights: Array,
    error_weights: Array,
    sums: Array,
    task_counter: Array,
) -> None:
    simd.disable_loop_optimizations()
    width, lanes = values.shape[1], simd.count_lanes(values)
    while True:
        first = simd.fetch_and_increment(task_counter) * VECTORS_PER_TASK * lanes
        if first >= width:
            return
        for first_slot in range(0, len(slots), ROWS_PER_PASS):
            for offset in range(first, min(first + VECTORS_PER_TASK * lanes, width), lanes):
                total = absolute_sum = simd.fill(values, 0.0)
                for s in range(
                    np.uint64(first_slot), np.uint64(min(first_slot + ROWS_PER_PASS, len(slots)))
                ):
                    vector = simd.load(values, slots[s] * width + offset)
                    total = simd.multiply_add(weights[s], vector, total)
                    absolute_sum = simd.multiply_add(
                        error_weights[s], simd.maximum(vector, vector * -1.0), absolute_sum
                    )
                simd.accumulate_float64(sums, offset, total)
                simd.accumulate_float64(sums, width + offset, absolute_sum)


@jit
def _gather_submatrix(
    values: Array, slots: Array, columns: Array, block: Array, rows: Array, first_column: int
) -> None:
    for s in range(len(slots)):
        slot, row = np.uint64(slots[s]), np.uint64(rows[s])
        for c in range(len(columns)):
            block[row, np.uint64(first_column + c)] = values[slot, np.uint64(columns[c])]


@jit
def _fill_uncached_rows(
    block: Array, cached: Array, uncached: Array, uncached_block: Array
) -> None:
    for a in range(len(uncached)):
        block_row = block[uncached[a]]
        for b in range(len(uncached)):
            block_row[np.uint64(uncached[b])] = uncached_block[a, b]
    for first in range(0, len(cached), 8):  # more rows could cause cache conflict misses
        for a in range(len(uncached)):
            block_row, column = block[uncached[a]], np.uint64(uncached[a])
            for b in range(first, min(first + 8, len(cached))):
                block_row[np.uint64(cached[b])] = block[np.uint64(cached[b]), column]
