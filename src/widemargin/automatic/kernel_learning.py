"""Kernel learning: how much each segment of each feature's range adds to the distance.

Adam minimizes the leave-one-out error of a least-squares SVM on mini-batches, so the cost does not
grow with the row count. A random batch shows the large-scale structure. A local batch, of one row's
nearest neighbors, is as dense as the whole table, and shows the small scale that the SVM will see.

The logarithm of a segment's weight is the sum of a global term, a column term, a feature term and a
segment term. The last three have a normal prior, whose influence falls as the row count grows. With
few rows, the weights stay nearly equal.

The RBF kernel also learns a linear projection, which adds to each numeric feature a multiple of
every other one, so that it can fit their sums and differences. It has a normal prior too.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from widemargin.automatic.batch_losses import BatchLoss
from widemargin.automatic.leave_one_out import RBF, evaluate_leave_one_out
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.tuner import ProblemConfig
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.fit_monitor import FitMonitor, read_clock
from widemargin.engine.runtime.jit import jit
from widemargin.engine.runtime.threads import Executor
from widemargin.tables.piecewise_linear import PiecewiseLinearTransform
from widemargin.tables.preprocessor import project_features

# On real tables, twice the rows or steps lower the error by about 0.5%, and take far longer.
BATCH_ROWS, N_STEPS, N_SEGMENTS = 500, 60, 20
# Nearest neighbors mean little until the first steps have approximated the metric.
LOCAL_BATCH_FRACTION, FIRST_LOCAL_STEP, STEPS_PER_METRIC_UPDATE = 0.6, 15, 5
# Batches are drawn from a pool of at most this many rows and matrix elements.
MAX_POOL_ROWS, MAX_POOL_ELEMENTS = 30_000, 4_000_000
# The prior variances of the log weights.
WEIGHT_VARIANCE, SEGMENT_VARIANCE = 0.15, 0.35
# The total prior variance of one feature's projection coefficients. Their count is quadratic in the
# number of projected features.
PROJECTION_VARIANCE, MAX_PROJECTED_FEATURES = 0.6, 100
STEPS_PER_PROGRESS_UPDATE = 5
INITIAL_RIDGE, MIN_RIDGE = 0.1, 1e-4
LEARNING_RATE, RIDGE_LEARNING_RATE, PROJECTION_LEARNING_RATE = 0.15, 0.25, 0.05
# The iterates of this last fraction of the steps are averaged, to reduce the mini-batch noise.
AVERAGED_FRACTION = 0.3
ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.7, 0.95, 0.02
# The smallest features are pruned while their total is at most this fraction of the distance.
PRUNED_FRACTION = 0.003
# The RBF kernel extrapolates a trend for about this fraction of a feature's range, and then decays.
# The Laplacian kernel would decay at once, so its transforms are constant outside the range.
EXTRAPOLATION_FRACTION = 0.5


class KernelWarmStart(NamedTuple):
    """The learned parameters, in a form that applies to other rows of the same columns."""

    feature_columns: Array
    is_projected: Array  # per feature
    global_term: Array
    column_terms: Array
    feature_terms: Array
    segment_terms: Array
    log_ridge: Array
    projection: Array  # (projected features, projected features), without the identity


class LearnedKernel(NamedTuple):
    base_kernel: Kernel
    warps: PiecewiseLinearTransform
    projection: Matrix | None
    warm_start: KernelWarmStart
    # Statistics of the least-squares SVM, in the targets' units. They suggest C and epsilon.
    rms_multiplier: float
    rms_error: float
    learning_seconds: float

    def transform_rows(self, rows: RowSample) -> RowSample:
        return dataclasses.replace(
            rows, X=project_features(self.warps.transform(rows.X), self.projection)
        )


class _AdamParameter:
    """A parameter array with its Adam moment estimates."""

    def __init__(self, shape: int | tuple[int, ...], learning_rate: float = LEARNING_RATE) -> None:
        self.values = np.zeros(shape)
        self._first_moment, self._second_moment = np.zeros(shape), np.zeros(shape)
        self._learning_rate, self._step_count = learning_rate, 0
        self.iterates: list[Array] = []  # those that are averaged at the end

    def apply_gradient(self, gradient: Array | float, rate_factor: float) -> None:
        self._step_count += 1
        self._first_moment += (1 - ADAM_BETA1) * (gradient - self._first_moment)
        self._second_moment += (1 - ADAM_BETA2) * (gradient**2 - self._second_moment)
        scale = np.sqrt(self._second_moment / (1 - ADAM_BETA2**self._step_count)) + ADAM_EPSILON
        bias_correction = 1 - ADAM_BETA1**self._step_count
        self.values -= (
            rate_factor * self._learning_rate * self._first_moment / bias_correction / scale
        )


def learn_kernel(
    base_kernel: Kernel,
    rows: RowSample,
    config: ProblemConfig,
    feature_columns: Array,
    monitor: FitMonitor,
    executor: Executor,
    seed: int,
    warm_start: KernelWarmStart | None = None,
) -> LearnedKernel | None:
    """`feature_columns` has each feature's table column. Returns None on a timeout, or if all
    features or all targets are constant."""
    start_time = read_clock()
    pool = rows.select_rows(slice(min(MAX_POOL_ROWS, MAX_POOL_ELEMENTS // len(feature_columns))))
    targets = config.make_least_squares_targets(pool)
    learner = _KernelLearner(
        base_kernel, config.make_batch_loss(), pool, targets, feature_columns, seed
    )
    if not (learner.initial_increments.any() and np.ptp(targets, axis=0).any()):
        return None
    if warm_start is not None:
        learner.load_warm_start(warm_start)
    monitor.add_tasks(N_STEPS // STEPS_PER_PROGRESS_UPDATE)
    with limit_blas_threads():
        for step in range(N_STEPS):
            executor.check_cancelled()
            if monitor.is_expired():
                break
            learner.take_step(step)
            if step % STEPS_PER_PROGRESS_UPDATE == 0:
                monitor.finish_task(object())
        return learner.build_kernel(start_time) if len(learner.history) > N_STEPS / 2 else None


class _KernelLearner:
    def __init__(
        self,
        base_kernel: Kernel,
        loss: BatchLoss,
        rows: RowSample,
        targets: Array,
        feature_columns: Array,
        seed: int,
    ) -> None:
        self.base_kernel, self.loss, self.feature_columns = base_kernel, loss, feature_columns
        self.X, self.targets = to_dense(rows.X), targets.astype(np.float32)
        self.weights, self.generator = rows.weights, np.random.default_rng(seed)
        self.groups = np.unique(rows.groups, return_inverse=True)[1]
        # Batches oversample small classes.
        self.sampling_weights = np.bincount(rows.strata)[rows.strata] ** -0.5

        segments = map(_make_segments, self.X.T)
        self.knots, self.initial_increments = map(np.array, zip(*segments, strict=True))
        self.segment_widths = np.where(self.initial_increments > 0, np.diff(self.knots), np.inf)
        # Scale the increments so that the initial distances are small.
        column_count, is_rbf = len(np.unique(feature_columns)), base_kernel == RBF
        self.initial_increments *= 0.25 / column_count**0.5 if is_rbf else 0.5 / column_count
        self.is_numeric = self.initial_increments[:, 1] > 0  # has more than two distinct values
        can_project = (
            isinstance(rows.X, np.ndarray) and 1 < self.is_numeric.sum() <= MAX_PROJECTED_FEATURES
        )
        self.is_projected = self.is_numeric & (is_rbf and can_project)

        self.global_term = _AdamParameter(1)
        self.column_terms = _AdamParameter(feature_columns.max() + 1)
        self.feature_terms = _AdamParameter(len(feature_columns))
        self.segment_terms = _AdamParameter(self.initial_increments.shape)
        self.log_ridge = _AdamParameter(1, RIDGE_LEARNING_RATE)
        self.projection = _AdamParameter(
            (int(self.is_projected.sum()),) * 2, PROJECTION_LEARNING_RATE
        )
        log_weights = self.global_term, self.column_terms, self.feature_terms, self.segment_terms
        self.parameters = *log_weights, self.log_ridge, self.projection
        self.history: list[tuple[float, float]] = []  # per step, mean squared error and multiplier
        self._neighbor_features, self._first_local_step = self.X, FIRST_LOCAL_STEP

    def load_warm_start(self, start: KernelWarmStart) -> None:
        """A column whose feature count has changed, as by a new category, keeps only its column
        term."""
        self.global_term.values[:], self.log_ridge.values[:] = start.global_term, start.log_ridge
        for column in np.intersect1d(self.feature_columns, start.feature_columns):
            self.column_terms.values[column] = start.column_terms[column]
            new_mask, old_mask = self.feature_columns == column, start.feature_columns == column
            if new_mask.sum() == old_mask.sum():
                self.feature_terms.values[new_mask] = start.feature_terms[old_mask]
                self.segment_terms.values[new_mask] = start.segment_terms[old_mask]
        projected_columns = self.feature_columns[self.is_projected]
        if np.array_equal(projected_columns, start.feature_columns[start.is_projected]):
            self.projection.values[:] = start.projection
        self._first_local_step = 0

    def compute_increments(self) -> Array:
        """How much each feature's transform rises over each segment."""
        log_weights = self.global_term.values + self.column_terms.values[self.feature_columns]
        log_weights += self.feature_terms.values
        return self.initial_increments * np.exp(log_weights[:, None] + self.segment_terms.values)

    def build_warps(self, feature_indices: Array | None = None) -> PiecewiseLinearTransform:
        indices = np.arange(len(self.knots)) if feature_indices is None else feature_indices
        slopes = self.compute_increments() / self.segment_widths
        return PiecewiseLinearTransform(indices, self.knots[indices], slopes[indices])

    def take_step(self, step: int) -> None:
        batch, warps = self._draw_batch(step), self.build_warps()
        inputs = self.X[batch]
        features = warps.transform(inputs)
        features = np.ascontiguousarray((features - features[0]).T, np.float32)
        unprojected = features[self.is_projected]
        projection = self.projection.values.astype(np.float32)
        features[self.is_projected] += projection @ unprojected
        weights = (self.weights[batch] / self.weights[batch].mean()).clip(1e-6).astype(np.float32)
        ridge = INITIAL_RIDGE * math.exp(self.log_ridge.values[0])
        result = evaluate_leave_one_out(
            self.base_kernel, self.loss, features, self.targets[batch], weights, ridge + MIN_RIDGE
        )
        if result is None:
            self.log_ridge.values += 1
            return
        self.history.append((result.mean_squared_error, result.mean_squared_multiplier))
        # As in a Gaussian likelihood, the loss is divided by the variance of the errors.
        variance = np.mean([squared_error for squared_error, _ in self.history[-5:]]) + 1e-12
        rate_factor = min(1.0, 2.05 - 2 * step / N_STEPS)
        prior_weight = len(batch) / (self.groups.max() + 1)
        projected_gradient = result.feature_gradient[self.is_projected]
        weight_decay = prior_weight * len(projection) / PROJECTION_VARIANCE
        self.projection.apply_gradient(
            projected_gradient @ unprojected.T / variance + weight_decay * projection, rate_factor
        )
        result.feature_gradient[self.is_projected] += projection.T @ projected_gradient
        gradient = np.zeros_like(self.initial_increments)
        _add_slope_gradients(inputs, result.feature_gradient, self.knots, gradient)
        gradient *= warps.slopes / variance
        self.log_ridge.apply_gradient(result.ridge_gradient * ridge / variance, rate_factor)
        self._update_log_weights(gradient, prior_weight, rate_factor)
        if step >= (1 - AVERAGED_FRACTION) * N_STEPS:
            for parameter in self.parameters:
                parameter.iterates.append(parameter.values.copy())

    def _update_log_weights(self, gradient: Array, prior_weight: float, rate_factor: float) -> None:
        """`gradient` is with respect to the logarithm of each segment's increment."""
        feature_gradient, segment_terms = gradient.sum(axis=1), self.segment_terms.values
        self.global_term.apply_gradient(feature_gradient.sum(), rate_factor)
        weight_decay = prior_weight / WEIGHT_VARIANCE
        column_gradient = np.bincount(self.feature_columns, feature_gradient)
        self.column_terms.apply_gradient(
            column_gradient + weight_decay / 2 * self.column_terms.values, rate_factor
        )
        is_only_feature = np.bincount(self.feature_columns)[self.feature_columns] == 1
        feature_decay = weight_decay / (1 + is_only_feature)
        self.feature_terms.apply_gradient(
            feature_gradient + feature_decay * self.feature_terms.values, rate_factor
        )
        # The prior also penalizes differences between adjacent segments.
        second_differences = np.diff(
            segment_terms, 2, prepend=segment_terms[:, :1], append=segment_terms[:, -1:]
        )
        gradient = gradient + prior_weight / SEGMENT_VARIANCE * (segment_terms - second_differences)
        self.segment_terms.apply_gradient(self.is_numeric[:, None] * gradient, rate_factor)

    def _draw_batch(self, step: int) -> Array:
        """At most one row per group, since a second one would leak the left-out row's target."""
        generator, candidates = self.generator, np.arange(len(self.X))
        if (group_count := self.groups.max() + 1) < len(candidates):
            shuffled, candidates = generator.permutation(candidates), candidates[:group_count]
            candidates[self.groups[shuffled]] = shuffled
        if len(candidates) <= BATCH_ROWS:
            return candidates
        probabilities = self.sampling_weights[candidates] / self.sampling_weights[candidates].sum()
        if step >= self._first_local_step and step % STEPS_PER_METRIC_UPDATE == 0:
            self._neighbor_features = self.build_warps().transform(self.X).astype(np.float32)
        if step < self._first_local_step or generator.random() > LOCAL_BATCH_FRACTION:
            return generator.choice(candidates, BATCH_ROWS, replace=False, p=probabilities)
        center = self._neighbor_features[generator.choice(candidates, p=probabilities)]
        distances = np.abs(self._neighbor_features - center).sum(axis=1)[candidates]
        return candidates[np.argpartition(distances, BATCH_ROWS)[:BATCH_ROWS]]

    def build_kernel(self, start_time: float) -> LearnedKernel:
        for parameter in self.parameters:
            parameter.values = np.mean(parameter.iterates or [parameter.values], axis=0)
        projection = np.eye(len(self.feature_columns))
        projection[np.ix_(self.is_projected, self.is_projected)] += self.projection.values.T
        selected = self._select_features(projection)
        warps, has_projection = self.build_warps(selected), self.is_projected[selected].any()
        rms_error, rms_multiplier = np.sqrt(np.mean(self.history[-N_STEPS // 4 :], axis=0)).tolist()
        parameter_values = [parameter.values for parameter in self.parameters]
        return LearnedKernel(
            self.base_kernel,
            warps.extend_outer_segments(EXTRAPOLATION_FRACTION)
            if self.base_kernel == RBF
            else warps,
            sparse.csr_array(projection[np.ix_(selected, selected)]) if has_projection else None,
            KernelWarmStart(self.feature_columns, self.is_projected, *parameter_values),
            rms_multiplier,
            rms_error,
            read_clock() - start_time,
        )

    def _select_features(self, projection: Array) -> Array:
        """The features that are not pruned, by the larger of their mean absolute deviations before
        and after `projection`."""
        features = self.build_warps().transform(self.X)
        features -= features.mean(axis=0)
        deviations = np.abs(features).mean(axis=0)
        if self.is_projected.any():
            deviations = np.maximum(deviations, np.abs(features @ projection).mean(axis=0))
        order = np.argsort(deviations, kind="stable")
        return np.sort(order[np.cumsum(deviations[order]) > PRUNED_FRACTION * deviations.sum()])


@jit
def _add_slope_gradients(inputs: Array, gradients: Array, knots: Array, result: Array) -> None:
    """`gradients` are with respect to the transformed `inputs`, and sum to 0 for each feature."""
    for feature in range(len(knots)):
        for row in range(len(inputs)):
            for segment in range(result.shape[1]):
                end = min(inputs[row, feature], knots[feature, segment + 1])
                covered_width = end - knots[feature, segment]
                if covered_width <= 0:
                    break
                result[feature, segment] += gradients[feature, row] * covered_width


def _make_segments(values: Array) -> tuple[Array, Array]:
    """The knots, and each segment's initial increment: the mean of those in z-score and in rank."""
    distinct, counts = np.unique(values, return_counts=True)
    indices = np.arange(len(distinct))
    if len(distinct) > N_SEGMENTS + 1:
        # Clip the counts, so that no value takes several knots.
        totals = np.cumsum(counts.clip(max=len(values) / N_SEGMENTS))
        interior = np.searchsorted(totals, totals[-1] * np.arange(1, N_SEGMENTS) / N_SEGMENTS)
        indices = np.unique(np.r_[0, interior, len(distinct) - 1])
    indices = np.pad(indices, (0, N_SEGMENTS + 1 - len(indices)), "edge")
    knots = distinct[indices]
    if len(distinct) <= 2:
        return knots, 1.0 * (np.diff(knots) > 0)
    ranks = (np.cumsum(counts) - counts / 2)[indices] / len(values) * math.sqrt(12)
    z_scores = 3 * np.arcsinh((knots - np.median(values)) / values.std() / 3)
    return knots, np.diff(ranks + z_scores) / 2
