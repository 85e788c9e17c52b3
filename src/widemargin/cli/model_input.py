"""Reads a data file in batches, as input for a saved model."""

import contextlib
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from widemargin.automatic.base import AutoEstimator
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.view import make_view
from widemargin.formats.inner_estimator import unwrap_model
from widemargin.formats.model_files import model_file
from widemargin.formats.readers.data_files import DataBatch, resize_columns
from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables.column_names import find_column, require_columns
from widemargin.tables.drift_detection import FormatConflictWarning
from widemargin.tables.schema import infer_column
from widemargin.tables.table import Table


def load_model(path: Path, read_options: ReadOptions) -> tuple[Any, dict[str, Any], ReadOptions]:
    """Return the model, its metadata, and `read_options` completed with those of its training.

    A model that was saved from Python has no metadata.
    """
    model, metadata = model_file.load_with_notes(path)
    formats = read_options.column_formats
    if formats and isinstance(model, AutoEstimator):
        model.preprocessor_ = model.preprocessor_.override_options(formats)
    has_no_header = read_options.header is None and metadata.get("header") is False
    first_index = metadata.get("first_index", 1 if "target" in metadata else None)
    return (
        model,
        metadata,
        read_options._replace(
            header=False if has_no_header else read_options.header,
            first_index=first_index
            if read_options.first_index is None
            else read_options.first_index,
            feature_names=tuple(getattr(model, "feature_names_in_", ())),
            feature_count=model.n_features_in_,
        ),
    )


@contextlib.contextmanager
def reject_format_conflicts(path: Path) -> Iterator[None]:
    """Raise if a file is evidently in another locale than the training data, and is ambiguous."""
    try:
        with warnings.catch_warnings(action="error", category=FormatConflictWarning):
            yield
    except FormatConflictWarning as conflict:
        raise ValueError(
            f"{path}: {conflict} Name the file's format with --decimal, --day-first or "
            "--month-first."
        ) from None


def prepare_input(model: Any, X: Any, read_options: ReadOptions) -> Any:
    n_features, names = model.n_features_in_, getattr(model, "feature_names_in_", None)
    if not isinstance(X, pd.DataFrame):
        if names is not None:
            raise ValueError("This model was trained on named columns, which a LIBSVM file lacks.")
        kernel = make_view(unwrap_model(model).estimator).kernel
        if X.shape[1] > n_features and kernel is not None and kernel.definition.is_radial:
            warnings.warn(
                f"Features beyond the {n_features} of the training data are ignored.", stacklevel=1
            )
        return resize_columns(X, n_features)
    if isinstance(model, AutoEstimator):
        return X
    if names is not None:
        X = X.iloc[:, require_columns(X.columns.tolist(), list(names))]
    numbers = _parse_numbers(X, read_options)
    return numbers if names is None else pd.DataFrame(numbers, columns=names, copy=False)


def _parse_numbers(frame: pd.DataFrame, read_options: ReadOptions) -> Array:
    """A plain estimator has no schema, so one decimal mark is inferred from all the cells."""
    is_typed = np.array([dtype.kind in "fiub" for dtype in frame.dtypes])
    if is_typed.all():
        return frame.to_numpy(np.float64, na_value=np.nan)
    untyped = frame.loc[:, ~is_typed]
    name = " or ".join(untyped.columns[:2]) + " or another" * (untyped.shape[1] > 2)
    table = Table({name: pd.concat([cells for _, cells in untyped.items()]).array})
    table.decimal_hint = frame.attrs.get("decimal")
    entry = infer_column(table, 0, {"unit": {}} | read_options.column_formats)
    values, unparsable_indices = entry.parse_column(table)
    if len(unparsable_indices):
        column, row = divmod(int(unparsable_indices[0]), len(frame))
        raise ValueError(
            f"This model takes only numbers, but column {untyped.columns[column]!r} holds "
            f"{untyped.iat[row, column]!r}."
        )
    numbers = np.empty(frame.shape)
    numbers[:, is_typed] = frame.loc[:, is_typed].to_numpy(np.float64, na_value=np.nan)
    numbers[:, ~is_typed] = values.reshape(-1, len(frame)).T
    return numbers


def get_kept_columns(
    data_path: Path, batch: DataBatch, names: list[str], reserved_names: Container[str]
) -> dict[str, list[Any]]:
    """Return the columns `names` to copy to the output, with None for a typed missing cell."""
    columns: dict[str, list[Any]] = {}
    frame = batch.X if isinstance(batch.X, pd.DataFrame) else pd.DataFrame()
    labels = [*frame.columns, *filter(None, [batch.target_name])]
    for name in names:
        if (index := find_column(labels, name)) is None:
            raise ValueError(f"{data_path} has no column {name!r} to keep.")
        if labels[index] in reserved_names:
            raise ValueError(
                f"The column {name!r} cannot be kept: the output has one of that name."
            )
        column = batch.y if index == frame.shape[1] else frame.iloc[:, index]
        cells = np.where(column.isna(), np.array(None), column.astype(object)).tolist()
        columns[labels[index]] = list(map(convert_cell, cells)) if column.dtype == object else cells
    return columns


def convert_cell(cell: Any) -> Any:
    """Return a NumPy scalar or array as the Python value that the output formats accept."""
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell
