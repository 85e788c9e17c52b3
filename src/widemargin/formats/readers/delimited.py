"""Parsing delimited text into columns. A line of data is either parsed or reported as an error."""

import collections
import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from widemargin.formats.readers.column_profiles import SAMPLE_ROWS
from widemargin.formats.readers.headers import find_header
from widemargin.formats.readers.quoting import WHITESPACE, Dialect
from widemargin.formats.readers.row_filter import find_data_rows
from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables.column_names import find_column
from widemargin.tables.containers import convert_arrow_table

BLOCK_BYTES = 8 << 20  # the amount of text in one batch, which bounds the memory use
# A batch has a fixed cost per column, so a table with this many columns gets larger blocks.
_WIDE_COLUMN_COUNT, _WIDE_BLOCK_BYTES = 500, 32 << 20
_MAX_LINES_PER_CELL = 10_000  # so that one unmatched quote does not buffer the entire file
_NO_SEPARATOR = "\x1f"  # for a file of a single column
_BLANK_CHARACTERS = " \t\r\n\x1a"


def read_delimited(path: Path, text: TextIO, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Yield batches of string columns."""
    dialect = Dialect(_NO_SEPARATOR, options.quoting)
    head = _read_to_row_end(text.readline().removeprefix("\ufeff"), text, dialect, SAMPLE_ROWS)
    if "\0" in head.partition("\n")[0]:
        raise UnicodeError
    separator, n_columns = _detect_separator(head, options, ".csv" in path.name.lower())
    rows = _parse_head_rows(head, dialect := dialect._replace(separator=separator), path)
    header = find_header(path, list(rows.values()), n_columns, options)
    line_offset = [0, *rows][header.n_rows]
    buffered = "".join(io.StringIO(head, newline="").readlines()[line_offset:])
    block_bytes = BLOCK_BYTES if n_columns < _WIDE_COLUMN_COUNT else _WIDE_BLOCK_BYTES
    while block := _read_to_row_end(buffered + text.read(block_bytes), text, dialect):
        table = _parse_block(path, block, line_offset, dialect, header.names, options.comments)
        buffered, line_offset = "", line_offset + (block.count("\n") or block.count("\r"))
        if '"' in block:
            dialect.reject_joined_rows(path, table, block)
        is_data = find_data_rows(path, header, table, options.comments)
        frame = convert_arrow_table(table if is_data.all() else table.filter(is_data))
        if separator == ",":
            frame.attrs["decimal"] = "."
        yield frame


def _read_to_row_end(buffered: str, text: TextIO, dialect: Dialect, min_lines: int = 0) -> str:
    """Extend `buffered` from `text` to the end of a line that is neither blank nor in quotes."""
    parts, n_quotes = [buffered], dialect.count_quotes(buffered)
    for n_lines, line in enumerate(text, 1):
        parts.append(line)
        n_quotes += dialect.count_quotes(line)
        if line.strip() and n_lines > (_MAX_LINES_PER_CELL if n_quotes % 2 else min_lines):
            return "".join(parts) + "\n" * (line[-1] not in "\r\n")
    last_block = "".join(parts).rstrip("\r\n\x1a")
    return last_block + "\n" if last_block.strip(" \r\n") else ""


def _parse_head_rows(head: str, dialect: Dialect, path: Path | None = None) -> dict[int, list[str]]:
    """Return the cells of the first rows, keyed by the number of each row's last line."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        io.StringIO(dialect.normalize_text(head, path), newline=""),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_NONE if dialect.quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar=dialect.escape_character,
    )
    rows = ((reader.line_num, row) for row in itertools.islice(reader, SAMPLE_ROWS))
    return {number: [] if row and row[0].startswith("sep=") else row for number, row in rows}


def _detect_separator(head: str, options: ReadOptions, is_csv: bool) -> tuple[str, int]:
    """Return the separator that gives the most rows the same column count, and that count."""
    lines = [line.strip() for line in head.splitlines() if line.strip()] or [""]
    feature_names = options.feature_names
    if len(feature_names) == 1 and find_column(feature_names, lines[0].strip('"')) is not None:
        return _NO_SEPARATOR, 1
    # Per separator: the most frequent column count, and the fraction of the rows that have it.
    n_columns, fraction = {}, {}
    for separator in ",;\t| ":
        dialect = Dialect(separator, options.quoting)
        rows = (
            list(filter(None, _parse_head_rows(head, dialect).values()))
            if separator in head
            else []
        )
        histogram = collections.Counter(len(row) for row in rows if len(row) > 1)
        n_rows, n_columns[separator] = max(
            ((count, length) for length, count in histogram.items()), default=(0, 1)
        )
        fraction[separator] = n_rows / max(1, len(rows))
    # A semicolon or a tab wins a tie, because commas also occur inside numbers.
    best = max(",;\t|", key=lambda char: (fraction[char], char in ";\t", n_columns[char]))
    # Whitespace needs more evidence, because spaces also divide words and pad other separators.
    is_conclusive = fraction[best] > 0.5 and (is_csv or f"{best} " in lines[-1])
    may_be_whitespace = (
        not is_conclusive and len(lines[0].split()) > 1 and n_columns[WHITESPACE] > 1 + is_csv
    )
    if may_be_whitespace and fraction[WHITESPACE] > max(0.5, fraction[best]):
        best = WHITESPACE
    is_table = n_columns[best] > 1 and fraction[best] >= 0.5 - 3 / len(lines)  # 3 lines of title
    return (best, n_columns[best]) if is_table else (_NO_SEPARATOR, 1)


def _parse_block(
    path: Path,
    block: str,
    line_offset: int,
    dialect: Dialect,
    names: list[str],
    comments: bool | None,
) -> pa.Table:
    """`line_offset` lines of the file precede `block`."""
    invalid_rows = []

    def handle_invalid_row(row: Any) -> str:
        prefix = "# " if row.actual_columns > 1 and not comments else "#"
        is_comment = comments is not False and row.text.startswith(prefix)
        if not is_comment and row.text.strip(dialect.separator + _BLANK_CHARACTERS):
            invalid_rows.append(row)
            return "error"
        return "skip"

    content = dialect.normalize_text(block, path).encode()
    try:
        return pa.csv.read_csv(
            pa.py_buffer(content),
            pa.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            pa.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quoting != "none" and '"',
                escape_char=dialect.escape_character or False,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,
                invalid_row_handler=handle_invalid_row,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
    row = invalid_rows[0]
    line = line_offset + 1 + content.splitlines().index(row.text.encode().splitlines()[0])
    message = f"expected {len(names)} cells, but found {row.actual_columns} in {row.text[:60]!r}."
    if row.text.startswith("#"):
        message += " If that is a comment, add --comments."
    elif "\\" in row.text and not dialect.escape_character:
        message += " If a backslash escapes a character, add --quoting backslash."
    elif '"' in row.text:
        message += " Is a quote not closed? If quotes are text, add --quoting none."
    raise ValueError(f"{path}, line {line}: {message}")
