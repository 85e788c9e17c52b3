"""Custom kernels: a precomputed matrix or a callable."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.gram import CallableGram, Gram
from widemargin.engine.kernels.stored_gram import StoredGram
from widemargin.engine.runtime.arrays import Array

# The caller's matrix is never copied; at this size it takes 160 GB in float32.
MAX_PRECOMPUTED_ROWS = 200_000


def check_precomputed_shape(X: Any) -> None:
    """Reject a sparse or oversized kernel matrix before any conversion."""
    if sparse.issparse(X):
        raise TypeError("Sparse precomputed kernels are not supported.")
    shape: Any = getattr(X, "shape", ())
    if len(shape) == 2 and shape[1] > MAX_PRECOMPUTED_ROWS:
        raise ValueError(
            f"A precomputed kernel may span {MAX_PRECOMPUTED_ROWS:,} training rows; this one spans "
            f"{shape[1]:,}. A built-in or callable kernel has no such limit."
        )


def make_precomputed_gram(matrix: Array) -> Gram:
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            "Precomputed matrix must be a square matrix. "
            f"Input is a {matrix.shape[0]}x{matrix.shape[1]} matrix."
        )
    return StoredGram(matrix)


def make_callable_gram(kernel: Callable[..., Any], X: Any, cache_bytes: float) -> Gram:
    """Call `kernel` once on all of X if the result fits in `cache_bytes`, or else on blocks."""
    if 8 * count_rows(X) ** 2 <= cache_bytes:
        return make_precomputed_gram(call_kernel(kernel, X, X))
    return CallableGram(lambda a, b: call_kernel(kernel, take_rows(X, a), take_rows(X, b)))


def call_kernel(kernel: Callable[..., Any], A: Any, B: Any) -> Array:
    values = kernel(A, B)
    values = np.asarray(values.toarray() if sparse.issparse(values) else values, np.float64)
    if values.shape != (expected := (count_rows(A), count_rows(B))):
        raise ValueError(f"The kernel returned shape {values.shape}, but it should be {expected}.")
    if not np.isfinite(values).all():
        raise ValueError("The kernel returned NaN or infinity.")
    return values


def count_rows(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def take_rows(X: Any, rows: Array) -> Any:
    """Return the given `rows` of X, in the same type of container."""
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    if sparse.issparse(X):
        return X.tocsr()[rows]
    return X[rows] if hasattr(X, "shape") else [X[row] for row in rows]
