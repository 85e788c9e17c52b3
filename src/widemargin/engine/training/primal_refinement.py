"""Solves a linear kernel's problem in the primal where float64 multipliers cannot represent it.

A score is the sum of multiplier * (x . z). With multipliers of 1e5 and columns of 1e5, the last bit
of one multiplier changes it by 0.1, however accurately the terms are added. The linear engine
iterates on the weight vector itself, and is insensitive to the scales of the columns.

Such a solution keeps its `weight_vector`, which equals X' multipliers only up to rounding. Its gap
is the larger of the KKT gap at the scores of that vector and the engine's relative duality gap.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize

from widemargin.engine.kernels.definitions import LINEAR
from widemargin.engine.linear.problems.losses import LossTerms
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT
from widemargin.engine.linear.solvers.run import LinearSettings
from widemargin.engine.linear.solvers.selection import REFINED_GAP
from widemargin.engine.models.expansion import Coefficients
from widemargin.engine.models.linear_kernel import LinearKernelModel
from widemargin.engine.problems.dual import (
    Dual,
    deduplicate_rows,
    merge_duplicate_rows,
    with_feasible_start,
)
from widemargin.engine.runtime.arrays import Array, to_dense
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Solution
from widemargin.engine.training.context import FitContext
from widemargin.engine.training.gram_construction import find_kernel_origin
from widemargin.engine.training.initialization import (
    GAP_PER_TOL,
    MAX_ROUNDS,
    build_design,
    build_loss,
)
from widemargin.engine.training.linear import LinearTrainer

# The default `tol`. A smaller rounding error in a score is left to the kernel solver.
MAX_SCORE_ERROR = 1e-3
# The engine needs finite costs. A hard margin is optimal for any cost above its multipliers.
HARD_MARGIN_COST_RATIO = 1e3
# nu-SVR's epsilon is found to this fraction of `tol`, since scores can change faster than it does.
EPSILON_ACCURACY = 0.01
# Least squares on a matrix of this size takes up to half a second.
MAX_CORRECTION_ELEMENTS = 1_000_000


def requires_primal(context: FitContext, problem: Dual, initial_point: Array) -> bool:
    """Return whether rounding would keep the kernel solver from reaching `tol`."""
    if context.linear_features is None or context.settings.max_steps < np.inf:
        return False
    initial_point = np.clip(initial_point, problem.lower, problem.upper)
    return _estimate_score_error(context, initial_point, order=2) > _get_error_limit(
        context, problem
    )


def has_inaccurate_scores(context: FitContext, problem: Dual, multipliers: Array) -> bool:
    """Return whether the solver's scores could differ from the model's by more than `tol`."""
    if context.linear_features is None:
        return False
    return _estimate_score_error(context, multipliers, order=1) > _get_error_limit(context, problem)


def refine_solution(context: FitContext, solution: Solution) -> Solution:
    """Replace the kernel solver's solution of a C-SVC or a regression if rounding limited it."""
    if context.linear_features is None or solution.status > SolverStatus.PRECISION:
        return solution
    problem, multipliers = solution.problem, solution.multipliers
    is_inaccurate = has_inaccurate_scores(context, problem, multipliers)
    if solution.status == SolverStatus.CONVERGED and not is_inaccurate:
        return solution
    solver = _PrimalSolver(context, problem, multipliers)
    if is_inaccurate:
        solution = solver.evaluate(multipliers)._replace(steps=solution.steps)
        if solution.status == SolverStatus.CONVERGED:
            return solution
    refined = solver.solve()
    best = refined if refined.gap < solution.gap else solution
    return best._replace(steps=solution.steps + refined.steps, status=refined.status)


def solve_primal(context: FitContext, problem: Dual, initial_point: Array) -> Solution:
    """Solve a C-SVC or a regression. `initial_point` scales the costs of a hard margin."""
    solution = _PrimalSolver(context, problem, initial_point).solve()
    context.settings.monitor.finish_task(object())
    return solution


def _estimate_score_error(context: FitContext, multipliers: Array, order: int) -> float:
    """The 2-norm gives the effect of rounding the multipliers, and the 1-norm that of adding up
    the terms."""
    return 2.0**-52 * context.gram.error_magnitude * float(np.linalg.norm(multipliers, order))


def _get_error_limit(context: FitContext, problem: Dual) -> float:
    return max(context.settings.tol, MAX_SCORE_ERROR * min(1.0, float(np.ptp(problem.linear))))


class _PrimalPoint(NamedTuple):
    weight_vector: Array
    scores: Array  # per variable, for the shifted rows and without the intercept
    multipliers: Array
    duality_gap: float


class _PrimalSolver:
    """The primal problem of a `Dual`, whose layout is that of `problems.dual`."""

    def __init__(self, context: FitContext, problem: Dual, initial_point: Array) -> None:
        X, rows = context.linear_features, deduplicate_rows(problem.rows)[0]
        self._problem, self._variables_per_row = problem, len(problem.rows) // len(rows)
        assert X is not None
        self._shift = find_kernel_origin(X, LINEAR, sums_to_zero=True)
        design, self._indices = build_design(context, rows)
        # The KKT gap depends on single rows, each about 1 / len(rows) of the objective.
        relative_tol = context.settings.tol / (float(np.ptp(problem.linear)) or 1.0)
        gap = max(REFINED_GAP, GAP_PER_TOL * min(relative_tol, MAX_SCORE_ERROR) / len(rows))
        settings = LinearSettings(gap, MAX_ROUNDS, context.settings.monitor.without_progress())
        self._trainer = LinearTrainer(
            design, FREE_INTERCEPT, False, settings, context.resources.executor
        )
        self._context, self._X, self._round_count = context, X, 0
        self._status = SolverStatus.PRECISION  # if the gap exceeds tol
        costs = (problem.upper - problem.lower)[:: self._variables_per_row]
        self._costs = np.where(
            costs < np.inf, costs, HARD_MARGIN_COST_RATIO * np.abs(initial_point).max()
        )

    def evaluate(self, multipliers: Array) -> Solution:
        """Measure the KKT gap of the model that these multipliers give."""
        return self._build_solution(multipliers, self._compute_scores(self._sum_rows(multipliers)))

    def solve(self) -> Solution:
        linear = self._problem.linear
        if self._variables_per_row == 1:
            point = self._solve_terms(LossTerms(-linear, self._costs, 0.0, False, True))
        elif self._problem.n_groups == 1:
            point = self._solve_regression(float((linear[::2] - linear[1::2]).mean()) / 2)
        else:
            point = self._solve_nu_regression()
        multipliers = with_feasible_start(self._problem, point.multipliers).start
        self._correct_multipliers(multipliers, point.weight_vector)
        solution = self._build_solution(multipliers, point.scores, point.duality_gap)
        return solution._replace(weight_vector=point.weight_vector)

    def _build_solution(
        self, multipliers: Array, scores: Array, duality_gap: float = 0.0
    ) -> Solution:
        context, problem = self._context, self._problem
        point = Solution.from_gradient(context.gram, problem, multipliers, scores + problem.linear)
        gap = max(point.gap, duality_gap)
        status = SolverStatus.CONVERGED if gap <= context.settings.tol else self._status
        return point._replace(gap=gap, steps=self._round_count, status=status)

    def _sum_rows(self, multipliers: Array) -> Array:
        """Return X' multipliers, summed as a fitted model does."""
        rows, weights = merge_duplicate_rows(self._problem.rows, multipliers)
        coefficients = Coefficients(weights[None], np.zeros(1), np.array([len(rows)]))
        vectors = self._X[rows].astype(np.float64, copy=False)
        return to_dense(LinearKernelModel(coefficients, vectors, self._shift).weights)[0]

    def _compute_scores(self, weight_vector: Array) -> Array:
        intercept = 0.0 if self._shift is None else -weight_vector @ self._shift
        scores = self._trainer.compute_scores(np.append(weight_vector, intercept)[None])
        return scores[0, self._indices].repeat(self._variables_per_row)

    def _correct_multipliers(self, multipliers: Array, weight_vector: Array) -> None:
        """The engine derives multipliers from scores, which costs them half of their digits. Least
        squares on the free ones brings X' multipliers as close to the weights as float64 allows."""
        problem = self._problem
        free_indices = ((problem.lower < multipliers) & (multipliers < problem.upper)).nonzero()[0]
        if not 0 < len(free_indices) * len(weight_vector) <= MAX_CORRECTION_ELEMENTS:
            return
        rows = to_dense(self._X[problem.rows[free_indices]]) - (
            0.0 if self._shift is None else self._shift
        )
        in_group = problem.groups == np.arange(problem.n_groups)[:, None]
        deficits = [math.fsum(np.r_[problem.start[mask], -multipliers[mask]]) for mask in in_group]
        scale = float(np.abs(rows).max())  # so that the group sums count as much as any column
        residual = np.r_[weight_vector - self._sum_rows(multipliers), scale * np.array(deficits)]
        with limit_blas_threads():
            change = np.linalg.lstsq(
                np.r_[rows.T, scale * in_group[:, free_indices]], residual, rcond=None
            )[0]
        corrected = multipliers[free_indices] + change
        if (
            (problem.lower[free_indices] <= corrected) & (corrected <= problem.upper[free_indices])
        ).all():
            multipliers[free_indices] = corrected

    def _solve_terms(self, terms: LossTerms) -> _PrimalPoint:
        loss = build_loss(self._trainer.design, self._indices, terms)
        fit = self._trainer.fit([lambda: loss], None, True, self._trainer.settings.tol)
        assert fit.multipliers is not None
        self._round_count += fit.rounds
        self._status = (
            SolverStatus.MAX_TIME if fit.status == SolverStatus.MAX_TIME else self._status
        )
        multipliers = fit.multipliers[0, self._indices].repeat(self._variables_per_row)
        multipliers = np.clip(multipliers, self._problem.lower, self._problem.upper)
        weight_vector = fit.weights[0, :-1]
        return _PrimalPoint(
            weight_vector, self._compute_scores(weight_vector), multipliers, fit.gap
        )

    def _solve_regression(self, epsilon: float) -> _PrimalPoint:
        targets = -(self._problem.linear[::2] + self._problem.linear[1::2]) / 2
        return self._solve_terms(LossTerms(targets, self._costs, epsilon, False, False))

    def _solve_nu_regression(self) -> _PrimalPoint:
        """nu-SVR is epsilon-SVR for the epsilon at which the multipliers have the 1-norm of the
        start. That norm decreases with epsilon, nearly in steps, so the root is bracketed and the
        solutions at both ends are interpolated."""
        problem, required_norm = self._problem, np.abs(self._problem.start).sum()
        bracket: dict[bool, tuple[float, _PrimalPoint]] = {}

        @functools.cache
        def compute_excess(epsilon: float) -> float:
            point = self._solve_regression(epsilon)
            excess = float(np.abs(point.multipliers).sum() - required_norm)
            bracket[excess > 0] = excess, point
            return excess

        if (excess := compute_excess(0.0)) <= 0:  # both variables of a row make up the deficit
            point = bracket[False][1]
            slack = self._costs - np.abs(point.multipliers).reshape(-1, 2).sum(axis=1)
            padding = np.outer(slack, [1, -1]).ravel() * -excess / (2 * slack.sum() or 1.0)
            return point._replace(multipliers=point.multipliers + padding)
        max_epsilon = float(np.ptp(problem.linear))
        accuracy = EPSILON_ACCURACY * self._context.settings.tol
        optimize.brentq(compute_excess, 0.0, max_epsilon, xtol=accuracy, disp=False)
        (surplus, narrow), (deficit, wide) = bracket[True], bracket[False]
        fraction = surplus / (surplus - deficit)
        weight_vector, scores, multipliers = (
            narrow_value + fraction * (wide_value - narrow_value)
            for narrow_value, wide_value in zip(narrow[:3], wide[:3], strict=True)
        )
        return _PrimalPoint(
            weight_vector, scores, multipliers, max(narrow.duality_gap, wide.duality_gap)
        )
