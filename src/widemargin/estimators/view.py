"""The interface through which other packages read a fitted estimator's private state."""

import abc
import copy
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, LINEAR, Kernel
from widemargin.engine.models.expansion import Coefficients, DecisionModel
from widemargin.engine.models.probability import Sigmoids
from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.training.linear import ObjectiveBounds
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.linear_base import LinearEstimator
from widemargin.estimators.model_cache import ModelCache
from widemargin.estimators.probabilistic import Probabilistic


class KernelExpansion(NamedTuple):
    """A model as weighted sums of kernel values, with one output per class pair."""

    kernel: Kernel
    vectors: Matrix
    coefficients: Coefficients
    tie_breaks: Array | None = None  # fractional votes; with None, the lowest class wins a tie


def make_view(estimator: Any) -> "EstimatorView":
    """Return the view of a kernel or linear estimator. Searches and automatic ones have none."""
    estimator._require_fitted()
    return (KernelView if isinstance(estimator, KernelEstimator) else LinearView)(estimator)


class EstimatorView(abc.ABC):
    """A read-only view. `estimator` is a shallow copy that has the parameters of the fit, and does
    not check column names."""

    kernel: Kernel | None  # None for a precomputed or callable kernel
    vectors: Any  # support vectors, landmarks or weight vectors
    intercepts: Array
    is_precomputed = is_callable = is_approximate = False

    def __init__(self, estimator: Any) -> None:
        self._original, self.estimator = estimator, copy.copy(estimator)
        vars(self.estimator).pop("feature_names_in_", None)
        vars(self.estimator).update(vars(estimator).get("_objective", {}))
        if len(fitted_nus := np.unique(vars(estimator).get("nu_", ()))) == 1:
            self.estimator.nu = float(fitted_nus[0])
        self.classes: Array = getattr(estimator, "classes_", np.empty(0))
        self.is_one_vs_rest = len(self.classes) > 2 and isinstance(estimator, LinearEstimator)
        self.executor = estimator._make_executor()
        self.sigmoids: Sigmoids | None = None  # set if `predict` uses probabilities
        if isinstance(estimator, Probabilistic) and estimator._is_calibrated():
            self.sigmoids = estimator._get_sigmoids()

    @property
    def is_linear(self) -> bool:
        return self.kernel is not None and self.kernel.definition.is_linear

    def compute_decision_values(self, X: Any) -> Array:
        """Return decision values of shape (outputs, rows). With two classes, a positive value means
        the second class. With more, it means the first class of a pair, or the one-vs-rest
        class."""
        return self.estimator._compute_decision_values(X)

    def copy_with_sigmoids(
        self, slopes: Array, offsets: Array, decision_weights: Array | None
    ) -> Any:
        """Return a copy of the classifier that is calibrated with these sigmoid parameters."""
        estimator_copy = copy.copy(self._original).set_params(probability=True)
        estimator_copy._store_sigmoids(slopes, offsets, decision_weights)
        return estimator_copy

    @abc.abstractmethod
    def copy_for_decision_values(self) -> Any:
        """Return a copy of the estimator that takes transposed decision values as input."""

    @abc.abstractmethod
    def get_output_weights(self) -> Matrix:
        """Return the coefficient of each vector in each output, of shape (outputs, vectors)."""

    @abc.abstractmethod
    def get_weight_vectors(self) -> Matrix:
        """Return one weight vector per output. The kernel must be linear."""

    @abc.abstractmethod
    def to_expansion(self) -> KernelExpansion:
        """Return the model for export. A linear model's vectors are its weight vectors."""

    @abc.abstractmethod
    def replace_vectors(self, vectors: Array) -> "EstimatorView":
        """Return a view with the same coefficients over `vectors`, of any feature count."""


class _IdentityModel(DecisionModel):
    def _compute_batch_values(self, X: Matrix, executor: Executor) -> Array:
        return to_dense(X).T


class KernelView(EstimatorView):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        for name in "kernel", "gamma", "coef0", "degree":
            setattr(self.estimator, name, getattr(estimator, f"_{name}"))
        self.kernel = (
            estimator._get_built_in_kernel() if estimator._kernel in BUILTIN_KERNEL_NAMES else None
        )
        self.is_precomputed = estimator._kernel == "precomputed"
        self.is_callable = callable(estimator._kernel)
        self.is_approximate = estimator._gap_attribute == "dual_gap_"
        self.coefficients: Coefficients = estimator._get_model().coefficients
        self.intercepts = self.coefficients.intercepts
        self.costs: list[float] = estimator._costs  # each output's C; NaN if it is not known
        self.vectors = vars(estimator)["_support_rows" if self.is_callable else "support_vectors_"]

    def compute_custom_kernel_values(self, X: Any) -> Array:
        """Return a custom kernel's values between the rows of X and the support vectors."""
        return self.estimator._prepare_queries(X)

    def copy_for_decision_values(self) -> Any:
        estimator_copy, model = copy.copy(self.estimator), _IdentityModel(self.coefficients)
        model.tie_breaks = estimator_copy._get_model().tie_breaks
        estimator_copy._kernel, estimator_copy._model_cache = LINEAR.name, ModelCache(model=model)
        estimator_copy.n_features_in_ = len(self.intercepts)
        return estimator_copy

    def get_output_weights(self) -> Matrix:
        return (
            self.coefficients.to_sparse_matrix()
            if len(self.classes) > 2
            else self.coefficients.dual
        )

    def get_weight_vectors(self) -> Matrix:
        return self.estimator.coef_

    def to_expansion(self) -> KernelExpansion:
        if self.kernel is None:
            raise ValueError("A model with a precomputed or callable kernel cannot be exported.")
        expansion = KernelExpansion(
            self.kernel, self.vectors, self.coefficients, self.estimator._tie_breaks
        )
        if not self.is_linear:
            return expansion
        n_classes = len(self.coefficients.counts)
        first, second = (
            np.triu_indices(n_classes, 1) if n_classes > 1 else (np.zeros(1, int), np.ones(1, int))
        )
        dual = (np.arange(max(1, n_classes - 1))[:, None] == second - 1) * 1.0
        coefficients = Coefficients(dual, self.intercepts, np.bincount(first, minlength=n_classes))
        return expansion._replace(
            vectors=self.get_weight_vectors().copy(), coefficients=coefficients
        )

    def replace_vectors(self, vectors: Array) -> EstimatorView:
        estimator_copy = copy.copy(self.estimator)
        estimator_copy.support_vectors_ = vectors
        estimator_copy.n_features_in_ = vectors.shape[1]
        estimator_copy._shift = None
        return KernelView(estimator_copy)


class LinearView(EstimatorView):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.kernel, self.vectors = LINEAR, estimator._get_weight_vectors()
        self.intercepts = np.full(self.vectors.shape[0], estimator.intercept_, np.float64)

    def solve_from_fitted_weights(
        self, X: Matrix, y: Array, weights: Array
    ) -> tuple[Array, list[ObjectiveBounds]]:
        """Return the optimal multipliers for X and y, and bounds on each problem's objective."""
        return self.estimator._solve_from_fitted_weights(X, y, weights)

    def copy_for_decision_values(self) -> Any:
        estimator_copy = self.replace_vectors(np.eye(len(self.intercepts))).estimator
        estimator_copy.intercept_ = 0.0
        return estimator_copy

    def get_output_weights(self) -> Matrix:
        return sparse.eye_array(len(self.intercepts), format="csr")

    def get_weight_vectors(self) -> Matrix:
        return self.vectors

    def to_expansion(self) -> KernelExpansion:
        if (n_classes := len(self.intercepts)) == 1:
            counts = np.array([0, 1] if len(self.classes) else [1])
            coefficients = Coefficients(np.ones((1, 1)), self.intercepts, counts)
        else:  # the class with the highest score wins every pairwise comparison
            first, second = (self.intercepts[side] for side in np.triu_indices(n_classes, 1))
            signs = np.where(np.arange(n_classes - 1)[:, None] >= np.arange(n_classes), 1.0, -1.0)
            coefficients = Coefficients(signs, first - second, np.ones(n_classes, int))
        return KernelExpansion(LINEAR, self.vectors, coefficients)

    def replace_vectors(self, vectors: Array) -> EstimatorView:
        estimator_copy = copy.copy(self.estimator)
        estimator_copy.coef_ = vectors if len(self.classes) else vectors[0]
        estimator_copy.n_features_in_ = vectors.shape[1]
        return LinearView(estimator_copy)


def adopt_expansion(estimator: KernelEstimator, expansion: KernelExpansion) -> None:
    """Set the fitted state of `estimator` from `expansion`, with its vectors as training rows."""
    kernel, vectors, coefficients = expansion.kernel, expansion.vectors, expansion.coefficients
    is_sparse, n_outputs = sparse.issparse(vectors), len(coefficients.intercepts)
    defaults = {
        "fit_status_": 0,
        estimator._gap_attribute: np.nan,
        "shape_fit_": vectors.shape,
        "n_iter_": np.zeros(n_outputs, np.int32) if len(coefficients.counts) > 1 else 0,
    }
    state = {
        "support_": np.arange(vectors.shape[0], dtype=np.int32),
        "support_vectors_": sparse.csr_matrix(vectors) if is_sparse else vectors,
        "dual_coef_": sparse.csr_matrix(coefficients.dual) if is_sparse else coefficients.dual,
        "intercept_": coefficients.intercepts.copy(),
        "n_support_": coefficients.counts.astype(np.int32),
        "n_features_in_": vectors.shape[1],
        "_kernel": kernel.name,
        "_gamma": kernel.gamma,
        "_coef0": kernel.coef0,
        "_degree": kernel.degree,
        "_shift": None,
        "_costs": [np.nan] * n_outputs,
        "_tie_breaks": expansion.tie_breaks,
    }
    state |= {name: vars(estimator).get(name, value) for name, value in defaults.items()}
    estimator._discard_weight_vectors()
    estimator.restore_fitted_state(state)
