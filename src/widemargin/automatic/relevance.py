"""Permutation importance of a table's columns for a fitted model's decision values."""

from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.estimators.view import make_view
from widemargin.tables.preprocessor import Preprocessor

# Each sampled row is predicted once per column, for about PREDICTION_BUDGET predictions in total.
PREDICTION_BUDGET, MIN_ROWS, MAX_ROWS = 4000, 8, 300
# A nonlinear model with more columns than this gets no importances.
MAX_COLUMNS = 2000


def compute_column_importances(
    estimator: Any, preprocessor: Preprocessor, X: Matrix, offsets: dict[int, Array]
) -> Array | None:
    """Each column's fraction of the squared change in the decision values when a row takes that
    column from another row. X has the features before the projection, with rows in random order.
    `offsets` maps an identifier column to what it adds to the decision values of those rows."""
    feature_columns, n_columns = preprocessor.get_source_columns(), preprocessor.n_columns
    view, columns = make_view(estimator), np.unique(feature_columns)
    if view.is_linear:  # a closed form that treats the features as independent
        sample = sparse.csr_array(X[:PREDICTION_BUDGET])
        coefficients = sparse.csr_array(view.get_weight_vectors())
        features, inverse_indices = np.unique(sample.indices, return_inverse=True)
        means, mean_squares = (
            np.bincount(inverse_indices, sample.data**power) / sample.shape[0] for power in (1, 2)
        )
        terms = (mean_squares - means**2).clip(0) * (coefficients[:, features] ** 2).sum(axis=0)
        changes: Array = 2 * np.bincount(feature_columns[features], terms, n_columns)
    elif len(columns) <= MAX_COLUMNS:
        rows = X[: int(np.clip(PREDICTION_BUDGET // len(columns), MIN_ROWS, MAX_ROWS))]
        differences = rows[np.roll(np.arange(rows.shape[0]), 1)] - rows
        values, changes = (
            view.compute_decision_values(preprocessor.apply_projection(rows)),
            np.zeros(n_columns),
        )
        for column in columns:
            permuted = rows + differences * (feature_columns == column)
            permuted = sparse.csr_array(permuted) if sparse.issparse(rows) else to_dense(permuted)
            changes[column] = np.sum(
                (view.compute_decision_values(preprocessor.apply_projection(permuted)) - values)
                ** 2
            )
        changes /= rows.shape[0]
    else:
        return None
    for column, value_offsets in offsets.items():
        changes[column] = 2 * value_offsets.var(axis=0).sum()
    return changes / (changes.sum() or 1.0)
