"""Detecting columns whose variance dominates the kernel."""

from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Matrix
from widemargin.estimators.base import are_fit_warnings_suppressed

# A 100x ratio of standard deviations is visible in a small sample, whose cost is negligible. The
# last two limits apply to dense elements and to sparse nonzeros.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 32, 400
MAX_SAMPLE_ELEMENTS, MAX_SAMPLE_NONZEROS = 1 << 15, 1 << 13
# A column is dominant if its standard deviation exceeds the median by this ratio. The warning also
# requires this fraction of the total variance, which frequent words in text do not reach.
MAX_STD_RATIO, DOMINANT_VARIANCE_FRACTION = 100, 0.9
MAX_LISTED_COLUMNS = 5


class ScalingWarning(UserWarning):
    """A few columns have such a large variance that the kernel ignores the others."""


def format_scaling_warning(X: Matrix, feature_names: Any) -> str | None:
    if are_fit_warnings_suppressed():
        return None
    row_budget = MAX_SAMPLE_ELEMENTS // X.shape[1]
    if sparse.issparse(X):
        row_budget = MAX_SAMPLE_NONZEROS * X.shape[0] // (X.nnz + 1)
    sample = X[:: max(1, X.shape[0] // min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, row_budget)))]
    if isinstance(sample, np.ndarray):
        columns = np.arange(X.shape[1])
        deviations = np.subtract(sample, sample[0], dtype=np.float64)
        sums = np.einsum("ij->j", deviations)
        square_sums = np.einsum("ij,ij->j", deviations, deviations)
    else:
        columns, inverse_indices = np.unique(sample.indices, return_inverse=True)
        sums, square_sums = (
            np.bincount(inverse_indices, sample.data.astype(float) ** power) for power in (1, 2)
        )
    variances = square_sums / sample.shape[0] - (sums / sample.shape[0]) ** 2
    nonzero_variances = np.sort(variances[variances > 1e-12 * square_sums / sample.shape[0]])
    if len(nonzero_variances) < 2:
        return None
    median = nonzero_variances[(len(nonzero_variances) - 1) // 2]
    if nonzero_variances[-1] <= MAX_STD_RATIO**2 * median:
        return None
    dominant = (variances > MAX_STD_RATIO**2 * median).nonzero()[0]
    if variances[dominant].sum() < DOMINANT_VARIANCE_FRACTION * nonzero_variances.sum():
        return None
    dominant = columns[dominant[np.argsort(-variances[dominant])]]
    column_list = ", ".join(
        str(column) if feature_names is None else repr(feature_names[column])
        for column in dominant[:MAX_LISTED_COLUMNS]
    )
    omitted_count = len(dominant) - MAX_LISTED_COLUMNS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    std_ratio = (nonzero_variances[-1] / median) ** 0.5
    return (
        f"Column{'s' * (len(dominant) > 1)} {column_list}{suffix} will drown the rest, with up to "
        f"{std_ratio:,.0f} times the median standard deviation. Scale the "
        "columns, as with make_pipeline(StandardScaler(), model), or use AutoSVC, AutoSVR or "
        "AutoOneClassSVM."
    )
