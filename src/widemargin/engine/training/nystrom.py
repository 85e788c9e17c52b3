"""Nystrom approximation: the optimal function among the kernel expansions over a few landmarks.

A pilot model, with fewer landmarks and a sample of the rows, identifies the hard rows. The
landmarks are placed among those, and the linear engine fits their coefficients to all the rows. A
class pair uses the landmarks of its two classes, so the result has the layout of an exact model.

With a time limit, a small fallback model is fitted first, and the best model so far is returned.
"""

import abc
import contextlib
import threading
from typing import NamedTuple

import numpy as np

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.linear.designs.base import Design
from widemargin.engine.linear.designs.landmarks import (
    KernelSumDesign,
    LandmarkDesign,
    Landmarks,
    build_landmarks,
)
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.linear.problems.losses import LossTerms, ScalarLoss
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT
from widemargin.engine.linear.solvers.run import LinearSettings
from widemargin.engine.linear.solvers.selection import LinearStart
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.deadline import DeadlineExceededError, bind_deadline
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.storage import PRIVATE_CACHE_COUNT
from widemargin.engine.training import landmark_selection
from widemargin.engine.training.calibration import Calibration, fit_linear_sigmoids
from widemargin.engine.training.context import BinaryModel, KernelFit
from widemargin.engine.training.gram_construction import find_kernel_origin
from widemargin.engine.training.linear import LinearTrainer
from widemargin.engine.training.one_vs_one import (
    Pair,
    assemble_pair_models,
    group_rows_by_class,
    train_pairs,
)

# The pilot has a fraction of the landmarks, and samples this many rows per final landmark. It only
# ranks the rows, so it gets a loose tolerance and a small fraction of the time.
PILOT_LANDMARK_FRACTION, MAX_PILOT_LANDMARKS, PILOT_ROWS_PER_LANDMARK = 1 / 3, 800, 25
PILOT_GAP, PILOT_TIME_FRACTION = 0.02, 0.25
# A pilot for this many landmarks takes about 10 ms.
FALLBACK_LANDMARKS = 150
# This fraction of the sampling weight is spread over all rows, in case the pilot has too few margin
# violators.
BASE_WEIGHT_FRACTION = 0.02


class NystromContext(NamedTuple):
    X: Matrix
    kernel: Kernel
    n_landmarks: int
    is_squared: bool
    settings: LinearSettings
    executor: Executor
    cache_bytes: float
    generator: np.random.Generator
    shift: Array | None  # from `compute_model_shift`


class _FitAttempt(NamedTuple):
    fit: KernelFit
    multipliers: Array  # per row; with several class pairs, the largest absolute value
    objective: float


class NystromTask(abc.ABC):
    """`costs` and `groups` have one element per row of the context's X."""

    costs: Array
    groups: Array

    @abc.abstractmethod
    def subsample(self, rows: Array, scales: Array, is_calibrated: bool) -> "NystromTask":
        """Return the task for the sample `rows`, with their weights multiplied by `scales`."""

    @abc.abstractmethod
    def fit(self, context: NystromContext, vectors: Matrix, landmark_groups: Array) -> _FitAttempt:
        """Fit the model over the landmarks `vectors`, whose groups are `landmark_groups`."""


class NystromClassification(NystromTask):
    """With a `calibration`, each pair also gets a sigmoid."""

    def __init__(
        self, labels: Array, n_classes: int, costs: Array, calibration: Calibration | None
    ) -> None:
        self.groups, self.n_classes, self.costs = labels, n_classes, costs
        self.calibration = calibration

    def subsample(self, rows: Array, scales: Array, is_calibrated: bool) -> NystromTask:
        calibration = (
            self.calibration.select_rows(rows) if self.calibration and is_calibrated else None
        )
        if calibration is not None:
            calibration = calibration._replace(sample_weights=scales * calibration.sample_weights)
        return NystromClassification(
            self.groups[rows], self.n_classes, scales * self.costs[rows], calibration
        )

    def fit(self, context: NystromContext, vectors: Matrix, landmark_groups: Array) -> _FitAttempt:
        thread_count = 1 if self.n_classes == 2 else PRIVATE_CACHE_COUNT
        executor, max_multipliers = context.executor, np.zeros(len(self.costs))
        objectives: list[float] = []
        pair_context = context._replace(
            executor=executor.split_threads(thread_count),
            cache_bytes=context.cache_bytes / thread_count,
        )

        def train_pair(pair: Pair) -> BinaryModel:
            order = np.argsort(pair.rows)
            landmark_indices = np.isin(landmark_groups, pair.classes).nonzero()[0]
            rows, signs, costs = pair.rows[order], pair.signs[order], pair.weights[order]
            calibration = self.calibration and self.calibration.select_rows(rows)
            terms = LossTerms(signs, costs, 0.0, context.is_squared, True)
            binary_model, multipliers, objective = _fit_binary_model(
                pair_context, rows, vectors[landmark_indices], terms, calibration
            )
            with lock:  # a maximum, unlike a sum, is the same in any order
                max_multipliers[rows] = np.maximum(max_multipliers[rows], abs(multipliers))
                objectives.append(objective)
            return binary_model._replace(rows=landmark_indices)

        lock = threading.Lock()
        class_rows = group_rows_by_class(self.groups, self.n_classes, self.costs)
        binary_models = train_pairs(class_rows, self.costs, train_pair, executor, thread_count, {})
        return _FitAttempt(
            assemble_pair_models(binary_models, landmark_groups, self.n_classes),
            max_multipliers,
            sum(objectives),
        )


class NystromRegression(NystromTask):
    def __init__(self, y: Array, costs: Array, epsilon: float) -> None:
        self.y, self.costs, self.epsilon, self.groups = y, costs, epsilon, np.zeros(len(y), np.intp)

    def subsample(self, rows: Array, scales: Array, is_calibrated: bool) -> NystromTask:
        return NystromRegression(self.y[rows], scales * self.costs[rows], self.epsilon)

    def fit(self, context: NystromContext, vectors: Matrix, landmark_groups: Array) -> _FitAttempt:
        rows, multipliers = self.costs.nonzero()[0], np.zeros(len(self.y))
        center = float(np.median(self.y[rows]))
        terms = LossTerms(
            self.y[rows] - center, self.costs[rows], self.epsilon, context.is_squared, False
        )
        binary_model, multipliers[rows], objective = _fit_binary_model(
            context, rows, vectors, terms, None
        )
        fit = KernelFit.from_binary_model(
            binary_model._replace(intercept=binary_model.intercept + center)
        )
        return _FitAttempt(fit, multipliers, objective)


def compute_model_shift(X: Matrix, kernel: Kernel) -> Array | None:
    """Return the shift of X that a linear kernel's intercept assumes, as in an exact fit."""
    return find_kernel_origin(X, kernel, True) if kernel.definition.is_linear else None


def fit_on_landmarks(context: NystromContext, task: NystromTask) -> KernelFit:
    attempts, monitor, weighted_rows = [], context.settings.monitor, task.costs.nonzero()[0]
    with limit_blas_threads(), contextlib.suppress(DeadlineExceededError):
        if monitor.get_remaining_seconds() < np.inf:
            # The fallback has a separate seed, so that a large limit does not change the result.
            landmark_count = min(
                context.n_landmarks, FALLBACK_LANDMARKS * (task.groups.max() // 10 + 1)
            )
            fallback_context = context._replace(
                n_landmarks=landmark_count, generator=np.random.default_rng(0)
            )
            attempts.append(_Pilot(fallback_context, task, 1.0).attempt)
        if len(weighted_rows) <= context.n_landmarks:
            vectors, nearest_rows = context.X[weighted_rows].astype(np.float64), weighted_rows
        else:
            attempts.append((pilot := _Pilot(context, task, PILOT_TIME_FRACTION)).attempt)
            vectors, nearest_rows = pilot.select_landmarks(bind_deadline(context.executor, monitor))
        final = _attach_landmarks(
            task.fit(context, vectors, task.groups[nearest_rows]), vectors, nearest_rows
        )
        is_timed_out = any(
            model.status == SolverStatus.MAX_TIME for model in final.fit.binary_models
        )
        if not is_timed_out or final.objective < min(attempt.objective for attempt in attempts):
            return final.fit
    fit = min(attempts, key=lambda attempt: attempt.objective).fit
    # The gap on a sample does not bound the gap on all the rows.
    binary_models = [
        model._replace(gap=1.0, status=SolverStatus.MAX_TIME) for model in fit.binary_models
    ]
    return fit._replace(binary_models=binary_models)


def _attach_landmarks(attempt: _FitAttempt, vectors: Matrix, nearest_rows: Array) -> _FitAttempt:
    """Return `attempt` with its landmarks, and the nearest training row of each."""
    support = attempt.fit.support
    return attempt._replace(
        fit=attempt.fit._replace(support=nearest_rows[support], vectors=vectors[support])
    )


class _Pilot:
    def __init__(self, context: NystromContext, task: NystromTask, time_fraction: float) -> None:
        self._context, landmark_count = context, context.n_landmarks
        # Small classes are oversampled.
        group_sizes = np.bincount(task.groups, task.costs > 0).clip(1)
        sampling_weights = (task.costs > 0) / np.sqrt(group_sizes)[task.groups]
        self._rows = rows = self._sample_rows(
            task.groups, sampling_weights, PILOT_ROWS_PER_LANDMARK * landmark_count
        )
        groups, self._X = task.groups[rows], context.X[rows]
        group_costs = np.bincount(task.groups, task.costs)[groups]
        scales = group_costs / np.bincount(groups, task.costs[rows])[groups]
        timeout = time_fraction * context.settings.monitor.get_remaining_seconds()
        self._sample = task.subsample(rows, scales, is_calibrated=timeout < np.inf)
        max_landmarks = MAX_PILOT_LANDMARKS * max(1, len(np.unique(groups)) // 2)
        landmark_rows = self._sample_rows(
            groups,
            np.ones(len(rows)),
            min(int(PILOT_LANDMARK_FRACTION * landmark_count), max_landmarks),
        )
        settings = context.settings._replace(tol=PILOT_GAP, monitor=FitMonitor(timeout))
        pilot_context = context._replace(X=self._X, settings=settings)
        vectors = self._X[landmark_rows].astype(float)
        self.attempt = _attach_landmarks(
            self._sample.fit(pilot_context, vectors, groups[landmark_rows]),
            vectors,
            rows[landmark_rows],
        )

    def select_landmarks(self, executor: Executor) -> tuple[Matrix, Array]:
        """Return landmarks among the hard rows, and the nearest training row of each."""
        context, costs, multipliers = self._context, self._sample.costs, self.attempt.multipliers
        magnitudes, sides = abs(multipliers), 2 * self._sample.groups + (multipliers < 0)
        weights = magnitudes / (magnitudes.sum() or 1) + BASE_WEIGHT_FRACTION * costs / costs.sum()
        vectors, nearest_rows = landmark_selection.select_landmarks(
            self._X, sides, weights, context.n_landmarks, context.generator, executor
        )
        return vectors, self._rows[nearest_rows]

    def _sample_rows(self, groups: Array, weights: Array, size: int) -> Array:
        samples = landmark_selection.sample_by_group(groups, weights, size, self._context.generator)
        return np.sort(np.concatenate([rows for rows, _ in samples]))


def _fit_binary_model(
    context: NystromContext,
    rows: Array,
    vectors: Matrix,
    terms: LossTerms,
    calibration: Calibration | None,
) -> tuple[BinaryModel, Array, float]:
    """Fit one decision function. Return its model, the rows' multipliers and the objective."""
    landmark_indices = np.arange(vectors.shape[0])
    executor = bind_deadline(context.executor, context.settings.monitor)
    try:
        executor.check_cancelled()
        landmarks = build_landmarks(context.kernel, vectors, context.shift, executor)
        design = _build_design(context, rows, landmarks, executor)
    except DeadlineExceededError:
        zero_model = BinaryModel(
            landmark_indices, np.zeros(len(landmark_indices)), 0.0, 1.0, 0, SolverStatus.MAX_TIME
        )
        return zero_model, np.zeros(len(rows)), np.inf
    trainer = LinearTrainer(design, FREE_INTERCEPT, False, context.settings, context.executor)
    fit = trainer.fit([lambda: ScalarLoss(terms)], None, keep_multipliers=True)
    if (
        fit.status == SolverStatus.PRECISION
        and landmarks.supports_kernel_sums
        and design.max_order == np.inf
    ):
        # Kernel sums round differently in each product, and a steep loss amplifies that noise.
        # Recomputed features are the same every time.
        design = _build_uncached_design(context.X, rows, landmarks, LandmarkDesign)
        trainer = LinearTrainer(design, FREE_INTERCEPT, False, context.settings, context.executor)
        refit = trainer.fit(
            [lambda: ScalarLoss(terms)], LinearStart(fit.weights, fit.multipliers), True
        )
        best = min(fit, refit, key=lambda result: (result.gap, result.objective))
        fit = best._replace(rounds=fit.rounds + refit.rounds, status=refit.status)
    assert fit.multipliers is not None
    binary_model = BinaryModel(
        landmark_indices,
        *landmarks.compute_dual_model(fit.weights),
        fit.gap,
        fit.rounds,
        fit.status,
    )
    binary_model = binary_model._replace(weight_vector=landmarks.compute_weight_vector(fit.weights))
    if calibration is not None and fit.objective < np.inf:
        (sigmoid,), status = fit_linear_sigmoids(
            trainer,
            fit,
            (terms.targets > 0).astype(np.intp),
            calibration,
            lambda is_training: [
                lambda: ScalarLoss(terms._replace(costs=terms.costs * is_training))
            ],
        )
        binary_model = binary_model._replace(sigmoid=sigmoid, status=max(fit.status, status))
    return binary_model, fit.multipliers[0], fit.objective


def _build_design(
    context: NystromContext, rows: Array, landmarks: Landmarks, executor: Executor
) -> Design:
    X = context.X
    if select_dataset(X).cluster or 8 * len(rows) * landmarks.n_features > context.cache_bytes:
        design_class = KernelSumDesign if landmarks.supports_kernel_sums else LandmarkDesign
        return _build_uncached_design(X, rows, landmarks, design_class)
    features = np.empty((len(rows), landmarks.n_features))

    def fill_batch(batch: slice) -> None:
        features[batch] = landmarks.compute_features(X[rows[batch]], Executor())

    executor.map(fill_batch, make_batches(len(rows), 512))
    return StoredDesign(features, shift=False)


def _build_uncached_design(
    X: Matrix, rows: Array, landmarks: Landmarks, design_class: type[LandmarkDesign]
) -> Design:
    design = select_dataset(X).build_row_design(rows, design_class, landmarks)
    design.max_order = np.inf  # the landmarks' kernel matrix is already this large
    design.max_inexact_weight = landmarks.max_inexact_weight
    return design
