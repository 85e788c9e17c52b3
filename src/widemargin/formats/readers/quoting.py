"""The quoting of delimited text: which quotes enclose cells, and which are ordinary characters."""

import io
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from widemargin.formats.readers.column_profiles import ColumnProfile, profile_columns

WHITESPACE = " "  # the separator of columns that any run of whitespace divides
_WORD_OR_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"(?!\S)|\S+')
_DATA_LINE = re.compile(r"(?!# ) *[^ ]")  # neither a comment nor blank
# In both patterns, {0} stands for the characters that end a cell, and {1} for those that pad it.
# Arrow matches the first pattern, which is much faster than the substitution of the second.
_WELL_FORMED_CSV = r'^(([{1}]*([^"{1}{0}][^{0}]*)?|"([^"]|"")*")[{0}])*$'
_OPENING_QUOTE = r"""(?x) (?<![^{0}]) (?:
    [{1}]* (?P<closed> "(?:[^"]++|"")*+" ) [{1}]*? (?=[{0}])  # possibly on a later line
  | [{1}]* "(?:[^"\r\n]++|"")*+(?<![{0}])" [^{0}]*  # closed within the cell, on the same line
  | [{1}]* "[^{0}]* )"""


class Dialect(NamedTuple):
    separator: str
    quoting: str | None  # as in ReadOptions

    @property
    def escape_character(self) -> str | None:
        return "\\" if self.quoting == "backslash" else None

    def count_quotes(self, text: str) -> int:
        if self.quoting == "none" or '"' not in text:
            return 0
        return (re.sub(r"\\.", "", text) if self.escape_character else text).count('"')

    def normalize_text(self, text: str, path: Path | None) -> str:
        """Return well-formed CSV. With the file's `path`, raise for an undeclared escape.

        A quote that does not enclose its cell is escaped, or the parser would drop it or join rows.
        """
        if self.separator == WHITESPACE:
            split_line = _WORD_OR_QUOTED_CELL.findall if '"' in text else str.split
            lines = io.StringIO(text, newline="")
            text = "".join(" ".join(split_line(line)) + "\n" for line in lines)
        if self.escape_character:  # the parser would turn the missing value \N into N
            return re.sub(r"\\\\|\\(?=\w)", r"\\\\", text)
        characters = self.separator + r"\r\n", " \t".replace(self.separator, "")
        if (
            self.quoting == "none"
            or '"' not in text
            or pc.match_substring_regex(text, _WELL_FORMED_CSV.format(*characters)).as_py()
        ):
            return text

        def quote_cell(match: re.Match[str]) -> str:
            if path and not match["closed"] and '\\"' in match[0] and self.quoting is None:
                raise ValueError(
                    f"{path}: the cell {match[0][:60]} seems to escape a quote with a backslash. "
                    "Add --quoting backslash if it does, or --quoting double if that is text."
                )
            return match["closed"] or '"' + match[0].replace('"', '""') + '"'

        return re.sub(_OPENING_QUOTE.format(*characters), quote_cell, text)

    def reject_joined_rows(self, path: Path, table: pa.Table, text: str) -> None:
        """Two stray quotes can form a valid cell, as with "a on one line and 5" on a later one."""
        if self.quoting is not None:
            return
        advice = "Add --quoting none if quotes are text, or --quoting double if they enclose cells."
        columns = [cells.combine_chunks() for cells in table.columns]
        line_end, profiles = "\n" if "\n" in text[:-1] else "\r", None
        for index, cells in enumerate(columns):
            if not len(cells) or line_end.encode() not in cells.buffers()[2].to_pybytes():
                continue
            if len(columns) == 1:
                warnings.warn(
                    f"{path}: quotes join several lines into one row. {advice}", stacklevel=1
                )
                return
            joined_counts = pc.count_substring(cells, self.separator).to_numpy() / (
                len(columns) - 1
            )
            line_end_counts = pc.count_substring(cells, line_end).to_numpy()
            is_candidate = (joined_counts >= 1) & (joined_counts <= line_end_counts)
            # A writer that quotes cells rarely quotes only such candidates.
            has_other_quotes = is_candidate.any() and text.count('"') > 2 * is_candidate.sum()
            is_padded = columns[-1][0].as_py().startswith(" ")
            for cell in cells.filter(is_candidate).to_pylist():
                padded = self.separator * index + cell + self.separator * (len(columns) - 1 - index)
                lines = filter(_DATA_LINE.match, re.split("[\r\n]", padded))
                rows = [line.split(self.separator) for line in lines]
                # Prose has a space after its commas, unlike the rest of the file.
                is_prose = self.separator == "," and not is_padded and not re.search(",(?! )", cell)
                if is_prose or any(len(row) != len(columns) for row in rows):
                    continue
                profiles = profiles or profile_columns(columns)
                # Only a few lines of text can have the right number of separators by chance.
                may_be_text = has_other_quotes and self.separator != "\t" and len(rows) <= 3
                if not may_be_text or _sum_matches(rows, profiles, index) > 0:
                    raise ValueError(
                        f"{path}: two quotes join {len(rows)} rows into the cell {cell[:60]!r}. "
                        + advice
                    )


def _sum_matches(rows: list[list[str]], profiles: list[ColumnProfile], skipped_index: int) -> int:
    """Return the number of cells that fit their columns, less the number that do not."""
    matches = [
        profile.match_cell(row[index])
        for row in rows
        for index, profile in enumerate(profiles)
        if index != skipped_index
    ]
    return matches.count(True) - matches.count(False)
