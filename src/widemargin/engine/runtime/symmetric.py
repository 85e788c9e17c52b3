"""In-place operations on large symmetric matrices that are stored in their lower triangle.

BLAS is limited to one thread, so the work is split into bands of rows for the executor. The bands
depend only on the matrix size, and each is short enough for Ctrl-C to be handled promptly.
"""

import numpy as np
from scipy.linalg import blas, lapack

from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.engine.runtime.jit import jit
from widemargin.engine.runtime.threads import Executor

BAND_ROWS = 384


def add_products(matrix: Array, block: Array, sign: int, executor: Executor) -> None:
    """matrix += sign block' block"""

    def add_band(band: slice) -> None:
        band_columns, combine = block[:, band], np.add if sign > 0 else np.subtract
        for columns in slice(band.start), band:
            combine(
                matrix[band, columns], band_columns.T @ block[:, columns], out=matrix[band, columns]
            )

    executor.map(
        add_band, make_batches(len(matrix), min(BAND_ROWS, max(64, len(matrix) / 6)))[::-1]
    )


@jit
def copy_lower_to_upper(matrix: Array, size: int) -> None:
    """Copy the lower triangle of matrix[:size, :size] to its upper triangle."""
    for start in range(0, size, 16):  # one band at a time, for cache locality
        for j in range(start, size):
            for i in range(start, start + 16 if start + 16 < j else j):
                matrix[i, j] = matrix[j, i]


def factorize_cholesky(matrix: Array, executor: Executor) -> bool:
    """Overwrite `matrix` with L, where matrix = L L'. Return whether it is positive definite."""
    bands = make_batches(len(matrix), BAND_ROWS)
    for index, pivots in enumerate(bands):
        left_block = matrix[pivots, : pivots.start]
        diagonal_block, info = lapack.dpotrf(
            matrix[pivots, pivots] - left_block @ left_block.T, lower=True
        )
        if info:
            return False
        matrix[pivots, pivots], matrix[pivots, pivots.stop :] = diagonal_block, 0
        inverse = lapack.dtrtri(diagonal_block, lower=True)[0].T

        def solve_band(
            band: slice,
            pivots: slice = pivots,
            left_block: Array = left_block,
            inverse: Array = inverse,
        ) -> None:
            matrix[band, pivots] = (
                matrix[band, pivots] - matrix[band, : pivots.start] @ left_block.T
            ) @ inverse

        executor.map(solve_band, bands[index + 1 :])
    return True


def solve_lower(factor: Array, vector: Array, transposed: bool = False) -> Array:
    """Return L^-1 vector, or L'^-1 vector if `transposed`, where L is `factor`."""
    return blas.dtrsv(factor.T, vector, lower=False, trans=not transposed)
