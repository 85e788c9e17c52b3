"""Reading Weka's ARFF format: one @attribute line per column, then dense or sparse rows.

SciPy's reader lacks strings, sparse rows and weights, and liac-arff lacks dates and weights.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.engine.runtime.arrays import Array
from widemargin.tables.containers import convert_arrow_table

BATCH_CELLS = 1 << 20  # bounds the number of Python strings that are in memory at once
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%.*|[{}]|[^\s,{}%\ufeff]+""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_NUMERIC_TYPES = "numeric", "real", "integer"
# The strptime directive for each field of a Java SimpleDateFormat pattern.
_DATE_FIELDS = {
    "yy": "%y", "y+": "%Y", "M{4,}": "%B", "MMM": "%b", "M+": "%m", "d+": "%d", "D+": "%j",
    "E{4,}": "%A", "E+": "%a", "H+": "%H", "h+": "%I", "a+": "%p", "m+": "%M", "s+": "%S",
    "SSS": "%f", "[ZX]+": "%z", "z+": "%Z",
}  # fmt: skip


class _Attribute(NamedTuple):
    name: str
    type_name: str  # "nominal", "date", "string", or one of _NUMERIC_TYPES
    arguments: list[str]  # the tokens of the categories, or of the date pattern


def read_arff(path: Path, text: TextIO) -> Iterator[tuple[pd.DataFrame, Array]]:
    """Yield batches of typed columns, each with its instance weights."""
    lines, attributes = enumerate(text, 1), []
    for line_number, line in lines:
        keyword, *tokens = _tokenize_line(line) or [""]
        if keyword.lower() == "@data":
            break
        if keyword.lower() == "@attribute":
            attributes.append(_parse_attribute(f"{path}, line {line_number}", tokens))
    if not attributes or len({attribute.name for attribute in attributes}) < len(attributes):
        raise ValueError(f"{path} needs one @attribute line for each column, with a unique name.")
    rows = _parse_rows(path, lines, attributes)
    while batch := list(itertools.islice(rows, BATCH_CELLS // len(attributes) + 1)):
        *columns, weights = zip(*batch, strict=True)
        arrays = {
            attribute.name: _convert_column(path, attribute, cells)
            for attribute, cells in zip(attributes, columns, strict=True)
        }
        weights = _convert_column(path, _Attribute("weight", "real", []), weights)
        yield convert_arrow_table(pa.table(arrays)), np.asarray(weights, np.float64)


def _parse_attribute(location: str, tokens: list[str]) -> _Attribute:
    name, type_name, *arguments = tokens if len(tokens) > 1 else ["", ""]
    if type_name == "{":
        type_name, arguments = "nominal", list(itertools.takewhile("}".__ne__, arguments))
    elif type_name.lower() not in (*_NUMERIC_TYPES, "string", "date"):
        raise ValueError(
            f"{location}: the attribute type {type_name!r} is not numeric, nominal, string or date."
        )
    return _Attribute(_unquote_token(name), type_name.lower(), arguments)


def _parse_rows(
    path: Path, lines: Iterator[tuple[int, str]], attributes: list[_Attribute]
) -> Iterator[list[str]]:
    """Yield the tokens of each row, followed by its weight."""
    # A sparse row omits each cell that has its column's default: zero, or the first category.
    defaults = {
        str(index): arguments[0] if type_name == "nominal" and arguments else "0"
        for index, (_, type_name, arguments) in enumerate(attributes)
    }
    for line_number, line in lines:
        tokens, weight = _tokenize_line(line), "1"
        if tokens[-3::2] == ["{", "}"]:
            tokens, weight = tokens[:-3], tokens[-2]
        if tokens[:1] == ["{"] and tokens[-1] == "}" and len(tokens) % 2 == 0:
            # An invalid index adds an entry, and so fails the check of the cell count.
            tokens = [*(defaults | dict(zip(tokens[1:-1:2], tokens[2::2], strict=True))).values()]
        if len(tokens) == len(attributes):
            yield [*tokens, weight]
        elif tokens:
            cause = f"expected {len(attributes)} cells, but found {len(tokens)}"
            raise ValueError(f"{path}, line {line_number}: {cause} in {line.strip()[:60]!r}.")


def _convert_column(path: Path, attribute: _Attribute, tokens: tuple[str, ...]) -> Any:
    encoded = pa.array(tokens).dictionary_encode()
    distinct_tokens = encoded.dictionary.to_pylist()
    cells = [None if token == "?" else _unquote_token(token) for token in distinct_tokens]
    try:
        return _convert_cells(attribute, pa.array(cells, pa.string())).take(encoded.indices)
    except ValueError as error:
        cause = str(error).partition(" You might")[0].rstrip(".")
        raise ValueError(
            f"{path}: {attribute.name!r} is declared as {attribute.type_name}: {cause}."
        ) from None


def _convert_cells(attribute: _Attribute, cells: pa.Array) -> pa.Array:
    arguments = list(map(_unquote_token, attribute.arguments))
    if attribute.type_name in _NUMERIC_TYPES:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())  # float64 would round long identifiers
        return cells.cast(pa.float64())
    if attribute.type_name == "nominal":
        categories = pa.array(arguments, pa.string()).unique()
        codes = pc.index_in(cells, categories)
        if len(undeclared := cells.filter(codes.is_null()).drop_null()):
            raise ValueError(f"{undeclared[0].as_py()!r} is not one of its values")
        return pa.DictionaryArray.from_arrays(codes, categories)
    if attribute.type_name == "date":
        date_format = _convert_date_pattern(" ".join(arguments)) or "ISO8601"
        dates = pd.to_datetime(cells.to_pylist(), format=date_format, utc=True)
        return pa.array(dates.tz_localize(None))
    return cells


def _convert_date_pattern(pattern: str) -> str:
    """Convert a Java SimpleDateFormat pattern to a strptime format."""

    def convert_field(match: re.Match[str]) -> str:
        if match[0].startswith("'"):
            return match[0][1:-1] or "'"
        for field, directive in _DATE_FIELDS.items():
            if re.fullmatch(field, match[0]):
                return directive
        raise ValueError(f"the field {match[0]!r} of the pattern {pattern!r} is not supported")

    return re.sub(r"'[^']*'|([A-Za-z])\1*", convert_field, pattern)


def _tokenize_line(line: str) -> list[str]:
    """Omit the comment, which can only be the last token."""
    tokens = _TOKEN.findall(line)
    return tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens


def _unquote_token(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])
