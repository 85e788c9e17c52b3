"""Selects landmarks by weighted sampling and k-means, among the rows that a pilot finds hard.

Each group of rows (a class, or one side of a regression function) gets landmarks in proportion to
its weight. They start as rows sampled by weight, and move to the means of their nearest rows.
"""

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.compression import find_column_modes, should_densify
from widemargin.engine.kernels.encoding import BATCH_ELEMENTS
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.engine.runtime.threads import Executor

# Landmarks need only be near the means, so clustering is kept to a small part of the fit.
LLOYD_ROUNDS, ROWS_PER_MEAN = 3, 12


def _sample_by_weight(weights: Array, count: int, generator: np.random.Generator) -> Array:
    """Sample up to `count` indices without replacement, in proportion to `weights`. Any prefix of
    the result is also such a sample."""
    with np.errstate(divide="ignore"):
        keys = generator.exponential(size=len(weights)) / weights
    count = min(count, int(np.count_nonzero(weights)))
    selected = np.argpartition(keys, count - 1)[:count]
    return selected[np.argsort(keys[selected])]


def sample_by_group(
    groups: Array, weights: Array, count: int, generator: np.random.Generator, oversampling: int = 1
) -> list[tuple[Array, int]]:
    """Divide `count` into quotas by group weight. For each group with a quota, return a sample of
    `oversampling` times that many rows, and the quota."""
    group_weights = np.bincount(groups, weights)
    group_sizes = np.bincount(groups, weights > 0).astype(int)
    quotas = np.minimum(group_sizes, 1)
    while (remaining_count := min(count, group_sizes.sum()) - quotas.sum()) > 0:
        cumulative_weights = np.cumsum(
            group_weights * (quotas < group_sizes) + 1e-300 * (quotas < group_sizes)
        )
        increments = np.diff(
            np.round(remaining_count * (cumulative_weights / cumulative_weights[-1])), prepend=0
        ).astype(int)
        quotas = np.minimum(group_sizes, quotas + increments)
    rows_by_group = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    return [
        (group_rows[_sample_by_weight(weights[group_rows], oversampling * quota, generator)], quota)
        for group_rows, quota in zip(rows_by_group, quotas.tolist(), strict=True)
        if quota
    ]


def select_landmarks(
    X: Matrix,
    groups: Array,
    weights: Array,
    count: int,
    generator: np.random.Generator,
    executor: Executor,
) -> tuple[Matrix, Array]:
    """Return the landmarks, and for each one, the nearest row of its group."""
    samples = sample_by_group(groups, weights, count, generator, ROWS_PER_MEAN)
    if not should_densify(X):  # the means of sparse rows would be dense
        seeds = np.concatenate([rows[:quota] for rows, quota in samples])
        return X[seeds].astype(np.float64), seeds
    shift, means, nearest = find_column_modes(X), [], []
    for rows, quota in samples:
        group_means, nearest_indices = _run_kmeans(
            (points := to_dense(X[rows])) - shift, weights[rows], quota, executor
        )
        # Clipping keeps a value that all the rows share exact, and non-negative data non-negative.
        means.append(np.maximum(group_means + shift, points.min(axis=0)))
        nearest.append(rows[nearest_indices])
    return np.vstack(means), np.concatenate(nearest)


def _run_kmeans(
    points: Array, weights: Array, count: int, executor: Executor
) -> tuple[Array, Array]:
    """Run Lloyd's algorithm from the first `count` points. Return the means, and the index of the
    point nearest to each."""
    means, all_indices = points[:count].copy(), np.arange(len(points))
    if count == len(points):
        return means, all_indices
    for _ in range(LLOYD_ROUNDS):
        assignment = sparse.csr_array(
            (weights, (_find_nearest(points, means, executor), all_indices)), (count, len(points))
        )
        cluster_weights = assignment.sum(axis=1)[:, None]
        np.divide(assignment @ points, cluster_weights, out=means, where=cluster_weights > 0)
    return means, _find_nearest(means, points, executor)


def _find_nearest(points: Array, candidates: Array, executor: Executor) -> Array:
    scale = np.abs(candidates).max() or 1.0
    points, candidates = (
        np.divide(array, scale).astype(np.float32) for array in (points, candidates)
    )
    half_squared_norms = np.einsum("ij,ij->i", candidates, candidates) / 2

    def search_batch(batch: slice) -> Array:
        similarities = points[batch] @ candidates.T
        similarities -= half_squared_norms
        return similarities.argmax(axis=1)

    batch_size = max(32, BATCH_ELEMENTS / len(candidates))
    return np.concatenate(executor.map(search_batch, make_batches(len(points), batch_size)))
