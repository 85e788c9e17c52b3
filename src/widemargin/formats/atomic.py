"""Atomic file writes: the destination is either fully replaced or left unchanged."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the `with` block raises no exception."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device cannot be replaced
        with Path(path).open("wb") as stream:
            yield stream
        return
    destination = Path(path).resolve()
    temporary_path = destination.with_name(f".{destination.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary_path.open("xb") as stream:
            if destination.exists():
                shutil.copymode(destination, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(destination)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
