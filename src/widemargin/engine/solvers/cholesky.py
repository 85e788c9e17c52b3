"""A Cholesky factorization H = R'R that adds or removes one variable in O(size^2).

R is upper triangular and row-major. Beyond `size`, its rows and the vectors used with it are padded
with one SIMD vector of zeros, so loops may overrun the end. Each row of `transformed` holds R'^-1 v
for some vector v.
"""

import numpy as np

from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit_internal, jit_internal_reductions


@jit_internal
def solve_lower(factor: Array, size: int, vector: Array) -> None:
    """vector <- R'^-1 vector"""
    width, lanes = factor.shape[1], simd.count_lanes(factor)
    for i in range(size):
        solved = vector[i] = vector[i] / factor[i, i]
        for j in range(i + 1, size, lanes):
            row = simd.load(factor, i * width + j)
            simd.store(vector, j, simd.multiply_add(-solved, row, simd.load(vector, j)))


@jit_internal
def solve_upper(factor: Array, size: int, vector: Array) -> None:
    """vector <- R^-1 vector"""
    width, lanes = factor.shape[1], simd.count_lanes(factor)
    for i in range(size - 1, -1, -1):
        partial_sums = simd.fill(factor, 0.0)
        for j in range(i + 1, size, lanes):
            partial_sums = simd.multiply_add(
                simd.load(factor, i * width + j), simd.load(vector, j), partial_sums
            )
        vector[i] = (vector[i] - simd.reduce_sum(partial_sums)) / factor[i, i]


@jit_internal_reductions
def dot(a: Array, b: Array, size: int) -> float:
    result = 0.0
    for i in range(size):
        result += a[i] * b[i]
    return result


@jit_internal
def remove_variable(
    factor: Array, size: int, index: int, transformed: Array, scratch: Array
) -> None:
    """Delete row and column `index` of H: shift the later columns of R left, and restore its
    triangular form with Givens rotations."""
    simd.disable_loop_optimizations()
    width, lanes = factor.shape[1], simd.count_lanes(factor)
    for i in range(index):
        for j in range(i * width + index, i * width + size, lanes):
            simd.store(factor, j, simd.load(factor, j + 1))
    for j in range(index, size + lanes + 1):
        scratch[j] = factor[index, j]
    for i in range(index, size - 1):
        norm = np.sqrt(scratch[i + 1] ** 2 + factor[i + 1, i + 1] ** 2)
        cosine, sine = scratch[i + 1] / norm, factor[i + 1, i + 1] / norm
        for j in range(i + 1, size + 1, lanes):
            upper_row, lower_row = simd.load(scratch, j), simd.load(factor, (i + 1) * width + j)
            simd.store(
                factor, i * width + j - 1, simd.multiply_add(cosine, upper_row, sine * lower_row)
            )
            simd.store(scratch, j, simd.multiply_add(-sine, upper_row, cosine * lower_row))
        for k in range(len(transformed)):
            above, below = transformed[k, i], transformed[k, i + 1]
            transformed[k, i] = cosine * above + sine * below
            transformed[k, i + 1] = cosine * below - sine * above
    factor[size - 1, size - 1] = 0
    for k in range(len(transformed)):
        transformed[k, size - 1] = 0
