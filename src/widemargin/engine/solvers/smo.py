"""Sequential minimal optimization (SMO) of the dual problem on one tile.

Each step changes two variables of a group by opposite amounts, so the bounds and the group sums
always hold. Variable i, with the minimum gradient, increases, and variable j, with the largest
second-order decrease of the objective, decreases (Fan, Chen and Lin, 2005). SMO stops when the KKT
gap of the tile is within `tol`, or after `max_steps`. Every few dozen steps, it tries a momentum
step.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.tile import Tile, fetch_row_slot
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import CACHE_LINE_BYTES, Array, allocate_aligned
from widemargin.engine.runtime.jit import as_index, jit, jit_internal
from widemargin.engine.solvers.momentum import (
    MIN_STEP_INTERVAL,
    STEPS_PER_FREE_VARIABLE,
    Momentum,
    add_scaled_row,
    record_move,
    take_momentum_step,
)

# Rows of `SmoScratch.vectors`. From BARRIERS on, each group has one row for increases and one for
# decreases: 0 for a variable that can move in that direction, and otherwise an infinity that
# excludes it from the selection.
GRADIENT, DIAGONAL, BARRIERS = range(3)
_BARRIER_VALUES = np.array([np.inf, 0.0])  # a lookup avoids an unpredictable branch
PREFETCH_VECTORS = 2048 // simd.NARROW_BYTES
# Momentum steps amplify the rounding error in the gradient by at most this factor.
MAX_ERROR_AMPLIFICATION = 1000


class SmoScratch(NamedTuple):
    vectors: Array
    start: Array
    momentum: Momentum

    @classmethod
    def from_tile(cls, tile: Tile, n_groups: int) -> "SmoScratch":
        width = tile.values.shape[1]
        vectors = allocate_aligned((BARRIERS + 2 * n_groups, width), tile.values.dtype)
        return cls(vectors, np.empty(width), Momentum.from_tile(tile))


def run_smo(
    tile: Tile,
    gradient: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    groups: Array,
    rho: Array,
    tol: float,
    max_steps: int,
) -> tuple[int, float]:
    """Update `multipliers` and `gradient` in place, and return the step count and the final KKT
    gap. The gap is infinite if the objective is unbounded. `rho` need only be an estimate."""
    problem = gradient, multipliers, lower, upper, groups
    scratch = SmoScratch.from_tile(tile, len(rho))
    return take_smo_steps(tile, *problem, rho, float(tol), int(max_steps), scratch)


@jit
def take_smo_steps(
    tile: Tile,
    gradient: Array,
    multipliers: Array,
    lower: Array,
    upper: Array,
    groups: Array,
    rho: Array,
    tol: float,
    max_steps: int,
    scratch: SmoScratch,
) -> tuple[int, float]:
    vectors, start, momentum = scratch
    size, values, n_groups = len(gradient), tile.values, len(rho)
    width = -(-size // simd.count_lanes(vectors)) * simd.count_lanes(vectors)
    _initialize_scratch(
        scratch, width, tile.diagonal, gradient, multipliers, (lower, upper, groups), rho
    )
    steps, finished_groups, group, gap = 0, 0, 0, 0.0
    slot_i = slot_j = fetch_row_slot(tile, as_index(0))
    change_i = change_j = 0.0
    moved_count = as_index(0)
    last_momentum_step = 0
    next_momentum_step = MIN_STEP_INTERVAL
    constraints = lower, upper, groups
    # The rounding error that momentum steps have added, in units of the error of one SMO step.
    direction_error = gradient_error = 0.0
    while True:
        if finished_groups == n_groups:
            if gradient_error <= steps or vectors.itemsize == 4:
                break
            # Recompute the gradient, since callers bound its error by that of the SMO steps.
            for k in range(size):
                vectors[GRADIENT, k] = gradient[k] - rho[groups[k]]
            for k in range(size):
                if multipliers[k] != start[k]:
                    add_scaled_row(
                        vectors[GRADIENT], multipliers[k] - start[k], values[tile.slots[k]], size
                    )
            finished_groups, gap, gradient_error, direction_error = 0, 0.0, 0.0, np.inf
        barrier = BARRIERS + 2 * group  # the groups alternate
        group = group + 1 if group + 1 < n_groups else 0
        i, min_gradient = _update_and_select_first(
            vectors, width, barrier, values, slot_i, change_i, slot_j, change_j
        )
        change_i = change_j = 0.0
        if steps >= next_momentum_step:
            direction_error += steps - last_momentum_step
            max_length = MAX_ERROR_AMPLIFICATION * (steps - last_momentum_step) / direction_error
            moved_count, length = take_momentum_step(
                tile,
                momentum,
                moved_count,
                vectors[GRADIENT, :width],
                multipliers,
                constraints,
                max_length,
            )
            direction_error = length * direction_error if length else 0.0
            gradient_error, last_momentum_step = gradient_error + direction_error, steps
            next_momentum_step = steps + max(
                MIN_STEP_INTERVAL, int(STEPS_PER_FREE_VARIABLE * moved_count)
            )
            if length:
                continue
        if min_gradient == np.inf:
            finished_groups += 1
            continue
        slot_i = fetch_row_slot(tile, i)
        _prefetch_row_start(values, slot_i * values.shape[1], width)
        j, max_gradient = _select_second(vectors, width, barrier + 1, values, slot_i, i)
        gap = max_gradient - min_gradient if max_gradient - min_gradient > gap else gap
        if not max_gradient - min_gradient > tol or steps >= max_steps or j < 0:
            finished_groups += 1
            continue

        slot_j = fetch_row_slot(tile, j)
        _prefetch_row_start(values, slot_j * values.shape[1], width)
        curvature = np.float64(values[slot_i, i]) + values[slot_j, j] - 2.0 * values[slot_i, j]
        step = (vectors[GRADIENT, j] - min_gradient) / curvature if curvature > 0 else np.inf
        distance_i, distance_j = upper[i] - multipliers[i], multipliers[j] - lower[j]
        step = step if step < distance_i else distance_i
        step = step if step < distance_j else distance_j
        if step == np.inf:
            return steps, np.inf
        new_i = upper[i] if step == distance_i else multipliers[i] + step
        new_j = lower[j] if step == distance_j else multipliers[j] - step
        change_i, change_j = new_i - multipliers[i], new_j - multipliers[j]
        if change_i == 0 and change_j == 0:  # the step is below the multipliers' precision
            finished_groups += 1
            continue
        multipliers[i], multipliers[j] = new_i, new_j
        vectors[barrier, i], vectors[barrier + 1, i] = 0 if new_i < upper[i] else np.inf, 0
        vectors[barrier, j], vectors[barrier + 1, j] = 0, 0 if new_j > lower[j] else -np.inf
        moved_count = record_move(
            momentum, record_move(momentum, moved_count, i, change_i), j, change_j
        )
        steps, finished_groups, gap = steps + 1, 0, 0.0

    for k in range(size):
        gradient[k] = vectors[GRADIENT, k] + rho[groups[k]]
    return steps, gap


@jit_internal
def _initialize_scratch(
    scratch: SmoScratch,
    width: int,
    diagonal: Array,
    gradient: Array,
    multipliers: Array,
    constraints: tuple[Array, Array, Array],
    rho: Array,
) -> None:
    simd.disable_loop_optimizations()
    (vectors, start, momentum), (lower, upper, groups) = scratch, constraints
    stride, lanes = vectors.shape[1], simd.count_lanes(vectors)
    for row in range(len(vectors)):
        padding = simd.fill(vectors, 0.0 if row < BARRIERS else -np.inf if row % 2 else np.inf)
        for offset in range(0, width, lanes):
            simd.store(vectors, row * stride + offset, padding)
    for k in range(np.uint64(len(gradient))):
        # Subtracting rho centers the gradient on zero, where float32 is most precise.
        group, start[k] = np.uint8(groups[k]), multipliers[k]
        vectors[GRADIENT, k], vectors[DIAGONAL, k] = gradient[k] - rho[group], diagonal[k]
        vectors[BARRIERS + 2 * group, k] = _BARRIER_VALUES[np.uint8(multipliers[k] < upper[k])]
        vectors[BARRIERS + 2 * group + 1, k] = -_BARRIER_VALUES[np.uint8(multipliers[k] > lower[k])]
        momentum.direction[k], momentum.is_moved[k] = 0, False
    for offset in range(0, width, lanes):
        simd.store(momentum.previous_gradient, offset, simd.load(vectors, offset))


@jit_internal
def _prefetch_vector(values: Array, row_offset: int, offset: int, width: int) -> None:
    """The rows of a large tile come from main memory, and are too short for the hardware
    prefetcher."""
    offset = row_offset + min(offset, width - simd.count_lanes(values))
    simd.prefetch(values, offset)
    if simd.NARROW_BYTES > CACHE_LINE_BYTES:
        simd.prefetch(values, offset + simd.count_lanes(values) // 2)


@jit_internal
def _prefetch_row_start(values: Array, row_offset: int, width: int) -> None:
    simd.disable_loop_optimizations()
    for offset in range(
        0, min(width, PREFETCH_VECTORS * simd.count_lanes(values)), simd.count_lanes(values)
    ):
        _prefetch_vector(values, row_offset, offset, width)


@jit_internal
def _update_and_select_first(
    vectors: Array,
    width: int,
    barrier: int,
    values: Array,
    slot_i: int,
    change_i: float,
    slot_j: int,
    change_j: float,
) -> tuple[int, float]:
    """Apply the previous step to the gradient. Return the index and the value of the minimum
    gradient among the variables that can increase."""
    simd.disable_loop_optimizations()
    stride, lanes = vectors.shape[1], simd.count_lanes(vectors)
    minima, best_indices = simd.fill(vectors, np.inf), simd.fill(vectors, 0.0)
    indices = simd.make_lane_indices(best_indices)
    for offset in range(0, width, lanes):
        _prefetch_vector(values, slot_j * stride, offset + PREFETCH_VECTORS * lanes, width)
        gradient = simd.load(vectors, offset)
        gradient = simd.multiply_add(
            change_i, simd.load(values, slot_i * stride + offset), gradient
        )
        gradient = simd.multiply_add(
            change_j, simd.load(values, slot_j * stride + offset), gradient
        )
        simd.store(vectors, offset, gradient)
        gradient += simd.load(vectors, barrier * stride + offset)
        best_indices = simd.where_greater(minima, gradient, indices, best_indices)
        minima = simd.minimum(gradient, minima)
        indices += lanes
    min_gradient = -simd.reduce_max(minima * -1.0)
    return as_index(simd.select_by_key(best_indices, minima, min_gradient)), np.float64(
        min_gradient
    )


@jit_internal
def _select_second(
    vectors: Array, width: int, barrier: int, values: Array, slot_i: int, i: int
) -> tuple[int, float]:
    """Among the variables that can decrease, return the best partner for `i` (or -1) and the
    maximum gradient."""
    simd.disable_loop_optimizations()
    stride, lanes = vectors.shape[1], simd.count_lanes(vectors)
    min_gradient, diagonal_i = vectors[GRADIENT, i], vectors[DIAGONAL, i]
    min_curvature = (1e-7 if vectors.itemsize == 4 else 1e-15) * abs(diagonal_i) + 1e-30
    # This minimum exceeds the approximate ratio for a zero numerator.
    min_gain = (1e-37 if vectors.itemsize == 4 else 1e-300) / min_curvature
    best_gains, best_indices = simd.fill(vectors, min_gain), simd.fill(vectors, -1.0)
    maxima, indices = simd.fill(vectors, -np.inf), simd.make_lane_indices(best_indices)
    for offset in range(0, width, lanes):
        _prefetch_vector(values, slot_i * stride, offset + PREFETCH_VECTORS * lanes, width)
        gradient = simd.load(vectors, offset) + simd.load(vectors, barrier * stride + offset)
        maxima = simd.maximum(gradient, maxima)
        excess = simd.maximum(gradient - min_gradient, 0.0)
        curvature = simd.load(vectors, DIAGONAL * stride + offset) + diagonal_i
        curvature = simd.multiply_add(-2.0, simd.load(values, slot_i * stride + offset), curvature)
        gain = simd.approximate_ratio(excess * excess, simd.maximum(curvature, min_curvature))
        best_indices = simd.where_greater(gain, best_gains, indices, best_indices)
        best_gains = simd.maximum(gain, best_gains)
        indices += lanes
    j = simd.select_by_key(best_indices, best_gains, simd.reduce_max(best_gains))
    return as_index(j), np.float64(simd.reduce_max(maxima))
