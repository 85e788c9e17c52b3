"""Testing whether a row fits a table's columns, to tell data from headers and comments."""

import collections
from collections.abc import Iterable, Sequence

import pyarrow as pa

from widemargin.tables.cells import normalize_cell_text, parse_cell_number

# The number of cells that identify a column as numeric, or its set of categories as complete.
EVIDENCE_CELLS = 20
SAMPLE_ROWS = 200  # the number of rows from which a table's layout is detected


def is_number(cell: str) -> bool:
    """Whether `cell` is a number with either a decimal point or a decimal comma."""
    is_plain = cell.lstrip("-").replace(".", "", 1).isdecimal()  # a fast path for the usual case
    return is_plain or (
        bool(normalize_cell_text(cell)) and parse_cell_number(cell.replace(",", "")) is not None
    )


class ColumnProfile:
    def __init__(self, cells: Iterable[str]) -> None:
        texts = list(filter(None, map(normalize_cell_text, cells)))
        self._counts, first_texts = collections.Counter(texts), texts[:EVIDENCE_CELLS]
        self.is_numeric = 2 * sum(map(is_number, first_texts)) > len(first_texts)
        # By the Good-Turing estimate, a new category is about as likely as a unique one.
        unique_count = sum(count == 1 for count in self._counts.values())
        self._has_all_categories = EVIDENCE_CELLS * (unique_count + 1) <= len(texts)

    def match_cell(self, cell: str) -> bool | None:
        """Return whether `cell` fits this column, or None if there is no evidence either way."""
        if not (text := normalize_cell_text(cell)):
            return None
        if text in self._counts or (self.is_numeric and is_number(text)):
            return True
        if self.is_numeric:
            return None if text.lstrip("<>~")[:1].isdigit() else False
        return False if self._has_all_categories else None


def profile_columns(columns: Sequence[pa.Array]) -> list[ColumnProfile]:
    """Sample evenly, because the rows may be sorted."""
    step = len(columns[0]) // SAMPLE_ROWS + 1
    return [ColumnProfile(cells[::step].to_pylist()) for cells in columns]
