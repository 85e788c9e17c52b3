"""The outer loop: solves a dual problem by working sets, and certifies the solution.

Each round solves the tile of some violators and free variables, and then updates every gradient for
the multipliers that changed. Once most variables stay at a bound, the loop shrinks the problem to
the others. Most of the work runs in float32 with an error bound. Each gradient that could then
determine the KKT gap is recomputed in float64, and any further steps use float64. The loop stops
when that gap is within `tol`, at a step or time limit, or when float64 allows no more progress.
"""

import math

import numpy as np

from widemargin.engine.kernels.tile import Tile, add_tile_product
from widemargin.engine.problems.dual import (
    Dual,
    restore_group_sum,
    snap_to_bounds,
)
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers import working_set
from widemargin.engine.solvers.active_set import iterate_newton_rounds
from widemargin.engine.solvers.certification import (
    MAX_TINY_PROBLEM_SIZE,
    compute_refined_tolerance,
    is_error_significant,
)
from widemargin.engine.solvers.interface import Settings, Solution
from widemargin.engine.solvers.smo import run_smo
from widemargin.engine.solvers.state import State
from widemargin.engine.solvers.storage import is_single_tile

# A tile is solved to this fraction of the overall gap, since the next round would undo more
# precision. With an expensive kernel, SMO steps are a small part of a round, so a smaller fraction
# is faster.
TILE_GAP_FRACTION, EXPENSIVE_TILE_GAP_FRACTION = 0.15, 0.01
# SMO steps per variable of a tile: in a normal round, and as a warm-up for Newton steps.
SMO_STEPS_PER_VARIABLE, WARM_UP_STEPS_PER_VARIABLE = 20, 8
# One SMO call visits at most this many tile entries, which takes about 30 ms.
MAX_SMO_CALL_ENTRIES = 70_000_000
# Unshrink once the gap has fallen 10x and the subproblem has cost this many updates of the inactive
# gradients.
UNSHRINK_COST_RATIO, SECONDS_PER_SMO_ENTRY = 2.0, 5e-10
# Newton steps start once SMO has visited NEWTON_COST_FACTOR * n_free**3 tile entries, which is
# about their cost, and has exceeded these minimums: entries in total, and steps per free variable.
NEWTON_COST_FACTOR, MIN_ENTRIES_BEFORE_NEWTON, MIN_STEPS_BEFORE_NEWTON = 0.3, 2e7, 100
# If the free variables do not fit in one tile, Newton steps are postponed unless they decrease the
# objective by this multiple of the decrease in their warm-up.
MIN_NEWTON_DECREASE_RATIO = 20
# Per pass: the reduction of the partition depth, and the tolerance relative to the mean of
# |linear|. It is loose, because later clusters change the gradient. The second pass, over larger
# clusters, corrects that, and saves time from about 100,000 rows.
CLUSTER_PASSES = (0, 0.6), (2, 0.15)
# If the float64 gap is within this multiple of `tol`, a few more float32 steps can close it.
MAX_FLOAT32_RETRY_RATIO = 10
# In a tiny problem, Newton steps cost less than this many SMO steps per variable.
TINY_STEPS_BEFORE_NEWTON = 40
# After this many steps per variable, even the hardest real problems are far below their initial
# gap.
ABORT_STEPS_PER_VARIABLE = 60
# After this many rounds without a lower gap or objective, the precision is considered exhausted.
MAX_STALLED_ROUNDS = 30
# Above this rounding noise in the gradient, the group sums are corrected after every tile.
SUM_CORRECTION_NOISE = 1e-11
# Margins are scaled to 1, so with this much rounding noise a margin is indistinguishable from zero.
UNBOUNDED_NOISE = 0.1


def solve_certified(state: State, settings: Settings) -> Solution:
    """Optimize `state` in place, and certify its KKT gap."""
    loop = _OuterLoop(settings, state.problem)
    if settings.refines_tiny_problems and _is_tiny(state):
        loop.refine_to_machine_precision(state)
    # Stopping slightly below `tol` leaves a margin for the float32 error.
    loop.reduce_gap(
        state, settings.tol if state.gram is state.float64_gram else 0.95 * settings.tol
    )
    return loop.build_solution(state, loop.certify_gap(state))


def solve_uncertified(state: State, settings: Settings) -> Solution:
    """As `solve_certified`, for a `tol` so large that rounding is unlikely to matter. A gap within
    `tol` is not certified."""
    loop = _OuterLoop(settings, state.problem)
    loop.reduce_gap(state, settings.tol)
    return loop.build_solution(
        state,
        state.compute_gap() if state.compute_gap() <= settings.tol else loop.certify_gap(state),
    )


def _is_tiny(state: State) -> bool:
    return state.size <= MAX_TINY_PROBLEM_SIZE and state.gram is state.float64_gram


class _OuterLoop:
    def __init__(self, settings: Settings, problem: Dual) -> None:
        self.settings, self._problem = settings, problem
        self.has_finite_bounds = (problem.upper - problem.lower).max() < np.inf
        self.steps, self._task_id = 0, object()
        self.smo_entries = self.estimated_seconds = 0.0  # from counts, never from the clock
        self.newton_delay = 1.0  # grows when Newton steps make too little progress
        self.stop_status: SolverStatus | None = None
        self.has_solved_clusters = not settings.shrinking
        # A single tile takes a few milliseconds, and without any step there would be no model, so
        # its first round ignores the deadline.
        self._requires_first_round = settings.is_only_problem and is_single_tile(len(problem.rows))

    def can_continue(self) -> bool:
        if self.stop_status is None and self.steps >= self.settings.max_steps:
            self.stop_status = SolverStatus.MAX_ITER
        elif self.stop_status is None and (self.steps or not self._requires_first_round):
            self.stop_status = SolverStatus.MAX_TIME if self.settings.monitor.is_expired() else None
        return self.stop_status is None

    def build_solution(self, state: State, gap: float) -> Solution:
        self.settings.monitor.report_progress(self._task_id, gap, max(gap, self.settings.tol))
        converged = gap <= self.settings.tol and self.stop_status != SolverStatus.UNBOUNDED
        status = SolverStatus.CONVERGED if converged else self.stop_status or SolverStatus.PRECISION
        return state.to_solution(max(gap, 0.0), self.steps, status)

    def refine_to_machine_precision(self, state: State) -> None:
        tolerance = compute_refined_tolerance(self.settings.tol, np.abs(state.gradient).max())
        if state.compute_gap() > tolerance and self.can_continue():
            self._solve_tile(state, np.arange(state.size), tolerance, use_newton=True)
            snapped = snap_to_bounds(state.problem, state.multipliers)
            if len(changed := (snapped != state.multipliers).nonzero()[0]):
                state.update_multipliers(changed, snapped[changed])

    def reduce_gap(
        self, state: State, target_gap: float, min_noise: float = 0.0, inactive_count: int = 0
    ) -> None:
        """Reduce the gap to `target_gap`, or as far as the precision of `state` allows. A
        subproblem with `inactive_count` variables shrunk away may return earlier, to unshrink."""
        initial_gap = best_gap = gap = state.compute_gap()
        if gap <= target_gap:
            return
        selector = working_set.WorkingSetSelector(state)
        is_tiny, steps_before = _is_tiny(state), self.steps
        stalled_rounds, total_decrease, seconds_before = 0, 0.0, self.estimated_seconds
        while gap > target_gap and stalled_rounds < MAX_STALLED_ROUNDS and self.can_continue():
            self.settings.monitor.report_progress(self._task_id, gap, self.settings.tol)
            noise_floor = max(min_noise, state.estimate_gradient_noise(state.multipliers))
            if gap <= noise_floor or self._should_abort(gap):
                return
            if inactive_count and gap < initial_gap / 10:
                unshrink_seconds = (
                    inactive_count * state.count_moved() * state.gram.seconds_per_value
                )
                if self.estimated_seconds - seconds_before > UNSHRINK_COST_RATIO * unshrink_seconds:
                    return
            active_set = working_set.select_active_set(state) if self.settings.shrinking else None
            if not self.has_solved_clusters and (
                depth := working_set.choose_partition_depth(state)
            ):
                self._solve_clusters(state, depth, max(target_gap, noise_floor))
                selector, decrease = working_set.WorkingSetSelector(state), 0.0
            elif active_set is not None:
                subproblem = state.create_subproblem(active_set)
                self.reduce_gap(subproblem, target_gap, noise_floor, state.size - subproblem.size)
                state.merge_subproblem(active_set, subproblem)
                selector, decrease = working_set.WorkingSetSelector(state), 0.0
            else:
                is_tiny_stalled = (
                    is_tiny and self.steps - steps_before >= TINY_STEPS_BEFORE_NEWTON * state.size
                )
                use_newton = (
                    is_tiny_stalled
                    or self._is_smo_stalled(state)
                    or stalled_rounds > MAX_STALLED_ROUNDS // 3
                )
                variables = selector.select_next(self.steps, for_newton=use_newton)
                fraction = (
                    EXPENSIVE_TILE_GAP_FRACTION
                    if state.gram.is_compute_bound
                    else TILE_GAP_FRACTION
                )
                tolerance = max(
                    target_gap, noise_floor, fraction * gap if len(variables) < state.size else 0
                )
                decrease = self._solve_tile(state, variables, tolerance, use_newton=use_newton)
            gap, total_decrease = state.compute_gap(), total_decrease + decrease
            # Noise in the gradient can cause a spurious decrease of about its square.
            is_progress = decrease > max(
                1e-14 * total_decrease, 100 * noise_floor**2 * (state.gram is state.float64_gram)
            )
            stalled_rounds = 0 if gap < 0.99 * best_gap or is_progress else stalled_rounds + 1
            best_gap = min(best_gap, gap)

    def certify_gap(self, state: State) -> float:
        """Finish in float64, and return the true gap."""
        tol, gap = self.settings.tol, self._compute_exact_gap(state)
        if (
            tol < gap < MAX_FLOAT32_RETRY_RATIO * tol
            and state.gram is not state.float64_gram
            and self.can_continue()
        ):
            # An update's error is proportional to its size, so measure it from here.
            state.exact_multipliers = state.multipliers.copy()
            self.reduce_gap(state, 0.9 * tol)
            gap = self._compute_exact_gap(state)
        is_active, best_gap, stalled_passes = np.zeros(state.size, bool), np.inf, 0
        while gap > tol and self.can_continue():
            may_violate = (
                state.get_violations() + state.gradient_error >= -state.kkt.max_absolute_gap
            )
            if (is_inexact := may_violate & is_error_significant(state.gradient_error, tol)).any():
                state.recompute_gradient(is_inexact)
            if gap < best_gap / 2 or (may_violate & ~is_active).any():
                best_gap, stalled_passes = gap, 0
            if (stalled_passes := stalled_passes + 1) > 3:
                break
            is_active |= may_violate
            variables = is_active.nonzero()[0]
            subproblem = state.create_subproblem(variables, use_float64=True)
            self.reduce_gap(subproblem, 0.99 * tol)
            state.merge_subproblem(variables, subproblem)
            gap = self._compute_exact_gap(state)
        return self._compute_exact_gap(state)

    def _compute_exact_gap(self, state: State) -> float:
        """Recompute every gradient that, within its error, could determine the gap; return that
        gap."""
        tol = self.settings.tol
        while True:
            gap, error = state.compute_gap(), state.gradient_error
            if not is_error_significant(error.max(), tol):
                return gap
            # After a limit, there is no time to recompute every inexact gradient.
            if self.stop_status is not None and gap > tol:
                violators = state.select_violators(256, np.empty(0, np.intp))
                state.recompute_gradient(np.isin(np.arange(state.size), violators))
                if state.compute_gap() > tol:
                    return state.compute_gap()
                continue
            max_violations = state.get_violations() + error
            may_set_gap = max_violations >= state.kkt.get_min_extreme_violation()
            if not (is_inexact := may_set_gap & is_error_significant(error, tol)).any():
                return gap
            # Gradients with large errors would need recomputation next, so include them now.
            state.recompute_gradient(is_inexact | ((max_violations >= -gap) & (error > tol)))

    def _solve_clusters(self, state: State, depth: int, target_gap: float) -> None:
        """Solve each cluster approximately, with the other variables fixed."""
        self.has_solved_clusters, gradient_scale = True, np.abs(state.problem.linear).mean()
        for depth_reduction, fraction in CLUSTER_PASSES:
            if depth <= depth_reduction or not self.can_continue():
                return
            for cluster in state.partition_variables(depth - depth_reduction):
                if not self.can_continue():
                    return
                subproblem = state.create_subproblem(cluster)
                self.reduce_gap(subproblem, max(target_gap, fraction * gradient_scale))
                state.merge_subproblem(cluster, subproblem)

    def _should_abort(self, gap: float) -> bool:
        linear = self._problem.linear
        exceeds_step_limit = (
            self.settings.aborts_on_stall and self.steps > ABORT_STEPS_PER_VARIABLE * len(linear)
        )
        if exceeds_step_limit and gap > 2 * np.abs(linear).max():
            self.stop_status = SolverStatus.MAX_ITER
        return self.stop_status is not None

    def _is_smo_stalled(self, state: State) -> bool:
        n_free = state.kkt.n_free
        newton_cost = max(
            NEWTON_COST_FACTOR * min(n_free, working_set.NEWTON_MAX_RETAINED) ** 3,
            MIN_ENTRIES_BEFORE_NEWTON,
        )
        return (
            self.smo_entries > self.newton_delay * newton_cost
            and self.steps > MIN_STEPS_BEFORE_NEWTON * n_free
        )

    def _solve_tile(
        self, state: State, variables: Array, tolerance: float, *, use_newton: bool
    ) -> float:
        """Optimize `variables` to `tolerance`, and return the decrease in the objective."""
        problem, tile = state.problem, state.build_tile(variables, use_float64=use_newton)
        old_multipliers, old_gradient = state.multipliers[variables], state.get_gradient(variables)
        multipliers, gradient, first_step = old_multipliers.copy(), old_gradient.copy(), self.steps
        constraints = problem.lower[variables], problem.upper[variables], problem.groups[variables]

        def compute_decrease() -> float:
            return (
                float(np.einsum("i,i", old_multipliers - multipliers, old_gradient + gradient)) / 2
            )

        steps_per_variable = WARM_UP_STEPS_PER_VARIABLE if use_newton else SMO_STEPS_PER_VARIABLE
        max_steps = min(steps_per_variable * len(variables), MAX_SMO_CALL_ENTRIES // len(variables))
        max_steps = int(min(max_steps, self.settings.max_steps - self.steps))
        steps, gap = run_smo(
            tile, gradient, multipliers, *constraints, state.kkt.rho, tolerance, max_steps
        )
        self.steps += steps
        self.smo_entries += steps * len(variables)
        self.estimated_seconds += steps * len(variables) * SECONDS_PER_SMO_ENTRY
        if gap == np.inf:
            self.stop_status = SolverStatus.UNBOUNDED
        elif use_newton and gap > tolerance and self.can_continue():
            warm_up_decrease = compute_decrease()
            limits = problem.n_groups, tolerance, self.settings.max_steps - self.steps
            for steps in iterate_newton_rounds(tile, gradient, multipliers, *constraints, *limits):
                self.steps += steps
                state.resources.executor.check_cancelled()
                self._check_bounded(state, multipliers)
                if not self.can_continue():
                    break
            if (
                state.kkt.n_free > len(variables)
                and compute_decrease() < MIN_NEWTON_DECREASE_RATIO * warm_up_decrease
            ):
                self.newton_delay = (
                    3 * self.smo_entries / NEWTON_COST_FACTOR / working_set.NEWTON_MAX_RETAINED**3
                )
        self._check_bounded(state, multipliers)
        if (
            tile.values.dtype == np.float64
            and state.estimate_gradient_noise(multipliers, use_float64=True) > SUM_CORRECTION_NOISE
        ):
            _correct_group_sums(state, variables, tile, multipliers, gradient)
        if len(variables) == state.size and state.gram is state.float64_gram:
            state.set_solution(multipliers, gradient, self.steps - first_step)
        else:
            moved_count = state.update_multipliers(variables, multipliers)
            self.estimated_seconds += state.size * moved_count * state.estimate_update_seconds()
        return compute_decrease()

    def _check_bounded(self, state: State, multipliers: Array) -> None:
        if (
            not self.has_finite_bounds
            and state.estimate_gradient_noise(multipliers, use_float64=True) > UNBOUNDED_NOISE
        ):
            self.stop_status = SolverStatus.UNBOUNDED


def _correct_group_sums(
    state: State, variables: Array, tile: Tile, multipliers: Array, gradient: Array
) -> None:
    """Remove the rounding error that steps add to the group sums, which very large kernel values
    amplify in the gradient."""
    problem = state.problem
    corrected = multipliers.copy()
    all_multipliers = state.multipliers.copy()
    all_multipliers[variables] = multipliers
    bounds = problem.lower[variables], problem.upper[variables]
    is_free = state.get_free_mask(variables, multipliers)
    for group in range(problem.n_groups):
        in_group = problem.groups == group
        terms = np.concatenate([all_multipliers[in_group], -problem.start[in_group]])
        excess = math.fsum(terms[terms != 0])
        if abs(excess) > 2.0**-49 * np.abs(terms).max():  # a smaller error would recur at once
            restore_group_sum(corrected, *bounds, in_group[variables] & is_free, excess)
    add_tile_product(tile, corrected - multipliers, gradient)
    multipliers[:] = corrected
