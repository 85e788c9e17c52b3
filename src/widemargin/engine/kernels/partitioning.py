"""Partitioning rows into clusters by recursive bisection in the kernel's feature space."""

import numpy as np

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor

# Any direction of high variance suffices, so a small sample and few iterations are enough.
SAMPLE_ROWS, POWER_ITERATIONS = 256, 30


def partition_rows(gram: Gram, rows: Array, n_halvings: int, executor: Executor) -> list[Array]:
    """Return 2 ** n_halvings clusters of equal size, as ascending indices into `rows`.

    Each bisection is at the median of a sample's first kernel principal component.
    """
    clusters = [np.arange(len(rows))]
    for _ in range(n_halvings):
        orders = (
            cluster[np.argsort(_project_on_principal_component(gram, rows[cluster], executor))]
            for cluster in clusters
        )
        clusters = [np.sort(half) for order in orders for half in np.array_split(order, 2)]
    return clusters


def _project_on_principal_component(gram: Gram, rows: Array, executor: Executor) -> Array:
    sample = rows[:: max(1, len(rows) // SAMPLE_ROWS)].copy()
    values = gram.compute_block(sample, sample, executor)[:, : len(sample)]
    weights = np.cos(np.arange(len(sample)))
    for _ in range(POWER_ITERATIONS):
        weights = np.einsum("st,t->s", values, weights)
        weights -= weights.mean()
        weights /= np.abs(weights).max() or 1.0
    return gram.compute_product(sample, weights, rows, executor)[0]
