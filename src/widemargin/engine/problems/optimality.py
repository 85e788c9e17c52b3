"""The distance of multipliers from optimality, by the Karush-Kuhn-Tucker (KKT) conditions.

Within a group, decreasing one multiplier and increasing another lowers the objective if the first
has the larger gradient. The KKT gap, which `tol` bounds, is the largest such difference among the
variables that can move: that of the maximal violating pair.
"""

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit_internal, jit_reductions, jitable

_MAX_GRADIENT, _MIN_GRADIENT, RHO, _FREE_COUNT = range(4)


class KktSummary:
    """A per-group summary of the KKT conditions at one point.

    A group's rho is the multiplier of its equality constraint, which equals the gradient of every
    free variable at the optimum. A variable's violation is the distance of its gradient from rho in
    a feasible direction. It is negative if the variable is at a bound and satisfies its condition.
    """

    # Per group: the maximum gradient among the variables that can decrease, the minimum among those
    # that can increase, rho, and the number of free variables.
    summary: Array
    rho: Array
    n_free: int
    max_absolute_gap: float  # the largest absolute KKT gap of any group

    def merge_summaries(self, summaries: Array) -> float:
        """Combine the summaries of disjoint subsets of the variables, and return the KKT gap."""
        maxima, minima, rho, counts = np.moveaxis(summaries, -1, 0)
        free_sums = (rho * counts).sum(axis=0)
        totals = np.c_[maxima.max(axis=0), minima.min(axis=0), free_sums, counts.sum(axis=0)]
        for group in totals:
            group[RHO] = _compute_rho(*group)
        return self._set_summary(totals)

    def get_min_extreme_violation(self) -> float:
        """The smallest violation that a member of a maximal violating pair can have."""
        violations = (
            min(group[_MAX_GRADIENT] - group[RHO], group[RHO] - group[_MIN_GRADIENT])
            for group in self._group_summaries
        )
        return max(min(violations), -self.max_absolute_gap)

    def _set_summary(self, summary: Array) -> float:
        groups = summary.tolist()
        gaps = [group[_MAX_GRADIENT] - group[_MIN_GRADIENT] for group in groups]
        self.summary, self.rho = summary, summary[:, RHO].copy()
        self.n_free = int(sum(group[_FREE_COUNT] for group in groups))
        self.max_absolute_gap = min(max(map(abs, gaps)), 1e300)
        self._group_summaries = groups
        return max(gaps)


class KktViolations(KktSummary):
    """Also holds each variable's violation and direction code. The code is twice the variable's
    group, plus 1 if the violation calls for a decrease."""

    def __init__(self, lower: Array, upper: Array, groups: Array, n_groups: int) -> None:
        self.violations, self.direction_codes = np.empty(len(lower)), np.empty(len(lower), np.int8)
        self._constraints, self._summary_buffer = (lower, upper, groups), np.empty((n_groups, 4))

    def evaluate_point(self, gradient: Array, multipliers: Array) -> float:
        """Update every field, and return the KKT gap. It is negative if all the conditions hold
        strictly."""
        summary = self.summarize_groups(gradient, multipliers)
        return self.update_violations(gradient, multipliers, summary)

    def summarize_groups(self, gradient: Array, multipliers: Array) -> Array:
        _summarize_groups(gradient, multipliers, *self._constraints, self._summary_buffer)
        return self._summary_buffer

    def update_violations(self, gradient: Array, multipliers: Array, summary: Array) -> float:
        """Return the KKT gap of `summary`, which may cover more variables than these."""
        _compute_violations(
            gradient,
            multipliers,
            *self._constraints,
            summary,
            self.violations,
            self.direction_codes,
        )
        return self._set_summary(summary)


def compute_nu_scaling(rho: Array) -> tuple[Array, Array]:
    """From the two `rho` values of a nu-SVC solution, compute the scale that puts the margins at +1
    and -1, and the scaled intercept. The scale is 1 if there is no margin, as when rows
    coincide."""
    positive_rho, negative_rho = rho.T
    scale = 2 / np.where(positive_rho > negative_rho, positive_rho - negative_rho, 2.0)
    return scale, -scale * (positive_rho + negative_rho) / 2


@jitable
def _compute_rho(max_gradient: float, min_gradient: float, free_sum: float, n_free: float) -> float:
    if n_free:
        return free_sum / n_free
    if max_gradient > -np.inf:
        return (max_gradient + min_gradient) / 2 if min_gradient < np.inf else max_gradient
    return min_gradient if min_gradient < np.inf else 0.0


@jit_internal
def evaluate_kkt(
    gradient: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    groups: Array,
    summary: Array,
    violations: Array,
    direction_codes: Array,
) -> None:
    """`KktViolations.evaluate_point` for compiled code."""
    _summarize_groups(gradient, multipliers, lower, upper, groups, summary)
    _compute_violations(
        gradient, multipliers, lower, upper, groups, summary, violations, direction_codes
    )


@jit_reductions
def _summarize_groups(
    gradient: Array, multipliers: Array, lower: Array, upper: Array, groups: Array, summary: Array
) -> None:
    for group in range(len(summary)):
        max_gradient, min_gradient, free_sum, n_free = -np.inf, np.inf, 0.0, 0.0
        for i in range(len(gradient)):
            value = gradient[i]
            can_decrease = (multipliers[i] > lower[i]) & (groups[i] == group)
            can_increase = (multipliers[i] < upper[i]) & (groups[i] == group)
            max_candidate = value if can_decrease else -np.inf
            min_candidate = value if can_increase else np.inf
            max_gradient = max_candidate if max_candidate > max_gradient else max_gradient
            min_gradient = min_candidate if min_candidate < min_gradient else min_gradient
            free_sum += value if can_decrease & can_increase else 0.0
            n_free += 1.0 if can_decrease & can_increase else 0.0
        summary[group, _MAX_GRADIENT], summary[group, _MIN_GRADIENT] = max_gradient, min_gradient
        summary[group, RHO] = _compute_rho(max_gradient, min_gradient, free_sum, n_free)
        summary[group, _FREE_COUNT] = n_free


@jit_reductions
def _compute_violations(
    gradient: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    groups: Array,
    summary: Array,
    violations: Array,
    direction_codes: Array,
) -> None:
    first_rho, last_rho = summary[0, RHO], summary[len(summary) - 1, RHO]
    for i in range(len(gradient)):
        excess = gradient[i] - (last_rho if groups[i] else first_rho)
        decrease_violation = excess if multipliers[i] > lower[i] else -np.inf
        increase_violation = -excess if multipliers[i] < upper[i] else -np.inf
        violations[i] = (
            decrease_violation if decrease_violation > increase_violation else increase_violation
        )
        direction_codes[i] = 2 * groups[i] + (decrease_violation > increase_violation)
