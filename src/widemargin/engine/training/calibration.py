"""Fits Platt's sigmoid to cross-validated scores. Each fold starts from the main solution.

The folds are trained with the same weights as the model, but the sigmoid uses only the sample
weights: a class weight is a misclassification cost, not a class frequency.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.linear.problems.losses import Loss
from widemargin.engine.linear.solvers.selection import LinearFit, LinearStart
from widemargin.engine.models.probability import (
    Sigmoids,
    calibrate_scores,
    fit_sigmoid,
    select_sigmoids,
)
from widemargin.engine.problems import dual
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import PairBatch, Settings
from widemargin.engine.training.context import BinaryModel, FitContext
from widemargin.engine.training.fold_solver import FoldSolver
from widemargin.engine.training.formulations import Examples, SolveResult
from widemargin.engine.training.linear import LinearTrainer

N_FOLDS = 5  # as in LIBSVM
# This many held-out rows per class determine the sigmoid's two parameters, so further folds are
# skipped.
SUFFICIENT_CLASS_ROWS = 500
# Score errors at these gaps are too small to change the sigmoid.
FOLD_KKT_GAP, FOLD_DUALITY_GAP = 0.3, 0.1
# With few rows, the model itself is often within FOLD_DUALITY_GAP of a fold's optimum, and would
# return the training scores of the held-out rows.
SMALL_FOLD_DUALITY_GAP = 1e-3
# A fold optimizes only the support vectors and the rows with the next smallest margins. If these
# are few, this halves the time of a calibrated fit.
CANDIDATES_PER_SUPPORT_VECTOR, EXTRA_CANDIDATES = 2.5, 256
# A linear model's folds share no kernel values, so it uses fewer folds unless it has few rows.
MAX_LINEAR_FOLDS = 2
# Folds may always use this fraction of `max_time`, so that a large limit does not change the
# result.
MIN_FOLD_TIME_FRACTION = 0.5


class Calibration(NamedTuple):
    """The inputs of calibration. Each array has one element per training row."""

    folds: Array
    sample_weights: Array
    class_weights: Array

    def select_rows(self, rows: Array) -> "Calibration":
        return Calibration(self.folds[rows], self.sample_weights[rows], self.class_weights[rows])

    def fit_sigmoid(self, rows: Array, scores: Array, signs: Array) -> tuple[float, float]:
        """Return the slope and offset for `rows` of two classes. `predict` multiplies probabilities
        by class weights, so the offset that keeps the boundary at a score of zero is the one that
        cancels those weights."""
        positive, negative = self.class_weights[rows[[signs.argmax(), signs.argmin()]]].tolist()
        weights = self.sample_weights[rows]
        return calibrate_scores(scores, signs, weights, math.log(negative / positive))


def assign_folds(labels: Array, weights: Array, seed: int) -> Array:
    """Return each row's fold index, stratified by class. The index is -1 for rows of zero weight,
    and for the only row of a class, which every training set needs."""
    shuffled = np.random.default_rng(seed).permutation(weights.nonzero()[0])
    sorted_rows = shuffled[np.argsort(labels[shuffled], kind="stable")]
    folds = np.full(len(labels), -1, np.int8)
    folds[sorted_rows] = np.arange(len(sorted_rows)) % N_FOLDS
    folds[np.bincount(labels[sorted_rows], minlength=labels.max() + 1)[labels] == 1] = -1
    return folds


def _count_required_folds(min_class_size: int) -> int:
    return min(N_FOLDS, -(-SUFFICIENT_CLASS_ROWS * N_FOLDS // min_class_size))


def _create_fold_monitor(monitor: FitMonitor, progress: float) -> FitMonitor:
    """Return the monitor for the folds of the pair that completes the fraction `progress` of all
    pairs. Its deadline reserves time for the remaining pairs, because an unsolved pair harms the
    model much more than an inaccurate sigmoid."""
    return monitor.without_progress(max(MIN_FOLD_TIME_FRACTION, progress))


class HeldOutScores:
    """Each row's score in the fold that held it out. Every kind of model is calibrated on these.

    Rows are on the last axis. A leading axis of `model_scores` indexes class pairs if `rows` and
    `is_used` also have that axis, and otherwise outputs. A row that no fold has held out keeps its
    score from the main model.
    """

    def __init__(
        self, calibration: Calibration, rows: Array, model_scores: Array, is_used: Array
    ) -> None:
        self._calibration, self._rows, self._folds = calibration, rows, calibration.folds[rows]
        self._model_scores, self._is_used = model_scores, is_used
        self._statuses: list[SolverStatus] = []
        self.scores = model_scores.copy()

    def build_masks(self, fold_count: int, columns: Array | slice = slice(None)) -> Array:
        """Return the held-out mask of the rows at `columns`, for the next `fold_count` folds."""
        folds = np.arange(len(self._statuses), len(self._statuses) + fold_count)
        return self._folds[..., None, columns] == folds[:, None]

    def add_folds(
        self,
        fold_scores: Array,
        statuses: Sequence[SolverStatus],
        columns: Array | slice = slice(None),
    ) -> None:
        """Record the next folds, which are on the second last axis of `fold_scores`.

        Each fold's scores are shifted to the model's mean over the used rows. A fold's intercept is
        biased against the class that it holds out more of. On few wide rows that bias exceeds the
        signal, and unaligned scores would rank the held-out rows in reverse. The mean is
        unweighted: the multipliers sum to zero, so each row's effect on its own score cancels."""
        is_held_out = self.build_masks(len(statuses), columns)
        if max(statuses) > SolverStatus.PRECISION:
            is_held_out[..., np.array(statuses) > SolverStatus.PRECISION, :] = False
        differences = self._model_scores[..., None, columns] - fold_scores
        is_used = self._is_used[..., None, columns]
        aligned = fold_scores + differences.mean(axis=-1, keepdims=True, where=is_used)
        self.scores[..., columns] = np.where(
            is_held_out.any(axis=-2),
            (aligned * is_held_out).sum(axis=-2),
            self.scores[..., columns],
        )
        self._statuses += statuses

    def add_unfinished_fold(self, status: SolverStatus) -> None:
        self._statuses.append(status)

    @property
    def status(self) -> SolverStatus:
        """The status of the limit that interrupted a fold, or CONVERGED if there was none."""
        worst = max(self._statuses)
        is_limit = worst in (SolverStatus.MAX_ITER, SolverStatus.MAX_TIME)
        return worst if is_limit else SolverStatus.CONVERGED

    def build_sigmoid_mask(self) -> Array:
        """Return a mask of the rows to fit the sigmoid to: those of the finished folds. If no fold
        finished, the main model's scores are used, which are overconfident but correctly
        ordered."""
        is_finished = [status <= SolverStatus.PRECISION for status in self._statuses]
        if not any(is_finished):
            return self._is_used
        # The last item is for the rows in no fold, whose index is -1.
        is_selected = np.array([*is_finished, *[False] * (N_FOLDS - len(is_finished)), True])
        return is_selected[self._folds] & self._is_used

    def fit_sigmoids(self, signs: Array) -> list[tuple[float, float]]:
        """Return one (slope, offset) per binary problem."""
        arrays = np.atleast_2d(self._rows, self.scores, signs, self.build_sigmoid_mask())
        return [
            self._calibration.fit_sigmoid(rows[mask], scores[mask], pair_signs[mask])
            for rows, scores, pair_signs, mask in zip(*arrays, strict=True)
        ]


def calibrate_pair(
    context: FitContext,
    pair: Examples,
    result: SolveResult,
    calibration: Calibration,
    progress: float,
) -> BinaryModel:
    """Return the pair's model with its fitted sigmoid."""
    scores = result.parameters.scale * result.solution.sums + result.parameters.intercept
    held_out = HeldOutScores(calibration, pair.rows, scores, pair.weights > 0)
    if (monitor := _create_fold_monitor(context.settings.monitor, progress)).is_expired():
        held_out.add_unfinished_fold(SolverStatus.MAX_TIME)
    else:
        settings = context.settings._replace(
            tol=FOLD_KKT_GAP, monitor=monitor, is_only_problem=False
        )
        _solve_pair_folds(context._replace(settings=settings), pair, result, held_out)
    (sigmoid,) = held_out.fit_sigmoids(pair.targets)
    binary_model = result.to_binary_model(pair.rows)
    return binary_model._replace(sigmoid=sigmoid, status=max(binary_model.status, held_out.status))


def _solve_pair_folds(
    context: FitContext, pair: Examples, result: SolveResult, held_out: HeldOutScores
) -> None:
    """Rows far outside the margin keep their scores, because holding them out has no effect."""
    main_solution, parameters, candidates = result.solution, result.parameters, None
    n_first = int(np.count_nonzero(pair.targets > 0))
    n_folds = _count_required_folds(min(n_first, len(pair.rows) - n_first))
    candidate_count = (
        int(CANDIDATES_PER_SUPPORT_VECTOR * np.count_nonzero(main_solution.multipliers))
        + EXTRA_CANDIDATES
    )
    if candidate_count < len(pair.rows):
        margins = np.where(main_solution.multipliers, -np.inf, pair.targets * held_out.scores)
        candidates = np.sort(np.argpartition(margins, candidate_count)[:candidate_count])
    refitter = result.solver.create_refitter(main_solution, candidates)
    variables = refitter.variables
    problem = _build_fold_problem(pair.select_rows(variables), parameters.C)
    if result.outlier_rows is not None:
        problem = dual.scale_bounds(problem, ~np.isin(problem.rows, result.outlier_rows))
    solver = FoldSolver(context, refitter, main_solution, n_folds, parameters.scale)
    folds = solver.solve(problem, 1.0 - held_out.build_masks(n_folds, variables))
    held_out.add_folds(folds.sums, solver.statuses, variables)


def calibrate_pair_batch(
    batch: PairBatch,
    settings: Settings,
    Cs: Array,
    coefficients: Array,
    scores: Array,
    calibration: Calibration,
    progress: float,
) -> tuple[list[tuple[float, float]], SolverStatus, Array]:
    """Return the pairs' sigmoids, the status of their folds, and a mask of valid sigmoids."""
    held_out = HeldOutScores(calibration, batch.rows, scores, batch.weights > 0)
    is_valid = np.ones(len(Cs), bool)
    if _create_fold_monitor(settings.monitor, progress).is_expired():
        held_out.add_unfinished_fold(SolverStatus.MAX_TIME)
    else:
        examples = Examples(batch.rows, batch.signs, batch.weights)
        folds = batch.solve_folds(
            _build_fold_problem(examples, Cs[:, None]),
            1.0 - held_out.build_masks(N_FOLDS),
            coefficients,
            settings._replace(tol=FOLD_KKT_GAP),
        )
        is_valid &= (folds.gaps <= FOLD_KKT_GAP).all(axis=1)
        held_out.add_folds(folds.sums, [SolverStatus.CONVERGED] * N_FOLDS)
    return held_out.fit_sigmoids(batch.signs), held_out.status, is_valid


def _build_fold_problem(examples: Examples, C: float | Array) -> dual.Dual:
    """A nu model is cross-validated as the equivalent C model, which is always feasible."""
    return dual.build_classification_dual(examples.rows, examples.targets, C * examples.weights)


def fit_linear_sigmoids(
    trainer: LinearTrainer,
    fit: LinearFit,
    labels: Array,
    calibration: Calibration,
    make_losses: Callable[[Array], list[Callable[[], Loss]]],
) -> tuple[list[tuple[float, float]], SolverStatus]:
    """Return one sigmoid per class (a single one for two classes), and the status of the folds.
    `make_losses` takes a mask of the training rows."""
    folds, weights = calibration.folds, calibration.sample_weights

    def compute_output_scores(model_weights: Array) -> Array:
        return trainer.compute_scores(
            model_weights[1:] - model_weights[:1] if len(model_weights) == 2 else model_weights
        )

    model_scores, class_sizes = compute_output_scores(fit.weights), np.bincount(labels[weights > 0])
    held_out = HeldOutScores(calibration, np.arange(len(labels)), model_scores, weights > 0)
    n_folds = _count_required_folds(int(class_sizes[class_sizes > 0].min()))
    duality_gap = SMALL_FOLD_DUALITY_GAP
    if class_sizes.sum() >= 2 * SUFFICIENT_CLASS_ROWS:
        n_folds, duality_gap = min(n_folds, MAX_LINEAR_FOLDS), FOLD_DUALITY_GAP
    start = LinearStart(fit.weights, fit.multipliers)
    for fold in range(n_folds):
        refit = trainer.fit(make_losses(folds != fold), start, False, duality_gap)
        if refit.status > SolverStatus.PRECISION:
            held_out.add_unfinished_fold(refit.status)
            break
        held_out.add_folds(compute_output_scores(refit.weights)[:, None], [refit.status])
    if len(model_scores) == 1:
        return held_out.fit_sigmoids(np.where(labels == 1, 1.0, -1.0)), held_out.status
    rows = held_out.build_sigmoid_mask().nonzero()[0]
    sigmoids = _fit_one_vs_rest(
        held_out.scores[:, rows], labels[rows], calibration.select_rows(rows)
    )
    return list(zip(sigmoids.slopes, sigmoids.offsets, strict=True)), held_out.status


def _fit_one_vs_rest(scores: Array, labels: Array, calibration: Calibration) -> Sigmoids:
    weights, class_weights = calibration.sample_weights, np.zeros(len(scores))
    class_weights[labels] = calibration.class_weights
    fits = [
        fit_sigmoid(class_scores, np.where(labels == label, 1.0, -1.0), weights)
        for label, class_scores in enumerate(scores)
    ]
    slopes, offsets = np.transpose(fits)
    unconstrained = Sigmoids(slopes, offsets, len(scores), is_one_vs_rest=True)
    return select_sigmoids(unconstrained, scores, labels, weights, class_weights)
