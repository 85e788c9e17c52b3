"""Model selection by cross-validation: first the kernel and hyperparameters, then the problem
configuration, and then the hyperparameters again on more rows."""

import abc
import math
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from widemargin.automatic.batch_losses import BatchLoss
from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.time_budget import INITIAL_ROWS, ROW_GROWTH_FACTOR
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor, read_clock
from widemargin.engine.training.gamma_heuristics import compute_central_gamma
from widemargin.estimators.base import Estimator, suppress_fit_warnings
from widemargin.tuning.search_base import BaseSearch, NoScoreError

# Other class weights, or another target transform, must lower the loss by this fraction. A few rare
# or large rows decide such a comparison, and on real tables smaller gains did not generalize.
MIN_RELATIVE_GAIN = 0.04
MAX_TUNING_ROWS = 30_000
# Fractions of the remaining time: for the first search, each alternative, and each refinement.
SEARCH_TIME_FRACTION, ALTERNATIVE_TIME_FRACTION, REFINEMENT_TIME_FRACTION = 0.4, 0.1, 0.3


class FixedParams(NamedTuple):
    """The user's hyperparameters. None and "auto" are left to the search."""

    kernel: str
    C: float | None
    gamma: float | str | None
    nu: float | None


class ProblemConfig(abc.ABC):
    """The class weights of a classification, or the target transform and epsilon of a regression.

    All configurations of one task are scored on the same scale, so that they can be compared.
    """

    # For a learned kernel, the best C on all rows divided by the best C on the first subset.
    full_data_C_factor: ClassVar[float] = 1.0
    can_extrapolate: ClassVar[bool] = False  # whether targets may lie outside the training range

    @property
    @abc.abstractmethod
    def key(self) -> Hashable:
        """Identifies the configuration among its alternatives."""

    @property
    def weighting_key(self) -> Hashable:
        """Equal for configurations that give the rows the same relative influence."""
        return self.key

    @abc.abstractmethod
    def build_search(self, **params: Any) -> BaseSearch: ...

    @abc.abstractmethod
    def build_estimator(self, params: dict[str, Any]) -> Estimator: ...

    @abc.abstractmethod
    def make_alternatives(self, score: float) -> list[Self]:
        """The configurations that differ from this one in one respect."""

    @abc.abstractmethod
    def make_least_squares_targets(self, rows: RowSample) -> Array:
        """The targets for kernel learning, with shape (rows, outputs)."""

    @abc.abstractmethod
    def make_batch_loss(self) -> BatchLoss:
        """A new loss on the errors in the least-squares targets."""

    @abc.abstractmethod
    def compute_row_losses(self, estimator: Any, rows: RowSample) -> Array:
        """`rows` must come from `transform_targets`."""

    def adapt_to_error(self, rms_error: float) -> Self:
        """A configuration that suits this typical error in the least-squares targets."""
        return self

    def transform_targets(self, rows: RowSample) -> RowSample:
        """The rows with the targets that the estimator is fitted to."""
        return rows


class Candidate(NamedTuple):
    config: Any
    params: dict[str, Any]
    score: float = -math.inf


class Tuner:
    def __init__(
        self, rows: RowSample, fixed_params: FixedParams, monitor: FitMonitor, seed: int
    ) -> None:
        self.rows, self.fixed_params, self.monitor, self.seed = rows, fixed_params, monitor, seed
        self.first_cv_results: dict[str, Any] | None = None
        self.remarks: list[Remark] = []
        self._scored_count, self._seconds_per_setting = 0, 0.0

    def select_candidate(self, config: ProblemConfig) -> Candidate:
        fixed, kernels = self.fixed_params, self.get_kernel_names()
        gamma = compute_central_gamma(Kernel.from_name(kernels[-1]), self.rows.X, self.rows.weights)
        params = {"kernel": kernels[-1], "C": fixed.C or 1.0}
        default = Candidate(
            config, params | {"gamma": gamma if fixed.gamma is None else fixed.gamma}
        )
        needs_gamma = fixed.gamma is None and kernels != ["linear"]
        if not needs_gamma and (fixed.C is not None or fixed.nu is not None):
            return default
        row_count = min(len(self.rows), INITIAL_ROWS)
        best = self.run_search(
            config, row_count, SEARCH_TIME_FRACTION, kernels, fixed.C, fixed.gamma
        )
        if best is None:
            self.remarks.append(Remark(RemarkKind.NOT_TUNED))
            return default
        best, row_count = self._refine_params(self.select_config(best, row_count), row_count)
        self.add_tuning_remark(row_count)
        return best._replace(params=default.params | best.params)

    def add_tuning_remark(self, row_count: int) -> None:
        self.remarks.append(
            Remark(RemarkKind.TUNED, setting_count=self._scored_count, row_count=row_count)
        )

    def get_kernel_names(self) -> list[str]:
        if self.fixed_params.kernel != "auto":
            return [self.fixed_params.kernel]
        if self.fixed_params.gamma is not None or self.fixed_params.nu is not None:
            return ["rbf"]
        X = self.rows.X
        is_text = not isinstance(X, np.ndarray) and X.shape[1] > 2 * X.shape[0]
        return ["linear"] if is_text else ["linear", "rbf"]  # text needs no nonlinear kernel

    def select_config(self, best: Candidate, row_count: int) -> Candidate:
        """Greedy search over the alternatives to the configuration of `best`."""
        tried_keys = {best.config.key}
        while untried := [
            config
            for config in best.config.make_alternatives(best.score)
            if config.key not in tried_keys
        ]:
            config = untried[0]
            tried_keys.add(config.key)
            candidate = self.run_local_search(
                best._replace(config=config), row_count, ALTERNATIVE_TIME_FRACTION, [1.0]
            )
            min_gain = MIN_RELATIVE_GAIN * (config.weighting_key != best.config.weighting_key)
            if candidate and candidate.score > best.score * (1 - min_gain):
                best = candidate
        return best

    def _refine_params(self, best: Candidate, row_count: int) -> tuple[Candidate, int]:
        """Repeat a local search on more rows while time allows."""
        while True:
            # The 9 settings near the best cost more than the average one. The cost is quadratic in
            # the row count.
            search_seconds = max(1e-6, 9 * 1.5 * self._seconds_per_setting)
            budget = max(0, REFINEMENT_TIME_FRACTION * self.monitor.get_remaining_seconds())
            affordable_count = row_count * math.sqrt(budget / search_seconds)
            next_count = int(
                min(
                    len(self.rows), MAX_TUNING_ROWS, ROW_GROWTH_FACTOR * row_count, affordable_count
                )
            )
            if next_count < 1.5 * row_count:
                return best, row_count
            time_fraction = 1.5 * REFINEMENT_TIME_FRACTION
            if not (
                refined := self.run_local_search(best, next_count, time_fraction, [1 / 2, 1, 2])
            ):
                return best, row_count
            best, row_count = refined, next_count

    def run_local_search(
        self, center: Candidate, row_count: int, time_fraction: float, gamma_factors: list[float]
    ) -> Candidate | None:
        params = center.params
        gammas: Any = self.fixed_params.gamma
        Cs = self.fixed_params.C or [params["C"] * factor for factor in (1 / 3, 1, 3)]
        if gammas is None and "gamma" in params:
            gammas = [params["gamma"] * factor for factor in gamma_factors]
        return self.run_search(
            center.config, row_count, time_fraction, [params["kernel"]], Cs, gammas
        )

    def run_search(
        self,
        config: ProblemConfig,
        row_count: int,
        time_fraction: float,
        kernels: list[str],
        Cs: Any,
        gammas: Any,
    ) -> Candidate | None:
        """None if no setting was scored, or if a search other than the first is incomplete."""
        sample, start_time = (
            config.transform_targets(self.rows.select_prefix(row_count)),
            read_clock(),
        )
        splits = [sample.add_duplicates_to_test(split) for split in sample.make_folds(self.seed)]
        remaining_seconds = self.monitor.get_remaining_seconds()
        if not splits or remaining_seconds <= 0:
            return None
        search = config.build_search(kernels=kernels, Cs=Cs, gammas=gammas, cv=splits, refit=False)
        max_time = None if remaining_seconds == math.inf else time_fraction * remaining_seconds
        search.set_params(max_time=max_time)
        try:
            with suppress_fit_warnings():
                search.fit(sample.X, sample.y, sample.weights)
        except NoScoreError:
            return None
        scores = search.cv_results_["mean_test_score"]
        if self.first_cv_results and np.isnan(scores).any():
            return None
        self.first_cv_results = self.first_cv_results or search.cv_results_
        self._scored_count += int(np.isfinite(scores).sum())
        self._seconds_per_setting = (read_clock() - start_time) / len(scores)
        return Candidate(config, search.best_params_, search.best_score_)
