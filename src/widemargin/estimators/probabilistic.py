"""The methods that `probability=True` adds to a classifier."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from widemargin.engine.models.probability import Sigmoids
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.training.calibration import Calibration, assign_folds
from widemargin.estimators.dispatch import support_dask_input
from widemargin.estimators.parameters import resolve_seed


def _check_probability_enabled(estimator: "Probabilistic") -> bool:
    if not estimator._is_probability_enabled():
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class Probabilistic(abc.ABC):
    """`probA_` and `probB_` are the negated slopes and offsets, as in LIBSVM. For a binary kernel
    model they refer to the first class, as in scikit-learn."""

    _is_pairwise: ClassVar[bool]

    probability: bool | str = False
    random_state: Any
    classes_: Array
    probA_: Array
    probB_: Array
    _decision_weights: Array | None

    @abc.abstractmethod
    def _require_fitted(self) -> None: ...

    @abc.abstractmethod
    def _iterate_decision_values(self, X: Any) -> Iterable[Array]: ...

    def _is_probability_enabled(self) -> bool:
        return bool(self.probability) and self.probability != "deprecated"

    def _is_calibrated(self) -> bool:
        return self._is_probability_enabled() and len(vars(self).get("probA_", ())) > 0

    def _plan_calibration(
        self, labels: Array, weights: Array, class_weights: Array
    ) -> Calibration | None:
        if not self._is_probability_enabled():
            return None
        weights = weights * (class_weights > 0)[labels]
        folds = assign_folds(labels, weights, resolve_seed(self.random_state))
        return Calibration(folds, weights, class_weights[labels])

    def _get_offset_sign(self) -> int:
        return 1 if self._is_pairwise and len(self.classes_) == 2 else -1

    def _store_sigmoids(self, slopes: Any, offsets: Any, decision_weights: Array | None) -> None:
        self.probA_ = -np.array(slopes, np.float64)
        self.probB_ = self._get_offset_sign() * np.array(offsets, np.float64)
        self._decision_weights = decision_weights if len(slopes) else None

    def _get_sigmoids(self) -> Sigmoids:
        slopes, offsets = -self.probA_, self._get_offset_sign() * self.probB_
        weights = self._decision_weights
        weights = weights if weights is not None and np.ptp(weights) else None
        return Sigmoids(slopes, offsets, len(self.classes_), not self._is_pairwise, weights)

    def _get_sigmoid_shapes(self, n_outputs: int) -> dict[str, tuple[int, ...]]:
        shape = (n_outputs if len(vars(self).get("probA_", ())) else 0,)
        shapes: dict[str, tuple[int, ...]] = {"probA_": shape, "probB_": shape}
        if shape != (0,) and self._decision_weights is not None:
            shapes["_decision_weights"] = (len(self.classes_),)
        return shapes

    def _predict_calibrated_labels(self, X: Any) -> Array:
        decisions = map(
            self._get_sigmoids().predict_class_indices, self._iterate_decision_values(X)
        )
        return self.classes_[np.concatenate(list(decisions))]

    @available_if(_check_probability_enabled)
    @support_dask_input
    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, of shape (n_samples, n_classes)."""
        self._require_fitted()
        if not self._is_calibrated():
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return np.vstack(
            list(map(self._get_sigmoids().compute_probabilities, self._iterate_decision_values(X)))
        )

    @available_if(_check_probability_enabled)
    @support_dask_input
    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of ``predict_proba``."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))
