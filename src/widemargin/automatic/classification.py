"""AutoSVC, and the steps of the automatic fit that are specific to classification."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils.metaestimators import available_if

from widemargin.automatic import calibration, decisions
from widemargin.automatic.base import AutoEstimator, add_docstring
from widemargin.automatic.batch_losses import BatchLoss, BrierBatchLoss
from widemargin.automatic.decisions import SCORINGS, DecisionRule
from widemargin.automatic.evaluation import MIN_PROBABILITY, ClassificationMetrics
from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import MIN_ROWS_FOR_HOLDOUT, RowSample
from widemargin.automatic.summary import format_printable
from widemargin.automatic.target_parsing import parse_class_labels
from widemargin.automatic.task import CalibratedModel, HoldoutEvaluation, SupervisedTask
from widemargin.automatic.tuner import ProblemConfig
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.estimators import parameters, validation
from widemargin.estimators.base import Estimator
from widemargin.estimators.classifiers import SVC, NuSVC
from widemargin.estimators.linear import LinearSVC
from widemargin.estimators.parameters import NONE, RULES, make_choice_rule
from widemargin.estimators.score_mixins import ClassifierMixin
from widemargin.estimators.view import make_view
from widemargin.tables.table import Table
from widemargin.tuning.search import SVCCV
from widemargin.tuning.search_base import BaseSearch

# Classes count as imbalanced once the largest is this many times the smallest.
IMBALANCE_RATIO = 3.0
# Pairwise coupling costs class_count**3 operations per row. With more classes than this, a decision
# rule is fitted only on request.
MAX_CLASSES_FOR_DEFAULT_RULE = 50
# This many out-of-fold rows of the rarest class determine a sigmoid and a threshold.
CALIBRATION_ROWS_PER_CLASS = 1000
# The out-of-fold values take memory for rows times class pairs.
MIN_CALIBRATION_ROWS, MAX_CALIBRATION_VALUES = 200, 20_000_000
# With more classes than this, several share an indicator in kind inference and kernel learning.
MAX_CLASS_INDICATORS = 30
PROBABILITY_RULE = parameters.make_number_rule(
    "a number between 0 and 1", lambda value: 0 < value < 1
)


@dataclasses.dataclass
class ClassificationConfig(ProblemConfig):
    """The class weights of the fit.

    The hinge loss estimates the boundary at which the weighted classes are equally likely. Without
    weights, a rare class may have no such boundary, and its decision values would be noise.
    """

    full_data_C_factor = 1.8  # measured on real tables; for a regression it is 1

    task: "AutoClassificationTask"
    class_weights: Array

    @property
    def key(self) -> Hashable:
        return self.class_weights.tobytes()

    @property
    def _estimator_params(self) -> dict[str, Any]:
        labels = validation.to_label_list(self.task.classes)
        weights = dict(zip(labels, self.class_weights.tolist(), strict=True))
        is_weighted = (self.class_weights != 1).any()
        return self.task.common_params | {"class_weight": weights if is_weighted else None}

    def make_least_squares_targets(self, rows: RowSample) -> Array:
        return 2 * self.task.encode_targets(rows)

    def make_batch_loss(self) -> BatchLoss:
        return BrierBatchLoss()

    def compute_row_losses(self, estimator: Any, rows: RowSample) -> Array:
        values = make_view(estimator).compute_decision_values(rows.X)
        sigmoids = calibration.fit_free_sigmoids(estimator, values, rows.strata, rows.weights)
        return -np.log(
            sigmoids.compute_probabilities(values)[np.arange(len(rows)), rows.strata] + 1e-12
        )

    def build_search(self, **params: Any) -> BaseSearch:
        scorer: Any = calibration.LogLossScorer(self.task.classes)
        return SVCCV(**params, scoring=scorer, **self._estimator_params)

    def build_estimator(self, params: dict[str, Any]) -> Estimator:
        auto_estimator, common_params = self.task.auto_estimator, self._estimator_params
        if (nu := auto_estimator.nu) is not None:
            return NuSVC(nu=nu, kernel=params["kernel"], gamma=params["gamma"], **common_params)
        # One-vs-rest needs many dimensions: it suits text, but not a few dense columns.
        suits_one_vs_rest = len(self.task.classes) == 2 or self.task.is_sparse
        if (
            params["kernel"] == "linear"
            and suits_one_vs_rest
            and str(auto_estimator.device) == "cpu"
        ):
            linear_params = {name: common_params[name] for name in ("class_weight", "n_jobs")}
            return LinearSVC(loss="hinge", C=params["C"], **linear_params)
        return SVC(**params, break_ties=auto_estimator.scale, **common_params)

    def make_alternatives(self, score: float) -> list[Self]:
        return [
            dataclasses.replace(self, class_weights=weights)
            for weights in self.task.candidate_class_weights
        ]


class AutoClassificationTask(SupervisedTask):
    name, tuning_metric = "classification", "negative log loss"
    repeats_cross_validation = aligns_fold_values = True
    config: ClassificationConfig

    def __init__(self, auto_estimator: "AutoSVC", y: Any, weights: Array) -> None:
        super().__init__(auto_estimator, y, weights)
        classes, labels = validation.check_labels(auto_estimator, y, len(weights))
        class_weight = (
            None if auto_estimator.class_weight == "auto" else auto_estimator.class_weight
        )
        class_weights = validation.compute_class_weights(class_weight, classes, labels, weights)
        class_sizes = np.bincount(labels, weights) * (class_weights > 0)
        is_active = class_sizes > 0
        self.classes, self.class_sizes = classes[is_active], class_sizes[is_active]
        self.requested_class_weights = class_weights[is_active]
        strata = (np.cumsum(is_active) - 1).clip(0)[labels]
        self._set_targets(y=classes[labels], strata=strata, weights=weights * is_active[labels])
        self.candidate_class_weights = [self.requested_class_weights]
        self.decision_metric: str | None = self._get_requested_metric()
        weighted_sizes = self.class_sizes * self.requested_class_weights
        is_imbalanced = weighted_sizes.max() > IMBALANCE_RATIO * weighted_sizes.min()
        if is_imbalanced and not self.has_fixed_regularization:
            self._handle_class_imbalance()
        self._default_metric = "accuracy" if class_weight is None else "class_weight"
        if auto_estimator.probability:
            self.decision_metric = self.decision_metric or self._default_metric

    def _get_requested_metric(self) -> str | None:
        threshold = self.auto_estimator.threshold
        metric = self.auto_estimator.scoring if threshold is None else "threshold"
        if metric in ("f1", "threshold") and len(self.classes) > 2:
            argument = "scoring='f1'" if threshold is None else f"threshold={threshold}"
            raise ValueError(
                f"{argument} takes two classes, but y has {len(self.classes)}. Use "
                "scoring='f1_macro' or class_weight."
            )
        return metric

    def _handle_class_imbalance(self) -> None:
        balanced_weights = self.class_sizes.mean() / self.class_sizes
        class_weight = self.auto_estimator.class_weight
        is_rule_requested = self.auto_estimator.probability or self.decision_metric
        if len(self.classes) <= MAX_CLASSES_FOR_DEFAULT_RULE or is_rule_requested:
            self.candidate_class_weights = [balanced_weights, self.requested_class_weights]
            default_metric = (
                "f1_macro"
                if class_weight == "auto"
                else "class_weight"
                if class_weight
                else "accuracy"
            )
            self.decision_metric = self.decision_metric or default_metric
        elif class_weight == "auto":
            self.candidate_class_weights = [np.sqrt(balanced_weights)]

    def encode_targets(self, rows: RowSample) -> Array:
        indicator_count = min(len(self.classes), MAX_CLASS_INDICATORS)
        indicators = rows.strata[:, None] % indicator_count == np.arange(indicator_count)
        return indicators.astype(np.float64)

    def make_kernel_learning_config(self, initial_config: ClassificationConfig) -> ProblemConfig:
        return ClassificationConfig(self, self.candidate_class_weights[-1])

    def make_initial_config(self, rows: RowSample) -> ProblemConfig:
        self.is_sparse = not isinstance(rows.X, np.ndarray)
        return ClassificationConfig(self, self.candidate_class_weights[0])

    def get_calibration_row_count(self) -> int:
        sufficient_count = (
            CALIBRATION_ROWS_PER_CLASS * self.class_sizes.sum() / self.class_sizes.min()
        )
        max_count = max(MIN_CALIBRATION_ROWS, 2 * MAX_CALIBRATION_VALUES / len(self.classes) ** 2)
        # With very few rows, each fold's model is biased against the class of its test row.
        is_tiny = np.count_nonzero(self.rows.weights) < MIN_ROWS_FOR_HOLDOUT
        return int(min(sufficient_count, max_count)) if self.decision_metric and not is_tiny else 0

    def calibrate_model(
        self, estimator: Any, rows: RowSample, out_of_fold_values: Array | None
    ) -> CalibratedModel:
        attributes: dict[str, Any] = {"classes_": self.classes, "decision_rule_": None}
        class_weights, remarks = self.config.class_weights, []
        if np.ptp(class_weights) and class_weights is not self.requested_class_weights:
            ratio = self.class_sizes.max() / self.class_sizes.min()
            remarks.append(Remark(RemarkKind.BALANCED_CLASSES, ratio=ratio))
        if self.decision_metric is None:
            return CalibratedModel(estimator, attributes, remarks)
        values = (
            make_view(estimator).compute_decision_values(rows.X)
            if out_of_fold_values is None
            else out_of_fold_values
        )
        sigmoids = calibration.calibrate_estimator(
            estimator, values, rows.strata, rows.weights, class_weights
        )
        decision_weights = self._compute_decision_weights(
            sigmoids.compute_probabilities(values), rows
        )
        rule = DecisionRule(self.decision_metric, decision_weights)
        if len(self.classes) == 2:
            slope, offset = sigmoids.slopes.item(), sigmoids.offsets.item()
            rule.decision_offset = (
                float(np.log(rule.weights[0] / rule.weights[1])) - offset
            ) / slope
        calibrated = make_view(estimator).copy_with_sigmoids(
            sigmoids.slopes, sigmoids.offsets, rule.weights
        )
        attributes["decision_rule_"] = rule
        return CalibratedModel(calibrated, attributes, [*remarks, self._make_rule_remark(rule)])

    def _compute_decision_weights(self, probabilities: Array, rows: RowSample) -> Array:
        if self.decision_metric in SCORINGS:
            return decisions.optimize_decision_weights(
                self.decision_metric, self.classes, probabilities, rows.strata, rows.weights
            )
        if (threshold := self.auto_estimator.threshold) is None:
            return self.requested_class_weights
        return np.array([threshold, 1 - threshold])

    def _make_rule_remark(self, rule: DecisionRule) -> Remark:
        purpose = f"for the best {rule.metric}" if rule.metric in SCORINGS else "as asked"
        if len(self.classes) == 2:
            label = format_printable(self.classes[1])
            return Remark(
                RemarkKind.THRESHOLD_RULE, label=label, threshold=rule.threshold, purpose=purpose
            )
        kind = RemarkKind.WEIGHTED_RULE if np.ptp(rule.weights) else RemarkKind.ARGMAX_RULE
        return Remark(kind, purpose=purpose)

    def prepare_identifier_offsets(self) -> None:
        # The offsets are fitted to log-probabilities, so the model must be calibrated.
        self.decision_metric = self.decision_metric or self._default_metric

    def make_offset_targets(self, rows: RowSample) -> Array:
        return 1.0 * (rows.strata[:, None] == np.arange(len(self.classes)))

    def compute_offset_scores(self, model: CalibratedModel, values: Array) -> Array:
        probabilities = (
            make_view(model.estimator).copy_for_decision_values().predict_proba(values.T)
        )
        return np.log(probabilities.clip(MIN_PROBABILITY))

    def make_offset_weights(self, model: CalibratedModel) -> Matrix:
        sigmoids = make_view(model.estimator).sigmoids
        assert sigmoids is not None
        positive_classes, negative_classes = calibration.get_output_classes(model.estimator)
        one_hot = sparse.eye_array(len(self.classes), len(self.classes) + 1, format="csc")
        signs = one_hot[:, positive_classes] - one_hot[:, negative_classes]
        return sparse.csr_array(signs / sigmoids.slopes)

    def evaluate_model(self, model: CalibratedModel, rows: RowSample) -> HoldoutEvaluation:
        estimator, rule = model.estimator, model.attributes["decision_rule_"]
        scores = (estimator.predict_proba if rule else estimator.decision_function)(rows.X)
        predictions, metrics = estimator.predict(rows.X), ClassificationMetrics(self.classes)
        metrics.add_predictions(rows.y, predictions, scores, bool(rule), rows.weights, rows.groups)
        row_outputs = {
            "predicted": predictions,
            "scores": scores,
            "are_probabilities": bool(rule),
            "threshold": rule.threshold if rule else 0.0,
        }
        return HoldoutEvaluation(metrics.compute_metrics(), row_outputs)


class AutoSVC(ClassifierMixin, AutoEstimator):
    """A classifier for a raw table: it preprocesses the columns, and tunes within `max_time`."""

    _task_type = AutoClassificationTask
    _parameter_rules = AutoEstimator._parameter_rules | {
        "class_weight": make_choice_rule("auto") | RULES["class_weight"],
        "probability": parameters.BOOLEAN,
        "scoring": NONE | make_choice_rule(*SCORINGS),
        "threshold": NONE | PROBABILITY_RULE,
    }

    class_weight: dict[Any, float] | str | None
    probability: bool
    scoring: str | None
    threshold: float | None
    classes_: Array
    decision_rule_: DecisionRule | None  # None leaves the decision to the estimator

    def __init__(
        self,
        *,
        kernel: str = "auto",
        C: float | None = None,
        gamma: float | str | None = None,
        nu: float | None = None,
        degree: int = 3,
        coef0: float = 0.0,
        class_weight: dict[Any, float] | str | None = "auto",
        probability: bool = False,
        scoring: str | None = None,
        threshold: float | None = None,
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

    def _check_state(self) -> None:
        super()._check_state()
        if not np.array_equal(self.classes_, self.estimator_.classes_):
            raise ValueError("The model's classes_ and estimator_.classes_ do not agree.")
        if self.decision_rule_ and self.decision_rule_.weights.shape != self.classes_.shape:
            raise ValueError("The model's classes_ and decision_rule_.weights do not agree.")

    def _prepare_target(self, y: Any, table: Table) -> Any:
        return parse_class_labels(y)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of ``predict(X)``."""
        return super().score(X, parse_class_labels(y), sample_weight)

    def predict(self, X: Any, threshold: float | None = None) -> Array:
        """The class of each row. Columns are matched by name, if they have names.

        A `threshold` on the probability of ``classes_[1]`` overrides the fitted threshold.
        """
        estimator, inputs = self._prepare_prediction(X)
        if threshold is None:
            return estimator.predict(inputs)
        parameters.check_parameters("predict", {"threshold": threshold}, self._parameter_rules)
        if len(self.classes_) != 2 or not hasattr(estimator, "predict_proba"):
            raise ValueError(
                f"threshold={threshold} needs a model with two classes and probabilities. "
                "Fit one with probability=True."
            )
        return self.classes_[(estimator.predict_proba(inputs)[:, 1] >= threshold) * 1]

    def decision_function(self, X: Any) -> Array:
        """One score per class; with two classes a single one, positive for ``classes_[1]``."""
        (estimator, inputs), rule = self._prepare_prediction(X), self.decision_rule_
        if rule is None or len(self.classes_) == 2:
            return estimator.decision_function(inputs) - (rule.decision_offset if rule else 0.0)
        return np.log(estimator.predict_proba(inputs).clip(1e-300) * rule.weights)

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: Any) -> Array:
        """The probability of each class; only with ``probability=True``."""
        estimator, inputs = self._prepare_prediction(X)
        return estimator.predict_proba(inputs)


add_docstring(
    AutoSVC,
    class_weight="""{"auto", "balanced"}, dict or None
        The cost of an error on each class; it never changes the probabilities. "auto" optimizes
        "f1_macro" if the classes are imbalanced and C is tuned. None optimizes accuracy.""",
    scoring="""{"accuracy", "balanced_accuracy", "f1", "f1_macro"} or None
        The cross-validated metric that the thresholds maximize. None follows `class_weight`.""",
    threshold="""float or None
        With two classes, the probability from which ``classes_[1]`` is predicted.""",
)
