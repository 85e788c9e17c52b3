"""Durations, which are numbers of seconds."""

import dataclasses
import datetime
import re
from typing import Any, Self

import isodate
import pandas as pd

from widemargin.tables import cells
from widemargin.tables.column_types.dates import PERIODS
from widemargin.tables.column_types.numbers import NumberColumn, infer_units
from widemargin.tables.timestamps import MAX_TEXT_LENGTH, SECONDS_PER_DAY
from widemargin.tables.training_column import TrainingColumn, is_mostly_true

HOURS_MINUTES, MINUTES_SECONDS = "%H:%M", "%M:%S"
# Cells such as 0:03:20 are times of day if they span this many hours within one day.
MIN_CLOCK_HOURS = 6
# The days precede a period in .NET, and a hyphen in Slurm.
_CLOCK = re.compile(r"(-?)(?:(\d+)[.-](?=.*:.*:))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
# The texts that pandas may parse. Unfiltered, it accepts "10-14", "3M" and "9:30 PM", and in some
# versions "12a".
_TERMS = re.compile(r"-?([\d.]+ ?(?:[wdhms]|us|ns)[a-z]*,? ?)+(\+?\d+:\d\d[\d:.]*)?")
_UNIT_ALIASES = {"week": "W", "weeks": "W", "w": "W", "d": "D"}
_UNIT_ALIASES |= {"hrs": "h", "mins": "min", "secs": "s"}


@dataclasses.dataclass
class DurationColumn(NumberColumn):
    type_name = "duration"

    clock_format: str = HOURS_MINUTES  # the meaning of two fields, as in 12:30

    @classmethod
    def infer(cls, column: TrainingColumn) -> Self | None:
        # Beside 1:00:00, the cell 59:59 omits the hours.
        has_hours = {text.count(":") for text in column.texts} >= {1, 2}
        clock_format = column.options.get("format") or (
            MINUTES_SECONDS if has_hours else HOURS_MINUTES
        )
        duration = cls(column.index, clock_format=clock_format)
        if column.dtype_kind == "m" or column.options.get("type") == cls.type_name:
            return duration
        if not is_mostly_true(duration._is_duration, column.sample):
            return None
        units = {unit for number, unit in column.split_texts if unit or not number.isdigit()}
        if len(units) == 1 and infer_units(column):
            return None  # "5 min" is a number with a unit
        times = [cls(column.index).parse_strictly(cell) or 0 for cell in column.sample]
        is_time_of_day = max(times) - min(times) >= MIN_CLOCK_HOURS * 3600 and (
            max(times) <= SECONDS_PER_DAY and is_mostly_true(_is_clock, column.sample)
        )
        return None if is_time_of_day and not column.is_requested else duration

    def _is_duration(self, cell: Any) -> bool:
        is_number = cells.parse_cell_number(cell) is not None
        return (
            isinstance(cell, datetime.timedelta)
            if is_number
            else self.parse_strictly(cell) is not None
        )

    def parse_strictly(self, cell: Any) -> float | None:
        if (number := super().parse_strictly(cell)) is not None:
            return number
        if len(text := cells.normalize_cell_text(cell)) > MAX_TEXT_LENGTH:
            return None
        if clock := _CLOCK.fullmatch(text):
            sign, days, first, second, third, fraction = clock.groups("")
            seconds = 60 * int(first) + int(second)
            if third or not (fraction or self.clock_format == MINUTES_SECONDS):
                seconds = 60 * seconds + int(third or 0)
            seconds += SECONDS_PER_DAY * int(days or 0)
            return float(f"{sign}{seconds}{fraction.replace(',', '.')}")
        try:
            if re.match(r"-?PT?\d", text):
                return _parse_iso_duration(text)
            if not _TERMS.fullmatch(text):
                return None
            text = re.sub("[a-z]+", lambda unit: _UNIT_ALIASES.get(unit[0], unit[0]), text)
            return pd.Timedelta(text + ":00" * (text.count(":") == 1)).total_seconds()
        except (ValueError, ArithmeticError):
            return None

    def describe_format(self) -> str:
        return "number in seconds" + " from m:ss" * (self.clock_format == MINUTES_SECONDS)

    def get_options(self) -> dict[str, Any]:
        return {"type": self.type_name, "format": self.clock_format}


def _is_clock(cell: Any) -> bool:
    return not isinstance(cell, datetime.timedelta) and _CLOCK.fullmatch(str(cell)) is not None


def _parse_iso_duration(text: str) -> float:
    """Years and months have their mean lengths."""
    duration = isodate.parse_duration(text, as_timedelta_if_possible=False)
    years = float(duration.years + duration.months / 12)
    return duration.tdelta.total_seconds() + years * PERIODS["year"] * SECONDS_PER_DAY
