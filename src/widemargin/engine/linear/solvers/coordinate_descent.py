"""Dual coordinate descent for linear models with an L2 penalty, suited to wide or sparse data.

Rows are visited in random order, and each row's multipliers take an over-relaxed step to their
optimum, keeping w = X' multipliers (Hsieh et al., 2008). Rows that are firmly at a bound are shrunk
until the next unshrinking. A constant feature would couple all rows and halve every step, so the
intercept takes only damped steps within an epoch, and is corrected after it. The method stops at
the target duality gap, or when its progress falls behind its time budget.
"""

import math
from typing import NamedTuple

import numpy as np

from widemargin.engine.linear.designs.row_access import (
    AnyRows,
    add_row,
    dot_row,
    prefetch_next_rows,
)
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.linear.problems import losses
from widemargin.engine.linear.problems.crammer_singer import CrammerSingerLoss, project_multipliers
from widemargin.engine.linear.problems.losses import LossTerms, ScalarLoss, Smoothing
from widemargin.engine.linear.solvers.run import LinearRun
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, make_batches, round_up
from widemargin.engine.runtime.jit import jit
from widemargin.engine.runtime.threads import MAX_CALL_SECONDS

# A round then costs about as much as a Newton step, so that `max_iter` suits both methods.
EPOCHS_PER_ROUND = 10
# Over-relaxation saves a fifth of the work on text, and 1.45 loses that gain. Nearly orthogonal
# rows need none, and converge within the first few epochs.
RELAXATION, UNRELAXED_EPOCHS = 1.3, 3
# The intercept's step size, as a fraction of a typical squared row norm; a smaller one gains
# nothing. It doubles while successive epochs leave more than SLOW_INTERCEPT_RATE of the intercept's
# error.
INTERCEPT_STEP_FRACTION, SLOW_INTERCEPT_RATE = 0.02, 0.8
# A row is shrunk when its slack at a bound exceeds this fraction of the epoch's largest violation.
# Half or twice this value costs a hinge loss up to 50% more work on text.
SHRINK_FRACTION = 0.15
# Rows that were shrunk too early make further epochs useless, so they are checked whenever the gap
# has fallen by this factor, and at least once in this many epochs.
UNSHRINK_FACTOR, UNSHRINK_EPOCHS = 30, 100
# The fraction of its budget that a run may spend before it must show proportional progress.
INITIAL_BUDGET_FRACTION = 0.15
# A random row of a large X misses every cache, so rows are shuffled in short contiguous blocks,
# which saves a quarter of the time. With fewer blocks, or fewer interleaved, sorted rows converge
# slowly.
MIN_BLOCKS, MAX_BLOCK_ROWS, INTERLEAVED_BLOCKS = 16_000, 32, 64
EPOCH_OVERHEAD_SECONDS = 4e-5  # in the interpreter


def run_coordinate_descent(run: LinearRun, design: StoredDesign, budget_seconds: float) -> bool:
    """Return whether `run` has finished. `budget_seconds` is in estimated, not measured, time."""
    descent, unshrink_gap, unshrink_epoch, progress = _CoordinateDescent(run, design), 1.0, 0, 0.0
    # Half of the rounds are left for Newton's method.
    while run.rounds < run.settings.max_rounds / 2 and run.start_round():
        round_end_seconds = descent.seconds + EPOCHS_PER_ROUND * descent.full_epoch_seconds
        while descent.seconds < round_end_seconds:
            gap_estimate = descent.run_epoch()
            if gap_estimate <= run.target_gap and run.certify_gap(scores := run.compute_scores()):
                return True
            is_due = descent.epochs > unshrink_epoch + UNSHRINK_EPOCHS
            if is_due or gap_estimate <= max(run.target_gap, unshrink_gap / UNSHRINK_FACTOR):
                descent.unshrink_rows(scores if gap_estimate <= run.target_gap else None)
                unshrink_gap, unshrink_epoch = gap_estimate, descent.epochs
            error = min(gap_estimate, descent.max_violation / run.problem.loss.scale)
            progress = max(progress, math.log(error + 1e-300) / math.log(min(run.target_gap, 0.1)))
            if descent.seconds > budget_seconds * (INITIAL_BUDGET_FRACTION + min(1.0, progress)):
                return False
        run.report_gap(gap_estimate)
    return run.certify_gap(run.compute_scores()) or run.stop_reason is not None


class _CoordinateDescent:
    def __init__(self, run: LinearRun, design: StoredDesign) -> None:
        self.run, self.design, self.loss = run, design, run.problem.loss
        self.active, self._generator = self.loss.costs.nonzero()[0], np.random.default_rng(0)
        self.epochs, self.seconds, self.max_violation = 0, 0.0, 0.0
        self._row_seconds = 2 * design.row_seconds * self.loss.n_outputs
        self.full_epoch_seconds = EPOCH_OVERHEAD_SECONDS + self._row_seconds * len(self.active)
        self._slacks, intercepts = np.zeros(design.n_rows), run.weights[:, -1].copy()
        run.weights = design.rmatvec(run.multipliers, run.executor)
        self._sums, run.weights[:, -1] = run.weights[:, -1].copy(), intercepts
        self._intercept_errors, self._slow_epochs = np.zeros(self.loss.n_outputs), 0
        median = float(np.median(design.squared_norms[:: design.n_rows // 256 + 1]))
        self._typical_squared_norm = median or design.compute_mean_squared_norm(run.executor) or 1.0
        self._step_fraction = INTERCEPT_STEP_FRACTION
        self._dual_objective = 0.0
        self._previous_gap = np.inf

    def run_epoch(self) -> float:
        """Update the active rows, and return an estimate of the remaining relative gap."""
        run, loss, intercept_scaling = self.run, self.loss, self.run.problem.intercept_scaling
        intercept_step = (
            1 / (1 / (self._step_fraction * self._typical_squared_norm) + intercept_scaling**-2)
            if intercept_scaling
            else 0.0
        )
        order, gap, self.max_violation = self._shuffle_rows(), 0.0, 0.0
        for batch in make_batches(len(order), MAX_CALL_SECONDS / self._row_seconds):
            run.executor.check_cancelled()
            batch_gap, batch_violation = self._update_rows(order[batch], intercept_step)
            gap, self.max_violation = gap + batch_gap, max(self.max_violation, batch_violation)
        self.epochs += 1
        self.seconds += EPOCH_OVERHEAD_SECONDS + self._row_seconds * len(self.active)
        self.active = self.active[self._slacks[self.active] <= SHRINK_FRACTION * self.max_violation]
        if intercept_scaling:
            gap += self._update_intercepts(intercept_step)
        # The dual objective costs a pass over all weights, and soon converges.
        if self.epochs.bit_count() <= 2:
            features = run.weights[:, :-1]
            self._dual_objective = (
                loss.compute_dual_value(run.multipliers)
                - np.einsum("ij,ij", features, features) / 2
            )
        relative_gap = (
            gap / self._dual_objective if self._dual_objective > 0 else 1.0 if gap > 0 else 0.0
        )
        # `certify_gap` scales up the margins.
        if loss.has_margin:
            relative_gap = min(relative_gap, 6 * self.max_violation)
        # Each row's gap was measured before its update, so the sum lags by most of an epoch.
        rate = relative_gap / (self._previous_gap or 1.0) if self.epochs > 1 else 1.0
        self._previous_gap = relative_gap
        return relative_gap * min(1.0, abs(rate)) ** 0.7

    def unshrink_rows(self, scores: Array | None) -> None:
        """Reactivate the rows whose multipliers a small change of their scores would move."""
        multipliers, is_active = self.run.multipliers, np.zeros(self.design.n_rows, bool)
        is_active[self.active] = True
        if scores is None:
            is_shrunk = np.tile(~is_active, (len(multipliers), 1))
            scores = self.design.matvec_masked(self.run.weights, is_shrunk, self.run.executor)
        smoothing = Smoothing(multipliers, 1 / self._typical_squared_norm)
        for sign in (-1, 1) if self.loss.n_outputs == 1 else (0,):
            evaluation = self.loss.evaluate_smoothed(
                scores + sign * SHRINK_FRACTION * self.max_violation, smoothing
            )
            is_active |= (evaluation.multipliers != multipliers).any(axis=0)
        self.active = is_active.nonzero()[0]
        self.seconds += self.design.n_rows * self._row_seconds / 2

    def _shuffle_rows(self) -> Array:
        """Shuffle blocks of adjacent rows, and interleave them `INTERLEAVED_BLOCKS` at a time."""
        count = len(self.active)
        block_size = min(count // MIN_BLOCKS + 1, MAX_BLOCK_ROWS)
        blocks = self._generator.permutation(
            round_up(count, block_size * INTERLEAVED_BLOCKS) // block_size
        )
        indices = (
            block_size * blocks.reshape(-1, 1, INTERLEAVED_BLOCKS) + np.arange(block_size)[:, None]
        ).ravel()
        return self.active[indices[indices < count]]

    def _update_intercepts(self, intercept_step: float) -> float:
        """Step toward the optimum, where the penalty's derivative equals the sum of the
        multipliers. Return the intercepts' part of the gap."""
        intercepts, intercept_scaling = self.run.weights[:, -1], self.run.problem.intercept_scaling
        previous_errors = self._intercept_errors
        errors = self._sums - intercepts / intercept_scaling**2
        rate = float(errors @ previous_errors) / (float(previous_errors @ previous_errors) or 1.0)
        self._intercept_errors = errors
        self._slow_epochs = self._slow_epochs + 1 if rate > SLOW_INTERCEPT_RATE else 0
        if self._slow_epochs > 1:
            self._step_fraction = min(2 * self._step_fraction, 1.0)
        intercepts += intercept_step * errors
        # The remaining updates form a geometric series.
        return intercept_step * float(errors @ errors) / 2 / (1 - min(rate, SLOW_INTERCEPT_RATE))

    def _update_rows(self, order: Array, intercept_step: float) -> tuple[float, float]:
        """Return the rows' part of the duality gap and their largest violation, before each
        update."""
        run, loss, rows, norms = self.run, self.loss, self.design.rows, self.design.squared_norms
        relaxation = RELAXATION if self.epochs >= UNRELAXED_EPOCHS else 1.0
        settings = _EpochSettings(order, self._slacks, intercept_step, relaxation)
        iterate = _Iterate(run.weights, run.multipliers, self._sums)
        if isinstance(loss, ScalarLoss):
            return _update_scalar_rows(rows, norms, settings, iterate, loss.terms)
        assert isinstance(loss, CrammerSingerLoss)
        scratch = np.empty((2, loss.n_outputs))
        return _update_multiclass_rows(
            rows, norms, settings, iterate, loss.labels, loss.costs, scratch
        )


class _EpochSettings(NamedTuple):
    order: Array
    slacks: Array  # per row, the gradient that its active bound absorbs
    intercept_step: float
    relaxation: float


class _Iterate(NamedTuple):
    weights: Array
    multipliers: Array
    sums: Array  # of each output's multipliers


@jit
def _update_scalar_rows(
    rows: AnyRows, norms: Array, settings: _EpochSettings, iterate: _Iterate, terms: LossTerms
) -> tuple[float, float]:
    order, weights, multipliers = settings.order, iterate.weights[0], iterate.multipliers[0]
    gap = max_violation = 0.0
    for position, row in enumerate(order):
        later_row = prefetch_next_rows(rows, order, position)
        simd.prefetch(norms, later_row)
        simd.prefetch(multipliers, later_row)
        simd.prefetch(terms.targets, later_row)
        simd.prefetch(terms.costs, later_row)
        score, old = dot_row(rows, row, weights) + weights[-1], multipliers[row]
        gap += losses.compute_row_loss(terms, row, score) - losses.compute_row_dual(
            terms, row, old, score
        )
        ridge = 0.5 / terms.costs[row] if terms.is_squared else 0.0
        step = settings.relaxation / (norms[row] + settings.intercept_step + ridge + 1e-200)
        gradient = terms.targets[row] - score - ridge * old
        lower, upper = losses.get_bounds(terms, row)
        new, _ = losses.shrink_and_clip(old + step * gradient, step * terms.epsilon, lower, upper)
        settings.slacks[row] = abs(abs(gradient) - terms.epsilon) if new == old else 0.0
        if new != old:
            multipliers[row] = new
            add_row(rows, row, new - old, weights)
            weights[-1] += settings.intercept_step * (new - old)
            iterate.sums[0] += new - old
            max_violation = max(max_violation, abs(new - old) / step)
    return gap, max_violation


@jit
def _update_multiclass_rows(
    rows: AnyRows,
    norms: Array,
    settings: _EpochSettings,
    iterate: _Iterate,
    labels: Array,
    costs: Array,
    scratch: Array,
) -> tuple[float, float]:
    weights = iterate.weights
    multipliers = iterate.multipliers
    gradient = scratch[0]
    values = scratch[1]
    gap = max_violation = 0.0
    for position, row in enumerate(settings.order):
        prefetch_next_rows(rows, settings.order, position)
        label = labels[row]
        step = settings.relaxation / (norms[row] + settings.intercept_step + 1e-100)
        lowest = second_lowest = np.inf
        for k in range(len(values)):
            gradient[k] = (k == label) - dot_row(rows, row, weights[k]) - weights[k, -1]
            values[k] = multipliers[k, row] + step * gradient[k]
            gap -= multipliers[k, row] * gradient[k]
            second_lowest = min(second_lowest, max(lowest, gradient[k]))
            lowest = min(lowest, gradient[k])
        gap += costs[row] * (gradient[label] - lowest)
        n_free = project_multipliers(values, label, costs[row])
        settings.slacks[row] = second_lowest - lowest if n_free < 2 else 0.0
        for k in range(len(values)):
            change = values[k] - multipliers[k, row]
            if abs(change) > 1e-15 * multipliers[label, row]:
                multipliers[k, row], settings.slacks[row] = values[k], 0.0
                add_row(rows, row, change, weights[k])
                weights[k, -1] += settings.intercept_step * change
                iterate.sums[k] += change
                max_violation = max(max_violation, abs(change) / step)
    return gap, max_violation
