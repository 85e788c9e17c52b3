"""The decision functions of a fitted model, each evaluated on given rows."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from widemargin.engine.models import voting
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.estimators.custom_kernels import take_rows
from widemargin.estimators.view import KernelView, LinearView
from widemargin.inspection.contributions import BATCH_ELEMENTS
from widemargin.inspection.model_adapter import ModelAdapter


class DecisionFunction(NamedTuple):
    classes: tuple[int, ...]  # class indices, the positive class first
    row_indices: Array
    values: Array
    multipliers: Array  # signed; NaN unless the rows are the training rows
    sample_weights: Array
    C: float
    squared_norm: float
    intercept: float
    tolerance: float  # a value this close to the margin counts as on the margin
    objectives: tuple[float, float] | None = None  # primal and dual; None to derive them
    has_objectives: bool = True  # False if the model was fitted to only some of the rows


def iter_kernel_functions(
    adapter: ModelAdapter, view: KernelView, X: Matrix, y: Array, weights: Array
) -> Iterator[DecisionFunction]:
    """For a classifier, `y` contains class indices."""
    estimator, (dual_coef, intercepts, n_support) = adapter.estimator, view.coefficients
    n_classes = len(adapter.classes)
    if n_classes:
        labels, pair_outputs = y, voting.get_pair_indices(n_classes).astype(np.intp)
    else:
        labels, pair_outputs = np.zeros(len(y), int), np.zeros((1, 1), np.intp)
    vector_labels, support = np.arange(len(n_support)).repeat(n_support), adapter.support_indices
    values = _compute_pair_values(adapter, X, labels, pair_outputs)
    multipliers = np.zeros((len(dual_coef), len(y)))
    if adapter.matches_support_vectors(X) and (labels[support] == vector_labels).all():
        multipliers[:, support], vector_values = dual_coef, values[:, support]
    elif view.is_precomputed:
        multipliers[:], vector_values = np.nan, dual_coef * np.nan
    else:
        multipliers[:] = np.nan
        vector_values = _compute_pair_values(adapter, view.vectors, vector_labels, pair_outputs)
    outputs = pair_outputs[vector_labels].T
    products = dual_coef * (vector_values - intercepts[outputs])
    squared_norms = np.bincount(outputs.ravel(), products.ravel(), len(intercepts))
    if view.is_linear:  # The explicit weights avoid cancellation when features have large offsets.
        squared_norms = _compute_squared_norms(estimator.coef_)
    has_all_rows = estimator.shape_fit_[0] >= np.count_nonzero(weights)
    weights = weights * estimator.class_weight_[labels] if n_classes else weights
    class_rows = [(labels == label).nonzero()[0] for label in range(len(pair_outputs))]
    pairs = itertools.combinations(range(n_classes), 2) if n_classes else [()]
    for output, pair in enumerate(pairs):
        rows, dual_coef_rows = class_rows[0], np.zeros(1, np.intp)
        if pair:
            rows = np.sort(np.concatenate([class_rows[label] for label in pair]))
            dual_coef_rows = np.where(labels[rows] == pair[0], pair[1] - 1, pair[0])
        C = view.costs[output]
        C = getattr(estimator, "C", C if n_classes else 1.0) if np.isnan(C) else C
        kkt_gap = np.nan_to_num(getattr(estimator, "kkt_gap_", 0.0), nan=estimator.tol)
        yield DecisionFunction(
            pair[::-1] if n_classes == 2 else pair,
            rows,
            values[dual_coef_rows, rows],
            multipliers[dual_coef_rows, rows],
            weights[rows],
            C,
            squared_norms[output],
            intercepts[output],
            kkt_gap * (C if n_classes and hasattr(estimator, "nu") and np.inf > C else 1),
            has_objectives=has_all_rows,
        )


def _compute_pair_values(
    adapter: ModelAdapter, X: Matrix, labels: Array, pair_outputs: Array
) -> Array:
    """Return each row's decision values for the pairs that contain its class, in the layout of
    `dual_coef_`. `pair_outputs` lists the output indices of those pairs, per class."""
    pair_values = np.empty((pair_outputs.shape[1], len(labels)))
    for batch in make_batches(len(labels), BATCH_ELEMENTS / (pair_outputs.max() + 1)):
        values = adapter.view.compute_decision_values(
            take_rows(X, np.arange(batch.start, batch.stop))
        )
        pair_values[:, batch] = np.take_along_axis(values, pair_outputs[labels[batch]].T, axis=0)
    return pair_values


def _compute_squared_norms(vectors: Matrix) -> Array:
    return np.array([np.sum(to_dense(vectors[[row]]) ** 2) for row in range(vectors.shape[0])])


def iter_linear_functions(
    view: LinearView, X: Matrix, y: Array, weights: Array
) -> Iterator[DecisionFunction]:
    """For a classifier, `y` contains class indices."""
    estimator, n_classes, intercepts = view.estimator, len(view.classes), view.intercepts
    values, coef, tolerance = view.compute_decision_values(X), to_dense(view.vectors), 1e-9
    targets = view.classes[y] if n_classes else y
    multipliers, objectives = _recover_multipliers(view, X, targets, weights)
    if getattr(estimator, "multi_class", "") == "crammer_singer" and n_classes > 2:
        for a, b in itertools.combinations(range(n_classes), 2):
            rows = ((y == a) | (y == b)).nonzero()[0]
            yield DecisionFunction(
                (a, b),
                rows,
                values[a, rows] - values[b, rows],
                np.where(y[rows] == a, -multipliers[b, rows], multipliers[a, rows]),
                weights[rows],
                estimator.C,
                np.sum((coef[a] - coef[b]) ** 2),
                intercepts[a] - intercepts[b],
                tolerance,
                objectives[0],
            )
        return
    all_indices = np.arange(len(y))
    for output, output_values in enumerate(values):
        yield DecisionFunction(
            () if not n_classes else (1, 0) if n_classes == 2 else (output,),
            all_indices,
            output_values,
            multipliers[output - len(values)],
            weights,
            estimator.C,
            np.sum(coef[output] ** 2),
            intercepts[output],
            tolerance,
            objectives[output],
        )


def _recover_multipliers(
    view: LinearView, X: Matrix, y: Array, weights: Array
) -> tuple[Array, list[Any]]:
    """Return the multipliers, and each problem's primal and dual objective.

    A linear model stores no multipliers, so the solver is warm-started from its weights. The
    results are NaN if the model is not optimal for `X` and `y`, as it is for its training data.
    """
    shape = max(len(view.classes), 1), len(y)
    unknown = np.full(shape, np.nan), [(np.nan, np.nan)] * shape[0]
    if len(view.classes) and len(np.unique(y[weights > 0])) < shape[0]:
        return unknown
    multipliers, objectives = view.solve_from_fitted_weights(X, y, weights)
    dual_gap = np.nan_to_num(getattr(view.estimator, "dual_gap_", np.nan), nan=0.01)
    tolerance = 2 * max(view.estimator.tol, dual_gap)
    is_optimal = all(primal - dual <= tolerance * primal + 1e-12 for primal, dual in objectives)
    return (multipliers, objectives) if is_optimal else unknown
