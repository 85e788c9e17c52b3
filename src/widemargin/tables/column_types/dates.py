"""Dates and times of day, as days since 1970 in UTC, or since midnight."""

import contextlib
import dataclasses
import datetime
import functools
import math
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells, timestamps
from widemargin.tables.column_types.base import FitOptions, FitResult, ScalarColumn
from widemargin.tables.drift_detection import MISSING, DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.timestamps import SECONDS_PER_DAY
from widemargin.tables.training_column import (
    MIN_PARSED_FRACTION,
    TrainingColumn,
    is_mostly_true,
    sample_distinct_cells,
)

if TYPE_CHECKING:
    from widemargin.formats.exporters.onnx_columns import ColumnInput

# The periods of the cyclic features, in days. Each has phase 0 at 1970-01-01.
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
# A date this far from 1970, such as 9999-12-31, is a sentinel for "never", and counts as missing.
MAX_DAYS = 365_000
# For outlier detection, a period is encoded only if the data span this many cycles of it.
MIN_CYCLES = 2


@dataclasses.dataclass
class DateColumn(ScalarColumn):
    """Encodes the standardized time, and its sine and cosine for each period; zeros if missing."""

    type_name = "date"

    date_format: str | None = None  # for strptime; a cell in another format is parsed without it
    day_first: bool | None = None  # None if no training cell showed the order of day and month
    is_time_of_day: bool = False
    center: float = 0.0
    scale: float | None = None  # None omits the elapsed time feature
    periods: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def infer(cls, column: TrainingColumn) -> Self | None:
        options, table, sample = column.options, column.table, column.sample
        if column.dtype_kind == "M":
            return cls(column.index)
        date_format = options.get("format") or _find_known_format(column)
        if not (column.is_requested or date_format):
            if column.dtype_kind in "fiu" and timestamps.has_year_prefix(
                table.get_column(column.index)
            ):
                sample = sample_distinct_cells(table, column.index)
            if not is_mostly_true(lambda cell: timestamps.is_timestamp(cell, column.scale), sample):
                return None
        date = cls(column.index, date_format, options.get("day_first"))
        date.is_strict = date.day_first is not None
        if date.date_format:
            date.is_time_of_day = not any(f"%{field}" in date.date_format for field in "YyGcx")
            date.is_time_of_day &= any(f"%{field}" in date.date_format for field in "HI")
        else:
            date.is_time_of_day = 2 * sum(map(timestamps.is_time_of_day, sample)) > len(sample)
            date.day_first = date.day_first if date.is_strict else _infer_day_first(column)
            date.date_format = date._infer_format(column.texts)
        if column.is_requested and np.isnan(date.parse_column(table).values).all():
            raise ValueError(
                f"Column {table.format_column_label(column.index)} holds no dates or times, but "
                f"cells such as {table.get_column(column.index)[0]!r}."
            )
        return date

    def _infer_format(self, texts: list[str]) -> str | None:
        """Return a strptime format that most `texts` have, and that changes no value."""
        with warnings.catch_warnings(action="ignore"):
            date_format = guess_datetime_format(texts[0], bool(self.day_first)) if texts else None
        # The zone names of %Z depend on the machine, and ISO 8601 has a faster parser.
        if not date_format or "%Z" in date_format or timestamps.ISO_DATE.match(texts[0]):
            return None
        formatted = {text: timestamps.parse_formatted(text, date_format) for text in texts}
        with contextlib.suppress(cells.AmbiguousCellError):
            if is_mostly_true(formatted.get, texts) and all(
                days in (None, self.parse_strictly(text)) for text, days in formatted.items()
            ):
                return date_format
        return None

    def parse_strictly(self, cell: Any) -> float | None:
        if isinstance(cell, datetime.datetime) and cell == cell:  # NaT is unequal to itself
            days: float | None = timestamps.count_days(cell)
        elif not (text := timestamps.convert_to_text(cell)):
            return math.nan
        else:
            days = timestamps.parse_formatted(text, self.date_format) if self.date_format else None
            if days is None:
                days = timestamps.parse_timestamp(text, self.day_first, self.is_time_of_day)
        if days is None or abs(days) >= MAX_DAYS:
            return None if days is None else math.nan
        return days % 1 if self.is_time_of_day else days

    def parse_array(self, values: Array) -> Array | None:
        if values.dtype.kind != "M":
            return None
        days = (
            (values.astype("M8[us]") - np.datetime64(0, "us"))
            / np.timedelta64(1, "s")
            / SECONDS_PER_DAY
        )
        return np.where(abs(days) < MAX_DAYS, days % 1 if self.is_time_of_day else days, np.nan)

    def parse_strings(self, strings: Any) -> Array:
        if self.date_format is None:
            pattern = r"^[12]\d{3}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?Z?)?$"
            is_iso = pc.match_substring_regex(strings, pattern)
            with contextlib.suppress(pa.ArrowInvalid):
                parsed = pc.if_else(is_iso, pc.ascii_rtrim(strings, "Z"), None).cast(
                    pa.timestamp("us")
                )
                return np.array(self.parse_array(parsed.to_numpy(zero_copy_only=False)))
        return super().parse_strings(strings)

    def make_opposite(self) -> Self | None:
        if self.day_first is None:
            return None
        return dataclasses.replace(self, date_format=None, day_first=not self.day_first)

    def fit(self, table: Table, options: FitOptions) -> FitResult:
        days = self.parse_column(table).values
        missing_count, days = int(np.isnan(days).sum()), days[~np.isnan(days)]
        if not len(days) or not (span := np.ptp(days)):
            return ColumnReason.CONSTANT
        min_cycles = MIN_CYCLES if options.for_outliers else 1
        periods = {
            name: period
            for name, period in PERIODS.items()
            if (span > min_cycles * period or (self.is_time_of_day and name == "day"))
            and np.ptp(np.exp(2j * np.pi * days / period).real) > 0.1
        }
        has_elapsed_time = self.is_time_of_day or not options.for_outliers
        parts = ["elapsed time"] * has_elapsed_time
        parts += [f"time of {', '.join(periods)}"] * bool(periods)
        if not parts:
            return ColumnReason.ELAPSED_TIME
        description = self.describe_format() + f", as {' and '.join(parts)}" * (
            not self.is_time_of_day
        )
        fitted = dataclasses.replace(
            self,
            center=float(days.mean()),
            scale=float(days.std()) if has_elapsed_time else None,
            periods=list(periods.values()),
        )
        return fitted, description + f"; {missing_count:,} missing" * (missing_count > 0)

    def describe_format(self) -> str:
        order = {None: "", True: " with the day first", False: " with the month first"}
        details = (
            f" in the format {self.date_format}" if self.date_format else order[self.day_first]
        )
        return ("time of day" if self.is_time_of_day else "date") + details

    def get_options(self) -> dict[str, Any]:
        options = {"type": self.type_name, "format": self.date_format, "day_first": self.day_first}
        return {name: value for name, value in options.items() if value is not None}

    def override_options(self, options: dict[str, Any]) -> Self:
        if (day_first := options.get("day_first")) is None:
            return self
        date_format = self.date_format if self.day_first in (None, day_first) else None
        return dataclasses.replace(
            self, date_format=date_format, day_first=day_first, is_strict=True
        )

    @property
    def feature_count(self) -> int:
        return (self.scale is not None) + 2 * len(self.periods)

    def encode(self, table: Table, drift: DriftReport) -> Array:
        days = self.parse_column(table, drift).values[:, None]
        angles = days * (2 * math.pi / np.array(self.periods))
        elapsed = [] if self.scale is None else [(days - self.center) / self.scale]
        block = np.hstack([*elapsed, np.sin(angles), np.cos(angles)])
        block[is_missing := np.isnan(days[:, 0])] = 0
        drift.record_anomaly(MISSING, [self.column], is_missing)
        return block

    @property
    def onnx_kind(self) -> str:
        return "seconds"

    def add_onnx_features(self, source: "ColumnInput") -> str:
        op = source.op
        days = op("Div", source.add_numbers(), float(SECONDS_PER_DAY))
        is_present = op("Less", op("Abs", days), float(MAX_DAYS))
        if self.is_time_of_day:
            days = op("Mod", op("Add", op("Mod", days, 1.0, fmod=1), 1.0), 1.0, fmod=1)
        blocks = [] if self.scale is None else [op("Div", op("Sub", days, self.center), self.scale)]
        if self.periods:  # ONNX Runtime has no float64 Cos
            angles = op("Mul", days, 2 * math.pi / np.array(self.periods))
            blocks += [op("Sin", angles), op("Sin", op("Add", angles, math.pi / 2))]
        return op("Where", is_present, op("Concat", *blocks, axis=1), 0.0)


def _find_known_format(column: TrainingColumn) -> str | None:
    if not (texts := column.texts) or column.numbers_by_decimal_mark:
        return None
    for date_format in timestamps.KNOWN_FORMATS:
        if is_mostly_true(
            functools.partial(timestamps.parse_formatted, date_format=date_format), texts
        ):
            return date_format
    return None


def _infer_day_first(column: TrainingColumn) -> bool | None:
    """Whether the day comes first in dates such as 25/12/2024; None if there are none."""
    if not any(map(timestamps.DAY_AND_MONTH.search, column.texts)):
        return None
    texts = {cell for cell in column.table.get_column(column.index) if isinstance(cell, str)}
    matches = [match for text in sorted(texts) if (match := timestamps.DAY_AND_MONTH.search(text))]
    firsts, seconds, years = np.array(
        [match.group("first", "second", "year") for match in matches], int
    ).T
    day_count, month_count = np.sum(firsts > 12), np.sum(seconds > 12)
    cause = "could have the day or the month first"
    if not month_count and years.max() <= 31 and len(set(years)) > len(set(firsts)):
        cause = "could have the year first or last"
    elif max(day_count, month_count) > MIN_PARSED_FRACTION * (day_count + month_count):
        return bool(day_count > month_count)
    elif not month_count and ("." in matches[0][0] or (firsts == seconds).all()):
        return True
    cause = f"holds dates such as {matches[0][0]!r}, which {cause}"
    raise column.make_error(cause, {"format": "%d/%m/%Y"}, "--date-format COL=%d/%m/%Y")
