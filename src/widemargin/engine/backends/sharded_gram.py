"""The kernel matrix of rows that are on a cluster. Each worker runs the usual compiled engine."""

import copy
import threading

import numpy as np

from widemargin.engine.backends.remote_state import RemoteGram
from widemargin.engine.backends.sharded_matrix import ShardedMatrix, stack_rows
from widemargin.engine.backends.worker_group import Request
from widemargin.engine.backends.worker_store import WorkerStore
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.gram import CostProfile, Gram, ValueCost, build_computed_gram
from widemargin.engine.kernels.tile import Tile
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.working_set import sort_unique


def _build_cost_profile(host_value_cost: ValueCost) -> CostProfile:
    """The hosts have their own caches, and a lazy tile needs the rows under their local indices."""
    return CostProfile(max(host_value_cost, ValueCost.MODERATE), is_cacheable=False)


class ShardedGram(RemoteGram):
    """All hosts and all local submatrices subtract the same `shift` from the columns."""

    def __init__(self, X: ShardedMatrix, kernel: Kernel, shift: Array | None) -> None:
        self.X, self.kernel, self.shift, self.worker_group = X, kernel, shift, X.worker_group
        constructor = Request(WorkerStore, kernel, shift, X.shape[0])
        self.store = self.worker_group.create_persistent(
            self, [constructor] * self.worker_group.size
        )
        traits = self.worker_group.broadcast_request(
            self.store.request_call(WorkerStore.get_traits)
        )
        magnitudes, value_costs, float32_flags = zip(*traits, strict=True)
        self.error_magnitude = max(magnitudes)
        self.cost_profile = _build_cost_profile(max(value_costs))
        self._supports_float32 = all(float32_flags)
        self._point_cache = threading.local()  # recently fetched rows of X

    @property
    def float32_gram(self) -> Gram:
        if not self._supports_float32:
            return self
        float32_gram = copy.copy(self)
        float32_gram.dtype = np.dtype(np.float32)
        return float32_gram

    def cache_points(self, rows: Array, points: Matrix) -> None:
        self._point_cache.parts = [*getattr(self._point_cache, "parts", []), (rows, points)]

    def fetch_points(self, rows: Array) -> Matrix:
        parts, positions, missing = list[Matrix](), list[Array](), np.arange(len(rows))
        for cached_rows, points in getattr(self._point_cache, "parts", []):
            order = np.argsort(cached_rows)
            matches = order[
                np.searchsorted(cached_rows, rows[missing], sorter=order) % len(cached_rows)
            ]
            is_cached = cached_rows[matches] == rows[missing]
            parts = [*parts, points[matches[is_cached]]]
            positions = [*positions, missing[is_cached]]
            missing = missing[~is_cached]
        if len(missing) or not parts:
            parts, positions = [*parts, self.X[rows[missing]]], [*positions, missing]
        return stack_rows(parts, np.concatenate(positions))

    def fetch_submatrix(self, rows: Array) -> Gram:
        points = self.fetch_points(rows := sort_unique(rows))
        self._point_cache.parts = [(rows, points)]
        return SubGram(
            build_computed_gram(Encoding(self.kernel, points, self.shift), self.kernel), rows
        )

    def build_tile(self, row_indices: Array, executor: Executor) -> Tile:
        submatrix = self.fetch_submatrix(row_indices)
        return (submatrix.float32_gram if self.dtype == np.float32 else submatrix).build_tile(
            row_indices, executor
        )

    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        self.fetch_submatrix(np.r_[sources, targets]).fill_block(
            sources, targets, block, slots, executor
        )

    def compute_diagonal(self, rows: Array) -> Array:
        parts = self.worker_group.broadcast_request(
            self.store.request_call(WorkerStore.compute_diagonal)
        )
        return np.concatenate(parts)[rows]


class SubGram(Gram):
    """A local kernel matrix of the ascending `rows`, addressed by global row indices."""

    def __init__(self, gram: Gram, rows: Array) -> None:
        self._gram = gram
        self._rows = rows
        self.dtype = gram.dtype
        self.cost_profile = _build_cost_profile(gram.cost_profile.value_cost)
        self.error_magnitude = gram.error_magnitude

    def _to_local_indices(self, rows: Array) -> Array:
        return np.searchsorted(self._rows, rows)

    @property
    def float32_gram(self) -> Gram:
        return (
            self
            if self._gram.float32_gram is self._gram
            else SubGram(self._gram.float32_gram, self._rows)
        )

    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        self._gram.fill_block(
            self._to_local_indices(sources), self._to_local_indices(targets), block, slots, executor
        )

    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        return self._gram.compute_product(
            self._to_local_indices(sources), weights, self._to_local_indices(targets), executor
        )

    def compute_error_weights(self, sources: Array, weights: Array) -> Array:
        return self._gram.compute_error_weights(self._to_local_indices(sources), weights)

    def compute_error_bound(
        self, error_weights: Array, absolute_sum: Array, targets: Array
    ) -> Array:
        return self._gram.compute_error_bound(
            error_weights, absolute_sum, self._to_local_indices(targets)
        )

    def build_tile(self, row_indices: Array, executor: Executor) -> Tile:
        return self._gram.build_tile(self._to_local_indices(row_indices), executor)
