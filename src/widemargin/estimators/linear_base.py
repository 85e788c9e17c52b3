"""The base class of the linear estimators: the intercept, warm starts and scores."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.linear.problems.losses import Loss
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, NO_INTERCEPT
from widemargin.engine.linear.solvers.run import LinearSettings
from widemargin.engine.linear.solvers.selection import LinearFit, LinearStart
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.training.linear import LinearTrainer, ObjectiveBounds, build_checked_design
from widemargin.estimators import parameters
from widemargin.estimators.base import Estimator
from widemargin.estimators.validation import check_features

LINEAR_RULES = parameters.RULES | {
    "C": parameters.POSITIVE,
    "dual": parameters.BOOLEAN | parameters.make_choice_rule("auto"),
    "fit_intercept": parameters.BOOLEAN,
    "intercept_scaling": parameters.NONE | parameters.POSITIVE,
    "max_iter": parameters.COUNT,
    "multi_class": parameters.make_choice_rule("ovr", "crammer_singer"),
    "penalty": parameters.make_choice_rule("l1", "l2"),
}


class _FeatureCountFromCoef:
    """Derives `n_features_in_` from a `coef_` that the user assigned without a fit."""

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        return self if estimator is None else np.shape(estimator.coef_)[-1]


class LinearEstimator(Estimator):
    n_features_in_: Any = _FeatureCountFromCoef()

    C: float
    loss: str
    dual: bool | str
    fit_intercept: bool
    intercept_scaling: float | None
    warm_start: bool
    coef_: Matrix
    intercept_: Any

    @property
    def _is_l1(self) -> bool:
        return False

    @abc.abstractmethod
    def _make_fitted_losses(self, y: Array, weights: Array) -> list[Callable[[], Loss]]:
        """Return the fitted model's loss factories for the validated targets `y`."""

    def _solve_from_fitted_weights(
        self, X: Matrix, y: Array, weights: Array
    ) -> tuple[Array, list[ObjectiveBounds]]:
        """Return the optimal multipliers for X and y, and bounds on each problem's objective."""
        losses, fitted_weights = self._make_fitted_losses(y, weights), self._stack_weights()
        if losses[0]().n_outputs == 2:  # only the difference of the two classes was kept
            fitted_weights = np.vstack([-fitted_weights, fitted_weights]) / 2
        return self._make_session(X, FitMonitor()).evaluate_optimality(losses, fitted_weights)

    def _get_weight_vectors(self) -> Matrix:
        coef = self.coef_
        return coef if sparse.issparse(coef) else np.atleast_2d(np.asarray(coef, np.float64))

    def _stack_weights(self) -> Array:
        coef = to_dense(self._get_weight_vectors())
        return np.c_[coef, np.broadcast_to(self.intercept_, len(coef))]

    def _make_session(self, X: Matrix, monitor: FitMonitor) -> LinearTrainer:
        constant = get_intercept_constant(self.fit_intercept, self.intercept_scaling)
        settings = LinearSettings(float(self.tol), self.max_iter, monitor)
        design = build_checked_design(
            X, constant == FREE_INTERCEPT, executor := self._make_executor()
        )
        return LinearTrainer(design, constant, self._is_l1, settings, executor)

    def _get_warm_start(self, n_outputs: int, n_features: int) -> LinearStart | None:
        """Return the last fit as a starting point, if `warm_start` is set and the shapes match."""
        if not self.warm_start or "coef_" not in vars(self):
            return None
        if (weights := self._stack_weights()).shape != (n_outputs, n_features + 1):
            return None
        multipliers = getattr(self, "_multipliers", None)
        if multipliers is not None and len(multipliers) != n_outputs:
            multipliers = None
        return LinearStart(weights, multipliers)

    def _store_solution(self, fit: LinearFit, weights: Array) -> tuple[SolverStatus, float]:
        self.coef_ = np.asfortranarray(weights[..., :-1])  # avoids a copy per sparse product
        self.intercept_ = np.atleast_1d(weights[..., -1]).copy() if self.fit_intercept else 0.0
        self._multipliers = fit.multipliers if self.warm_start else None
        self.dual_gap_, self.n_iter_ = fit.gap, fit.rounds
        self._store_objective()
        return fit.status, fit.gap

    def _check_combination(self, penalty: str, needs_dual: bool, needs_primal: bool) -> None:
        """Reject the combinations that scikit-learn rejects, although `dual` has no effect."""
        is_dual_invalid = self.dual != "auto" and (needs_primal if self.dual else needs_dual)
        if is_dual_invalid or (needs_dual and needs_primal):
            raise ValueError(
                f"Unsupported set of arguments: penalty='{penalty}' and loss='{self.loss}' are "
                f"not supported with dual={self.dual}. An L1 penalty needs the squared hinge "
                "loss; leave dual at 'auto'."
            )

    def _compute_scores(self, X: Any) -> Array:
        self._require_fitted()
        coef = (np.asarray(self.coef_) if isinstance(self.coef_, list) else self.coef_).T
        X = check_features(self, X, reset=False, canonical=False)
        if not isinstance(X, np.ndarray) or sparse.issparse(coef):
            scores = X @ coef
            scores = scores.toarray() if sparse.issparse(scores) else scores
        elif X.dtype == np.float64:
            scores = X @ coef
        else:
            row_batches = make_batches(
                len(X), (1 << 17) // X.shape[1]
            )  # limits the float64 copy to 1 MB
            scores = np.concatenate([X[batch] @ coef for batch in row_batches])
        scores = scores.astype(np.float64, copy=False)
        scores += self.intercept_
        return scores

    def _compute_decision_values(self, X: Any) -> Array:
        return np.atleast_2d(self._compute_scores(X).T)

    def _get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        n_outputs = self._get_weight_vectors().shape[0]
        intercept_shape = (n_outputs,) if np.ndim(self.intercept_) else ()
        return {"coef_": (self.n_features_in_,), "intercept_": intercept_shape}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def get_intercept_constant(fit_intercept: bool, intercept_scaling: float | None) -> float:
    if not fit_intercept:
        return NO_INTERCEPT
    return FREE_INTERCEPT if intercept_scaling is None else float(intercept_scaling)
