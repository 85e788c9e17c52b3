"""Decides whether a computed KKT gap counts as exact, for a single problem or for a batch."""

from typing import Any

import numpy as np

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.runtime.arrays import Array

# A problem of up to MAX_TINY_PROBLEM_SIZE variables is solved to this tolerance, relative to its
# initial gradient, even if `tol` is larger.
MAX_TINY_PROBLEM_SIZE, REFINED_TOLERANCE = 400, 1e-12
# A gradient whose error is within this fraction of `tol` counts as exact.
NEGLIGIBLE_ERROR_FRACTION = 1e-4


def is_error_significant(gradient_error: Any, tol: Any) -> Any:
    """Whether a gradient must be recomputed before it can determine a certified gap."""
    return gradient_error > NEGLIGIBLE_ERROR_FRACTION * tol


def is_certified(gap: Any, gradient_error: Any, tol: Any) -> Any:
    """`gradient_error` bounds the error of every gradient that could determine `gap`."""
    return (gap <= tol) & (tol > 0) & ~is_error_significant(gradient_error, tol)


def compute_refined_tolerance(tol: float, gradient_scale: float) -> float:
    return min(tol, REFINED_TOLERANCE * gradient_scale)


def bound_tile_error(
    gram: Gram, old_multipliers: Array, new_multipliers: Array, gradient: Array, steps: Any
) -> Array:
    """An upper bound on the rounding error that `steps` float64 steps on a tile of all the
    variables have added to `gradient`."""
    absolute_sum = (np.abs(old_multipliers) + np.abs(new_multipliers)).sum(axis=-1)
    max_magnitude = np.abs(gradient).max(axis=-1) + 4 * absolute_sum * gram.error_magnitude
    return 2.0**-52 * (steps + gradient.shape[-1]) * max_magnitude


def estimate_rounding_noise(magnitude: float, weights: Array, is_float32: bool = False) -> float:
    """The typical error, as opposed to a bound, of K times `weights`. See
    `Gram.error_magnitude`."""
    unit = 2.0**-23 if is_float32 else 2.0**-52
    return float(unit * magnitude * np.einsum("i,i", weights, weights) ** 0.5)
