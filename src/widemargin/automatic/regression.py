"""AutoSVR, and the steps of the automatic fit that are specific to regression."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from scipy import sparse, special, stats

from widemargin.automatic.base import AutoEstimator, add_docstring
from widemargin.automatic.batch_losses import BatchLoss, SquaredBatchLoss
from widemargin.automatic.evaluation import RegressionMetrics
from widemargin.automatic.intervals import ConformalIntervals, fit_intervals
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.target import (
    TargetTransform,
    compute_clip_bounds,
    compute_robust_std,
    make_candidate_transforms,
)
from widemargin.automatic.target_parsing import infer_target_parser, parse_target
from widemargin.automatic.task import CalibratedModel, HoldoutEvaluation, SupervisedTask
from widemargin.automatic.tuner import ProblemConfig
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.estimators import validation
from widemargin.estimators.base import Estimator
from widemargin.estimators.linear import LinearSVR
from widemargin.estimators.parameters import NONE, RULES
from widemargin.estimators.regressors import SVR, NuSVR
from widemargin.estimators.score_mixins import RegressorMixin
from widemargin.tables.column_types import NumberColumn
from widemargin.tables.table import Table
from widemargin.tuning.scoring import DecisionValueScorer
from widemargin.tuning.search import SVRCV
from widemargin.tuning.search_base import BaseSearch

# The initial epsilon, as a fraction of the target's standard deviation.
INITIAL_EPSILON = 0.1
# For normal errors, the best epsilon is this fraction of their standard deviation (Smola et al.,
# 1998). The loss is then close to the squared loss, while a small epsilon gives the absolute loss.
EFFICIENT_EPSILON = 0.6
# Targets are clipped this many ranges beyond the tail quantiles. A more extreme target has no more
# influence on the SVM, but it would dominate the squared error that tuning minimizes.
TARGET_CLIP_FACTOR = 5.0
# This many out-of-fold residuals give a 90% interval's coverage to within 0.5 percentage points.
CALIBRATION_ROWS = 4000
DEFAULT_COVERAGE = 0.9
# This fraction of the mean is added to a skewed target, so that a prediction of 0 has finite loss.
DEVIANCE_SHIFT_FRACTION = 0.05


class DevianceScorer(DecisionValueScorer):
    """The negative deviance in the target's original units, after an offset correction, as a
    fraction of the deviance of predicting the mean.

    The deviance is the squared error. The largest rows of a skewed target would dominate that, so
    such a target uses the Poisson deviance, which the mean also minimizes.
    """

    def __init__(self, transform: TargetTransform, y: Array, is_skewed: bool) -> None:
        self.transform = transform
        self.shift = DEVIANCE_SHIFT_FRACTION * float(y.mean()) * is_skewed
        self.null_deviance = (
            float(self._compute_deviances(y, np.full(len(y), y.mean())).mean()) or 1.0
        )

    def score(self, values: Array, y: Array, weights: Array) -> float:
        return -float(np.average(self.compute_row_losses(values[0], y, weights), weights=weights))

    def compute_row_losses(self, values: Array, y: Array, weights: Array) -> Array:
        transform = self.transform
        y_true = dataclasses.replace(transform, upper_bound=math.inf).inverse_transform(y)
        transform = transform.fit_offset(values, y_true, weights) if len(y) > 10 else transform
        return (
            self._compute_deviances(y_true, transform.compute_predictions(values))
            / self.null_deviance
        )

    def _compute_deviances(self, y_true: Array, predictions: Array) -> Array:
        if self.shift:
            return special.kl_div(y_true + self.shift, predictions + self.shift).clip(0)
        return (predictions - y_true) ** 2


@dataclasses.dataclass
class RegressionConfig(ProblemConfig):
    can_extrapolate = True

    task: "AutoRegressionTask"
    transform: TargetTransform
    epsilon: float  # in the units of the transformed target
    has_initial_epsilon: bool = True

    @property
    def key(self) -> Hashable:
        return self.transform.power, self.has_initial_epsilon

    @property
    def weighting_key(self) -> Hashable:
        return self.transform.power

    def transform_targets(self, rows: RowSample) -> RowSample:
        clipped = rows.y.clip(*self.task.clip_bounds)
        return dataclasses.replace(rows, y=self.transform.forward_transform(clipped))

    def make_least_squares_targets(self, rows: RowSample) -> Array:
        y = self.transform_targets(rows).y
        return (y - np.median(y))[:, None]

    def make_batch_loss(self) -> BatchLoss:
        return SquaredBatchLoss()

    def adapt_to_error(self, rms_error: float) -> Self:
        epsilon = EFFICIENT_EPSILON / 2 * rms_error if self.task.tunes_target else self.epsilon
        return dataclasses.replace(self, epsilon=epsilon, has_initial_epsilon=False)

    def compute_row_losses(self, estimator: Any, rows: RowSample) -> Array:
        scorer = self.task.make_scorer(self.transform)
        # Take the root, since the few largest losses of a skewed target would hide any difference.
        return np.sqrt(scorer.compute_row_losses(estimator.predict(rows.X), rows.y, rows.weights))

    def build_search(self, **params: Any) -> BaseSearch:
        scorer: Any = self.task.make_scorer(self.transform)
        return SVRCV(**params, epsilons=self.epsilon, scoring=scorer, **self.task.common_params)

    def build_estimator(self, params: dict[str, Any]) -> Estimator:
        params = {name: value for name, value in params.items() if name != "epsilon"}
        auto_estimator, common_params = self.task.auto_estimator, self.task.common_params
        if auto_estimator.nu is not None:
            return NuSVR(nu=auto_estimator.nu, **params, **common_params)
        if params["kernel"] == "linear" and str(auto_estimator.device) == "cpu":
            return LinearSVR(C=params["C"], epsilon=self.epsilon, n_jobs=auto_estimator.n_jobs)
        return SVR(epsilon=self.epsilon, **params, **common_params)

    def make_alternatives(self, score: float) -> list[Self]:
        alternatives = [
            dataclasses.replace(self, transform=transform)
            for transform in self.task.candidate_transforms
        ]
        if self.task.tunes_target and self.has_initial_epsilon:
            epsilon = EFFICIENT_EPSILON * min(1.0, math.sqrt(-score))
            if not 1 / 1.5 < epsilon / self.epsilon < 1.5:
                alternatives.append(
                    dataclasses.replace(self, epsilon=epsilon, has_initial_epsilon=False)
                )
        return alternatives


class AutoRegressionTask(SupervisedTask):
    name, tuning_metric = "regression", "negative deviance, as a share of the mean's"
    config: RegressionConfig

    def __init__(self, auto_estimator: "AutoSVR", y: Any, weights: Array) -> None:
        super().__init__(auto_estimator, y, weights)
        self._set_targets(y=validation.check_targets(auto_estimator, y, len(weights)))
        # Whether the target transform and epsilon are tuned. A given C, nu or epsilon refers to the
        # untransformed target, and then the predictions get no bias correction.
        self.tunes_target = (
            auto_estimator.scale
            and not self.has_fixed_regularization
            and auto_estimator.epsilon is None
        )

    def encode_targets(self, rows: RowSample) -> Array:
        return stats.rankdata(rows.y)[:, None] / len(rows)

    def make_initial_config(self, rows: RowSample) -> ProblemConfig:
        clip_factor = TARGET_CLIP_FACTOR if self.tunes_target else math.inf
        self.clip_bounds = compute_clip_bounds(rows.y, clip_factor)
        self._target_sample = rows.y[:CALIBRATION_ROWS].clip(*self.clip_bounds)
        if self.tunes_target:
            self.candidate_transforms = make_candidate_transforms(rows.y)
            return RegressionConfig(self, self.candidate_transforms[0], INITIAL_EPSILON)
        std, epsilon = compute_robust_std(rows.y), self.auto_estimator.epsilon
        transform = TargetTransform(std if self.auto_estimator.scale else 1.0)
        self.candidate_transforms = [transform]
        epsilon = INITIAL_EPSILON * std if epsilon is None else epsilon
        return RegressionConfig(self, transform, epsilon / transform.scale)

    def make_scorer(self, transform: TargetTransform) -> DevianceScorer:
        is_skewed = len(self.candidate_transforms) > 1
        return DevianceScorer(transform, self._target_sample, is_skewed)

    def make_kernel_learning_config(self, initial_config: RegressionConfig) -> ProblemConfig:
        """Use the median power, so that the kernel suits whichever transform is selected."""
        transforms = sorted(self.candidate_transforms, key=lambda transform: transform.power)
        return dataclasses.replace(initial_config, transform=transforms[len(transforms) // 2])

    def get_calibration_row_count(self) -> int:
        return CALIBRATION_ROWS

    def calibrate_model(
        self, estimator: Any, rows: RowSample, out_of_fold_values: Array | None
    ) -> CalibratedModel:
        transform, intervals = self.config.transform, None
        if out_of_fold_values is not None:
            values = out_of_fold_values[0]
            intervals = fit_intervals(rows.X, values, self.transform_targets(rows).y)
            if self.tunes_target:
                transform = transform.fit_bias_correction(values, rows.y, rows.weights)
        attributes = {"target_": transform, "intervals_": intervals}
        return CalibratedModel(estimator, attributes, transform.make_remarks())

    def make_offset_targets(self, rows: RowSample) -> Array:
        return self.transform_targets(rows).y[:, None]

    def compute_offset_scores(self, model: CalibratedModel, values: Array) -> Array:
        transform: TargetTransform = model.attributes["target_"]
        return transform.slope * values.T + transform.offset

    def make_offset_weights(self, model: CalibratedModel) -> Matrix:
        return sparse.csr_array([[1 / model.attributes["target_"].slope]])

    def compute_offset_bias(
        self, model: CalibratedModel, scores: Array, offsets: Array, weights: Array
    ) -> float:
        # The bias correction of a nonlinear transform already covers the variance of `offsets`.
        transform: TargetTransform = self.config.transform
        predictions = transform.inverse_transform(scores[:, 0])
        return transform.fit_offset((scores + offsets)[:, 0], predictions, weights).offset

    def evaluate_model(self, model: CalibratedModel, rows: RowSample) -> HoldoutEvaluation:
        transform: TargetTransform = model.attributes["target_"]
        intervals: ConformalIntervals | None = model.attributes["intervals_"]
        values = model.estimator.predict(rows.X)
        predictions, bounds = transform.compute_predictions(values), None
        if intervals and intervals.max_coverage >= DEFAULT_COVERAGE:
            bounds = intervals.compute_bounds(rows.X, values, DEFAULT_COVERAGE)
            bounds = transform.inverse_transform(bounds)
        metrics = RegressionMetrics().add_predictions(
            rows.y, predictions, rows.weights, rows.groups
        )
        return HoldoutEvaluation(
            metrics.compute_metrics(), {"predicted": predictions, "bounds": bounds}
        )


class AutoSVR(RegressorMixin, AutoEstimator):
    """A regressor for a raw table: it preprocesses the columns, and tunes within `max_time`."""

    _task_type = AutoRegressionTask
    _parameter_rules = AutoEstimator._parameter_rules | {"epsilon": NONE | RULES["epsilon"]}

    epsilon: float | None
    target_: TargetTransform
    intervals_: ConformalIntervals | None
    target_parser_: NumberColumn | None = None  # the format of a target that was given as text

    def __init__(
        self,
        *,
        kernel: str = "auto",
        C: float | None = None,
        gamma: float | str | None = None,
        nu: float | None = None,
        epsilon: float | None = None,
        degree: int = 3,
        coef0: float = 0.0,
        columns: dict[Any, str] | None = None,
        time: str | int | None = None,
        scale: bool = True,
        max_time: float | None = 60.0,
        verbose: bool | int = False,
        random_state: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _prepare_target(self, y: Any, table: Table) -> Any:
        self.target_parser_ = infer_target_parser(y, table)
        return parse_target(self.target_parser_, y)

    def predict(self, X: Any) -> Array:
        """The prediction for each row. Columns are matched by name, if they have names."""
        estimator, inputs = self._prepare_prediction(X)
        return self.target_.compute_predictions(estimator.predict(inputs))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2. Like the target of `fit`, `y` may be durations, or text in the training format."""
        return super().score(X, parse_target(self.target_parser_, y), sample_weight)

    def predict_interval(self, X: Any, coverage: float = DEFAULT_COVERAGE) -> Array:
        """A lower and an upper bound per row, which contain a fraction `coverage` of the
        targets. The shape is (n_samples, 2)."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must lie between 0 and 1, as 0.9 does; got {coverage!r}.")
        features, offsets = self._transform_input(X)
        if self.intervals_ is None:
            raise ValueError(
                "This model has no prediction intervals: it was fitted to too few rows, or saved "
                "by version 0.1. Fit it again."
            )
        bounds = self.intervals_.compute_bounds(
            features, self.estimator_.predict(features), coverage
        )
        return self.target_.inverse_transform(bounds + self.target_.slope * sum(offsets))


add_docstring(
    AutoSVR,
    epsilon="""float or None
        The half width of the insensitive tube, in the units of y. None is chosen by validation.""",
)
