"""Supervised checks of columns: numbers that are category codes, uninformative text, and leaks.

`responses` encodes the target, with one row per sample: ranks, or an indicator per class. The tests
assume independent rows, so the caller passes only one row per group.
"""

import numpy as np
from scipy import special

from widemargin.engine.runtime.arrays import Array
from widemargin.tables.column_types import ColumnType, DroppedColumn, NumberColumn, TextColumn
from widemargin.tables.column_types.base import FitOptions
from widemargin.tables.column_types.categories import MAX_CATEGORIES
from widemargin.tables.drift_detection import DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table

# With fewer distinct values than MIN_CODES, a kernel can fit any function of the numeric column.
MIN_CODES, MIN_ROWS_PER_CODE = 5, 3
# The significance level of the test for codes, and the variance fraction that they must explain.
CODE_SIGNIFICANCE, MIN_CODE_EFFECT = 1e-4, 0.01
# The z-score that a short text must exceed to be kept, and the row count that this test needs.
MIN_TEXT_Z_SCORE, MIN_ROWS_FOR_TEXT = 2.5, 40
# A column may leak the target if it alone leaves less than this fraction of the variance.
MAX_LEAK_ERROR, MIN_ROWS_FOR_LEAK = 0.02, 50


def refine_column_kinds(
    table: Table, schema: list[ColumnType], responses: Array | None
) -> list[ColumnType]:
    """Return `schema` with corrected types. Without `responses`, short texts are dropped."""
    is_only_column = sum(entry.is_used for entry in schema) == 1
    refined = list(schema)
    for column, entry in enumerate(schema):
        if entry.is_declared:
            continue
        if type(entry) is NumberColumn and responses is not None:
            if _is_category_code(entry.compute_sort_keys(table), responses):
                refined[column] = entry.make_code()
        elif (
            isinstance(entry, TextColumn)
            and not is_only_column
            and not _is_informative_text(table, entry, responses)
        ):
            refined[column] = DroppedColumn(column, ColumnReason.UNINFORMATIVE_TEXT)
    return refined if any(entry.is_used for entry in refined) else schema


def _is_category_code(numbers: Array, responses: Array) -> bool:
    """Whether the mean response varies irregularly between adjacent values, as for categories."""
    values, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    is_frequent = counts >= MIN_ROWS_PER_CODE
    n_codes = int(is_frequent.sum())
    if not MIN_CODES <= n_codes <= MAX_CATEGORIES or counts[is_frequent].sum() < len(numbers) / 2:
        return False
    if (values != values.round()).any():
        return False
    means = np.array([np.bincount(codes, response) / counts for response in responses.T]).T
    square_sums = np.bincount(codes, ((responses - means[codes]) ** 2).sum(axis=1))[is_frequent]
    means, counts = means[is_frequent] - responses.mean(axis=0), counts[is_frequent]
    curvatures = means[1:-1] - (means[:-2] + means[2:]) / 2
    variances = 1 / counts[1:-1] + (1 / counts[:-2] + 1 / counts[2:]) / 4
    # The noise variance is local, because it varies if a rare class lies at one end of the column.
    window = [1, 1, 1]
    noise = np.convolve(square_sums, window, "valid") / np.convolve(counts - 1, window, "valid")
    noise += 1e-12
    # F statistics of the second differences of the means, and of the means themselves.
    curvature_f = np.mean((curvatures**2).sum(axis=1) / variances) / noise.mean()
    mean_f = np.mean(counts * (means**2).sum(axis=1)) / noise.mean()
    # Halve the effective degrees of freedom, because adjacent second differences are correlated.
    degrees_of_freedom = noise.sum() ** 2 / np.sum(noise**2) / 2
    return bool(
        special.fdtrc(degrees_of_freedom, np.sum(counts - 1) / 2, curvature_f) < CODE_SIGNIFICANCE
        and curvature_f - 1 > (mean_f - 1) / 2
        and (mean_f - 1) * n_codes / len(numbers) > MIN_CODE_EFFECT
    )


def _is_informative_text(table: Table, text: TextColumn, responses: Array | None) -> bool:
    """Whether rows with similar texts have similar responses."""
    if text.is_prose(table) or (responses is not None and table.n_rows < MIN_ROWS_FOR_TEXT):
        return True
    if responses is None or isinstance(
        result := text.fit(table, FitOptions(True, False)), ColumnReason
    ):
        return False
    features, centered = result[0].encode(table, DriftReport()), responses - responses.mean(axis=0)
    diagonal_terms = (features**2).sum(axis=1)[:, None] * centered
    alignments = np.sum(centered * (features @ (features.T @ centered) - diagonal_terms), axis=1)
    # Each pair of rows is counted twice, which doubles the variance.
    return bool(alignments.sum() > MIN_TEXT_Z_SCORE * np.sqrt(2 * np.sum(alignments**2)))


def find_possible_leaks(table: Table, schema: list[ColumnType], responses: Array) -> list[int]:
    """Return the columns for which, in sorted order, adjacent rows have nearly equal responses."""
    used_columns = [entry.column for entry in schema if entry.is_used]
    if len(used_columns) < 2 or len(responses) < MIN_ROWS_FOR_LEAK:
        return []
    leaks, variance = [], responses.var(axis=0).sum()
    for column in used_columns:
        keys = schema[column].compute_sort_keys(table)
        order = np.argsort(keys, kind="stable")
        errors = (np.diff(responses[order], axis=0) ** 2).sum(axis=1)
        # Omit the largest errors: even a perfect predictor has one at each class boundary.
        error = np.sort(errors)[: len(errors) + 1 - responses.shape[1]].mean()
        if error < MAX_LEAK_ERROR * 2 * variance:
            leaks.append(column)
    return leaks
