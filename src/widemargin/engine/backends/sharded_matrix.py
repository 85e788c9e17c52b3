"""The user's X while its rows are on a cluster, and linear models' products with it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from widemargin.engine.backends.worker_group import Host, Request, Result
from widemargin.engine.kernels.compression import find_column_modes
from widemargin.engine.linear.designs.base import Design
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor

if TYPE_CHECKING:
    from widemargin.engine.backends.cluster import Cluster


class ShardedMatrix:
    """A matrix sharded by rows. Indexing fetches rows. `columns` has a DataFrame's column names."""

    def __init__(self, worker_group: "Cluster", n_columns: int, columns: Any = None) -> None:
        self.worker_group, self.columns = worker_group, columns
        self.shape = int(worker_group.bounds[-1]), n_columns

    def __getitem__(self, rows: Array | slice) -> Matrix:
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        if not len(rows):
            return self.worker_group.send_with_retry({0: Request(_take_rows, rows)})[0]
        indices_by_host = self.worker_group.split_by_host(rows)
        requests = {
            host: Request(_take_rows, rows[indices])
            for host, indices in enumerate(indices_by_host)
            if len(indices)
        }
        return stack_rows(
            self.worker_group.send_with_retry(requests), np.concatenate(indices_by_host)
        )

    def find_shift(self, is_allowed: bool) -> Array | None:
        """Return the columns' most common values if `is_allowed` and the shards are dense."""
        return find_column_modes(self) if is_allowed and isinstance(self[:1], np.ndarray) else None

    def map_shards(self, function: Callable[..., Any], *per_row: Array) -> list[Any]:
        """Call `function` on each shard, with the shard's slice of each `per_row` array."""
        spans = map(slice, self.worker_group.bounds, self.worker_group.bounds[1:])
        requests = (
            Request(_apply_to_shard, function, *(array[span] for array in per_row))
            for span in spans
        )
        return self.worker_group.send_with_retry(dict(enumerate(requests)))


def stack_rows(parts: list[Matrix], positions: Array) -> Matrix:
    """Stack `parts`, and order the rows by their `positions`."""
    matrix = sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.vstack(parts)
    return matrix if (positions[1:] > positions[:-1]).all() else matrix[np.argsort(positions)]


def _take_rows(host: Host, rows: Array) -> Matrix:
    return host.X[rows - host.first_row]


def _apply_to_shard(host: Host, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(host.X, *arguments)


class _DesignShard:
    """The design of one host's `rows`, bound to that host's executor."""

    def __init__(
        self,
        host: Host,
        design_factory: Callable[..., Design],
        rows: Array,
        arguments: tuple[Any, ...],
    ) -> None:
        self._executor = host.executor
        if len(rows):  # a host without rows receives no further requests
            self._design = design_factory(host.X, rows - host.first_row, *arguments)

    def get_traits(self) -> tuple[int, Array, float, float]:
        design = self._design
        return design.n_features, design.shift, design.row_seconds, design.outer_product_seconds

    def matvec(self, weights: Array) -> Array:
        return self._design.matvec(weights, self._executor)

    def rmatvec(self, multipliers: Array) -> Array:
        return self._design.rmatvec(multipliers, self._executor)

    def compute_normal_matrix(self, row_weights: Array, columns: Array | None) -> Array:
        return self._design.compute_normal_matrix(row_weights, self._executor, columns)

    def compute_normal_product(self, row_weights: Array, vector: Array) -> Array:
        return self._design.compute_normal_product(row_weights, vector, self._executor)

    def compute_normal_diagonal(self, row_weights: Array) -> Array:
        return self._design.compute_normal_diagonal(row_weights, self._executor)


class ShardedDesign(Design):
    """The design of the ascending `rows` of X. Each host builds its part by calling
    `design_factory(shard, shard_rows, *arguments)`."""

    def __init__(
        self, X: ShardedMatrix, rows: Array, design_factory: Callable[..., Design], *arguments: Any
    ) -> None:
        self.worker_group = X.worker_group
        boundaries = np.searchsorted(rows, X.worker_group.bounds).tolist()
        self._X = X
        self._spans = list(map(slice, boundaries, boundaries[1:]))
        self.n_rows = len(rows)
        constructors = [
            Request(_DesignShard, design_factory, rows[span], arguments) for span in self._spans
        ]
        self._shards = self.worker_group.create_persistent(self, constructors)
        self.n_features, self.shift, self.row_seconds, self.outer_product_seconds = self._map_hosts(
            lambda _: self._shards.request_call(_DesignShard.get_traits)
        )[0]

    def matvec(self, weights: Array, executor: Executor) -> Array:
        request = self._shards.request_call(_DesignShard.matvec, weights)
        return np.hstack(self._map_hosts(lambda _: request))

    def rmatvec(self, multipliers: Array, executor: Executor) -> Array:
        return self._sum_hosts(
            lambda span: self._shards.request_call(_DesignShard.rmatvec, multipliers[:, span])
        )

    def compute_normal_matrix(
        self, row_weights: Array, executor: Executor, columns: Array | None = None
    ) -> Array:
        method = _DesignShard.compute_normal_matrix
        return self._sum_hosts(
            lambda span: self._shards.request_call(method, row_weights[span], columns)
        )

    def compute_normal_product(
        self, row_weights: Array, vector: Array, executor: Executor
    ) -> Array:
        method = _DesignShard.compute_normal_product
        return self._sum_hosts(
            lambda span: self._shards.request_call(method, row_weights[span], vector)
        )

    def compute_normal_diagonal(self, row_weights: Array, executor: Executor) -> Array:
        method = _DesignShard.compute_normal_diagonal
        return self._sum_hosts(lambda span: self._shards.request_call(method, row_weights[span]))

    def _sum_hosts(self, build_request: Callable[[slice], Request[Array]]) -> Array:
        total, *others = self._map_hosts(build_request)
        return sum(others, total)

    def _map_hosts(self, build_request: Callable[[slice], Request[Result]]) -> list[Result]:
        """Send a request to each host that has rows, given their span in this design."""
        spans = enumerate(self._spans)
        return self.worker_group.send_with_retry(
            {host: build_request(span) for host, span in spans if span.start < span.stop}
        )
