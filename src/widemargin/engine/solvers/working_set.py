"""Selects the working set of each round. The constants were tuned on the kernel benchmarks."""

import math

import numpy as np

from widemargin.engine.problems.dual import deduplicate_rows
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.solvers.certification import MAX_TINY_PROBLEM_SIZE
from widemargin.engine.solvers.state import State
from widemargin.engine.solvers.storage import is_single_tile

# Free variables are retained between rounds, since they converge only jointly.
MAX_RETAINED, ENTERING_COUNT = 1024, 768
# Fewer entering variables than SMALL_COUNT do not justify the overhead of a round. A tile larger
# than LARGE_COUNT makes SMO steps slow.
SMALL_COUNT, LARGE_COUNT = MAX_RETAINED // 4, 2 * MAX_RETAINED
# Newton steps work best with every free variable, but need 16 bytes per element of the tile.
NEWTON_MAX_RETAINED = 1792
# Above this ratio, most of the work is moving violators to their bounds, and retaining free
# variables only adds kernel rows.
VIOLATORS_PER_FREE_VARIABLE = 3
# The maximal violators are then too similar to move together, so the working set is sampled from a
# pool with this many candidates per violator. A smoother kernel needs a larger pool, so the ratio
# adapts to keep the fraction of the previous working set that moved within these limits.
MIN_POOL_RATIO, MAX_POOL_RATIO, MIN_MOVED_FRACTION, MAX_MOVED_FRACTION = 0.6, 4.0, 0.3, 0.5
# With more than LARGE_COUNT free variables, a working set consists of similar rows and this many
# other violators. For a narrow kernel, that takes as little as a third of the time of random
# subsets.
LOCAL_ENTERING_COUNT = 128
# An expensive kernel row is wasted on a variable that does not stay, so only a few maximal
# violators enter. Each round reads the row of every retained variable, so retaining all the free
# variables saves rounds.
EXPENSIVE_MAX_RETAINED, EXPENSIVE_ENTERING_FRACTION = 3072, 0.25
# A stored matrix is used as one tile for this many steps per variable. After that, if few variables
# are free, the cheaper steps of a working set outweigh the cost of gathering it.
FULL_TILE_STEPS_PER_VARIABLE = 2
# The rows of free variables that do not fit in a tile are recomputed in every round. Once they cost
# this much per element of the full matrix, storing that matrix is faster.
FULL_MATRIX_SECONDS = 4.5e-10
# Many free variables together with many more violators indicate a kernel so narrow that later
# rounds undo the solution of a sampled working set. Solving clusters of similar rows first then
# saves up to a third of the kernel values. A cluster has about CLUSTER_SIZE_FACTOR * sqrt(size)
# variables; smaller ones are mostly boundary.
MIN_PARTITION_SIZE, CLUSTER_SIZE_FACTOR = 25_000, 32


class WorkingSetSelector:
    """Selects successive working sets for one state."""

    def __init__(self, state: State) -> None:
        self._state, self._pool_ratio = state, MIN_POOL_RATIO
        self._previous, self._previous_multipliers = np.empty(0, np.intp), np.empty(0)

    def select_next(self, step_count: int, for_newton: bool) -> Array:
        """Return ascending variable indices. `step_count` is the number of steps so far."""
        state = self._state
        if is_single_tile(state.size):
            return np.arange(state.size)
        if not for_newton:
            n_free = state.kkt.n_free
            if n_free > max(
                MAX_RETAINED, state.size * FULL_MATRIX_SECONDS / state.gram.seconds_per_value
            ):
                state.store_full_matrix()
            if state.has_cheap_full_tile and (
                step_count < FULL_TILE_STEPS_PER_VARIABLE * state.size or n_free > MAX_RETAINED
            ):
                return np.arange(state.size)
        moved_count = np.count_nonzero(
            state.multipliers[self._previous] != self._previous_multipliers
        )
        if moved_count < MIN_MOVED_FRACTION * len(self._previous):
            self._pool_ratio = min(MAX_POOL_RATIO, 2 * self._pool_ratio)
        elif moved_count > MAX_MOVED_FRACTION * len(self._previous):
            self._pool_ratio = max(MIN_POOL_RATIO, self._pool_ratio / 2)
        self._previous = sort_unique(
            np.concatenate(self._select_retained_and_entering(step_count, for_newton))
        )
        self._previous_multipliers = state.multipliers[self._previous]
        return self._previous

    def _select_retained_and_entering(self, seed: int, for_newton: bool) -> tuple[Array, Array]:
        state, previous, pool_ratio = self._state, self._previous, 0.0
        n_free, scale = state.kkt.n_free, state.working_set_scale
        if for_newton:
            max_retained = NEWTON_MAX_RETAINED
            entering_count = min(ENTERING_COUNT, max(SMALL_COUNT, n_free))
        elif state.gram.is_compute_bound:
            max_retained = EXPENSIVE_MAX_RETAINED
            entering_count = max(SMALL_COUNT, int(EXPENSIVE_ENTERING_FRACTION * n_free))
            if n_free > max_retained:
                max_retained, entering_count = MAX_RETAINED, ENTERING_COUNT
        elif state.count_violators() > VIOLATORS_PER_FREE_VARIABLE * n_free + SMALL_COUNT:
            max_retained, pool_ratio = scale * SMALL_COUNT, self._pool_ratio
            entering_count = min(scale * LARGE_COUNT, max(ENTERING_COUNT, state.size // 4))
        elif n_free > LARGE_COUNT and len(neighbors := state.find_violator_neighbors(MAX_RETAINED)):
            return neighbors, state.select_violators(LOCAL_ENTERING_COUNT, neighbors)
        else:
            max_retained, entering_count = scale * MAX_RETAINED, scale * ENTERING_COUNT
        considers_all_free = for_newton or n_free <= max_retained or not len(previous)
        retained = (
            state.get_free_mask().nonzero()[0]
            if considers_all_free
            else previous[state.get_free_mask(previous)]
        )
        if len(retained) > max_retained:
            retained = np.random.default_rng(seed).choice(retained, max_retained, replace=False)
        return retained, state.select_violators(entering_count, retained, pool_ratio, seed)


def sort_unique(variables: Array) -> Array:
    """As `np.unique`, but several times faster."""
    return deduplicate_rows(np.sort(variables))[0]


def choose_partition_depth(state: State) -> int:
    """The number of bisections into clusters that are solved separately first, or 0 for no
    partition."""
    n_free = state.kkt.n_free
    if (
        state.size < MIN_PARTITION_SIZE
        or n_free < LARGE_COUNT
        or state.count_violators() < VIOLATORS_PER_FREE_VARIABLE * n_free
    ):
        return 0
    return round(math.log2(math.sqrt(state.size) / CLUSTER_SIZE_FACTOR))


def select_active_set(state: State) -> Array | None:
    """The variables that may still move, or None if shrinking to them would not save time."""
    if state.size <= MAX_TINY_PROBLEM_SIZE or not state.benefits_from_shrinking():
        return None
    count = state.count_movable()
    count += min(count, state.size // 10)  # a margin of the next closest to violating
    if 2 * count > state.size:
        return None
    return np.sort(np.argpartition(state.get_violations(), -count)[-count:])
