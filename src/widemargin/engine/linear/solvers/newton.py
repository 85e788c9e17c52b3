"""Semismooth Newton for linear models with an L2 penalty, suited to tall or ill-conditioned data.

The objective is piecewise quadratic, so each step solves with the Hessian of the rows whose loss
has nonzero curvature, and uses an exact line search. With a non-smooth loss or a large C, each step
would stop at the first few breakpoints. Such a loss is smoothed by an augmented Lagrangian: its
proximal centers follow the multipliers while its penalty parameter, sigma, grows. The method stops
at the target duality gap, or when it makes no more progress.

The loop is written against a state object that does the linear algebra. Python runs it one round at
a time on a `LargeState`. For a `SmallState`, the same code is compiled and runs many rounds per
call.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from widemargin.engine.linear.designs.base import RELATIVE_ROUNDING
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT
from widemargin.engine.linear.solvers.newton_state import LargeState, SmallState, build_small_state
from widemargin.engine.linear.solvers.run import LinearRun
from widemargin.engine.runtime.jit import jit, jitable

# These values took the fewest steps over 25 scaled and raw problems, and none is sensitive.
# Initially, a row's curvature is at most this multiple of the penalty's. With more than
# TALL_ROWS_PER_WEIGHT rows per weight, the breakpoints average out, and the limit grows with the
# squared excess.
MAX_INITIAL_CURVATURE, TALL_ROWS_PER_WEIGHT = 100, 4
# The initial sigma is at most this fraction of the mean cost, so that every row starts with
# curvature.
INITIAL_SIGMA_FRACTION = 0.25
# The proximal centers are updated after a long step whose Newton decrement is below this fraction
# of the proximal term.
INNER_TOLERANCE, LONG_STEP = 0.5, 0.5
# Sigma then grows by this factor. It magnifies rounding errors, so it is capped relative to the
# costs.
SIGMA_GROWTH, MAX_RELATIVE_SIGMA = 3.0, 1e7
# The run has reached its rounding error after this many rounds in which the gap does not halve and
# no step gains MIN_RELATIVE_DECREASE of the objective.
MAX_STALLED_ROUNDS, MIN_RELATIVE_DECREASE = 5, 1e-10
# A small state's round takes at most 0.5 ms, so Ctrl-C is noticed in time.
COMPILED_ROUNDS = 100


class _NewtonLimits(NamedTuple):
    target_gap: float
    max_sigma: float
    squared_rounding: float  # the sum of the scores' squared rounding errors


class _NewtonProgress(NamedTuple):
    sigma: float
    objective: float = 0.0
    smoothed_value: float = 0.0  # the smoothed objective without its proximal term
    proximal_term: float = 0.0
    gap: float = np.inf  # an estimate, relative to the objective
    best_gap: float = np.inf
    rounds: int = 0  # in the last call
    stalled_rounds: int = 0


# A named tuple is built by Python code, so returning one with Ctrl-C pending can crash.
_PlainProgress: TypeAlias = tuple[float, float, float, float, float, float, int, int]
_State: TypeAlias = LargeState | SmallState


def run_newton(run: LinearRun) -> None:
    state, loss = build_small_state(run) or LargeState(run), run.problem.loss
    sigma_scale = loss.costs.sum() / np.count_nonzero(loss.costs != 0) / loss.scale
    squared_rounding = len(loss.costs) * (RELATIVE_ROUNDING * loss.scale) ** 2
    limits = _NewtonLimits(run.target_gap, MAX_RELATIVE_SIGMA * sigma_scale, squared_rounding)
    sigma = _compute_initial_sigma(run)
    if sigma > INITIAL_SIGMA_FRACTION * sigma_scale:
        sigma = np.inf if loss.is_smooth else INITIAL_SIGMA_FRACTION * sigma_scale
    run_rounds, rounds_per_call = _run_rounds, 1
    if isinstance(state, SmallState):
        run_rounds, rounds_per_call = _run_rounds_compiled, COMPILED_ROUNDS
    progress = _NewtonProgress(*run_rounds(state, _NewtonProgress(sigma), limits, 0))
    while True:
        run.report_gap(progress.gap)
        if progress.gap <= run.target_gap and run.certify_gap(state.scores):
            return
        if progress.stalled_rounds > MAX_STALLED_ROUNDS or not run.start_round():
            run.finalize_gap(state.scores)
            return
        round_limit = int(min(rounds_per_call, run.settings.max_rounds - run.rounds + 1))
        progress = _NewtonProgress(*run_rounds(state, progress, limits, round_limit))
        run.rounds += progress.rounds - 1


def _compute_initial_sigma(run: LinearRun) -> float:
    design, intercept_scaling = run.problem.design, run.problem.intercept_scaling
    squared_norm = design.compute_mean_squared_norm(run.executor) + (
        0.0 if intercept_scaling == FREE_INTERCEPT else intercept_scaling**2
    )
    excess = max(1.0, design.n_rows / run.weights.size / TALL_ROWS_PER_WEIGHT)
    return MAX_INITIAL_CURVATURE * excess**2 / squared_norm if squared_norm else np.inf


@jitable
def _run_rounds(
    state: _State, progress: _NewtonProgress, limits: _NewtonLimits, max_rounds: int
) -> _PlainProgress:
    """Take steps until the estimated gap meets the target. With `max_rounds=0`, only evaluate."""
    sigma, objective, smoothed_value, proximal_term, gap, best_gap, _, stalled_rounds = progress
    rounds = 0
    while True:
        if max_rounds:
            rounds += 1
            decrement, penalty_slope, penalty_curvature = state.find_direction()
            step = 0.0
            if decrement > 0:
                step = _search_line(state, sigma, decrement, penalty_slope, penalty_curvature)
                state.take_step(step)
                if step and decrement > MIN_RELATIVE_DECREASE * abs(smoothed_value):
                    stalled_rounds = 0
            bias = objective - smoothed_value  # the part of the gap that is due to the smoothing
            inner_tolerance = INNER_TOLERANCE * proximal_term * (step > LONG_STEP)
            is_inner_solved = decrement <= inner_tolerance + 1e-16 * abs(smoothed_value)
            if is_inner_solved and bias > 0.3 * limits.target_gap * objective and sigma < np.inf:
                state.update_centers(sigma)
                if sigma < min(limits.max_sigma, proximal_term / limits.squared_rounding):
                    sigma *= SIGMA_GROWTH
                    if bias > MIN_RELATIVE_DECREASE * objective:
                        stalled_rounds = 0
        objective, smoothed_value, proximal_term, residual = state.evaluate_objective(sigma)
        gap = (objective - smoothed_value + residual) / (objective if objective else 1.0)
        stalled_rounds = 0 if 0 < gap < best_gap / 2 else stalled_rounds + 1
        best_gap = gap if gap < best_gap else best_gap
        if rounds == max_rounds or gap <= limits.target_gap or stalled_rounds > MAX_STALLED_ROUNDS:
            return (
                sigma,
                objective,
                smoothed_value,
                proximal_term,
                gap,
                best_gap,
                rounds,
                stalled_rounds,
            )


@jit
def _run_rounds_compiled(
    state: _State, progress: _NewtonProgress, limits: _NewtonLimits, max_rounds: int
) -> _PlainProgress:
    return _run_rounds(state, progress, limits, max_rounds)


@jitable
def _search_line(
    state: _State,
    sigma: float,
    decrement: float,
    penalty_slope: float,
    penalty_curvature: float,
) -> float:
    """Return the root of the piecewise linear derivative, by a bracketed Newton iteration."""
    lower, upper, step = 0.0, np.inf, 1.0
    for _ in range(60):
        slope, curvature = state.compute_line_derivatives(step, sigma)
        slope += penalty_slope + step * penalty_curvature
        if abs(slope) <= 1e-2 * decrement:
            return step
        lower, upper = (step, upper) if slope < 0 else (lower, step)
        curvature += penalty_curvature
        step = step - slope / curvature if curvature > 0 else np.inf
        if not lower < step < upper:
            step = 2 * lower if upper == np.inf else (lower + upper) / 2 if lower else upper / 8
    return lower
