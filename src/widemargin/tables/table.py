"""Uniform column access to a table with labelled columns, an array or a sparse matrix."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from widemargin.engine.backends.device import to_host
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.estimators.validation import require_feature_limit
from widemargin.tables.column_names import find_column, format_label, require_columns
from widemargin.tables.containers import get_records, to_frame_if_tabular

# Extracting a column from a DataFrame costs as much as converting this many rows to an array.
_MAX_CONVERTED_ROWS = 32
_MAX_LISTED_NAMES = 30  # in an error message
# A sparse matrix within both limits is densified, and preprocessed like any other table.
MAX_DENSIFIED_COLUMNS, MAX_DENSIFIED_CELLS = 100, 30_000_000


def _wrap_text_column(X: Any) -> Any:
    """Convert a 1D sequence of strings to a table of one column. Return any other X unchanged."""
    if not isinstance(X, list | tuple | np.ndarray | pd.Series) or getattr(X, "ndim", 1) != 1:
        return X
    if pd.api.types.infer_dtype(pd.Series(X, dtype=object).dropna()) not in ("string", "empty"):
        return X
    return X.to_frame() if isinstance(X, pd.Series) else np.array(X, object)[:, None]


class Table:
    """Unnamed columns are identified by their numbers, which start at `first_column_number`."""

    def __init__(
        self, X: Any, estimator_name: str = "the model", first_column_number: int = 0
    ) -> None:
        self._estimator_name, self.first_column_number = estimator_name, first_column_number
        self.names: list[str] | None = None
        self._labels: list[str] = []  # the names, or the default labels "0", "1", ... of a frame
        self._source: Any = None  # the DataFrame or the records, which have the column types
        # Evidence of the decimal mark from outside the table, such as its file's separator.
        self.decimal_hint: str | None = getattr(X, "attrs", {}).get("decimal")
        self._index_level_count = 0  # the number of last columns that come from a named index
        if (records := get_records(X)) is not None and len(records) == 1:
            # A DataFrame of one row would cost more than its prediction.
            self._source, X = records, np.fromiter(records[0].values(), object)[None]
            self._set_labels(list(records[0]))
        elif isinstance(frame := _wrap_text_column(to_frame_if_tabular(X)), pd.DataFrame):
            if isinstance(X, pd.DataFrame) and frame is not X:
                self._index_level_count = frame.shape[1] - X.shape[1]
            self._source = frame
            self._set_labels(frame.columns.tolist())
            X = frame.to_numpy(object) if len(frame) <= _MAX_CONVERTED_ROWS else frame
        elif sparse.issparse(X):
            require_feature_limit(X.shape[-1])
            X = sparse.csr_array(X)
            X.check_format(full_check=True)
        else:
            X = np.asarray(to_host(frame))
        if X.ndim != 2:
            raise ValueError(
                f"Expected a 2D table, but X has shape {X.shape}. Reshape your data to one row "
                "per sample."
            )
        if not all(X.shape):
            empty_axis = "feature(s)" if X.shape[0] else "sample(s)"
            raise ValueError(
                f"X has 0 {empty_axis} (shape={X.shape}) while a minimum of 1 is required."
            )
        if getattr(X, "dtype", np.dtype(float)).kind == "c":
            raise ValueError("Complex data not supported")
        self.cells: Any = X
        self.n_rows, self.n_columns = X.shape
        # Maps a column index of the training table to this table, if their layouts differ.
        self._index_map: dict[int, int] | None = None

    def _set_labels(self, labels: list[Any]) -> None:
        self._labels = [label if type(label) is str else format_label(label) for label in labels]
        self.names = None if labels == list(range(len(labels))) else self._labels

    @property
    def is_wide_and_sparse(self) -> bool:
        return sparse.issparse(self.cells) and (
            self.n_columns > MAX_DENSIFIED_COLUMNS
            or self.n_rows * self.n_columns > MAX_DENSIFIED_CELLS
        )

    def format_column_label(self, column: int) -> str:
        """Return the column's quoted name or its number, for messages."""
        return (
            self.get_column_name(column)
            if self.names is None
            else repr(self.get_column_name(column))
        )

    def get_column_name(self, column: int) -> str:
        if self.names is None:
            return str(column + self.first_column_number)
        return self.names[self._map_index(column)]

    def get_column_index(self, name: Any, parameter: str) -> int:
        """Return the index of the column with this name or, if unnamed, with this number."""
        names = [self.get_column_name(column) for column in range(self.n_columns)]
        if (index := find_column(names, format_label(name))) is None:
            raise ValueError(
                f"{parameter} names the column {name!r}, which does not exist. The columns are "
                f"{names[:_MAX_LISTED_NAMES]}{' and more' * (len(names) > _MAX_LISTED_NAMES)}."
            )
        return index

    def take_rows(self, rows: Array) -> "Table":
        is_frame = isinstance(self.cells, pd.DataFrame)
        subset = Table(
            self.cells.iloc[rows].reset_index(drop=True) if is_frame else self.cells[rows]
        )
        subset.names, subset.first_column_number = self.names, self.first_column_number
        subset._labels, subset._source = self._labels, self._source
        subset.decimal_hint = self.decimal_hint
        return subset

    def align_columns(
        self, names: Sequence[str] | None, n_columns: int, used_columns: Sequence[int]
    ) -> None:
        """Make the indices in `used_columns` refer to the training table with these `names`."""
        if names is not None and self.names == names:
            return
        labels = self._labels[: self.n_columns - self._index_level_count]
        if names is None and len(labels) == n_columns:
            numbers = list(map(str, range(n_columns)))
            names = numbers if self.names and set(numbers) == set(labels) else None
        if names is not None and (self.names is not None or set(names) <= set(labels)):
            required = [names[column] for column in used_columns]
            indices = require_columns(self._labels, required, reserved=names)
            self._index_map = dict(zip(used_columns, indices, strict=True))
        elif n_columns not in (self.n_columns, self.n_columns - self._index_level_count):
            raise ValueError(
                f"X has {self.n_columns} features, but {self._estimator_name} is expecting "
                f"{n_columns} features as input."
            )

    @lazy_property
    def _series(self) -> list[pd.Series]:
        """The columns of a DataFrame. Indexing it for each access would dominate a wide table."""
        frame = self.cells.copy(deep=False)
        frame.attrs = {}  # pandas would copy them for each column
        return [series for _, series in frame.items()]

    def get_strings(self, column: int) -> pa.ChunkedArray | None:
        """Return the cells without a copy, or None unless they are stored as Arrow strings."""
        if not isinstance(self.cells, pd.DataFrame):
            return None
        cells = self._series[self._map_index(column)].array
        if isinstance(cells, pd.arrays.ArrowExtensionArray):
            arrow_cells = cells.__arrow_array__()
            return arrow_cells if arrow_cells.type in (pa.string(), pa.large_string()) else None
        return None

    def replace_columns(self, replacements: dict[int, Array]) -> "Table":
        """Return a shallow copy with other values in some columns. An array is left unchanged."""
        if not replacements or not isinstance(self.cells, pd.DataFrame):
            return self
        columns = {index: series.array for index, series in enumerate(self._series)}
        columns |= {self._map_index(column): values for column, values in replacements.items()}
        table = copy.copy(self)
        table.cells = table._source = pd.DataFrame(columns)
        for name in "_dtypes", "_series":
            vars(table).pop(name, None)
        return table

    def get_column(self, column: int) -> Array:
        index = self._map_index(column)
        if not isinstance(self.cells, pd.DataFrame):
            return self._densify_cells()[:, index]
        series = self._series[index]
        if series.dtype.kind == "M" and not isinstance(series.dtype, np.dtype):
            return pa.array(series).to_numpy(zero_copy_only=False)  # in UTC
        if series.dtype.kind == "m":
            return series.dt.total_seconds().to_numpy()
        return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.to_numpy(object)

    def is_categorical(self, column: int) -> bool:
        if isinstance(dtype := self._get_dtype(column), pd.ArrowDtype):
            return pa.types.is_dictionary(dtype.pyarrow_dtype)
        return isinstance(dtype, pd.CategoricalDtype)

    def is_duration(self, column: int) -> bool:
        """Whether `column` has a timedelta dtype, in which case its values are in seconds."""
        return self._get_dtype(column).kind == "m"

    @lazy_property
    def _dtypes(self) -> list[Any]:
        frame = self.cells if isinstance(self.cells, pd.DataFrame) else self._source
        return to_frame_if_tabular(frame).dtypes.tolist()

    def _get_dtype(self, column: int) -> Any:
        return self.cells.dtype if self._source is None else self._dtypes[self._map_index(column)]

    def get_numeric_block(self, columns: Array) -> Array | None:
        """Return a float64 copy of `columns`, or None if any of their cells needs parsing."""
        indices = (
            columns
            if self._index_map is None
            else [self._index_map[column] for column in columns.tolist()]
        )
        if isinstance(self.cells, pd.DataFrame):
            if not all(self._dtypes[index].kind in "fiub" for index in indices):
                return None
            return self.cells.iloc[:, indices].to_numpy(np.float64, copy=True, na_value=np.nan)
        block = self._densify_cells()[:, indices]
        if block.dtype.kind in "fiub" or all(type(cell) in (float, int) for cell in block.flat):
            return block.astype(np.float64, order="C", copy=False)
        return None

    def to_csr(self) -> Matrix:
        return sparse.csr_array(self.cells, dtype=np.float64)

    def _map_index(self, column: int) -> int:
        return column if self._index_map is None else self._index_map[column]

    def _densify_cells(self) -> Array:
        if sparse.issparse(self.cells):
            self.cells = self.cells.toarray()
        return self.cells
