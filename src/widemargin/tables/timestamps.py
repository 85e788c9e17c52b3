"""Parsing one text as days since 1970 in UTC, with strptime, ISO 8601 or dateutil."""

import contextlib
import datetime
import functools
import re
from typing import Any

import numpy as np
from dateutil import parser, tz

from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells
from widemargin.tables.cells import AmbiguousCellError

SECONDS_PER_DAY = 86_400
MAX_TEXT_LENGTH = 80  # a longer cell is not a date or a duration
ISO_DATE = re.compile(r"\d{4}-(\d\d-|W)\d\d")
DAY_AND_MONTH = re.compile(
    r"(?<![\d:/.-])(?P<first>\d\d?)(?P<separator>[-/.] ?| )(?P<second>\d\d?)(?P=separator)"
    r"(?P<year>\d{4}(?!\d)|\d\d(?![\d:/]|[.-]\d))"
)
# Formats of web servers, SAS, EXIF, DB2, Go and others, which dateutil rejects or misreads.
KNOWN_FORMATS = (
    *("%d/%b/%Y:%H:%M:%S %z", "[%d/%b/%Y:%H:%M:%S %z]", "%d%b%Y:%H:%M:%S", "%Y:%m:%d %H:%M:%S"),
    *("%Y-%m-%d-%H.%M.%S", "%Y-%m-%d %H:%M:%S %z UTC", "%Y年%m月%d日", "%b-%y", "%YM%m"),
)
_COMPACT_DATE = re.compile(r"(19|20)\d{6}(\d{4}|\d{6})?")
_TIME_OF_DAY = re.compile(r":\d\d|\d ?[aApP][mM]$")
_QUARTER = re.compile(r"(\d{4})-?Q([1-4])")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_EPOCH_SERIAL_NUMBER = 25_569  # the number that spreadsheets store for 1970-01-01
# dateutil fills absent fields from a default, so parsing with two defaults reveals which they are.
_DEFAULTS = _EPOCH, _EPOCH.replace(year=1972, month=3)
# The zones of RFC 5322, and other common ones whose abbreviation has one meaning.
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8}
_ZONE_HOURS |= {"PDT": -7, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONE_HOURS |= {"BST": 1, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "UT": 0}


class _FixedCenturyParserInfo(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Map two-digit years to 1950-2049, regardless of the current year."""
        return year if century_specified or year > 99 else 1950 + (year - 50) % 100


_PARSER = parser.parser(_FixedCenturyParserInfo())


def count_days(timestamp: datetime.datetime) -> float:
    """A `timestamp` without a zone counts as UTC."""
    epoch = _EPOCH if timestamp.tzinfo else _EPOCH.replace(tzinfo=None)
    return datetime.datetime.__sub__(timestamp, epoch).total_seconds() / SECONDS_PER_DAY


def convert_to_text(cell: Any) -> str:
    """Drop a trailing ".0", because dates such as 20240131 become floats if one is missing."""
    text = cells.normalize_cell_text(cell)
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def has_year_prefix(numbers: Array) -> bool:
    """Whether any of `numbers` could be a date such as 20240131. This is a fast filter."""
    return bool(np.any(numbers >= 19e6))


def is_timestamp(cell: Any, accepts_digits: bool) -> bool:
    """Whether `cell` is a date or a time of day, with the day and month in either order."""
    text = convert_to_text(cell)
    if cells.parse_cell_number(text) is not None and not (
        accepts_digits and _COMPACT_DATE.fullmatch(text)
    ):
        return False
    try:
        return parse_timestamp(text, None, accepts_time_of_day=True) is not None
    except AmbiguousCellError:
        return True


def is_time_of_day(cell: Any) -> bool:
    text = convert_to_text(cell)
    with contextlib.suppress(AmbiguousCellError):
        return parse_timestamp(text, None, False) is None and is_timestamp(text, False)
    return False


def parse_formatted(text: str, date_format: str) -> float | None:
    try:
        timestamp = datetime.datetime.strptime(text, date_format)
        if "%y" in date_format:
            timestamp = timestamp.replace(year=_PARSER.info.convertyear(timestamp.year % 100))
    except ValueError:
        return None
    return count_days(timestamp)


def parse_timestamp(text: str, day_first: bool | None, accepts_time_of_day: bool) -> float | None:
    """Return None if `text` is not a date in any known format with this order of day and month."""
    if len(text) > MAX_TEXT_LENGTH:
        return None
    if ISO_DATE.match(text):
        with contextlib.suppress(ValueError):
            return count_days(datetime.datetime.fromisoformat(text))
    elif quarter := _QUARTER.fullmatch(text):
        text = f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}-01"
    elif match := DAY_AND_MONTH.search(text):
        return _parse_day_and_month(match, day_first)
    elif (number := cells.parse_cell_number(text)) is not None and not _COMPACT_DATE.fullmatch(
        text
    ):
        return _convert_numeric_timestamp(number)
    return _parse_with_dateutil(text, accepts_time_of_day)


def _parse_day_and_month(match: re.Match[str], day_first: bool | None) -> float | None:
    """dateutil swaps a day and a month that are out of range, so it gets the year first."""
    first, second, year = map(int, match.group("first", "second", "year"))
    if first > 31:  # as in 98/12/25
        first, year, day_first = year, first, True
    elif day_first is None:
        if first != second and max(first, second) <= 12 and "." not in match["separator"]:
            raise AmbiguousCellError(
                f"{match.string!r} could have the day or the month first, and the training data "
                "did not show the order. Write it as year-month-day, or add --day-first or "
                "--month-first in the command."
            )
        day_first = second <= 12
    day, month = (first, second) if day_first else (second, first)
    date = f"{_PARSER.info.convertyear(year)}-{month:02}-{day:02}"
    time = re.sub(r"^[-, ]+(\d\d?)[.:](\d\d)", r" \1:\2", match.string[match.end() :])
    text = match.string[: match.start()] + date + re.sub(r"^( \d+:\d\d)\.", r"\1:", time)
    return parse_timestamp(text, None, False) if month <= 12 else None


def _make_timezone(text: str, name: str | None, offset: int | None) -> datetime.tzinfo:
    if offset is None and name is not None and name not in _ZONE_HOURS:
        raise AmbiguousCellError(
            f"{text!r} has the unknown time zone {name!r}. Write an offset such as +05:30, or "
            f"declare a date format that ends in {name!r} to use local time."
        )
    return tz.tzoffset(name, 3600 * _ZONE_HOURS.get(name or "", 0) if offset is None else offset)


def _parse_with_dateutil(text: str, accepts_time_of_day: bool) -> float | None:
    # dateutil inverts the sign in "GMT+0900", and rejects the zone's name that JavaScript appends.
    normalized = re.sub(r"(?:GMT|UTC)([-+][\d:]+)( \(.*\))?", r"\1", text)
    parse = functools.partial(
        _PARSER.parse, normalized, tzinfos=functools.partial(_make_timezone, text)
    )
    try:
        timestamp = alternative = parse(default=_DEFAULTS[0])
        if timestamp.year == _EPOCH.year or timestamp.month == _EPOCH.month:
            alternative = parse(default=_DEFAULTS[1])
        days = count_days(timestamp)
    except (ValueError, ArithmeticError):
        return None
    has_year, has_month = timestamp.year == alternative.year, timestamp.month == alternative.month
    if has_year and has_month:
        # "10-40" is more often a range than October 2040.
        return days if sum(map(str.isdigit, text)) > 4 or any(map(str.isalpha, text)) else None
    is_time = not (has_year or has_month) and _TIME_OF_DAY.search(text)
    return days % 1 if is_time and accepts_time_of_day else None


def _convert_numeric_timestamp(number: float) -> float | None:
    """Convert a spreadsheet's serial number, or a Unix time in seconds or milliseconds, to days."""
    if 1e4 <= number < 1e5:
        return number - _EPOCH_SERIAL_NUMBER
    seconds = number / 1000 if number > 1e11 else number
    return seconds / SECONDS_PER_DAY if 1e8 <= seconds < 1e10 else None
