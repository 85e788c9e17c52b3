"""Parsing one cell as text, as a number or as a category name.

The predictions of saved models depend on these functions. Enable any new rule that changes a parsed
value through a new field of a column type, so that older models keep their behavior.
"""

import datetime
import decimal
import functools
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from widemargin.engine.runtime.arrays import Array

MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "?", "-", "--", "#n/a", "\\n"]
)
_TRUE_FALSE = {"true": 1.0, "false": 0.0}
BOOLEAN_VALUES = _TRUE_FALSE | {"yes": 1.0, "y": 1.0, "t": 1.0, "1": 1.0}
BOOLEAN_VALUES |= {"no": 0.0, "n": 0.0, "f": 0.0, "0": 0.0}
THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
_CURRENCY = re.compile(r"^([-+(]?)[$€£¥]\s*|\s*[$€£¥]$")
_INDIAN_GROUPS = {".": r"(,\d\d)*", ",": ""}  # as in 1,23,456
_ASCII_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")
_GROUPED_DIGITS = {
    mark: re.compile(
        rf"[-+]?[1-9]\d{{0,2}}{_INDIAN_GROUPS[mark]}([{separator} ']\d{{3}})+([{mark}]\d*)?"
    )
    for mark, separator in THOUSANDS_SEPARATORS.items()
}


class AmbiguousCellError(Exception):
    """A cell has several possible values, and the schema does not select one."""


def normalize_cell_text(cell: Any) -> str:
    """Return `cell` as stripped text, or "" if it is missing."""
    if not isinstance(cell, str):
        return "" if cell is None or pd.isna(cell) is True else str(cell)
    text = cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip()
    return "" if text.lower() in MISSING_MARKERS else text


def parse_cell_number(cell: Any, decimal_mark: str = ".") -> float | None:
    """Return the value of `cell`: NaN if it is missing, and None if it is not a number."""
    if isinstance(cell, float | int | np.floating | decimal.Decimal):
        return float(cell)
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    text, divisor = normalize_cell_text(cell), 1.0
    if not text or text.lower() in _TRUE_FALSE:
        return _TRUE_FALSE.get(text.lower(), math.nan)
    if "$" in text or not text.isascii():
        text = _CURRENCY.sub(r"\1", unicodedata.normalize("NFKC", text).translate(_ASCII_SIGNS))
        if text == "-" and _CURRENCY.search(str(cell).strip()):  # a spreadsheet's "$ -"
            return 0.0
    if text.endswith("-"):  # "5-" is negative, as in accounting, but the price "5,-" has no cents
        text = text[:-1] if text.endswith(decimal_mark + "-") else "-" + text[:-1]
    if text.startswith("(") and text.endswith(")"):
        text, divisor = text[1:-1], -1.0
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100 * divisor
    separator = THOUSANDS_SEPARATORS[decimal_mark]
    if _GROUPED_DIGITS[decimal_mark].fullmatch(text):
        text = re.sub(f"[{separator} ']", "", text)
    if separator in text or "_" in text:
        return None
    try:
        return float(text.replace(decimal_mark, ".")) / divisor
    except ValueError:
        return None


def normalize_cell_name(cell: Any) -> str:
    """Return `cell` as text, with one spelling for equal numbers such as 1, 1.0 and "01"."""
    text = normalize_cell_text(cell)
    # float64 does not distinguish longer numbers.
    if not text or text[0].isalpha() or text.endswith("-") or len(text) > 15:
        return text
    if (number := parse_cell_number(text)) is None:
        return text
    return str(int(number)) if number.is_integer() else repr(number)


def normalize_category(cell: Any) -> str:
    """Like `normalize_cell_name`, but also normalize case, character width, spacing and trailing
    periods."""
    name = " ".join(unicodedata.normalize("NFKC", normalize_cell_name(cell)).split()).casefold()
    return name.rstrip(".") or name


def apply_to_distinct(function: Callable[[Any], Any], cells: Array) -> Array:
    """Return an object array of `function(cell)`, evaluated only once per distinct cell."""
    if cells.dtype.kind in "fiub" and len(cells) > 1:
        distinct, inverse_indices = np.unique(cells, return_inverse=True)
        return np.fromiter(map(function, distinct.tolist()), object)[inverse_indices]
    items = cells.tolist()
    if len(items) > 1 and all(cell_type.__hash__ for cell_type in set(map(type, items))):
        # The cache is typed, because True and 1 are equal but have different names.
        function = functools.lru_cache(maxsize=None, typed=True)(function)
    return np.fromiter(map(function, items), object, len(items))
