"""Reading JSON lines, or a JSON array of objects. Each object is a row."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from widemargin.formats.readers.delimited import BLOCK_BYTES
from widemargin.tables.containers import convert_records


def read_json_records(path: Path, text: TextIO) -> Iterator[pd.DataFrame]:
    """An absent key is a missing cell, so a batch also has the columns of earlier batches."""
    lines = text.readlines(BLOCK_BYTES) or [""]
    lines[0] = lines[0].removeprefix("\ufeff")
    if "".join(lines).lstrip().startswith("["):
        records = _parse_json(path, "".join(lines) + text.read(), 0)
        yield convert_records([_require_object(path, record) for record in records])
        return
    line_offsets, frame = itertools.count(), pd.DataFrame()
    while lines:
        records = [
            _require_object(path, _parse_json(path, line.rstrip(), line_offset))
            for line, line_offset in zip(lines, line_offsets, strict=False)
            if line.strip()
        ]
        frame = convert_records(records, frame.columns)
        yield frame.copy(deep=False)
        lines = text.readlines(BLOCK_BYTES)


def _parse_json(path: Path, content: str, line_offset: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {line_offset + error.lineno}, column {error.colno}: {error.msg}. "
            "Expected one JSON object per line, or one array of objects."
        ) from None


def _require_object(path: Path, record: Any) -> Mapping[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"{path}: a row must be a JSON object, but one is {str(record)[:60]}.")
    return record
