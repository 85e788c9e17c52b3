"""Newton steps on one float64 tile, for problems so ill-conditioned that SMO converges slowly.

This is a primal active-set method. The variables of the basis move to their joint optimum, with the
others fixed. A variable that reaches a bound leaves the basis, and then the maximal violators
enter. The bounds and the group sums always hold, and the objective never increases. A variable that
makes the Hessian singular or indefinite gets a tiny pivot, so that the next step follows the flat
direction to a bound. The method stops at `tol`, or when rounding prevents further progress.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.tile import Tile, add_tile_product, fetch_row_slot
from widemargin.engine.problems.optimality import KktViolations
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit, jit_internal
from widemargin.engine.solvers import cholesky

# A squared pivot below this fraction of its diagonal entry is mostly rounding error.
SINGULAR_PIVOT_RATIO = 2e-15
# Adding several violators per round amortizes the update of the tile's gradient.
MIN_ENTERING, ENTERING_FRACTION = 4, 1 / 32
MAX_STALLED_ROUNDS, MAX_ROUNDS_PER_VARIABLE = 4, 10
# Multiply-adds per compiled call, limited so that Ctrl-C is handled promptly.
MAX_CALL_OPERATIONS = 2e8
PADDING = simd.NARROW_BYTES // 8 + 2


class Basis(NamedTuple):
    variables: Array  # indices in the tile; the last element is their count
    factor: Array  # of K + augmentation * [same group], which equals K in feasible directions
    transformed: Array  # R'^-1 times each group's indicator vector, then times the gradient
    scratch: Array  # (2, width)
    augmentation: float


def iterate_newton_rounds(
    tile: Tile,
    gradient: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    groups: Array,
    n_groups: int,
    tol: float,
    max_steps: float,
) -> Iterator[int]:
    """Update `multipliers` and `gradient` in place, and yield the step count of each round."""
    size = len(gradient)
    width = (size + PADDING) | 8  # a power-of-two stride would cause cache conflicts
    augmentation = (
        float(np.median(np.abs(tile.diagonal))) or float(np.abs(tile.diagonal).max()) or 1.0
    )
    arrays = np.zeros((size, width)), np.zeros((n_groups + 1, width)), np.zeros((2, width))
    basis = Basis(np.zeros(size + 1, np.intp), *arrays, augmentation)
    kkt = KktViolations(lower, upper, groups, n_groups)
    constrained_point = multipliers, lower, upper, groups
    stalled_rounds, best_gap, is_first_round = 0, np.inf, True
    for _ in range(MAX_ROUNDS_PER_VARIABLE * size):
        gap = kkt.evaluate_point(gradient, multipliers)
        if not gap > tol or stalled_rounds == MAX_STALLED_ROUNDS or max_steps <= 0:
            return
        basis_variables = basis.variables[: basis.variables[-1]]
        rho = kkt.rho
        for group in range(n_groups):
            if len(group_variables := basis_variables[groups[basis_variables] == group]):
                rho[group] = gradient[group_variables].mean()
        reduced_gradient = gradient - rho[groups]
        if is_first_round:
            entering = ((lower < multipliers) & (multipliers < upper)).nonzero()[0]
        else:
            can_move = np.where(reduced_gradient > 0, multipliers > lower, multipliers < upper)
            violation = np.abs(reduced_gradient) * can_move
            violation[basis_variables] = 0
            entering_count = max(MIN_ENTERING, int(ENTERING_FRACTION * len(basis_variables)))
            entering = np.argsort(-violation)[:entering_count]
            entering = entering[violation[entering] > tol / 4]
        previous = multipliers.copy()
        steps = _optimize_basis(
            tile, basis, entering, reduced_gradient, *constrained_point, float(max_steps)
        )
        max_steps -= steps
        changes = multipliers - previous
        add_tile_product(tile, changes, gradient)
        decrease = -(changes * (reduced_gradient + gradient - rho[groups])).sum() / 2
        stalled_rounds = (
            0
            if decrease > 1e-14 * np.abs(changes * gradient).sum() or gap < best_gap
            else stalled_rounds + 1
        )
        best_gap, is_first_round = min(best_gap, gap), False
        yield steps


@jit
def _optimize_basis(
    tile: Tile,
    basis: Basis,
    entering: Array,
    reduced_gradient: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    groups: Array,
    max_steps: float,
) -> int:
    """Add `entering` to the basis, step to the optimum of the basis, and return the step count."""
    simd.disable_loop_optimizations()
    variables, factor, transformed = basis.variables, basis.factor, basis.transformed
    size, direction = variables[-1], basis.scratch[0]
    for i in range(size):
        transformed[-1, i] = reduced_gradient[variables[i]]
    cholesky.solve_lower(factor, size, transformed[-1])
    operation_count, singular_variable, squared_pivot, scale = 0.0, -1, 0.0, 0.0
    for entry in range(len(entering)):
        scale = abs(tile.diagonal[entering[entry]]) + basis.augmentation
        squared_pivot = _add_variable(
            tile,
            basis,
            size,
            entering[entry],
            reduced_gradient,
            groups,
            SINGULAR_PIVOT_RATIO * scale,
        )
        size += 1
        operation_count += size * size
        singular_variable = -1 if squared_pivot > SINGULAR_PIVOT_RATIO * scale else entering[entry]
        if singular_variable >= 0 or operation_count > MAX_CALL_OPERATIONS:
            break

    steps = 0
    while size and steps < max_steps:
        residual = basis.scratch[1]
        _project_gradient(transformed, size, residual)
        for i in range(size + PADDING):
            direction[i] = -residual[i] if i < size else 0.0
        cholesky.solve_upper(factor, size, direction)
        _zero_group_sums(basis, size, groups)
        step_length, blocking = 1.0, -1
        for i in range(size):
            k = variables[i]
            bound = upper[k] if direction[i] > 0 else lower[k]
            distance = bound - multipliers[k]
            if abs(distance) < step_length * abs(direction[i]):
                step_length, blocking = distance / direction[i], i
        for i in range(size):
            k = variables[i]
            updated = multipliers[k] + step_length * direction[i]
            if i == blocking:
                updated = upper[k] if direction[i] > 0 else lower[k]
            multipliers[k] = (
                lower[k] if updated < lower[k] else upper[k] if updated > upper[k] else updated
            )
            transformed[-1, i] -= step_length * residual[i]
        steps += 1
        operation_count += 3 * size * size
        if blocking < 0:
            break
        size = _remove_variable(basis, size, blocking)
        if operation_count > 2 * MAX_CALL_OPERATIONS:
            break
    # A substituted pivot that no removal has repaired would corrupt every later pivot.
    if size and variables[size - 1] == singular_variable:
        last_squared_pivot = factor[size - 1, size - 1] ** 2
        if last_squared_pivot < max(SINGULAR_PIVOT_RATIO * 100 * scale, -100 * squared_pivot):
            size = _remove_variable(basis, size, size - 1)
    variables[-1] = size
    return steps


@jit_internal
def _add_variable(
    tile: Tile,
    basis: Basis,
    size: int,
    variable: int,
    reduced_gradient: Array,
    groups: Array,
    min_squared_pivot: float,
) -> float:
    """Append `variable` to the basis and return its squared pivot. The factor uses at least
    `min_squared_pivot`."""
    simd.disable_loop_optimizations()
    variables = basis.variables
    factor = basis.factor
    transformed = basis.transformed
    column = basis.scratch[0]
    slot = fetch_row_slot(tile, variable)
    for i in range(size):
        is_same_group = groups[variables[i]] == groups[variable]
        column[i] = tile.values[slot, variables[i]] + basis.augmentation * is_same_group
    for i in range(size, size + PADDING):
        column[i] = 0.0
    cholesky.solve_lower(factor, size, column)
    squared_pivot = (
        tile.values[slot, variable] + basis.augmentation - cholesky.dot(column, column, size)
    )
    variables[size] = variable
    factor[size, size] = np.sqrt(
        squared_pivot if squared_pivot > min_squared_pivot else min_squared_pivot
    )
    for i in range(size):
        factor[i, size] = column[i]
    for k in range(len(transformed)):
        entry = (
            reduced_gradient[variable]
            if k == len(transformed) - 1
            else 1.0 * (k == groups[variable])
        )
        remainder = entry - cholesky.dot(column, transformed[k], size)
        transformed[k, size] = remainder / factor[size, size]
    return squared_pivot


@jit_internal
def _remove_variable(basis: Basis, size: int, index: int) -> int:
    simd.disable_loop_optimizations()
    cholesky.remove_variable(basis.factor, size, index, basis.transformed, basis.scratch[1])
    for i in range(index, size - 1):
        basis.variables[i] = basis.variables[i + 1]
    return size - 1


@jit_internal
def _project_gradient(transformed: Array, size: int, residual: Array) -> None:
    """Write to `residual` the gradient minus its projection on the one or two group indicators."""
    first, second, gradient = transformed[0], transformed[-2], transformed[-1]
    aa, bb = cholesky.dot(first, first, size), cholesky.dot(second, second, size)
    ag, bg = cholesky.dot(first, gradient, size), cholesky.dot(second, gradient, size)
    ab = cholesky.dot(first, second, size)
    determinant = aa * bb - ab * ab
    if determinant > 1e-13 * aa * bb:
        a, b = (ag * bb - bg * ab) / determinant, (bg * aa - ag * ab) / determinant
    else:  # only one group is in the basis
        a, b = (ag / aa, 0.0) if aa > bb else (0.0, bg / bb)
    for i in range(size):
        residual[i] = gradient[i] - a * first[i] - b * second[i]


@jit_internal
def _zero_group_sums(basis: Basis, size: int, groups: Array) -> None:
    """Adjust the direction's largest entry in each group so that the group sums to exactly zero."""
    direction = basis.scratch[0]
    for group in range(len(basis.transformed) - 1):
        total, largest = 0.0, -1
        for i in range(size):
            if groups[basis.variables[i]] == group:
                total += direction[i]
                if largest < 0 or abs(direction[i]) > abs(direction[largest]):
                    largest = i
        if largest >= 0:
            direction[largest] -= total
