"""Metrics of predictions, with those of a trivial baseline, as plain JSON data.

Rows may be added in batches, and memory use does not grow with the row count.
"""

import collections
import math
from typing import Any

import numpy as np

from widemargin.automatic.decisions import select_positive_class
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.validation import to_label_list

# Ranking metrics are exact up to this many distinct scores over all classes. Beyond that, adjacent
# scores are merged.
MAX_DISTINCT_SCORES = 1 << 20
# The true class's probability is clipped to this value, as in scikit-learn.
MIN_PROBABILITY = float(np.finfo(float).eps)


class _RunningMeans:
    """Weighted means of several terms, and the standard error of any function of those means."""

    def __init__(self, term_count: int) -> None:
        self.n_rows = 0
        self._sums = np.zeros(term_count + 1)
        self._products = np.zeros((term_count + 1, term_count + 1))

    def add_terms(self, terms: list[Array], weights: Array | None, groups: Array | None) -> None:
        """The rows of a group count as one observation."""
        block = np.array([np.ones(len(terms[0])), *terms]) * (1 if weights is None else weights)
        if groups is not None:
            group_indices = np.unique(groups, return_inverse=True)[1]
            block = np.array([np.bincount(group_indices, term) for term in block])
        self.n_rows += len(terms[0])
        self._sums += block.sum(axis=1)
        self._products += block @ block.T

    @property
    def means(self) -> list[float]:
        return (self._sums[1:] / self._sums[0]).tolist()

    def compute_standard_error(self, gradient: list[float]) -> float:
        """By the delta method. `gradient` is that of the function with respect to the means."""
        direction = np.r_[-np.dot(gradient, self.means), gradient] / self._sums[0]
        effective_count = self._sums[0] ** 2 / self._products[0, 0]
        variance = max(0.0, direction @ self._products @ direction)
        if effective_count > 1 + 1e-9:
            return math.sqrt(variance * effective_count / (effective_count - 1))
        return math.nan


class _RankingMetrics:
    """The AUC and the average precision of one class against the rest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._scores, self._weights = np.empty(0), np.empty((2, 0))  # of negatives and positives

    def add_scores(self, scores: Array, is_positive: Array, weights: Array | None) -> None:
        new_weights = np.array([~is_positive, is_positive]) * (1.0 if weights is None else weights)
        distinct, inverse_indices = np.unique(np.r_[self._scores, scores], return_inverse=True)
        bin_size = len(distinct) // self._capacity + 1
        self._scores = distinct[::bin_size]
        all_weights = np.c_[self._weights, new_weights]
        self._weights = np.array(
            [np.bincount(inverse_indices // bin_size, side_weights) for side_weights in all_weights]
        )

    def compute_scores(self) -> dict[str, float]:
        negatives, positives = self._weights[:, ::-1]
        if not (negatives.any() and positives.any()):
            return {}
        true_positives = positives.cumsum()
        area = negatives @ (true_positives - positives / 2) / negatives.sum()
        precisions = true_positives / (true_positives + negatives.cumsum()).clip(1e-300)
        return {
            "AUC": float(area / true_positives[-1]),
            "average precision": float(positives @ precisions / true_positives[-1]),
        }


class ClassificationMetrics:
    """Classification metrics. The baseline predicts the majority class, or the class priors."""

    def __init__(self, classes: Array) -> None:
        self._classes, self._accuracy, self._log_loss = classes, _RunningMeans(1), _RunningMeans(1)
        self._counts: collections.Counter[tuple[Any, Any]] = collections.Counter()
        self._weights: dict[tuple[Any, Any], float] = collections.defaultdict(float)
        capacity = MAX_DISTINCT_SCORES // max(1, len(classes))
        self._rankings = {label: _RankingMetrics(capacity) for label in _to_json_labels(classes)}

    def add_predictions(
        self,
        y_true: Array,
        predictions: Array,
        scores: Array | None,
        are_probabilities: bool,
        weights: Array | None = None,
        groups: Array | None = None,
    ) -> "ClassificationMetrics":
        """`scores` has a column per class. With two classes it may hold only the second column."""
        pairs = list(zip(_to_json_labels(y_true), _to_json_labels(predictions), strict=True))
        self._counts.update(pairs)
        row_weights = np.ones(len(pairs)) if weights is None else weights
        for pair, weight in zip(pairs, row_weights, strict=True):
            self._weights[pair] += weight
        self._accuracy.add_terms([y_true == predictions], weights, groups)
        if scores is None:
            return self
        scores = np.c_[-scores, scores] if scores.ndim == 1 else scores
        one_hot = y_true[:, None] == self._classes
        for ranking, class_scores, is_positive in zip(
            self._rankings.values(), scores.T, one_hot.T, strict=True
        ):
            ranking.add_scores(class_scores, is_positive, weights)
        if are_probabilities:
            probabilities = (scores * one_hot).sum(axis=1).clip(MIN_PROBABILITY)
            self._log_loss.add_terms([-np.log(probabilities)], weights, groups)
        return self

    def compute_metrics(self, positive_index: int | None = None) -> dict[str, Any]:
        """With two classes, the ranking metrics are those of the class at index `positive`. With
        more, they are the mean over the classes."""
        observed = {label for pair in self._counts for label in pair}
        classes = [label for label in self._rankings if label in observed]
        classes += sorted(observed - set(classes), key=str)
        indices = {label: index for index, label in enumerate(classes)}
        confusion, weighted = (np.zeros((len(classes),) * 2) for _ in range(2))
        for (true_label, predicted_label), count in self._counts.items():
            element = indices[true_label], indices[predicted_label]
            confusion[element], weighted[element] = (
                count,
                self._weights[true_label, predicted_label],
            )
        true_totals, predicted_totals = weighted.sum(axis=1), weighted.sum(axis=0)
        true_positives, is_present = weighted.diagonal(), true_totals > 0
        priors = true_totals[is_present] / true_totals.sum()
        f1 = 2 * true_positives / (true_totals + predicted_totals)
        by_class = [
            {
                "rows": int(confusion[index].sum()),
                "precision": _divide_or_none(true_positives[index], predicted_totals[index]),
                "recall": _divide_or_none(true_positives[index], true_totals[index]),
            }
            | (self._rankings[label].compute_scores() if label in self._rankings else {})
            for index, label in enumerate(classes)
        ]
        scores = {
            "accuracy": self._accuracy.means[0],
            "balanced accuracy": float(
                np.mean(true_positives[is_present] / true_totals[is_present])
            ),
            "macro F1": float(f1.mean()),
        }
        baselines = {
            "accuracy": float(priors.max()),
            "balanced accuracy": 1 / len(priors),
            "macro F1": float(2 * priors.max() / (1 + priors.max()) / len(priors)),
        }
        ranked = [index for index, class_scores in enumerate(by_class) if "AUC" in class_scores]
        if len(ranked) == 2 == len(self._classes):
            ranked = [
                select_positive_class(self._classes, true_totals)
                if positive_index is None
                else positive_index
            ]
        if ranked:
            for name in "AUC", "average precision":
                scores[name] = float(np.array([by_class[index][name] for index in ranked]).mean())
            baselines |= {
                "AUC": 0.5,
                "average precision": float(np.mean(true_totals[ranked] / true_totals.sum())),
            }
        if self._log_loss.n_rows:
            scores["log loss"] = self._log_loss.means[0]
            baselines["log loss"] = float(-priors @ np.log(priors))
        return {
            "rows": self._accuracy.n_rows,
            "scores": scores,
            "standard_error": self._accuracy.compute_standard_error([1.0]),
            "baselines": baselines,
            "classes": classes,
            "by_class": by_class,
            "confusion": confusion.astype(int).tolist(),
        }


def _to_json_labels(labels: Array) -> list[Any]:
    return [
        label if isinstance(label, str | int | float) else str(label)
        for label in to_label_list(labels)
    ]


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


class RegressionMetrics:
    """Regression metrics. The baseline predicts the mean."""

    def __init__(self) -> None:
        self._moments, self._center, self._scale = _RunningMeans(4), 0.0, 1.0

    def add_predictions(
        self,
        y_true: Array,
        predictions: Array,
        weights: Array | None = None,
        groups: Array | None = None,
    ) -> "RegressionMetrics":
        # Center on the first batch, so that a large offset causes no cancellation in the variance.
        if len(y_true) and not self._moments.n_rows:
            self._center, self._scale = float(y_true.mean()), float(np.ptp(y_true)) or 1.0
        centered = (y_true - self._center) / self._scale
        errors = (predictions - y_true) / self._scale
        self._moments.add_terms([centered, centered**2, errors**2, np.abs(errors)], weights, groups)
        return self

    def compute_metrics(self) -> dict[str, Any]:
        mean, mean_square, mse, mae = self._moments.means
        variance, scale = max(0.0, mean_square - mean**2), self._scale
        unexplained = mse / variance if variance else 1.0
        gradient = [-2 * mean * unexplained, unexplained, -1.0, 0.0]
        standard_error = self._moments.compute_standard_error(gradient) / (variance or math.nan)
        return {
            "rows": self._moments.n_rows,
            "scores": {"R2": 1 - unexplained, "RMSE": scale * mse**0.5, "MAE": scale * mae},
            "standard_error": standard_error,
            "baselines": {"R2": 0.0, "RMSE": scale * variance**0.5},
        }


class OutlierMetrics:
    """The fraction of rows that an outlier detector flags."""

    def __init__(self) -> None:
        self._flagged = _RunningMeans(1)

    def add_predictions(
        self, predictions: Array, weights: Array | None = None, groups: Array | None = None
    ) -> "OutlierMetrics":
        self._flagged.add_terms([predictions < 0], weights, groups)
        return self

    def compute_metrics(self) -> dict[str, Any]:
        return {
            "rows": self._flagged.n_rows,
            "scores": {"share flagged as outliers": self._flagged.means[0]},
            "standard_error": self._flagged.compute_standard_error([1.0]),
            "baselines": {},
        }
