"""Solves the folds of a problem that is a single float64 tile, in one compiled call.

With many small class pairs, the overhead of the outer loop for each fold would be several times the
cost of its few SMO steps. A fold that SMO does not finish is left for the outer loop.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.tile import Tile, add_tile_product
from widemargin.engine.problems.dual import Dual, restore_group_sum
from widemargin.engine.problems.optimality import RHO, evaluate_kkt
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit
from widemargin.engine.solvers.interface import Folds
from widemargin.engine.solvers.smo import SmoScratch, take_smo_steps

# A fold that needs more steps goes to the outer loop, which can switch to Newton steps.
STEPS_PER_VARIABLE = 10


class FoldScratch(NamedTuple):
    smo: SmoScratch
    vectors: Array
    all_eligible: Array
    direction_codes: Array
    summary: Array

    @classmethod
    def from_tile(cls, tile: Tile, n_groups: int) -> "FoldScratch":
        size = len(tile.diagonal)
        arrays = np.empty((5, size)), np.ones(size, bool), np.empty(size, np.int8)
        return cls(SmoScratch.from_tile(tile, n_groups), *arrays, np.empty((n_groups, 4)))


def refit_folds(tile: Tile, problem: Dual, factors: Array, folds: Folds, tol: float) -> Array:
    """Update `folds` in place, for `problem` with its bounds multiplied by each row of `factors`.
    With one group, the initial multipliers need not be feasible. Return the indices of the unsolved
    folds."""
    max_steps = STEPS_PER_VARIABLE * len(problem.rows)
    solve_tile_folds(
        tile, problem, factors, folds, tol, max_steps, FoldScratch.from_tile(tile, problem.n_groups)
    )
    return (folds.gaps > tol).nonzero()[0]


@jit
def solve_tile_folds(
    tile: Tile,
    problem: Dual,
    factors: Array,
    folds: Folds,
    tol: float,
    max_steps: int,
    scratch: FoldScratch,
) -> None:
    simd.disable_loop_optimizations()
    vectors, groups, summary = scratch.vectors, problem.groups, scratch.summary
    gradient, lower, upper, changes, violations = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
    )
    for fold in range(len(factors)):
        multipliers, rho, excess = folds.multipliers[fold], folds.rho[fold], 0.0
        for i in range(len(groups)):
            factor, changes[i] = factors[fold, i], -multipliers[i]
            lower[i] = factor * problem.lower[i] if factor else 0.0
            upper[i] = factor * problem.upper[i] if factor else 0.0
            multipliers[i] = min(upper[i], max(lower[i], multipliers[i]))
            excess += multipliers[i]
        if len(rho) == 1 and excess:
            restore_group_sum(multipliers, lower, upper, scratch.all_eligible, excess)
        for i in range(len(groups)):
            changes[i] += multipliers[i]
            gradient[i] = folds.sums[fold, i] + problem.linear[i]
        add_tile_product(tile, changes, gradient)
        for is_solved in False, True:
            evaluate_kkt(
                gradient,
                multipliers,
                lower,
                upper,
                groups,
                summary,
                violations,
                scratch.direction_codes,
            )
            for group in range(len(rho)):
                rho[group] = summary[group, RHO]
            if not is_solved:
                folds.steps[fold], folds.gaps[fold] = take_smo_steps(
                    tile,
                    gradient,
                    multipliers,
                    lower,
                    upper,
                    groups,
                    rho,
                    tol,
                    max_steps,
                    scratch.smo,
                )
        for i in range(len(groups)):
            folds.sums[fold, i] = gradient[i] - problem.linear[i]
