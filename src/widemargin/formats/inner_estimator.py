"""Extracting or replacing the estimator inside an automatic or cross-validated model."""

import copy
from typing import Any, NamedTuple

from sklearn.utils.validation import check_is_fitted

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.decisions import DecisionRule
from widemargin.automatic.target import IDENTITY_TRANSFORM, TargetTransform
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.linear_base import LinearEstimator
from widemargin.estimators.validation import check_features
from widemargin.estimators.view import adopt_expansion, make_view
from widemargin.tables.numeric_encoder import SparseNumericEncoder
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tuning.search_base import BaseSearch


class UnwrappedModel(NamedTuple):
    estimator: Any
    preprocessor: Preprocessor | None = None  # None if there is none, or if it is the identity
    target_transform: TargetTransform = IDENTITY_TRANSFORM
    decision_rule: DecisionRule | None = None


def unwrap_model(model: Any) -> UnwrappedModel:
    """Return the kernel or linear estimator of `model`, with the steps before and after it."""
    if not isinstance(model, KernelEstimator | LinearEstimator | BaseSearch | AutoEstimator):
        raise TypeError(f"{type(model).__name__} is not a widemargin estimator; see from_sklearn.")
    check_is_fitted(model)
    if isinstance(model, AutoEstimator):
        return UnwrappedModel(
            model.estimator_,
            None if model.preprocessor_.is_identity else model.preprocessor_,
            getattr(model, "target_", IDENTITY_TRANSFORM),
            getattr(model, "decision_rule_", None),
        )
    if isinstance(model, BaseSearch) and not hasattr(model, "best_estimator_"):
        raise AttributeError("With refit=False there is no model; see best_params_.")
    return UnwrappedModel(getattr(model, "best_estimator_", model))


def precompute_decision_values(model: Any, X: Any) -> tuple[Any, Array]:
    """Return a copy of `model` that takes decision values as input, and the decision values of X.

    On those values, the copy gives the labels, scores and probabilities that `model` gives on X,
    without repeating the preprocessing and the kernel sums.
    """
    if not isinstance(model, AutoEstimator):
        view = make_view(estimator := unwrap_model(model).estimator)
        return view.copy_for_decision_values(), view.compute_decision_values(
            check_features(estimator, X, reset=False)
        ).T
    model_copy = copy.copy(model)
    model_copy.estimator_, values = model._prepare_prediction(X, on_values=True)
    model_copy.identifier_offsets_ = ()
    model_copy.preprocessor_ = Preprocessor(
        None, values.shape[1], [], SparseNumericEncoder(None), []
    )
    return model_copy, values


def compact_linear_kernel(model: Any) -> Any:
    """Return a copy in which a linear kernel's weight vectors replace its support vectors."""
    attribute = next(
        (name for name in ("estimator_", "best_estimator_") if name in vars(model)), None
    )
    model_copy = copy.copy(model)
    if attribute is not None:
        setattr(model_copy, attribute, compact_linear_kernel(getattr(model, attribute)))
    elif isinstance(model, KernelEstimator) and (view := make_view(model)).is_linear:
        adopt_expansion(model_copy, view.to_expansion())
    return model_copy
