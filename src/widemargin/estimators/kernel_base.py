"""The base class of the kernel estimators: kernel setup, fitted attributes and prediction."""

import abc
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, Kernel
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.models.expansion import (
    Coefficients,
    DecisionModel,
    KernelModel,
    SuppliedKernelModel,
)
from widemargin.engine.models.linear_kernel import LinearKernelModel, compute_checksum
from widemargin.engine.runtime.arrays import Array, Matrix, to_dense
from widemargin.engine.runtime.copying import take_rows
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Resources, Settings
from widemargin.engine.training.context import BinaryModel, FitContext, KernelFit
from widemargin.engine.training.gamma_heuristics import resolve_gamma
from widemargin.engine.training.gram_construction import build_builtin_gram
from widemargin.estimators import custom_kernels
from widemargin.estimators.base import Estimator
from widemargin.estimators.dispatch import get_device, prepare_training_features
from widemargin.estimators.model_cache import ModelCache, TrackedAttribute
from widemargin.estimators.scaling import ScalingWarning, format_scaling_warning
from widemargin.estimators.validation import check_features, check_weights


class KernelEstimator(Estimator):
    _dual_coef_sums_to_zero: ClassVar[bool] = True
    _gap_attribute: ClassVar[str] = "kkt_gap_"
    _private_state: ClassVar[tuple[str, ...]] = ("_kernel", "_gamma", "_coef0", "_degree")
    _private_state += "_shift", "_costs", "_tie_breaks", "_coef", "_coef_checksum"

    kernel: str | Callable[..., Any]
    degree: int
    gamma: str | float
    coef0: float
    shrinking: bool
    cache_size: float
    warm_start: bool = False
    device: str = "cpu"

    # The kernel parameters of the last fit, which `set_params` does not change.
    _kernel: str | Callable[..., Any]
    _gamma: float
    _coef0: float
    _degree: int
    _shift: Array | None
    _tie_breaks: Array | None
    # A linear kernel's weights, if computing them from `dual_coef_` would lose precision. They
    # apply while the checksum shows that `dual_coef_` and `support_vectors_` are unedited.
    _coef: Matrix | None = None
    _coef_checksum: int | None = None

    support_vectors_, n_support_ = TrackedAttribute(), TrackedAttribute()
    dual_coef_, intercept_ = TrackedAttribute(), TrackedAttribute()

    @abc.abstractmethod
    def _solve_problem(
        self, X: Any, y: Any, weights: Array, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        """Validate `y` and solve. `previous` holds the binary models for a warm start."""

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor
    ) -> tuple[SolverStatus, float]:
        is_warm_start = self.warm_start and "intercept_" in vars(self)
        previous = self._extract_binary_models() if is_warm_start else ()
        self._store_kernel_parameters(gamma=0.0)
        if self.kernel in BUILTIN_KERNEL_NAMES:
            X = prepare_training_features(self, X)
        elif str(self.device) != "cpu":
            raise ValueError(
                f"device={self.device!r} requires a built-in kernel, not a custom one."
            )
        elif callable(self.kernel):
            self.__dict__.pop("feature_names_in_", None)
        else:
            X = self._check_features(X, reset=True)
        weights = check_weights(sample_weight, custom_kernels.count_rows(X))
        if self.kernel in BUILTIN_KERNEL_NAMES:
            kernel = self._get_built_in_kernel()
            self._gamma = resolve_gamma(self.gamma, kernel, X, weights)
            names = getattr(self, "feature_names_in_", None)
            if not kernel.definition.is_linear and (message := format_scaling_warning(X, names)):
                warnings.warn(message, ScalingWarning, stacklevel=4)
        return self._finalize_fit(X, self._solve_problem(X, y, weights, previous, monitor))

    def _store_kernel_parameters(self, gamma: float) -> None:
        self._kernel, self._gamma = self.kernel, gamma
        self._coef0, self._degree = float(self.coef0), int(self.degree)

    def _make_session(self, X: Any, monitor: FitMonitor) -> FitContext:
        cache_bytes = self.cache_size * 2.0**20
        gram, self._shift = self._build_gram(X, cache_bytes)
        max_steps = math.inf if self.max_iter < 0 else self.max_iter
        settings = Settings(float(self.tol), max_steps, bool(self.shrinking), monitor)
        linear_X = X if _is_linear(self.kernel) else None
        resources = Resources(self._make_executor(), cache_bytes)
        return FitContext(gram, settings, resources, select_dataset(X).solver_class, linear_X)

    def _finalize_fit(self, X: Any, fit: KernelFit) -> tuple[SolverStatus, float]:
        self._store_solution(X, fit)
        self._store_weight_vectors(fit.binary_models)
        self._store_objective()
        if self._shift is not None:
            self.__dict__["intercept_"] -= self.coef_ @ self._shift  # the model shares this array
        status = max(binary_model.status for binary_model in fit.binary_models)
        self.fit_status_ = int(status != SolverStatus.CONVERGED)
        gap = max(binary_model.gap for binary_model in fit.binary_models)
        setattr(self, self._gap_attribute, gap)
        return status, gap

    def adopt_fit(self, template: Any, X: Matrix, fit: KernelFit, shift: Array | None) -> None:
        """Set the fitted attributes from `fit`, with the features and classes of `template`."""
        shared_names = "n_features_in_", "feature_names_in_", "classes_"
        self.__dict__.update(
            {name: getattr(template, name) for name in shared_names if hasattr(template, name)}
        )
        self._shift = shift
        self._store_kernel_parameters(0.0 if isinstance(self.gamma, str) else float(self.gamma))
        self._finalize_fit(X, fit)

    def _extract_binary_models(self) -> list[BinaryModel]:
        """Return the binary models of the last fit, in the solver's sign convention."""
        coefficients = self._get_model().coefficients
        weights = coefficients.to_sparse_matrix() * (-1 if len(coefficients.counts) == 2 else 1)
        row_slices = map(slice, weights.indptr, weights.indptr[1:])
        return [
            BinaryModel(
                self.support_[weights.indices[row_slice]], weights.data[row_slice], 0.0, C=C
            )
            for row_slice, C in zip(row_slices, self._costs, strict=True)
        ]

    def _check_features(self, X: Any, *, reset: bool) -> Matrix:
        if self._kernel == "precomputed":
            custom_kernels.check_precomputed_shape(X)
        return check_features(self, X, reset=reset)

    def _build_gram(self, X: Any, cache_bytes: float) -> tuple[Gram, Array | None]:
        if callable(self.kernel):
            return custom_kernels.make_callable_gram(self.kernel, X, cache_bytes), None
        if self.kernel == "precomputed":
            return custom_kernels.make_precomputed_gram(X), None
        return build_builtin_gram(
            X,
            self._get_built_in_kernel(),
            self._dual_coef_sums_to_zero,
            get_device(self),
            self._make_executor(),
        )

    def _get_built_in_kernel(self) -> Kernel:
        return Kernel.from_name(str(self._kernel), self._gamma, self._coef0, self._degree)

    def _store_solution(self, X: Any, fit: KernelFit) -> None:
        dual, intercepts, counts = fit.coefficients
        if not (np.isfinite(dual).all() and np.isfinite(intercepts).all()):
            raise ValueError(
                "The dual coefficients or intercepts are not finite. Scale the data, or lower C."
            )
        self.support_ = fit.support.astype(np.int32)
        self.shape_fit_ = getattr(X, "shape", None) or (len(X),)
        self._support_rows = (
            custom_kernels.take_rows(X, fit.support) if callable(self.kernel) else None
        )
        vectors: Matrix = np.empty((0, 0))
        if self.kernel in BUILTIN_KERNEL_NAMES:
            vectors = (
                take_rows(X, fit.support, self._make_executor())
                if fit.vectors is None
                else fit.vectors
            )
            vectors = vectors.astype(np.float64, copy=False)
        if sparse.issparse(vectors):
            vectors, dual = sparse.csr_matrix(vectors), sparse.csr_matrix(dual)
        self.__dict__.update(
            support_vectors_=vectors, dual_coef_=dual, intercept_=intercepts, n_support_=counts
        )
        self.n_iter_: Any = fit.binary_models[0].step_count
        self._costs = [float(binary_model.C) for binary_model in fit.binary_models]
        self._tie_breaks, self._model_cache = None, ModelCache()

    def _store_weight_vectors(self, binary_models: Sequence[BinaryModel]) -> None:
        self._discard_weight_vectors()
        if all(binary_model.weight_vector is None for binary_model in binary_models):
            return
        model, vectors = self._build_model(), vars(self)["support_vectors_"]
        assert isinstance(model, LinearKernelModel)
        sign = -1 if len(model.coefficients.counts) == 2 else 1
        weights = model.weights.tolil() if sparse.issparse(vectors) else model.weights
        for output, binary_model in enumerate(binary_models):
            if binary_model.weight_vector is not None:
                weights[output] = sign * binary_model.weight_vector
        self._coef = weights.tocsr() if sparse.issparse(vectors) else weights
        self._coef_checksum = compute_checksum(model.coefficients, vectors)

    def _discard_weight_vectors(self) -> None:
        """Delete the attributes, because a value of None would be written to model files."""
        for name in "_coef", "_coef_checksum":
            self.__dict__.pop(name, None)

    def _reset_model_cache(self) -> None:
        self._model_cache = ModelCache()

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        coefficients = self._get_model().coefficients  # this validates their shapes
        support, n_vectors = self.support_, coefficients.dual.shape[1]
        n_features = getattr(self, "n_features_in_", 0)  # absent for a callable kernel
        n_rows = n_features if self._kernel == "precomputed" else np.inf
        if support.dtype.kind not in "iu" or not ((support >= 0) & (support < n_rows)).all():
            raise ValueError("The model's support_ must contain indices of training rows.")
        if len(self._costs) != len(coefficients.intercepts):
            raise ValueError("The model's costs and intercepts do not agree.")
        vectors_shape = (n_vectors, n_features) if self._kernel in BUILTIN_KERNEL_NAMES else (0, 0)
        return {
            "support_": (n_vectors,),
            "support_vectors_": vectors_shape,
            "dual_coef_": coefficients.dual.shape,
            "intercept_": np.shape(vars(self)["intercept_"]),
            "n_support_": (len(vars(self).get("classes_", [None])),),
            "_shift": (n_features,),
            "_coef": (len(coefficients.intercepts), n_features),
            "_tie_breaks": coefficients.counts.shape,
        } | dict.fromkeys(("_gamma", "_coef0", "_degree"), ())

    def _get_model(self) -> DecisionModel:
        return self._model_cache.get_model(self.__dict__, self._build_model)

    def _build_model(self) -> DecisionModel:
        attributes = vars(self)
        coefficients = Coefficients(
            to_dense(attributes["dual_coef_"]),
            np.asarray(attributes["intercept_"], np.float64).reshape(-1),
            np.asarray(attributes["n_support_"]),
        )
        vectors = attributes["support_vectors_"]
        model: DecisionModel
        if self._kernel not in BUILTIN_KERNEL_NAMES:
            model = SuppliedKernelModel(coefficients)
        elif vectors.shape != (coefficients.dual.shape[1], self.n_features_in_):
            raise ValueError("The model's support vectors, coefficients and features do not agree.")
        elif _is_linear(self._kernel):
            weights = self._coef
            if weights is not None and self._coef_checksum != compute_checksum(
                coefficients, vectors
            ):
                weights = None
            model = LinearKernelModel(coefficients, vectors, self._shift, weights)
        else:
            model = KernelModel(coefficients, vectors, self._get_built_in_kernel())
        if self._tie_breaks is not None:  # LIBSVM breaks ties in its own class order
            model.tie_breaks = self._tie_breaks
        return model

    def _prepare_queries(self, X: Any) -> Matrix:
        """Validate X, and convert it to the input of the prediction model."""
        self._require_fitted()
        if callable(self._kernel):
            if not len(self.support_):
                return np.empty((custom_kernels.count_rows(X), 0))
            return custom_kernels.call_kernel(self._kernel, X, self._support_rows)
        X = self._check_features(X, reset=False)
        return X[:, self.support_] if self._kernel == "precomputed" else X

    def _compute_decision_values(self, X: Any) -> Array:
        queries = self._prepare_queries(X)
        return self._get_model().compute_decision_values(queries, self._make_executor())

    def _predict_class_indices(self, X: Any) -> Array:
        queries = self._prepare_queries(X)
        return self._get_model().predict_class_indices(queries, self._make_executor())

    @property
    def coef_(self) -> Matrix:
        """The weight of each feature, one row per class pair. Only with ``kernel="linear"``."""
        if not _is_linear(vars(self).get("_kernel", self.kernel)):
            raise AttributeError("coef_ is only available when using a linear kernel")
        self._require_fitted()
        weights = getattr(self._get_model(), "weights")  # noqa: B009
        weights = weights.sorted_indices() if sparse.issparse(weights) else weights.view()
        (weights.data if sparse.issparse(weights) else weights).flags.writeable = False
        return weights

    @property
    def _dual_coef_(self) -> Matrix:
        """`dual_coef_` with LIBSVM's signs. GraKeL reads this private scikit-learn attribute."""
        return -self.dual_coef_ if len(self.n_support_) == 2 else self.dual_coef_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        if self.kernel in BUILTIN_KERNEL_NAMES:
            metric = Kernel.from_name(self.kernel).definition.metric
            tags.input_tags.positive_only = not metric.allows_negatives
        return tags


def _is_linear(kernel: Any) -> bool:
    return kernel in BUILTIN_KERNEL_NAMES and Kernel.from_name(kernel).definition.is_linear
