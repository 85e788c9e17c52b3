"""The formulations whose margin is a variable, not fixed at 1: nu-SVC and the one-class SVM.

Their margin shrinks with nu, and below some nu it vanishes: the optimum is then w = 0, and any
boundary is rounding noise. So the gap must be small relative to the margin, and if the margin
cannot be distinguished from zero, nu is raised by bisection from its largest feasible value.

The thresholds on the margin are relative to the score scale: the mean absolute score of the rows
when each class spreads its multipliers in proportion to the weights. That point is feasible for
every nu, so if its scores vanish, no nu has a margin.
"""

import abc
import dataclasses
import math
from typing import Any

import numpy as np

from widemargin.engine.problems import dual
from widemargin.engine.problems.dual import Dual
from widemargin.engine.problems.optimality import compute_nu_scaling
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Resources, Settings, Solution, Solver
from widemargin.engine.training.context import BinaryModel, FitContext
from widemargin.engine.training.errors import NoMarginError
from widemargin.engine.training.formulations import (
    Examples,
    Formulation,
    SolutionParameters,
    SolveResult,
)
from widemargin.engine.training.slack_budget import round_significant

# `tol` is absolute, as in LIBSVM, down to this margin; below it, it shrinks with the margin.
WIDE_MARGIN = 0.1
# From this row count, starting from the solution for an eighth of the rows saves 10% to 50% of the
# time.
MIN_COARSE_ROWS, COARSE_STRIDE, COARSE_TOL = 3000, 8, 0.01
# A margin must exceed float64's rounding noise by this factor, so that it can be solved to 1%.
MARGIN_OVER_NOISE = 1e3
# Distinguishing a smaller and smaller margin from zero can take minutes. After this many steps,
# which is a fraction of a second or several ordinary fits, only a margin of at least
# MIN_RELATIVE_MARGIN counts.
STEP_BUDGET, STEP_BUDGET_PER_ROW, MIN_RELATIVE_MARGIN = 150_000, 2, 1e-5
# A raised nu has at least this relative margin. A smaller one costs more steps and overfits.
RAISED_RELATIVE_MARGIN = 1e-3
# With a linear kernel a small margin does not overfit, and unscaled columns make useful margins
# this small.
RAISED_RELATIVE_LINEAR_MARGIN = 1e-8
# The bisection ends when its bounds are within this ratio, usually after five to eight solves.
BISECTION_RATIO = 1.02
# A probe checks the margin each time that the gap has fallen by this factor.
PROBE_GAP_REDUCTION = 100


@dataclasses.dataclass
class NuFormulation(Formulation):
    nu: float

    @abc.abstractmethod
    def compute_margin(self, rho: Array) -> Any:
        """Return the margin in the units of the gradient. With a positive semidefinite kernel, it
        is zero only if w is zero."""

    @abc.abstractmethod
    def compute_max_nu(self, examples: Examples) -> float: ...

    def compute_tolerance(self, tol: float, examples: Examples, rho: Array | None = None) -> Any:
        if rho is None:
            return tol
        return np.minimum(tol, min(tol / WIDE_MARGIN, 0.1) * np.abs(self.compute_margin(rho)))

    def compute_initial_point(self, context: FitContext, examples: Examples) -> Array | None:
        if (warm_start := examples.warm_start) is None:
            return self._compute_coarse_start(context, examples)
        return warm_start.get_coefficients(examples.rows) / np.nan_to_num(warm_start.C, nan=1)

    def _compute_coarse_start(self, context: FitContext, examples: Examples) -> Array | None:
        """A feasible start needs a fraction nu of the rows. Select those with the smallest margins
        under the solution for a subsample."""
        settings, executor = context.settings, context.resources.executor
        has_step_limit = settings.max_steps < np.inf
        if len(examples.rows) < MIN_COARSE_ROWS or has_step_limit or context.gram.is_distributed:
            return None
        sample = examples.select_rows(np.arange(0, len(examples.rows), COARSE_STRIDE))
        coarse_context = FitContext(
            context.gram,
            settings._replace(tol=COARSE_TOL, monitor=settings.monitor.without_progress()),
            Resources(executor, context.resources.cache_bytes),
            context.solver_class,
        )
        problem = dual.with_feasible_start(
            self.build_dual(sample), self._compute_coarse_start(coarse_context, sample)
        )
        multipliers = (
            coarse_context.create_solver().solve_dual(problem, coarse_context.settings).multipliers
        )
        if settings.monitor.is_expired():
            return None
        support, initial_point = multipliers.nonzero()[0], np.empty(len(examples.rows))
        scores, _ = context.gram.float32_gram.compute_product(
            sample.rows[support], multipliers[support], examples.rows, executor
        )
        order = np.argsort(scores * examples.targets, kind="stable")
        initial_point[order] = self.build_dual(examples.select_rows(order)).start
        return initial_point

    def solve(self, context: FitContext, examples: Examples) -> SolveResult:
        """Solve for `nu`, or if that has no margin, for a larger value that has one."""
        solver = context.create_solver()
        solution = self._solve_with_margin(context, solver, examples)
        if solution is None:
            solution = self._solve_with_raised_nu(
                context, solver, examples._replace(warm_start=None)
            )
        return SolveResult(solver, solution, self.extract_parameters(examples, solution.rho))

    def compute_fitted_nu(self, binary_model: BinaryModel, total_weight: float) -> float:
        """Return the nu of `binary_model`, whose multipliers sum to nu * `total_weight`."""
        multiplier_sum = np.abs(binary_model.dual_coefficients).sum() / (
            1 if math.isnan(binary_model.C) else binary_model.C
        )
        is_raised = multiplier_sum > self.nu * total_weight * (1 + 1e-6)
        return float(f"{multiplier_sum / total_weight:.13g}") if is_raised else self.nu

    def _solve_with_margin(
        self, context: FitContext, solver: Solver, examples: Examples
    ) -> Solution | None:
        """Reduce the gap until it is small relative to the margin. Return None if there is no
        margin, and the current solution if `max_iter` or `max_time` is reached first."""
        settings, min_margin = context.settings, 0.0
        step_limit = min(settings.max_steps, _compute_step_budget(examples))
        start = self._evaluate_start(context, solver, examples)
        solution = solver.resume_solve(start, settings._replace(max_steps=step_limit))
        while True:
            if solution.status == SolverStatus.MAX_ITER and step_limit < settings.max_steps:
                score_scale = self._compute_score_scale(context, context.create_solver(), examples)
                if not score_scale:
                    return None
                min_margin, step_limit = MIN_RELATIVE_MARGIN * score_scale, settings.max_steps
            elif solution.status > SolverStatus.PRECISION:
                return solution
            noise, rho = solution.rounding_noise, solution.rho
            margin = abs(self.compute_margin(rho))
            min_margin = max(min_margin, MARGIN_OVER_NOISE * noise)
            target_gap = max(10 * noise, self.compute_tolerance(settings.tol, examples, rho))
            if margin <= min_margin or target_gap < min_margin < solution.gap:
                target_gap = min_margin  # enough to decide whether there is a margin
            if solution.gap <= target_gap or solution.status == SolverStatus.PRECISION:
                status = (
                    SolverStatus.CONVERGED
                    if solution.gap <= settings.tol
                    else SolverStatus.PRECISION
                )
                has_margin = margin > max(min_margin, solution.gap)
                return solution._replace(status=status) if has_margin else None
            solution = _resume_solve(solver, solution, settings, 0.9 * target_gap, step_limit)

    def _solve_with_raised_nu(
        self, context: FitContext, solver: Solver, examples: Examples
    ) -> Solution:
        nu, max_nu = self.nu, self.compute_max_nu(examples)
        scale_per_nu = self._compute_score_scale(context, solver, examples) / nu
        # One round, unless the accurate solve contradicts the probe.
        while scale_per_nu and nu < max_nu:
            nu, start = self._bisect_nu(context, solver, examples, nu, scale_per_nu)
            raised_formulation = dataclasses.replace(self, nu=nu)
            is_timed_out = context.settings.monitor.is_expired()
            warm_started = examples._replace(warm_start=start)
            if solution := raised_formulation._solve_with_margin(context, solver, warm_started):
                return solution._replace(status=SolverStatus.MAX_TIME) if is_timed_out else solution
        raise NoMarginError(max_nu=max_nu)

    def _bisect_nu(
        self,
        context: FitContext,
        solver: Solver,
        examples: Examples,
        lower_nu: float,
        scale_per_nu: float,
    ) -> tuple[float, BinaryModel | None]:
        """Return the smallest nu above `lower_nu` with a sufficient margin, and its approximate
        model. If there is none, return the largest feasible nu and None."""
        is_linear = context.linear_features is not None
        fraction = RAISED_RELATIVE_LINEAR_MARGIN if is_linear else RAISED_RELATIVE_MARGIN
        upper_nu = nu = self.compute_max_nu(examples)
        binary_model = None
        while upper_nu > BISECTION_RATIO * lower_nu and not context.settings.monitor.is_expired():
            min_margin = fraction * scale_per_nu * nu
            probe = dataclasses.replace(self, nu=nu)
            trial = probe._probe_margin(context, solver, examples, min_margin)
            lower_nu, upper_nu, binary_model = (
                (nu, upper_nu, binary_model) if trial is None else (lower_nu, nu, trial)
            )
            nu = round_significant((lower_nu * upper_nu) ** 0.5, 3, round)
        return upper_nu, binary_model

    def _probe_margin(
        self, context: FitContext, solver: Solver, examples: Examples, min_margin: float
    ) -> BinaryModel | None:
        """Solve just accurately enough to compare the margin with `min_margin`, and return the
        solution if its margin is larger. One that exceeds the step budget counts as smaller."""
        solution, settings = self._evaluate_start(context, solver, examples), context.settings
        min_margin = max(min_margin, MARGIN_OVER_NOISE * solution.rounding_noise)
        settings, step_limit = (
            settings._replace(refines_tiny_problems=False),
            _compute_step_budget(examples),
        )
        while solution.status == SolverStatus.CONVERGED:
            tol = max(min_margin / 2, solution.gap / PROBE_GAP_REDUCTION)
            solution = _resume_solve(solver, solution, settings, tol, step_limit)
            if abs(self.compute_margin(solution.rho)) > max(min_margin, 2 * solution.gap):
                parameters = self.extract_parameters(examples, solution.rho)
                return SolveResult(solver, solution, parameters).to_binary_model(examples.rows)
            if solution.gap <= min_margin / 2:
                break
        return None

    def _evaluate_start(self, context: FitContext, solver: Solver, examples: Examples) -> Solution:
        problem = dual.with_feasible_start(
            self.build_dual(examples), self.compute_initial_point(context, examples)
        )
        start = solver.evaluate_start(problem, context.settings.monitor)
        if start.gap == -np.inf and not context.settings.monitor.is_expired():
            # No multiplier can move, so the solver would leave the margin in float32.
            return solver.recompute_gradient(start)
        return start

    def _compute_score_scale(
        self, context: FitContext, solver: Solver, examples: Examples
    ) -> float:
        """Return the score scale, or zero if it is within the rounding noise."""
        problem = self.build_dual(examples)
        bounds = problem.lower + problem.upper
        fractions = np.bincount(problem.groups, problem.start) / np.bincount(problem.groups, bounds)
        multipliers = bounds * fractions[problem.groups]
        point = solver.evaluate_start(problem._replace(start=multipliers), context.settings.monitor)
        if not context.settings.monitor.is_expired():
            point = solver.recompute_gradient(point)
        # Two classes are separated from each other, and a single class from the origin.
        center = point.gradient.mean() if problem.n_groups == 2 else 0.0
        scale = float(np.average(np.abs(point.gradient - center), weights=examples.weights))
        return scale if scale > MARGIN_OVER_NOISE * point.rounding_noise else 0.0


def _compute_step_budget(examples: Examples) -> int:
    return STEP_BUDGET + STEP_BUDGET_PER_ROW * len(examples.rows)


def _resume_solve(
    solver: Solver, solution: Solution, settings: Settings, tol: float, step_limit: float
) -> Solution:
    """Continue to a gap of `tol`. `step_limit` includes the steps that `solution` has taken."""
    settings.monitor.add_tasks(1)
    next_solution = solver.resume_solve(
        solution, settings._replace(tol=tol, max_steps=step_limit - solution.steps)
    )
    return next_solution._replace(steps=solution.steps + next_solution.steps)


class NuClassification(NuFormulation):
    """nu-SVC."""

    def build_dual(self, examples: Examples) -> Dual:
        return dual.build_nu_classification_dual(
            examples.rows, examples.targets, examples.weights, self.nu
        )

    def extract_parameters(self, examples: Examples, rho: Array) -> SolutionParameters:
        scale, intercept = compute_nu_scaling(rho)
        return SolutionParameters(intercept, scale, scale)

    def compute_margin(self, rho: Array) -> Any:
        return (rho[..., 0] - rho[..., 1]) / 2

    def compute_max_nu(self, examples: Examples) -> float:
        return _compute_max_pair_nu(np.bincount(examples.targets > 0, examples.weights))

    def require_feasible(self, labels: Array, weights: Array) -> None:
        class_totals = np.bincount(labels, weights)
        class_totals = class_totals[class_totals > 0]
        if self.nu > (max_nu := _compute_max_pair_nu(class_totals)) * (1 + 1e-12):
            unit = " rows" if set(np.unique(weights)) <= {0, 1} else " in total weight"
            raise ValueError(
                f"nu={self.nu:g} is infeasible: with classes of {class_totals.max():g} and "
                f"{class_totals.min():g}{unit}, "
                f"nu is at most {round_significant(max_nu, 4, np.floor):g}."
            )


def _compute_max_pair_nu(class_totals: Array) -> float:
    """Every class must be able to supply nu / 2 of the weight of each pair that it is in."""
    return float(2 * class_totals.min() / (class_totals.min() + class_totals.max()))


class OneClass(NuFormulation):
    """The one-class SVM: the maximum margin between the rows and the origin."""

    def build_dual(self, examples: Examples) -> Dual:
        return dual.build_one_class_dual(examples.rows, examples.weights, self.nu)

    def extract_parameters(self, examples: Examples, rho: Array) -> SolutionParameters:
        return SolutionParameters(-self.compute_margin(rho))

    def compute_margin(self, rho: Array) -> Any:
        return rho[..., 0]

    def compute_max_nu(self, examples: Examples) -> float:
        return 1.0

    def solve(self, context: FitContext, examples: Examples) -> SolveResult:
        """Set the offset just below the score of every row whose multiplier is below its bound.
        Only rows at their bound, which hold at most a fraction nu of the weight, can then be
        outliers."""
        result = super().solve(context, examples)
        solver, solution = result.solver, result.solution
        is_below_bound = solution.multipliers < examples.weights
        if not is_below_bound.any():
            solution = solver.recompute_gradient(solution)
            threshold = solution.gradient.max()
        elif solution.status == SolverStatus.CONVERGED:
            threshold = (solution.gradient - solution.gradient_error)[is_below_bound].min()
        else:
            threshold = solution.gradient[is_below_bound].min()
        # Prediction sums the terms in a different order than the solver.
        rounding_allowance = 1e-11 * np.abs(solution.gradient).max()
        return SolveResult(solver, solution, SolutionParameters(rounding_allowance - threshold))
