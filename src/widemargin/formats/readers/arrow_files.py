"""Reading Parquet files, directories of them, and Arrow IPC files, with their declared types."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa

from widemargin.formats.readers.sources import PARQUET_SUFFIXES
from widemargin.tables.containers import convert_arrow_table

BATCH_ROWS = 65_536  # bounds the memory use of one batch
# The log directory of each table format whose Parquet files include deleted and replaced rows.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_PARQUET_NAME = re.compile(rf".*\.({'|'.join(name[1:] for name in PARQUET_SUFFIXES)})(\.\w+)?")


def read_parquet_file(stream: BinaryIO) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream)
    return _convert_batches(file.iter_batches(BATCH_ROWS), file.schema_arrow)


def read_arrow_file(stream: io.BufferedReader) -> Iterator[pd.DataFrame]:
    if not stream.peek().startswith(b"ARROW1"):
        reader = pa.ipc.open_stream(stream)
        return _convert_batches(reader, reader.schema)
    file = pa.ipc.open_file(stream)
    return _convert_batches(map(file.get_batch, range(file.num_record_batches)), file.schema)


def read_parquet_directory(path: Path) -> Iterator[pd.DataFrame]:
    """Read the files in natural sort order. A subdirectory such as year=2024 defines a column."""
    import pyarrow.dataset as ds

    files = _list_parquet_files(path)
    fragments = list(ds.dataset(files).get_fragments())
    schemas = [fragment.physical_schema for fragment in fragments]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    # A directory name declares no type, so zip=00501 stays text.
    directories = (part for file in files for part in Path(file).relative_to(path).parent.parts)
    keys = dict.fromkeys(part.partition("=")[0] for part in directories if "=" in part)
    fields = [pa.field(key, pa.string()) for key in keys if key not in schema.names]
    partitioning = ds.partitioning(pa.schema(fields), flavor="hive")
    schema = pa.schema([*schema, *fields])
    dataset = ds.dataset(
        files, schema, partitioning=partitioning, partition_base_dir=path.as_posix()
    )
    for fragment, file_schema in zip(dataset.get_fragments(), schemas, strict=True):
        batches = fragment.to_batches(schema, batch_size=BATCH_ROWS)
        yield from _convert_batches(batches, file_schema)


def _list_parquet_files(path: Path) -> list[str]:
    """Skip hidden files, a failed job's _temporary directory, and metadata such as _SUCCESS."""
    import pyarrow.dataset as ds

    for log_name, format_name in _TABLE_LOGS.items():
        roots = [path.resolve(), *path.resolve().parents]
        if any((root / log_name).is_dir() for root in roots) or any(path.rglob(log_name)):
            raise ValueError(
                f"{path} holds files of a {format_name} table, which include deleted and replaced "
                "rows. Export the table's current version to Parquet, and name that file."
            )
    files = []
    for name in ds.dataset(path, pa.schema([]), ignore_prefixes=[".", "_temporary"]).files:
        file = Path(name).relative_to(path)
        is_metadata = any(part.startswith("_") and "=" not in part for part in file.parts)
        if _PARQUET_NAME.fullmatch(file.name.lower()) or not (file.suffix or is_metadata):
            files.append(name)
        elif not is_metadata:
            raise ValueError(
                f"{path} is a directory, so it must hold only Parquet files; it holds {file.name}."
            )
    if not files:
        raise ValueError(f"{path} is a directory without Parquet files.")
    return sorted(files, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), name))


def _convert_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pd.DataFrame]:
    """Give each batch its slice of a pandas RangeIndex, which a file stores only as metadata."""
    metadata = schema.pandas_metadata or {}
    ranges = [index for index in metadata.get("index_columns", ()) if isinstance(index, dict)]
    for batch in batches:
        for index in ranges:
            index["stop"] = index["start"] + len(batch) * index["step"]
        table = pa.table(batch).replace_schema_metadata({"pandas": json.dumps(metadata)})
        yield convert_arrow_table(table)
        for index in ranges:
            index["start"] = index["stop"]
