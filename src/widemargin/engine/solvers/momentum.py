"""Momentum steps in the direction of the recent SMO steps.

On an ill-conditioned problem, SMO zigzags across a narrow valley. The net change in the multipliers
since the start of the last momentum step points along the valley, and the product of the tile with
that direction is already known: it is the change in the gradient. An exact line search therefore
costs about three SMO steps, and halves the step count of hard problems.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.tile import Tile
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, allocate_aligned
from widemargin.engine.runtime.jit import as_index, jit_internal

# The minimum number of SMO steps between momentum steps: in total, and per free variable.
MIN_STEP_INTERVAL, STEPS_PER_FREE_VARIABLE = 24, 0.12
# Excluding a variable from the direction costs a tile row. While many variables are reaching their
# bounds, the direction is not yet stable.
MAX_BOUNDED_FRACTION = 0.08
# Variables that would reach a bound within BLOCKING_FRACTION of the step are excluded. The others
# stop just before their bounds, so that only SMO sets a variable to a bound.
BLOCKING_FRACTION, FRACTION_TO_BOUNDARY = 0.7, 0.99


class Momentum(NamedTuple):
    direction: Array  # float64, per variable of the tile; zero unless `is_moved`
    moved: Array  # indices of the variables that were free at the last momentum step or moved since
    is_moved: Array
    previous_gradient: Array  # before the multipliers changed by `direction`
    product: Array  # of the tile with `direction`

    @classmethod
    def from_tile(cls, tile: Tile) -> "Momentum":
        width = tile.values.shape[1]
        previous_gradient, product = allocate_aligned((2, width), tile.values.dtype)
        moved_arrays = np.empty(width + 1, np.intp), np.empty(width, bool)
        return cls(np.empty(width), *moved_arrays, previous_gradient, product)


@jit_internal
def record_move(momentum: Momentum, count: int, variable: int, move: float) -> int:
    """Add `move` to the direction, and return the new `count` of moved variables."""
    momentum.direction[variable] += move
    momentum.moved[count] = variable
    count += not momentum.is_moved[variable]
    momentum.is_moved[variable] = True
    return count


@jit_internal
def take_momentum_step(
    tile: Tile,
    momentum: Momentum,
    count: int,
    gradient: Array,
    multipliers: Array,
    constraints: tuple[Array, Array, Array],
    max_length: float,
) -> tuple[int, float]:
    """Return the new `count` of moved variables, and the step length in units of the direction. A
    length of zero resets the direction."""
    simd.disable_loop_optimizations()
    direction, moved, is_moved, previous_gradient, product = momentum
    lower, upper, _ = constraints
    for offset in range(0, len(gradient), simd.count_lanes(gradient)):
        simd.store(
            product, offset, simd.load(gradient, offset) - simd.load(previous_gradient, offset)
        )
        simd.store(previous_gradient, offset, simd.load(gradient, offset))
    n_free = as_index(0)
    for k in range(count):  # partition, with the free variables first
        i = moved[k]
        is_moved[i] = is_free = (lower[i] < multipliers[i]) & (multipliers[i] < upper[i])
        moved[k], moved[n_free] = moved[n_free], i
        n_free += is_free
    length = 0.0
    if max_length > 2 and count - n_free < MAX_BOUNDED_FRACTION * n_free:
        for k in range(n_free, count):
            _adjust_direction(tile, momentum, moved[k], -direction[moved[k]])
        for attempt in range(2):
            length, feasible_length = _search_line(
                tile, momentum, n_free, gradient, multipliers, constraints, length
            )
            if attempt or feasible_length >= BLOCKING_FRACTION * length:
                length = min(length, max_length, FRACTION_TO_BOUNDARY * feasible_length)
                break
    for k in range(count):
        i = moved[k]
        direction[i] *= length
        multipliers[i] += direction[i]
    if length:
        add_scaled_row(gradient, length, product, len(gradient))
    return n_free, length


@jit_internal
def _search_line(
    tile: Tile,
    momentum: Momentum,
    count: int,
    gradient: Array,
    multipliers: Array,
    constraints: tuple[Array, Array, Array],
    trial_length: float,
) -> tuple[float, float]:
    """Exclude the variables that block a step of `trial_length`. Return the optimal length for the
    others, and the maximum length that their bounds allow."""
    simd.disable_loop_optimizations()
    (lower, upper, groups), direction = constraints, momentum.direction
    for group in range(2):
        excess, most_interior, max_distance = 0.0, as_index(0), 0.0
        for i in momentum.moved[:count]:
            if groups[i] == group:
                upper_distance = upper[i] - multipliers[i]
                lower_distance = multipliers[i] - lower[i]
                trial_move = BLOCKING_FRACTION * trial_length * direction[i]
                if (trial_move > upper_distance) | (-trial_move > lower_distance):
                    _adjust_direction(tile, momentum, i, -direction[i])
                elif min(upper_distance, lower_distance) > max_distance:
                    most_interior, max_distance = i, min(upper_distance, lower_distance)
                excess += direction[i]
        if max_distance:
            _adjust_direction(tile, momentum, most_interior, -excess)  # preserves the group's sum
    slope = curvature = max_ratio = 0.0
    for i in momentum.moved[:count]:
        move = direction[i]
        slope, curvature = slope + move * gradient[i], curvature + move * momentum.product[i]
        max_ratio = max(max_ratio, move / ((upper[i] if move > 0 else lower[i]) - multipliers[i]))
    return (-slope / curvature if slope < 0 < curvature else 0.0), 1 / max_ratio


@jit_internal
def _adjust_direction(tile: Tile, momentum: Momentum, variable: int, change: float) -> None:
    momentum.direction[variable] += change
    add_scaled_row(momentum.product, change, tile.values[tile.slots[variable]], len(tile.diagonal))


@jit_internal
def add_scaled_row(sums: Array, weight: float, row: Array, count: int) -> None:
    simd.disable_loop_optimizations()
    for offset in range(0, count, simd.count_lanes(sums)):
        simd.store(
            sums, offset, simd.multiply_add(weight, simd.load(row, offset), simd.load(sums, offset))
        )
