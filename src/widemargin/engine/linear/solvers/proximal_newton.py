"""Proximal Newton for a smooth loss with an L1 penalty.

Each step selects the nonzero weights and the worst violators among the others, minimises the loss's
quadratic model plus the penalty over them, and backtracks until the objective falls. At a large C,
the loss is smoothed by an augmented Lagrangian, as in `newton`. The method stops at the target
duality gap, or when it makes no more progress.
"""

import numpy as np

from widemargin.engine.linear.problems.losses import LossEvaluation, Smoothing
from widemargin.engine.linear.solvers.lasso import build_lasso
from widemargin.engine.linear.solvers.newton import INNER_TOLERANCE, MAX_STALLED_ROUNDS
from widemargin.engine.linear.solvers.run import LinearRun
from widemargin.engine.runtime.arrays import Array

# The number of nonzero weights may double in each step, or grow by this many.
MIN_ENTERING_COLUMNS = 64
# If a gradient of the loss is this many times the penalty's, every column would enter at once. The
# loss is then smoothed so that the largest gradient starts at SIGMA_GROWTH times the penalty's.
MAX_UNSMOOTHED_GRADIENT, SIGMA_GROWTH = 5e3, 5.0
# Sigma grows more slowly after an inner problem that took more steps than this. Otherwise text at a
# large C takes up to three times the work.
FAST_INNER_ROUNDS, SLOW_SIGMA_GROWTH = 3, 2.0


def run_proximal_newton(run: LinearRun) -> None:
    problem, loss, scores = run.problem, run.problem.loss, run.compute_scores()
    smoothing, max_sigma = Smoothing(run.multipliers, np.inf), 2 * loss.costs.mean()
    best_gap, inner_rounds, stalled_rounds = np.inf, 0, 0
    while True:
        evaluation = loss.evaluate_smoothed(scores, smoothing)
        run.multipliers = evaluation.multipliers
        sums = problem.design.rmatvec(run.multipliers, run.executor)
        if run.certify_gap(scores, sums) or stalled_rounds > MAX_STALLED_ROUNDS:
            return
        max_gradient = np.abs(sums[0, :-1]).max()
        if best_gap == np.inf and max_gradient > MAX_UNSMOOTHED_GRADIENT:
            best_gap = run.gap
            smoothing = smoothing._replace(sigma=max_sigma * SIGMA_GROWTH / max_gradient)
            continue
        if not run.start_round():
            return
        scores, decrement, gain = _take_step(run, scores, smoothing, evaluation, -sums[0])
        inner_rounds += 1
        stalled_rounds = 0 if run.gap < 0.9 * best_gap or gain > 1e-12 else stalled_rounds + 1
        best_gap = min(best_gap, run.gap)
        if smoothing.sigma < np.inf and decrement <= INNER_TOLERANCE * evaluation.proximal_term:
            sigma = smoothing.sigma * (
                SIGMA_GROWTH if inner_rounds <= FAST_INNER_ROUNDS else SLOW_SIGMA_GROWTH
            )
            centers, inner_rounds = loss.evaluate_smoothed(scores, smoothing).multipliers, 0
            smoothing = Smoothing(centers, sigma if sigma < max_sigma else np.inf)


def _take_step(
    run: LinearRun, scores: Array, smoothing: Smoothing, evaluation: LossEvaluation, gradient: Array
) -> tuple[Array, float, float]:
    """Return the new scores, the predicted decrease, and the actual relative decrease."""
    problem, (weights,) = run.problem, run.weights
    lasso = build_lasso(run, evaluation.curvatures[0], _select_columns(weights, gradient), gradient)
    old_weights, penalties = weights[lasso.columns], lasso.penalties
    direction = np.zeros_like(run.weights)
    direction[0, lasso.columns] = change = lasso.solve_weights() - old_weights
    score_change = problem.design.matvec(direction, run.executor)
    decrement = -gradient @ direction[0] - penalties @ (
        np.abs(old_weights + change) - np.abs(old_weights)
    )
    old_objective = (
        evaluation.smoothed_value - evaluation.proximal_term + penalties @ np.abs(old_weights)
    )
    for step in 0.5 ** np.arange(60):
        new_weights, new_scores = old_weights + step * change, scores + step * score_change
        trial = problem.loss.evaluate_smoothed(new_scores, smoothing)
        new_objective = trial.smoothed_value - trial.proximal_term + penalties @ np.abs(new_weights)
        if new_objective <= old_objective + 1e-14 * abs(old_objective) - 0.01 * step * decrement:
            weights[lasso.columns] = new_weights
            gain = (old_objective - new_objective) / (abs(old_objective) or 1.0)
            return new_scores, decrement, gain
    return scores, 0.0, 0.0


def _select_columns(weights: Array, gradient: Array) -> Array:
    nonzero_columns = (weights[:-1] != 0).nonzero()[0]
    violators = (np.abs(gradient[:-1]) > 1).nonzero()[0]
    violators = violators[weights[violators] == 0]
    if len(violators) > (max_entering := max(MIN_ENTERING_COLUMNS, len(nonzero_columns))):
        violators = violators[
            np.argpartition(np.abs(gradient[violators]), -max_entering)[-max_entering:]
        ]
    return np.sort(np.concatenate([nonzero_columns, violators]))
