"""The interface of a column type. An instance is one entry of a model's schema.

`infer` sets its format once, from the whole training table. `fit` returns a copy that adds the
statistics of some training rows. `parse_cell` depends only on the instance and the cell, so a row's
features never depend on its batch.
"""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.tables import cells
from widemargin.tables.drift_detection import DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import TrainingColumn, apply_to_column, take_cells

if TYPE_CHECKING:
    from widemargin.formats.exporters.onnx_columns import ColumnInput

NO_ROWS = np.empty(0, np.intp)
# The L2 norm of a text or an embedding. With unit norm, standardized columns would dominate it.
MIXED_TABLE_NORM = 2.0


class ParsedColumn(NamedTuple):
    values: Array
    unparsable_rows: Array = NO_ROWS


class FitOptions(NamedTuple):
    scale: bool
    for_outliers: bool  # keeps constant columns, because any change in one is an anomaly


# The fitted type with its description, or the reason for dropping the column.
FitResult: TypeAlias = tuple["ColumnType", str] | ColumnReason


@dataclasses.dataclass
class ColumnType(abc.ABC):
    type_name: ClassVar[str]

    column: int
    _: dataclasses.KW_ONLY
    is_declared: bool = False  # whether no evidence may change the type or drop the column
    is_requested: bool = False  # whether `columns=` names the type

    @classmethod
    @abc.abstractmethod
    def infer(cls, column: TrainingColumn) -> "ColumnType | None":
        """Return the type with its format, or None if `column` neither fits nor requests it."""

    @abc.abstractmethod
    def fit(self, table: Table, options: FitOptions) -> FitResult: ...

    @property
    def is_used(self) -> bool:
        return True

    def parse_cell(self, cell: Any) -> Any:
        return cells.normalize_category(cell)

    def parse_column(self, table: Table, drift: DriftReport | None = None) -> ParsedColumn:
        return ParsedColumn(apply_to_column(self.parse_cell, table, self.column))

    def compute_sort_keys(self, table: Table) -> Array:
        """Return a float per row that is equal for equal cells, and orders numbers and dates."""
        is_typed = take_cells(table, self.column, NO_ROWS).dtype.kind in "fiubM"
        values = table.get_column(self.column) if is_typed else self.parse_column(table).values
        return pd.factorize(values, sort=True)[0].astype(np.float64)

    def describe_format(self) -> str:
        return self.type_name

    def get_options(self) -> dict[str, Any]:
        """Return the entry of `columns=` that declares this type and format."""
        return {"type": self.type_name}

    def override_options(self, options: dict[str, Any]) -> Self:
        """Return a copy that parses by those of "decimal" and "day_first" that apply."""
        return self

    def weight_for_mixed_table(self) -> Self:
        """Return the fitted type to use if other columns have features too."""
        return self

    @property
    def feature_count(self) -> int:
        """The width of `encode`. It excludes the features of the shared `NumericEncoder`."""
        return 0

    def encode(self, table: Table, drift: DriftReport) -> Matrix:
        raise NotImplementedError(f"{type(self).__name__} has no features of its own.")

    @property
    def onnx_kind(self) -> str:
        """The kind of ONNX input, as docs/models.md lists them."""
        raise ValueError(f"A column of type {self.type_name!r} cannot be exported to ONNX.")

    @property
    def onnx_width(self) -> int:
        return 1

    def add_onnx_features(self, source: "ColumnInput") -> str:
        """Add the operators that compute `encode`, and return their output."""
        raise NotImplementedError(f"{type(self).__name__} has no features of its own.")


@dataclasses.dataclass
class DroppedColumn(ColumnType):
    type_name = "drop"

    reason: str = ColumnReason.REQUESTED

    @classmethod
    def infer(cls, column: TrainingColumn) -> Self | None:
        return cls(column.index) if column.is_requested else None

    def fit(self, table: Table, options: FitOptions) -> FitResult:
        return ColumnReason(self.reason)

    @property
    def is_used(self) -> bool:
        return False


@dataclasses.dataclass
class ScalarColumn(ColumnType):
    """A type whose cells parse to floats, with NaN for a missing cell.

    A cell that is invalid in the training convention, such as "1,5" or "25/12/2024", is parsed in
    the opposite one, unless the convention was declared.
    """

    is_strict: bool = dataclasses.field(default=False, kw_only=True)

    @abc.abstractmethod
    def parse_strictly(self, cell: Any) -> float | None:
        """Return None if `cell` is invalid in this instance's convention."""

    def parse_array(self, values: Array) -> Array | None:
        """Convert an array whose dtype needs no parsing. Return None for any other."""
        return values.astype(np.float64, copy=False) if values.dtype.kind in "fiub" else None

    def parse_strings(self, strings: Any) -> Array:
        """Vectorize `parse_strictly` for the common Arrow strings, and return NaN for the rest."""
        return np.full(len(strings), np.nan)

    def make_opposite(self) -> Self | None:
        """Return this type with the other decimal mark, or the other order of day and month."""
        return None

    def parse_cell(self, cell: Any) -> float | None:
        value = self.parse_strictly(cell)
        if value is None and not self.is_strict and (opposite := self.make_opposite()):
            return opposite.parse_strictly(cell)
        return value

    def parse_column(self, table: Table, drift: DriftReport | None = None) -> ParsedColumn:
        values, rows = self.parse_column_strictly(table)
        if len(rows) and not self.is_strict and (opposite := self.make_opposite()):
            failed_cells = take_cells(table, self.column, rows)
            values[rows] = cells.apply_to_distinct(opposite.parse_strictly, failed_cells)
            is_unparsable = np.isnan(values[rows])
            if drift and not is_unparsable.all():
                drift.opposite_cells[self.column] = failed_cells[~is_unparsable][0]
            rows = rows[is_unparsable]
        if drift and len(rows):
            drift.record_unparsable(table, self.column, rows, self.describe_format())
        return ParsedColumn(values, rows)

    def parse_column_strictly(self, table: Table) -> ParsedColumn:
        if (strings := table.get_strings(self.column)) is not None:
            rows = np.isnan(values := self.parse_strings(strings)).nonzero()[0]
            if not len(rows):
                return ParsedColumn(values)
            remaining_cells = take_cells(table, self.column, rows)
        elif (array := self.parse_array(remaining_cells := table.get_column(self.column))) is None:
            values, rows = np.empty(table.n_rows), np.arange(table.n_rows)
        else:
            return ParsedColumn(array)
        try:
            values[rows] = results = cells.apply_to_distinct(self.parse_strictly, remaining_cells)
        except cells.AmbiguousCellError as error:
            raise ValueError(
                f"In column {table.format_column_label(self.column)}, {error}"
            ) from None
        return ParsedColumn(values, rows[results == np.array(None)])

    def find_ambiguous_cell(self, table: Table) -> Any:
        """Return a cell whose value differs in the opposite convention, or None."""
        if self.is_strict or not (opposite := self.make_opposite()):
            return None
        first, second = (side.parse_column_strictly(table).values for side in (self, opposite))
        rows = ((first < second) | (first > second)).nonzero()[0]
        return take_cells(table, self.column, rows[:1])[0] if len(rows) else None

    def compute_sort_keys(self, table: Table) -> Array:
        return np.nan_to_num(self.parse_column(table).values, nan=np.finfo(float).max)
