"""Infers whether a target is for classification or regression, and parses numeric targets."""

from typing import Any

import numpy as np
import pandas as pd

from widemargin.engine.runtime.arrays import Array
from widemargin.tables.column_names import normalize_column_name
from widemargin.tables.column_types import DurationColumn, NumberColumn
from widemargin.tables.schema import infer_column, infer_decimal_mark
from widemargin.tables.table import Table

# Integer targets may be classes if they have at most this many distinct values, with a few rows per
# value. LIBSVM files can only number their classes, so their limit is higher.
MAX_NUMBERED_CLASSES, MAX_LIBSVM_CLASSES, MIN_ROWS_PER_CLASS = 20, 100, 3
# A count target has a unimodal histogram. Any three frequencies are unimodal, and up to six often
# are by chance, so below the second limit the features must also show that the values are ordered.
MIN_COUNT_VALUES, MIN_COUNT_VALUES_WITHOUT_FEATURES = 4, 7
# The threshold for `_compute_ordinal_fraction`. In real tables, counts and ratings have 0.75 or
# more, and most numbered classes less than 0.55.
MIN_ORDINAL_FRACTION = 0.7
SAMPLE_ROWS = 20_000
# A total may be followed by rows such as the mean, and may be a sum of unrounded values.
MAX_FOOTER_ROWS, TOTAL_TOLERANCE = 4, 1e-3
_CLASS_NAME_KEYWORDS = frozenset(["category", "class", "cluster", "code", "id", "label", "type"])


def infer_target_type(X: Any, y: pd.Series, name: str | None, options: dict[str, Any]) -> Any:
    """Return the column type of `y`. The other columns may prove its decimal mark."""
    table = _make_target_table(y, name)
    may_have_thousands = y.dtype.kind in "OU" and y.astype(str).str.contains(r"[.,]\d{3}").any()
    if isinstance(X, pd.DataFrame) and may_have_thousands and not infer_decimal_mark(table):
        table.decimal_hint = infer_decimal_mark(Table(X))
    return infer_column(table, 0, options)


def _make_target_table(y: pd.Series, name: str | None) -> Table:
    cells = y.astype(object) if isinstance(y.dtype, pd.CategoricalDtype) else y
    return Table({name or "label": cells})


def infer_task(X: Any, y: pd.Series, name: str | None, target_type: Any) -> str:
    if not isinstance(target_type, NumberColumn):
        return "classification"
    numbers = target_type.parse_column(_make_target_table(y, name)).values
    distinct_values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(distinct_values) <= 2:
        return "classification"
    # A few values with a suffix, such as 480p, 720p and 1080p, are more likely to be classes.
    has_unit = target_type.units and len(distinct_values) >= MIN_COUNT_VALUES
    if has_unit or isinstance(target_type, DurationColumn):
        return "regression"
    is_table = isinstance(X, pd.DataFrame)
    max_classes = MAX_NUMBERED_CLASSES if is_table else MAX_LIBSVM_CLASSES
    if (
        len(distinct_values) > min(max_classes, len(y) / MIN_ROWS_PER_CLASS)
        or (distinct_values % 1).any()
    ):
        return "regression"
    if not is_table or counts.sum() < len(y) or not _is_unimodal(counts):
        return "classification"
    if _CLASS_NAME_KEYWORDS.intersection(normalize_column_name(name).split()):
        return "classification"
    ordinal_fraction = _compute_ordinal_fraction(X, numbers)
    is_count = (
        len(counts) >= MIN_COUNT_VALUES_WITHOUT_FEATURES
        if ordinal_fraction is None
        else ordinal_fraction > MIN_ORDINAL_FRACTION
    )
    return "regression" if is_count else "classification"


def _is_unimodal(counts: Array) -> bool:
    """Whether the frequencies `counts` decay on both sides of their mode, as count data's do."""
    if len(counts) < MIN_COUNT_VALUES or 5 * counts.min() > counts.max():
        return False
    peak = int(counts.argmax())
    increases = np.r_[-np.diff(counts[: peak + 1]), np.diff(counts[peak:])].clip(0)
    return bool(increases.sum() < 0.1 * counts.sum())


def _compute_ordinal_fraction(X: pd.DataFrame, y: Array) -> float | None:
    """Return the fraction of the numeric columns' between-group variance that is linear in the rank
    of `y`, or None if that variance is not significant."""
    step = len(y) // SAMPLE_ROWS + 1
    sample = Table(X.iloc[::step])
    parsed = (NumberColumn(index).parse_column(sample) for index in range(sample.n_columns))
    numeric_columns = [values for values, unparsable_rows in parsed if not len(unparsable_rows)]
    ranks = pd.DataFrame(dict(enumerate(numeric_columns)), range(sample.n_rows)).rank()
    columns = ((ranks - ranks.mean()) / ranks.std()).fillna(0)
    target_ranks = pd.Series(y[::step]).rank().to_numpy()
    target_ranks = (target_ranks - target_ranks.mean()) / (target_ranks.std() or 1)
    groups = columns.groupby(target_ranks)
    n_values, n_columns = groups.ngroups, int(columns.any().sum())
    # Under independence, each degree of freedom explains a sum of squares of 1.
    degrees_of_freedom = (n_values - 1) * n_columns
    explained = float((groups.mean() ** 2).sum(axis=1) @ groups.size()) - degrees_of_freedom
    linear_explained = (
        float(np.sum((target_ranks @ columns.to_numpy()) ** 2)) / len(target_ranks) - n_columns
    )
    return linear_explained / explained if explained > 4 * np.sqrt(2 * degrees_of_freedom) else None


def parse_regression_target(y: pd.Series, target_type: Any, source: str) -> Array:
    numbers = target_type.parse_column(_make_target_table(y, None)).values
    if not (is_finite := np.isfinite(numbers)).all():
        raise ValueError(
            f"{source}: the target should be a number, but one row has "
            f"{y.tolist()[is_finite.argmin()]!r}. Correct or empty that cell, or use --task "
            "classification."
        )
    return numbers


def reject_total_row(y: Array, row_indices: Array, source: str) -> None:
    """Raise if one of the outermost rows has the sum of the targets above or below it."""
    if y.dtype.kind not in "fi":
        return
    for values, indices in (y, row_indices), (y[::-1], row_indices[::-1]):
        for index in range(len(values))[-MAX_FOOTER_ROWS:]:
            value, others = values[index], values[:index]
            # A total of a few rows could be a coincidence.
            is_extreme = abs(value) > MAX_FOOTER_ROWS * np.abs(others).max(initial=0) > 0
            if is_extreme and np.isclose(value, others.sum(), rtol=TOTAL_TOLERANCE, atol=0):
                raise ValueError(
                    f"{source}: row {indices[index] + 1:,} of the data is a total, not a sample: "
                    f"its target, {value:g}, is the sum of the other rows' targets. Remove it."
                )


def parse_known_target(y: pd.Series, model: Any, formats: dict[str, Any]) -> Array:
    """Return numbers by the format of the training target, and NaN for invalid cells."""
    target_type = getattr(model, "target_parser_", None) or NumberColumn(0)
    return target_type.override_options(formats).parse_column(_make_target_table(y, None)).values
