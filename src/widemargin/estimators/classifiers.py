"""The kernel classifiers."""

import abc
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.training.context import BinaryModel, KernelFit
from widemargin.engine.training.formulations import Formulation, SoftMargin
from widemargin.engine.training.nu import NuClassification
from widemargin.engine.training.one_vs_one import LabeledRows, fit_pairs
from widemargin.engine.training.ramp import RampLoss
from widemargin.engine.training.slack_budget import SlackBudget
from widemargin.estimators.dispatch import support_dask_input
from widemargin.estimators.docstrings import document_kernel_estimator
from widemargin.estimators.fitted_nu import FittedNuEstimator
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.parameters import POSITIVE, RULES
from widemargin.estimators.probabilistic import Probabilistic
from widemargin.estimators.score_mixins import ClassifierMixin
from widemargin.estimators.validation import check_labels, compute_class_weights


class PairwiseClassifier(ClassifierMixin, KernelEstimator, Probabilistic):
    _single_class_error_prefix, _is_pairwise = "Invalid input", True
    _private_state = (*KernelEstimator._private_state, "_decision_weights")

    class_weight: dict[Any, float] | str | None
    decision_function_shape: str
    break_ties: bool

    def _prepare_labeled_rows(self, y: Any, weights: Array) -> LabeledRows:
        self.classes_, labels = check_labels(self, y, len(weights))
        self.class_weight_ = compute_class_weights(
            self.class_weight, self.classes_, labels, weights, self._single_class_error_prefix
        )
        calibration = self._plan_calibration(labels, weights, self.class_weight_)
        return LabeledRows(self.classes_, labels, weights * self.class_weight_[labels], calibration)

    def _store_solution(self, X: Any, fit: KernelFit) -> None:
        super()._store_solution(X, fit)
        self.n_iter_ = np.array(
            [min(binary_model.step_count, 2**31 - 1) for binary_model in fit.binary_models],
            np.int32,
        )
        sigmoids = [
            binary_model.sigmoid
            for binary_model in fit.binary_models
            if self._is_probability_enabled()
        ]
        # A pair's sigmoid refers to its first class, but a binary model's to the second.
        sign = -1 if len(fit.binary_models) == 1 else 1
        slopes = [slope for slope, _ in sigmoids]
        offsets = [sign * offset for _, offset in sigmoids]
        self._store_sigmoids(slopes, offsets, vars(self).get("class_weight_"))

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        n_classes = len(self.classes_)
        return (
            super()._get_expected_shapes()
            | self._get_sigmoid_shapes(n_classes * (n_classes - 1) // 2)
            | {"class_weight_": (n_classes,)}
        )

    def _iterate_decision_values(self, X: Any) -> Iterable[Array]:
        queries = self._prepare_queries(X)
        return self._get_model().iterate_decision_values(queries, self._make_executor())

    @support_dask_input
    def decision_function(self, X: Any) -> Array:
        """Signed margins, in float64.

        With two classes the shape is (n_samples,), and positive means ``classes_[1]``. With more,
        "ovr" gives one score per class; "ovo" gives one value per pair (0, 1), (0, 2), ...,
        where positive means the first of the two.
        """
        self._require_fitted()
        if len(self.classes_) == 2:
            return self._compute_decision_values(X)[0]
        if self.decision_function_shape == "ovo":
            return self._compute_decision_values(X).T
        return self._get_model().compute_class_scores(
            self._prepare_queries(X), self._make_executor()
        )

    @support_dask_input
    def predict(self, X: Any) -> Array:
        """The class of each row. With ``probability=True``, this is the class with the largest
        probability times class weight."""
        self._require_fitted()
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        if self._is_calibrated():
            return self._predict_calibrated_labels(X)
        if self.break_ties and len(self.classes_) > 2:
            return self.classes_[self.decision_function(X).argmax(axis=1)]
        return self.classes_[self._predict_class_indices(X)]


class KernelClassifier(PairwiseClassifier):
    @abc.abstractmethod
    def _make_formulation(self, rows: LabeledRows) -> Formulation: ...

    def _solve_problem(
        self, X: Any, y: Any, weights: Array, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        previous_classes = vars(self).get("classes_", ())
        rows = self._prepare_labeled_rows(y, weights)
        previous = previous if previous and np.array_equal(rows.classes, previous_classes) else ()
        return self._fit_pairs(X, rows, previous, monitor)

    def _fit_pairs(
        self, X: Any, rows: LabeledRows, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        formulation = self._make_formulation(rows)
        return fit_pairs(self._make_session(X, monitor), formulation, rows, previous)


@document_kernel_estimator
class SVC(KernelClassifier):
    """Support vector classifier with a soft margin; one-vs-one for more than two classes."""

    C: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_formulation(self, rows: LabeledRows) -> Formulation:
        return SoftMargin(float(self.C))


@document_kernel_estimator
class NuSVC(KernelClassifier, FittedNuEstimator):
    """Support vector classifier in which `nu` bounds the fraction of margin violations.

    After a fit, ``nu_`` holds the value that each class pair was solved for. It exceeds `nu`,
    with a warning, where `nu` is too small for a margin.
    """

    _single_class_error_prefix = "The specified nu is infeasible"

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_formulation(self, rows: LabeledRows) -> Formulation:
        formulation = NuClassification(float(self.nu))
        formulation.require_feasible(rows.labels, rows.weights)
        return formulation

    def _fit_pairs(
        self, X: Any, rows: LabeledRows, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        fit = super()._fit_pairs(X, rows, previous, monitor)
        class_totals = np.bincount(rows.labels, rows.weights, len(rows.classes)).tolist()
        pair_totals = map(sum, itertools.combinations(class_totals, 2))
        compute_fitted_nu = NuClassification(float(self.nu)).compute_fitted_nu
        self.nu_ = np.array(list(map(compute_fitted_nu, fit.binary_models, pair_totals)))
        return fit


@document_kernel_estimator
class MaxMarginClassifier(KernelClassifier):
    """The maximal margin classifier, with an optional budget for margin violations.

    After a fit, ``C_`` is the C for which `SVC` gives the same model: infinite for a hard
    margin, and an array with one item per pair if there are more than two classes.
    """

    budget: float

    def __init__(
        self,
        *,
        kernel: str | Callable[..., Any] = "linear",
        budget: float = 0.0,
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-6,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_formulation(self, rows: LabeledRows) -> Formulation:
        return SlackBudget(np.inf, float(self.budget))

    def _store_solution(self, X: Any, fit: KernelFit) -> None:
        super()._store_solution(X, fit)
        equivalent_Cs = np.array([binary_model.C for binary_model in fit.binary_models])
        self.C_ = float(equivalent_Cs[0]) if len(equivalent_Cs) == 1 else equivalent_Cs


@document_kernel_estimator
class RobustSVC(KernelClassifier):
    """`SVC` with the ramp loss: severely misclassified rows do not influence the boundary.

    After a fit, ``outliers_`` holds the indices of the rows that any class pair excluded.
    """

    _parameter_rules = RULES | {"C": POSITIVE}

    C: float
    threshold: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        threshold: float = -0.5,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_formulation(self, rows: LabeledRows) -> Formulation:
        return RampLoss(float(self.C), float(self.threshold))

    def _store_solution(self, X: Any, fit: KernelFit) -> None:
        super()._store_solution(X, fit)
        outlier_indices = [
            binary_model.outlier_rows
            for binary_model in fit.binary_models
            if binary_model.outlier_rows is not None
        ]
        self.outliers_ = np.unique(np.concatenate(outlier_indices))
