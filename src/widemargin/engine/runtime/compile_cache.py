"""The disk cache of compiled functions. A damaged or outdated entry costs only a recompilation.

Numba's own cache runs machine code without validating it, and finds it through an index file that
concurrent processes overwrite. Here each signature has one file, which starts with a checksum.
"""

import contextlib
import hashlib
import pickle
import platform
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize
from numba.misc.appdirs import AppDirs

from widemargin.engine.runtime.compiling import PACKAGE_PREFIX, track_compilation
from widemargin.public import __version__

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TOOLCHAIN_VERSIONS = platform.python_version(), numba.__version__, llvmlite.__version__


def get_cache_directories() -> list[Path]:
    """All these directories are read, and the first writable one is written."""
    name = f"widemargin-{__version__}"
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, name)]
    package_directory = Path(__file__).parents[2] / "__pycache__"
    return [package_directory, Path(AppDirs("numba", appauthor=False).user_cache_dir, name)]


def find_writable_directory() -> Path:
    for directory in get_cache_directories():
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            # On Windows, `tempfile` takes PermissionError for a name collision, and retries up to
            # 2**31 times (cpython#66305).
            probe = _make_temporary_path(directory)
            probe.touch(exist_ok=False)
            probe.unlink()
            return directory
    candidates = " or ".join(map(str, get_cache_directories()))
    raise PermissionError(f"Compiled code cannot be written to {candidates}. Set NUMBA_CACHE_DIR.")


def _make_temporary_path(directory: Path) -> Path:
    return directory / f"{uuid.uuid4().hex}.tmp"


class CheckedCache(caching.NullCache):
    """`source_checksum` identifies the source code of the function and its dependencies."""

    def __init__(self, function: Callable[..., Any], source_checksum: int) -> None:
        self._name = f"{function.__module__.removeprefix(PACKAGE_PREFIX)}.{function.__name__}"
        self._source_checksum = source_checksum
        self.is_complete = True  # whether every compiled signature was saved

    def load_overload(self, signature: Any, context: Any) -> Any:
        for directory in get_cache_directories():
            try:
                content = (
                    directory / self._make_file_name(signature, context.codegen())
                ).read_bytes()
            except OSError:
                continue
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == self._compute_checksum(signature, code):
                with track_compilation():
                    # Only code that calls Numba's runtime needs this, which takes 0.4 s.
                    if b"NRT_" in code:
                        context.refresh()
                    return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        return None  # the compilation that follows replaces a damaged file

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # the code contains addresses in this process
            return
        code = serialize.dumps(compiled._reduce())
        try:
            path = find_writable_directory() / self._make_file_name(signature, compiled.codegen)
            temporary_path = _make_temporary_path(path.parent)
            try:
                temporary_path.write_bytes(self._compute_checksum(signature, code) + code)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
        except OSError:
            self.is_complete = False

    def _make_file_name(self, signature: Any, codegen: Any) -> str:
        """The name omits the source checksum, so that new code overwrites the old entry."""
        key = hashlib.sha256(repr((signature, codegen.magic_tuple(), _TOOLCHAIN_VERSIONS)).encode())
        return f"{self._name}.{key.hexdigest()[:16]}.nbc"

    def _compute_checksum(self, signature: Any, code: bytes) -> bytes:
        return hashlib.sha256(
            repr((self._name, signature, self._source_checksum)).encode() + code
        ).digest()
