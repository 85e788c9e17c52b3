"""Losses on the leave-one-out errors of a batch, for kernel learning.

Each loss returns its derivatives with respect to the errors, scaled like those of the squared
loss, which equal the errors. Targets and errors have shape (rows, outputs).
"""

import abc

import numpy as np
from scipy.special import softmax

from widemargin.engine.runtime.arrays import Array

# The softmax slope is refitted to each batch.
INITIAL_SLOPE, SLOPE_BOUNDS = 1.5, (0.5, 8.0)
# A proximal penalty keeps the slope near its previous value, since a batch may be separable.
SLOPE_PENALTY, SLOPE_NEWTON_STEPS = 5.0, 2


class BatchLoss(abc.ABC):
    """An instance may hold state, and serves the learning of one kernel."""

    @abc.abstractmethod
    def compute_derivatives(self, targets: Array, errors: Array, weights: Array) -> Array: ...


class SquaredBatchLoss(BatchLoss):
    """A robust loss would discount the rows next to a discontinuity, which are what locate it."""

    def compute_derivatives(self, targets: Array, errors: Array, weights: Array) -> Array:
        return errors


class BrierBatchLoss(BatchLoss):
    """The squared error of the softmax of the decision values, for targets in {0, 2}.

    The squared error of the decision values would adapt the kernel to rows that are already
    classified with confidence.
    """

    def __init__(self) -> None:
        self.slope = INITIAL_SLOPE

    def compute_derivatives(self, targets: Array, errors: Array, weights: Array) -> Array:
        values, one_hot = targets - errors, targets / 2
        self._fit_slope(values, one_hot, weights)
        probabilities = softmax(self.slope * values, axis=1)
        residuals = probabilities * (one_hot - probabilities)
        return 8 * (residuals - probabilities * residuals.sum(axis=1, keepdims=True))

    def _fit_slope(self, values: Array, one_hot: Array, weights: Array) -> None:
        """Newton's method on the log loss."""
        previous_slope = self.slope
        for _ in range(SLOPE_NEWTON_STEPS):
            probabilities = softmax(self.slope * values, axis=1)
            centered = values - (probabilities * values).sum(axis=1, keepdims=True)
            penalty_gradient = SLOPE_PENALTY * (self.slope - previous_slope)
            gradient = penalty_gradient - weights @ (one_hot * centered).sum(axis=1)
            curvature = SLOPE_PENALTY + weights @ (probabilities * centered**2).sum(axis=1)
            self.slope = float(np.clip(self.slope - gradient / curvature, *SLOPE_BOUNDS))
