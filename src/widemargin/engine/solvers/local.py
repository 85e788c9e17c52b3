"""A dual problem's multipliers and gradient in local memory."""

import numpy as np

from widemargin.engine.kernels.cache import SECONDS_PER_READ, CachedProduct
from widemargin.engine.kernels.full_matrix import FullMatrix
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.partitioning import partition_rows
from widemargin.engine.kernels.tile import Tile
from widemargin.engine.problems.dual import Dual, deduplicate_rows, merge_duplicate_rows
from widemargin.engine.problems.optimality import KktViolations
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import MAX_CALL_SECONDS, Executor
from widemargin.engine.solvers.certification import bound_tile_error
from widemargin.engine.solvers.interface import Resources, Solution
from widemargin.engine.solvers.state import MOVABLE_FRACTION, UNKNOWN_ERROR, State
from widemargin.engine.solvers.storage import StoragePolicy

ANCHOR_COUNT = 4  # the maximal violators around which a local working set is selected


class LocalState(State):
    kkt: KktViolations

    def __init__(
        self,
        problem: Dual,
        gram: Gram,
        float64_gram: Gram,
        resources: Resources,
        gradient: Array,
        error: Array,
        is_full: bool = False,
    ) -> None:
        super().__init__(problem, gram, float64_gram, resources)
        self.gradient, self.gradient_error = gradient, error
        self._rows, self._inverse_indices = deduplicate_rows(problem.rows)
        self._storage = StoragePolicy(gram, resources)
        self._cache: CachedProduct | FullMatrix | None = None
        self._is_full, self._has_overflowed = is_full, False
        self.has_cheap_full_tile = is_full and self._inverse_indices is None
        self._gap: float | None = None
        self.kkt = KktViolations(problem.lower, problem.upper, problem.groups, problem.n_groups)

    @classmethod
    def from_start(
        cls, problem: Dual, float64_gram: Gram, resources: Resources, monitor: FitMonitor
    ) -> State:
        plan = StoragePolicy(float64_gram, resources).plan_problem(problem)
        gradient_and_error = problem.linear.copy(), np.zeros(len(problem.rows))
        state = cls(problem, plan.gram, float64_gram, resources, *gradient_and_error, plan.is_full)
        state.has_cheap_full_tile |= plan.is_lazy_tile
        if len(support := problem.start.nonzero()[0]):
            state._add_start_gradient(support, monitor)
        return state

    @classmethod
    def from_solution(cls, solution: Solution, gram: Gram, resources: Resources) -> State:
        gradient, error = solution.gradient.copy(), solution.gradient_error.copy()
        state = cls(solution.problem, gram, gram, resources, gradient, error)
        state.multipliers = solution.multipliers.copy()
        return state

    def _add_start_gradient(self, support: Array, monitor: FitMonitor) -> None:
        """Add the contribution of `support` in strided samples, so that after a timeout the
        finished samples can be extrapolated to the whole gradient."""
        seconds = len(support) * self.size * self.gram.seconds_per_value
        n_samples = min(len(support), 1 + int(seconds / MAX_CALL_SECONDS))
        for sample_index in range(n_samples):
            if sample_index and monitor.is_expired():
                remaining_ratio = n_samples / sample_index - 1
                self.gradient += (self.gradient - self.problem.linear) * remaining_ratio
                self.gradient_error[:] = UNKNOWN_ERROR
                return
            sample = support[sample_index::n_samples]
            self._add_product(sample, self.multipliers[sample])

    def compute_gap(self) -> float:
        if self._gap is None:
            self._gap = self.kkt.evaluate_point(self.gradient, self.multipliers)
        return self._gap

    def get_violations(self) -> Array:
        return self.kkt.violations

    def count_violators(self) -> int:
        return int(np.count_nonzero(self.kkt.violations > 0))

    def count_movable(self) -> int:
        return int(
            np.count_nonzero(self.kkt.violations >= -MOVABLE_FRACTION * self.kkt.max_absolute_gap)
        )

    def select_violators(
        self, count: int, excluded: Array, pool_ratio: float = 0.0, seed: int = 0
    ) -> Array:
        direction_codes = self.kkt.direction_codes.copy()
        direction_codes[excluded] = -1
        queues = [
            (direction_codes == code).nonzero()[0] for code in range(2 * self.problem.n_groups)
        ]
        return self._select_from_queues(queues, self.kkt.violations, count, pool_ratio, seed)

    def get_gradient(self, variables: Array) -> Array:
        return self.gradient[variables]

    def benefits_from_shrinking(self) -> bool:
        if self._cache is not None and self._cache.overflowed:
            self._has_overflowed = True
        return not self._is_cached or self._has_overflowed

    def partition_variables(self, depth: int) -> list[Array]:
        return partition_rows(self.gram, self.problem.rows, depth, self.resources.executor)

    def store_full_matrix(self) -> None:
        if self._storage.can_store_cheap_matrix(len(self._rows)):
            self._is_full, self.has_cheap_full_tile = True, self._inverse_indices is None

    def find_violator_neighbors(self, count: int) -> Array:
        violations, rows = self.kkt.violations, self.problem.rows
        candidates = (self.get_free_mask() | (violations > 0)).nonzero()[0]
        anchors = candidates[np.argpartition(violations[candidates], -ANCHOR_COUNT)[-ANCHOR_COUNT:]]
        block = self.gram.compute_block(rows[anchors], rows[candidates], self.resources.executor)
        values = block[:, : len(candidates)]
        # Minus half the squared distance in feature space.
        similarity = (values - self.gram.compute_diagonal(rows[anchors])[:, None] / 2).max(axis=0)
        similarity -= self.gram.compute_diagonal(rows[candidates]) / 2
        return candidates[np.argpartition(similarity, -count)[-count:]]

    def estimate_update_seconds(self) -> float:
        return (
            super().estimate_update_seconds()
            if self.benefits_from_shrinking()
            else SECONDS_PER_READ
        )

    def build_tile(self, variables: Array, use_float64: bool = False) -> Tile:
        gram = self._get_gram(use_float64)
        if len(variables) < self.size or gram is not self.gram:
            return self._build_new_tile(variables, gram)
        if self.full_tile is None:
            self.full_tile = self._build_new_tile(variables, gram)
        return self.full_tile

    def _build_new_tile(self, variables: Array, gram: Gram) -> Tile:
        if gram is self.gram and self._is_cached:
            return self._ensure_cache().build_tile(
                self._get_row_indices(variables), self.resources.executor
            )
        return gram.build_tile(self.problem.rows[variables], self.resources.executor)

    def update_multipliers(self, variables: Array, multipliers: Array) -> int:
        changes = multipliers - self.multipliers[variables]
        self.multipliers[variables] = multipliers
        moved = changes.nonzero()[0]
        self._add_product(variables[moved], changes[moved])
        if self._cache is not None:
            bounded = variables[~self.get_free_mask(variables)]
            self._cache.release_rows(self._get_row_indices(bounded))
        return len(moved)

    def set_solution(self, multipliers: Array, gradient: Array, steps: int) -> None:
        self.gradient_error += bound_tile_error(
            self.gram, self.multipliers, multipliers, gradient, steps
        )
        self.multipliers, self.gradient, self._gap = multipliers, gradient, None

    def create_warm_start(
        self, problem: Dual, known_multipliers: Array, sums: Array, error: Array | None = None
    ) -> State:
        if self._is_cached:
            self._ensure_cache()
        error = np.full(self.size, UNKNOWN_ERROR) if error is None else error.copy()
        grams = self.gram, self.float64_gram
        state = LocalState(
            problem, *grams, self.resources, sums + problem.linear, error, self._is_full
        )
        state._cache, state.full_tile = self._cache, self.full_tile
        changes = problem.start - known_multipliers
        if len(moved := changes.nonzero()[0]):
            state._add_product(moved, changes[moved])
        return state

    def create_subproblem(self, variables: Array, use_float64: bool = False) -> State:
        self._cache = self.full_tile = None  # frees memory for the subproblem
        self._is_full = self.has_cheap_full_tile = False
        subproblem, gram = self._build_subproblem_dual(variables), self._get_gram(use_float64)
        resources = Resources(self.resources.executor, self.resources.cache_bytes)
        is_full = StoragePolicy(gram, resources).should_store_subproblem(subproblem, use_float64)
        gradient_and_error = self.gradient[variables], self.gradient_error[variables]
        state = LocalState(
            subproblem, gram, self.float64_gram, resources, *gradient_and_error, is_full
        )
        state.exact_multipliers = self.exact_multipliers[variables]
        return state

    def merge_subproblem(self, variables: Array, subproblem: State) -> None:
        self.multipliers[variables] = subproblem.multipliers
        self.gradient[variables] = subproblem.gradient
        self.gradient_error[variables] = subproblem.gradient_error
        is_inactive = np.ones(self.size, bool)
        is_inactive[variables] = False
        changes = subproblem.multipliers - subproblem.problem.start
        moved = changes.nonzero()[0]
        arguments, inverse_indices = self._build_product_arguments(
            variables[moved], changes[moved], is_inactive
        )
        values, error = self.gram.compute_product(*arguments)
        self.gradient[is_inactive] += values[inverse_indices]
        self.gradient_error[is_inactive] += error[inverse_indices]
        self._gap = None

    def recompute_gradient(self, targets: Array) -> None:
        support = self.multipliers.nonzero()[0]
        if self._is_full and self.gram is self.float64_gram and self._storage.uses_stored_products:
            sums = self._compute_product(support, self.multipliers[support])[0][targets]
        else:
            arguments, inverse_indices = self._build_product_arguments(
                support, self.multipliers[support], targets
            )
            sums = self.float64_gram.compute_exact_product(*arguments)[inverse_indices]
        self.gradient[targets] = sums + self.problem.linear[targets]
        self.gradient_error[targets] = 0
        self._gap = None

    @property
    def _is_cached(self) -> bool:
        return self._is_full or self._storage.caches_rows

    def _ensure_cache(self) -> CachedProduct | FullMatrix:
        if self._cache is None:
            self._cache = self._storage.create_store(self._rows, self._is_full)
        return self._cache

    def _compute_product(self, sources: Array, weights: Array) -> tuple[Array, Array]:
        """K[:, sources] @ weights for every variable, and a bound on its error."""
        (row_indices, weights), rows = self._merge_by_row(sources, weights), self._rows
        if self._is_cached and self._storage.uses_stored_products:
            values, error = self._ensure_cache().compute_product(
                row_indices, weights, self.resources.executor
            )
        else:
            values, error = self.gram.compute_product(
                rows[row_indices], weights, rows, self.resources.executor
            )
        if self._inverse_indices is None:
            return values, error
        return values[self._inverse_indices], error[self._inverse_indices]

    def _add_product(self, sources: Array, weights: Array) -> None:
        values, error = self._compute_product(sources, weights)
        self.gradient += values
        self.gradient_error += error
        self._gap = None

    def _build_product_arguments(
        self, sources: Array, weights: Array, targets: Array
    ) -> tuple[tuple[Array, Array, Array, Executor], Array | slice]:
        """The arguments of `Gram.compute_product` for the variables `sources` and `targets`, and
        the index of each target in its result."""
        row_indices, weights = self._merge_by_row(sources, weights)
        rows, inverse_indices = deduplicate_rows(self.problem.rows[targets])
        arguments = self._rows[row_indices], weights, rows, self.resources.executor
        return arguments, slice(None) if inverse_indices is None else inverse_indices

    def _get_row_indices(self, variables: Array) -> Array:
        """Indices into the distinct rows."""
        return variables if self._inverse_indices is None else self._inverse_indices[variables]

    def _merge_by_row(self, variables: Array, weights: Array) -> tuple[Array, Array]:
        """Sum the weights of variables that share a row. Return indices into the distinct rows, and
        their weights."""
        if self._inverse_indices is None:
            return variables, weights
        return merge_duplicate_rows(self._inverse_indices[variables], weights)
