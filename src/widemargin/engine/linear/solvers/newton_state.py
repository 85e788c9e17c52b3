"""The state of Newton's method between steps: a general form, and a compiled one for small data.

Both keep `scores` equal to X times the run's weights, and the run's multipliers equal to the
maximisers from the last evaluation of the smoothed loss.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.linear.problems import losses
from widemargin.engine.linear.problems.losses import LossTerms, ScalarLoss, Smoothing
from widemargin.engine.linear.solvers.newton_equations import NewtonEquations
from widemargin.engine.linear.solvers.run import LinearRun
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import compile_methods, jit_internal, jit_internal_reductions
from widemargin.engine.solvers.cholesky import dot

# Beyond this many multiply-adds per Hessian, or this order, updating it through BLAS is faster.
MAX_SMALL_WORK, MAX_SMALL_ORDER = 3e6, 128


class LargeState:
    def __init__(self, run: LinearRun) -> None:
        self.run, self.problem, self.loss = run, run.problem, run.problem.loss
        self.scores, self._centers = run.compute_scores(), run.multipliers
        self._penalty_weights = run.problem.compute_penalty_weights()
        self._equations = NewtonEquations(run.problem, run.executor)
        self._sums = np.zeros_like(run.weights)
        self._summed_multipliers = np.zeros_like(self.scores)

    def evaluate_objective(self, sigma: float) -> tuple[float, float, float, float]:
        """Return the objective, the smoothed objective without its proximal term, that term, and
        the part of the duality gap that is due to the gradient."""
        run, summed = self.run, self._summed_multipliers
        evaluation = self.loss.evaluate_smoothed(self.scores, Smoothing(self._centers, sigma))
        run.multipliers, self._curvatures = evaluation.multipliers, evaluation.curvatures
        summed -= run.multipliers  # for a hinge loss, few multipliers change
        self._sums -= self.problem.design.rmatvec(summed, run.executor)
        summed[:] = run.multipliers
        self._gradient = self._penalty_weights * run.weights - self._sums
        if not self.problem.intercept_scaling:
            self._gradient[:, -1] = 0
        penalty = self.problem.compute_penalty(run.weights)
        feature_gradient = self._gradient[:, :-1]
        residual = float(np.vdot(feature_gradient, feature_gradient)) / 2
        return (
            penalty + evaluation.value,
            penalty + evaluation.smoothed_value,
            evaluation.proximal_term,
            residual,
        )

    def find_direction(self) -> tuple[float, float, float]:
        """Return the Newton decrement, and the penalty's directional slope and curvature."""
        self._equations.update(self._curvatures)
        self._direction = direction = self._equations.solve(-self._gradient)
        self._score_change = self.problem.design.matvec(direction, self.run.executor)
        weighted = self._penalty_weights * direction
        penalty = float(np.vdot(weighted, self.run.weights)), float(np.vdot(weighted, direction))
        return -float(np.vdot(self._gradient, direction)), *penalty

    def compute_line_derivatives(self, step: float, sigma: float) -> tuple[float, float]:
        return self.loss.compute_line_derivatives(
            self.scores, self._score_change, step, Smoothing(self._centers, sigma)
        )

    def take_step(self, step: float) -> None:
        self.run.weights += step * self._direction
        self._score_change *= step
        self.scores += self._score_change

    def update_centers(self, sigma: float) -> None:
        smoothing = Smoothing(self._centers, sigma)
        self._centers = self.loss.evaluate_smoothed(self.scores, smoothing).multipliers


# Rows of a small state's scratch arrays.
_SCORE_CHANGE, _CENTERS, _CURVATURES, _SCRATCH = range(4)
_GRADIENT, _DIRECTION, _FACTOR = range(3)


@compile_methods
class SmallState(NamedTuple):
    """`LargeState` for one output, in compiled loops. Without an intercept, that column is
    omitted."""

    terms: LossTerms
    columns: Array
    n_features: int
    penalty_weights: Array
    fallback_curvature: float  # limits the step of a free intercept when no row has curvature
    weights: Array
    multipliers: Array
    scores: Array  # (1, rows)
    row_buffers: Array
    weight_buffers: Array  # ends with the rows of the Hessian's lower Cholesky factor

    def evaluate_objective(self, sigma: float) -> tuple[float, float, float, float]:
        simd.disable_loop_optimizations()
        scores, multipliers, buffers = self.scores[0], self.multipliers, self.row_buffers
        value, smoothed_value, proximal_term = losses.evaluate_smoothed_loss(
            self.terms, scores, buffers[_CENTERS], sigma, multipliers, buffers[_CURVATURES]
        )
        penalty = residual = 0.0
        for j in range(len(self.columns)):
            gradient = self.penalty_weights[j] * self.weights[j]
            penalty += gradient * self.weights[j] / 2
            gradient -= dot(self.columns[j], multipliers, len(scores))
            residual += gradient * gradient / 2 if j < self.n_features else 0.0
            self.weight_buffers[_GRADIENT, j] = gradient
        return penalty + value, penalty + smoothed_value, proximal_term, residual

    def find_direction(self) -> tuple[float, float, float]:
        simd.disable_loop_optimizations()
        gradient, direction = self.weight_buffers[_GRADIENT], self.weight_buffers[_DIRECTION]
        factor = self.weight_buffers[_FACTOR:]
        score_change = self.row_buffers[_SCORE_CHANGE]
        order = len(self.columns)
        for j in range(order):
            _factorize_row(self, j)
            direction[j] = -(gradient[j] + dot(factor[j], direction, j)) / factor[j, j]
        for row in range(len(score_change)):
            score_change[row] = 0.0
        decrement = slope = curvature = 0.0
        for j in range(order - 1, -1, -1):
            component = direction[j] = direction[j] / factor[j, j]
            _add_scaled(direction, -component, factor[j], j)
            _add_scaled(score_change, component, self.columns[j], len(score_change))
            decrement -= component * gradient[j]
            slope += component * self.penalty_weights[j] * self.weights[j]
            curvature += component * self.penalty_weights[j] * component
        return decrement, slope, curvature

    def compute_line_derivatives(self, step: float, sigma: float) -> tuple[float, float]:
        score_change, centers = self.row_buffers[_SCORE_CHANGE], self.row_buffers[_CENTERS]
        return losses.compute_derivatives(
            self.terms, self.scores[0], score_change, step, centers, sigma
        )

    def take_step(self, step: float) -> None:
        _add_scaled(self.weights, step, self.weight_buffers[_DIRECTION], len(self.columns))
        _add_scaled(self.scores[0], step, self.row_buffers[_SCORE_CHANGE], len(self.multipliers))

    def update_centers(self, sigma: float) -> None:
        centers, scratch = self.row_buffers[_CENTERS], self.row_buffers[_SCRATCH]
        losses.evaluate_smoothed_loss(self.terms, self.scores[0], centers, sigma, centers, scratch)


def build_small_state(run: LinearRun) -> SmallState | None:
    design, loss, intercept_scaling = (
        run.problem.design,
        run.problem.loss,
        run.problem.intercept_scaling,
    )
    order = design.n_features + (intercept_scaling > 0)
    is_small = order <= MAX_SMALL_ORDER and design.n_rows * order**2 <= MAX_SMALL_WORK
    if not is_small or design.transposed_copy is None or not isinstance(loss, ScalarLoss):
        return None
    row_buffers, weight_buffers = np.empty((4, design.n_rows)), np.empty((_FACTOR + order, order))
    row_buffers[_CENTERS] = run.multipliers[0]
    penalty = run.problem.compute_penalty_weights(), loss.costs.max() / loss.scale
    iterate = run.weights[0], run.multipliers[0], run.compute_scores()
    columns = design.transposed_copy[:order], design.n_features
    return SmallState(loss.terms, *columns, *penalty, *iterate, row_buffers, weight_buffers)


@jit_internal
def _factorize_row(state: SmallState, j: int) -> None:
    """Compute row `j` of the Hessian, and from it row `j` of the Cholesky factor."""
    columns, factor = state.columns, state.weight_buffers[_FACTOR:]
    weighted = state.row_buffers[_SCRATCH]
    curvatures = state.row_buffers[_CURVATURES]
    factor_row = factor[j]
    for row in range(len(weighted)):
        weighted[row] = curvatures[row] * columns[j, row]
    for k in range(j):
        element = dot(weighted, columns[k], len(weighted))
        factor_row[k] = (element - dot(factor_row, factor[k], k)) / factor[k, k]
    diagonal = dot(weighted, columns[j], len(weighted)) + state.penalty_weights[j]
    diagonal = diagonal if diagonal > 0 else state.fallback_curvature
    pivot = diagonal - dot(factor_row, factor_row, j)
    factor_row[j] = np.sqrt(pivot if pivot > 1e-14 * diagonal else 1e-14 * diagonal)


@jit_internal_reductions
def _add_scaled(vector: Array, scale: float, other: Array, size: int) -> None:
    for i in range(size):
        vector[i] += scale * other[i]
