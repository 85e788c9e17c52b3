"""Evaluating a search's candidates, locally or on a Dask cluster."""

import copy
import dataclasses
import functools
import itertools
import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from widemargin.engine.backends.cluster import Cluster, retry_on_worker_failure
from widemargin.engine.backends.device import Device
from widemargin.engine.backends.shard_sources import get_affinity_options, scatter_to_worker
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor, resolve_thread_count
from widemargin.engine.solvers.interface import Resources, Settings
from widemargin.engine.training.context import KernelFit
from widemargin.engine.training.cross_validation import (
    CrossValidator,
    PathSetting,
    Trial,
    WeightedSplit,
)
from widemargin.engine.training.one_vs_one import assemble_pair_models
from widemargin.estimators.custom_kernels import take_rows
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.tuning.adaptive_grid import Requests
from widemargin.tuning.results import SplitResults, get_candidate_params
from widemargin.tuning.scoring import (
    DecisionValueScorer,
    Scorer,
    call_scorer,
    make_precomputed_estimator,
)


@dataclasses.dataclass
class ValidationPlan:
    """The inputs of cross-validation other than X. A plan may be sent to Dask workers."""

    # Unfitted, with probability=False, but with the input's feature names and classes set.
    template: KernelEstimator
    classes: Array | None  # None for regression
    labels: Array  # y, encoded for the scorer
    targets: Array  # y, encoded for the solver
    splits: list[WeightedSplit]
    scorer: Scorer | DecisionValueScorer
    scorer_needs_model: bool  # a custom scorer may read more than the decision values
    metadata: dict[str, Any]  # the scorer's keyword arguments; some have an item per row

    def score(
        self,
        X: Matrix,
        original_X: Any,
        setting: PathSetting,
        C: float,
        test_indices: Array,
        trial: Trial,
    ) -> float:
        """Score `trial` on the `test_indices` rows. `original_X` is X before validation."""
        if trial.status == SolverStatus.MAX_TIME:
            return np.nan
        labels = self.labels[test_indices]
        metadata = {
            name: self._select_rows(test_indices, value) for name, value in self.metadata.items()
        }
        if isinstance(self.scorer, DecisionValueScorer):
            weights = metadata.get("sample_weight", np.ones(len(test_indices)))
            return self.scorer.score(trial.decision_values, labels, weights)
        if self.scorer_needs_model:
            model = self._build_model(X, setting, C, trial)
            rows = take_rows(original_X, test_indices)
        else:
            model, rows = make_precomputed_estimator(trial.decision_values, self.classes), None
        return call_scorer(self.scorer, model, rows, labels, metadata)

    def _select_rows(self, rows: Array, value: Any) -> Any:
        is_per_row = np.ndim(value) and len(value) == len(self.labels)
        return take_rows(value, rows) if is_per_row else value

    def _build_model(
        self, X: Matrix, setting: PathSetting, C: float, trial: Trial
    ) -> KernelEstimator:
        model = copy.copy(self.template).set_params(**get_candidate_params(setting, C))
        fit = (
            KernelFit.from_binary_model(trial.binary_models[0])
            if self.classes is None
            else assemble_pair_models(trial.binary_models, self.targets, len(self.classes))
        )
        model.adopt_fit(self.template, X, fit, trial.shift)
        return model


class LocalEvaluator:
    parallelism = 1  # the number of settings needed to occupy all workers

    def __init__(
        self,
        plan: ValidationPlan,
        X: Matrix,
        original_X: Any,
        monitor: FitMonitor,
        device: Device | None,
    ) -> None:
        self._plan, self._X, self._original_X, model = plan, X, original_X, plan.template
        self._validator = CrossValidator(
            X,
            plan.targets,
            None if plan.classes is None else len(plan.classes),
            plan.splits,
            Settings(float(model.tol), np.inf, True, monitor),
            Resources(Executor(resolve_thread_count(model.n_jobs)), model.cache_size * 2.0**20),
            device,
        )

    def evaluate(self, requests: Requests) -> SplitResults:
        return self._validator.evaluate(requests, self._score_trial)

    def _score_trial(
        self, setting: PathSetting, C: float, split: int, trial: Trial
    ) -> tuple[float, SolverStatus]:
        test_indices = self._plan.splits[split].test_rows
        return self._plan.score(
            self._X, self._original_X, setting, C, test_indices, trial
        ), trial.status


class _WorkerInputs(NamedTuple):
    """The futures of the inputs that all tasks on a worker share."""

    X: Any
    plan: Any


class ClusterEvaluator:
    """Runs one task per setting and group of splits, over all C values. Each worker holds all X."""

    def __init__(self, plan: ValidationPlan, cluster: Cluster, monitor: FitMonitor) -> None:
        self._plan = plan
        self._cluster = cluster
        self._monitor = monitor
        self.parallelism = cluster.size
        self._worker_inputs: dict[str, _WorkerInputs] = {}  # by worker

    def evaluate(self, requests: Requests) -> SplitResults:
        return retry_on_worker_failure(
            self._cluster.client, functools.partial(self._evaluate_on_workers, requests)
        )

    def _evaluate_on_workers(self, requests: Requests, workers: list[str]) -> SplitResults:
        client, n_splits = self._cluster.client, len(self._plan.splits)
        timeout = self._monitor.get_remaining_seconds()
        # Two tasks per worker balance the load, but a queued task would overrun a time limit.
        n_tasks = self.parallelism * (2 if timeout == math.inf else 1)
        split_groups = np.array_split(
            range(n_splits), min(n_splits, max(1, n_tasks // len(requests)))
        )
        tasks = [
            _EvaluationTask(request, group.tolist(), timeout)
            for request in requests
            for group in split_groups
        ]
        futures = [
            client.submit(
                task.run_on_worker,
                *self._get_worker_inputs(address),
                **get_affinity_options(address),
            )
            for task, address in zip(tasks, itertools.cycle(workers))
        ]
        self._monitor.add_tasks(len(futures))
        results: SplitResults = {}
        for future in futures:  # in submission order, so that ties are broken deterministically
            results |= pickle.loads(future.result())
            self._monitor.finish_task(future.key)
        return results

    def _get_worker_inputs(self, address: str) -> _WorkerInputs:
        if address not in self._worker_inputs:
            plan = scatter_to_worker(self._cluster.client, self._plan, address)
            self._worker_inputs[address] = _WorkerInputs(
                self._cluster.send_full_matrix(address), plan
            )
        return self._worker_inputs[address]


@dataclasses.dataclass
class _EvaluationTask:
    request: tuple[PathSetting, list[float]]
    splits: list[int]
    timeout: float

    def run_on_worker(self, X: Matrix, plan: ValidationPlan) -> bytes:
        """Return pickled results, because Dask would convert named tuples to plain tuples."""
        task_plan = dataclasses.replace(plan, splits=[plan.splits[split] for split in self.splits])
        names = getattr(plan.template, "feature_names_in_", None)
        original_X = X if names is None else pd.DataFrame(X, columns=names, copy=False)
        results = LocalEvaluator(task_plan, X, original_X, FitMonitor(self.timeout), None).evaluate(
            [self.request]
        )
        return pickle.dumps(
            {
                (setting, C, self.splits[split]): result
                for (setting, C, split), result in results.items()
            }
        )
