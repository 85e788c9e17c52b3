"""One host's rows in the kernel's packed layout, and kernel products with them as the targets."""

from typing import NamedTuple

import numpy as np

from widemargin.engine.backends.worker_group import Host
from widemargin.engine.kernels.cache import RowCache
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.gram import Gram, ValueCost, build_computed_gram
from widemargin.engine.problems.dual import deduplicate_rows
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.solvers.interface import Resources
from widemargin.engine.solvers.storage import StoragePolicy


class Sources(NamedTuple):
    rows: Array  # global row indices
    weights: Array
    points: Matrix  # those rows of X


class GramTraits(NamedTuple):
    error_magnitude: float
    value_cost: ValueCost
    supports_float32: bool


class WorkerStore:
    def __init__(self, host: Host, kernel: Kernel, shift: Array | None, n_all_rows: int) -> None:
        self.X, self.first_row, self.executor = host.X, host.first_row, host.executor
        self.n_all_rows = n_all_rows
        self.encoding = Encoding(kernel, host.X, shift, host.executor)
        self.gram = build_computed_gram(self.encoding, kernel)

    def get_traits(self) -> GramTraits:
        gram = self.gram
        return GramTraits(
            gram.error_magnitude, gram.cost_profile.value_cost, gram.float32_gram is not gram
        )

    def create_storage_policy(self, gram: Gram, cache_bytes: float) -> StoragePolicy:
        return StoragePolicy(gram, Resources(self.executor, cache_bytes))

    def compute_diagonal(self) -> Array:
        return self.gram.compute_diagonal(np.arange(self.gram.rows.n_rows))


class WorkerTargets:
    """The targets of kernel products, with an optional cache of their kernel values.

    `rows` has one index into the host's rows per variable, so adjacent items may be equal.
    """

    def __init__(
        self, store: WorkerStore, rows: Array, use_float32: bool, cache_bytes: float
    ) -> None:
        gram = store.gram.float32_gram if use_float32 else store.gram
        self._store, self._gram, self._cache = store, gram, None
        self._rows, self._inverse_indices = deduplicate_rows(rows)
        self.overflowed = True  # for the decision to shrink, no cache counts as a full cache
        if cache_bytes and store.create_storage_policy(gram, cache_bytes).caches_rows:
            source_indices = np.zeros(store.n_all_rows, np.intp)
            self._cache = RowCache(gram, source_indices, self._rows, cache_bytes)

    def compute_product(self, sources: Sources) -> tuple[Array, Array]:
        """As `Gram.compute_product`: the sum and its error bound, for each variable."""
        values, error = self._compute_row_product(sources)
        inverse = self._inverse_indices
        return (values, error) if inverse is None else (values[inverse], error[inverse])

    def _compute_row_product(self, sources: Sources) -> tuple[Array, Array]:
        executor = self._store.executor
        gram = self._gram.with_sources(
            self._store.encoding.encode(sources.points, self._gram.dtype.type)
        )
        indices, cache = np.arange(len(sources.rows)), self._cache
        if cache is None:
            return gram.compute_product(indices, sources.weights, self._rows, executor)
        # Cache keys are global row indices; map them to indices in this batch.
        cache.gram, cache.sources[sources.rows] = gram, indices
        weights = np.array([sources.weights, gram.compute_error_weights(indices, sources.weights)])
        sums = np.zeros((2, cache.values.shape[1]))
        cache.accumulate_product(sources.rows, weights, sums, executor)
        values, absolute_sums = sums[:, : len(self._rows)]
        self.overflowed = cache.slots.overflowed
        return values, gram.compute_error_bound(weights[1], absolute_sums, self._rows)
