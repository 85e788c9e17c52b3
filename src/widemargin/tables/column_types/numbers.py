"""Numbers, and codes: numbers that are also categories. `NumericEncoder` scales them jointly."""

import collections
import contextlib
import dataclasses
import math
import re
import unicodedata
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.tables import cells
from widemargin.tables.column_types.base import (
    ColumnType,
    DroppedColumn,
    FitOptions,
    FitResult,
    ParsedColumn,
    ScalarColumn,
)
from widemargin.tables.column_types.categories import CategoryColumn
from widemargin.tables.decimal_marks import infer_decimal_mark
from widemargin.tables.drift_detection import DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import (
    MIN_PARSED_FRACTION,
    TrainingColumn,
    apply_to_column,
    take_cells,
)

if TYPE_CHECKING:
    from widemargin.formats.exporters.onnx_columns import ColumnInput

# Up to this many distinct values that mix units, or numbers and texts, are categories or codes.
# Examples are "1 month" beside "2 years", and 4 beside "f".
MAX_MIXED_VALUES = 20
_EMPTY_STRING = pa.scalar("")  # converting it per call would cost more than a short column
_MAGNITUDES = {"k": 1000, "K": 1000, "m": 10**6, "M": 10**6, "bn": 10**9}


@dataclasses.dataclass
class NumberColumn(ScalarColumn):
    type_name = "number"

    decimal_mark: str = "."
    units: dict[str, float] = dataclasses.field(default_factory=dict)  # the factor of each unit
    is_boolean: bool = False  # whether yes and no are 1 and 0

    @classmethod
    def infer(cls, column: TrainingColumn) -> ColumnType | None:
        options, table = column.options, column.table
        decimal_mark = options.get("decimal") or infer_decimal_mark(column)
        units = options["unit"] if "unit" in options else infer_units(column)
        units = {units: 1.0} if isinstance(units, str) else dict(units)
        number = cls(column.index, decimal_mark, units, is_strict="decimal" in options)
        values, unparsable_rows = number.parse_column_strictly(table)
        present = values[~np.isnan(values)]
        number.is_boolean = bool(((present == 0) | (present == 1)).all())
        if column.is_requested:
            if column.scale and np.isnan(number.parse_column(table).values).all():
                raise ValueError(
                    f"Column {table.format_column_label(column.index)} holds no numbers."
                )
            return number
        if not len(present) and not len(unparsable_rows):
            return DroppedColumn(column.index, ColumnReason.EMPTY)
        if len(present) <= len(unparsable_rows):
            # One marker, such as "None", may fill most rows of a sparse measurement.
            parsed_count = sum(number.parse_strictly(cell) is not None for cell in column.sample)
            if parsed_count <= max(MAX_MIXED_VALUES, len(column.sample) / 2):
                return None
        if not column.scale:
            return dataclasses.replace(number, is_declared=True)
        return number.make_code() if _holds_codes(column, present, unparsable_rows) else number

    def make_code(self) -> "CodeColumn":
        return CodeColumn(self.column, self.decimal_mark, self.units, is_strict=True)

    def parse_strictly(self, cell: Any) -> float | None:
        if self.units and isinstance(cell, str):
            text = cells.normalize_cell_text(cell)
            for unit, factor in self.units.items():
                if text.endswith(unit) or text.removeprefix("-").startswith(unit):
                    digits = text.replace(unit, "", 1)
                    if (number := cells.parse_cell_number(digits, self.decimal_mark)) is not None:
                        return number * factor
        number = cells.parse_cell_number(cell, self.decimal_mark)
        if number is None and self.is_boolean:
            return cells.BOOLEAN_VALUES.get(cells.normalize_category(cell))
        return number

    def parse_strings(self, strings: Any) -> Array:
        mark, separator = self.decimal_mark, cells.THOUSANDS_SEPARATORS[self.decimal_mark]
        if mark == ".":
            with contextlib.suppress(pa.ArrowInvalid):
                return _cast_to_floats(strings, pc.not_equal(strings, _EMPTY_STRING))
        integer = rf"(\d+|[1-9]\d{{0,2}}([{separator}]\d{{3}})+)"
        # A currency symbol is ignored, unless it is a unit with its own factor.
        padding = " \N{NO-BREAK SPACE}" + "$€£¥" * (not self.units)
        pattern = rf"^ *[{padding}]?-?{integer}([{mark}]\d+)?[ \xa0]?[{padding}]? *$"
        is_plain = pc.match_substring_regex(strings, pattern)
        strings = pc.utf8_trim(strings, padding)
        strings = pc.replace_substring(pc.replace_substring(strings, separator, ""), mark, ".")
        return _cast_to_floats(strings, is_plain)

    def make_opposite(self) -> Self:
        return dataclasses.replace(self, decimal_mark=cells.THOUSANDS_SEPARATORS[self.decimal_mark])

    def fit(self, table: Table, options: FitOptions) -> FitResult:
        values = self.parse_column(table).values
        if np.isnan(values).all():
            return ColumnReason.EMPTY
        if values.min() == values.max() and options.scale and not options.for_outliers:
            return ColumnReason.CONSTANT
        return self, ""

    def describe_format(self) -> str:
        units = f" in {', '.join(self.units)}" * bool(self.units)
        return f"number{units}" + " with a decimal comma" * (self.decimal_mark == ",")

    def get_options(self) -> dict[str, Any]:
        return {"type": "number", "decimal": self.decimal_mark, "unit": self.units}

    def override_options(self, options: dict[str, Any]) -> Self:
        if "decimal" not in options:
            return self
        return dataclasses.replace(self, decimal_mark=options["decimal"], is_strict=True)

    @property
    def onnx_kind(self) -> str:
        return "number"

    def add_onnx_numbers(self, source: "ColumnInput") -> str:
        """Return the float64 input of the shared `NumericEncoder`."""
        return source.add_numbers()


@dataclasses.dataclass
class CodeColumn(NumberColumn):
    """Encoded both as a number and as a category. A text that is a known category is no error."""

    type_name = "code"

    categories: CategoryColumn = dataclasses.field(default_factory=lambda: CategoryColumn(0))

    def _get_name(self, cell: Any) -> str:
        """Name a number by its value, whatever its format, unless float64 rounds it."""
        number = None if str(cell).strip().isalpha() else self.parse_strictly(cell)
        return cells.normalize_category(
            number if number is not None and math.ulp(number) < 1 else cell
        )

    def _find_index(self, cell: Any) -> int:
        return self.categories.find_index(self._get_name(cell))

    def parse_column(self, table: Table, drift: DriftReport | None = None) -> ParsedColumn:
        rows = (parsed := self.parse_column_strictly(table)).unparsable_rows
        if drift and len(rows):
            rows = rows[
                cells.apply_to_distinct(self._find_index, take_cells(table, self.column, rows)) < 0
            ]
            if len(rows):
                drift.record_unparsable(table, self.column, rows, "number or known code")
        return parsed

    def fit(self, table: Table, options: FitOptions) -> FitResult:
        if isinstance(result := super().fit(table, options), ColumnReason):
            return result
        names = apply_to_column(self._get_name, table, self.column)
        fitted = CategoryColumn(self.column).fit_names(names, options)
        if isinstance(fitted, ColumnReason):
            return NumberColumn(self.column, self.decimal_mark, self.units), ""
        return dataclasses.replace(self, categories=fitted[0]), f"; also {fitted[1]}"

    @property
    def feature_count(self) -> int:
        return self.categories.feature_count

    def encode(self, table: Table, drift: DriftReport) -> Matrix:
        return self.categories.encode_indices(
            apply_to_column(self._find_index, table, self.column), drift
        )

    @property
    def onnx_kind(self) -> str:
        return self.categories.onnx_kind

    def add_onnx_numbers(self, source: "ColumnInput") -> str:
        if self.onnx_kind == "number":
            return source.add_numbers()
        if self.units or self.decimal_mark != ".":
            raise ValueError(
                f"it mixes texts with a {self.describe_format()}. Declare it as a number or a "
                "category in columns, and fit again."
            )
        numbers = np.array(list(map(self.parse_strictly, self.categories.categories)), np.float64)
        return source.add_parsed_numbers(self.categories.add_onnx_matches(source), numbers)

    def add_onnx_features(self, source: "ColumnInput") -> str:
        return self.categories.add_onnx_features(source)


def infer_units(column: TrainingColumn) -> dict[str, float]:
    """Return the unit of most cells, as in "39.1 mm". Raise if the cells have different units."""
    counts = collections.Counter(unit for _, unit in column.split_texts if unit)
    units, unit_count, text_count = sorted(counts), counts.total(), len(column.texts)
    if not units or {"a", "b"} <= set(map(str.lower, units)):  # 12a and 12b are an enumeration
        return {}
    numbers = [text for group in column.numbers_by_decimal_mark.values() for text in group]
    # Beside 1.2k, 41% or "5 DR", a plain number may or may not have that unit.
    plain_count = sum(bool(re.fullmatch(r"[-+0.,]*[1-9][\d.,]*", text)) for text in numbers)
    has_plain_numbers = plain_count > 0 and len(numbers) > MIN_PARSED_FRACTION * text_count
    is_frequent = min(plain_count, unit_count) > (1 - MIN_PARSED_FRACTION) * text_count
    is_currency = len(units) == 1 and unicodedata.category(units[0][-1]) == "Sc"
    if (
        has_plain_numbers
        and not is_currency
        and (counts.keys() & _MAGNITUDES or (is_frequent and len(units) < 3))
    ):
        cause = f"mixes plain numbers with the units {units}"
    elif unit_count < 3 or len(units) > 3 or (2 * unit_count <= text_count and not is_currency):
        return {}
    elif len(units) == 1:
        needs_no_unit = cells.parse_cell_number(f"1{units[0]}") is not None
        return {} if needs_no_unit else {units[0]: _MAGNITUDES["k"] if units == ["k"] else 1}
    else:
        cause = f"mixes the units {units}"
    if text_count <= MAX_MIXED_VALUES and not column.is_requested:
        return {}
    factors = {unit: _MAGNITUDES.get(unit, 1) for unit in units}
    flag = "--unit COL=" + ",".join(f"{unit}:{factor}" for unit, factor in factors.items())
    raise column.make_error(f"{cause}, whose factors are unknown", {"unit": factors}, flag)


def _holds_codes(column: TrainingColumn, numbers: Array, unparsable_rows: Array) -> bool:
    if len(unparsable_rows):
        # Recurring texts among numbers, such as "<5" and "refused", are informative categories.
        texts = take_cells(column.table, column.index, unparsable_rows)
        distinct_count = len(set(cells.apply_to_distinct(cells.normalize_category, texts)))
        if len(column.sample) <= MAX_MIXED_VALUES or 10 * distinct_count <= len(texts):
            return True
    is_zero_padded = any(re.match(r"0\d", text) for text in column.texts)
    return is_zero_padded and bool((numbers == numbers.round()).all())


def _cast_to_floats(strings: Any, mask: Any) -> Array:
    floats = (strings if pc.all(mask).as_py() else pc.if_else(mask, strings, None)).cast(
        pa.float64()
    )
    return np.array(floats.to_numpy(zero_copy_only=False))
