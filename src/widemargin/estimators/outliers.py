"""OneClassSVM."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.training.context import BinaryModel, KernelFit
from widemargin.engine.training.nu import OneClass
from widemargin.estimators.dispatch import support_dask_input
from widemargin.estimators.docstrings import document_kernel_estimator
from widemargin.estimators.fitted_nu import FittedNuEstimator


@document_kernel_estimator
class OneClassSVM(OutlierMixin, FittedNuEstimator):
    """Outlier detection: a boundary that excludes at most a fraction `nu` of the training rows.

    After a fit, ``nu_`` is the value that the model was solved for. It exceeds `nu`, with a
    warning, if `nu` is too small for a margin between the rows and the origin.
    """

    _dual_coef_sums_to_zero = False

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

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the boundary to X. `y` is ignored; a row of weight k counts as k copies."""
        return super().fit(X, y, sample_weight)

    def _solve_problem(
        self, X: Any, y: Any, weights: Array, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        session, labels = self._make_session(X, monitor), np.ones(len(weights))
        formulation = OneClass(float(self.nu))
        fit = formulation.fit(session, labels, weights, previous)
        self.nu_ = formulation.compute_fitted_nu(fit.binary_models[0], float(weights.sum()))
        return fit

    @property
    def offset_(self) -> Array:
        """The score at the boundary."""
        self._require_fitted()
        return -self.intercept_

    @support_dask_input
    def decision_function(self, X: Any) -> Array:
        """Signed distance from the boundary: negative for outliers."""
        return self._compute_decision_values(X)[0]

    @support_dask_input
    def score_samples(self, X: Any) -> Array:
        """The decision function before `offset_` is subtracted: lower is more anomalous."""
        return self.decision_function(X) + self.offset_

    @support_dask_input
    def predict(self, X: Any) -> Array:
        """+1 for inliers and -1 for outliers."""
        return 2 * self._predict_class_indices(X) - 1
