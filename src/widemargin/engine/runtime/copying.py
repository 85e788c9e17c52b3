"""Parallel row copies, since one core reaches only part of the memory bandwidth."""

import numpy as np

from widemargin.engine.runtime.arrays import Array, Matrix, make_batches
from widemargin.engine.runtime.threads import Executor

BATCH_ELEMENTS = 1 << 17  # 1 MB of float64 per task


def take_rows(X: Matrix, rows: Array, executor: Executor) -> Matrix:
    """Return X[rows]. The indices must be in range, and are not checked."""
    if type(X) is not np.ndarray or not X.flags.c_contiguous:
        return X[rows]
    result = np.empty((len(rows), X.shape[1]), X.dtype)
    slices = make_batches(len(rows), BATCH_ELEMENTS / X.shape[1])
    executor.map(lambda batch: X.take(rows[batch], 0, result[batch], "clip"), slices)
    return result
