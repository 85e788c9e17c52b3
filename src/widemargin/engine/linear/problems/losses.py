"""The losses of linear models, each as a maximum over a row's signed multiplier b:

    loss(score) = max of  b (target - score) - epsilon |b| - [squared] b^2 / (4 cost)

Here |b| <= cost unless the loss is squared, and in classification b has the target's sign. A loss
is smoothed by subtracting the proximal term |b - proximal_center|^2 / (2 sigma), where sigma is the
penalty parameter of an augmented Lagrangian. An infinite sigma means no smoothing.
"""

import abc
from typing import NamedTuple

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit_internal_reductions, jit_reductions


class Smoothing(NamedTuple):
    proximal_center: Array  # (outputs, rows)
    sigma: float


class LossEvaluation(NamedTuple):
    """The result of evaluating a smoothed loss at some scores."""

    multipliers: Array  # the maximisers
    curvatures: Array
    value: float  # of the unsmoothed loss
    smoothed_value: float  # the maximum, with the proximal term added back
    proximal_term: float


class Loss(abc.ABC):
    """Scores and multipliers have shape (outputs, rows)."""

    costs: Array
    n_outputs: int
    is_smooth: bool
    has_margin: bool  # whether scaling up the scores cannot hurt correctly classified rows
    scale: float  # the size of a typical residual at zero weights

    @abc.abstractmethod
    def compute_value(self, scores: Array) -> float: ...

    @abc.abstractmethod
    def compute_dual_value(self, multipliers: Array) -> float:
        """Return the terms of the dual objective that do not involve X."""

    @abc.abstractmethod
    def clip_multipliers(self, multipliers: Array) -> Array:
        """Return nearby multipliers that are within their bounds."""

    @abc.abstractmethod
    def balance_multipliers(self, multipliers: Array) -> Array:
        """Return nearby multipliers within their bounds that sum to zero, as a free intercept
        requires."""

    @abc.abstractmethod
    def evaluate_smoothed(self, scores: Array, smoothing: Smoothing) -> LossEvaluation: ...

    @abc.abstractmethod
    def compute_line_derivatives(
        self, scores: Array, score_change: Array, step: float, smoothing: Smoothing
    ) -> tuple[float, float]:
        """Return the smoothed loss's first and second derivatives in `step`, at scores + step *
        score_change."""

    @abc.abstractmethod
    def apply_hessian(self, curvatures: Array, score_change: Array) -> Array:
        """Return the Hessian with respect to the scores, times `score_change`."""

    @abc.abstractmethod
    def decompose_hessian(self, curvatures: Array) -> tuple[Array, Array, Array]:
        """Write that Hessian as a sum of rank-one terms c a a', each within one row's scores.
        Return their row indices, their vectors a, of shape (outputs, terms), and their coefficients
        c."""

    @abc.abstractmethod
    def compute_hessian_rank(self, curvatures: Array) -> int:
        """Return the number of terms in `decompose_hessian`."""


class LossTerms(NamedTuple):
    targets: Array
    costs: Array
    epsilon: float
    is_squared: bool
    is_one_sided: bool


class ScalarLoss(Loss):
    """Hinge or epsilon-insensitive, plain or squared."""

    n_outputs = 1

    def __init__(self, terms: LossTerms) -> None:
        self.terms, self.costs, self.is_smooth = terms, terms.costs, terms.is_squared
        self.has_margin = terms.is_one_sided
        self.scale = 1.0 if terms.is_one_sided else float(np.abs(terms.targets).mean()) or 1.0

    def compute_value(self, scores: Array) -> float:
        return compute_total_loss(self.terms, scores[0])

    def compute_dual_value(self, multipliers: Array) -> float:
        return compute_total_dual(self.terms, multipliers[0])

    def clip_multipliers(self, multipliers: Array) -> Array:
        limit = np.where(self.costs > 0, np.inf, 0) if self.is_smooth else self.costs
        clipped = np.clip(multipliers, -limit, limit)
        return clipped * (clipped * self.terms.targets > 0) if self.terms.is_one_sided else clipped

    def balance_multipliers(self, multipliers: Array) -> Array:
        balanced = np.empty_like(multipliers)
        _balance_signs(multipliers[0], balanced[0])
        return balanced

    def evaluate_smoothed(self, scores: Array, smoothing: Smoothing) -> LossEvaluation:
        multipliers, curvatures = np.empty_like(scores), np.empty_like(scores)
        proximal_center, sigma = smoothing
        totals = evaluate_smoothed_loss(
            self.terms, scores[0], proximal_center[0], sigma, multipliers[0], curvatures[0]
        )
        return LossEvaluation(multipliers, curvatures, *totals)

    def compute_line_derivatives(
        self, scores: Array, score_change: Array, step: float, smoothing: Smoothing
    ) -> tuple[float, float]:
        proximal_center, sigma = smoothing
        return compute_derivatives(
            self.terms, scores[0], score_change[0], step, proximal_center[0], sigma
        )

    def apply_hessian(self, curvatures: Array, score_change: Array) -> Array:
        return curvatures * score_change

    def decompose_hessian(self, curvatures: Array) -> tuple[Array, Array, Array]:
        rows = curvatures[0].nonzero()[0]
        return rows, np.ones((1, len(rows))), curvatures[0, rows]

    def compute_hessian_rank(self, curvatures: Array) -> int:
        return int(np.count_nonzero(curvatures != 0))


@jit_internal_reductions
def get_bounds(terms: LossTerms, row: int) -> tuple[float, float]:
    limit = np.inf if terms.is_squared else terms.costs[row]
    lower = 0.0 if terms.is_one_sided & (terms.targets[row] > 0) else -limit
    upper = 0.0 if terms.is_one_sided & (terms.targets[row] < 0) else limit
    return lower, upper


@jit_internal_reductions
def shrink_and_clip(
    value: float, threshold: float, lower: float, upper: float
) -> tuple[float, bool]:
    """Soft-threshold `value` and clip it to the bounds. Also return whether the result is free."""
    above, below = value - threshold, value + threshold
    shrunk = (above if above > 0 else 0.0) + (below if below < 0 else 0.0)
    is_free = (lower < shrunk) & (shrunk < upper) & ((shrunk != 0) | (threshold == 0))
    shrunk = shrunk if shrunk < upper else upper
    return shrunk if shrunk > lower else lower, is_free


@jit_internal_reductions
def compute_row_loss(terms: LossTerms, row: int, score: float) -> float:
    residual = terms.targets[row] - score
    excess = (
        residual * terms.targets[row] if terms.is_one_sided else abs(residual)
    ) - terms.epsilon
    excess = excess if excess > 0 else 0.0
    return terms.costs[row] * (excess * excess if terms.is_squared else excess)


@jit_internal_reductions
def compute_row_dual(terms: LossTerms, row: int, multiplier: float, score: float) -> float:
    quadratic_term = (
        multiplier * multiplier / (4 * terms.costs[row] + 1e-300) if terms.is_squared else 0.0
    )
    return (
        multiplier * (terms.targets[row] - score) - terms.epsilon * abs(multiplier) - quadratic_term
    )


@jit_internal_reductions
def _evaluate_row(
    terms: LossTerms, row: int, score: float, proximal_center: float, sigma: float
) -> tuple[float, float]:
    inverse_sigma, loss_curvature = 1 / sigma, 2 * terms.costs[row]
    curvature = loss_curvature / (1 + loss_curvature * inverse_sigma) if terms.is_squared else sigma
    center_weight = curvature * inverse_sigma if terms.is_squared else 1.0
    value = curvature * (terms.targets[row] - score) + center_weight * proximal_center
    lower, upper = get_bounds(terms, row)
    multiplier, is_free = shrink_and_clip(value, curvature * terms.epsilon, lower, upper)
    return multiplier, curvature if is_free else 0.0


@jit_reductions
def evaluate_smoothed_loss(
    terms: LossTerms,
    scores: Array,
    proximal_centers: Array,
    sigma: float,
    multipliers: Array,
    curvatures: Array,
) -> tuple[float, float, float]:
    value = smoothed_value = squared_distance = 0.0
    for i in range(len(scores)):
        score, proximal_center = scores[i], proximal_centers[i]
        multiplier, curvature = _evaluate_row(terms, i, score, proximal_center, sigma)
        value += compute_row_loss(terms, i, score)
        smoothed_value += compute_row_dual(terms, i, multiplier, score)
        squared_distance += (multiplier - proximal_center) ** 2
        multipliers[i], curvatures[i] = multiplier, curvature
    return value, smoothed_value, squared_distance / (2 * sigma)


@jit_reductions
def compute_derivatives(
    terms: LossTerms,
    scores: Array,
    score_change: Array,
    step: float,
    proximal_center: Array,
    sigma: float,
) -> tuple[float, float]:
    slope = curvature = 0.0
    for i in range(len(scores)):
        score = scores[i] + step * score_change[i]
        multiplier, row_curvature = _evaluate_row(terms, i, score, proximal_center[i], sigma)
        slope -= multiplier * score_change[i]
        curvature += row_curvature * score_change[i] * score_change[i]
    return slope, curvature


@jit_reductions
def compute_total_loss(terms: LossTerms, scores: Array) -> float:
    total = 0.0
    for row in range(len(scores)):
        total += compute_row_loss(terms, row, scores[row])
    return total


@jit_reductions
def compute_total_dual(terms: LossTerms, multipliers: Array) -> float:
    total = 0.0
    for row in range(len(multipliers)):
        total += compute_row_dual(terms, row, multipliers[row], 0.0)
    return total


@jit_reductions
def _balance_signs(multipliers: Array, balanced: Array) -> None:
    positive_sum = negative_sum = 0.0
    for row in range(len(multipliers)):
        positive_sum += multipliers[row] if multipliers[row] > 0 else 0.0
        negative_sum -= multipliers[row] if multipliers[row] < 0 else 0.0
    positive_scale = negative_sum / positive_sum if positive_sum > negative_sum else 1.0
    negative_scale = positive_sum / negative_sum if negative_sum > positive_sum else 1.0
    for row in range(len(multipliers)):
        balanced[row] = multipliers[row] * (
            positive_scale if multipliers[row] > 0 else negative_scale
        )
