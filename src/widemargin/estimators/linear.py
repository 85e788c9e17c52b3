"""LinearSVC, LinearSVR and l1_min_c."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from scipy import sparse

from widemargin.engine.backends.dask_rows import compute_inputs
from widemargin.engine.linear.problems.crammer_singer import CrammerSingerLoss
from widemargin.engine.linear.problems.losses import Loss, LossTerms, ScalarLoss
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.training.calibration import fit_linear_sigmoids
from widemargin.engine.training.linear import build_checked_design
from widemargin.estimators import parameters
from widemargin.estimators.dispatch import prepare_training_features, support_dask_input
from widemargin.estimators.docstrings import document_linear_estimator
from widemargin.estimators.linear_base import LINEAR_RULES, LinearEstimator, get_intercept_constant
from widemargin.estimators.probabilistic import Probabilistic
from widemargin.estimators.score_mixins import ClassifierMixin, RegressorMixin
from widemargin.estimators.validation import (
    check_features,
    check_labels,
    check_targets,
    check_weights,
    compute_class_weights,
)

# The limit on n_classes * n_features, at which the coefficients alone take 32 GB.
MAX_COEFFICIENTS = 2**32


@document_linear_estimator
class LinearSVC(ClassifierMixin, LinearEstimator, Probabilistic):
    """Linear support vector classifier, for many rows or many features."""

    _parameter_rules = LINEAR_RULES | {
        "loss": parameters.make_choice_rule("hinge", "squared_hinge")
    }
    _private_state, _is_pairwise = ("_decision_weights",), False

    penalty: str
    multi_class: str
    class_weight: dict[Any, float] | str | None

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        probability: bool = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    @property
    def _is_l1(self) -> bool:
        return self.penalty == "l1" and self.multi_class == "ovr"

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor
    ) -> tuple[SolverStatus, float]:
        if self.multi_class == "ovr":
            self._check_combination(self.penalty, self.loss == "hinge", self.penalty == "l1")
        X = prepare_training_features(self, X, canonical=False)
        weights = check_weights(sample_weight, X.shape[0])
        self.classes_, labels = check_labels(self, y, X.shape[0])
        if len(self.classes_) * X.shape[1] > MAX_COEFFICIENTS:
            raise ValueError(
                f"{len(self.classes_):,} classes of {X.shape[1]:,} features need more than the "
                f"limit of {MAX_COEFFICIENTS:,} coefficients."
            )
        class_factors = compute_class_weights(self.class_weight, self.classes_, labels, weights)
        session, keep_multipliers = self._make_session(X, monitor), self.warm_start
        has_single_output = len(self.classes_) == 2 and self.multi_class == "ovr"
        start = self._get_warm_start(1 if has_single_output else len(self.classes_), X.shape[1])

        def make_losses(row_weights: Array) -> list[Callable[[], Loss]]:
            return self._make_losses(labels, self.C * row_weights, class_factors)

        sigmoids: list[tuple[float, float]] = []
        calibration = self._plan_calibration(labels, weights, class_factors)
        fit = session.fit(make_losses(weights), start, keep_multipliers or calibration is not None)
        if calibration is not None:
            sigmoids, status = fit_linear_sigmoids(
                session,
                fit,
                labels,
                calibration,
                lambda is_training_row: make_losses(weights * is_training_row),
            )
            fit = fit._replace(status=max(fit.status, status))
        self._store_sigmoids(
            [slope for slope, _ in sigmoids], [offset for _, offset in sigmoids], class_factors
        )
        fitted_weights = fit.weights[1:] - fit.weights[:1] if len(fit.weights) == 2 else fit.weights
        result = self._store_solution(fit, fitted_weights)
        is_weighted = sample_weight is not None or self.class_weight is not None
        if is_weighted and (is_absent := np.bincount(labels, weights) * class_factors == 0).any():
            self.coef_[is_absent] = 0
            self.intercept_ = np.where(is_absent, float(np.finfo(np.float32).min), self.intercept_)
        return result

    def _make_fitted_losses(self, y: Array, weights: Array) -> list[Callable[[], Loss]]:
        labels = np.searchsorted(self.classes_, y)
        class_factors = compute_class_weights(self.class_weight, self.classes_, labels, weights)
        return self._make_losses(labels, self.C * weights, class_factors)

    def _make_losses(
        self, labels: Array, costs: Array, class_factors: Array
    ) -> list[Callable[[], Loss]]:
        n_classes = len(class_factors)
        if self.multi_class == "crammer_singer":
            return [lambda: CrammerSingerLoss(labels, n_classes, costs * class_factors[labels])]

        def make_one_vs_rest_loss(positive_class: int) -> Loss:
            is_positive = labels == positive_class
            # As in LIBLINEAR, with more than two classes only the positive side is weighted.
            row_costs = np.where(
                is_positive,
                class_factors[positive_class],
                class_factors[0] if n_classes == 2 else 1.0,
            )
            row_costs *= costs
            targets = np.where(is_positive, 1.0, -1.0)
            return ScalarLoss(
                LossTerms(targets, row_costs, 0.0, self.loss == "squared_hinge", True)
            )

        positive_classes = [1] if n_classes == 2 else range(n_classes)
        return [
            functools.partial(make_one_vs_rest_loss, positive_class)
            for positive_class in positive_classes
        ]

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        n_outputs = 1 if len(self.classes_) == 2 else len(self.classes_)
        coef_shape = {"coef_": (n_outputs, self.n_features_in_)}
        return super()._get_expected_shapes() | coef_shape | self._get_sigmoid_shapes(n_outputs)

    def _iterate_decision_values(self, X: Any) -> Iterable[Array]:
        return [self._compute_decision_values(X)]

    @support_dask_input
    def decision_function(self, X: Any) -> Array:
        """One score per class; with two classes a single one, positive for ``classes_[1]``."""
        scores = self._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @support_dask_input
    def predict(self, X: Any) -> Array:
        """The class of each row. With ``probability=True``, this is the class with the largest
        probability times class weight."""
        self._require_fitted()
        if self._is_calibrated():
            return self._predict_calibrated_labels(X)
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def sparsify(self) -> Self:
        """Store ``coef_`` as a CSR matrix, which saves memory after an L1 fit."""
        self._require_fitted()
        self.coef_ = sparse.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again."""
        self._require_fitted()
        self.coef_ = self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_
        return self


@document_linear_estimator
class LinearSVR(RegressorMixin, LinearEstimator):
    """Linear support vector regression, for many rows or many features."""

    _parameter_rules = LINEAR_RULES | {
        "loss": parameters.make_choice_rule("epsilon_insensitive", "squared_epsilon_insensitive")
    }

    epsilon: float

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        dual: bool | str = "auto",
        verbose: bool | int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        warm_start: bool = False,
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor
    ) -> tuple[SolverStatus, float]:
        self._check_combination(
            "l2", needs_dual=self.loss == "epsilon_insensitive", needs_primal=False
        )
        X = prepare_training_features(self, X, canonical=False)
        y, weights = check_targets(self, y, X.shape[0]), check_weights(sample_weight, X.shape[0])
        is_intercept_free = (
            get_intercept_constant(self.fit_intercept, self.intercept_scaling) == FREE_INTERCEPT
        )
        offset = float(np.median(y[weights > 0])) if is_intercept_free else 0.0
        if (start := self._get_warm_start(1, X.shape[1])) is not None:
            start.weights[:, -1] -= offset
        fit = self._make_session(X, monitor).fit(
            self._make_fitted_losses(y - offset, weights), start, self.warm_start
        )
        fit.weights[:, -1] += offset
        return self._store_solution(fit, fit.weights[0])

    def _make_fitted_losses(self, y: Array, weights: Array) -> list[Callable[[], Loss]]:
        is_squared = self.loss != "epsilon_insensitive"
        terms = LossTerms(np.array(y), self.C * weights, float(self.epsilon), is_squared, False)
        return [lambda: ScalarLoss(terms)]

    @support_dask_input
    def predict(self, X: Any) -> Array:
        """The predicted value of each row, in float64."""
        return self._compute_scores(X)


def l1_min_c(
    X: Any,
    y: Any,
    *,
    loss: str = "squared_hinge",
    fit_intercept: bool = True,
    intercept_scaling: float | None = None,
) -> float:
    """The C above which an L1-penalised linear classifier has a nonzero weight.

    `loss` is "squared_hinge", as in `LinearSVC`, or "log". An unpenalised intercept
    (``intercept_scaling=None``) does not count as a weight; a penalised one does.
    """
    settings = {
        "loss": loss,
        "fit_intercept": fit_intercept,
        "intercept_scaling": intercept_scaling,
    }
    rules = LINEAR_RULES | {"loss": parameters.make_choice_rule("squared_hinge", "log")}
    parameters.check_parameters("l1_min_c", settings, rules)
    X, y = compute_inputs(X, y)
    X = check_features(estimator := LinearSVC(), X, reset=True)
    classes, labels = check_labels(estimator, y, X.shape[0])
    constant, max_gradient = get_intercept_constant(fit_intercept, intercept_scaling), 0.0
    design = build_checked_design(X, constant == FREE_INTERCEPT, Executor())
    for positive_class in range(len(classes) == 2, len(classes)):
        residuals = np.where(labels == positive_class, 1.0, -1.0)[None]
        residuals -= residuals.mean() if constant == FREE_INTERCEPT else 0
        gradient = np.abs(design.rmatvec(residuals, Executor())[0])
        max_gradient = max(
            max_gradient, gradient[:-1].max(), gradient[-1] * constant if constant < math.inf else 0
        )
    if not max_gradient:
        raise ValueError(
            "Ill-posed l1_min_c calculation: l1 will always select zero coefficients for this data"
        )
    return float((0.5 if loss == "squared_hinge" else 2.0) / max_gradient)
