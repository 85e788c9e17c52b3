"""The transform from a regression target to what the SVM fits, and its inverse."""

import dataclasses
import math

import numpy as np

from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.summary import format_number
from widemargin.engine.runtime.arrays import Array

# Below this skewness, no power transform is tried.
MIN_SKEWNESS = 0.5
# Clipping bounds come from these tail quantiles, so that a mistyped value cannot set the scale.
TAIL_FRACTION = 0.005
# A nonnegative target that comes within this many standard deviations of zero gets a lower bound.
NEAR_ZERO_DEVIATIONS = 2.0
# The z-scores that a correction of the offset or of the slope needs. A single outlier has a z-score
# of 1, whatever its size.
OFFSET_MIN_Z_SCORE, SLOPE_MIN_Z_SCORE = 1.5, 3.0
MAX_NEWTON_STEPS = 8


@dataclasses.dataclass(frozen=True)
class TargetTransform:
    """The SVM fits (y + shift) ** power / scale, where power 0 means the logarithm."""

    scale: float = 1.0
    power: float = 1.0
    shift: float = 0.0
    # The SVM estimates the median of the transformed target. This affine bias correction of its
    # output makes the predictions estimate the mean.
    slope: float = 1.0
    offset: float = 0.0
    # Predictions are clipped to these bounds.
    lower_bound: float = -math.inf
    upper_bound: float = math.inf

    @property
    def is_proportional(self) -> bool:
        return self == TargetTransform(self.scale)

    @property
    def description(self) -> str:
        """A description of the transformed target, for reports."""
        operand = f"target plus {format_number(self.shift)}" if self.shift else "target"
        return {0.0: "logarithm of the ", 0.5: "square root of the "}.get(self.power, "") + operand

    def forward_transform(self, y: Array) -> Array:
        if self.power == 1:
            return y / self.scale
        positive = np.maximum(y + self.shift, np.finfo(float).tiny)
        return (positive**self.power if self.power else np.log(positive)) / self.scale

    def inverse_transform(self, values: Array) -> Array:
        """The result is clipped to [floor, ceiling]."""
        y = self.scale * values
        if self.power != 1:
            y = y.clip(0) ** (1 / self.power) if self.power else np.exp(y.clip(max=700))
        return np.clip(y - self.shift, self.lower_bound, self.upper_bound)

    def compute_predictions(self, values: Array) -> Array:
        return self.inverse_transform(self.slope * values + self.offset)

    def fit_bias_correction(self, values: Array, y: Array, weights: Array) -> "TargetTransform":
        """A copy whose predictions from the out-of-fold `values` sum to `y`, for both low and high
        values. The slope and the offset change only if the bias is significant."""
        centered = values - np.average(values, weights=weights)
        with_offset = self.fit_offset(values, y, weights)
        slope_terms = weights * (y - with_offset.compute_predictions(values)) * centered
        if _is_sum_significant(slope_terms, SLOPE_MIN_Z_SCORE):
            design = np.c_[np.ones(len(y)), values]
            with_slope = with_offset._solve_correction(values, y, weights, design)
            if with_slope.slope > 0:
                return with_slope
        residuals = weights * (y - self.compute_predictions(values))
        return with_offset if _is_sum_significant(residuals, OFFSET_MIN_Z_SCORE) else self

    def fit_offset(self, values: Array, y: Array, weights: Array) -> "TargetTransform":
        return self._solve_correction(values, y, weights, np.ones((len(y), 1)))

    def _solve_correction(
        self, values: Array, y: Array, weights: Array, design: Array
    ) -> "TargetTransform":
        """Newton's method on the offset, and on the slope if `design` has a second column."""
        result, delta = self, 1e-4  # the finite-difference step, and the stopping tolerance
        for _ in range(MAX_NEWTON_STEPS):
            corrected = result.slope * values + result.offset
            predictions = result.inverse_transform(corrected)
            derivatives = (
                weights * (result.inverse_transform(corrected + delta) - predictions) / delta
            )
            jacobian = design.T * derivatives @ design
            step = np.linalg.lstsq(jacobian, design.T @ (weights * (y - predictions)))[0]
            # Limit the step size, because the inverse transform may be exponential.
            step_size = np.abs(design @ step).mean()
            offset_step, slope_step = np.append(step / max(1.0, step_size), 0.0)[:2].tolist()
            result = dataclasses.replace(
                result, offset=result.offset + offset_step, slope=result.slope + slope_step
            )
            if step_size < delta:
                break
        return result

    def make_remarks(self) -> list[Remark]:
        if self == IDENTITY_TRANSFORM:
            return []
        scale = format_number(self.scale)
        remarks = [Remark(RemarkKind.TARGET_SCALED, target=self.description, scale=scale)]
        if (self.slope, self.offset) != (1, 0):
            remarks.append(Remark(RemarkKind.BIAS_CORRECTED))
        if self.lower_bound > -math.inf:
            remarks.append(Remark(RemarkKind.LOWER_BOUND, bound=format_number(self.lower_bound)))
        return remarks


IDENTITY_TRANSFORM = TargetTransform()


def _is_sum_significant(terms: Array, min_z_score: float) -> bool:
    return bool(abs(terms.sum()) > min_z_score * np.sqrt(np.sum(terms**2)))


def compute_clip_bounds(y: Array, clip_factor: float) -> tuple[float, float]:
    """The range between the tail quantiles, extended on each side by `clip_factor` times itself."""
    lower, upper = np.quantile(y, [TAIL_FRACTION, 1 - TAIL_FRACTION], method="nearest").tolist()
    extension = clip_factor * (upper - lower) if upper > lower else math.inf
    return lower - extension, upper + extension


def compute_robust_std(y: Array) -> float:
    """The standard deviation after extreme outliers are clipped; 1 for a constant."""
    return float(y.clip(*compute_clip_bounds(y, 1)).std()) if np.ptp(y) else 1.0


def make_candidate_transforms(y: Array) -> list[TargetTransform]:
    """The transforms to try, in order of the absolute skewness of the transformed target."""
    linear, minimum = TargetTransform(compute_robust_std(y)), float(y.min())
    if minimum < 0 or not np.ptp(y):
        return [linear]
    if minimum < NEAR_ZERO_DEVIATIONS * linear.scale:
        linear = dataclasses.replace(linear, lower_bound=minimum / 2)
    if _compute_skewness(y) < MIN_SKEWNESS:
        return [linear]
    # Without a ceiling, the exponential would give a huge prediction for a slightly unusual row.
    bounds = {"lower_bound": minimum / 2, "upper_bound": float(y.max()) * 10}
    shift = 0.0 if minimum else float(np.quantile(y[y > 0], 0.1))
    candidates = [linear] + [
        dataclasses.replace(unscaled, scale=compute_robust_std(unscaled.forward_transform(y)))
        for unscaled in (
            TargetTransform(power=0.5, **bounds),
            TargetTransform(power=0.0, shift=shift, **bounds),
        )
    ]
    return sorted(
        candidates, key=lambda candidate: abs(_compute_skewness(candidate.forward_transform(y)))
    )


def _compute_skewness(values: Array) -> float:
    centered = values - values.mean()
    return float(np.mean((centered / centered.std()) ** 3))
