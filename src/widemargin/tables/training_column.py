"""A column of the training table, with the evidence from which its type is inferred."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.tables import cells
from widemargin.tables.table import Table

if TYPE_CHECKING:
    from widemargin.tables.decimal_marks import DecimalEvidence

# A column has a format if over this fraction of its sampled distinct cells follow it.
MIN_PARSED_FRACTION, SAMPLE_SIZE = 0.9, 200
# A number that needs no parsing. Its groups match if it is ambiguous, or else its decimal mark.
_PLAIN_NUMBER = re.compile(r"-?(?:\d+|([1-9]\d{0,2}[.,]\d{3})|\d+([.,])\d+)")
_DIGITS, _CURRENCY = r"[\d.,'\u2019\s]*\d", "[$£¥\u20a0-\u20c0]"
# A unit is a short word after the number. So that "3X" and "Zone 3" stay codes, an attached capital
# or a preceding word needs a number with a separator.
_UNIT_PATTERNS = (
    rf"(?P<number>[-+]?{_CURRENCY}?{_DIGITS})\s*(?P<unit>(?<=\s)[^\W\d][\w/²³]{{0,7}}|°[CF]?|[KMB%円元]"
    rf"|{_CURRENCY}|[a-zµ][A-Za-z/²³]{{0,4}})",
    rf"(?P<number>[-+]?{_DIGITS}[.,]\d+)(?P<unit>[A-Z][A-Za-z]{{0,2}})",
    rf"-?(?P<unit>[A-Z]{{0,2}}{_CURRENCY})\s*(?P<number>-?{_DIGITS})",
    rf"(?P<unit>[A-Z]{{3}}|Rs\.?|kr\.?)\s(?P<number>-?{_DIGITS}[.,]\d+)",
)


def take_cells(table: Table, column: int, rows: Array) -> Array:
    """Return the cells in `rows`, without converting the rest of an Arrow column to objects."""
    if (strings := table.get_strings(column)) is None:
        return table.get_column(column)[rows]
    return strings.take(rows).to_numpy(zero_copy_only=False)


def apply_to_column(function: Callable[[Any], Any], table: Table, column: int) -> Array:
    """Like `cells.apply_to_distinct`, but faster for Arrow strings."""
    if (strings := table.get_strings(column)) is None:
        return cells.apply_to_distinct(function, table.get_column(column))
    distinct = strings.unique()
    results = np.fromiter(map(function, distinct.to_pylist()), object)
    return results[pc.index_in(strings, distinct).to_numpy()]


def sample_distinct_cells(table: Table, column: int) -> list[Any]:
    """Return up to SAMPLE_SIZE distinct cells that are not missing, with texts stripped."""
    rows = np.arange(0, table.n_rows, table.n_rows // (50 * SAMPLE_SIZE) + 1)
    sample = (sample := take_cells(table, column, rows))[pd.notna(sample)].tolist()
    sample = list({cell if cell.__hash__ else id(cell): cell for cell in sample}.values())
    sample = sample[:: len(sample) // SAMPLE_SIZE + 1]
    stripped = (
        cells.normalize_cell_text(cell) if isinstance(cell, str) else cell for cell in sample
    )
    return [cell for cell in stripped if not isinstance(cell, str) or cell]


def is_mostly_true(predicate: Callable[[Any], Any], sample: Sequence[Any]) -> bool:
    """Whether `predicate` holds for over MIN_PARSED_FRACTION of a non-empty `sample`."""
    remaining_failures = (1 - MIN_PARSED_FRACTION) * len(sample)
    for cell in sample:
        if (remaining_failures := remaining_failures - (not predicate(cell))) <= 0:
            break
    return remaining_failures > 0


def _split_unit(text: str) -> tuple[str, str]:
    """Split "39.1 mm" into its number and its unit. Any other text has the unit ""."""
    match = next(filter(None, (re.fullmatch(pattern, text) for pattern in _UNIT_PATTERNS)), None)
    return (match["number"], match["unit"]) if match else (text, "")


class TrainingColumn:
    """`options` is the column's entry in `columns=`. `get_decimal_evidence` covers the table."""

    def __init__(
        self,
        table: Table,
        index: int,
        options: Mapping[str, Any],
        get_decimal_evidence: Callable[[], "DecimalEvidence"],
        scale: bool,
    ) -> None:
        self.table, self.index, self.options = table, index, options
        self.get_decimal_evidence = get_decimal_evidence
        self.scale, self.is_requested = scale, "type" in options

    @lazy_property
    def dtype_kind(self) -> str:
        if self.table.is_duration(self.index):
            return "m"
        return take_cells(self.table, self.index, np.arange(1)).dtype.kind

    @lazy_property
    def sample(self) -> list[Any]:
        """Distinct cells; none if the column has a numeric or temporal dtype."""
        return [] if self.dtype_kind in "fiubmM" else sample_distinct_cells(self.table, self.index)

    @lazy_property
    def texts(self) -> list[str]:
        return [cell for cell in self.sample if isinstance(cell, str)]

    @lazy_property
    def split_texts(self) -> list[tuple[str, str]]:
        return [
            (text, "") if _PLAIN_NUMBER.fullmatch(text) else _split_unit(text)
            for text in self.texts
        ]

    @lazy_property
    def numbers_by_decimal_mark(self) -> dict[str, list[str]]:
        """Group the sampled numbers by the decimal mark that they prove.

        The key is "?" if their value depends on the mark, as for 1.482, and "" if it does not. The
        result is empty unless most texts are numbers.
        """
        groups = collections.defaultdict(list)
        for text, (number, _) in zip(self.texts, self.split_texts, strict=True):
            if plain := _PLAIN_NUMBER.fullmatch(number):
                groups["?" if plain[1] else plain[2] or ""].append(text)
                continue
            values = {mark: cells.parse_cell_number(number, mark) for mark in ".,"}
            if marks := [mark for mark, value in values.items() if value is not None]:
                key = marks[0] if len(marks) == 1 else "?" * (values["."] != values[","])
                groups[key].append(text)
        return dict(groups) if 2 * sum(map(len, groups.values())) > len(self.texts) else {}

    def make_error(self, cause: str, options: Mapping[str, Any], flag: str) -> ValueError:
        """Return the error for an ambiguity that `options`, or the command's `flag`, settles."""
        declaration = {self.table.get_column_name(self.index): options}
        return ValueError(
            f"Column {self.table.format_column_label(self.index)} {cause}. Declare its type or its "
            f"format, as in columns={declaration}, or {flag} in the command."
        )
