"""Shifting each column by its most common value, and storing only the nonzero results.

The shift makes even a standardised one-hot column sparse again, and removes offsets that would
cause cancellation.
"""

from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import Array, Matrix, as_read_only, make_batches, to_dense
from widemargin.engine.runtime.jit import jit, jit_internal

# Sparse input this small or this dense is treated as dense input, and gives the same result.
MAX_DENSIFY_ELEMENTS, MIN_DENSIFY_DENSITY = 100_000, 0.5
# The sample has fewer rows if X is very wide.
SAMPLE_ROWS, MIN_SAMPLE_ROWS, MAX_SAMPLE_ELEMENTS = 64, 8, 1 << 19
BATCH_ELEMENTS = 32_768  # a batch's float64 copy is compressed while it is in the CPU cache


def should_densify(X: Matrix) -> bool:
    size = X.shape[0] * X.shape[1]
    return (
        isinstance(X, np.ndarray)
        or size <= MAX_DENSIFY_ELEMENTS
        or X.nnz >= MIN_DENSIFY_DENSITY * size
    )


def sample_rows(X: Matrix, phase: float = 0.0) -> Array:
    """Return evenly spaced rows as a dense array, starting at `phase` times the spacing."""
    count = max(MIN_SAMPLE_ROWS, min(SAMPLE_ROWS, MAX_SAMPLE_ELEMENTS // X.shape[1]))
    step = max(1, X.shape[0] // count)
    return to_dense(X[int(phase * step) :: step], None)


def find_column_modes(X: Matrix) -> Array:
    """Per column, return a value that a quarter of the sampled rows have, or else the median."""
    return find_sample_modes(sample_rows(X))


def find_sample_modes(sample: Array) -> Array:
    (sorted_sample := np.array(sample, order="F")).sort(axis=0)
    lowest, quartile, median = (sorted_sample[len(sorted_sample) * k // 4] for k in range(3))
    # A majority value is the median; a common minority value is nearly always the minimum.
    use_lowest = (lowest == quartile) & (median != sorted_sample[-1])
    return np.where(use_lowest, lowest, median).astype(np.float64)


def estimate_density(X: Matrix, shift: Array) -> float:
    """Estimate the density of X - shift, on rows other than those that determined `shift`."""
    return float(np.mean(sample_rows(X, 0.5) != shift))


def compress(X: Matrix, shift: Array | None) -> tuple[Array, Array, Array]:
    """Return the row starts (uint64), columns (uint32) and values (float64) of X - shift."""
    if shift is None and not isinstance(X, np.ndarray):
        values = np.require(X.data[: X.nnz], np.float64, ["C", "W"])
        return X.indptr.astype(np.uint64), X.indices[: X.nnz].astype(np.uint32), values
    n_rows, n_features = X.shape
    shift = np.zeros(n_features) if shift is None else shift
    capacity = element_count = n_rows * n_features
    if element_count > 16 * BATCH_ELEMENTS:
        capacity = min(
            element_count, int(1.1 * estimate_density(X, shift) * element_count) + BATCH_ELEMENTS
        )
    starts = np.zeros(n_rows + 1, np.uint64)
    columns, values = np.empty(capacity, np.uint32), np.empty(capacity)
    # Slicing a sparse matrix has a high fixed cost.
    for batch in make_batches(
        n_rows, BATCH_ELEMENTS * (1 if isinstance(X, np.ndarray) else 8) // n_features
    ):
        block = as_read_only(np.ascontiguousarray(to_dense(X[batch], None), np.float64))
        if (required_capacity := int(starts[batch.start]) + block.size) > len(values):
            capacity = min(element_count, required_capacity + required_capacity // 2)
            columns, values = np.resize(columns, capacity), np.resize(values, capacity)
        _append_nonzeros(block, shift, starts[batch.start :], columns, values)
    return starts, columns[: starts[-1]], values[: starts[-1]]


@jit
def _append_nonzeros(
    block: Array, shift: Array, starts: Array, columns: Array, values: Array
) -> None:
    for row in range(block.shape[0]):
        starts[row + 1] = append_row(block[row], shift, columns, values, starts[row])


@jit_internal
def append_row(
    row_values: Array, shift: Array, columns: Array, values: Array, end: np.uint64
) -> Any:
    """Write the nonzeros of row_values - shift from index `end`, and return the new end."""
    for column in range(len(row_values)):
        value = row_values[column] - shift[column]
        columns[end], values[end] = column, value
        end += np.uint64(value != 0)  # a branch here would be unpredictable
    return end
