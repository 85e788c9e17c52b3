"""Fitting the one encoder that all the numeric columns share."""

import numpy as np
from scipy import stats
from sklearn.preprocessing import StandardScaler

from widemargin.engine.runtime.arrays import Array
from widemargin.tables.column_types import ColumnType
from widemargin.tables.column_types.base import FitOptions
from widemargin.tables.drift_detection import UNPARSABLE, DriftReport
from widemargin.tables.numeric_encoder import NumericEncoder, parse_numeric_columns
from widemargin.tables.table import Table

# Above this absolute skewness, a column's tails are compressed by asinh.
MAX_SKEW = 2.0
# This many columns with a common range measure one quantity, as pixels do, and share one scale.
MIN_COMMON_SCALE_COLUMNS = 60
SAMPLE_ROWS = 20_000  # enough to estimate the quantiles and the skewness
# For outlier detection, values are compressed beyond this many robust standard deviations.
TAIL_START = 3.0
# In a constant column, this relative change is well above the rounding of float32.
CONSTANT_TOLERANCE = 1e-4


def fit_numeric_encoder(
    table: Table, columns: Array, schema: list[ColumnType], options: FitOptions
) -> tuple[NumericEncoder, list[str]]:
    """Return the encoder of `columns`, and a description of each."""
    block = parse_numeric_columns(table, columns, schema, drift := DriftReport())
    missing_counts = np.isnan(block).sum(axis=0)
    sample = block[:: len(block) // SAMPLE_ROWS + 1]
    sample = block if np.isnan(sample).all(axis=0).any() else sample
    low, medians, high = np.nanquantile(sample, [0.005, 0.5, 0.995], axis=0)
    encoder = NumericEncoder(
        columns,
        medians,
        asinh_indices=np.empty(0, np.intp),
        asinh_scales=np.empty(0),
        centers=np.zeros(len(columns)),
        scales=np.ones(len(columns)),
        indicator_indices=missing_counts.nonzero()[0],
        drift_bounds=np.array([low - (high - low), high + (high - low)]),
    )
    scalings = ["left as it is"] * len(columns)
    if options.scale:
        np.copyto(block, medians, where=np.isnan(block))
        scalings = _fit_scaling(encoder, block, options.for_outliers)
    descriptions = []
    for column, scaling, missing_count in zip(columns, scalings, missing_counts, strict=True):
        description = f"{schema[column].describe_format()}, {scaling}"
        if missing_count:
            description += f"; {missing_count:,} missing, filled with the median and flagged"
        # A description is saved with the model, so it must not quote a cell.
        if fraction := drift.fractions.get((column, UNPARSABLE)):
            description += f" ({fraction * table.n_rows:,.0f} of them text)"
        descriptions.append(description)
    return encoder, descriptions


def _fit_scaling(encoder: NumericEncoder, block: Array, for_outliers: bool) -> list[str]:
    """Set the scaling fields of `encoder`, and return a description for each column."""
    n_columns, ranges = block.shape[1], np.ptp(block, axis=0)
    if (
        n_columns >= MIN_COMMON_SCALE_COLUMNS
        and ranges.any()
        and np.mean(ranges == ranges.max()) > 0.4
    ):
        encoder.scales *= ranges.max()
        return ["divided by the common range"] * n_columns
    if for_outliers:
        encoder.asinh_indices = encoder.indicator_indices = np.arange(n_columns)
        encoder.asinh_scales = TAIL_START * _estimate_robust_stds(block, encoder.fill_values)
        encoder.scales /= TAIL_START
        return ["scaled by its quantiles, with the tails drawn in"] * n_columns
    encoder.asinh_indices, encoder.asinh_scales = _find_heavy_tails(block, encoder.fill_values)
    deviations = block[:, encoder.asinh_indices] - encoder.fill_values[encoder.asinh_indices]
    block[:, encoder.asinh_indices] = np.arcsinh(deviations / encoder.asinh_scales)
    scaler = StandardScaler().fit(block)
    # Standardizing an imbalanced binary column would make outliers of its minority rows.
    is_binary = ((block == block.min(axis=0)) | (block == block.max(axis=0))).all(axis=0)
    encoder.centers = scaler.mean_
    encoder.scales = np.where(is_binary & (ranges > 0), ranges / 2, scaler.scale_)
    heavy_tailed = set(encoder.asinh_indices.tolist())
    return [
        "long tail drawn in, then " * (index in heavy_tailed) + "standardised"
        for index in range(n_columns)
    ]


def _find_heavy_tails(block: Array, medians: Array) -> tuple[Array, Array]:
    """Return the indices of the skewed, non-binary columns, and their median nonzero deviations."""
    indices, widths = [], []
    for index, values in enumerate(block[:: len(block) // SAMPLE_ROWS + 1].T):
        deviations = np.abs(values - medians[index])
        if len(np.unique(deviations)) > 2:
            centered = (values - values.mean()) / deviations.max()
            if abs(np.mean(centered**3)) > MAX_SKEW * centered.std() ** 3:
                indices.append(index)
                widths.append(np.median(deviations[deviations > 0]))
    return np.array(indices, np.intp), np.array(widths)


def _estimate_robust_stds(block: Array, medians: Array) -> Array:
    """Estimate each column's standard deviation from its central 80% of values.

    If those are constant, use the central 98%, and then CONSTANT_TOLERANCE.
    """
    deviations = np.abs(block[:: len(block) // SAMPLE_ROWS + 1] - medians)
    stds = CONSTANT_TOLERANCE * np.where(medians, np.abs(medians), 1.0)
    for fraction in 0.98, 0.8:
        estimates = np.quantile(deviations, fraction, axis=0) / stats.norm.ppf((1 + fraction) / 2)
        stds = np.where(estimates > 0, estimates, stds)
    return stds
