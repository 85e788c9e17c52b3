"""A dual problem whose gradient is stored on the hosts of a worker group.

The client stores only the bounds and the multipliers. These determine the gradient, which is
rebuilt from them after a host is lost. A subproblem that fits in one tile is solved locally.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from widemargin.engine.backends.shard import Shard
from widemargin.engine.backends.worker_group import (
    Handle,
    HostLostError,
    Request,
    Result,
    WorkerGroup,
)
from widemargin.engine.backends.worker_store import Sources, WorkerStore
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.tile import Tile
from widemargin.engine.problems.dual import Dual, merge_duplicate_rows
from widemargin.engine.problems.optimality import KktSummary
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.decomposition_solver import DecompositionSolver
from widemargin.engine.solvers.interface import Resources
from widemargin.engine.solvers.local import LocalState
from widemargin.engine.solvers.state import UNKNOWN_ERROR, State
from widemargin.engine.solvers.storage import is_single_tile

# Sources are sent in batches, which bounds the size and the latency of a message.
BATCH_SOURCES = 4096
# Each host returns this multiple of its proportional part of a working set as candidates.
CANDIDATE_OVERSAMPLING = 1.25
# Larger working sets need fewer round trips, but must remain a small fraction of the rows.
MAX_SET_SCALE, ROWS_PER_SET_SCALE = 3, 30_000


class RemoteGram(Gram):
    """A kernel matrix whose products are computed by `store` on each host of `worker_group`."""

    is_distributed = True
    worker_group: WorkerGroup
    store: Handle[WorkerStore]

    @abc.abstractmethod
    def fetch_submatrix(self, rows: Array) -> Gram:
        """Return a float64 matrix in local memory that covers at least `rows`."""

    @abc.abstractmethod
    def fetch_points(self, rows: Array) -> Matrix:
        """Return X[rows], which the hosts need to use these rows as sources."""

    @abc.abstractmethod
    def cache_points(self, rows: Array, points: Matrix) -> None:
        """Cache `points`, which is X[rows], until the next call of `fetch_submatrix`."""

    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        return self.fetch_submatrix(np.r_[sources, targets]).compute_product(
            sources, weights, targets, executor
        )


class RemoteSolver(DecompositionSolver):
    gram: RemoteGram

    def _create_state(self, problem: Dual, monitor: FitMonitor) -> State:
        gram, resources = self.gram, self.resources
        if is_single_tile(len(problem.rows)):
            return LocalState.from_start(
                problem, gram.fetch_submatrix(problem.rows), resources, monitor
            )
        return RemoteState(problem, gram.float32_gram, gram, resources)


class RemoteState(State):
    """`fixed_sources` has the rows and multipliers outside `problem` that contribute to its
    gradient."""

    float64_gram: RemoteGram

    def __init__(
        self,
        problem: Dual,
        gram: Gram,
        float64_gram: RemoteGram,
        resources: Resources,
        fixed_sources: tuple[Array, ...] = (np.empty(0, np.intp), np.empty(0)),
    ) -> None:
        super().__init__(problem, gram, float64_gram, resources)
        self._worker_group = float64_gram.worker_group
        self._fixed_sources = fixed_sources
        self.kkt = KktSummary()
        self._shards: Handle[Shard] = self._worker_group.create_handle(self)
        self._host_variables = self._worker_group.split_by_host(problem.rows)
        self._shard_indices = np.empty(self.size, np.int32)  # of each variable within its shard
        for variables in self._host_variables:
            self._shard_indices[variables] = np.arange(len(variables))
        self.working_set_scale = min(
            MAX_SET_SCALE, 1 + int(self._worker_group.bounds[-1]) // ROWS_PER_SET_SCALE
        )
        self._epoch = -1  # the epoch in which the shards were created
        self._pending: list[list[Request[None]]] = []  # each item has one request per host
        self._has_pending_product = False
        self._gap: float | None = None
        self._overflowed = False
        self._counts: Array | None = None  # as of the last candidate selection, which suffices
        self._fetched_gradient = np.full(self.size, np.nan)  # NaN where it is not fetched

    @property
    def gradient(self) -> Array:  # type: ignore[override]
        return self._gather_values(Shard.get_gradient)

    @property
    def gradient_error(self) -> Array:  # type: ignore[override]
        return self._gather_values(Shard.get_error)

    def get_violations(self) -> Array:
        return self._gather_values(Shard.get_violations)

    def compute_gap(self) -> float:
        self._synchronize_shards()
        assert self._gap is not None
        return self._gap

    def count_violators(self) -> int:
        return int((self._fetch_counts() if self._counts is None else self._counts)[0])

    def count_movable(self) -> int:
        """The count may be stale, unless it is low enough to trigger shrinking."""
        counts = self._counts
        if counts is None or 2 * counts[1] <= self.size:
            counts = self._fetch_counts()
        return int(counts[1])

    def _fetch_counts(self) -> Array:
        requests = [self._shards.request_call(Shard.count_violators)] * self._worker_group.size
        self._counts = counts = np.sum(self._query_shards(requests), axis=0)
        return counts

    def benefits_from_shrinking(self) -> bool:
        return self._overflowed

    def select_violators(
        self, count: int, besides: Array, pool: float = 0.0, turn: int = 0
    ) -> Array:
        stride = max(1, int(min(self.size, pool * self.count_violators()) / count))
        queue_count, n_hosts = 2 * self.problem.n_groups, self._worker_group.size
        candidates_per_queue = (
            count
            if n_hosts == 1
            else 8 + int(CANDIDATE_OVERSAMPLING * count / queue_count / n_hosts)
        )
        requests = [
            self._shards.request_call(
                Shard.select_candidates, candidates_per_queue, excluded, stride, turn
            )
            for _, excluded in self._split_variables(besides)
        ]
        responses = self._query_shards(requests)
        violations, queues = np.empty(self.size), [besides[:0]] * queue_count
        self._counts = np.sum([candidates.counts for candidates in responses], axis=0)
        for host_variables, candidates in zip(self._host_variables, responses, strict=True):
            variables, sizes = host_variables[candidates.indices], candidates.sizes
            violations[variables] = candidates.violations
            self._fetched_gradient[variables] = candidates.gradient
            for queue_index, queue in enumerate(np.split(variables, np.cumsum(sizes))[:-1]):
                queues[queue_index] = np.concatenate((queues[queue_index], queue))
            if sum(sizes):
                self.float64_gram.cache_points(
                    self.problem.rows[variables[: sum(sizes)]], candidates.points
                )
        return self._select_from_queues(queues, violations, count, 0.0, turn)

    def get_gradient(self, variables: Array) -> Array:
        if np.isnan(self._fetched_gradient[variables]).any():
            self._fetched_gradient[variables] = self._gather_values(Shard.get_gradient, variables)
        return self._fetched_gradient[variables]

    def build_tile(self, variables: Array, use_float64: bool = False) -> Tile:
        return self._get_gram(use_float64).build_tile(
            self.problem.rows[variables], self.resources.executor
        )

    def update_multipliers(self, variables: Array, multipliers: Array) -> int:
        changes = multipliers - self.multipliers[variables]
        self.multipliers[variables], moved = multipliers, variables[changes != 0]
        with self._update_shards():
            self._queue_multipliers(moved)
            self._queue_product(self.problem.rows[moved], changes[changes != 0])
        return len(moved)

    def create_warm_start(
        self, problem: Dual, known: Array, sums: Array, error: Array | None = None
    ) -> State:
        state = RemoteState(
            problem, self.gram, self.float64_gram, self.resources, self._fixed_sources
        )
        error = np.full(self.size, UNKNOWN_ERROR) if error is None else error
        state._create_shards(sums + problem.linear, error)
        with state._update_shards():
            state._queue_product(problem.rows, problem.start - known)
        return state

    def create_subproblem(self, variables: Array, use_float64: bool = False) -> State:
        problem, gram = self._build_subproblem_dual(variables), self._get_gram(use_float64)
        if is_single_tile(len(variables)):
            submatrix = self.float64_gram.fetch_submatrix(problem.rows)
            error = self._gather_values(Shard.get_error, variables)
            gram = submatrix if gram is self.float64_gram else submatrix.float32_gram
            return LocalState(
                problem, gram, submatrix, self.resources, self.get_gradient(variables), error
            )
        self._synchronize_shards()  # the subproblem's shards are copied from these
        fixed_multipliers = self.multipliers.copy()
        fixed_multipliers[variables] = 0
        fixed_sources = map(
            np.concatenate,
            zip(
                self._fixed_sources,
                merge_duplicate_rows(self.problem.rows, fixed_multipliers),
                strict=True,
            ),
        )
        subproblem = RemoteState(
            problem, gram, self.float64_gram, self.resources, tuple(fixed_sources)
        )
        constructors = [
            self._shards.request_call(
                Shard.create_subproblem, indices, gram is not self.float64_gram
            )
            for _, indices in self._split_variables(variables)
        ]
        subproblem._store_shards(constructors, self._epoch)
        return subproblem

    def merge_subproblem(self, variables: Array, subproblem: State) -> None:
        gradient, error, is_outside = (
            subproblem.gradient,
            subproblem.gradient_error,
            np.ones(self.size, bool),
        )
        is_outside[variables], self.multipliers[variables] = False, subproblem.multipliers
        changes = subproblem.multipliers - subproblem.problem.start
        with self._update_shards():
            self._queue_multipliers(variables)
            self._pending.append(
                [
                    self._shards.request_call(
                        Shard.merge_subproblem, indices, gradient[selection], error[selection]
                    )
                    for selection, indices in self._split_variables(variables)
                ]
            )
            self._queue_product(self.problem.rows[variables], changes, is_outside)
        self._counts = None
        self._synchronize_shards()

    def recompute_gradient(self, targets: Array) -> None:
        with self._update_shards():
            self._pending.append(
                [
                    self._shards.request_call(Shard.reset_gradient, targets[variables].nonzero()[0])
                    for variables in self._host_variables
                ]
            )
            self._queue_product(self.problem.rows, self.multipliers, targets, is_exact=True)

    def _split_variables(self, variables: Array) -> list[tuple[Array, Array]]:
        """Per host, the indices of its variables in `variables`, and their indices in its shard."""
        selections = self._worker_group.split_by_host(self.problem.rows[variables])
        return [(selection, self._shard_indices[variables[selection]]) for selection in selections]

    def _create_shards(self, gradient: Array, error: Array) -> None:
        problem = self.problem._replace(start=self.multipliers)
        constructors = [
            self.float64_gram.store.request_call(
                Shard,
                problem.select_variables(variables),
                self.gram is not self.float64_gram,
                self.resources.cache_bytes,
                gradient[variables],
                error[variables],
            )
            for variables in self._host_variables
        ]
        self._store_shards(constructors, self._worker_group.epoch)

    def _store_shards(self, constructors: list[Request[Shard]], epoch: int) -> None:
        self._pending = [list(map(self._shards.request_store, constructors))]
        self._epoch, self._has_pending_product = epoch, False

    @contextlib.contextmanager
    def _update_shards(self) -> Iterator[None]:
        """Lost requests need no retry, since the shards are then rebuilt from `multipliers`."""
        self._gap, self._fetched_gradient[:] = None, np.nan
        try:
            yield
        except HostLostError:
            self._epoch = -1

    def _queue_multipliers(self, variables: Array) -> None:
        multipliers = self.multipliers[variables]
        self._pending.append(
            [
                self._shards.request_call(Shard.set_multipliers, indices, multipliers[selection])
                for selection, indices in self._split_variables(variables)
            ]
        )

    def _queue_product(
        self, rows: Array, weights: Array, mask: Array | None = None, is_exact: bool = False
    ) -> None:
        """Add K[:, rows] @ weights to the gradient of every variable, or of those in `mask`."""
        rows, weights = merge_duplicate_rows(rows, weights)
        packed_masks = [] if mask is None else [np.packbits(mask[v]) for v in self._host_variables]
        for batch in make_batches(len(rows), BATCH_SOURCES):
            sources = Sources(
                rows[batch], weights[batch], self.float64_gram.fetch_points(rows[batch])
            )
            if self._has_pending_product:  # a message carries at most one batch
                self._send_requests(self._pending.pop())
            if mask is None:
                requests = [
                    self._shards.request_call(Shard.add_product, sources)
                ] * self._worker_group.size
            else:
                requests = [
                    self._shards.request_call(Shard.add_masked_product, sources, packed, is_exact)
                    for packed in packed_masks
                ]
            self._pending.append(requests)
            self._has_pending_product = True

    def _send_requests(self, requests: list[Request[Result]]) -> list[Result]:
        """Send one request per host, preceded by the pending requests."""
        self.resources.executor.check_cancelled()
        pending, self._pending, self._has_pending_product = self._pending, [], False
        return self._worker_group.send_requests(dict(enumerate(requests)), self._epoch, pending)

    def _query_shards(self, requests: list[Request[Result]]) -> list[Result]:
        while True:
            self._synchronize_shards()
            try:
                return self._send_requests(requests)
            except HostLostError:
                self._epoch = -1

    def _synchronize_shards(self) -> None:
        """Bring the shards and the KKT summary up to date, after any number of host losses."""
        while True:
            try:
                if self._epoch != self._worker_group.epoch:
                    self._rebuild_shards()
                if self._gap is None:
                    self._update_summary()
                return
            except HostLostError:
                self._epoch = -1

    def _rebuild_shards(self) -> None:
        self._gap = None
        self._create_shards(self.problem.linear, np.zeros(self.size))
        self._queue_product(self._fixed_sources[0], self._fixed_sources[1])
        self._queue_product(self.problem.rows, self.multipliers)

    def _update_summary(self) -> None:
        n_hosts = self._worker_group.size
        responses = self._send_requests(
            [self._shards.request_call(Shard.summarize_groups)] * n_hosts
        )
        summaries, overflowed = zip(*responses, strict=True)
        self._gap, self._overflowed = self.kkt.merge_summaries(np.array(summaries)), any(overflowed)
        update = self._shards.request_call(Shard.update_violations, self.kkt.summary)
        self._pending.append([update] * n_hosts)

    def _gather_values(
        self, getter: Callable[[Shard, Array | slice], Array], variables: Array | None = None
    ) -> Array:
        """Fetch one value for each of `variables`, by default for all."""
        selections = self._host_variables
        requests = [self._shards.request_call(getter, slice(None))] * self._worker_group.size
        if variables is not None:
            split = self._split_variables(variables)
            selections = [selection for selection, _ in split]
            requests = [self._shards.request_call(getter, indices) for _, indices in split]
        values = np.empty(sum(map(len, selections)))
        values[np.concatenate(selections)] = np.concatenate(self._query_shards(requests))
        return values
