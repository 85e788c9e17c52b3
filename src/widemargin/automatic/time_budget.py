"""Fitting a model to as many rows as a timeout allows."""

import math
from typing import Any, NamedTuple

from sklearn.base import clone

from widemargin.automatic.sampling import RowSample
from widemargin.engine.runtime.fit_monitor import read_clock
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.estimators.base import Estimator, suppress_fit_warnings
from widemargin.estimators.linear_base import LinearEstimator

# The first fit uses this many rows. The row count grows by this factor while time allows.
INITIAL_ROWS, ROW_GROWTH_FACTOR = 3000, 3
# Fit time grows as a power of the row count. The exponent is lowest for a very local kernel.
TIME_EXPONENT_BOUNDS = 1.3, 2.0
# Shorter fits are too noisy to estimate that exponent from.
MIN_MEASURABLE_SECONDS = 0.2
# A fit is planned to take this fraction of the remaining time, since one that times out is lost.
PLANNED_TIME_FRACTION = 0.8


class TimedFit(NamedTuple):
    estimator: Any
    n_rows: int  # the length of the sample's prefix that was fitted
    seconds: float


def fit_with_timeout(model: Estimator, rows: RowSample, timeout: float) -> TimedFit | None:
    """None if `timeout` expires. A fit of at most INITIAL_ROWS rows ignores the timeout."""
    max_time = None if len(rows) <= INITIAL_ROWS or timeout == math.inf else max(timeout, 1e-3)
    fitted, start_time = clone(model).set_params(max_time=max_time), read_clock()
    with suppress_fit_warnings(SolverStatus.MAX_TIME):
        fitted.fit(rows.X, rows.y, rows.weights)
    if max_time is not None and read_clock() - start_time >= max_time:
        return None
    return TimedFit(fitted.set_params(max_time=None), len(rows), read_clock() - start_time)


def fit_largest_prefix(model: Estimator, rows: RowSample, timeout: float) -> TimedFit:
    """Fit growing prefixes of `rows`, and return the largest fit that finishes in `timeout`."""
    deadline, total_count = read_clock() + timeout, len(rows)
    is_full_fit_likely = isinstance(model, LinearEstimator) or timeout == math.inf
    if is_full_fit_likely and (full_fit := fit_with_timeout(model, rows, 0.7 * timeout)):
        return full_fit
    best = fit_with_timeout(model, rows.select_prefix(INITIAL_ROWS), math.inf)
    assert best is not None
    exponent = TIME_EXPONENT_BOUNDS[1]
    while (fitted_count := best.n_rows) < total_count:
        planned_seconds = max(0.0, PLANNED_TIME_FRACTION * (deadline - read_clock()))
        affordable_count = fitted_count * (planned_seconds / max(best.seconds, 1e-6)) ** (
            1 / exponent
        )
        grown_count = ROW_GROWTH_FACTOR * fitted_count
        is_last_fit = affordable_count < 2 * grown_count
        row_count = int(min(total_count, affordable_count if is_last_fit else grown_count))
        if row_count <= 1.1 * fitted_count and row_count < total_count:
            break
        if not (
            larger := fit_with_timeout(
                model, rows.select_prefix(row_count), deadline - read_clock()
            )
        ):
            break
        best, exponent = larger, _estimate_time_exponent(best, larger)
    return best


def _estimate_time_exponent(smaller: TimedFit, larger: TimedFit) -> float:
    """The upper bound, if either fit is too short to measure."""
    lower, upper = TIME_EXPONENT_BOUNDS
    is_too_short = min(smaller.seconds, larger.seconds) < MIN_MEASURABLE_SECONDS
    if is_too_short or smaller.n_rows == larger.n_rows:
        return upper
    exponent = math.log(larger.seconds / smaller.seconds, larger.n_rows / smaller.n_rows)
    return min(max(exponent, lower), upper)
