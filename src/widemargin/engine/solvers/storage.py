"""Decides how kernel values are stored.

Values that cost less to compute than to read from memory are stored only in tiles. Expensive values
are stored as a full matrix in float64 or float32, or as a cache of the float32 rows that working
sets request. The fastest option depends on the fraction of support vectors, which is estimated by
solving a sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.cache import CachedProduct, RowCache
from widemargin.engine.kernels.full_matrix import ClassBlock, FullMatrix
from widemargin.engine.kernels.gram import Gram, ValueCost
from widemargin.engine.kernels.tile import add_tile_product
from widemargin.engine.problems.dual import Dual, deduplicate_rows
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.interface import PairProblemBuilder, PairResources, Resources
from widemargin.engine.solvers.smo import run_smo

# A problem with up to this many variables is a single tile.
MAX_SINGLE_TILE_SIZE = 1536
# A larger problem is also a single tile if both its size and its size times that of its smaller
# class are within these limits.
MAX_RARE_CLASS_TILE_SIZE, MAX_RARE_CLASS_ELEMENTS = 3600, 800_000
# Half of the cache is shared between pairs. The rest is divided into this many private caches for
# any thread count, so that the thread count cannot affect the result.
PRIVATE_CACHE_COUNT = 2
# A full matrix replaces a problem's tiles, and so may use their memory in addition to the cache's.
TILE_BYTES = 110 << 20
# A sample of this size, solved to this relative gap, gives the fraction of support vectors to
# within 0.03.
SAMPLE_ROWS, SAMPLE_GAP = 256, 0.05

# Costs measured on two threads. They are fixed, so that the thread count cannot affect the result.
KERNEL_COST_RATIO = 0.4  # of the time per value in a full matrix to `Gram.seconds_per_value`
WRITE_SECONDS, READ_SECONDS = 3e-10, 2e-9  # per element; only support vectors' rows are read
CERTIFICATION_SECONDS, WORKING_SET_SECONDS = 6e-4, 2e-3  # fixed overhead per problem
ROWS_PER_SUPPORT_VECTOR = 1.4  # the rows that a row cache computes


def is_single_tile(variable_count: int) -> bool:
    return variable_count <= MAX_SINGLE_TILE_SIZE


def should_use_fold_tile(candidate_count: int) -> bool:
    """Whether the folds of a problem are faster on one tile of `candidate_count` variables."""
    return candidate_count < MAX_SINGLE_TILE_SIZE


class StoragePlan(NamedTuple):
    gram: Gram  # in the precision of the bulk of the work
    is_full: bool = False  # whether the full matrix is computed once and stored
    is_lazy_tile: bool = False  # whether a large problem is one tile, of which few rows are used


class StoragePolicy:
    """Every decision on storing the values of `gram` within `resources`."""

    def __init__(self, gram: Gram, resources: Resources) -> None:
        self._gram, self._resources, self._profile = gram, resources, gram.cost_profile

    @property
    def caches_rows(self) -> bool:
        """Whether computed rows are cached when the full matrix is not stored."""
        return (
            self._gram.is_compute_bound and self._profile.is_cacheable and self.uses_stored_products
        )

    @property
    def uses_stored_products(self) -> bool:
        """Whether products use the stored values, if there are any."""
        return not self._profile.has_cheap_products

    @property
    def has_lazy_pair_tiles(self) -> bool:
        """Whether small class pairs compute their rows on demand, rather than share blocks."""
        return self._profile.value_cost is ValueCost.MINIMAL

    @property
    def available_bytes(self) -> float:
        """The memory for the full matrix, which replaces both the cache and the tiles."""
        return self._resources.cache_bytes + TILE_BYTES

    def plan_problem(self, problem: Dual) -> StoragePlan:
        """The bulk of the work is in float32, unless the problem is one tile or one matrix."""
        gram, resources = self._gram, self._resources
        is_lazy = self._profile.value_cost is ValueCost.MINIMAL and needs_few_rows(problem)
        if resources.shared_blocks:
            return StoragePlan(resources.shared_blocks[0].gram, is_full=True)
        if not gram.is_compute_bound:
            is_tile = is_lazy or is_single_tile(len(problem.rows))
            return StoragePlan(gram if is_tile else gram.float32_gram, is_lazy_tile=is_lazy)
        full_gram = None if resources.shared_caches else self.choose_full_gram(problem)
        return StoragePlan(full_gram or gram.float32_gram, is_full=full_gram is not None)

    def should_store_subproblem(self, problem: Dual, is_certification: bool) -> bool:
        """Whether to store the full matrix of `problem`. Few variables move during certification,
        but most move in the active set that shrinking leaves."""
        return self.caches_rows and (
            is_single_tile(len(problem.rows))
            or (not is_certification and self.choose_full_gram(problem) is not None)
        )

    def can_store_cheap_matrix(self, row_count: int) -> bool:
        """Whether a matrix that would be computed on demand may be stored in full instead."""
        has_room = self.available_bytes / row_count**2 >= self._gram.dtype.itemsize
        return self._profile.is_cacheable and not self._gram.is_compute_bound and has_room

    def should_store_pairwise_values(self, row_count: int, largest_problem_size: int) -> bool:
        """Whether a search should compute all dot products or distances once, for every gamma."""
        return (
            self._gram.is_compute_bound
            and 8 * row_count**2 <= self._resources.cache_bytes * 0.75
            and (self.uses_stored_products or is_single_tile(largest_problem_size))
        )

    def create_store(self, rows: Array, is_full: bool) -> CachedProduct | FullMatrix:
        executor, cache_bytes, shared_caches, shared_blocks = self._resources
        if is_full:
            return FullMatrix(self._gram, rows, executor, shared_blocks)
        return CachedProduct(self._gram, rows, cache_bytes, shared_caches)

    def allocate_pair_resources(
        self, class_rows: Sequence[Array], build_problem: PairProblemBuilder, pair_count: int
    ) -> PairResources:
        """The values of a class against itself are stored once, for all of its pairs."""
        gram, cache_bytes = self._gram, self._resources.cache_bytes
        allocation = PairResources.from_even_split(self._resources, pair_count)
        if pair_count <= 1 or not (gram.is_compute_bound and self._profile.is_cacheable):
            return allocation
        sizes = list(map(len, class_rows))
        second, first = sorted(range(len(sizes)), key=sizes.__getitem__)[-2:]
        cross_elements, class_elements = sizes[first] * sizes[second], np.array(sizes, float) ** 2
        uncached = StoragePolicy(gram, Resources(self._resources.executor, 0))
        if full_gram := uncached.choose_full_gram(build_problem((first, second)), cross_elements):
            is_kept = full_gram.dtype.itemsize * class_elements.cumsum() <= cache_bytes
            blocks = [
                ClassBlock(full_gram, *block) for block in zip(class_rows, is_kept, strict=True)
            ]
            return allocation._replace(class_blocks=blocks)
        if not self.caches_rows:
            return allocation
        shared_bytes = cache_bytes / 2
        private_bytes = min(
            2 * cross_elements * gram.float32_gram.dtype.itemsize,
            shared_bytes / PRIVATE_CACHE_COUNT,
        )
        budgets = zip(class_rows, shared_bytes * class_elements / class_elements.sum(), strict=True)
        return allocation._replace(
            thread_count=min(allocation.thread_count, int(shared_bytes / private_bytes)),
            cache_bytes=private_bytes,
            class_caches=[
                RowCache(gram.float32_gram, rows, rows, n_bytes) for rows, n_bytes in budgets
            ],
        )

    def choose_full_gram(self, problem: Dual, new_value_count: float | None = None) -> Gram | None:
        """The float64 or float32 matrix to compute in full, or None if a row cache is faster or the
        matrix does not fit. By symmetry, half of the values are computed, or only `new_value_count`
        if the others are shared."""
        gram, element_count = self._gram, len(deduplicate_rows(problem.rows)[0]) ** 2
        if (bytes_per_element := self.available_bytes / element_count) < 4:
            return None
        value_seconds = KERNEL_COST_RATIO * gram.seconds_per_value * 8 / gram.dtype.itemsize
        compute_seconds = (new_value_count or element_count / 2) * value_seconds
        if (
            compute_seconds + element_count * WRITE_SECONDS < 2 * CERTIFICATION_SECONDS
            and bytes_per_element >= 8
        ):
            return gram  # solving a sample would cost more than it could save
        support_fraction, free_fraction = _estimate_support_fractions(
            problem, gram, self._resources.executor
        )
        read_seconds = element_count * READ_SECONDS * support_fraction
        float64_seconds = compute_seconds + element_count * WRITE_SECONDS + read_seconds
        # Certification recomputes the gradients of the free variables in float64.
        recomputed_fraction = free_fraction * self.uses_stored_products
        certify_seconds = (
            CERTIFICATION_SECONDS
            + element_count
            * recomputed_fraction
            * (support_fraction - recomputed_fraction / 2)
            * value_seconds
        )
        row_cache_seconds = (
            WORKING_SET_SECONDS
            + ROWS_PER_SUPPORT_VECTOR * support_fraction * compute_seconds
            + read_seconds
        )
        if (
            bytes_per_element >= gram.dtype.itemsize
            and float64_seconds <= min(float64_seconds / 2, row_cache_seconds) + certify_seconds
        ):
            return gram
        if (
            float64_seconds / 2 > row_cache_seconds
            or bytes_per_element < gram.float32_storage_gram.dtype.itemsize
        ):
            return None
        return gram.float32_storage_gram


def needs_few_rows(problem: Dual) -> bool:
    """Whether a larger problem has a class so rare that it probably uses no more tile rows than a
    small problem does."""
    if (
        not MAX_SINGLE_TILE_SIZE < (size := len(problem.rows)) <= MAX_RARE_CLASS_TILE_SIZE
        or problem.start.any()
    ):
        return False
    n_first = np.count_nonzero(problem.upper)
    return bool(min(n_first, size - n_first) * size <= MAX_RARE_CLASS_ELEMENTS)


def _estimate_support_fractions(
    problem: Dual, gram: Gram, executor: Executor
) -> tuple[float, float]:
    """The expected fractions of the rows that are support vectors and free support vectors."""
    rows, inverse_indices = deduplicate_rows(problem.rows)
    is_sampled = np.zeros(len(rows), bool)
    is_sampled[np.linspace(0, len(rows) - 1, SAMPLE_ROWS).astype(int)] = True
    sample = problem.select_variables(
        (is_sampled if inverse_indices is None else is_sampled[inverse_indices]).nonzero()[0]
    )
    tile = gram.build_tile(sample.rows, executor)
    gradient, multipliers = sample.linear.copy(), sample.start.copy()
    add_tile_product(tile, multipliers, gradient)
    constraints = sample.lower, sample.upper, sample.groups
    gap = SAMPLE_GAP * np.abs(gradient).mean()
    run_smo(
        tile, gradient, multipliers, *constraints, np.zeros(sample.n_groups), gap, 4 * len(gradient)
    )
    support_fraction = min(1.0, float(np.count_nonzero(multipliers) / is_sampled.sum()))
    # On real data, the number of support vectors grows about as n_rows ** support_fraction.
    extrapolated = support_fraction * (len(rows) / is_sampled.sum()) ** (support_fraction - 1)
    extrapolated = max(extrapolated, min(1.0, 1.3 * np.count_nonzero(problem.start) / len(rows)))
    n_free = np.count_nonzero((sample.lower < multipliers) & (multipliers < sample.upper))
    return extrapolated, extrapolated * n_free / (int(np.count_nonzero(multipliers)) or 1)
