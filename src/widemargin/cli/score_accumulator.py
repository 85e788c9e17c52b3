"""Accumulates a model's scores over batches, in memory that does not grow with the file."""

import collections
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor

from widemargin.automatic.evaluation import ClassificationMetrics, OutlierMetrics, RegressionMetrics
from widemargin.cli import labels, targets
from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells

OUTLIER_CLASSES = np.array(["normal", "outlier"], object)
_NORMAL_LABELS = frozenset(["normal", "inlier", "ok", "benign", "0", "no", "n", "false"])


class ScoreAccumulator:
    """For an outlier detector, every label except `normal_label` marks an outlier."""

    def __init__(
        self, model: Any, formats: dict[str, Any], normal_label: str | None = None
    ) -> None:
        self.model, self.normal_label, self._formats = model, normal_label, formats
        self.n_scored = self.n_skipped = 0
        self.unknown_label_counts: collections.Counter[str] = collections.Counter()
        self._seen_labels: set[str] = set()
        self._class_names = OUTLIER_CLASSES
        if is_classifier(model):
            self._class_names = labels.match_class_names(model.classes_, model.classes_)
        self._class_errors = ClassificationMetrics(self._class_names)
        self._value_errors = RegressionMetrics()
        self._outlier_count = OutlierMetrics()

    def add_batch(
        self,
        y: pd.Series | None,
        predictions: Array,
        scores: Array | None = None,
        are_probabilities: bool = False,
    ) -> None:
        """`scores` holds probabilities if `are_probabilities`, and decision values otherwise."""
        if y is None:
            has_target = np.ones(len(predictions), bool)
        elif is_regressor(self.model):
            y_true = targets.parse_known_target(y, self.model, self._formats)
            has_target = np.isfinite(y_true)
            self._value_errors.add_predictions(y_true[has_target], predictions[has_target])
        else:
            if is_classifier(self.model):
                y_true, y_pred = (
                    labels.match_class_names(values, self.model.classes_)
                    for values in (labels.get_label_cells(y), predictions)
                )
            else:
                y_true = self._encode_outlier_labels(labels.get_label_cells(y))
                y_pred = OUTLIER_CLASSES[(predictions < 0) * 1]
                scores = None if scores is None else -scores
            has_target = y_true != ""
            scores = None if scores is None else scores[has_target]
            self._class_errors.add_predictions(
                y_true[has_target], y_pred[has_target], scores, are_probabilities
            )
            self._seen_labels.update(y_true[has_target])
            is_known = pd.Series(y_true).isin(self._class_names).to_numpy()
            self.unknown_label_counts.update(y_true[has_target & ~is_known])
        if not (is_classifier(self.model) or is_regressor(self.model)):
            self._outlier_count.add_predictions(predictions[has_target])
        self.n_scored += int(has_target.sum())
        self.n_skipped += int((~has_target).sum())

    def _encode_outlier_labels(self, y: Array) -> Array:
        names = cells.apply_to_distinct(cells.normalize_category, y)
        by_frequency = [
            name for name, _ in collections.Counter(names.tolist()).most_common() if name
        ]
        if self.normal_label is None and by_frequency:
            conventional = (
                ["1"]
                if "-1" in by_frequency
                else [name for name in by_frequency if name in _NORMAL_LABELS]
            )
            self.normal_label = (conventional or by_frequency)[0]
        is_outlier = names != cells.normalize_category(self.normal_label)
        return np.where(names == "", "", OUTLIER_CLASSES[is_outlier * 1])

    def has_mismatched_classes(self) -> bool:
        """Whether the file's labels differ so much from the model's that a score is meaningless."""
        if not (unknown := self.unknown_label_counts):
            return False
        return len(self._seen_labels - unknown.keys()) < 2 or 2 * unknown.total() > self.n_scored

    def describe_unknown_labels(self) -> str:
        return (
            f"{self.unknown_label_counts.total():,} rows have a label that the model lacks: "
            f"{labels.format_labels(self.unknown_label_counts)}. "
            f"Its classes are {labels.format_labels(self.model.classes_)}."
        )

    def compute_assessment(self) -> dict[str, Any]:
        if is_regressor(self.model):
            return self._value_errors.compute_metrics()
        if is_classifier(self.model):
            return self._class_errors.compute_metrics()
        result = self._outlier_count.compute_metrics()
        if not self._seen_labels:
            return result
        class_assessment = self._class_errors.compute_metrics(positive_index=1)
        scores = result["scores"] | class_assessment["scores"]
        result = class_assessment | result | {"scores": scores, "normal_label": self.normal_label}
        return result | {"baselines": class_assessment["baselines"]}
