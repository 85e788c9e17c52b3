"""The primal problem of a linear model, and the duality gap that certifies a solution:

    minimise  penalty(w) + loss(X w + intercept)

The penalty is |w|^2 / 2 or |w|_1. The intercept is the last weight. It is unpenalised, absent, or
penalised as the weight of a constant feature.
"""

import math
from typing import NamedTuple

import numpy as np

from widemargin.engine.linear.designs.base import RELATIVE_ROUNDING, Design
from widemargin.engine.linear.problems.losses import Loss
from widemargin.engine.runtime.arrays import Array

FREE_INTERCEPT, NO_INTERCEPT = math.inf, 0.0


class Primal(NamedTuple):
    design: Design
    loss: Loss
    intercept_scaling: (
        float  # the constant feature's value, with limits `FREE_INTERCEPT` and `NO_INTERCEPT`
    )
    is_l1: bool = False

    def compute_penalty_weights(self) -> Array:
        """Return each weight's factor in the penalty."""
        penalty_weights = np.ones(self.design.n_features + 1)
        penalty_weights[-1] = (
            1 / self.intercept_scaling ** (1 if self.is_l1 else 2)
            if self.intercept_scaling
            else 1.0
        )
        return penalty_weights

    def compute_penalty(self, weights: Array) -> float:
        features, intercepts = weights[:, :-1], weights[:, -1] / (self.intercept_scaling or 1.0)
        if self.is_l1:
            return float(np.abs(features).sum() + np.abs(intercepts).sum())
        return float(np.vdot(features, features) + intercepts @ intercepts) / 2

    def compute_objective(self, weights: Array, scores: Array) -> float:
        """A non-smooth regression loss that is within the scores' rounding error counts as zero."""
        value, loss = self.loss.compute_value(scores), self.loss
        is_exact = not (loss.has_margin or loss.is_smooth)
        if is_exact and value <= RELATIVE_ROUNDING * loss.scale * loss.costs.sum():
            value = 0.0
        return self.compute_penalty(weights) + value

    def make_feasible(self, multipliers: Array) -> Array:
        return (
            self.loss.balance_multipliers(multipliers)
            if self.intercept_scaling == FREE_INTERCEPT
            else multipliers
        )

    def compute_lower_bound(self, multipliers: Array, sums: Array) -> float:
        """Return the dual objective of feasible `multipliers`, given `sums` = X' multipliers."""
        features = sums[:, :-1]
        intercept_sums = sums[:, -1] * (
            self.intercept_scaling if self.intercept_scaling < FREE_INTERCEPT else 0
        )
        if self.is_l1:
            dual_norm = max(1.0, np.abs(features).max(), np.abs(intercept_sums).max())
            return self.loss.compute_dual_value(multipliers / dual_norm)
        penalty = (np.einsum("ij,ij", features, features) + intercept_sums @ intercept_sums) / 2
        return self.loss.compute_dual_value(multipliers) - float(penalty)


def compute_relative_gap(objective: float, lower_bound: float) -> float:
    """The objective is non-negative, so zero is always a valid lower bound."""
    return max(0.0, 1 - max(0.0, lower_bound) / objective) if objective else 0.0
