"""A model's predictions on evaluation rows, with the true targets, for the metric plots."""

from typing import Any, NamedTuple

import numpy as np

from widemargin.automatic.decisions import select_positive_class
from widemargin.automatic.regression import DEFAULT_COVERAGE
from widemargin.engine.runtime.arrays import Array
from widemargin.inspection.model_adapter import ModelAdapter


class ClassifierPredictions(NamedTuple):
    classes: Array
    y_true: Array  # class indices
    y_pred: Array  # class indices
    weights: Array
    scores: Array  # of shape (rows, classes)
    are_probabilities: bool
    thresholds: Array | None  # for two classes, the score above which each class is predicted
    caption: str

    @property
    def positive_index(self) -> int:
        """The index of the positive class of a binary problem."""
        return select_positive_class(self.classes, np.bincount(self.y_true, self.weights, 2))


class RegressorPredictions(NamedTuple):
    y_true: Array
    y_pred: Array
    weights: Array
    bounds: Array | None  # the intervals at DEFAULT_COVERAGE, of shape (rows, 2)
    caption: str


def collect_classifier_predictions(model: Any, X: Any, y: Any) -> ClassifierPredictions:
    adapter = ModelAdapter(model)
    if not adapter.is_classifier:
        raise TypeError(
            f"model must be a classifier; got {type(adapter.model).__name__}. "
            "For a regressor, use plot.residuals."
        )
    if (results := _get_held_out_results(adapter, X, y)) is None:
        X, y = adapter.materialize_inputs(X, y)
        results = {"truth": y, "predicted": model.predict(X), "threshold": 0.0}
        results["are_probabilities"] = hasattr(model, "predict_proba")
        if results["are_probabilities"]:
            rule = getattr(adapter.model, "decision_rule_", None)
            results["scores"] = model.predict_proba(X)
            results["threshold"] = rule.threshold if rule else 0.5
        elif len(adapter.classes) == 2:
            results["scores"] = model.decision_function(X)
        else:
            values = adapter.view.compute_decision_values(adapter.compute_input_features(X))
            for offsets in adapter.compute_identifier_offsets(X).values():
                values = values + offsets.T
            results["scores"] = adapter.compute_min_pair_scores(values).T
    scores, n_rows, thresholds = results["scores"], len(results["predicted"]), None
    if len(adapter.classes) == 2:
        threshold = results["threshold"]
        thresholds = np.array([float(results["are_probabilities"]) - threshold, threshold])
    return ClassifierPredictions(
        adapter.classes,
        adapter.encode_class_labels(results["truth"], n_rows),
        adapter.encode_class_labels(results["predicted"], n_rows),
        results.get("weights", np.ones(n_rows)),
        np.c_[-scores, scores] if scores.ndim == 1 else scores,
        results["are_probabilities"],
        thresholds,
        _format_caption(n_rows, is_held_out=X is None),
    )


def collect_regressor_predictions(model: Any, X: Any, y: Any) -> RegressorPredictions:
    adapter = ModelAdapter(model)
    if not adapter.is_regressor:
        raise TypeError(
            f"model must be a regressor; got {type(adapter.model).__name__}. "
            "For a classifier, use plot.roc."
        )
    if (results := _get_held_out_results(adapter, X, y)) is None:
        X, y = adapter.materialize_inputs(X, y)
        y_pred = model.predict(X)
        has_intervals = getattr(model, "intervals_", None) is not None
        results = {"truth": adapter.parse_regression_target(y, len(y_pred)), "predicted": y_pred}
        results["bounds"] = model.predict_interval(X, DEFAULT_COVERAGE) if has_intervals else None
    n_rows = len(results["truth"])
    return RegressorPredictions(
        results["truth"],
        results["predicted"],
        results.get("weights", np.ones(n_rows)),
        results["bounds"],
        _format_caption(n_rows, is_held_out=X is None),
    )


def _get_held_out_results(adapter: ModelAdapter, X: Any, y: Any) -> dict[str, Any] | None:
    """Return the model's `held_out_`, or None if `X` and `y` are given."""
    if X is not None and y is not None:
        return None
    if X is not None or y is not None or not getattr(adapter.model, "held_out_", None):
        raise ValueError(
            "Pass both X and y, with rows that the model was not trained on. They are optional "
            "only for an automatic model that has held_out_, which a model file does not store."
        )
    return adapter.model.held_out_


def _format_caption(n_rows: int, is_held_out: bool) -> str:
    return f"On {n_rows:,} {'held-out ' * is_held_out}rows."
