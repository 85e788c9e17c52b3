"""Converting dicts, records, and Arrow or Polars tables to DataFrames, keeping their types."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from widemargin.tables.column_names import compact_column_name

_STRING_DTYPE = pd.StringDtype("pyarrow")
# By default, pandas converts these types to one Python object per cell.
_ARROW_DTYPES = {
    pa.string(): _STRING_DTYPE,
    pa.large_string(): _STRING_DTYPE,
    pa.date32(): pd.ArrowDtype(pa.date32()),
}


def get_records(X: Any) -> list[Mapping[Any, Any]] | None:
    """Return X as a list of rows if it is a list of dicts, or a dict with a scalar value."""
    if isinstance(X, Mapping) and not sparse.issparse(X):  # a DOK matrix is also a dict
        return None if all(map(pd.api.types.is_list_like, X.values())) else [X]
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        return list(X)
    return None


def convert_records(
    records: list[Mapping[Any, Any]], known_labels: Iterable[Any] = ()
) -> pd.DataFrame:
    """An absent key is a missing cell. Keys that differ only in letter case and spacing are one
    column, unless a record has both."""
    columns: dict[Any, list[Any]] = {}
    first_labels: dict[str, Any] = {}
    for label in dict.fromkeys(itertools.chain(known_labels, *records)):
        cells = [record.get(label) for record in records]
        first = first_labels.setdefault(compact_column_name(label), label)
        if first in columns and not any(first in row and label in row for row in records):
            pairs = zip(columns[first], cells, strict=True)
            columns[first] = [cell if other is None else other for other, cell in pairs]
        else:
            columns[label] = cells
    series = {label: convert_cells(cells) for label, cells in columns.items()}
    return pd.DataFrame(series, index=range(len(records)))


def convert_cells(cells: list[Any]) -> pd.Series:
    """Return a column with the common type of `cells`, or of objects. None is a missing cell."""
    objects = pd.Series(np.fromiter(cells, object, len(cells)), dtype=object)
    cell_type = pd.api.types.infer_dtype(objects)
    if cell_type == "string":
        return objects.astype(_STRING_DTYPE)
    if cell_type == "integer" and objects.hasnans:
        with contextlib.suppress(OverflowError):
            return objects.astype("Int64")  # float64 would round long identifiers
        return objects
    return objects.infer_objects()


def convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    """Return a DataFrame in which a stored pandas index is a column only if it is named."""
    metadata = table.schema.pandas_metadata or {}
    for index in metadata.get("index_columns", ()):
        if isinstance(index, str):
            if index.startswith("__index_level_") and index in table.column_names:
                table = table.drop_columns(index)
        elif index["name"] is not None and str(index["name"]) not in table.column_names:
            values = np.arange(index["start"], index["stop"], index["step"])
            if len(values) == len(table):
                table = table.append_column(str(index["name"]), pa.array(values))
    frame = table.replace_schema_metadata().to_pandas(
        types_mapper=_ARROW_DTYPES.get, use_threads=False
    )
    for position, column in enumerate(table.columns):
        if column.null_count and pa.types.is_integer(column.type):  # float64 would round them
            frame.isetitem(position, pd.arrays.ArrowExtensionArray(column))
    # Parquet stores only a categorical of strings as a dictionary.
    for column in metadata.get("columns", ()):
        if column["pandas_type"] == "categorical" and (name := column.get("field_name")) in frame:
            frame[name] = frame[name].astype("category")
    return frame


def append_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its named index levels as the last columns, unless they are columns."""
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns.tolist():
            frame = frame.copy(deep=False)
            frame.columns = frame.columns.to_flat_index()
            frame[name] = frame.index.get_level_values(level)
    return frame


def to_frame_if_tabular(X: Any) -> Any:
    """Return a table with labelled columns as a DataFrame, and any other X unchanged."""
    if isinstance(X, pd.DataFrame):
        return append_named_index(X)
    if (records := get_records(X)) is not None:
        return convert_records(records)
    if isinstance(X, Mapping) and not sparse.issparse(X):
        if len(lengths := {len(cells) for cells in X.values()}) > 1:
            raise ValueError(f"The columns of X must have one length, but have {sorted(lengths)}.")
        return pd.DataFrame(
            {
                label: pd.Series(cells).reset_index(drop=True)
                if getattr(cells, "ndim", 0) == 1
                else convert_cells(list(cells))
                for label, cells in X.items()
            }
        )
    if hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns"):
        return convert_arrow_table(pa.table(X.to_arrow() if hasattr(X, "to_arrow") else X))
    return to_frame_if_tabular(X.to_pandas()) if hasattr(X, "to_pandas") else X
