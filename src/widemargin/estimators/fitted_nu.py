"""The attribute `nu_` of the estimators that raise a `nu` that is too small for a margin."""

import itertools
import math
import warnings
from typing import Any

import numpy as np

from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.estimators.base import are_fit_warnings_suppressed
from widemargin.estimators.kernel_base import KernelEstimator


class FittedNuEstimator(KernelEstimator):
    """Subclasses set `nu_`: an array with one item per class pair, or a float without classes."""

    nu: float
    nu_: Any

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, monitor: FitMonitor
    ) -> tuple[SolverStatus, float]:
        result = super()._fit(X, y, sample_weight, monitor)
        if not are_fit_warnings_suppressed() and (message := format_raised_nu_message(self)):
            warnings.warn(f"{message}; see nu_.", UserWarning, stacklevel=4)
        return result

    def _get_nu_shape(self) -> tuple[int, ...]:
        return np.shape(vars(self)["intercept_"]) if "classes_" in vars(self) else ()

    def _upgrade_pickled_state(self) -> None:
        super()._upgrade_pickled_state()
        if "nu_" not in (attributes := vars(self)):
            nu = attributes.get("_objective", attributes)["nu"]
            self.nu_ = make_constant_nu(nu, len(attributes.get("classes_", ())))

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        return super()._get_expected_shapes() | {"nu_": self._get_nu_shape()}


def make_constant_nu(nu: float, class_count: int) -> Any:
    """Return the `nu_` of a model whose `nu` was not raised, such as an imported model."""
    return np.full(math.comb(class_count, 2), float(nu)) if class_count > 1 else float(nu)


def format_raised_nu_message(estimator: Any) -> str | None:
    """Describe how the last fit raised `nu`; return None if it did not."""
    if not isinstance(estimator, FittedNuEstimator):
        return None
    fitted_nus = np.atleast_1d(estimator.nu_)
    if not (raised_count := np.count_nonzero(fitted_nus > estimator.nu)):
        return None
    prefix = f"nu={estimator.nu:g} is too small for a margin"
    if len(fitted_nus) == 1:
        return f"{prefix}, and was raised to {fitted_nus[0]:.3g}"
    pairs = list(itertools.combinations(vars(estimator)["classes_"].tolist(), 2))
    first, second = pairs[fitted_nus.argmax()]
    return (
        f"{prefix} in {raised_count} of {len(fitted_nus)} class pairs, and was raised there, "
        f"at most to {fitted_nus.max():.3g} for classes {first!r} and {second!r}"
    )
