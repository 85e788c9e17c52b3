"""A Nyström model on all the rows, for when the exact model had time for only a subset."""

from typing import Any

import numpy as np
from sklearn.base import clone

from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import TARGET_TEST_ROWS, RowSample
from widemargin.automatic.time_budget import TimedFit
from widemargin.engine.runtime.fit_monitor import read_clock
from widemargin.estimators.base import suppress_fit_warnings
from widemargin.estimators.classifiers import SVC
from widemargin.estimators.nystrom import NystromSVC, NystromSVR
from widemargin.estimators.regressors import SVR

INITIAL_LANDMARKS, MAX_LANDMARKS, LANDMARK_GROWTH_FACTOR = 128, 8192, 6
# Fit time grows about as this power of the landmark count.
TIME_EXPONENT = 1.25
# An automatic model needs only accuracy, which converges long before the duality gap does.
GAP_TOLERANCE = 0.05

NYSTROM_CLASSES: dict[type, Any] = {SVC: NystromSVC, SVR: NystromSVR}


def is_approximable(estimator: Any) -> bool:
    """A Nyström model is fitted on the local CPU, so any other `device` rules it out."""
    return type(estimator) in NYSTROM_CLASSES and str(estimator.device) == "cpu"


def select_exact_or_approximate(
    exact: TimedFit, rows: RowSample, timeout: float, seed: int
) -> tuple[TimedFit, Remark]:
    """Compare the two models on the last rows, which neither is fitted to."""
    train_count = len(rows) - min(TARGET_TEST_ROWS, (len(rows) - exact.n_rows) // 4)
    test, start_time = rows.select_rows(slice(train_count, None)), read_clock()
    class_weights = getattr(exact.estimator, "class_weight_", np.ones(1))[test.strata]
    test_data = test.X, test.y, test.weights * class_weights
    exact_score = exact.estimator.score(*test_data)
    nystrom_class = NYSTROM_CLASSES[type(exact.estimator)]
    accepted_names = nystrom_class().get_params()
    params = {
        name: value
        for name, value in exact.estimator.get_params().items()
        if name in accepted_names
    }
    model = nystrom_class(**params | {"tol": GAP_TOLERANCE, "max_iter": 1000, "random_state": seed})
    deadline = start_time + timeout - (read_clock() - start_time)  # reserve the time for scoring
    approximate = _fit_largest_model(model, rows.select_prefix(train_count), deadline)
    score = approximate.score(*test_data)
    comparison = {
        "estimator": nystrom_class.__name__,
        "landmark_count": approximate.n_components,
        "row_count": train_count,
        "score": score,
        "exact_row_count": exact.n_rows,
        "exact_score": exact_score,
    }
    if score > exact_score:
        remark = Remark(RemarkKind.APPROXIMATION_SELECTED, **comparison)
        return TimedFit(approximate, train_count, read_clock() - start_time), remark
    return exact, Remark(RemarkKind.APPROXIMATION_REJECTED, **comparison)


def _fit_largest_model(template: Any, rows: RowSample, deadline: float) -> Any:
    """Increase the landmark count until `deadline`. The first fit is kept even if it times out,
    since an unconverged model may still beat the exact one."""
    best, landmark_count = None, max(INITIAL_LANDMARKS, 2 * len(np.unique(rows.strata)))
    while best is None or landmark_count > 1.3 * best.n_components:
        start_time = read_clock()
        max_time = max(1e-3, deadline - start_time)
        model = clone(template).set_params(n_components=landmark_count, max_time=max_time)
        with suppress_fit_warnings():
            model.fit(rows.X, rows.y, rows.weights).set_params(max_time=None)
        if read_clock() >= deadline:
            return model if best is None else best
        max_growth = (0.75 * (deadline - read_clock()) / (read_clock() - start_time)) ** (
            1 / TIME_EXPONENT
        )
        growth = (
            max_growth if max_growth < LANDMARK_GROWTH_FACTOR * 2 else LANDMARK_GROWTH_FACTOR / 2
        )
        best = model
        landmark_count = int(min(landmark_count * growth, MAX_LANDMARKS, len(rows) // 10))
    return best
