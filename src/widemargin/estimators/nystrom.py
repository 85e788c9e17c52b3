"""NystromSVC and NystromSVR."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES
from widemargin.engine.linear.solvers.run import LinearSettings
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.training import nystrom
from widemargin.engine.training.context import BinaryModel, KernelFit
from widemargin.engine.training.nystrom import NystromContext
from widemargin.estimators import docstrings, parameters
from widemargin.estimators.classifiers import PairwiseClassifier
from widemargin.estimators.regressors import KernelRegressor
from widemargin.estimators.validation import check_targets

# Three float64 matrices with this many rows and columns take 60 GB.
MAX_COMPONENTS = 50_000

_RULES = parameters.RULES | {
    "C": parameters.POSITIVE,
    "kernel": parameters.make_choice_rule(*BUILTIN_KERNEL_NAMES),
    "max_iter": parameters.COUNT,
    "n_components": parameters.make_integer_rule(
        f"an integer from 1 to {MAX_COMPONENTS:,}", lambda value: 1 <= value <= MAX_COMPONENTS
    ),
}
_PARAMETERS = {
    "n_components": """int
        The number of landmarks, at least one per class. More landmarks approximate the exact
        model better. Time is linear in n_components, and memory is 24 * n_components**2 bytes.""",
    "kernel": f"""{{{docstrings.KERNEL_NAMES}}}
        The kernel to approximate.""",
    "loss": docstrings.LINEAR_PARAMETERS["loss"] + " The squared losses are several times faster.",
    "tol": """float
        The largest relative duality gap that is accepted, for the problem on the landmarks.""",
    "cache_size": """float
        The size of the feature cache in megabytes. Features that do not fit are recomputed.""",
    "max_iter": docstrings.LINEAR_PARAMETERS["max_iter"],
    "random_state": """int, RandomState or None
        Seeds the choice of landmarks, and any folds. None is a fixed seed.""",
}
_ATTRIBUTES = """
landmarks_ : array or CSR matrix of shape (n_components, n_features)
    The basis vectors of the model; ``support_vectors_`` is an alias. ``dual_coef_``,
    ``intercept_`` and ``n_support_`` are as in the exact estimators.
support_ : array of shape (n_components,)
    For each landmark, the index of a nearby training row.
dual_gap_ : float
    The objective is at most this fraction above its minimum over these landmarks. The gap does
    not bound the distance to the exact model.
"""


def _document_nystrom_estimator(cls: Any) -> Any:
    return docstrings.append_docstring_sections(cls, _ATTRIBUTES, **_PARAMETERS)


def _fit_on_landmarks(
    model: "NystromSVC | NystromSVR", X: Matrix, task: nystrom.NystromTask, monitor: FitMonitor
) -> KernelFit:
    kernel = model._get_built_in_kernel()
    model._shift = nystrom.compute_model_shift(X, kernel)
    session = NystromContext(
        X,
        kernel,
        max(int(model.n_components), int(task.groups.max()) + 1),
        model.loss.startswith("squared"),
        LinearSettings(float(model.tol), model.max_iter, monitor),
        model._make_executor(),
        model.cache_size * 2.0**20,
        np.random.default_rng(parameters.resolve_seed(model.random_state)),
        model._shift,
    )
    return nystrom.fit_on_landmarks(session, task)


def _get_landmarks(model: "NystromSVC | NystromSVR") -> Matrix:
    model._require_fitted()
    return model.support_vectors_


@_document_nystrom_estimator
class NystromSVC(PairwiseClassifier):
    """An approximate kernel classifier, whose fit time is linear in the number of rows.

    The model is the optimal weighted sum of kernel values over `n_components` landmarks, which are
    placed near the class boundaries. X may be a memory-mapped array, and is read in batches.
    """

    _parameter_rules = _RULES | {"loss": parameters.make_choice_rule("hinge", "squared_hinge")}
    _gap_attribute = "dual_gap_"
    landmarks_ = property(_get_landmarks)

    n_components: int
    C: float
    loss: str

    def __init__(
        self,
        *,
        n_components: int = 1000,
        C: float = 1.0,
        kernel: str = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        loss: str = "squared_hinge",
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = 1000,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _solve_problem(
        self, X: Any, y: Any, weights: Array, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        rows = self._prepare_labeled_rows(y, weights)
        task = nystrom.NystromClassification(
            rows.labels, len(rows.classes), self.C * rows.weights, rows.calibration
        )
        return _fit_on_landmarks(self, X, task, monitor)


@_document_nystrom_estimator
class NystromSVR(KernelRegressor):
    """An approximate kernel regressor, whose fit time is linear in the number of rows.

    The model is the optimal weighted sum of kernel values over `n_components` landmarks, which are
    placed where errors are large. X may be a memory-mapped array, and is read in batches.
    """

    _parameter_rules = _RULES | {
        "loss": parameters.make_choice_rule("epsilon_insensitive", "squared_epsilon_insensitive")
    }
    _gap_attribute = "dual_gap_"
    landmarks_ = property(_get_landmarks)

    n_components: int
    C: float
    loss: str
    epsilon: float
    random_state: Any

    def __init__(
        self,
        *,
        n_components: int = 1000,
        C: float = 1.0,
        epsilon: float = 0.1,
        kernel: str = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        loss: str = "squared_epsilon_insensitive",
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = 1000,
        random_state: Any = None,
        n_jobs: int | None = None,
        max_time: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _solve_problem(
        self, X: Any, y: Any, weights: Array, previous: Sequence[BinaryModel], monitor: FitMonitor
    ) -> KernelFit:
        y = check_targets(self, y, len(weights))
        task = nystrom.NystromRegression(y, self.C * weights, float(self.epsilon))
        return _fit_on_landmarks(self, X, task, monitor)
