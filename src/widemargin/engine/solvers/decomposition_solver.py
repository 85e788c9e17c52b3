"""The `Solver` that uses working sets and SMO. It keeps the `State` of its latest problem."""

from collections.abc import Sequence

import numpy as np

from widemargin.engine.problems.dual import Dual
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.solvers import decomposition, small_pairs, tile_folds
from widemargin.engine.solvers.interface import (
    Folds,
    PairBatchPlan,
    PairProblemBuilder,
    PairResources,
    Refitter,
    Settings,
    Solution,
    Solver,
)
from widemargin.engine.solvers.local import LocalState
from widemargin.engine.solvers.state import State
from widemargin.engine.solvers.storage import StoragePolicy, is_single_tile, should_use_fold_tile


class DecompositionSolver(Solver):
    _state: State | None = None
    _latest_gradient: Array | None = None  # identifies the solution that `_state` is at

    def solve_dual(
        self, problem: Dual, settings: Settings, warm_start: Solution | None = None
    ) -> Solution:
        if warm_start is None:
            state = self._reset_state(problem, settings.monitor)
        else:
            state = self._state = self._restore_state(warm_start).create_warm_start(
                problem, warm_start.multipliers, warm_start.sums, warm_start.gradient_error
            )
        return self._record_latest(decomposition.solve_certified(state, settings))

    def resume_solve(self, solution: Solution, settings: Settings) -> Solution:
        return self._record_latest(
            decomposition.solve_certified(self._restore_state(solution), settings)
        )

    def evaluate_start(self, problem: Dual, monitor: FitMonitor) -> Solution:
        state = self._reset_state(problem, monitor)
        return self._record_latest(state.to_solution(state.compute_gap()))

    def recompute_gradient(self, solution: Solution) -> Solution:
        state = self._restore_state(solution)
        state.recompute_gradient(np.ones(state.size, bool))
        gradient, error = state.gradient.copy(), np.zeros(state.size)
        return self._record_latest(solution._replace(gradient=gradient, gradient_error=error))

    def create_refitter(self, solution: Solution, candidates: Array | None = None) -> Refitter:
        state = self._restore_state(solution)
        if (
            candidates is None
            or state.full_tile is not None
            or not should_use_fold_tile(len(candidates))
        ):
            return _StateRefitter(state)
        refitter = _StateRefitter(state.create_subproblem(candidates), candidates)
        refitter.preload_kernel_values()
        return refitter

    def plan_pair_batches(self, class_rows: Sequence[Array], weights: Array) -> PairBatchPlan:
        return small_pairs.plan_pair_batches(self.gram, self.resources, class_rows, weights)

    def allocate_pair_resources(
        self, class_rows: Sequence[Array], build_problem: PairProblemBuilder, pair_count: int
    ) -> PairResources:
        policy = StoragePolicy(self.gram, self.resources)
        return policy.allocate_pair_resources(class_rows, build_problem, pair_count)

    def _create_state(self, problem: Dual, monitor: FitMonitor) -> State:
        gram = self.gram.select_backend(len(problem.rows))
        return LocalState.from_start(problem, gram, self.resources, monitor)

    def _reset_state(self, problem: Dual, monitor: FitMonitor) -> State:
        self._state = self._latest_gradient = None  # frees the previous kernel values first
        self._state = self._create_state(problem, monitor)
        return self._state

    def _restore_state(self, solution: Solution) -> State:
        """The state at `solution`. Any solution other than the latest continues in float64."""
        if self._state is None or solution.gradient is not self._latest_gradient:
            self._state = LocalState.from_solution(solution, self.gram, self.resources)
            self._latest_gradient = solution.gradient
        return self._state

    def _record_latest(self, solution: Solution) -> Solution:
        self._latest_gradient = solution.gradient
        return solution


class _StateRefitter(Refitter):
    """Every fold shares the kernel values of `state`."""

    def __init__(self, state: State, variables: Array | slice = Refitter.variables) -> None:
        self._state, self.variables = state, variables

    def preload_kernel_values(self) -> None:
        if is_single_tile(self._state.size):
            self._state.build_tile(np.arange(self._state.size))

    def refit_folds(self, problem: Dual, factors: Array, folds: Folds, tol: float) -> Array:
        if (tile := self._state.full_tile) is None:
            return super().refit_folds(problem, factors, folds, tol)
        return tile_folds.refit_folds(tile, problem, factors, folds, tol)

    def refit_fold(
        self, problem: Dual, settings: Settings, multipliers: Array, sums: Array
    ) -> Solution:
        state = self._state.create_warm_start(problem, multipliers, sums)
        return decomposition.solve_uncertified(state, settings)
