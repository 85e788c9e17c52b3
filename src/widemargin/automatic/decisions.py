"""Decision rules: predict the class with the largest product of weight and probability."""

import dataclasses

import numpy as np

from widemargin.engine.runtime.arrays import Array

SCORINGS = "accuracy", "balanced_accuracy", "f1", "f1_macro"
# Coordinate descent tries these factors on one class's weight. Ties go to the smallest change.
WEIGHT_FACTORS = np.exp(np.array(sorted(np.linspace(-6, 6, 121), key=abs)))
COORDINATE_DESCENT_EPOCHS = 3


@dataclasses.dataclass
class DecisionRule:
    metric: str  # one of SCORINGS, "threshold" or "class_weight"
    weights: Array
    decision_offset: float = (
        0.0  # with two classes, the decision value at which the prediction changes
    )

    @property
    def threshold(self) -> float:
        """With two classes, the probability from which the second class is predicted."""
        return float(self.weights[0] / self.weights.sum())


def select_positive_class(classes: Array, class_sizes: Array) -> int:
    """The index of the positive one of two classes: the label 1 or True if that is the second, as
    in scikit-learn, and otherwise the rarer class."""
    is_conventional = str(classes.tolist()[1]) in ("1", "1.0", "True")
    return 1 if is_conventional or class_sizes[1] <= class_sizes[0] else 0


def optimize_decision_weights(
    scoring: str, classes: Array, probabilities: Array, labels: Array, sample_weights: Array
) -> Array:
    """The class weights that maximize `scoring`, given out-of-fold `probabilities`."""
    class_count = len(classes)
    class_range, class_sizes = (
        np.arange(class_count),
        np.bincount(labels, sample_weights, class_count),
    )
    if scoring == "accuracy":
        return np.ones(class_count)
    # Average the one-hot labels with the predicted probabilities to reduce variance.
    soft_labels = sample_weights[:, None] * (probabilities + (labels[:, None] == class_range)) / 2
    if scoring == "balanced_accuracy":
        return soft_labels.sum() / class_count / soft_labels.sum(axis=0)
    is_scored = np.ones(class_count, bool)
    if scoring == "f1":
        is_scored = class_range == select_positive_class(classes, class_sizes)
    weights = np.ones(class_count)
    for label in (
        [1] if class_count == 2 else np.tile(np.argsort(class_sizes), COORDINATE_DESCENT_EPOCHS)
    ):
        other_scores = probabilities * weights * (class_range != label)
        label_scores = np.maximum(probabilities[:, label] * weights[label], 1e-300)
        min_factors = other_scores.max(axis=1) / label_scores
        f1 = _compute_f1_by_factor(label, min_factors, other_scores.argmax(axis=1), soft_labels)
        weights[label] *= WEIGHT_FACTORS[f1[:, is_scored].mean(axis=1).argmax()]
    return weights


def _compute_f1_by_factor(
    label: int, min_factors: Array, other_classes: Array, soft_labels: Array
) -> Array:
    """Each class's F1 for each of WEIGHT_FACTORS. Row i is predicted as `label` if the factor
    exceeds `min_factors[i]`, and otherwise as `other_classes[i]`."""
    order, class_count = np.argsort(WEIGHT_FACTORS), soft_labels.shape[1]
    bins, bin_count = np.searchsorted(WEIGHT_FACTORS[order], min_factors, "right"), len(order) + 1

    def sum_by_prediction(label_terms: Array, other_terms: Array) -> Array:
        switched = np.bincount(
            bins * class_count + other_classes, other_terms, bin_count * class_count
        ).reshape(-1, class_count)
        totals = switched.sum(axis=0) - switched.cumsum(axis=0)
        totals[:, label] += np.bincount(bins, label_terms, bin_count).cumsum()
        return totals[np.argsort(order)]

    row_indices, row_weights = np.arange(len(min_factors)), soft_labels.sum(axis=1)
    true_positives = sum_by_prediction(
        soft_labels[:, label], soft_labels[row_indices, other_classes]
    )
    predicted_totals = sum_by_prediction(row_weights, row_weights)
    return (2 * true_positives / (predicted_totals + soft_labels.sum(axis=0))).round(12)
