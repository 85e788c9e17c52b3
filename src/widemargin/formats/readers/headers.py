"""Detecting the header among a table's first rows, and naming the columns."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from widemargin.formats.readers.column_profiles import EVIDENCE_CELLS, ColumnProfile, is_number
from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables.cells import normalize_cell_text


class Header(NamedTuple):
    names: list[str]
    n_rows: int = 0  # the number of rows before the data: title, notes and column names


def find_header(path: Path, rows: list[list[str]], n_columns: int, options: ReadOptions) -> Header:
    """Most of `rows` have `n_columns` cells. A title and notes may precede the header."""
    indices = [index for index, row in enumerate(rows) if any(map(str.strip, row))]
    if not indices:
        raise ValueError(f"{path} is empty.")
    if options.header_rows:
        first, last = options.header_rows
        if first - 1 not in indices or last > len(rows):
            raise ValueError(f"{path} has no header in the rows that --header-rows names.")
        return Header(_make_column_names(path, rows[first - 1], rows[last:], n_columns), last)
    rows = [rows[index] for index in indices]
    if options.header is False:
        return Header(_number_columns(path, rows, n_columns, options.feature_names))
    index = _find_header_index(rows, indices, n_columns)
    has_feature_names = options.feature_names and set(options.feature_names) <= {
        cell.strip() for cell in rows[index]
    }
    previous_row = rows[index - 1] if index else []
    previous_lacks_one_cell = index > 0 and len(previous_row) == n_columns - 1
    if not has_feature_names and (
        (previous_lacks_one_cell and is_number(rows[index][0])) or _is_first_row_data(rows[index:])
    ):
        if previous_lacks_one_cell or _count_cells(previous_row) > 1:
            index -= 1  # the previous row is a header that lacks some names
        elif not options.header:
            raise ValueError(
                f"{path} has no header: its first row looks like data. Add --no-header to name "
                "the columns 1, 2, ..., or --header if that row does hold the names."
            )
    header, *body = rows[index:]
    if len(body) > 2 and body[0] != header and not _is_comment(body[0]):
        # One cell of text in a numeric column could be data, unless the other cells are missing.
        first_copy = body[:1] + [
            row for previous, row in itertools.pairwise(body) if previous != header
        ]
        cells = _find_header_cells(first_copy)  # concatenated files repeat both header rows
        present_cells = list(filter(normalize_cell_text, body[0]))
        if len(cells) > 1 or (cells and len(present_cells) == 1 < n_columns):
            first, second = indices[index] + 1, indices[index + 1] + 1
            raise ValueError(
                f"{path}: row {second} looks like a second header row, with units or names such as "
                f"{cells[0]!r}. Add --header-rows {first}-{second} to skip it, --header-rows "
                f"{second} to take the names from it, or --header-rows {first} if it is data."
            )
    return Header(_make_column_names(path, header, body, n_columns), indices[index] + 1)


def _count_cells(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#")


def _number_columns(
    path: Path, rows: list[list[str]], n_columns: int, feature_names: tuple[str, ...]
) -> list[str]:
    first_cells = _get_first_cells_of_numeric_columns(rows)
    if len(first_cells) > 1 and not any(map(is_number, first_cells)) and not _is_comment(rows[0]):
        raise ValueError(
            f"{path} starts with a header, with names such as {first_cells[0]!r}. Add --header."
        )
    # If the file lacks the target, positional names would shift for the columns after it.
    if len(feature_names) == n_columns:
        return list(feature_names)
    return [str(index + 1) for index in range(n_columns)]


def _find_header_index(rows: list[list[str]], row_indices: list[int], n_columns: int) -> int:
    """Return the first row that has about the typical number of cells and is not a title.

    `rows` are the file's nonblank rows, and `row_indices` are their indices in the file.
    """
    cell_counts = list(map(_count_cells, rows))
    typical_count = collections.Counter(cell_counts).most_common(1)[0][0]
    min_count: float = typical_count
    if typical_count > 2:
        min_count = max(2 if typical_count == 3 else 3, 0.75 * typical_count)
    ranks = [
        (count >= min_count, len(row) >= n_columns)
        for count, row in zip(cell_counts, rows, strict=True)
    ]
    best_rank = max(ranks)
    index, *later_indices = (index for index, rank in enumerate(ranks) if rank == best_rank)
    for next_index in later_indices:
        precedes_blank_row = row_indices[index + 1] > row_indices[index] + 1
        if not (_is_comment(rows[index]) or precedes_blank_row) or rows[next_index] == rows[index]:
            break
        if _is_comment(rows[next_index]):
            continue
        if not _find_header_cells(rows[next_index:]):
            break
        index = next_index
    return index


def _find_header_cells(rows: list[list[str]]) -> list[str]:
    """Return the cells of `rows[0]` that do not fit their columns, or none if any cell fits."""
    header_cells = []
    for first, *cells in itertools.zip_longest(*rows, fillvalue=""):
        if (fits := ColumnProfile(cells).match_cell(first)) is True:
            return []
        header_cells += [first] * (fits is False)
    return header_cells


def _make_column_names(
    path: Path, header: list[str], body: list[list[str]], n_columns: int
) -> list[str]:
    names = [" ".join(cell.split()) for cell in header]
    while len(names) > n_columns and not names[-1]:
        names.pop()
    if len(names) == n_columns + 1 and names[0] == "#":  # `numpy.savetxt` writes this prefix
        names.pop(0)
    rows = [row for row in body if len(row) == n_columns]
    if any(cell.strip() for row in rows for cell in row[len(names) :]):
        row_names = {row[0] for row in rows if "." not in row[0] or not is_number(row[0])}
        if not 1 < len(names) == n_columns - 1 or len(row_names) < len(rows):
            raise ValueError(
                f"{path}: the header has {len(names)} cells, but the rows have {n_columns}."
            )
        names.insert(0, "")  # R writes no name for its column of row names
    names += [""] * (n_columns - len(names))
    names = [name or f"unnamed {index + 1}" for index, name in enumerate(names)]
    if duplicates := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"{path}: more than one column is called {duplicates[0]!r}.")
    return names


def _split_columns(rows: list[list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Yield (first cell, later cells) for each column whose first cell is not missing.

    The later cells exclude missing cells, and rows that repeat the first row, as a header may.
    """
    body = (row for row in rows if row != rows[0])
    for first, *cells in itertools.zip_longest(rows[0], *body, fillvalue=""):
        if normalize_cell_text(first):
            yield first, list(filter(normalize_cell_text, cells))


def _get_first_cells_of_numeric_columns(rows: list[list[str]]) -> list[str]:
    columns = _split_columns(rows[:EVIDENCE_CELLS])
    samples = ((first, cells or [first]) for first, cells in columns)
    return [first for first, cells in samples if 2 * sum(map(is_number, cells)) > len(cells)]


def _is_first_row_data(rows: list[list[str]]) -> bool:
    """Whether `rows[0]` has numbers in the numeric columns, and categories that recur below."""
    first_cells = [cell.strip() for cell in _get_first_cells_of_numeric_columns(rows)]
    if not all(map(is_number, first_cells)):
        return False
    # Each categorical column votes, as does each column of texts far longer than its first cell.
    votes = [
        first in cells
        for first, cells in _split_columns(rows)
        if cells and not is_number(first)
        if 2 * len(set(cells)) <= len(cells) or 4 * len(first) * len(cells) < sum(map(len, cells))
    ]
    # Integers can be column names too: years, wavelengths, and pandas' default 0, 1, 2.
    if not all(map(str.isdecimal, first_cells)):
        return True
    if votes or not first_cells:
        return 2 * sum(votes) > len(votes)
    start = int(first_cells[0])
    consecutive = [str(start + offset) for offset in range(max(2, len(first_cells)))]
    return 0 < start < 1000 or first_cells != consecutive
