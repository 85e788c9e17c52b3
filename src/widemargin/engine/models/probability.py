"""Probabilities from decision values: Platt's sigmoid, and the coupling of class pairs."""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import chdtrc, expit, log_expit, softmax

from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.engine.runtime.jit import jit

# A positive slope keeps the probability monotone in the score, so that the score breaks ties.
MIN_SLOPE = 1e-6
# The strength of a prior that the slope is 1. It matters only with very few rows.
SLOPE_PRIOR = 0.01
# The significance level of the likelihood-ratio test that fitted offsets must pass before they may
# change decisions. At 0.05, classes of two rows pass by chance often enough to cost accuracy.
SIGNIFICANCE = 0.01
# With this many rows in every class, an independent sigmoid per output costs no accuracy.
MIN_ROWS_FOR_FREE_SIGMOIDS = 30
# Bounds on a shared slope for scores of unit scale, from almost uniform probabilities to almost 0
# or 1.
LOG_SLOPE_BOUNDS = (-6.0, 4.0)
# At this offset, normalised one-vs-rest sigmoids are the softmax of the scores.
SOFTMAX_OFFSET = -100.0
MIN_PAIR_PROBABILITY = 1e-7  # as in LIBSVM, so that its models give the same probabilities


class Sigmoids(NamedTuple):
    """Per output, slope * value + offset is the log-odds of the class that a positive value
    favours: the second class of a binary problem, the first of a one-vs-one pair, or the single
    class in one-vs-rest."""

    slopes: Array
    offsets: Array
    n_classes: int
    is_one_vs_rest: bool
    decision_weights: Array | None = None  # per class; None if they favour no class

    def compute_probabilities(self, values: Array) -> Array:
        """Return shape (rows, classes), for `values` of shape (outputs, rows)."""
        if self.n_classes > 2 and not self.is_one_vs_rest:
            return couple_probabilities(values, self.slopes, self.offsets, self.n_classes)
        log_odds = self.slopes * values.T + self.offsets
        return (
            expit(log_odds * [-1, 1])
            if self.n_classes == 2
            else softmax(log_expit(log_odds), axis=1)
        )

    def predict_class_indices(self, values: Array) -> Array:
        """Return the class indices with the largest product of probability and decision weight."""
        weights = 1 if self.decision_weights is None else self.decision_weights
        return (weights * self.compute_probabilities(values)).argmax(axis=1)


def fit_sigmoid(scores: Array, signs: Array, weights: Array) -> tuple[float, float]:
    """Return the slope and offset of the log-odds of sign +1, with Platt's smoothed targets."""
    scores = np.ascontiguousarray(scores)  # one compiled signature
    slope, offset, _ = _fit_sigmoid(scores, signs, _scale_weights(weights), 0.0, 0.0, True)
    return float(slope), float(offset)


def calibrate_scores(
    scores: Array, signs: Array, weights: Array, neutral_offset: float
) -> tuple[float, float]:
    """As `fit_sigmoid`, for a sigmoid that will decide labels. With `neutral_offset`, the labels
    are the signs of `scores`. If a class has few rows, that offset is kept unless a
    likelihood-ratio test rejects it."""
    weights, score_scale = _scale_weights(weights), _compute_score_scale(scores)
    observation_weight = _compute_observation_weight(weights)
    arguments = scores / score_scale, signs, weights, observation_weight, float(neutral_offset)
    slope, offset, loss = _fit_sigmoid(*arguments, True)
    positive_count = np.count_nonzero(signs > 0)
    if min(positive_count, len(signs) - positive_count) < MIN_ROWS_FOR_FREE_SIGMOIDS:
        neutral_slope, _, neutral_loss = _fit_sigmoid(*arguments, False)
        if not _is_significant((neutral_loss - loss) / observation_weight, 1):
            slope, offset = neutral_slope, neutral_offset
    return float(slope / score_scale), float(offset)


def select_sigmoids(
    free: Sigmoids, values: Array, labels: Array, weights: Array, class_weights: Array
) -> Sigmoids:
    """Choose between `free` and neutral sigmoids, for three or more classes. The neutral sigmoids
    share one slope, and their offsets only undo `class_weights`, so they preserve the decisions of
    the scores. They replace `free` if a class has few rows, unless a likelihood-ratio test rejects
    them."""
    class_sizes = np.bincount(labels, minlength=free.n_classes)
    if class_sizes[class_weights > 0].min() >= MIN_ROWS_FOR_FREE_SIGMOIDS:
        return free
    log_weights = np.log(np.where(class_weights > 0, class_weights, 1.0))
    first, second = np.triu_indices(free.n_classes, 1)
    offsets = log_weights[second] - log_weights[first]
    if free.is_one_vs_rest:
        offsets = SOFTMAX_OFFSET + log_weights.min() - log_weights
    weights = weights / _compute_observation_weight(weights)
    score_scale = _compute_score_scale(values)

    def build_neutral_sigmoids(log_slope: float) -> Sigmoids:
        slopes = np.full(len(offsets), np.exp(log_slope) / score_scale)
        return free._replace(slopes=slopes, offsets=offsets)

    def compute_loss(sigmoids: Sigmoids) -> float:
        log_probabilities = np.log(sigmoids.compute_probabilities(values) + 1e-12)
        # As with Platt's targets, one more row of unknown class keeps the slope finite.
        smoothing = log_probabilities[:, class_weights > 0].mean()
        return -float(weights @ log_probabilities[np.arange(len(labels)), labels] + smoothing)

    best = optimize.minimize_scalar(
        lambda log_slope: (
            compute_loss(build_neutral_sigmoids(log_slope)) - log_slope
        ),  # with the barrier
        bounds=LOG_SLOPE_BOUNDS,
        options={"xatol": 0.02},
    )
    gain = best.fun + best.x - compute_loss(free)
    return free if _is_significant(gain, 2 * free.n_classes - 1) else build_neutral_sigmoids(best.x)


def _is_significant(log_likelihood_gain: float, parameter_count: int) -> bool:
    return bool(chdtrc(parameter_count, max(0.0, 2 * log_likelihood_gain)) < SIGNIFICANCE)


def _scale_weights(weights: Array) -> Array:
    """Scale `weights` up to a mean of at least 1, so that a row counts as one observation."""
    return weights * max(1.0, len(weights) / weights.sum())


def _compute_observation_weight(weights: Array) -> float:
    """Return the total weight over the effective sample size, since a weight adds no evidence."""
    return float(np.einsum("i,i", weights, weights) / weights.sum())


def _compute_score_scale(scores: Array) -> float:
    """With many columns or a small C, held-out scores lie far inside the margins at -1 and +1."""
    return min(1.0, max(MIN_SLOPE, float(np.square(scores.clip(-1e3, 1e3)).mean()) ** 0.5))


@jit
def _fit_sigmoid(
    scores: Array, signs: Array, weights: Array, barrier: float, offset: float, fits_offset: bool
) -> tuple[float, float, float]:
    """Return the slope, offset and loss, by Newton's method with step halving. The loss is the
    cross-entropy plus the priors. `barrier` is the weight of a term -log(slope), which keeps the
    slope about one standard error above zero where the rows cannot determine it."""
    positive_weight = negative_weight = 0.0
    for row in range(len(scores)):
        positive_weight += weights[row] * (signs[row] > 0)
        negative_weight += weights[row] * (signs[row] < 0)
    positive_target, negative_target = (
        (positive_weight + 1) / (positive_weight + 2),
        1 / (negative_weight + 2),
    )
    slope, best_loss = 1.0, np.inf
    slope_step = offset_step = 0.0
    for _ in range(200):
        # (a, b) is the trial slope and offset; da, dab, ... are the loss's partial derivatives.
        a, b = max(MIN_SLOPE, slope + slope_step), offset + offset_step
        loss = SLOPE_PRIOR * (a - 1) ** 2 / 2 - barrier * np.log(a)
        da, daa = SLOPE_PRIOR * (a - 1) - barrier / a, SLOPE_PRIOR + barrier / a**2
        db, dab, dbb = 0.0, 0.0, 1e-12
        for row in range(len(scores)):
            score, target = scores[row], positive_target if signs[row] > 0 else negative_target
            log_odds = a * score + b
            exponential = np.exp(-abs(log_odds))
            probability = (1.0 if log_odds > 0 else exponential) / (1 + exponential)
            loss += weights[row] * (
                np.log(1 + exponential) + max(log_odds, 0.0) - target * log_odds
            )
            derivative, curvature = (
                weights[row] * (probability - target),
                weights[row] * probability * (1 - probability),
            )
            da, db = da + derivative * score, db + derivative
            daa, dab, dbb = (
                daa + curvature * score * score,
                dab + curvature * score,
                dbb + curvature,
            )
        if loss > best_loss:
            slope_step, offset_step = slope_step / 2, offset_step / 2
            continue
        slope, offset, best_loss = a, b, loss
        if not fits_offset:
            db = dab = 0.0
        slope_step = max(MIN_SLOPE - a, (dab * db - dbb * da) / (daa * dbb - dab * dab))
        offset_step = -(db + dab * slope_step) / dbb
        if -(da * slope_step + db * offset_step) < 1e-6 * abs(loss):
            break
    return slope, offset, best_loss


def couple_probabilities(values: Array, slopes: Array, offsets: Array, n_classes: int) -> Array:
    """Return class probabilities (rows, classes) from pair values (pairs, rows), by the second
    method of Wu, Lin and Weng (2004). A class whose pairs all have slope 0 had no training rows,
    and gets probability 0."""
    first, second = np.triu_indices(n_classes, 1)
    is_fitted = slopes != 0
    present_classes = np.union1d(first[is_fitted], second[is_fitted])
    log_odds = slopes[is_fitted, None] * values[is_fitted] + offsets[is_fitted, None]
    probabilities, k = np.zeros((values.shape[1], n_classes)), len(present_classes)
    if k == 2:
        probabilities[:, present_classes] = expit(np.c_[log_odds[0], -log_odds[0]])
        return probabilities
    first, second = np.triu_indices(k, 1)
    for batch in make_batches(len(probabilities), (1 << 18) // k**2):
        pair_probabilities = expit(log_odds[:, batch].T).clip(
            MIN_PAIR_PROBABILITY, 1 - MIN_PAIR_PROBABILITY
        )
        pair_matrix = np.zeros((len(pair_probabilities), k, k))
        pair_matrix[:, first, second], pair_matrix[:, second, first] = (
            pair_probabilities,
            1 - pair_probabilities,
        )
        # Minimise p'Qp subject to sum(p) = 1. Adding ones to Q keeps the minimiser and makes Q
        # nonsingular.
        system = 1 - pair_matrix * pair_matrix.transpose(0, 2, 1)
        system[:, range(k), range(k)] += np.einsum("rji,rji->ri", pair_matrix, pair_matrix)
        solution = np.maximum(np.linalg.solve(system, np.ones(k)), 1e-300)
        probabilities[batch, present_classes] = solution / solution.sum(axis=1, keepdims=True)
    return probabilities
