"""Every kernel formulation as one quadratic program over signed multipliers b:

    minimize  b'Kb / 2 + linear'b   subject to   lower <= b <= upper,

and to one equality constraint per group: the sum of b over the group keeps its value at `start`.
The two classification builders also accept arrays with a leading axis, for several problems of one
size.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit


class Dual(NamedTuple):
    rows: Array  # each variable's training row; variables that share a row are adjacent
    linear: Array
    lower: Array
    upper: Array
    start: Array
    groups: Array  # int8, from 0 to n_groups - 1
    n_groups: int

    def select_variables(self, variables: Array) -> "Dual":
        rows, linear, lower, upper, start, groups = (array[variables] for array in self[:6])
        return Dual(rows, linear, lower, upper, start, groups, self.n_groups)


def build_classification_dual(rows: Array, signs: Array, costs: Array) -> Dual:
    """C-SVC: b = sign * alpha with 0 <= alpha <= cost."""
    lower, upper = _compute_signed_bounds(signs, costs)
    return Dual(rows, -signs, lower, upper, np.zeros(rows.shape), np.zeros(rows.shape, np.int8), 1)


def build_nu_classification_dual(rows: Array, signs: Array, weights: Array, nu: float) -> Dual:
    """nu-SVC: 0 <= alpha <= weight, and the alphas of each class sum to `nu` / 2 of the total
    weight."""
    lower, upper = _compute_signed_bounds(signs, weights)
    class_total = nu * weights.sum(axis=-1, keepdims=True) / 2
    start = fill_to_total(upper, class_total) - fill_to_total(-lower, class_total)
    return Dual(rows, np.zeros(rows.shape), lower, upper, start, (signs < 0).astype(np.int8), 2)


def build_regression_dual(rows: Array, y: Array, costs: Array, epsilon: float) -> Dual:
    """epsilon-SVR: each row has two variables, alpha and -alpha*."""
    signs = np.tile([1.0, -1.0], len(rows))
    problem = build_classification_dual(rows.repeat(2), signs, costs.repeat(2))
    return problem._replace(linear=epsilon * signs - y.repeat(2))


def build_nu_regression_dual(rows: Array, y: Array, costs: Array, nu: float) -> Dual:
    """nu-SVR: the alphas and the alpha*s each sum to `nu` / 2 of the total cost."""
    problem, alphas = (
        build_regression_dual(rows, y, costs, 0.0),
        fill_to_total(costs, nu * costs.sum() / 2),
    )
    groups = np.tile(np.array([0, 1], np.int8), len(rows))
    return problem._replace(start=np.c_[alphas, -alphas].ravel(), groups=groups, n_groups=2)


def build_one_class_dual(rows: Array, weights: Array, nu: float) -> Dual:
    """One-class SVM: 0 <= b <= weight, and b sums to `nu` of the total weight."""
    zeros = np.zeros(len(rows))
    start = weights.copy() if nu == 1 else fill_to_total(weights, nu * weights.sum())
    return Dual(rows, zeros, zeros, weights, start, zeros.astype(np.int8), 1)


def with_feasible_start(problem: Dual, initial_multipliers: Array | None) -> Dual:
    """`problem` with a feasible start close to `initial_multipliers`, unless they are None."""
    if initial_multipliers is None:
        return problem
    start = np.clip(initial_multipliers, problem.lower, problem.upper)
    for group in range(problem.n_groups):
        in_group = problem.groups == group
        restore_group_sum(
            start, problem.lower, problem.upper, in_group, (start - problem.start)[in_group].sum()
        )
    return problem._replace(start=start)


@jit
def restore_group_sum(
    multipliers: Array, lower: Array, upper: Array, is_eligible: Array, excess: float
) -> None:
    """Subtract `excess` from the sum of the eligible multipliers, within their bounds. Free
    variables absorb it in proportion if they can. Otherwise as few bounded variables as possible
    move, nonzero ones before zero ones."""
    bounds, sign = (lower, 1.0) if excess > 0 else (upper, -1.0)
    remaining, free_capacity = abs(excess), 0.0
    for i in range(len(is_eligible)):
        if is_eligible[i] and lower[i] < multipliers[i] < upper[i]:
            free_capacity += min(remaining, abs(multipliers[i] - bounds[i]))
    fraction, max_move = remaining / free_capacity if free_capacity > remaining else 1.0, remaining
    for pass_index in range(3):
        for i in range(len(is_eligible)):
            priority = 0 if lower[i] < multipliers[i] < upper[i] else 1 if multipliers[i] else 2
            if is_eligible[i] and priority == pass_index and remaining > 0:
                distance = abs(multipliers[i] - bounds[i])
                move = min(remaining, fraction * min(max_move, distance))
                multipliers[i] = bounds[i] if move == distance else multipliers[i] - sign * move
                remaining -= move
        if fraction < 1:
            return


def scale_bounds(problem: Dual, factors: Array) -> Dual:
    """A factor of zero fixes a variable at zero, as if its row were absent."""
    lower, upper = (
        np.where(factors > 0, bound, 0) * factors for bound in (problem.lower, problem.upper)
    )
    return problem._replace(lower=lower, upper=upper)


def fill_to_total(limits: Array, total: Array | float) -> Array:
    """Values that sum to `total` along the last axis. Each reaches its limit before the next is
    nonzero."""
    preceding_sums = np.zeros(limits.shape)
    np.cumsum(limits[..., :-1], axis=-1, out=preceding_sums[..., 1:])
    return np.minimum(np.maximum(total - preceding_sums, 0), limits)


def deduplicate_rows(rows: Array) -> tuple[Array, Array | None]:
    """Remove adjacent duplicates. Also return the inverse indices, as `np.unique` does, or None if
    there were no duplicates."""
    differs_from_previous = rows[1:] != rows[:-1]
    if differs_from_previous.all():
        return rows, None
    is_first = np.concatenate(([True], differs_from_previous))
    return rows[is_first], np.cumsum(is_first) - 1


def merge_duplicate_rows(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Sum the weights of adjacent duplicate rows, and drop the rows whose sum is zero."""
    rows, inverse_indices = deduplicate_rows(rows)
    weights = weights if inverse_indices is None else np.bincount(inverse_indices, weights)
    return rows[weights != 0], weights[weights != 0]


def _compute_signed_bounds(signs: Array, costs: Array) -> tuple[Array, Array]:
    return np.where(signs > 0, 0.0, -costs), np.where(signs > 0, costs, 0.0)


def snap_to_bounds(problem: Dual, multipliers: Array) -> Array:
    """Move multipliers onto any bound that they miss only by the rounding of their sum. Such a
    multiplier would count as free, and fix the intercept at an end of its optimal interval."""
    noise = 2.0**-50 * np.abs(multipliers).sum()
    nearest = np.where(
        multipliers - problem.lower < problem.upper - multipliers, problem.lower, problem.upper
    )
    return np.where(np.abs(multipliers - nearest) <= noise, nearest, multipliers)
