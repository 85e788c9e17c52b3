"""Choosing the shift to subtract from each column, and between dense and compressed rows.

Subtracting a column's most common value makes even a standardised one-hot column sparse again, and
removes offsets that would cause cancellation. Distances are unchanged, and the row offsets can
compensate for the change in dot products.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.compression import (
    find_sample_modes,
    sample_rows,
    should_densify,
)
from widemargin.engine.kernels.definitions import KernelDefinition
from widemargin.engine.runtime.arrays import Array, Matrix

# A dense product takes under half the time per element, so it is faster above this density.
MIN_DENSE_DENSITY = 0.4
# Rows longer than this are costly to copy, so float64 skips a shift that gains less than a digit.
MAX_ALWAYS_SHIFTED_COLUMNS, MAX_SKIPPED_SHIFT_RATIO = 64, 10


class Shifts(NamedTuple):
    float64: Array | None = None
    float32: Array | None = None
    is_dense: bool = False
    is_compensated: bool = False


def choose_shifts(definition: KernelDefinition, X: Matrix, origin: Array | None) -> Shifts:
    """`origin` is a shift chosen by the caller, which overrides the automatic choice."""
    if not (X.shape[0] and should_densify(X)):
        return Shifts(origin, origin)
    sample = sample_rows(X)
    can_choose_shift = (
        origin is None and definition.metric.allows_shift and not definition.is_linear
    )
    shift = find_sample_modes(sample) if can_choose_shift else origin
    is_nonzero = sample != (0 if shift is None else shift)
    is_dense = bool(np.count_nonzero(is_nonzero) > MIN_DENSE_DENSITY * is_nonzero.size)
    if shift is None or not can_choose_shift:
        return Shifts(shift, shift, is_dense)
    if is_dense:
        if not definition.is_radial:  # a shift does not make dot products more accurate
            return Shifts(is_dense=True)
        return Shifts(None if _can_skip_shift(shift, sample) else shift, shift, True)
    if not definition.is_radial:
        shift *= is_nonzero.mean(axis=0) < 3 / 4
    return Shifts(shift, shift, False, not definition.is_radial) if shift.any() else Shifts()


def _can_skip_shift(shift: Array, sample: Array) -> bool:
    if len(shift) <= MAX_ALWAYS_SHIFTED_COLUMNS:
        return False
    with np.errstate(over="ignore"):
        median_norm = np.median(np.square(sample[::4] - shift).sum(axis=1))
        return bool(np.square(shift).sum() < MAX_SKIPPED_SHIFT_RATIO * median_norm)
