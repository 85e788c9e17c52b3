"""Data-dependent values of gamma. A row of weight k counts as k copies of that row."""

import functools
from typing import Any

import numpy as np

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import BATCH_ELEMENTS
from widemargin.engine.kernels.metrics import Metric
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches

SAMPLE_ROWS = 1000  # a search multiplies gamma by 4 per step, so its center can be approximate


def resolve_gamma(gamma: str | float, kernel: Kernel, X: Matrix, weights: Array) -> float:
    """Return the numeric gamma. For "scale", it is the reciprocal of the rows' typical distance
    from their mean. For the kernels that scikit-learn has, that mean is over all elements rather
    than per column, as in scikit-learn."""
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto":
        return 1 / X.shape[1]
    definition = kernel.definition
    distance = _compute_mean_distance(definition.metric, X, weights, definition.is_in_scikit_learn)
    if not distance < np.inf:
        raise ValueError(
            "The dual coefficients or intercepts are not finite for this data: the variance of "
            f"its {X.shape[0]} rows overflows. Scale the columns."
        )
    return definition.compute_default_gamma(distance) if distance > 1e-300 else 1.0


def compute_central_gamma(kernel: Kernel, X: Matrix, weights: Array) -> float:
    """Return the gamma at which a search starts."""
    rows = weights.nonzero()[0]
    rows = rows[:: max(1, len(rows) // SAMPLE_ROWS)]
    distance = _compute_mean_distance(
        kernel.definition.metric, X[rows], weights[rows], is_pooled=False
    )
    return kernel.definition.compute_default_gamma(distance if 1e-300 < distance < np.inf else 1.0)


def _compute_mean_distance(metric: Metric, X: Matrix, weights: Array, is_pooled: bool) -> float:
    fractions, dataset = weights / weights.sum(), select_dataset(X)
    # Measuring from one of the rows makes the distance of constant data exactly zero.
    reference_row = X[np.array([fractions.argmax()])]
    origin = (
        reference_row[0].astype(np.float64)
        if isinstance(reference_row, np.ndarray)
        else np.zeros(1)
    )
    origin = origin[:1] if is_pooled else origin
    center = origin + dataset.sum_over_shards(
        functools.partial(_sum_offsets, origin, is_pooled), fractions
    )
    return float(
        dataset.sum_over_shards(functools.partial(_sum_distances, metric, center), fractions)
    )


@np.errstate(over="ignore", invalid="ignore")
def _sum_offsets(origin: Array, is_pooled: bool, X: Matrix, fractions: Array) -> Any:
    if not isinstance(X, np.ndarray):
        weighted_elements = X.data[: X.nnz] * fractions.repeat(np.diff(X.indptr))
        return (
            weighted_elements.sum() / X.shape[1]
            if is_pooled
            else np.bincount(X.indices, weighted_elements, X.shape[1])
        )
    sums = sum(
        np.einsum("r,rc->c", fractions[batch], np.subtract(X[batch], origin, order="C"))
        for batch in make_batches(len(X), BATCH_ELEMENTS // X.shape[1])
    )
    return np.mean(sums) if is_pooled else sums


@np.errstate(over="ignore", invalid="ignore")
def _sum_distances(metric: Metric, center: Array, X: Matrix, fractions: Array) -> Any:
    """`center` has one element per column, or a single element for all columns."""
    if isinstance(X, np.ndarray):
        return sum(
            np.einsum(
                "r,rc->",
                fractions[batch],
                metric.compute_distance(np, np.ascontiguousarray(X[batch]), center),
            )
            for batch in make_batches(len(X), BATCH_ELEMENTS // X.shape[1])
        )
    element_centers = center[X.indices[: X.nnz]] if len(center) > 1 else center
    corrections = metric.compute_distance(
        np, X.data[: X.nnz], element_centers
    ) - metric.compute_distance(np, 0.0, element_centers)
    zero_row_distance = metric.compute_distance(np, 0.0, center).mean() * X.shape[1]
    return (
        zero_row_distance * fractions.sum()
        + (corrections * fractions.repeat(np.diff(X.indptr))).sum()
    )
