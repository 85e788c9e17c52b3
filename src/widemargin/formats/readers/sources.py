"""Opening a data source: a file, a pipe, a compressed file or an archive."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

STANDARD_INPUT = Path("-")
PEEK_BYTES = 1 << 16  # the first bytes, from which the format is detected
PARQUET_SUFFIXES = ".parquet", ".pq", ".parq"
ARROW_SUFFIXES = ".arrow", ".feather", ".ipc"
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
BINARY_SUFFIXES = *PARQUET_SUFFIXES, *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES
_PARQUET_MAGIC = b"PAR1\x15"  # with the next byte, since a CSV header may start with PAR1
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.input_stream(stream, compression="zstd"),
}
_DECOMPRESSORS |= {".gzip": _DECOMPRESSORS[".gz"], ".zstd": _DECOMPRESSORS[".zst"]}


class ReadOptions(NamedTuple):
    """The settings for reading a data file that its content does not determine."""

    encoding: str = "utf-8"
    decimal: str | None = None  # the decimal mark
    day_first: bool | None = None  # the order of day and month in dates
    sheet: str | None = None
    header: bool | None = None  # None expects a header, but rejects one that looks like data
    header_rows: tuple[int, int] | None = None  # the row with the names and the last row, from 1
    quoting: str | None = None  # "double", "backslash" or "none"; None is "double" if unambiguous
    comments: bool | None = None  # whether a line that starts with # is a comment; None detects it
    first_index: int | None = None  # the lowest LIBSVM feature index; None detects it
    feature_names: tuple[str, ...] = ()  # the feature names of the model that the rows are for
    feature_count: int | None = None  # the number of features of that model

    @property
    def column_formats(self) -> dict[str, Any]:
        """The settings that apply to the schema, since a reader does not parse cells."""
        formats = {"decimal": self.decimal, "day_first": self.day_first}
        return {name: value for name, value in formats.items() if value is not None}


class DataSource(NamedTuple):
    stream: io.BufferedReader  # `peek` returns the first PEEK_BYTES, even from a pipe
    text: TextIO  # the same stream, decoded
    suffix: str  # the lowercase suffix of the file name after decompression and extraction


@contextlib.contextmanager
def open_source(path: Path, encoding: str) -> Iterator[DataSource]:
    """Open `path` once, because a pipe cannot be reopened. A binary format's stream can seek."""
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        name = Path(re.sub(r"\.t(gz|bz2|xz|zst)$", r".tar.\1", path.name.lower()))
        file: Any = sys.stdin.buffer if path == STANDARD_INPUT else enter(path.open("rb"))
        stream: Any = (file := io.BufferedReader(file, PEEK_BYTES))

        def make_seekable() -> Any:
            """A decompressor can seek backwards only by starting again, if at all."""
            if stream is file and file.seekable():
                return stream
            shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))
            copy.seek(0)
            return copy

        if file.peek().startswith(_PARQUET_MAGIC):  # a suffix such as .gzip names its inner codec
            name = Path("data.parquet")
        if name.suffix in _DECOMPRESSORS:
            stream, name = enter(_DECOMPRESSORS[name.suffix](stream)), Path(name.stem)
        if name.suffix == ".zip":
            archive = enter(zipfile.ZipFile(make_seekable()))
            members = [info.filename for info in archive.filelist if not info.is_dir()]
            member = _select_data_file(path, members)
            stream, name = enter(archive.open(member)), Path(member.lower())
        elif name.suffix == ".tar":
            tar = enter(tarfile.TarFile(fileobj=make_seekable()))
            member = _select_data_file(path, [info.name for info in tar if info.isfile()])
            stream, name = tar.extractfile(member), Path(member.lower())
        if name.suffix in BINARY_SUFFIXES:
            stream = make_seekable()
        stream = io.BufferedReader(stream, PEEK_BYTES)
        yield DataSource(stream, enter(io.TextIOWrapper(stream, encoding, newline="")), name.suffix)


def _select_data_file(path: Path, members: list[str]) -> str:
    """Return the archive's only member that is not a hidden file, a README or a license."""
    ignored_prefixes = ".", "readme", "licen"
    files = [name for name in members if not Path(name).name.lower().startswith(ignored_prefixes)]
    if len(files) != 1:
        raise ValueError(
            f"{path} holds {len(files)} files, {files[:10]}, but must hold exactly one. "
            "Extract the data file."
        )
    return files[0]
