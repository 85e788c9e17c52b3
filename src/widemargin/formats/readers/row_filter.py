"""Finding the rows of a text file or a sheet that are not data: comments and repeated headers."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from widemargin.engine.runtime.arrays import Array
from widemargin.formats.readers.column_profiles import ColumnProfile, is_number, profile_columns
from widemargin.formats.readers.headers import Header

# Concatenated files repeat the byte-order mark, after which a quote is not parsed.
_PADDING = ' \t\ufeff"'
_TOTAL_LABELS = "total", "totals", "grand total", "sum"


def find_data_rows(path: Path, header: Header, table: pa.Table, comments: bool | None) -> Array:
    """Return a mask of the rows of `table`, whose columns are strings."""
    is_data = ~_find_comments(path, table, comments)
    if table.num_columns == 1:  # the column's name is then an ordinary value
        return is_data
    first_cells = pc.utf8_trim(table.column(0), _PADDING)
    label = first_cells[-1].as_py() if len(table) > 2 else ""
    if label.lower() in _TOTAL_LABELS and pc.equal(first_cells, label).to_numpy().sum() == 1:
        raise ValueError(f"{path}: the last row is a total, not a sample. Remove it.")
    if header.n_rows and not all(map(is_number, header.names)):
        is_header = is_data.copy()
        for index, name in enumerate(header.names):
            cells = pc.utf8_trim(table.column(index), _PADDING) if index else first_cells
            is_header &= pc.equal(cells, re.sub(r"^unnamed \d+$", "", name)).to_numpy()
            if not is_header.any():
                break
        is_data &= ~is_header
    return is_data


def _find_comments(path: Path, table: pa.Table, comments: bool | None) -> Array:
    is_comment = pc.starts_with(table.column(0), "#").to_numpy().copy()
    if comments is not None or not is_comment.any():
        return is_comment & bool(comments)
    tag_count = is_comment.sum() - pc.starts_with(table.column(0), "# ").to_numpy().sum()
    if 2 * tag_count > len(table):  # a column of values such as #1 or #ff0000
        return is_comment & False
    profiles = profile_columns(table.filter(~is_comment).columns)
    rows = zip(*(cells.to_pylist() for cells in table.filter(is_comment).columns), strict=True)
    is_comment[is_comment] = [_is_comment(path, row, profiles) for row in rows]
    return is_comment


def _is_comment(path: Path, row: tuple[str, ...], profiles: list[ColumnProfile]) -> bool:
    """Decide for a row that starts with # and has the table's number of cells."""
    first_match, *matches = map(ColumnProfile.match_cell, profiles, row)
    fits, conflicts = True in matches, False in matches
    is_disabled_row = profiles[0].is_numeric and is_number(row[0][1:])
    if not row[0].startswith("# ") or "\n" in row[0]:
        if (fits or not conflicts) and not is_disabled_row:
            return False
    elif fits and not conflicts and first_match is not False:
        return False
    elif not fits and (conflicts or first_match is False):
        return True
    raise ValueError(
        f"{path}: the row {', '.join(row)[:60]!r} could be a comment or data. Add --comments to "
        "skip the lines that start with #, or --no-comments to read them."
    )
