"""Reading a data file of any supported format as batches of features and targets."""

import contextlib
import lzma
import pickle
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor, resolve_thread_count
from widemargin.formats.readers import arrow_files, sources
from widemargin.formats.readers.arff import read_arff
from widemargin.formats.readers.delimited import read_delimited
from widemargin.formats.readers.json_records import read_json_records
from widemargin.formats.readers.libsvm_data import parse_libsvm
from widemargin.formats.readers.sources import DataSource, ReadOptions
from widemargin.formats.readers.workbooks import read_workbook
from widemargin.tables.column_names import find_column

LIBSVM_BLOCK_BYTES = 4 << 20  # the unit of work of one parser thread
_LIBSVM_ROW = re.compile(rb"\s*([^\s;:]+(,\s[^\s;:]+)*\s+)?(qid|\d+):[^\s,;:]+(\s|$)")
_LIBSVM_LABEL_ONLY = re.compile(rb"\s*[-+.,\deE]+\s*(#.*)?$")
_ARFF_START = re.compile(rb"(\xef\xbb\xbf)?(\s|%.*+)*+@relation\s", re.IGNORECASE)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_TABLE_SUFFIXES = ".csv", ".tsv", ".arff", *_JSON_SUFFIXES, *sources.BINARY_SUFFIXES
_UNSUPPORTED_SUFFIX = re.compile(r"\.(xml|html?|np[yz]|pkl|pickle|h5|mat|rds|rdata|sav|dta|7z|rar)")
_CORRUPT_FILE_ERRORS = (
    *(pa.ArrowException, OSError, EOFError, NotImplementedError, RuntimeError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
)


class DataBatch(NamedTuple):
    X: Any  # a DataFrame, or a CSR matrix from a LIBSVM file
    y: Any = None  # a Series with the unparsed cells of the target column
    target_name: str | None = None  # the name of the target column
    first_index: int | None = None  # the LIBSVM feature index of column 0 of X
    weights: Array | None = None  # the instance weights of an ARFF file

    def take_rows(self, mask: Array) -> "DataBatch":
        if mask.all():
            return self
        X, y, weights = (
            None if rows is None else rows[mask] for rows in (self.X, self.y, self.weights)
        )
        return self._replace(X=X, y=y, weights=weights)

    def find_blank_rows(self) -> Array:
        """Return a mask of the rows whose cells are all empty, if there are several columns."""
        is_table = isinstance(self.X, pd.DataFrame)
        is_blank = np.full(self.X.shape[0], is_table and self.X.shape[1] + (self.y is not None) > 1)
        for index in range(self.X.shape[1] + (self.y is not None)):
            if not is_blank.any():
                break
            cells = self.y if index == self.X.shape[1] else self.X.iloc[:, index]
            if isinstance(cells.dtype, pd.StringDtype):
                is_blank &= (cells.str.strip() == "").to_numpy(bool, na_value=True)
            else:
                is_blank &= cells.isna().to_numpy()
        return is_blank


def read_batches(path: Path, target: str | None, options: ReadOptions) -> Iterator[DataBatch]:
    """If the file has no column named `target`, each batch's y is None."""
    batches, first_index = _read_raw_batches(path, target, options), options.first_index
    with contextlib.ExitStack() as stack:
        # LIBSVM batches wait on disk until one of them determines the first feature index.
        pending_file, pending_count = None, 0
        for batch in batches:
            if not sparse.issparse(batch.X):
                yield batch
                continue
            if (
                first_index is None
                and (first_index := _detect_first_index(batch.X, options)) is None
            ):
                pending_file = pending_file or stack.enter_context(tempfile.TemporaryFile())
                pickle.dump(batch, pending_file)
                pending_count += 1
                continue
            if pending_file and pending_count:
                pending_file.seek(0)
                for _ in range(pending_count):
                    yield _apply_first_index(path, pickle.load(pending_file), first_index)
                pending_count = 0
            yield _apply_first_index(path, batch, first_index)
    if pending_count:
        raise ValueError(
            f"{path} has neither a feature 0 nor a feature {options.feature_count}, so its "
            "features could start at 0 or at 1. Add --first-index 0 or --first-index 1."
        )


def read_all_rows(path: Path, target: str | None, options: ReadOptions) -> DataBatch:
    """Return all the file's rows as one batch."""
    batches = list(_read_raw_batches(path, target, options))
    merged = batches[-1]
    if any(batch.y is not None for batch in batches):
        targets = [
            pd.Series(np.full(batch.X.shape[0], np.nan)) if batch.y is None else batch.y
            for batch in batches
        ]
        merged = merged._replace(y=_concatenate_frames([y.to_frame("y") for y in targets])["y"])
    if weights := [batch.weights for batch in batches if batch.weights is not None]:
        merged = merged._replace(weights=np.concatenate(weights))
    if not sparse.issparse(merged.X):
        return merged._replace(X=_concatenate_frames([batch.X for batch in batches]))
    n_columns = max(batch.X.shape[1] for batch in batches)
    X = sparse.vstack([resize_columns(batch.X, n_columns) for batch in batches], format="csr")
    return _apply_first_index(path, merged._replace(X=X), int(X.indices.min(initial=1)))


def _concatenate_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Keep a column categorical even if the frames have different categories."""
    if len(frames) == 1:
        return frames[0]
    merged = pd.concat(frames, ignore_index=True)
    for name in frames[0].select_dtypes("category"):
        merged[name] = merged[name].astype("category")
    return merged


def resize_columns(X: sparse.csr_array, n_columns: int) -> sparse.csr_array:
    """Truncate or zero-pad X to `n_columns`, since a LIBSVM file states no column count."""
    if X.shape[1] > n_columns:
        return X[:, :n_columns]
    return sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], n_columns))


def _read_raw_batches(path: Path, target: str | None, options: ReadOptions) -> Iterator[DataBatch]:
    """Feature i of a LIBSVM file is column i of X here, so column 0 is usually empty."""
    is_empty = True
    with _translate_errors(path, options):
        for batch in _read_by_format(path, options):
            if batch.X.shape[0]:
                is_empty = False
                yield _split_target(batch, target, options)
    if is_empty:
        raise ValueError(f"{path} has no rows of data.")


def _read_by_format(path: Path, options: ReadOptions) -> Iterator[DataBatch]:
    if path != sources.STANDARD_INPUT and path.is_dir():
        yield from map(DataBatch, arrow_files.read_parquet_directory(path))
        return
    with sources.open_source(path, options.encoding) as source:
        stream, text, suffix = source
        if suffix in sources.PARQUET_SUFFIXES:
            yield from map(DataBatch, arrow_files.read_parquet_file(stream))
        elif suffix in sources.ARROW_SUFFIXES:
            yield from map(DataBatch, arrow_files.read_arrow_file(stream))
        elif suffix in sources.WORKBOOK_SUFFIXES:
            yield DataBatch(read_workbook(path, stream, options))
        elif suffix in _JSON_SUFFIXES or _JSON_START.match(stream.peek()):
            yield from map(DataBatch, read_json_records(path, text))
        elif suffix == ".arff" or _ARFF_START.match(stream.peek()):
            yield from (DataBatch(X, weights=weights) for X, weights in read_arff(path, text))
        elif _is_libsvm(source):
            yield from _read_libsvm_batches(path, source)
        elif _UNSUPPORTED_SUFFIX.fullmatch(suffix):
            raise ValueError(f"{path}: {suffix} files are not supported. Use CSV or Parquet.")
        else:
            yield from map(DataBatch, read_delimited(path, text, options))


def _split_target(batch: DataBatch, target: str | None, options: ReadOptions) -> DataBatch:
    if target is None or sparse.issparse(batch.X):
        return batch
    names = batch.X.columns.tolist()
    if (index := find_column(names, target, reserved=options.feature_names)) is None:
        return batch
    return batch._replace(y=batch.X.pop(names[index]), target_name=names[index])


def _is_libsvm(source: DataSource) -> bool:
    """Decide by the suffix, or else by the first line that holds more than a label."""
    if source.suffix in _TABLE_SUFFIXES or source.suffix in (".svm", ".libsvm", ".svmlight"):
        return source.suffix not in _TABLE_SUFFIXES
    feature_lines = (
        line
        for line in source.stream.peek().removeprefix("\ufeff".encode()).splitlines()
        if line.strip()[:1] not in b"#" and not _LIBSVM_LABEL_ONLY.match(line)
    )
    return bool(_LIBSVM_ROW.match(next(feature_lines, b"")))


def _read_libsvm_batches(path: Path, source: DataSource) -> Iterator[DataBatch]:
    executor, first_line, stream = Executor(resolve_thread_count(None)), 1, source.stream
    while True:
        blocks: list[tuple[bytes, Path, int]] = []
        while len(blocks) < 2 * executor.size and (
            content := stream.read(LIBSVM_BLOCK_BYTES) + stream.readline()
        ):
            blocks.append((content, path, first_line))
            first_line += int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
        if not blocks:
            return
        parsed = executor.map(lambda block: parse_libsvm(*block, first_index=0), blocks)
        yield from (DataBatch(X, None if y is None else pd.Series(y)) for X, y in parsed)


def _detect_first_index(X: sparse.csr_array, options: ReadOptions) -> int | None:
    """Return the only first index with which the features of X fit the model, if there is one."""
    if X.indices.min(initial=1) == 0:
        return 0
    return 1 if X.indices.max(initial=0) >= (options.feature_count or 0) else None


def _apply_first_index(path: Path, batch: DataBatch, first_index: int) -> DataBatch:
    """Make the feature `first_index` column 0."""
    if first_index == 0:
        return batch._replace(first_index=0)
    if (X := batch.X).indices.min(initial=1) == 0:
        raise ValueError(
            f"{path} has a feature 0, but the model's features are numbered from 1. If the file "
            "numbers the same features from 0, add --first-index 0."
        )
    X.indices -= 1
    X = sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], max(1, X.shape[1] - 1)))
    return batch._replace(X=X, first_index=1)


@contextlib.contextmanager
def _translate_errors(path: Path, options: ReadOptions) -> Iterator[None]:
    """Convert decoding and decompression errors to a ValueError that names `path`."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path} is not {options.encoding} text. Save it as UTF-8, or specify its encoding, as "
            "in --encoding cp1252 or --encoding utf-16. A compressed or binary file needs the "
            "suffix of its format, such as .gz or .parquet."
        ) from None
    except _CORRUPT_FILE_ERRORS as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise ValueError(f"{path} cannot be read: {error}") from None
