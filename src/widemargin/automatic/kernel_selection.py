"""Selecting among the two learned kernels and the standard ones, with their hyperparameters.

A learned kernel scores too well on the rows that it was learned on. So it is learned on three
quarters of the rows, and only the last quarter is used as test rows for tuning and comparison.
"""

import math
from typing import NamedTuple

import numpy as np

from widemargin.automatic.kernel_learning import LearnedKernel, learn_kernel
from widemargin.automatic.leave_one_out import LAPLACIAN, RBF
from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.tuner import (
    ALTERNATIVE_TIME_FRACTION,
    REFINEMENT_TIME_FRACTION,
    SEARCH_TIME_FRACTION,
    Candidate,
    ProblemConfig,
    Tuner,
)
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor
from widemargin.estimators.base import suppress_fit_warnings

# With fewer rows or groups, a quarter of them cannot show which kernel is better. More features
# than MAX_FEATURES are words or pixels, which gain nothing from individual weights.
MIN_ROWS, MIN_GROUPS, MAX_FEATURES = 200, 40, 600
TEST_FRACTION, LEARNING_TIME_FRACTION = 0.25, 0.25
# Multiples of the least-squares SVM's RMS multiplier. The best C is nearly always among them.
C_FACTORS = 0.7, 2.0, 6.0
# Above this fraction of duplicate rows, a narrow kernel with a small epsilon and a large C is also
# tried, since it can interpolate them.
MIN_DUPLICATE_FRACTION, NARROW_GAMMAS, NARROW_EPSILON_FACTOR = 0.05, (1.0, 2.0, 4.0), 1 / 6
MAX_TUNING_ROWS, MAX_SCREENING_ROWS = 10_000, 2000
# A standard kernel must win by this z-score, because it is the best of more settings, and because
# the final learned kernel gains from more rows.
STANDARD_MIN_Z_SCORE = 1.5
# The learned RBF kernel wins less often than the Laplacian one, and can lose by far more.
RBF_MIN_Z_SCORE = 1.65
# Only the linear kernel extrapolates a trend far beyond the training rows. So in a regression it
# wins unless it is worse by this z-score, or its loss is larger by this fraction.
LINEAR_MIN_Z_SCORE, LINEAR_LOSS_TOLERANCE = -1.0, 0.03


class TunedKernel(NamedTuple):
    kernel: LearnedKernel
    best: Candidate
    tuner: Tuner  # holds the rows as the kernel transforms them


def select_learned_kernel(
    standard_tuner: Tuner,
    standard_config: ProblemConfig,
    learning_config: ProblemConfig,
    feature_columns: Array,
    executor: Executor,
) -> TunedKernel | None:
    """None if `standard_tuner` should select a standard kernel instead."""
    rows, monitor, seed = standard_tuner.rows, standard_tuner.monitor, standard_tuner.seed
    is_too_small = len(rows) < MIN_ROWS or len(np.unique(rows.groups)) < MIN_GROUPS
    if is_too_small or rows.X.shape[1] > MAX_FEATURES:
        return None
    rows = rows.reserve_kernel_training_rows(TEST_FRACTION, np.random.default_rng(seed))
    if not (splits := rows.make_folds(0)):
        return None
    train = rows.select_rows(splits[0].train)
    learning_monitor = monitor.with_timeout(
        LEARNING_TIME_FRACTION * monitor.get_remaining_seconds()
    )
    kernels = executor.map(
        lambda base_kernel: learn_kernel(
            base_kernel, train, learning_config, feature_columns, learning_monitor, executor, seed
        ),
        [LAPLACIAN, RBF],
    )
    row_count = min(len(rows), MAX_TUNING_ROWS)
    baseline_tuner = Tuner(rows, standard_tuner.fixed_params, monitor, seed)
    tuned_kernels = [
        tuned
        for kernel in kernels
        if kernel and (tuned := _tune_kernel(kernel, baseline_tuner, learning_config, row_count))
    ]
    if not tuned_kernels:
        return None
    first, last = tuned_kernels[0], tuned_kernels[-1]
    is_rbf_better = _is_significantly_better(
        last.tuner, last.best, first.tuner, first.best, row_count, RBF_MIN_Z_SCORE
    )
    kernel, best, tuner = last if is_rbf_better else first
    best = tuner.select_config(best, row_count)
    baseline_config = standard_config.adapt_to_error(kernel.rms_error)
    if _is_standard_kernel_better(tuner, best, row_count, baseline_tuner, baseline_config):
        standard_tuner.remarks.append(Remark(RemarkKind.LEARNED_KERNEL_REJECTED))
        return None
    tuner.add_tuning_remark(row_count)  # the remaining time gains more in fitting than in tuning
    if best.params["gamma"] == kernel.base_kernel.gamma:
        # A quarter of the rows gives a noisy C, so take the geometric mean with the default.
        default_C = C_FACTORS[1] * kernel.rms_multiplier
        best.params["C"] = math.sqrt(default_C * best.params["C"])
    best.params["C"] *= best.config.full_data_C_factor
    return TunedKernel(kernel, best, tuner)


def _tune_kernel(
    kernel: LearnedKernel, template: Tuner, config: ProblemConfig, row_count: int
) -> TunedKernel | None:
    rows = kernel.transform_rows(template.rows)
    tuner = Tuner(rows, template.fixed_params, template.monitor, template.seed)
    config = config.adapt_to_error(kernel.rms_error)
    names, gammas = [kernel.base_kernel.name], [kernel.base_kernel.gamma]
    Cs = [factor * kernel.rms_multiplier for factor in C_FACTORS]
    best = tuner.run_search(config, row_count, SEARCH_TIME_FRACTION / 2, names, Cs, gammas)
    has_duplicates = (
        rows.is_duplicate is not None and rows.is_duplicate.mean() > MIN_DUPLICATE_FRACTION
    )
    if best and has_duplicates and kernel.base_kernel == LAPLACIAN:
        narrow_config = config.adapt_to_error(kernel.rms_error * NARROW_EPSILON_FACTOR)
        narrow = tuner.run_search(
            narrow_config, row_count, ALTERNATIVE_TIME_FRACTION, names, Cs[1:], NARROW_GAMMAS
        )
        best = narrow if narrow and narrow.score > best.score else best
    return best and TunedKernel(kernel, best, tuner)


def _is_standard_kernel_better(
    tuner: Tuner, best: Candidate, row_count: int, baseline_tuner: Tuner, config: ProblemConfig
) -> bool:
    """A standard kernel is screened on a subset, and tuned on `row_count` rows if it wins there."""
    subset_count = min(row_count, MAX_SCREENING_ROWS)
    subset_best: Candidate | None = best
    if subset_count < row_count:
        subset_best = tuner.run_local_search(best, subset_count, ALTERNATIVE_TIME_FRACTION, [1.0])
    for name in baseline_tuner.get_kernel_names():
        is_preferred = config.can_extrapolate and name == "linear"
        min_z_score = LINEAR_MIN_Z_SCORE if is_preferred else STANDARD_MIN_Z_SCORE
        baseline = baseline_tuner.run_search(
            config, subset_count, ALTERNATIVE_TIME_FRACTION, [name], None, None
        )
        if subset_count < row_count:
            if not baseline or not subset_best:
                continue
            if not _is_significantly_better(
                baseline_tuner, baseline, tuner, subset_best, subset_count, min(min_z_score, 0)
            ):
                continue
            baseline = baseline_tuner.run_local_search(
                baseline, row_count, REFINEMENT_TIME_FRACTION, [1.0, 2.0]
            )
        if baseline and _is_significantly_better(
            baseline_tuner, baseline, tuner, best, row_count, min_z_score
        ):
            return True
    return False


def _is_significantly_better(
    tuner: Tuner,
    candidate: Candidate,
    reference_tuner: Tuner,
    reference: Candidate,
    row_count: int,
    min_z_score: float,
) -> bool:
    """A paired test of `candidate` against `reference`. `min_z_score` may be negative."""
    # Scores are negative, so the tolerance lowers the score that `candidate` must exceed.
    if candidate.score <= reference.score * (1 + LINEAR_LOSS_TOLERANCE * (min_z_score < 0)):
        return False
    reference_losses = _compute_test_losses(reference_tuner, reference, row_count)
    gains = reference_losses - _compute_test_losses(tuner, candidate, row_count)
    return bool(gains.mean() > min_z_score * gains.std() / len(gains) ** 0.5)


def _compute_test_losses(tuner: Tuner, candidate: Candidate, row_count: int) -> Array:
    """Each test row's loss, multiplied by the row's weight."""
    rows, config = tuner.rows.select_prefix(row_count), candidate.config
    train, test = map(config.transform_targets(rows).select_rows, rows.make_folds(0)[0])
    model = config.build_estimator(candidate.params)
    with suppress_fit_warnings():
        model.fit(train.X, train.y, train.weights)
    return test.weights * config.compute_row_losses(model, test)
