"""The operations on training rows whose implementation depends on where the rows are.

`select_dataset` is the only function that tests the type of X to choose a backend.
"""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from widemargin.engine.backends.cluster import Cluster
from widemargin.engine.backends.device import Device
from widemargin.engine.backends.gram_factory import GramFactory
from widemargin.engine.backends.remote_state import RemoteSolver
from widemargin.engine.backends.sharded_gram import ShardedGram
from widemargin.engine.backends.sharded_matrix import ShardedDesign, ShardedMatrix
from widemargin.engine.kernels.compression import find_column_modes, should_densify
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.linear.designs.base import Design
from widemargin.engine.linear.designs.small import build_local_design
from widemargin.engine.linear.designs.stored import StoredDesign
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.decomposition_solver import DecompositionSolver
from widemargin.engine.solvers.interface import Solver


class Dataset(abc.ABC):
    solver_class: type[Solver]  # for the matrices of `build_gram`
    cluster: Cluster | None = None  # the cluster that holds the rows

    def __init__(self, X: Matrix) -> None:
        self._X = X

    @abc.abstractmethod
    def find_origin(self, kernel: Kernel, is_shift_invariant: bool) -> Array | None:
        """Return the shift to subtract from the rows. If `is_shift_invariant`, the shift changes
        only the model's intercept."""

    @abc.abstractmethod
    def build_gram(
        self, kernel: Kernel, origin: Array | None, device: Device | None, executor: Executor | None
    ) -> Gram: ...

    @abc.abstractmethod
    def build_design(self, shift_allowed: bool, executor: Executor) -> tuple[Design, float]:
        """The design of all the rows, and a sum of squares that reveals whether they overflow."""

    @abc.abstractmethod
    def build_row_design(
        self, rows: Array, design_factory: Callable[..., Design], *arguments: Any
    ) -> Design:
        """`make(X, rows, *arguments)`, built where the ascending `rows` are."""

    @abc.abstractmethod
    def sum_over_shards(self, function: Callable[[Matrix, Array], Any], per_row: Array) -> Any:
        """The sum of `function` over the shards of X, each with its slice of `per_row`."""


class LocalDataset(Dataset):
    solver_class = DecompositionSolver

    def find_origin(self, kernel: Kernel, is_shift_invariant: bool) -> Array | None:
        is_shifted = is_shift_invariant and should_densify(self._X)
        return find_column_modes(self._X) if is_shifted else None

    def build_gram(
        self, kernel: Kernel, origin: Array | None, device: Device | None, executor: Executor | None
    ) -> Gram:
        return GramFactory(self._X, origin, device, executor).build_gram(kernel)

    def build_design(self, shift_allowed: bool, executor: Executor) -> tuple[Design, float]:
        design = build_local_design(self._X, bool(shift_allowed))
        return design, design.compute_mean_squared_norm(executor)

    def build_row_design(
        self, rows: Array, design_factory: Callable[..., Design], *arguments: Any
    ) -> Design:
        return design_factory(self._X, rows, *arguments)

    def sum_over_shards(self, function: Callable[[Matrix, Array], Any], per_row: Array) -> Any:
        return function(self._X, per_row)


class ShardedDataset(Dataset):
    solver_class = RemoteSolver

    def __init__(self, X: ShardedMatrix) -> None:
        super().__init__(X)
        self.cluster = X.worker_group

    def find_origin(self, kernel: Kernel, is_shift_invariant: bool) -> Array | None:
        """The hosts use a common origin for distances too, so that their rounding is identical."""
        is_distance = kernel.definition.is_radial and kernel.definition.metric.allows_shift
        return self._X.find_shift(is_shift_invariant or is_distance)

    def build_gram(
        self, kernel: Kernel, origin: Array | None, device: Device | None, executor: Executor | None
    ) -> Gram:
        return ShardedGram(self._X, kernel, origin)

    def build_design(self, shift_allowed: bool, executor: Executor) -> tuple[Design, float]:
        shift, rows = self._X.find_shift(shift_allowed), np.arange(self._X.shape[0])
        design = self.build_row_design(rows, _build_shard_design, False if shift is None else shift)
        return design, design.compute_normal_diagonal(np.ones(design.n_rows), executor).max()

    def build_row_design(
        self, rows: Array, design_factory: Callable[..., Design], *arguments: Any
    ) -> Design:
        return ShardedDesign(self._X, rows, design_factory, *arguments)

    def sum_over_shards(self, function: Callable[[Matrix, Array], Any], per_row: Array) -> Any:
        return sum(self._X.map_shards(function, per_row))


def _build_shard_design(X: Matrix, rows: Array, shift: Array | bool) -> Design:
    return StoredDesign(X, shift)


def select_dataset(X: Matrix) -> Dataset:
    return ShardedDataset(X) if isinstance(X, ShardedMatrix) else LocalDataset(X)
