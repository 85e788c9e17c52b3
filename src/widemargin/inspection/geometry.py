"""The margins of a fitted model, and each row's multiplier, slack and role."""

from typing import Any

import numpy as np
import pandas as pd

from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.custom_kernels import count_rows
from widemargin.estimators.validation import check_weights, to_label_list
from widemargin.estimators.view import KernelView, LinearView
from widemargin.inspection import results
from widemargin.inspection.decision_functions import (
    DecisionFunction,
    iter_kernel_functions,
    iter_linear_functions,
)
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.inspection.results import Margin, Margins

# A multiplier within this relative tolerance of a bound counts as bounded, not as free.
BOUND_TOLERANCE = 1e-7


def margins(model: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """Return the margin's width, the objectives, and each row's multiplier, slack and role.

    Parameters
    ----------
    model : a fitted widemargin estimator, or a pipeline or grid search that ends in one
    X, y, sample_weight
        The arguments that were passed to ``fit``. Other rows also get slacks, distances and roles,
        but the multipliers and objectives are then NaN.

    Returns
    -------
    Margin, or with three classes or more, Margins
        A nu model or a slack budget is reported as the equivalent C model. Rows that a ramp loss
        excluded as outliers do not contribute to the objectives. An automatic model is reported
        without the offsets of its identifiers.
    """
    adapter = ModelAdapter(model)
    boundaries = compute_margins(adapter, *adapter.materialize_inputs(X, y, sample_weight))
    return boundaries[0] if len(boundaries) == 1 else Margins(boundaries)


def compute_margins(
    adapter: ModelAdapter, X: Any, y: Any, sample_weight: Any = None
) -> list[Margin]:
    features = adapter.compute_input_features(X)
    n_rows = count_rows(features)
    weights = check_weights(sample_weight, n_rows)
    if adapter.is_classifier:
        y_true = adapter.encode_class_labels([] if y is None else y, n_rows)
    elif adapter.is_regressor:
        y_true = adapter.target_transform.forward_transform(
            adapter.parse_regression_target(y, n_rows)
        )
    else:
        y_true = np.zeros(n_rows)
    if isinstance(view := adapter.view, KernelView):
        functions = iter_kernel_functions(adapter, view, features, y_true, weights)
    else:
        assert isinstance(view, LinearView)
        functions = iter_linear_functions(view, features, y_true, weights)
    y_pred = y_true if adapter.is_regressor else adapter.predict_class_indices(features)
    index = X.index if isinstance(X, pd.DataFrame | pd.Series) else pd.RangeIndex(n_rows)
    return [_compute_margin(adapter, function, y_true, y_pred, index) for function in functions]


def _compute_margin(
    adapter: ModelAdapter, function: DecisionFunction, y_true: Array, y_pred: Array, index: Any
) -> Margin:
    y_true, y_pred = y_true[function.row_indices], y_pred[function.row_indices]
    values, dual_coef = function.values, function.multipliers
    estimator, transform = adapter.estimator, adapter.target_transform
    norm = np.sqrt(function.squared_norm) if function.squared_norm >= 0 else np.nan
    classes = tuple(to_label_list(adapter.classes[list(function.classes)]))
    scale = transform.scale
    with np.errstate(divide="ignore", invalid="ignore"):  # w = 0 has an infinitely wide margin.
        distances, width = values / norm, np.divide(2, norm)
        costs = np.nan_to_num(function.C * function.sample_weights, nan=0, posinf=np.inf)
    if adapter.is_classifier:
        signs = np.where(y_true == function.classes[0], 1.0, -1.0)
        name = results.format_boundary_name(classes)
        role_names = results.CLASS_ROLES
        multipliers = abs(dual_coef)
        violations, dual_linear_term = 1 - signs * values, multipliers.sum()
        if hasattr(estimator, "outliers_"):
            costs = np.where((violations > 1 - estimator.threshold) & (dual_coef == 0), 0, costs)
    elif adapter.is_regressor:
        name, role_names, multipliers = "Regression tube", results.TUBE_ROLES, dual_coef
        name += f" of the {transform.description}" * (transform.power != 1)
        residuals = y_true - values
        epsilon = resolve_epsilon(estimator, residuals)
        distances, width = scale * residuals, 2 * scale * epsilon
        violations = abs(residuals) - epsilon
        dual_linear_term = (
            dual_coef @ (y_true - function.intercept) - epsilon * abs(dual_coef).sum()
        )
    else:
        name, role_names, multipliers = "Outlier boundary", results.OUTLIER_ROLES, dual_coef
        violations, dual_linear_term = -values, 0 * dual_coef.sum()
        width *= -function.intercept / 2
    slacks = np.maximum(violations, 0)
    is_free = abs(dual_coef) > BOUND_TOLERANCE * abs(dual_coef).max(initial=0)
    is_free &= abs(dual_coef) < (1 - BOUND_TOLERANCE) * costs
    is_free &= not getattr(estimator, "loss", "").startswith("squared")
    is_on_margin = is_free & (abs(violations) < 0.1)
    is_on_margin |= abs(violations) <= function.tolerance + 1e-9
    role_indices = np.where(is_on_margin, 1, 2 * (violations > 0))
    # The last role follows `predict`, because probabilities or other pairs can override the sign.
    if adapter.is_classifier:
        is_decided_here = np.isin(y_pred, function.classes)
        is_decided_here |= (signs > 0) & (len(function.classes) == 1)
        role_indices[(y_pred != y_true) & (is_decided_here | (violations >= 1))] = 3
    elif not adapter.is_regressor:
        role_indices = np.where(y_pred, 2, np.minimum(role_indices, 1))
    penalty, loss = function.squared_norm / 2, costs[costs < np.inf] @ slacks[costs < np.inf]
    has_objectives = function.has_objectives and not np.isnan(dual_coef.sum() + function.C)
    if has_objectives and not (adapter.is_classifier or adapter.is_regressor):
        loss = _compute_one_class_loss(values - function.intercept, costs, dual_coef.sum())
    objectives = function.objectives or (penalty + loss, dual_linear_term - penalty)
    primal, dual = map(float, objectives) if has_objectives else (np.nan, np.nan)
    row_arrays = multipliers, scale * slacks, distances, np.array(role_names)[role_indices]
    statistics = float(width), float(scale * norm), primal, dual
    return Margin(name, classes, *statistics, function.row_indices, *row_arrays, role_names, index)


def _compute_one_class_loss(scores: Array, costs: Array, multiplier_sum: float) -> float:
    """Return the minimum over rho of costs . max(0, rho - scores) - rho * multiplier_sum.

    The model's offset is not that rho if it was moved after the fit, as `AutoOneClassSVM` does.
    """
    fraction = min(1.0, multiplier_sum / costs.sum())
    rho = np.quantile(scores, fraction, weights=costs, method="inverted_cdf")
    return float(costs @ np.maximum(rho - scores, 0) - rho * multiplier_sum)


def resolve_epsilon(regressor: Any, residuals: Array) -> float:
    """Return the tube's half-width. A nu model that was converted from another library does not
    store it, so it is then estimated as a quantile of the `residuals`."""
    epsilon = getattr(regressor, "epsilon", getattr(regressor, "epsilon_", None))
    return float(np.quantile(abs(residuals), 1 - regressor.nu) if epsilon is None else epsilon)
