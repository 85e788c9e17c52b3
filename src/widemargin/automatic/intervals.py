"""Conformal prediction intervals that widen where the residuals are larger.

A ridge regression predicts the logarithm of each absolute residual from the features and the SVM's
output. The out-of-fold residuals, each divided by its leave-one-out predicted scale, then give the
quantiles.
"""

import dataclasses
import math

import numpy as np

from widemargin.engine.runtime.arrays import Array, Matrix, to_dense

# With more features than this, as for text or pixels, only the SVM's output predicts the scale.
MAX_FEATURES, N_KNOTS = 400, 5
RIDGE_PENALTIES = 10.0 ** np.arange(0.5, 6, 0.5)
# This fraction of its predicted scale is added to each absolute residual, so that tiny residuals do
# not dominate the logarithms. The scales are unknown at first, so the fit is iterated.
SMOOTHING_FRACTION, SCALE_ITERATIONS = 0.25, 3


@dataclasses.dataclass
class ConformalIntervals:
    knots: Array  # on the SVM's output
    design_bounds: Array  # each design column is clipped to these lower and upper bounds
    coefficients: Array
    scaled_residuals: Array  # ascending residuals, each divided by its predicted scale

    @property
    def max_coverage(self) -> float:
        return max(0, 1 - 2 / (len(self.scaled_residuals) + 1))

    def compute_bounds(self, features: Matrix, values: Array, coverage: float) -> Array:
        """In the units of the SVM's output `values`, with shape (rows, 2)."""
        residual_count = len(self.scaled_residuals)
        n_outside = math.floor((residual_count + 1) * (1 - coverage) + 1e-9)
        if n_outside < 2:
            raise ValueError(
                f"coverage={coverage} is too high: with {residual_count:,} calibration residuals, "
                f"coverage can be at most {math.floor(1000 * self.max_coverage) / 1000}. Lower it, "
                "or fit on more rows."
            )
        quantiles = self.scaled_residuals[[(n_outside + 1) // 2 - 1, -(n_outside // 2)]]
        design = (
            np.clip(_build_design(features, values, self.knots), *self.design_bounds)
            - self.design_bounds[0]
        )
        return values[:, None] + np.exp(design @ self.coefficients)[:, None] * quantiles


def _build_design(features: Matrix, values: Array, knots: Array) -> Array:
    X = to_dense(features) if features.shape[1] <= MAX_FEATURES else np.empty((len(values), 0))
    return np.c_[values, np.abs(values[:, None] - knots), X, np.abs(X)]


def fit_intervals(features: Matrix, values: Array, y: Array) -> ConformalIntervals:
    """`values` are the SVM's out-of-fold outputs, and `y` the targets in the same units."""
    residuals = y - values
    knots = np.quantile(values, np.linspace(0, 1, N_KNOTS + 2)[1:-1])
    design = _build_design(features, values, knots)
    column_scales = np.where(np.ptp(design, axis=0) > 1e-9, design.std(axis=0), np.inf)
    column_scales[: 1 + N_KNOTS] /= 3  # the output is the likeliest predictor, so penalize it less
    standardized = (design - design.mean(axis=0)) / column_scales
    eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized)
    rotated = standardized @ eigenvectors
    shrinkages = 1 / (eigenvalues.clip(0)[:, None] + RIDGE_PENALTIES)
    leverages = rotated**2 @ shrinkages
    predicted_scales = np.full(len(y), np.abs(residuals).mean() or 1.0)
    for _ in range(SCALE_ITERATIONS):
        log_scales = np.log(np.abs(residuals) + SMOOTHING_FRACTION * predicted_scales)
        centered = log_scales - log_scales.mean()
        solutions = shrinkages * (rotated.T @ centered)[:, None]
        loo_errors = (centered[:, None] - rotated @ solutions) / (1 - leverages)
        best = (loo_errors**2).sum(axis=0).argmin()
        predicted_scales = np.exp(log_scales - loo_errors[:, best])
    coefficients = eigenvectors @ solutions[:, best] / column_scales
    limits = np.array([design.min(axis=0), design.max(axis=0)])
    loo_log_scales = (
        centered - loo_errors[:, best] + (design - limits[0]).mean(axis=0) @ coefficients
    )
    return ConformalIntervals(
        knots, limits, coefficients, np.sort(residuals / np.exp(loo_log_scales))
    )
