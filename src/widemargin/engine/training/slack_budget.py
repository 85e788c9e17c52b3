"""The maximum-margin classifier whose slacks sum to at most a budget.

This is C-SVC for the C at which the total slack equals the budget. The total slack is continuous,
piecewise linear and non-increasing in C, so C is bracketed by powers of ten and then found by
regula falsi.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.training.context import FitContext
from widemargin.engine.training.errors import (
    BudgetTooLargeError,
    BudgetTooSmallError,
    NoSolutionError,
    NoUsableBudgetError,
)
from widemargin.engine.training.formulations import Examples, SoftMargin, SolveResult

# Only a guard: the rounding noise or the bracket width ends a search much earlier.
MAX_TRIALS = 200
# Above this rounding noise in a score, a larger C cannot be shown to reduce the slack.
MAX_ROUNDING_NOISE = 1e-6


@dataclasses.dataclass
class SlackBudget(SoftMargin):
    """The inherited `C` is infinite, so that `budget=0` gives a hard margin."""

    budget: float

    def solve(self, context: FitContext, examples: Examples) -> SolveResult:
        if not self.budget:
            return super().solve(context, examples)
        return _solve_within_budget(self.budget, context, examples)


def round_significant(value: float, digits: int, direction: Callable[[float], float]) -> float:
    """Round to `digits` significant digits. With floor or ceiling as `direction`, a rounded limit
    stays inside its range."""
    scale = 10.0 ** (digits - 1 - math.floor(math.log10(value or 1)))
    return direction(value * scale) / scale


def _create_budget_error(budget: float, min_budget: float, max_budget: float) -> NoSolutionError:
    if min_budget >= max_budget * (1 - 1e-6):
        return NoUsableBudgetError()
    error_class = BudgetTooLargeError if budget >= max_budget else BudgetTooSmallError
    return error_class(
        budget=budget,
        min_budget=round_significant(min_budget, 5, math.ceil),
        max_budget=float(max_budget),
    )


def _solve_within_budget(budget: float, context: FitContext, pair: Examples) -> SolveResult:
    search = _CostSearch(context, pair)
    max_budget = 2 * np.bincount(pair.targets > 0, pair.weights).min()
    if budget >= max_budget:  # the total slack of w = 0
        raise _create_budget_error(budget, search.find_upper_bound(0.0)[1], max_budget)
    feasible, slack = search.find_upper_bound(budget)
    if slack > budget and feasible.solution.status <= SolverStatus.PRECISION:
        raise _create_budget_error(budget, slack, max_budget)

    accuracy = max(context.settings.tol, 1e-9) * min(budget, max_budget - budget)
    target_slack = budget - accuracy / 2
    lower_C, lower_excess = search.last_infeasible or (0.0, max_budget)
    lower_excess, upper_excess, last_side = lower_excess - target_slack, slack - target_slack, 0
    for _ in range(MAX_TRIALS):
        upper_C = feasible.parameters.C
        if budget - slack <= accuracy or upper_C - lower_C <= 1e-12 * upper_C or search.stop_status:
            break
        trial, trial_slack = search.solve_at(
            lower_C + (upper_C - lower_C) * lower_excess / (lower_excess - upper_excess)
        )
        side = 1 if trial_slack <= budget else -1
        # Illinois rule: halve the excess at the retained end, so that both ends converge.
        if side > 0:
            feasible, slack, upper_excess = trial, trial_slack, trial_slack - target_slack
            lower_excess /= 2 if last_side > 0 else 1
        else:
            lower_C, lower_excess = trial.parameters.C, trial_slack - target_slack
            upper_excess /= 2 if last_side < 0 else 1
        last_side = side
    status = max(feasible.solution.status, search.stop_status or SolverStatus.CONVERGED)
    return feasible._replace(
        solution=feasible.solution._replace(steps=search.step_count, status=status)
    )


class _CostSearch:
    def __init__(self, context: FitContext, pair: Examples) -> None:
        self.context, self.pair, self.step_count = context, pair._replace(warm_start=None), 0
        self.last_infeasible: tuple[float, float] | None = None  # C and its total slack
        self.stop_status: SolverStatus | None = None

    def solve_at(self, C: float) -> tuple[SolveResult, float]:
        """Return the soft-margin solution for `C`, and the weighted sum of its slacks."""
        settings, pair = self.context.settings, self.pair
        settings.monitor.add_tasks(self.step_count > 0)
        remaining_settings = settings._replace(max_steps=settings.max_steps - self.step_count)
        result = SoftMargin(C).solve(self.context._replace(settings=remaining_settings), pair)
        self.step_count += result.solution.steps
        if result.solution.status > SolverStatus.PRECISION:
            self.stop_status = result.solution.status
        if self.context.linear_features is None:  # the linear engine is faster from a cold start
            self.pair = pair._replace(warm_start=result.to_binary_model(pair.rows))
        solution = result.solver.recompute_gradient(result.solution)
        slacks = np.maximum(-pair.targets * (solution.gradient + result.parameters.intercept), 0)
        return result._replace(solution=solution), float((pair.weights * slacks).sum())

    def find_upper_bound(self, budget: float) -> tuple[SolveResult, float]:
        """Increase C tenfold until `budget` is met or the slack cannot decrease further."""
        C = 1 / (self.context.gram.error_magnitude or 1.0) / self.pair.weights.mean()
        for _ in range(MAX_TRIALS):
            result, slack = self.solve_at(C)
            solution = result.solution
            if (np.abs(solution.multipliers) < C * self.pair.weights).all() and not budget:
                return result, 0.0  # no multiplier is at its bound, so the margin is hard
            if slack <= budget or solution.rounding_noise > MAX_ROUNDING_NOISE or self.stop_status:
                break
            self.last_infeasible, C = (C, slack), 10 * C
        return result, slack
