"""Writes CSV with formulas escaped, so that a spreadsheet does not evaluate them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

_FORMULA_START = re.compile(r"[\t\r]|\s*[-+=@]")
_SIGNED_NUMBER_OR_SIGNS = re.compile(r" *([-+][\d.,' ]*\d[.,]?([eE][-+]?\d+)? ?%?|[-+]+) *")
# The writer does not quote these, but some readers split rows or cells at them.
_UNQUOTED_SEPARATOR = re.compile(r"[;\t\r]")


def encode_csv(columns: Sequence[Sequence[Any]]) -> bytes:
    """Return one row for each cell of a column."""
    escaped_columns, has_separator = [], False
    for cells in columns:
        texts = {cell for cell in cells if isinstance(cell, str)}
        has_separator |= bool(_UNQUOTED_SEPARATOR.search("".join(texts)))
        escaped_columns.append(_escape_formulas(cells, texts))
    buffer, rows = io.StringIO(), zip(*escaped_columns, strict=True)
    plain_writer = csv.writer(buffer, lineterminator="\n")
    if not has_separator:
        plain_writer.writerows(rows)
    quoting_writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        needs_quotes = any(
            isinstance(cell, str) and _UNQUOTED_SEPARATOR.search(cell) for cell in row
        )
        (quoting_writer if needs_quotes else plain_writer).writerow(row)
    return buffer.getvalue().encode(errors="backslashreplace")


def encode_csv_row(cells: Iterable[Any]) -> bytes:
    return encode_csv([[cell] for cell in cells])


def _escape_formulas(cells: Sequence[Any], texts: set[str]) -> Sequence[Any]:
    """Prefix each formula with an apostrophe, which makes a spreadsheet display it as text."""
    formulas = {
        text
        for text in filter(_FORMULA_START.match, texts)
        if not _SIGNED_NUMBER_OR_SIGNS.fullmatch(text)
    }
    if not formulas:
        return cells
    return [f"'{cell}" if isinstance(cell, str) and cell in formulas else cell for cell in cells]
