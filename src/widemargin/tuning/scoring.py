"""Scoring held-out decision values with any of scikit-learn's scorers."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from widemargin.engine.models import voting
from widemargin.engine.runtime.arrays import Array

Scorer: TypeAlias = Callable[..., float]  # called with a model, X, y and any metadata


class DecisionValueScorer(abc.ABC):
    """A scorer that needs only the decision values, so that no model is built for a fold."""

    @abc.abstractmethod
    def score(self, values: Array, y: Array, weights: Array) -> float:
        """`values` has a row per class pair, positive for its first class; or a single row."""


class _PrecomputedEstimator(BaseEstimator):
    """A substitute for a fitted model, with precomputed decision values for the test rows."""

    def __init__(self, values: Array) -> None:
        self.values = values


class PrecomputedRegressor(RegressorMixin, _PrecomputedEstimator):
    def predict(self, X: Any) -> Array:
        return self.values[0]


class PrecomputedClassifier(ClassifierMixin, _PrecomputedEstimator):
    def __init__(self, values: Array, classes_: Array) -> None:
        self.values, self.classes_ = values, classes_

    def decision_function(self, X: Any) -> Array:
        n_classes = len(self.classes_)
        return (
            -self.values[0]
            if n_classes == 2
            else voting.compute_one_vs_rest_scores(self.values, n_classes)
        )

    def predict(self, X: Any) -> Array:
        return self.classes_[voting.find_winners(self.values, np.zeros(len(self.classes_)))]


def make_precomputed_estimator(values: Array, classes: Array | None) -> Any:
    return (
        PrecomputedRegressor(values) if classes is None else PrecomputedClassifier(values, classes)
    )


def call_scorer(scorer: Scorer, model: Any, X: Any, y: Any, metadata: dict[str, Any]) -> float:
    """Call `scorer`, and retry without `sample_weight` if it rejects that argument. Its signature
    is no guide: scikit-learn's scorers accept weights even if their metric does not."""
    try:
        return scorer(model, X, y, **metadata)
    except TypeError as error:
        if "unexpected keyword argument 'sample_weight'" not in str(error):
            raise
    return scorer(
        model, X, y, **{name: value for name, value in metadata.items() if name != "sample_weight"}
    )


def _compute_accuracy(model: Any, X: Any, y: Array, sample_weight: Array | None = None) -> float:
    return float(np.average(model.predict(X) == y, weights=sample_weight))


def get_named_scorer(scoring: str | None, is_classifier: bool) -> Scorer:
    """Return the scorer named `scoring`. Accuracy bypasses scikit-learn, whose input checks take
    longer than a warm-started fold."""
    if is_classifier and scoring in (None, "accuracy"):
        return _compute_accuracy
    from sklearn.metrics import get_scorer  # slow to import, and no prediction needs it

    scorer = get_scorer(scoring or "r2")
    if "predict_proba" in repr(scorer) and "decision_function" not in repr(scorer):
        raise ValueError(
            f"scoring={scoring!r} needs probabilities, which the folds do not calibrate. "
            "Score by labels or margins instead, as 'accuracy', 'f1' and 'roc_auc' do."
        )
    return scorer
