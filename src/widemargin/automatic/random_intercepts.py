"""Random intercepts: a shrunken offset per value of each identifier, added to fixed scores.

With one column of scores the loss is the squared error. With one column per class it is the
cross-entropy of their softmax. Each identifier's offsets have a normal prior, whose variance is the
covariance of the residuals of rows that share a value. Block Newton steps find the posterior mode.
"""

import numpy as np
from scipy import sparse, special

from widemargin.engine.runtime.arrays import Array

# The z-score from which rows that share a value count as correlated.
MIN_Z_SCORE = 2.5
NEWTON_EPOCHS = 15


def build_indicator_matrix(codes: Array) -> sparse.csr_array:
    """Shape (values, rows). A row with the code -1 has no value."""
    rows = np.flatnonzero(codes >= 0)
    shape = codes.max() + 1, len(codes)
    return sparse.csr_array((np.ones(len(rows)), (codes[rows], rows)), shape)


def fit_random_intercepts(
    identifiers: list[sparse.csr_array], scores: Array, targets: Array, weights: Array
) -> dict[int, Array]:
    """Map the index of each indicator matrix in `identifiers` that has a significant effect to its
    offsets, of shape (values, columns of `scores`)."""
    weights = weights[:, None] / weights.mean()
    if scores.shape[1] == 1:
        scores = scores + np.average(targets - scores, axis=0, weights=weights[:, 0])
    gradients, curvatures = _compute_derivatives(scores, targets, weights)
    penalties, offsets = {}, {}
    for index, indicators in enumerate(identifiers):
        if variance := _estimate_prior_variance(indicators, gradients, curvatures):
            noise_variance = 1.0
            if scores.shape[1] == 1:
                total_variance = float(np.mean(gradients**2 / weights))
                noise_variance = max(total_variance - variance, total_variance / len(scores))
            penalties[index] = noise_variance / variance
            offsets[index] = np.zeros((indicators.shape[0], scores.shape[1]))
    for index in list(offsets) * NEWTON_EPOCHS:
        indicators, penalty = identifiers[index], penalties[index]
        gradients, curvatures = _compute_derivatives(scores, targets, weights)
        step = indicators @ gradients - penalty * offsets[index]
        step /= indicators @ curvatures + penalty
        if scores.shape[1] > 1:  # the curvature of the cross-entropy holds only locally
            step = step.clip(-1, 1)
        offsets[index] += step
        scores = scores + indicators.T @ step
    return offsets


def _compute_derivatives(scores: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The negative gradient of the loss, and a diagonal upper bound on its Hessian."""
    if scores.shape[1] == 1:
        return weights * (targets - scores), weights
    probabilities = special.softmax(scores, axis=1)
    return weights * (targets - probabilities), 2 * weights * probabilities * (1 - probabilities)


def _estimate_prior_variance(
    indicators: sparse.csr_array, gradients: Array, curvatures: Array
) -> float:
    """The moment estimate from pairs of rows that share a value, or 0 if it is not significant."""
    # Weight each value's pairs by its inverse row count, so that frequent values do not dominate.
    pair_weights = 1 / indicators.sum(axis=1).clip(1)

    def sum_pair_products(terms: Array) -> Array:
        return ((indicators @ terms) ** 2 - indicators @ terms**2).sum(axis=1)

    covariance = pair_weights @ sum_pair_products(gradients)
    # With two classes the columns of `gradients` mirror each other, which doubles the variance.
    mirror_factor = 1 + (gradients.shape[1] == 2)
    null_variance = 2 * mirror_factor * pair_weights**2 @ sum_pair_products(gradients**2)
    if null_variance <= 0 or covariance <= MIN_Z_SCORE * np.sqrt(null_variance):
        return 0.0
    # For classes, `curvatures` is exact for two and twice the Hessian for many.
    overestimate = 1 if gradients.shape[1] == 1 else 4 * (1 - 1 / gradients.shape[1])
    return float(overestimate * covariance / (pair_weights @ sum_pair_products(curvatures)))
