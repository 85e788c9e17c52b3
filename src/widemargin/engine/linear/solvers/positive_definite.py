"""Solvers for positive semi-definite systems: Cholesky factorisation and conjugate gradients."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from widemargin.engine.runtime import symmetric
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor

# Relative ridges to try, from the diagonal's rounding error up to a multiple of the diagonal.
_RIDGES = (0.0, *np.logspace(-15, 3, 10))
# One LAPACK call takes about 20 ms at this order. Larger matrices are factorised in parallel bands.
MAX_LAPACK_ORDER = 1200


class Cholesky:
    """The factor of `matrix` plus `diagonal`. If rounding makes that singular, the smallest
    sufficient ridge is added, which still gives a descent direction."""

    def __init__(self, matrix: Array, diagonal: Array | float, executor: Executor) -> None:
        diagonal = np.maximum(matrix.diagonal(), 1e-300) + diagonal
        self._factor = factor = np.empty(matrix.shape)
        for ridge in _RIDGES:
            factor[:] = matrix
            np.fill_diagonal(factor, diagonal * (1 + ridge))
            if len(factor) > MAX_LAPACK_ORDER:
                is_factorized = symmetric.factorize_cholesky(factor, executor)
            else:
                is_factorized = not lapack.dpotrf(factor.T, overwrite_a=True, clean=False)[1]
            if is_factorized:
                return
        raise ValueError("The values of X overflow float64 when squared. Scale the columns.")

    def solve(self, rhs: Array) -> Array:
        return self.solve_upper(symmetric.solve_lower(self._factor, rhs))

    def solve_upper(self, rhs: Array) -> Array:
        return symmetric.solve_lower(self._factor, rhs, transposed=True)


def solve_conjugate_gradients(
    matvec: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    max_steps: int,
    tolerance: float,
) -> Array:
    """Stop when a step gains less than `tolerance` times the mean decrease per step so far."""
    solution, residual = np.zeros_like(rhs), rhs.copy()
    direction = precondition(residual)
    residual_norm, decrease = np.vdot(residual, direction), 0.0
    for step in range(1, max_steps + 1):
        product = matvec(direction)
        if not (residual_norm and (curvature := np.vdot(direction, product)) > 0):
            break
        solution += residual_norm / curvature * direction
        residual -= residual_norm / curvature * product
        decrease += (gain := residual_norm**2 / curvature)
        if step * gain < tolerance * decrease:
            break
        preconditioned = precondition(residual)
        residual_norm, previous_norm = np.vdot(residual, preconditioned), residual_norm
        direction = preconditioned + residual_norm / previous_norm * direction
    return solution
