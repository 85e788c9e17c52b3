"""Explicit features whose dot products equal the kernel values, for a matrix of low rank."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor

# A residual below this fraction of K(x, x) is indistinguishable from rounding error.
RESIDUAL_TOLERANCE = 1e-12
PIVOTS_PER_STEP = 128  # enough for BLAS to reach peak throughput


def compute_low_rank_features(
    gram: Gram, rows: Array, max_rank: int, executor: Executor
) -> Array | None:
    """Return features of shape (rows, rank) by pivoted Cholesky, or None if that fails within
    `max_rank`.

    Rows are normalised first, since a polynomial kernel's diagonal spans many orders of magnitude.
    """
    if not (diagonal := gram.compute_diagonal(rows)).min() >= 0:
        return None
    lengths = np.sqrt(np.maximum(diagonal, 1e-300))
    features = np.empty((max_rank + PIVOTS_PER_STEP, len(rows)))
    residuals = 1.0 * (diagonal > 0)
    rank = 0
    while residuals.max() > RESIDUAL_TOLERANCE:
        candidates = np.argsort(-residuals, kind="stable")[:PIVOTS_PER_STEP]
        values = (
            gram.compute_block(rows[candidates], rows, executor)[:, : len(rows)]
            / lengths
            / lengths[candidates, None]
        )
        values -= features[:rank, candidates].T @ features[:rank]
        factor, pivots, pivot_count, _ = lapack.dpstrf(
            values[:, candidates], RESIDUAL_TOLERANCE / 2, lower=True
        )
        if not pivot_count or rank + pivot_count > max_rank:
            return None
        new_features = solve_triangular(
            factor[:pivot_count, :pivot_count], values[pivots[:pivot_count] - 1], lower=True
        )
        features[rank : rank + pivot_count], rank = new_features, rank + pivot_count
        residuals -= np.einsum("fr,fr->r", new_features, new_features)
    return np.multiply(features[:rank].T, lengths[:, None], order="C")
