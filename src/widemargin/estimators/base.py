"""The base class of all estimators: rollback of a failed fit, parameter checks and warnings."""

import abc
import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, InconsistentVersionWarning
from sklearn.utils.validation import check_is_fitted

from widemargin import public
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor, resolve_thread_count
from widemargin.estimators.dispatch import materialize_inputs
from widemargin.estimators.parameters import RULES, ParameterRule, check_parameters

_SUPPRESSED_STATUSES: contextvars.ContextVar[tuple[SolverStatus, ...]] = contextvars.ContextVar(
    "suppressed_statuses", default=()
)

# The parameters that define the optimization problem, besides the kernel parameters.
_OBJECTIVE_PARAMETERS: tuple[str, ...] = "C", "nu", "epsilon", "loss", "penalty", "multi_class"
_OBJECTIVE_PARAMETERS += "fit_intercept", "intercept_scaling"


@contextlib.contextmanager
def suppress_fit_warnings(*statuses: SolverStatus) -> Iterator[None]:
    """Suppress ScalingWarning, the warning of a raised nu, and the ConvergenceWarning of `statuses`
    (by default, all) in this thread. An estimator uses this for its inner fits."""
    token = _SUPPRESSED_STATUSES.set(_SUPPRESSED_STATUSES.get() + (statuses or tuple(SolverStatus)))
    try:
        yield
    finally:
        _SUPPRESSED_STATUSES.reset(token)


def are_fit_warnings_suppressed() -> bool:
    return bool(_SUPPRESSED_STATUSES.get())


class PickleVersionWarning(InconsistentVersionWarning):
    """A subclass, so that filters for scikit-learn's InconsistentVersionWarning apply."""

    def __str__(self) -> str:
        return (
            f"This {self.estimator_name} was pickled by widemargin {self.original_sklearn_version}"
            f", and may fail or predict incorrectly in {self.current_sklearn_version}. Files from "
            "widemargin.save open in every later version."
        )


class Estimator(BaseEstimator, abc.ABC):
    _parameter_rules: ClassVar[Mapping[str, ParameterRule]] = RULES
    _fitted_attribute: ClassVar[str] = "intercept_"
    _private_state: ClassVar[tuple[str, ...]] = ()

    tol: float
    max_iter: int
    max_time: float | None
    n_jobs: int | None
    verbose: bool | int
    n_features_in_: int

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unchanged, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. If the fit fails or is interrupted, the previous fit is preserved.

        Parameters
        ----------
        X : array, DataFrame or sparse matrix of shape (n_samples, n_features)
            With ``kernel="precomputed"``, the kernel matrix of shape (n_samples, n_samples).
        y : array of shape (n_samples,)
            Class labels or regression targets.
        sample_weight : array of shape (n_samples,), optional
            A row of weight k counts as k copies; a row of weight 0 is excluded.
        """
        return self._fit_with_rollback(X, y, sample_weight)

    def _fit_with_rollback(self, X: Any, y: Any, sample_weight: Any, **fit_params: Any) -> Self:
        name = type(self).__name__
        previous_state, defaults = dict(vars(self)), type(self).__init__.__kwdefaults__ or {}
        # Checking the defaults too would take a few percent of a small fit.
        non_defaults = {
            key: value
            for key, value in previous_state.items()
            if value is not defaults.get(key, ...)
        }
        check_parameters(name, non_defaults, self._parameter_rules)
        try:
            with (
                FitMonitor(self.max_time, name if self.verbose else None) as monitor,
                materialize_inputs(self, X, y, sample_weight, *fit_params.values()) as inputs,
            ):
                X, y, weights, *param_values = inputs
                fit_params = dict(zip(fit_params, param_values, strict=True))
                status, gap = self._fit(X, y, weights, monitor, **fit_params)
        except BaseException:
            self.__dict__ = previous_state
            raise
        if status != SolverStatus.CONVERGED and status not in _SUPPRESSED_STATUSES.get():
            warnings.warn(
                self._format_convergence_warning(status, gap), ConvergenceWarning, stacklevel=3
            )
        return self

    @abc.abstractmethod
    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor
    ) -> tuple[SolverStatus, float]:
        """Set the fitted attributes, and return the solver's status and gap."""

    def _store_objective(self) -> None:
        """Record the solved problem for inspection, since `set_params` may change it later."""
        attributes = vars(self)
        self._objective = {
            name: attributes[name] for name in _OBJECTIVE_PARAMETERS if name in attributes
        }

    def get_fitted_state(self) -> dict[str, Any]:
        """Return the fitted attributes as plain data for `restore_fitted_state`."""
        self._require_fitted()
        self._check_state()
        return {name: value for name, value in vars(self).items() if self._is_fitted_name(name)}

    def restore_fitted_state(self, state: Mapping[str, Any]) -> None:
        """Set the attributes from `get_fitted_state`; raise ValueError if they are inconsistent."""
        if unknown_names := [name for name in state if not self._is_fitted_name(name)]:
            raise ValueError(f"{unknown_names} are not fitted attributes")
        self.__dict__.update(state)
        self._reset_model_cache()
        self._check_state()

    def _is_fitted_name(self, name: str) -> bool:
        is_public = name.endswith("_") and not name.startswith("_")
        is_derived = isinstance(getattr(type(self), name, None), property)
        return (is_public and not is_derived) or name in (*self._private_state, "_objective")

    def _reset_model_cache(self) -> None:
        """Discard any cached model, after the fitted attributes have been replaced."""

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the expected shape of each numeric attribute that prediction reads."""
        return {}

    def _check_state(self) -> None:
        check_parameters(type(self).__name__, attributes := vars(self), self._parameter_rules)
        for name, shape in self._get_expected_shapes().items():
            if (value := attributes.get(name, () if name.endswith("_") else None)) is None:
                continue
            _require_shape(name, value, shape)
            elements = np.asarray(value.data if sparse.issparse(value) else value)
            if not (elements.dtype.kind in "fiu" and np.isfinite(elements).all()):
                raise ValueError(f"The model's {name} must contain only finite numbers.")
        if (names := attributes.get("feature_names_in_")) is not None:
            _require_shape("feature_names_in_", names, (self.n_features_in_,))
        if (classes := attributes.get("classes_")) is not None:
            _require_shape("classes_", classes, np.unique(classes).shape)

    def _format_convergence_warning(self, status: SolverStatus, gap: float) -> str:
        gap_text = f"The gap reached is {gap:.2g}, and tol is {self.tol:g}."
        if status == SolverStatus.PRECISION:
            return (
                f"Solver stopped at the limit of float64 precision. {gap_text} The likely cause is "
                "columns on very different scales, a huge C or degree, or a tiny tol: scale the "
                "data, or relax those settings."
            )
        name = "max_iter" if status == SolverStatus.MAX_ITER else "max_time"
        return (
            f"Solver terminated early ({name}={getattr(self, name)}).  Consider pre-processing "
            f"your data with StandardScaler or MinMaxScaler. {gap_text}"
        )

    def _require_fitted(self) -> None:
        if self._fitted_attribute not in vars(self):
            check_is_fitted(self, self._fitted_attribute)

    def _make_executor(self) -> Executor:
        return Executor(resolve_thread_count(self.n_jobs))

    def __copy__(self) -> Self:
        """Return a shallow copy that shares the cached model."""
        shallow_copy = object.__new__(type(self))
        shallow_copy.__dict__.update(vars(self))
        return shallow_copy

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached model, which is rebuilt from the fitted attributes."""
        state = super().__getstate__() | {"_widemargin_version": public.__version__}
        state.pop("_model_cache", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (version := self.__dict__.pop("_widemargin_version", "0.1")) != public.__version__:
            warning = PickleVersionWarning(
                estimator_name=type(self).__name__,
                current_sklearn_version=public.__version__,
                original_sklearn_version=version,
            )
            warnings.warn(warning, stacklevel=2)
        if self._fitted_attribute in state:
            self._upgrade_pickled_state()
            self._reset_model_cache()

    def _upgrade_pickled_state(self) -> None:
        """Add the fitted attributes that a pickle from version 0.2.0 can lack.

        That version omits some optional attributes from imported models and from models of file
        format 1. Model files have their own migrations.
        """
        for name in {"_shift", "_tie_breaks", "_decision_weights"} & {*self._private_state}:
            self.__dict__.setdefault(name, None)


def _require_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    if np.shape(value) != shape:
        raise ValueError(
            f"The model's attributes do not agree: {name} has shape {np.shape(value)}, but the "
            f"other attributes imply {shape}."
        )
