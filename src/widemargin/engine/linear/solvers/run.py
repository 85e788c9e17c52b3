"""The state that the linear solvers share: the iterate, its duality gap and the stopping rule."""

from typing import NamedTuple

import numpy as np

from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, Primal, compute_relative_gap
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor


class LinearSettings(NamedTuple):
    tol: float
    max_rounds: float
    monitor: FitMonitor


class LinearRun:
    """`weights` has shape (outputs, features + 1), and `multipliers` (outputs, rows)."""

    def __init__(self, problem: Primal, settings: LinearSettings, executor: Executor) -> None:
        self.problem, self.settings, self.executor = problem, settings, executor
        self.weights = np.zeros((problem.loss.n_outputs, problem.design.n_features + 1))
        self.multipliers = np.zeros((problem.loss.n_outputs, problem.design.n_rows))
        self.target_gap = settings.tol
        self.objective, self.gap, self.rounds = np.inf, 1.0, 0
        self._progress_key = object()
        self.stop_reason: SolverStatus | None = None

    def start_round(self) -> bool:
        """Count a round, if `max_rounds` allows another. The executor enforces the deadline."""
        self.executor.check_cancelled()
        if self.rounds >= self.settings.max_rounds:
            self.stop_reason = SolverStatus.MAX_ITER
        self.rounds += self.stop_reason is None
        return self.stop_reason is None

    def compute_scores(self) -> Array:
        return self.problem.design.matvec(self.weights, self.executor)

    def certify_gap(self, scores: Array, sums: Array | None = None) -> bool:
        """Compute the gap, and return whether it meets `target_gap`. `sums` is X' multipliers."""
        problem = self.problem
        multipliers = problem.make_feasible(self.multipliers)
        if sums is None or problem.intercept_scaling == FREE_INTERCEPT:
            sums = problem.design.rmatvec(multipliers, self.executor)
        objective = problem.compute_objective(self.weights, scores)
        lower_bound = problem.compute_lower_bound(multipliers, sums)
        self.objective, self.gap = objective, compute_relative_gap(objective, lower_bound)
        if self.gap > self.target_gap and problem.loss.has_margin:
            # With a large C, a margin slightly below 1 is costly, and scaling the weights up
            # corrects it.
            scale = 1 + self.target_gap / 3
            objective = problem.compute_objective(scale * self.weights, scale * scores)
            if (gap := compute_relative_gap(objective, lower_bound)) <= self.target_gap:
                self.weights, self.gap = scale * self.weights, gap
        self.report_gap(self.gap)
        return self.gap <= self.target_gap

    def finalize_gap(self, scores: Array) -> None:
        """Compute the gap after a solver has stalled, and relax `target_gap` to `tol` if needed."""
        if not self.certify_gap(scores) and self.gap > self.settings.tol > self.target_gap:
            self.target_gap = self.settings.tol
            self.certify_gap(scores)

    def report_gap(self, gap: float) -> None:
        self.settings.monitor.report_progress(self._progress_key, gap, self.settings.tol)

    def get_status(self) -> SolverStatus:
        if self.gap <= self.settings.tol:
            return SolverStatus.CONVERGED
        return self.stop_reason or SolverStatus.PRECISION
