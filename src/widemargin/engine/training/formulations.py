"""A formulation builds its dual problem, sets the tolerance and extracts the model's parameters.

An ordinary fit calls `solve`. Pair batches and the C path solve many duals at once, and call the
three steps directly.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from widemargin.engine.linear.problems.losses import LossTerms
from widemargin.engine.problems import dual
from widemargin.engine.problems.dual import Dual
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Solution, Solver
from widemargin.engine.solvers.storage import is_single_tile
from widemargin.engine.training.context import BinaryModel, FitContext, KernelFit
from widemargin.engine.training.errors import (
    InfeasibleTubeError,
    NoSolutionError,
    NotSeparableError,
)
from widemargin.engine.training.initialization import (
    compute_linear_start,
    compute_low_rank_start,
    rescale_warm_start,
)
from widemargin.engine.training.primal_refinement import (
    refine_solution,
    requires_primal,
    solve_primal,
)

# Only a guard: cancelling rarely leaves the gap above `tol`, so one round is usually the last.
MAX_CANCELLATION_ROUNDS = 10


class Examples(NamedTuple):
    """The rows of one problem. For several class pairs at once, the arrays have a leading axis."""

    rows: Array
    targets: Array  # for a class pair, +1 for the first class and -1 for the second
    weights: Array
    warm_start: BinaryModel | None = None  # the model to start from

    def select_rows(self, indices: Array | slice) -> "Examples":
        return Examples(self.rows[indices], self.targets[indices], self.weights[indices])


class SolutionParameters(NamedTuple):
    """The parameters derived from a solution's rho: scalars, or arrays for several problems."""

    intercept: Any
    C: Any = np.nan  # the C at which the C formulation gives the same model
    scale: Any = 1.0  # converts the multipliers to the model's coefficients
    epsilon: Any = 0.0


class SolveResult(NamedTuple):
    solver: Solver  # it may still hold the kernel values that calibration needs
    solution: Solution
    parameters: SolutionParameters
    outlier_rows: Array | None = None  # rows that a ramp loss ignores

    def to_binary_model(self, rows: Array) -> BinaryModel:
        solution, parameters = self.solution, self.parameters
        coefficients = parameters.scale * sum_per_row(solution.multipliers, len(rows))
        support = coefficients.nonzero()[0]
        return BinaryModel(
            rows[support],
            coefficients[support],
            float(parameters.intercept),
            solution.gap,
            solution.steps,
            solution.status,
            float(parameters.C),
            self.outlier_rows,
            float(parameters.epsilon),
            weight_vector=solution.weight_vector,
        )


def sum_per_row(multipliers: Array, n_rows: int) -> Array:
    """A regression has two variables for each row, whose sum is the row's coefficient."""
    if multipliers.shape[-1] == n_rows:
        return multipliers
    return multipliers[..., ::2] + multipliers[..., 1::2]


class Formulation(abc.ABC):
    variables_per_row: ClassVar[int] = 1

    @abc.abstractmethod
    def build_dual(self, examples: Examples) -> Dual: ...

    def compute_tolerance(self, tol: float, examples: Examples, rho: Array | None = None) -> Any:
        """Return the KKT gap that `tol` requires. It may depend on the `rho` of a solution."""
        return tol

    @abc.abstractmethod
    def extract_parameters(self, examples: Examples, rho: Array) -> SolutionParameters: ...

    @abc.abstractmethod
    def compute_initial_point(self, context: FitContext, examples: Examples) -> Array | None:
        """Return an initial coefficient per row, or None for the default start."""

    @property
    def is_single_bounded_dual(self) -> bool:
        """Whether one solve of the dual, by any solver, can replace `solve`."""
        return True

    def solve(self, context: FitContext, examples: Examples) -> SolveResult:
        initial_point = self.compute_initial_point(context, examples)
        tol = self.compute_tolerance(context.settings.tol, examples)
        initial_point = (
            None if initial_point is None else initial_point.repeat(self.variables_per_row)
        )
        solver = context.create_solver()
        solution = self._solve_dual(context.with_tol(tol), solver, examples, initial_point)
        return SolveResult(solver, solution, self.extract_parameters(examples, solution.rho))

    def _solve_dual(
        self, context: FitContext, solver: Solver, examples: Examples, initial_point: Array | None
    ) -> Solution:
        return solver.solve_dual(
            dual.with_feasible_start(self.build_dual(examples), initial_point), context.settings
        )

    def fit(
        self,
        context: FitContext,
        targets: Array,
        weights: Array,
        warm_starts: Sequence[BinaryModel],
    ) -> KernelFit:
        """Fit a single decision function to all the rows of nonzero weight."""
        rows, warm_start = weights.nonzero()[0], next(iter(warm_starts), None)
        context = context._replace(settings=context.settings._replace(is_only_problem=True))
        context.settings.monitor.add_tasks(1)
        result = self.solve(context, Examples(rows, targets[rows], weights[rows], warm_start))
        return KernelFit.from_binary_model(result.to_binary_model(rows))


@dataclasses.dataclass
class CFormulation(Formulation):
    """Each multiplier is at most C times its row's weight."""

    C: float

    unbounded_error: ClassVar[type[NoSolutionError]]

    def build_loss_terms(self, examples: Examples) -> LossTerms | None:
        """Return the equivalent loss for the linear engine, or None if there is none."""
        return None

    def compute_initial_point(self, context: FitContext, examples: Examples) -> Array | None:
        if examples.warm_start is not None:
            return rescale_warm_start(examples.warm_start, examples.rows, examples.weights, self.C)
        terms = None if context.linear_features is None else self.build_loss_terms(examples)
        return None if terms is None else compute_linear_start(context, examples.rows, terms)

    @property
    def is_single_bounded_dual(self) -> bool:
        return np.inf > self.C

    def _solve_dual(
        self, context: FitContext, solver: Solver, examples: Examples, initial_point: Array | None
    ) -> Solution:
        problem = self.build_dual(examples)
        if initial_point is not None and requires_primal(context, problem, initial_point):
            return solve_primal(context, problem, initial_point)
        solution = self._solve_with_restart(context, solver, examples, problem, initial_point)
        return refine_solution(context, solution)

    def _solve_with_restart(
        self,
        context: FitContext,
        solver: Solver,
        examples: Examples,
        problem: Dual,
        initial_point: Array | None,
    ) -> Solution:
        """If a large problem stalls, restart it from the solution of a low-rank factorization."""
        settings, initialized_problem = (
            context.settings,
            dual.with_feasible_start(problem, initial_point),
        )
        if is_single_tile(len(problem.rows)) or settings.max_steps < np.inf or np.inf == self.C:
            return solver.solve_dual(initialized_problem, settings)
        first_solution = solver.solve_dual(
            initialized_problem, settings._replace(aborts_on_stall=True)
        )
        if first_solution.status != SolverStatus.MAX_ITER:
            return first_solution
        terms = self.build_loss_terms(examples)
        initial_point = (
            None if terms is None else compute_low_rank_start(context, examples.rows, terms)
        )
        settings.monitor.add_tasks(1)
        if initial_point is None:
            second_solution = solver.resume_solve(first_solution, settings)
        else:
            restarted = dual.with_feasible_start(
                problem, initial_point.repeat(self.variables_per_row)
            )
            second_solution = solver.solve_dual(restarted, settings)
        return second_solution._replace(steps=first_solution.steps + second_solution.steps)

    def solve(self, context: FitContext, examples: Examples) -> SolveResult:
        result = super().solve(context, examples)
        if result.solution.status == SolverStatus.UNBOUNDED:
            raise self.unbounded_error()
        return result


class SoftMargin(CFormulation):
    """C-SVC."""

    unbounded_error = NotSeparableError

    def build_dual(self, examples: Examples) -> Dual:
        return dual.build_classification_dual(
            examples.rows, examples.targets, self.C * examples.weights
        )

    def extract_parameters(self, examples: Examples, rho: Array) -> SolutionParameters:
        return SolutionParameters(-rho[..., 0], self.C)

    def build_loss_terms(self, examples: Examples) -> LossTerms:
        return LossTerms(examples.targets, self.C * examples.weights, 0.0, False, True)


class RegressionFormulation(CFormulation):
    """A regression. The targets are centered, because an offset would only reduce precision."""

    variables_per_row = 2
    unbounded_error = InfeasibleTubeError

    def compute_tolerance(self, tol: float, examples: Examples, rho: Array | None = None) -> float:
        """`tol` is in the units of y, so it is reduced if the range of y is below 1. Otherwise a
        constant model could satisfy it."""
        return tol * min(1.0, float(np.ptp(examples.targets)) or 1.0)

    def extract_parameters(self, examples: Examples, rho: Array) -> SolutionParameters:
        upper_rho, lower_rho = rho[..., 0], rho[..., -1]
        intercept = _compute_target_median(examples) - (upper_rho + lower_rho) / 2
        return SolutionParameters(
            intercept, self.C, epsilon=np.maximum(0.0, (lower_rho - upper_rho) / 2)
        )

    def _solve_dual(
        self, context: FitContext, solver: Solver, examples: Examples, initial_point: Array | None
    ) -> Solution:
        """If the tube is narrower than `tol`, both variables of a row can be nonzero. The model
        stores only their sum, so the common part is cancelled and that point is certified."""
        solution = super()._solve_dual(context, solver, examples, initial_point)
        settings = context.settings
        for _ in range(MAX_CANCELLATION_ROUNDS):
            problem, multipliers = solution.problem, solution.multipliers
            has_common_part = (multipliers[::2] != 0) & (multipliers[1::2] != 0)
            if solution.status != SolverStatus.CONVERGED or not has_common_part.any():
                break
            coefficients = sum_per_row(multipliers, len(examples.rows)).repeat(2)
            start = np.clip(coefficients, problem.lower, problem.upper)
            settings.monitor.add_tasks(1)
            next_solution = solver.solve_dual(
                problem._replace(start=start),
                settings._replace(
                    max_steps=settings.max_steps - solution.steps, refines_tiny_problems=False
                ),
                solution._replace(multipliers=start),  # cancelling does not change the gradient
            )
            # Without a step the scores are the same, so a primal solution's weights still apply.
            weight_vector = None if next_solution.steps else solution.weight_vector
            steps = solution.steps + next_solution.steps
            solution = next_solution._replace(steps=steps, weight_vector=weight_vector)
        return solution


@dataclasses.dataclass
class EpsilonRegression(RegressionFormulation):
    """epsilon-SVR."""

    epsilon: float

    def build_dual(self, examples: Examples) -> Dual:
        terms = self.build_loss_terms(examples)
        return dual.build_regression_dual(examples.rows, terms.targets, terms.costs, self.epsilon)

    def build_loss_terms(self, examples: Examples) -> LossTerms:
        centered_targets = examples.targets - _compute_target_median(examples)
        return LossTerms(centered_targets, self.C * examples.weights, self.epsilon, False, False)


@dataclasses.dataclass
class NuRegression(RegressionFormulation):
    """nu-SVR."""

    nu: float

    def build_dual(self, examples: Examples) -> Dual:
        centered_targets = examples.targets - _compute_target_median(examples)
        return dual.build_nu_regression_dual(
            examples.rows, centered_targets, self.C * examples.weights, self.nu
        )


def _compute_target_median(examples: Examples) -> float:
    middle = len(examples.targets) // 2
    return float(np.partition(examples.targets, middle)[middle])
