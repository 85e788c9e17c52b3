"""Embeddings: cells that are lists of numbers, all of one length."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells
from widemargin.tables.column_types.base import (
    MIXED_TABLE_NORM,
    ColumnType,
    FitOptions,
    FitResult,
    ParsedColumn,
)
from widemargin.tables.drift_detection import MISSING, DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import TrainingColumn, is_mostly_true

if TYPE_CHECKING:
    from widemargin.formats.exporters.onnx_columns import ColumnInput


@dataclasses.dataclass
class EmbeddingColumn(ColumnType):
    """All elements share one scale, which preserves distances. A missing element gets the mean."""

    type_name = "embedding"

    length: int
    center: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    scale: float = 1.0

    def __post_init__(self) -> None:
        if len(self.center) not in (0, self.length):
            raise ValueError("The model's embedding length and center do not agree.")

    @classmethod
    def infer(cls, column: TrainingColumn) -> Self | None:
        has_collections = any(
            isinstance(cell, list | np.ndarray | dict | set) for cell in column.sample
        )
        if not (has_collections or column.is_requested) and not is_mostly_true(
            lambda cell: _parse_vector(cell) is not None, column.sample
        ):
            return None
        vectors = [_parse_vector(cell) for cell in column.sample]
        lengths = {
            0 if vector is None else len(vector)
            for vector in vectors
            if vector is None or len(vector)
        }
        if len(lengths) == 1 and 0 not in lengths:
            return cls(column.index, lengths.pop())
        if not (has_collections or column.is_requested):
            return None
        raise TypeError(
            f"Column {column.table.format_column_label(column.index)} must hold one value per "
            "cell, or lists of numbers of one length, not other collections. Flatten the column, "
            "or drop it."
        )

    def parse_cell(self, cell: Any) -> Array | None:
        """Return NaNs if `cell` is missing or an empty list, and None if it is unparsable."""
        if (vector := _parse_vector(cell)) is not None and len(vector):
            return vector if len(vector) == self.length and not np.isinf(vector).any() else None
        is_missing = vector is not None or not cells.normalize_cell_text(cell)
        return np.full(self.length, np.nan) if is_missing else None

    def parse_column(self, table: Table, drift: DriftReport | None = None) -> ParsedColumn:
        values, rows = np.full((table.n_rows, self.length), np.nan), []
        for row, vector in enumerate(map(self.parse_cell, table.get_column(self.column))):
            if vector is None:
                rows.append(row)
            else:
                values[row] = vector
        if drift and rows:
            drift.record_unparsable(table, self.column, np.array(rows), self.describe_format())
        return ParsedColumn(values, np.array(rows, np.intp))

    def compute_sort_keys(self, table: Table) -> Array:
        weights = np.random.default_rng(0).normal(size=self.length)
        return np.nansum(self.parse_column(table).values * weights, axis=1)

    def fit(self, table: Table, options: FitOptions) -> FitResult:
        values = np.ma.masked_invalid(self.parse_column(table).values, copy=False)
        if not (norm := float(np.sqrt(values.var(axis=0).filled(0).sum()))):
            return ColumnReason.CONSTANT
        center, scale = values.mean(axis=0).filled(0), norm / MIXED_TABLE_NORM
        if not options.scale:
            center, scale = np.zeros(self.length), 1.0
        scaling = "centred and scaled as a whole" if options.scale else "left as it is"
        return dataclasses.replace(
            self, center=center, scale=scale
        ), f"{self.describe_format()}, {scaling}"

    def describe_format(self) -> str:
        return f"list of {self.length:,} numbers"

    @property
    def feature_count(self) -> int:
        return len(self.center)

    def encode(self, table: Table, drift: DriftReport) -> Array:
        values = self.parse_column(table, drift).values
        drift.record_anomaly(MISSING, [self.column], np.asarray(np.isnan(values).all(axis=1)))
        values -= self.center
        values /= self.scale
        return np.nan_to_num(values, copy=False)

    @property
    def onnx_kind(self) -> str:
        return "embedding"

    @property
    def onnx_width(self) -> int:
        return self.length

    def add_onnx_features(self, source: "ColumnInput") -> str:
        op = source.op
        X = op(
            "Div", op("Sub", source.add_numbers(), self.center), np.full(self.length, self.scale)
        )
        return op("Where", op("IsNaN", X), 0.0, X)


def _parse_vector(cell: Any) -> Array | None:
    """Parse a sequence of numbers, or its text in brackets, as a CSV file holds it."""
    if isinstance(cell, str) and (match := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL)):
        cell = match[1].replace(",", " ").split()
    if not isinstance(cell, list | tuple | np.ndarray):
        return None
    try:
        vector = np.asarray(cell, np.float64)
    except (TypeError, ValueError):
        return None
    return vector if vector.ndim == 1 else None
