"""SVCCV and SVRCV."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from widemargin.engine.runtime.arrays import Array
from widemargin.estimators import parameters, validation
from widemargin.estimators.classifiers import SVC
from widemargin.estimators.docstrings import append_docstring_sections
from widemargin.estimators.regressors import SVR
from widemargin.tuning.search_base import BaseSearch

_PARAMETERS = {
    "Cs": """list of float or None
        None searches outward from a value derived from the data.""",
    "gammas": """list of float, "scale" or "auto", or None
        None searches outward from a value derived from the kernel and the data.""",
    "epsilons": """list of float or None
        None is a tenth of the standard deviation of y.""",
    "kernels": """str or list of str
        Any of the built-in kernels.""",
    "cv": """int, splitter or iterable of (train, test)
        As in GridSearchCV.""",
    "scoring": """str, callable or None
        As in GridSearchCV; None is accuracy or R^2. Sample weights are passed if accepted.""",
    "refit": """bool
        Whether to fit the best setting on all rows.""",
    "max_time": """float or None
        The time limit in seconds for the search and the refit. Unfinished settings score NaN.""",
}
_ATTRIBUTES = """
best_params_ : dict
best_score_ : float
best_estimator_ : SVC or SVR
cv_results_ : dict
    "params", "param_*", "split*_test_score", "mean_test_score", "std_test_score" and
    "rank_test_score", with one item per setting.
"""


def _document_search(cls: Any) -> Any:
    return append_docstring_sections(cls, _ATTRIBUTES, **_PARAMETERS)


@_document_search
class SVCCV(ClassifierMixin, BaseSearch):
    """`SVC` with C, gamma and the kernel chosen by exact cross-validation."""

    score = BaseSearch.score

    class_weight: dict[Any, float] | str | None
    probability: bool

    def __init__(
        self,
        *,
        Cs: Any = None,
        gammas: Any = None,
        kernels: Any = "rbf",
        cv: Any = 5,
        scoring: str | Callable[..., float] | None = None,
        refit: bool = True,
        degree: int = 3,
        coef0: float = 0.0,
        class_weight: dict[Any, float] | str | None = None,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool | int = False,
        random_state: Any = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_estimator(self, **params: Any) -> SVC:
        return SVC(
            **self._get_shared_params("class_weight", "probability", "random_state") | params
        )

    def _make_fold_estimator(self) -> SVC:
        return self._make_estimator(probability=False)  # the folds are not calibrated

    def _encode_targets(self, y: Any, n_rows: int) -> tuple[Array, Array]:
        self.classes_, class_indices = validation.check_labels(self, y, n_rows)
        return self.classes_[class_indices], class_indices

    def _compute_training_weights(self, targets: Array, weights: Array) -> Array:
        error_prefix = "A training fold is unusable"
        class_factors = validation.compute_class_weights(
            self.class_weight, self.classes_, targets, weights, error_prefix
        )
        return weights * class_factors[targets]

    def _compute_scale_and_epsilons(
        self, y: Array, weights: Array
    ) -> tuple[float, Sequence[float | None]]:
        return 1.0, [None]

    def decision_function(self, X: Any) -> Array:
        """The margins of ``best_estimator_``."""
        return self._get_best_estimator().decision_function(X)

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: Any) -> Array:
        """The probabilities of ``best_estimator_``; only with ``probability=True``."""
        return self._get_best_estimator().predict_proba(X)


@_document_search
class SVRCV(RegressorMixin, BaseSearch):
    """`SVR` with C, gamma, epsilon and the kernel chosen by exact cross-validation."""

    score = BaseSearch.score

    epsilons: Any

    def __init__(
        self,
        *,
        Cs: Any = None,
        gammas: Any = None,
        epsilons: Any = None,
        kernels: Any = "rbf",
        cv: Any = 5,
        scoring: str | Callable[..., float] | None = None,
        refit: bool = True,
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool | int = False,
        device: str = "cpu",
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _make_estimator(self, **params: Any) -> SVR:
        return SVR(**params, **self._get_shared_params())

    def _encode_targets(self, y: Any, n_rows: int) -> tuple[Array, Array]:
        y = validation.check_targets(self, y, n_rows)
        return y, y

    def _compute_training_weights(self, targets: Array, weights: Array) -> Array:
        return validation.check_weights(weights, len(weights))

    def _compute_scale_and_epsilons(
        self, y: Array, weights: Array
    ) -> tuple[float, Sequence[float | None]]:
        deviations = y - np.average(y, weights=weights)
        std = float(np.average(deviations**2, weights=weights)) ** 0.5 or 1.0
        epsilons = [std / 10] if self.epsilons is None else parameters.to_list(self.epsilons)
        return std, [float(epsilon) for epsilon in epsilons]
