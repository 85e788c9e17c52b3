"""One-vs-one voting. Pairs are ordered (0, 1), (0, 2), ..., and a positive value is a vote for
the first class of the pair."""

import functools

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit


@functools.lru_cache(4)
def get_pair_indices(n_classes: int) -> Array:
    """Entry [c, r] is the pair for which row r of `dual_coef_` holds class c's coefficients."""
    indices = np.zeros((n_classes, n_classes), np.intp)
    indices[np.triu_indices(n_classes, 1)] = np.arange(n_classes * (n_classes - 1) // 2)
    return (indices + indices.T)[~np.eye(n_classes, dtype=bool)].reshape(n_classes, -1)


def find_winners(values: Array, tie_breaks: Array) -> Array:
    """Return the class with most votes, for `values` of shape (pairs, rows). Each class starts with
    its item of `tie_breaks`, a fraction of a vote. The lowest class wins any remaining tie."""
    return _tally_votes(values, np.zeros(values.shape[1]), tie_breaks)[0].argmax(axis=0)


def find_winners_with_error(values: Array, error: Array, tie_breaks: Array) -> tuple[Array, Array]:
    """As `find_winners`, plus a mask of the rows whose winner an error of `error` could change."""
    min_votes, max_votes, _ = _tally_votes(values, error, tie_breaks)
    winner_indices, rows = min_votes.argmax(axis=0), np.arange(values.shape[1])
    # Compare the winner's minimum with the other classes' maxima.
    max_votes[winner_indices, rows] = min_votes[winner_indices, rows]
    return winner_indices, max_votes.argmax(axis=0) != winner_indices


def compute_one_vs_rest_scores(values: Array, n_classes: int) -> Array:
    """Return votes of shape (rows, classes), plus summed values as a tie-breaker below 1/3."""
    # Unlike `find_winners`, and like scikit-learn, this gives a value of zero to the first class.
    votes, _, value_sums = _tally_votes(
        values, np.zeros(values.shape[1]), np.zeros(n_classes), -1e-100
    )
    return (votes + value_sums / (3 * (np.abs(value_sums) + 1))).T


def _tally_votes(values: Array, error: Array, tie_breaks: Array, threshold: float = 0.0) -> Array:
    tallies = np.zeros((3, len(tie_breaks), values.shape[1]))
    _count_votes(_restore_padding(values), error, tie_breaks, threshold, tallies)
    return tallies


def _restore_padding(values: Array) -> Array:
    """Return a C-contiguous array whose first columns are `values`. Kernel sums are views of an
    array padded to whole panels, and copying them would double a batch's memory."""
    if values.flags.c_contiguous:
        return values
    row_stride, item_stride = values.strides
    if item_stride != values.itemsize or row_stride < values.shape[1] * item_stride:
        return np.ascontiguousarray(values)
    return np.lib.stride_tricks.as_strided(values, (len(values), row_stride // item_stride))


@jit
def _count_votes(
    values: Array, error: Array, tie_breaks: Array, threshold: float, tallies: Array
) -> None:
    min_votes, max_votes, value_sums, pair = tallies[0], tallies[1], tallies[2], 0
    for first in range(len(min_votes)):
        for row in range(len(error)):
            min_votes[first, row] += tie_breaks[first]
            max_votes[first, row] += tie_breaks[first]
        for second in range(first + 1, len(min_votes)):
            for row in range(len(error)):
                value = values[pair, row]
                min_votes[first, row] += value > threshold + error[row]
                max_votes[first, row] += value > threshold - error[row]
                value_sums[first, row] += value
            for row in range(len(error)):
                value = values[pair, row]
                min_votes[second, row] += value <= threshold - error[row]
                max_votes[second, row] += value <= threshold + error[row]
                value_sums[second, row] -= value
            pair += 1
