"""Computes held-out decision values for a grid of settings, reusing work between them.

Expensive dot products are computed once for all gammas. For each kernel, the folds share the kernel
values, and each fold solves the C values in ascending order with warm starts.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.backends.device import Device
from widemargin.engine.backends.gram_factory import GramFactory
from widemargin.engine.kernels.definitions import LINEAR, Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.rows import Rows
from widemargin.engine.kernels.stored_gram import (
    StoredGram,
    can_store_pairwise_values,
    compute_pairwise_matrix,
)
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Resources, Settings
from widemargin.engine.solvers.storage import StoragePolicy, is_single_tile
from widemargin.engine.training.c_path import CPath
from widemargin.engine.training.context import BinaryModel, FitContext
from widemargin.engine.training.formulations import CFormulation, EpsilonRegression, SoftMargin
from widemargin.engine.training.gram_construction import find_kernel_origin

Result = TypeVar("Result")


class WeightedSplit(NamedTuple):
    weights: Array  # each row's training weight; zero excludes the row
    test_rows: Array


class PathSetting(NamedTuple):
    """The hyperparameters other than C."""

    kernel: Kernel
    epsilon: float | None = None  # None for classification

    def build_formulation(self) -> CFormulation:
        return SoftMargin(1.0) if self.epsilon is None else EpsilonRegression(1.0, self.epsilon)


class Trial(NamedTuple):
    """The result of one setting and C on one split."""

    binary_models: list[BinaryModel]
    decision_values: Array  # (models, test rows); a positive value means the first class of a pair
    status: SolverStatus
    shift: Array | None  # subtracted from the rows; a linear kernel's intercepts assume it


class _Subproblem(NamedTuple):
    """A class pair, or all the rows of a regression."""

    rows: Array
    targets: Array


@dataclasses.dataclass
class _Path:
    setting: PathSetting
    Cs: Sequence[float]
    gram: Gram
    # The smallest C at which a fold timed out. The other folds skip it and all larger values.
    min_timeout_C: float = np.inf
    # Maps (subproblem index, split index) to one model per C.
    models: dict[tuple[int, int], list[BinaryModel]] = dataclasses.field(default_factory=dict)


class CrossValidator:
    """`y` holds class indices if `n_classes` is given, and otherwise regression targets."""

    def __init__(
        self,
        X: Matrix,
        y: Array,
        n_classes: int | None,
        splits: list[WeightedSplit],
        settings: Settings,
        resources: Resources,
        device: Device | None,
    ) -> None:
        self._device = device
        self.X, self.splits, self.settings, self.resources = X, splits, settings, resources
        self._subproblems = _build_subproblems(y, n_classes)
        self._factories: dict[tuple[int, bool, bool], GramFactory] = {}
        self._stored_bases: tuple[Rows, Array] | None = None
        self._latest_models: dict[tuple[PathSetting, int, int], BinaryModel] = {}

    def evaluate(
        self,
        requests: Sequence[tuple[PathSetting, Sequence[float]]],
        score_trial: Callable[[PathSetting, float, int, Trial], Result],
    ) -> dict[tuple[PathSetting, float, int], Result]:
        """Return the result of `score_trial` for each setting, C and split index. Each request's C
        values must be ascending."""
        results: dict[tuple[PathSetting, float, int], Result] = {}
        for _, family_requests in itertools.groupby(
            requests, lambda request: Encoding.get_family(request[0].kernel)
        ):
            paths = [
                _Path(setting, Cs, self._build_gram(setting.kernel))
                for setting, Cs in family_requests
            ]
            self._solve_paths(paths)

            def score_split(task: tuple[_Path, int]) -> None:
                path, split = task
                for C, trial in zip(path.Cs, self._build_trials(path, split), strict=True):
                    results[path.setting, C, split] = score_trial(path.setting, C, split, trial)

            tasks = list(itertools.product(paths, range(len(self.splits))))
            self.resources.executor.map(score_split, tasks)
        return results

    def _build_gram(self, kernel: Kernel) -> Gram:
        if (family := Encoding.get_family(kernel)) not in self._factories:
            origin = find_kernel_origin(self.X, kernel, sums_to_zero=True)
            self._factories[family] = GramFactory(
                self.X, origin, self._device, self.resources.executor
            )
        max_row_count = max(len(subproblem.rows) for subproblem in self._subproblems)
        default_gram = self._factories[family].build_gram(kernel)
        policy = StoragePolicy(default_gram, self.resources)
        if not policy.should_store_pairwise_values(self.X.shape[0], max_row_count):
            return default_gram
        if not can_store_pairwise_values(gram := self._factories[family].build_host_gram(kernel)):
            return default_gram
        if self._stored_bases is None or self._stored_bases[0] is not gram.rows:
            self._stored_bases = None
            self._stored_bases = gram.rows, compute_pairwise_matrix(gram, self.resources.executor)
        return StoredGram(self._stored_bases[1], gram)

    def _solve_paths(self, paths: list[_Path]) -> None:
        """Splits that can share kernel values form one task; otherwise each split is a task."""
        all_splits, tasks, uses_cache = list(range(len(self.splits))), [], False
        for path, subproblem_index in itertools.product(paths, range(len(self._subproblems))):
            variables_per_row = path.setting.build_formulation().variables_per_row
            fits_one_tile = is_single_tile(
                variables_per_row * len(self._subproblems[subproblem_index].rows)
            )
            shares_kernel_values = (
                fits_one_tile or StoragePolicy(path.gram, self.resources).caches_rows
            )
            uses_cache |= shares_kernel_values and not fits_one_tile
            tasks += [
                (path, subproblem_index, split_indices)
                for split_indices in (
                    [all_splits] if shares_kernel_values else [[split] for split in all_splits]
                )
            ]
        executor = self.resources.executor
        thread_count = min(executor.size, len(tasks), 2 if uses_cache else executor.size)
        available_bytes = self.resources.cache_bytes - (
            self._stored_bases[1].nbytes if self._stored_bases else 0
        )
        resources = Resources(executor.split_threads(thread_count), available_bytes / 2)
        self.settings.monitor.add_tasks(len(tasks))

        def run_task(task_index: int) -> None:
            # A setting has a score only when all its folds finish, so reserve time for later tasks.
            time_fraction = 1.0 if task_index >= len(tasks) - thread_count else 0.5
            self._solve_path(
                *tasks[task_index],
                resources,
                FitMonitor(time_fraction * self.settings.monitor.get_remaining_seconds()),
            )
            self.settings.monitor.finish_task(object())

        executor.map(run_task, range(len(tasks)), thread_count)

    def _solve_path(
        self,
        path: _Path,
        subproblem_index: int,
        split_indices: list[int],
        resources: Resources,
        monitor: FitMonitor,
    ) -> None:
        """Solve one subproblem on the given splits, for each C in ascending order."""
        subproblem = self._subproblems[subproblem_index]
        formulation = path.setting.build_formulation()
        weights = np.array([self.splits[split].weights[subproblem.rows] for split in split_indices])
        is_used = weights.any(axis=0)
        rows = subproblem.rows[is_used]
        targets = subproblem.targets[is_used]
        weights = weights[:, is_used]
        keys = [(subproblem_index, split) for split in split_indices]
        path.models.update({key: [] for key in keys})
        if not len(rows):
            path.models.update(
                {key: [BinaryModel(rows, targets, 0.0)] * len(path.Cs) for key in keys}
            )
            return
        c_path = CPath(
            self._create_context(path, resources, monitor), formulation, rows, targets, weights
        )
        warm_starts = [
            model for key in keys if (model := self._latest_models.get((path.setting, *key)))
        ]
        for C in path.Cs:
            models = [BinaryModel(rows[:0], targets[:0], 0.0, status=SolverStatus.MAX_TIME)] * len(
                keys
            )
            if path.min_timeout_C > C:
                models = c_path.solve_at(C, warm_starts)
                self._latest_models |= {
                    (path.setting, *key): model for key, model in zip(keys, models, strict=True)
                }
            if models[0].status == SolverStatus.MAX_TIME:
                path.min_timeout_C = min(C, path.min_timeout_C)
            for key, model in zip(keys, models, strict=True):
                path.models[key].append(model)

    def _create_context(self, path: _Path, resources: Resources, monitor: FitMonitor) -> FitContext:
        is_linear = path.setting.kernel.definition.is_linear
        settings = self.settings._replace(monitor=monitor)
        solver_class = select_dataset(self.X).solver_class
        return FitContext(
            path.gram, settings, resources, solver_class, self.X if is_linear else None
        )

    def _build_trials(self, path: _Path, split: int) -> list[Trial]:
        models_by_C = list(
            zip(
                *(path.models[index, split] for index in range(len(self._subproblems))), strict=True
            )
        )
        models = list(itertools.chain(*models_by_C))
        row_offsets = np.cumsum([0, *(len(model.rows) for model in models)])
        csr_arrays = (
            np.concatenate([model.dual_coefficients for model in models]),
            np.concatenate([model.rows for model in models]),
            row_offsets,
        )
        coefficients = sparse.csr_array(csr_arrays, (len(models), self.X.shape[0]))
        test_rows = self.splits[split].test_rows
        values = np.zeros((len(models), len(test_rows)))
        if path.min_timeout_C > path.Cs[0]:
            values = path.gram.compute_products(
                coefficients, test_rows, self.resources.executor.split_threads(len(self.splits))
            )
        shift = (
            self._factories[Encoding.get_family(LINEAR)].origin
            if path.setting.kernel.definition.is_linear
            else None
        )
        for output, model in enumerate(models):
            if (vector := model.weight_vector) is not None:
                values[output] = self.X[test_rows] @ vector - (
                    0 if shift is None else shift @ vector
                )
        values += np.array([model.intercept for model in models])[:, None]
        return [
            Trial(list(models_at_C), block, max(model.status for model in models_at_C), shift)
            for models_at_C, block in zip(
                models_by_C, np.split(values, len(models_by_C)), strict=True
            )
        ]


def _build_subproblems(y: Array, n_classes: int | None) -> list[_Subproblem]:
    if n_classes is None:
        return [_Subproblem(np.arange(len(y)), y)]
    class_rows = [(y == label).nonzero()[0] for label in range(n_classes)]
    return [
        _Subproblem(
            np.concatenate((first, second)), np.repeat([1.0, -1.0], [len(first), len(second)])
        )
        for first, second in itertools.combinations(class_rows, 2)
    ]
