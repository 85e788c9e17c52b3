"""Parsing a target: declared class labels, or numbers that are given as text or as durations."""

from typing import Any

import numpy as np
import pandas as pd

from widemargin.engine.backends.dask_rows import compute_inputs
from widemargin.tables.column_types import NumberColumn
from widemargin.tables.schema import infer_column, infer_decimal_mark
from widemargin.tables.table import Table


def _make_target_table(y: Any) -> Table | None:
    """None unless `y` is one column of cells that need parsing."""
    if y is None or getattr(getattr(y, "dtype", None), "kind", "O") in "fiubc":
        return None
    values = np.asarray(compute_inputs(y)[0])
    if (
        values.dtype.kind not in "OUTm"
        or not (values.size and values.ndim)
        or values.shape[1:] not in ((), (1,))
    ):
        return None
    return Table(pd.DataFrame({"y": values.ravel()}))


def infer_target_parser(y: Any, features: Table | None = None) -> NumberColumn | None:
    """The columns of `features` may settle an ambiguous decimal mark."""
    if (table := _make_target_table(y)) is None:
        return None
    if features and not features.is_wide_and_sparse:
        table.decimal_hint = infer_decimal_mark(features) or features.decimal_hint
    try:
        parser = infer_column(table, 0, "number")
    except ValueError as error:
        raise ValueError(
            f"y has cells such as {table.get_column(0)[0]!r}, which are not numbers in one "
            "unambiguous format and unit. Convert y to numbers."
        ) from error
    assert isinstance(parser, NumberColumn)
    return parser


def parse_target(parser: NumberColumn | None, y: Any) -> Any:
    """Return `y` unchanged if it needs no parsing. Without a `parser`, its format is inferred."""
    if (table := _make_target_table(y)) is None or not (parser := parser or infer_target_parser(y)):
        return y
    values, unparsable_rows = parser.parse_column(table)
    if len(unparsable_rows):
        row = unparsable_rows[0]
        raise ValueError(
            f"y has {table.get_column(0)[row]!r} at row {row}, which is not a "
            f"{parser.describe_format()}."
        )
    return values


def parse_class_labels(y: Any) -> Any:
    """Keep the declared type of a pandas `y`, such as a nullable integer. Categories that cannot be
    labels, such as 2.5 or an interval, become their names."""
    dtype = getattr(y, "dtype", None)
    if (
        not isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)
        or pd.isna(y).any()
    ):
        return y
    if not isinstance(dtype, pd.CategoricalDtype):
        return np.asarray(y)
    categories = dtype.categories
    has_fractions = categories.dtype.kind == "f" and (categories % 1).any()
    is_other_object = categories.dtype.kind == "O" and categories.inferred_type not in (
        "string",
        "integer",
        "boolean",
    )
    return (
        np.array(list(map(str, y)), object) if has_fractions or is_other_object else np.asarray(y)
    )
