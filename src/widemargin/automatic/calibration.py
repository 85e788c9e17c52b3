"""Class probabilities from out-of-fold decision values, and the log loss that tuning minimizes."""

from typing import Any

import numpy as np
from scipy import optimize
from scipy.special import log_expit, log_softmax

from widemargin.engine.models import voting
from widemargin.engine.models.probability import (
    MIN_ROWS_FOR_FREE_SIGMOIDS,
    Sigmoids,
    calibrate_scores,
    fit_sigmoid,
    select_sigmoids,
)
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.linear_base import LinearEstimator
from widemargin.tuning.scoring import DecisionValueScorer

# Pairwise coupling costs class_count**3 operations per row. This budget takes about 0.1 s.
COUPLING_BUDGET = 3e8
INVERSE_TEMPERATURE_BOUNDS, PRIOR_MATCHING_ROUNDS = (0.5, 6.0), 3


class LogLossScorer(DecisionValueScorer):
    """The negative log loss of one sigmoid per class, fitted to the class's smallest pair value."""

    def __init__(self, classes: Array) -> None:
        self.classes = classes

    def score(self, values: Array, y: Array, weights: Array) -> float:
        class_count, labels = len(self.classes), np.searchsorted(self.classes, y)
        logits = np.empty((class_count, len(y)))
        for label in range(1 if class_count == 2 else class_count):
            margins = _get_signed_pair_values(values, label, class_count).min(axis=0)
            slope, offset = fit_sigmoid(margins, np.where(labels == label, 1.0, -1.0), weights)
            logits[label] = slope * margins + offset
        logits[1] = -logits[0] if class_count == 2 else logits[1]
        log_probabilities = log_softmax(log_expit(logits), axis=0)[labels, np.arange(len(y))]
        return float(np.average(log_probabilities, weights=weights))


def _get_signed_pair_values(values: Array, label: int, class_count: int) -> Array:
    """The values of the pairs of class `label`, positive where it wins; (class_count - 1, rows)."""
    signs = np.where(np.arange(class_count - 1) < label, -1, 1)
    return values[voting.get_pair_indices(class_count)[label]] * signs[:, None]


def _build_sigmoids(estimator: Any, coefficients: Array) -> Sigmoids:
    """`coefficients` has a row (slope, offset) per output."""
    class_count, is_one_vs_rest = len(estimator.classes_), isinstance(estimator, LinearEstimator)
    return Sigmoids(coefficients[:, 0], coefficients[:, 1], class_count, is_one_vs_rest)


def _compute_probabilities(estimator: Any, coefficients: Array, values: Array) -> Array:
    return _build_sigmoids(estimator, coefficients).compute_probabilities(values)


def calibrate_estimator(
    estimator: Any, values: Array, labels: Array, weights: Array, class_weights: Array
) -> Sigmoids:
    """Sigmoids that will decide the labels of an estimator that was fitted with `class_weights`.
    They change the estimator's decisions only if the rows give significant evidence for that."""
    if (class_count := len(class_weights)) == 2:
        neutral_offset = np.log(class_weights[0] / class_weights[1])
        sigmoid = calibrate_scores(values[0], 2.0 * labels - 1, weights, neutral_offset)
        return _build_sigmoids(estimator, np.array([sigmoid]))
    sigmoids = fit_free_sigmoids(estimator, values, labels, weights)
    rows = _select_coupled_rows(class_count)
    return select_sigmoids(sigmoids, values[:, rows], labels[rows], weights[rows], class_weights)


def _select_coupled_rows(class_count: int) -> slice:
    return slice(max(100, int(COUPLING_BUDGET / class_count**3)))


def fit_free_sigmoids(estimator: Any, values: Array, labels: Array, weights: Array) -> Sigmoids:
    """Fit an unconstrained slope and offset to each output."""
    class_count = len(estimator.classes_)
    if class_count == 2 or isinstance(estimator, LinearEstimator):
        signs = np.where(labels == np.arange(class_count == 2, class_count)[:, None], 1.0, -1.0)
        coefficients = np.array(
            [fit_sigmoid(*output, weights) for output in zip(values, signs, strict=True)]
        )
    else:
        coefficients = _fit_pair_sigmoids(values, labels, weights, class_count)
    if class_count > 2:
        rows = _select_coupled_rows(class_count)
        coefficients = _refine_sigmoids_jointly(
            estimator, coefficients, values[:, rows], labels[rows], weights[rows]
        )
    return _build_sigmoids(estimator, coefficients)


def get_output_classes(estimator: Any) -> tuple[Array, Array]:
    """Per output, the positive class and the negative class, which is -1 for one-vs-rest."""
    class_count = len(estimator.classes_)
    if class_count == 2:
        return np.array([1]), np.array([0])
    if isinstance(estimator, LinearEstimator):
        return np.arange(class_count), np.full(class_count, -1)
    positive_classes, negative_classes = np.triu_indices(class_count, 1)
    return positive_classes, negative_classes


def _fit_pair_sigmoids(values: Array, labels: Array, weights: Array, class_count: int) -> Array:
    """A pair with few rows in either class gets the slope that is pooled over all pairs."""
    class_indices = [(labels == label).nonzero()[0] for label in range(class_count)]
    margins = np.concatenate(
        [
            _get_signed_pair_values(values[:, rows], label, class_count).T.ravel()
            for label, rows in enumerate(class_indices)
        ]
    )
    pooled_weights = np.tile(weights[np.concatenate(class_indices)].repeat(class_count - 1), 2)
    pooled_signs = np.repeat([1.0, -1.0], len(margins))
    pooled_slope, _ = fit_sigmoid(np.r_[margins, -margins], pooled_signs, pooled_weights)
    coefficients = np.tile([pooled_slope, 0.0], (len(values), 1))
    for pair, (first, second) in enumerate(zip(*np.triu_indices(class_count, 1), strict=True)):
        if min(len(class_indices[first]), len(class_indices[second])) >= MIN_ROWS_FOR_FREE_SIGMOIDS:
            rows = np.r_[class_indices[first], class_indices[second]]
            signs = np.where(labels[rows] == first, 1.0, -1.0)
            coefficients[pair] = fit_sigmoid(values[pair, rows], signs, weights[rows])
    return coefficients


def _refine_sigmoids_jointly(
    estimator: Any, coefficients: Array, values: Array, labels: Array, weights: Array
) -> Array:
    """Separately fitted sigmoids each leave some probability to the wrong class, so the coupled
    probabilities are underconfident. Scale all sigmoids to minimize the log loss, then shift their
    offsets until the predicted class totals match the observed ones."""
    class_count, weights = len(estimator.classes_), weights / weights.mean()
    smoothing = 1 / (len(labels) + 2)  # Platt's label smoothing
    one_hot = labels[:, None] == np.arange(class_count)
    targets = weights[:, None] * ((1 - smoothing) * one_hot + smoothing / class_count)

    def compute_loss(inverse_temperature: float) -> float:
        scaled = inverse_temperature * coefficients
        return -np.sum(targets * np.log(_compute_probabilities(estimator, scaled, values) + 1e-12))

    optimum = optimize.minimize_scalar(
        compute_loss, bounds=INVERSE_TEMPERATURE_BOUNDS, options={"xatol": 0.05}
    )
    coefficients = coefficients * optimum.x
    positive_classes, negative_classes = get_output_classes(estimator)
    for _ in range(PRIOR_MATCHING_ROUNDS):
        predicted_totals = weights @ _compute_probabilities(estimator, coefficients, values)
        shifts = np.append(np.log((targets.sum(axis=0) + 1) / (predicted_totals + 1)), 0.0)
        coefficients[:, 1] += shifts[positive_classes] - shifts[negative_classes]
    return coefficients
