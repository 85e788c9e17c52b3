"""Solves one linear problem with the method whose estimated cost is lowest."""

from typing import NamedTuple

import numpy as np

from widemargin.engine.linear.designs.base import SECONDS_PER_BLAS_FLOP
from widemargin.engine.linear.designs.small import build_local_design
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.linear.problems.losses import ScalarLoss
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, Primal
from widemargin.engine.linear.solvers.admm import estimate_admm_seconds, run_admm
from widemargin.engine.linear.solvers.coordinate_descent import run_coordinate_descent
from widemargin.engine.linear.solvers.newton import TALL_ROWS_PER_WEIGHT, run_newton
from widemargin.engine.linear.solvers.proximal_newton import run_proximal_newton
from widemargin.engine.linear.solvers.run import LinearRun, LinearSettings
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.deadline import DeadlineExceededError, bind_deadline
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor

# Solving a problem this small to machine precision takes a millisecond, and makes the solution
# independent of the row order, for any `tol`.
MAX_REFINED_ELEMENTS, REFINED_GAP = 20_000, 1e-13
# Coordinate descent seldom needs fewer epochs than this, so Newton's method is used if it costs
# less.
MIN_DESCENT_EPOCHS = 25
# With conjugate gradients, Newton's method costs about this many epochs times the square root of
# the effective C: the mean cost times the mean squared row norm. Beyond the cap, the effective C
# comes from a few large columns, which hardly slow Newton's method.
NEWTON_CG_EPOCHS, MAX_EFFECTIVE_C = 300, 400
# On tall data with a smooth loss and at least this effective C, Newton-CG is still faster than
# coordinate descent: its step count does not grow with C, and it reads the rows sequentially on all
# threads.
MIN_EFFECTIVE_C = 2
WOODBURY_SETUP_SECONDS = 2e-3  # the fixed cost of a Woodbury solve


class LinearStart(NamedTuple):
    weights: Array
    multipliers: Array | None = None


class LinearFit(NamedTuple):
    weights: Array  # (outputs, features + 1)
    multipliers: Array | None
    gap: float
    rounds: int
    status: SolverStatus
    objective: float = np.inf


def solve_linear(
    problem: Primal,
    settings: LinearSettings,
    executor: Executor,
    start: LinearStart | None = None,
    refine: bool = True,
) -> LinearFit:
    design = problem.design
    run = LinearRun(problem, settings, bind_deadline(executor, settings.monitor))
    if start is not None:
        run.weights = start.weights.copy()
        run.weights[:, -1] *= problem.intercept_scaling > 0
        if start.multipliers is not None:
            row_count = min(design.n_rows, start.multipliers.shape[1])
            run.multipliers[:, :row_count] = start.multipliers[:, :row_count]
            run.multipliers = problem.loss.clip_multipliers(run.multipliers)
    is_small = design.n_rows * design.n_features <= MAX_REFINED_ELEMENTS
    if is_small and refine:
        run.target_gap = min(settings.tol, REFINED_GAP)
    try:
        _run_solvers(run, is_small)
    except DeadlineExceededError:
        run.executor, run.stop_reason = executor, SolverStatus.MAX_TIME
        if run.rounds:
            run.certify_gap(run.compute_scores())
    run.executor = executor
    _center_intercept(run)
    run.report_gap(0.0)
    statistics = run.gap, run.rounds, run.get_status(), run.objective
    return LinearFit(run.weights, run.multipliers, *statistics)


def _run_solvers(run: LinearRun, is_small: bool) -> None:
    if run.problem.is_l1:
        run_proximal_newton(run)
    elif is_small or not _try_cheaper_solvers(run):
        run_newton(run)


def _try_cheaper_solvers(run: LinearRun) -> bool:
    """Run the solvers that may be cheaper than Newton's method. Return whether `run` has
    finished."""
    design = run.problem.design
    if not isinstance(design, StoredDesign):
        return False
    if (row_space := design.compute_row_space(run.executor)) is not None:
        start = run.weights, run.multipliers
        if _solve_in_row_space(run, *row_space):
            return True
        run.weights, run.multipliers = start
    epoch_seconds, newton_seconds = _estimate_seconds(run.problem)
    admm_seconds = estimate_admm_seconds(run.problem)
    if newton_seconds > MIN_DESCENT_EPOCHS * epoch_seconds and run_coordinate_descent(
        run, design, min(newton_seconds, admm_seconds)
    ):
        return True
    return admm_seconds < newton_seconds and run_admm(run, design)


def _solve_in_row_space(run: LinearRun, coordinates: Array, basis: Array) -> bool:
    reduced_problem = run.problem._replace(design=build_local_design(coordinates, False))
    reduced_run = LinearRun(reduced_problem, run.settings, run.executor)
    _run_solvers(reduced_run, coordinates.size <= MAX_REFINED_ELEMENTS)
    run.weights = run.problem.design.rmatvec(reduced_run.weights[:, :-1] @ basis.T, run.executor)
    run.weights[:, -1], run.multipliers = reduced_run.weights[:, -1], reduced_run.multipliers
    is_solved = run.certify_gap(run.compute_scores())
    if is_solved or reduced_run.stop_reason:
        run.rounds = reduced_run.rounds
        run.stop_reason = None if is_solved else reduced_run.stop_reason
    return is_solved or run.stop_reason is not None


def _estimate_seconds(problem: Primal) -> tuple[float, float]:
    """Return the time of one epoch of coordinate descent, and of a whole Newton run."""
    design, loss = problem.design, problem.loss
    epoch_seconds = design.n_rows * (2 * design.row_seconds * loss.n_outputs + 3e-8)
    weight_count = (design.n_features + 1) * loss.n_outputs
    step_count = 10 if loss.is_smooth else 30
    if (order := min(weight_count, design.n_rows * min(2, loss.n_outputs))) > design.max_order:
        effective_c = (
            float(loss.costs.mean()) / loss.scale * design.compute_mean_squared_norm(Executor())
        )
        if (
            loss.is_smooth
            and design.n_rows >= TALL_ROWS_PER_WEIGHT * weight_count
            and effective_c > MIN_EFFECTIVE_C
        ):
            return epoch_seconds, 0.0
        effective_c = min(max(1.0, effective_c), MAX_EFFECTIVE_C)
        return epoch_seconds, NEWTON_CG_EPOCHS * effective_c**0.5 * epoch_seconds
    hessian_seconds = (
        (2 if loss.n_outputs == 1 else 20) * design.n_rows * design.outer_product_seconds
    )
    factorization_seconds = SECONDS_PER_BLAS_FLOP * order**3 / 2
    setup_seconds = WOODBURY_SETUP_SECONDS * (order < weight_count)
    return epoch_seconds, setup_seconds + hessian_seconds * order / weight_count + step_count * (
        epoch_seconds / 2 + factorization_seconds
    )


def _center_intercept(run: LinearRun) -> None:
    """With no row on the margin, an interval of free intercepts is optimal. Take its midpoint, as
    the kernel solver does, so that the solution does not depend on the optimisation path."""
    loss = run.problem.loss
    if run.problem.intercept_scaling != FREE_INTERCEPT or not isinstance(loss, ScalarLoss):
        return
    (multipliers,), terms = run.multipliers, loss.terms
    limit = np.inf if terms.is_squared else terms.costs * (1 - 1e-9)
    is_zero = np.abs(multipliers) <= 1e-9 * terms.costs * (not terms.is_squared)
    if (~is_zero & (np.abs(multipliers) < limit)).any() or run.gap > run.settings.tol:
        return
    scores, has_cost = run.compute_scores(), terms.costs > 0
    residuals = terms.targets - scores[0]
    is_zero_can_rise = is_zero & (terms.targets > 0) if terms.is_one_sided else is_zero
    is_zero_can_fall = is_zero & (terms.targets < 0) if terms.is_one_sided else is_zero
    lower_limits = residuals - np.where(is_zero, 1, -1) * terms.epsilon
    upper_limits = residuals + np.where(is_zero, 1, -1) * terms.epsilon
    min_shift = lower_limits[has_cost & (is_zero_can_rise | (~is_zero & (multipliers < 0)))].max(
        initial=-np.inf
    )
    max_shift = upper_limits[has_cost & (is_zero_can_fall | (~is_zero & (multipliers > 0)))].min(
        initial=np.inf
    )
    if -np.inf < min_shift <= max_shift < np.inf:
        run.weights[0, -1] += (min_shift + max_shift) / 2
