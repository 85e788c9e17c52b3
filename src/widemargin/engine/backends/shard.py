"""The variables of a dual problem whose rows are on one host: their gradient and KKT violations.

All `indices` are relative to the shard.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.backends.worker_store import Sources, WorkerStore, WorkerTargets
from widemargin.engine.problems.dual import Dual
from widemargin.engine.problems.optimality import KktViolations
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.solvers.state import MOVABLE_FRACTION


class ViolatorCandidates(NamedTuple):
    indices: Array  # of the candidates of each end, and then of the excluded variables
    violations: Array
    gradient: Array
    sizes: list[int]  # the number of candidates per end
    points: Matrix  # the candidates' rows of X, which saves a round trip to fetch them
    counts: Array  # see `Shard.count_violators`


class Shard:
    def __init__(
        self,
        store: WorkerStore,
        problem: Dual,
        use_float32: bool,
        cache_bytes: float,
        gradient: Array,
        error: Array,
    ) -> None:
        self._store, self._problem = store, problem
        self._use_float32, self._cache_bytes = use_float32, cache_bytes
        self._rows, self._multipliers = problem.rows - store.first_row, problem.start.copy()
        self._gradient, self._error = gradient, error
        self._kkt = KktViolations(problem.lower, problem.upper, problem.groups, problem.n_groups)
        self._targets: WorkerTargets | None = None  # all the variables; it owns the kernel cache
        self._subproblem: Shard | None = None

    def create_subproblem(self, indices: Array, use_float32: bool) -> "Shard":
        self._targets = None  # frees the cache memory for the subproblem
        problem = self._problem._replace(start=self._multipliers).select_variables(indices)
        gradient, error = self._gradient[indices], self._error[indices]
        self._subproblem = Shard(
            self._store, problem, use_float32, self._cache_bytes, gradient, error
        )
        return self._subproblem

    def merge_subproblem(self, indices: Array, gradient: Array, error: Array) -> None:
        """Copy the gradient of a solved subproblem, and free its kernel cache if it is here."""
        self._gradient[indices], self._error[indices] = gradient, error
        if self._subproblem is not None:
            self._subproblem._targets, self._subproblem = None, None

    def set_multipliers(self, indices: Array, multipliers: Array) -> None:
        self._multipliers[indices] = multipliers

    def reset_gradient(self, indices: Array) -> None:
        """Set these gradient entries to their value at zero multipliers."""
        self._gradient[indices], self._error[indices] = self._problem.linear[indices], 0.0

    def add_product(self, sources: Sources) -> None:
        if not len(self._rows):
            return
        if self._targets is None:
            self._targets = WorkerTargets(
                self._store, self._rows, self._use_float32, self._cache_bytes
            )
        values, error = self._targets.compute_product(sources)
        self._gradient += values
        self._error += error

    def add_masked_product(self, sources: Sources, packed_mask: Array, is_exact: bool) -> None:
        """Update only the masked variables. An exact product is in float64, and adds no error."""
        if not len(indices := np.unpackbits(packed_mask).nonzero()[0]):
            return
        use_float32 = self._use_float32 and not is_exact
        targets = WorkerTargets(self._store, self._rows[indices], use_float32, cache_bytes=0)
        values, error = targets.compute_product(sources)
        self._gradient[indices] += values
        if not is_exact:
            self._error[indices] += error

    def summarize_groups(self) -> tuple[Array, bool]:
        """Return this shard's input to `KktSummary.merge`, and whether its cache has overflowed."""
        if self._targets is None:
            policy = self._store.create_storage_policy(self._store.gram, self._cache_bytes)
            overflowed = len(self._rows) > 0 and not policy.caches_rows
        else:
            overflowed = self._targets.overflowed
        return self._kkt.summarize_groups(self._gradient, self._multipliers), overflowed

    def update_violations(self, summary: Array) -> None:
        """`summary` is that of the whole problem, merged over all shards."""
        self._kkt.update_violations(self._gradient, self._multipliers, summary)

    def count_violators(self) -> Array:
        """Return the number of violators, and the number of variables that may still move."""
        violations, threshold = (
            self._kkt.violations,
            -MOVABLE_FRACTION * self._kkt.max_absolute_gap,
        )
        return np.count_nonzero([violations > 0, violations >= threshold], axis=1)

    def select_candidates(
        self, count: int, excluded: Array, stride: int, turn: int
    ) -> ViolatorCandidates:
        """Per direction, select its worst violator and the `count` worst among every
        `stride`-th."""
        violations, directions, queues = self._kkt.violations, self._kkt.direction_codes.copy(), []
        directions[excluded] = -1
        for queue_index in range(2 * self._problem.n_groups):
            queue = (directions == queue_index).nonzero()[0]
            if len(queue) > count:
                worst = queue[violations[queue].argmax()]
                queue = queue[turn % stride :: stride]
                queue = queue[np.argsort(violations[queue])[-count:]]
                queue = np.append(queue[queue != worst], worst)
            queues.append(queue)
        candidates = np.concatenate(queues)
        indices = np.concatenate((candidates, excluded))
        return ViolatorCandidates(
            indices,
            violations[indices],
            self._gradient[indices],
            list(map(len, queues)),
            self._store.X[self._rows[candidates]],
            self.count_violators(),
        )

    def get_gradient(self, indices: Array | slice) -> Array:
        return self._gradient[indices]

    def get_error(self, indices: Array | slice) -> Array:
        return self._error[indices]

    def get_violations(self, indices: Array | slice) -> Array:
        return self._kkt.violations[indices]
