"""Categories, which are one-hot encoded."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.tables import cells
from widemargin.tables.column_types.base import ColumnType, FitOptions, FitResult
from widemargin.tables.drift_detection import MISSING, UNKNOWN, DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import TrainingColumn, apply_to_column

if TYPE_CHECKING:
    from widemargin.formats.exporters.onnx_columns import ColumnInput

MAX_CATEGORIES = 2_000
# With more categories than this, the one-hot features are a sparse matrix.
MAX_DENSE_CATEGORIES = 100
# How a cell is converted to a category name. Model files store the keys.
VERBATIM, CASE_FOLDED, NORMALIZED = "verbatim", "case_folded", "normalized"
_NAME_FUNCTIONS: dict[str, Callable[[Any], str]] = {
    VERBATIM: lambda cell: (
        cell.strip() if isinstance(cell, str) else cells.normalize_cell_name(cell)
    ),
    CASE_FOLDED: lambda cell: cells.normalize_cell_name(cell).casefold(),
    NORMALIZED: cells.normalize_category,
}


@dataclasses.dataclass
class CategoryColumn(ColumnType):
    """A missing cell is the category "".

    A rare or unknown category is all zeros, unless `has_other_indicator` adds a feature for it.
    """

    type_name = "category"

    matching: str = NORMALIZED
    categories: list[str] = dataclasses.field(default_factory=list)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # other names of categories
    has_other_indicator: bool = False

    def __post_init__(self) -> None:
        if self.matching not in _NAME_FUNCTIONS:
            raise ValueError(f"The category matching {self.matching!r} is unknown.")

    @classmethod
    def infer(cls, column: TrainingColumn) -> Self:
        is_declared = column.is_requested or column.table.is_categorical(column.index)
        # Cells such as "NA" are absent from the sample.
        has_strings = is_declared and str in map(
            type, column.table.get_column(column.index).tolist()
        )
        return cls(column.index, VERBATIM if has_strings else NORMALIZED, is_declared=is_declared)

    def parse_cell(self, cell: Any) -> str:
        return _NAME_FUNCTIONS[self.matching](cell)

    def fit(self, table: Table, options: FitOptions) -> FitResult:
        return self.fit_names(self.parse_column(table).values, options)

    def fit_names(self, values: Array, options: FitOptions) -> tuple[Self, str] | ColumnReason:
        names = pd.Series(values)
        aliases = self._find_boolean_aliases(names.value_counts().index.tolist())
        counts = names.replace(aliases).value_counts().sort_index()
        if len(counts) == 1 and not options.for_outliers:
            return ColumnReason.CONSTANT
        # In a large table, a feature for a category that occurs once could only overfit.
        frequent = counts[counts >= (2 if len(names) >= 100 else 1)].nlargest(MAX_CATEGORIES)
        if not len(frequent):
            return ColumnReason.NO_REPEATED_VALUE
        categories, missing_count = sorted(frequent.index), int(counts.get("", 0))
        rare_count = len(counts) - len(categories)
        description = f"{len(counts) - (missing_count > 0):,} categories"
        description += " taken verbatim" * (self.matching == VERBATIM) + ", one-hot"
        description += f"; {rare_count:,} rare ones ignored" * (rare_count > 0)
        description += f"; {missing_count:,} missing" * (missing_count > 0)
        aliases = {alias: name for alias, name in aliases.items() if name in categories}
        fitted = dataclasses.replace(
            self, categories=categories, aliases=aliases, has_other_indicator=options.for_outliers
        )
        return fitted, description

    def _find_boolean_aliases(self, names: list[str]) -> dict[str, str]:
        """If `names` has both a true and a false value, map their other spellings to those two.

        `names` is sorted by decreasing frequency.
        """
        name_by_value = {cells.BOOLEAN_VALUES.get(name): name for name in reversed(names) if name}
        if self.matching == VERBATIM or not {0.0, 1.0} <= set(name_by_value):
            return {}
        # In a column that also has non-boolean categories, "n" and "f" may be distinct ones.
        distinct_names = set(names) if None in name_by_value else set(name_by_value.values())
        return {
            alias: name_by_value[value]
            for alias, value in cells.BOOLEAN_VALUES.items()
            if alias not in distinct_names
        }

    @lazy_property
    def _indices(self) -> dict[str, int]:
        """The feature index of each name; -2 for a missing cell that is not a category."""
        indices = {name: index for index, name in enumerate(self.categories)}
        return {"": -2} | indices | {alias: indices[name] for alias, name in self.aliases.items()}

    @lazy_property
    def _typed_indices(self) -> dict[float | None, int]:
        """A typed number or boolean has no spelling, so it matches verbatim names by value."""
        return {cells.parse_cell_number(name): index for index, name in enumerate(self.categories)}

    def find_index(self, cell: Any) -> int:
        """Return the index of the cell's feature, which is negative if it has none."""
        index = self._indices.get(self.parse_cell(cell), -1)
        if index == -1 and self.matching == VERBATIM and isinstance(cell, int | float):
            return self._typed_indices.get(cell, -1)
        return index

    @property
    def feature_count(self) -> int:
        return len(self.categories) + self.has_other_indicator

    def encode(self, table: Table, drift: DriftReport) -> Matrix:
        return self.encode_indices(apply_to_column(self.find_index, table, self.column), drift)

    def encode_indices(self, indices: Array, drift: DriftReport) -> Matrix:
        indices, feature_count = indices.astype(np.intp), self.feature_count
        drift.record_anomaly(MISSING, [self.column], indices == self._indices[""])
        drift.record_anomaly(UNKNOWN, [self.column], indices == -1)
        if self.has_other_indicator:
            indices[indices < 0] = feature_count - 1
        if len(self.categories) <= MAX_DENSE_CATEGORIES:
            return (indices[:, None] == np.arange(feature_count)).astype(np.float64)
        rows = (indices >= 0).nonzero()[0]
        return sparse.csr_array(
            (np.ones(len(rows)), (rows, indices[rows])), (len(indices), feature_count)
        )

    @lazy_property
    def _numbers(self) -> Array | None:
        """The categories as numbers, or None unless a number can select each of them."""
        numbers = [
            None if name.isalpha() else cells.parse_cell_number(name) for name in self.categories
        ]
        is_numeric = list(map(self.find_index, numbers)) == list(range(len(numbers)))
        return np.array(numbers) if is_numeric and None not in numbers else None

    @property
    def onnx_kind(self) -> str:
        return "category" if self._numbers is None else "number"

    def add_onnx_matches(self, source: "ColumnInput") -> str:
        if self._numbers is None:
            return source.add_name_matches(self.categories, self.aliases, self.matching)
        return source.add_number_matches(self._numbers)

    def add_onnx_features(self, source: "ColumnInput") -> str:
        op, matches = source.op, self.add_onnx_matches(source)
        blocks = [matches]
        if self.has_other_indicator:
            blocks.append(op("Sub", 1.0, op.add_row_sums(matches, len(self.categories))))
        return op("Concat", *blocks, axis=1)
