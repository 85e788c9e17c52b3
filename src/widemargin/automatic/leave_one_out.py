"""The leave-one-out error of a least-squares SVM with a learned kernel, and its gradient.

Let A be the inverse of the kernel matrix K plus a ridge, minus the rank-one term of a free
intercept. The multipliers are a = A y, and the leave-one-out error of row i is r_i = a_i / A_ii.
Since dA = -A dK A, a loss with derivatives g in r has this gradient in K:
A diag(g r / A_ii) A - A (g / A_ii) a'.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from widemargin.automatic.batch_losses import BatchLoss
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.evaluator import compute_kernel_matrix
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit_reductions
from widemargin.engine.runtime.threads import Executor

# The Laplacian kernel fits steps in single columns, and the RBF kernel smooth functions of several.
LAPLACIAN, RBF = Kernel.from_name("laplacian", gamma=1.0), Kernel.from_name("rbf", gamma=1.0)
# Products of smaller values would be denormal numbers, which are very slow.
MIN_MAGNITUDE = np.float32(1e-9)


class LeaveOneOutResult(NamedTuple):
    """The gradients are those of the loss, summed over the rows and averaged over the outputs."""

    feature_gradient: Array  # (features, rows)
    ridge_gradient: float
    mean_squared_error: float
    mean_squared_multiplier: float


def evaluate_leave_one_out(
    kernel: Kernel, loss: BatchLoss, features: Array, targets: Array, weights: Array, ridge: float
) -> LeaveOneOutResult | None:
    """`features` has shape (features, rows) and `targets` (rows, outputs). All arrays are float32.
    Returns None if `ridge` is too small for a Cholesky factorization in that precision."""
    rows = Encoding(kernel, np.ascontiguousarray(features.T)).float32_rows
    gram = np.maximum(compute_kernel_matrix(kernel, rows, rows, Executor()), MIN_MAGNITUDE)
    system = gram.copy()
    np.einsum("ii->i", system)[:] += ridge / weights
    factor, error_code = lapack.spotrf(system.T, lower=True, overwrite_a=True)
    if error_code:
        return None
    inverse = lapack.spotri(factor, lower=True, overwrite_c=True)[0]
    inverse = inverse + inverse.T
    np.einsum("ii->i", inverse)[:] /= 2
    row_sums = inverse.sum(axis=1)
    inverse -= np.outer(row_sums, row_sums / row_sums.sum())

    multipliers, diagonal = inverse @ targets, inverse.diagonal()[:, None]
    errors, output_weights = multipliers / diagonal, weights[:, None] / targets.shape[1]
    derivatives = output_weights * loss.compute_derivatives(targets, errors, weights)
    scaled_derivatives = derivatives.astype(np.float32) / diagonal  # g / A_ii
    gram_gradient = _compute_weighted_square(inverse, (scaled_derivatives * errors).sum(axis=1))
    half_adjoint = inverse @ scaled_derivatives / 2
    gram_gradient -= (
        np.hstack([half_adjoint, multipliers]) @ np.hstack([multipliers, half_adjoint]).T
    )
    ridge_gradient = float(gram_gradient.diagonal() @ (1 / weights))
    gram_gradient *= gram  # now the gradient in log K, which is minus the distance
    if kernel == RBF:
        gradient = 2 * (features * gram_gradient.sum(axis=1) - features @ gram_gradient)
    else:
        _compute_signed_sums(features, gram_gradient, gradient := np.empty_like(features))
    squared_error = np.mean(weights[:, None] * errors**2)
    squared_multiplier = np.mean((multipliers / weights[:, None]) ** 2 * weights[:, None])
    # About two outputs per row have large multipliers, whatever the class count.
    squared_multiplier *= max(1, targets.shape[1] / 2)
    return LeaveOneOutResult(
        -2 * gradient, ridge_gradient, float(squared_error), float(squared_multiplier)
    )


def _compute_weighted_square(matrix: Array, factors: Array) -> Array:
    """matrix' diag(factors) matrix, by symmetric products, which take half the time."""
    magnitudes = np.abs(factors)
    scaled = matrix * np.sqrt(magnitudes)[:, None]
    is_significant = magnitudes > MIN_MAGNITUDE * magnitudes.max()
    positive, negative = (
        scaled[is_significant & (factors > 0)],
        scaled[is_significant & (factors < 0)],
    )
    square = positive.T @ positive
    if len(negative):
        square -= negative.T @ negative
    return square


@jit_reductions
def _compute_signed_sums(features: Array, terms: Array, result: Array) -> None:
    """result[j, i] = the sum over k of terms[i, k] sign(features[j, i] - features[j, k])"""
    zero = np.float32(0)
    for row in range(len(terms)):
        row_terms = terms[row]
        for feature in range(len(features)):
            values, total = features[feature], zero
            x = values[row]
            for other in range(len(row_terms)):
                total += (row_terms[other] if x > values[other] else zero) - (
                    row_terms[other] if x < values[other] else zero
                )
            result[feature, row] = total
