"""Solves one problem for several folds and successive C values, with shared kernel values."""

import numpy as np

from widemargin.engine.problems import dual
from widemargin.engine.problems.dual import Dual
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Folds, Refitter, Solution
from widemargin.engine.training.context import FitContext
from widemargin.engine.training.primal_refinement import (
    has_inaccurate_scores,
    refine_solution,
    requires_primal,
    solve_primal,
)


class FoldSolver:
    """Each fold starts from `main_solution` times `scale`, and then from its last solution."""

    def __init__(
        self,
        context: FitContext,
        refitter: Refitter,
        main_solution: Solution,
        n_folds: int,
        scale: float = 1,
    ) -> None:
        self.context, self._refitter, variables = context, refitter, refitter.variables
        start = scale * main_solution.multipliers[variables], scale * main_solution.sums[variables]
        self.folds = Folds.from_start(*start, n_folds)
        self.statuses = [SolverStatus.CONVERGED] * n_folds  # each fold's worst status so far
        self.weight_vectors: list[Array | None] = [None] * n_folds  # see `Solution`

    def rescale(self, scales: Array) -> None:
        self.folds.multipliers[:] *= scales[:, None]
        self.folds.sums[:] *= scales[:, None]

    def solve(
        self, problem: Dual, bound_factors: Array, initial_points: Array | None = None
    ) -> Folds:
        """Solve `problem` once per fold, with its bounds multiplied by a row of `bound_factors`."""
        refitter, folds, context = self._refitter, self.folds, self.context
        settings, pending_folds = context.settings, np.arange(len(bound_factors))
        # After a primal solve, `sums` is no longer K times the multipliers, so SMO cannot resume.
        is_primal = any(vector is not None for vector in self.weight_vectors)
        can_resume = initial_points is None and not is_primal
        if can_resume and not settings.monitor.is_expired():
            unsolved = refitter.refit_folds(problem, bound_factors, folds, settings.tol)
            if not has_inaccurate_scores(context, problem, np.abs(folds.multipliers).max(axis=0)):
                pending_folds = unsolved
        for fold in pending_folds:
            initial_point = (
                folds.multipliers[fold] if initial_points is None else initial_points[fold]
            )
            fold_problem = dual.with_feasible_start(
                dual.scale_bounds(problem, bound_factors[fold]), initial_point
            )
            if is_primal or requires_primal(context, fold_problem, initial_point):
                solution = solve_primal(context, fold_problem, initial_point)
            else:
                solution = refitter.refit_fold(
                    fold_problem, settings, folds.multipliers[fold], folds.sums[fold]
                )
                solution = refine_solution(context, solution)
            self.weight_vectors[fold] = solution.weight_vector
            self.statuses[fold] = max(self.statuses[fold], solution.status)
            folds.multipliers[fold], folds.sums[fold] = solution.multipliers, solution.sums
            folds.rho[fold] = solution.rho
        return folds
