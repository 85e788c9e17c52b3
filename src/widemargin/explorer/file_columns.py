"""Reads a data file's numeric and class columns, for the page and for the generated code."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from widemargin.engine.runtime.arrays import Array
from widemargin.formats.readers.data_files import read_all_rows
from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables import cells
from widemargin.tables.column_names import find_column, require_columns
from widemargin.tables.column_types import NumberColumn
from widemargin.tables.schema import infer_column, infer_decimal_mark
from widemargin.tables.table import Table

MAX_ROWS, MAX_COLUMNS, MAX_CLASSES = 500, 200, 6
# The sample holds at least this many rows of each target class, so that rare classes are visible.
MIN_ROWS_PER_CLASS = 5


class ClassColumn(NamedTuple):
    names: list[Any]
    codes: Array  # each row's index in `names`, or -1 if its class is missing


def read_table(
    path: str | Path, numbers: Sequence[str], classes: str | None = None, **read_options: Any
) -> pd.DataFrame:
    """Read columns of any file that the command accepts, and clean them as the explorer does.

    In the columns `numbers`, cells such as "$1,200" become numbers. In the column `classes`, each
    class gets one spelling. Unparsable cells become missing values. `read_options` may hold
    ``encoding``, ``decimal``, ``sheet``, ``header``, ``header_rows``, ``quoting`` and ``comments``.
    """
    frame = _read_frame(Path(path), ReadOptions(**read_options))
    names = frame.columns.tolist()
    indices = require_columns(names, numbers)
    result = pd.DataFrame({names[index]: _parse_numbers(frame, index) for index in indices})
    if classes is not None:
        class_column = _encode_classes(frame, require_columns(names, [classes])[0])
        result[classes] = pd.Series(class_column.names).reindex(class_column.codes).to_numpy()
    return result


def read_columns(path: Path, target: str | None, read_options: ReadOptions) -> dict[str, Any]:
    """Return the standardised numeric columns and the class columns of a seeded row sample."""
    frame = _read_frame(path, read_options)
    names = frame.columns.tolist()
    target_index = None if target is None else find_column(names, target)
    if target is not None and target_index is None:
        raise ValueError(f"{path} has no column {target!r}.")
    indices = list(range(min(len(names), MAX_COLUMNS)))
    if target_index is not None:
        indices = [target_index, *(index for index in indices if index != target_index)]
    permutation = np.random.default_rng(0).permutation(len(frame))
    preview = frame.iloc[permutation[:MAX_ROWS]]
    # The preview rejects most columns cheaply. Only the full column is sure to hold every class.
    class_columns = {
        index: class_column
        for index in indices
        if len(_encode_classes(preview, index).names) <= MAX_CLASSES
        and 2 <= len((class_column := _encode_classes(frame, index)).names) <= MAX_CLASSES
    }
    row_indices = _sample_rows(permutation, list(class_columns.values()))
    numeric_columns = {
        index: standardized
        for index in sorted(indices, key=lambda index: (index in class_columns, index))
        if not np.isnan(_parse_numbers(preview, index)).all()
        and (standardized := _standardize_column(_parse_numbers(frame, index), row_indices))
        is not None
    }
    if target_index is not None and target_index not in class_columns | numeric_columns:
        distinct_count = len(_encode_classes(frame, target_index).names)
        raise ValueError(
            f"Column {target!r} must hold numbers that vary, or from 2 to {MAX_CLASSES} classes. "
            f"Its count of distinct values is {distinct_count:,}."
        )
    if len(numeric_columns) < 2:
        raise ValueError(
            f"{path} needs two numeric columns that vary, and has {len(numeric_columns)}."
        )
    is_regression = not class_columns if target_index is None else target_index not in class_columns
    if not is_regression:
        target_index = next(iter(class_columns))
    labels = None if is_regression else next(iter(class_columns.values())).codes[row_indices]
    x_column, y_column = _select_initial_axes(numeric_columns, target_index, labels)
    return {
        "name": path.name,
        "path": str(path.absolute()),
        "read_options": {
            name: value
            for name, value in read_options._asdict().items()
            if value != getattr(ReadOptions(), name)
        },
        "row_count": len(frame),
        "row_indices": row_indices.tolist(),
        "numeric_columns": [
            {"name": names[index]} | column for index, column in numeric_columns.items()
        ],
        "class_columns": [
            {
                "name": names[index],
                "names": column.names,
                "values": column.codes[row_indices].tolist(),
            }
            for index, column in class_columns.items()
        ],
        "task": "regression" if is_regression else "classification",
        "columns": {
            "x_column": x_column,
            "y_column": y_column,
            "class_column": 0 if class_columns else -1,
        },
    }


def _read_frame(path: Path, read_options: ReadOptions) -> pd.DataFrame:
    batch = read_all_rows(path, None, read_options)
    if isinstance(batch.X, pd.DataFrame):
        frame = batch.take_rows(~batch.find_blank_rows()).X.reset_index(drop=True)
        frame.attrs["decimal"] = read_options.decimal or infer_decimal_mark(Table(frame))
        return frame
    frame = pd.DataFrame.sparse.from_spmatrix(batch.X[:, :MAX_COLUMNS])
    frame = frame.rename(columns=lambda column: str(column + (batch.first_index or 0)))
    frame = frame.astype(pd.SparseDtype(float, 0.0))
    if batch.y is not None:
        frame.insert(0, "label", batch.y)
    return frame


def _get_column_values(frame: pd.DataFrame, index: int) -> Array:
    column = frame.iloc[:, [index]]
    is_sparse = isinstance(column.dtypes.iloc[0], pd.SparseDtype)
    return Table(column.sparse.to_dense() if is_sparse else column).get_column(0)


def _parse_numbers(frame: pd.DataFrame, index: int) -> Array:
    """Parse a column as numbers. The result is all NaN unless most cells are numeric."""
    table = Table(pd.DataFrame({frame.columns[index]: _get_column_values(frame, index)}))
    table.decimal_hint = frame.attrs.get("decimal")
    # Dates are not shown, so an ambiguous order of day and month is no error.
    if isinstance(entry := infer_column(table, 0, {"day_first": False}), NumberColumn):
        values = entry.parse_column(table).values
        return np.where(np.isfinite(values), values, np.nan)
    return np.full(len(frame), np.nan)


def _standardize_column(values: Array, row_indices: Array) -> dict[str, Any] | None:
    valid_values = values[~np.isnan(values)]
    if np.isnan(values[row_indices]).all() or not 0 < np.ptp(valid_values) < np.inf:
        return None
    mean, std = float(valid_values.mean()), float(valid_values.std())
    scaled = ((values[row_indices] - mean) / std).round(6).tolist()
    json_values = [None if np.isnan(value) else value for value in scaled]
    return {"values": json_values, "mean": mean, "std": std}


def _encode_classes(frame: pd.DataFrame, index: int) -> ClassColumn:
    """Encode a column as class codes. Each class is named after its first cell."""
    column = _get_column_values(frame, index)
    keys = cells.apply_to_distinct(cells.normalize_category, column)
    codes, _ = pd.factorize(np.where(keys == "", np.array(None), keys), sort=True)
    unique_codes, first_indices = np.unique(codes, return_index=True)
    first_values = column[first_indices[unique_codes >= 0]]
    names = list(map(cells.normalize_cell_text, pd.Series(first_values).tolist()))
    if all(re.fullmatch(r"-?(0|[1-9]\d*)(\.0+)?", name) for name in names):
        return ClassColumn([int(name.partition(".")[0]) for name in names], codes)
    return ClassColumn(names, codes)


def _sample_rows(permutation: Array, class_columns: list[ClassColumn]) -> Array:
    """Return the first `MAX_ROWS` indices of `permutation`, adjusted to include every class."""
    reserved = [
        permutation[column.codes[permutation] == label][: 1 if index else MIN_ROWS_PER_CLASS]
        for index, column in enumerate(class_columns)
        for label in range(len(column.names))
    ]
    return np.sort(pd.unique(np.concatenate([*reserved, permutation[:MAX_ROWS]]))[:MAX_ROWS])


def _select_initial_axes(
    numeric_columns: dict[int, dict[str, Any]], target_index: int | None, labels: Array | None
) -> tuple[int, int]:
    """Return the indices in `numeric_columns` of the two initial axes: those most associated with
    the target. A regression's y axis is the target itself."""
    if target_index is None:
        return 0, 1
    frame = pd.DataFrame(
        {index: column["values"] for index, column in numeric_columns.items()}, dtype=float
    )
    frame = frame.fillna(0)
    if labels is None:
        associations = abs(frame.T @ frame[target_index])
    else:
        associations = frame.groupby(labels).transform("mean").var()
    associations = associations.where(associations.index != target_index, -1.0)
    first, second = np.argsort(-associations.to_numpy(), kind="stable")[:2].tolist()
    return first, list(numeric_columns).index(target_index) if labels is None else second
