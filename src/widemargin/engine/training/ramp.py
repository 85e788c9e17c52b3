"""The ramp loss: a hinge loss that is constant once a row is far on the wrong side.

Taking that constant for such rows, and the hinge loss for the others, gives an upper bound that is
tight at the current model. So alternately excluding those rows and solving C-SVC decreases the
objective in every round, and ends at a local minimum.
"""

import dataclasses

import numpy as np

from widemargin.engine.problems import dual
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.training.context import FitContext
from widemargin.engine.training.formulations import Examples, SoftMargin, SolveResult
from widemargin.engine.training.primal_refinement import refine_solution, solve_primal

MAX_ROUNDS = 50  # only a guard against rounding that moves one row back and forth
# One high-leverage row can move a hinge model until that row is no longer misclassified. The first
# model therefore downweights rows whose K(x, x) exceeds this multiple of the median.
LEVERAGE_LIMIT = 9.0


@dataclasses.dataclass
class RampLoss(SoftMargin):
    threshold: float

    @property
    def is_single_bounded_dual(self) -> bool:
        return False

    def solve(self, context: FitContext, examples: Examples) -> SolveResult:
        squared_norms = np.maximum(context.gram.compute_diagonal(examples.rows), 1e-300)
        typical_squared_norm = max(np.median(squared_norms), 1e-6 * squared_norms.min())
        weight_factors = np.clip(LEVERAGE_LIMIT * typical_squared_norm / squared_norms, 1e-12, 1)
        initial_result = super().solve(
            context, examples._replace(weights=examples.weights * weight_factors)
        )
        solver, solution = initial_result.solver, initial_result.solution
        problem, signs, step_count = self.build_dual(examples), examples.targets, solution.steps
        for _ in range(MAX_ROUNDS):
            is_inlier = signs * (solution.gradient - solution.rho[0]) + 1 >= self.threshold
            for in_class in signs > 0, signs < 0:
                # If a whole class is misclassified, it is a minority rather than mislabeled.
                if not is_inlier[in_class].any():
                    is_inlier[in_class] = True
            if (
                np.array_equal(is_inlier, weight_factors)
                or solution.status > SolverStatus.PRECISION
            ):
                break
            weight_factors = is_inlier * 1.0
            inlier_problem = dual.with_feasible_start(
                dual.scale_bounds(problem, weight_factors), solution.multipliers
            )
            context.settings.monitor.add_tasks(1)
            remaining_settings = context.settings._replace(
                max_steps=context.settings.max_steps - step_count
            )
            if solution.weight_vector is None:
                solution = refine_solution(
                    context, solver.solve_dual(inlier_problem, remaining_settings, solution)
                )
            else:
                solution = solve_primal(context, inlier_problem, inlier_problem.start)
            step_count += solution.steps
        parameters = self.extract_parameters(examples, solution.rho)
        return SolveResult(
            solver,
            solution._replace(steps=step_count),
            parameters,
            examples.rows[weight_factors == 0],
        )
