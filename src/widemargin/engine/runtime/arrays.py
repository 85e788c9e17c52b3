"""Array type aliases, aligned buffers and batching."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # a 2D array or a SciPy CSR matrix

CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Allocate on a cache line boundary, because loads that straddle two lines are half as fast."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    buffer = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


def as_read_only(array: Array) -> Array:
    """Return a read-only view, so that writable and memory-mapped input share one compilation."""
    view = array.view()
    view.flags.writeable = False
    return view


def to_dense(X: Matrix, dtype: DTypeLike | None = np.float64) -> Array:
    return np.asarray(X.toarray() if hasattr(X, "toarray") else X, dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def make_batches(count: int, size: float) -> list[slice]:
    """Return consecutive slices that cover range(count), each of at most max(1, size) items."""
    step = max(1, int(size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
