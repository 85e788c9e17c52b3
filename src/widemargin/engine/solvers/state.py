"""The multipliers and the gradient of a dual problem, in local or remote memory.

The outer loop needs only this interface: the KKT gap, the maximal violators, a tile, and an update.
Every state maintains |gradient - (K multipliers + linear)| <= error for each variable.
"""

import abc

import numpy as np

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.tile import Tile
from widemargin.engine.problems.dual import Dual
from widemargin.engine.problems.optimality import KktSummary
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.certification import estimate_rounding_noise
from widemargin.engine.solvers.interface import Resources, Solution

UNKNOWN_ERROR = 1e30
# A variable whose violation is above -MOVABLE_FRACTION times the KKT gap may still move.
MOVABLE_FRACTION = 0.2


class State(abc.ABC):
    """`gram` is used for gradient updates. It is `float64_gram` or a float32 copy of it."""

    gradient: Array
    gradient_error: Array
    kkt: KktSummary
    full_tile: Tile | None = None
    has_cheap_full_tile = False  # whether the tile of all the variables is in memory or lazy
    working_set_scale = 1  # multiplies the working set size if a round has a high fixed cost

    def __init__(self, problem: Dual, gram: Gram, float64_gram: Gram, resources: Resources) -> None:
        self.problem, self.gram, self.float64_gram, self.resources = (
            problem,
            gram,
            float64_gram,
            resources,
        )
        self.multipliers, self.size = problem.start.copy(), len(problem.start)
        # The latest multipliers at which the gradient was computed in float64.
        self.exact_multipliers = np.zeros(self.size)

    @abc.abstractmethod
    def compute_gap(self) -> float:
        """Return the KKT gap, and update `kkt` and the violations."""

    @abc.abstractmethod
    def get_violations(self) -> Array:
        """The violation of every variable; see `KktSummary`."""

    @abc.abstractmethod
    def count_violators(self) -> int: ...

    @abc.abstractmethod
    def count_movable(self) -> int: ...

    @abc.abstractmethod
    def select_violators(
        self, count: int, excluded: Array, pool_ratio: float = 0.0, seed: int = 0
    ) -> Array:
        """Select `count` variables outside `excluded`, in descending order of violation for each
        group and direction. With a nonzero `pool_ratio`, sample them from a pool of that many
        candidates per violator."""

    @abc.abstractmethod
    def get_gradient(self, variables: Array) -> Array:
        """The gradient entries of `variables`."""

    @abc.abstractmethod
    def benefits_from_shrinking(self) -> bool:
        """False while a cache holds every row in use: updates are then cheap, and shrinking would
        discard the cache."""

    @abc.abstractmethod
    def build_tile(self, variables: Array, use_float64: bool = False) -> Tile:
        """The kernel matrix of the ascending `variables`."""

    @abc.abstractmethod
    def update_multipliers(self, variables: Array, multipliers: Array) -> int:
        """Set the multipliers of `variables`, update the gradient, and return the number
        changed."""

    @abc.abstractmethod
    def create_warm_start(
        self, problem: Dual, known_multipliers: Array, sums: Array, error: Array | None = None
    ) -> "State":
        """A state for another problem over the same variables, which shares this state's kernel
        values. `sums` is K times `known_multipliers`, so the initial gradient costs one kernel row
        for each entry of `problem.start` that differs from them."""

    @abc.abstractmethod
    def create_subproblem(self, variables: Array, use_float64: bool = False) -> "State":
        """The subproblem over the ascending `variables`, with the other variables fixed."""

    @abc.abstractmethod
    def merge_subproblem(self, variables: Array, subproblem: "State") -> None:
        """Copy the result of `subproblem`, and update the other gradients once with its net
        change."""

    @abc.abstractmethod
    def recompute_gradient(self, targets: Array) -> None:
        """Recompute the gradients in the mask `targets` in float64, and set their error to zero."""

    def set_solution(self, multipliers: Array, gradient: Array, steps: int) -> None:
        """Store the result of a float64 tile of all the variables."""
        self.update_multipliers(np.arange(self.size), multipliers)

    def get_free_mask(
        self, variables: Array | slice = slice(None), multipliers: Array | None = None
    ) -> Array:
        if multipliers is None:
            multipliers = self.multipliers[variables]
        lower, upper = self.problem.lower[variables], self.problem.upper[variables]
        return (lower < multipliers) & (multipliers < upper)

    def partition_variables(self, depth: int) -> list[Array]:
        """Split the variables into 2**`depth` clusters of similar rows. Empty if the rows are
        remote."""
        return []

    def store_full_matrix(self) -> None:  # noqa: B027
        """Store the full matrix from now on, if it fits and no other kernel values are stored."""

    def find_violator_neighbors(self, count: int) -> Array:
        """The `count` free or violating variables closest to the maximal violators in feature
        space. Empty if the rows are remote."""
        return np.empty(0, np.intp)

    def estimate_update_seconds(self) -> float:
        """The approximate cost of one kernel value in a gradient update."""
        return self.gram.seconds_per_value

    def count_moved(self) -> int:
        return int(np.count_nonzero(self.multipliers != self.problem.start))

    def estimate_gradient_noise(self, multipliers: Array, use_float64: bool = False) -> float:
        """The typical size, as opposed to a bound, of the rounding error in the gradient at
        `multipliers`."""
        gram = self._get_gram(use_float64)
        if is_float32 := gram.dtype == np.float32:
            multipliers = multipliers - self.exact_multipliers
        return estimate_rounding_noise(gram.error_magnitude, multipliers, is_float32)

    def to_solution(
        self, gap: float, steps: int = 0, status: SolverStatus = SolverStatus.CONVERGED
    ) -> Solution:
        """A copy of the current point. `kkt` must be up to date."""
        rho, magnitude = self.kkt.rho, self.float64_gram.error_magnitude
        arrays = self.multipliers.copy(), self.gradient.copy(), self.gradient_error.copy()
        return Solution(self.problem, *arrays, rho, magnitude, gap, steps, status)

    def _get_gram(self, use_float64: bool) -> Gram:
        return self.float64_gram if use_float64 else self.gram

    def _build_subproblem_dual(self, variables: Array) -> Dual:
        return self.problem._replace(start=self.multipliers).select_variables(variables)

    def _select_from_queues(
        self, queues: list[Array], violations: Array, count: int, pool_ratio: float, seed: int
    ) -> Array:
        """Select `count` violators from `queues`, which hold the candidates of each direction
        code."""
        selected: list[Array] = []
        for queue in sorted(queues, key=len):  # a short queue passes its unused quota on
            quota = count // (len(queues) - len(selected))
            if len(queue) > quota:
                scores = violations[queue]
                pool_size = (
                    min(len(scores), pool_ratio * np.count_nonzero(scores > 0)) if pool_ratio else 0
                )
                if (stride := int(pool_size / quota)) > 1:
                    # Convergence requires the maximal violator, so swap it into the sample.
                    swap = [seed % stride, int(scores.argmax())]
                    queue[swap], scores[swap] = queue[swap[::-1]], scores[swap[::-1]]
                    queue, scores = queue[swap[0] :: stride], scores[swap[0] :: stride]
                queue = queue[np.argpartition(scores, -quota)[-quota:]]
            selected.append(queue)
            count -= len(queue)
        if self.kkt.n_free and not all((violations[queue] > 0).any() for queue in selected):
            # A free variable whose gradient equals rho has no violation, but may be the only
            # partner.
            is_free = self.get_free_mask()
            groups = range(self.problem.n_groups)
            selected += [
                (is_free & (self.problem.groups == group)).nonzero()[0][:1] for group in groups
            ]
        return np.concatenate(selected)
