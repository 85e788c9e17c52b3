"""SVR and NuSVR."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.training.context import BinaryModel, KernelFit
from widemargin.engine.training.formulations import (
    EpsilonRegression,
    NuRegression,
    RegressionFormulation,
)
from widemargin.estimators.dispatch import support_dask_input
from widemargin.estimators.docstrings import document_kernel_estimator
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.parameters import POSITIVE, RULES
from widemargin.estimators.score_mixins import RegressorMixin
from widemargin.estimators.validation import check_targets


class KernelRegressor(RegressorMixin, KernelEstimator):
    @support_dask_input
    def predict(self, X: Any) -> Array:
        """The predicted value of each row, in float64."""
        return self._compute_decision_values(X)[0]


class ExactRegressor(KernelRegressor):
    C: float

    @abc.abstractmethod
    def _make_formulation(self) -> RegressionFormulation: ...

    def _solve_problem(
        self, X: Any, y: Any, weights: Array, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        y = check_targets(self, y, len(weights))
        return self._make_formulation().fit(self._make_session(X, monitor), y, weights, previous)


@document_kernel_estimator
class SVR(ExactRegressor):
    """Support vector regression: errors within a tube of half-width `epsilon` have zero loss."""

    epsilon: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
        warm_start: bool = False,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_formulation(self) -> RegressionFormulation:
        return EpsilonRegression(float(self.C), float(self.epsilon))


@document_kernel_estimator
class NuSVR(ExactRegressor):
    """Support vector regression in which `nu` bounds the fraction of rows outside the tube.

    After a fit, ``epsilon_`` is the half-width of the fitted tube.
    """

    _parameter_rules = RULES | {"C": POSITIVE}  # the multipliers sum to a multiple of C

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
        warm_start: bool = False,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_formulation(self) -> RegressionFormulation:
        return NuRegression(float(self.C), float(self.nu))

    def _store_solution(self, X: Any, fit: KernelFit) -> None:
        super()._store_solution(X, fit)
        self.epsilon_ = fit.binary_models[0].epsilon
