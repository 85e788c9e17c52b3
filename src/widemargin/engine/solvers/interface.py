"""The interface between training and the solvers of the dual problem.

A problem and a start go in, and plain arrays come out. An implementation needs only
`Solver.solve_dual`. Every other method has a correct default, which an implementation overrides to
reuse kernel values between related problems, or to solve many problems at once.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from widemargin.engine.kernels.cache import RowCache
from widemargin.engine.kernels.full_matrix import ClassBlock
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.problems.dual import Dual, deduplicate_rows, merge_duplicate_rows
from widemargin.engine.problems.optimality import KktViolations
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.fit_monitor import FitMonitor
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.certification import estimate_rounding_noise

ClassPair: TypeAlias = tuple[int, int]
PairProblemBuilder: TypeAlias = Callable[[ClassPair], Dual]


class Settings(NamedTuple):
    """A solver must respect `tol`, `max_steps` and the deadline. The other fields are hints."""

    tol: float
    max_steps: float
    shrinking: bool
    monitor: FitMonitor
    refines_tiny_problems: bool = True  # whether a tiny problem is solved to machine precision
    # Whether the fit has no other problem, so that it can afford one round after the deadline.
    is_only_problem: bool = False
    aborts_on_stall: bool = False  # whether a solve without progress stops as if at `max_steps`


class Resources(NamedTuple):
    executor: Executor
    cache_bytes: float
    # For a class pair, at most one of these is set. It has an item per class, which all the pairs
    # of that class share.
    shared_caches: tuple[RowCache, ...] = ()
    shared_blocks: tuple[ClassBlock, ...] = ()


class Solution(NamedTuple):
    """A point of `problem`. No later call to a solver modifies these arrays."""

    problem: Dual
    multipliers: Array
    gradient: Array  # exact where it could determine the gap, and approximate elsewhere
    gradient_error: Array  # an upper bound, per variable
    rho: Array  # per group, the multiplier of its equality constraint
    kernel_magnitude: float  # see `Gram.error_magnitude`
    gap: float
    steps: int = 0
    status: SolverStatus = SolverStatus.CONVERGED
    weight_vector: Array | None = None  # of a linear kernel, if it was solved in the primal

    @classmethod
    def from_gradient(
        cls, gram: Gram, problem: Dual, multipliers: Array, gradient: Array
    ) -> "Solution":
        """Derive `rho` and the KKT gap from a float64 `gradient`."""
        kkt = KktViolations(problem.lower, problem.upper, problem.groups, problem.n_groups)
        gap, error = kkt.evaluate_point(gradient, multipliers), np.zeros(len(gradient))
        return cls(problem, multipliers, gradient, error, kkt.rho, gram.error_magnitude, gap)

    @property
    def rounding_noise(self) -> float:
        """The typical error of a float64 gradient at these multipliers."""
        return estimate_rounding_noise(self.kernel_magnitude, self.multipliers)

    @property
    def sums(self) -> Array:
        """K times the multipliers."""
        return self.gradient - self.problem.linear


class Folds(NamedTuple):
    """One row per fold."""

    multipliers: Array
    sums: Array  # K times the multipliers
    rho: Array  # (folds, groups)
    gaps: Array
    steps: Array

    @classmethod
    def from_start(
        cls, multipliers: Array, sums: Array, fold_count: int, n_groups: int = 1
    ) -> "Folds":
        """`multipliers` and `sums` may have leading axes, for several problems."""
        shape = *multipliers.shape[:-1], fold_count
        multipliers, sums = (
            array[..., None, :].repeat(fold_count, axis=-2) for array in (multipliers, sums)
        )
        rho = np.zeros((*shape, n_groups))
        return cls(multipliers, sums, rho, np.zeros(shape), np.zeros(shape, int))


class Solver(abc.ABC):
    """Solves dual problems on one kernel matrix. One thread uses an instance at a time.

    Methods that take a `Solution` accept any, but are fastest with the latest one that the same
    instance returned, since the instance may still hold that problem's kernel values.
    """

    def __init__(self, gram: Gram, resources: Resources) -> None:
        self.gram, self.resources = gram, resources

    @abc.abstractmethod
    def solve_dual(
        self, problem: Dual, settings: Settings, warm_start: Solution | None = None
    ) -> Solution:
        """Minimize from `problem.start`, and return the true KKT gap. `warm_start` is a nearby
        point over the same variables, from whose gradient the first gradient can be updated."""

    def resume_solve(self, solution: Solution, settings: Settings) -> Solution:
        """Continue from `solution`. The result counts only the new steps."""
        return self.solve_dual(
            solution.problem._replace(start=solution.multipliers), settings, solution
        )

    def evaluate_start(self, problem: Dual, monitor: FitMonitor) -> Solution:
        """The point `problem.start`. Its gap is uncertified, and -inf if no variable can move."""
        gradient = self.compute_gradient(problem, problem.start)
        return Solution.from_gradient(self.gram, problem, problem.start, gradient)

    def recompute_gradient(self, solution: Solution) -> Solution:
        """The same solution, with a float64 gradient for every variable."""
        gradient = self.compute_gradient(solution.problem, solution.multipliers)
        return solution._replace(gradient=gradient, gradient_error=np.zeros(len(gradient)))

    def compute_gradient(self, problem: Dual, multipliers: Array) -> Array:
        targets, inverse_indices = deduplicate_rows(problem.rows)
        sources, weights = merge_duplicate_rows(problem.rows, multipliers)
        sums = self.gram.compute_exact_product(sources, weights, targets, self.resources.executor)
        return problem.linear + (sums if inverse_indices is None else sums[inverse_indices])

    def create_refitter(self, solution: Solution, candidates: Array | None = None) -> "Refitter":
        """For problems that differ from that of `solution` in their bounds. The refitter may omit
        the variables outside the ascending `candidates`, whose multipliers must be zero."""
        return Refitter(self)

    def plan_pair_batches(self, class_rows: Sequence[Array], weights: Array) -> "PairBatchPlan":
        """The class pairs that are faster to solve in bulk than one by one."""
        return PairBatchPlan()

    def allocate_pair_resources(
        self, class_rows: Sequence[Array], build_problem: PairProblemBuilder, pair_count: int
    ) -> "PairResources":
        return PairResources.from_even_split(self.resources, pair_count)


class Refitter:
    """Solves the folds of one problem. Their `tol` is so large that gaps are not certified."""

    variables: Array | slice = slice(None)  # the subset of the original variables in the folds

    def __init__(self, solver: Solver) -> None:
        self._solver = solver

    def preload_kernel_values(self) -> None:
        """A hint that many refits follow."""

    def refit_folds(self, problem: Dual, factors: Array, folds: Folds, tol: float) -> Array:
        """Update `folds` in place, for `problem` with its bounds multiplied by each row of
        `factors`. Return the indices of the folds that are left for `refit_fold`."""
        return np.arange(len(factors))

    def refit_fold(
        self, problem: Dual, settings: Settings, multipliers: Array, sums: Array
    ) -> Solution:
        """Solve one fold. `sums` is K times `multipliers`, which are close to `problem.start`."""
        return self._solver.solve_dual(problem, settings)


class BatchSolution(NamedTuple):
    """As `Solution`, with a leading axis of problems."""

    multipliers: Array
    sums: Array
    gradient_errors: Array  # one upper bound per problem
    rho: Array
    gaps: Array  # infinite for a problem that was not finished
    steps: Array


class PairBatch(abc.ABC):
    """Class pairs that are padded to one size. Every array has a leading axis of pairs."""

    classes: Array  # (pairs, 2), each pair in ascending order
    rows: Array
    signs: Array  # +1 for the first class
    weights: Array  # zero for the padding

    @abc.abstractmethod
    def solve_pairs(self, problems: Dual, settings: Settings) -> BatchSolution: ...

    @abc.abstractmethod
    def solve_folds(
        self, problems: Dual, factors: Array, starts: Array, settings: Settings
    ) -> Folds:
        """As `Refitter.refit_folds` for each pair, from its row of the multipliers `starts`."""


class PairBatchPlan(NamedTuple):
    """A batch holds kernel values, so the thread that solves it builds it. A builder returns None
    for an empty batch."""

    builders: Sequence[Callable[[], PairBatch | None]] = ()
    thread_count: int = 1


class PairResources(NamedTuple):
    """How many class pairs to solve at once, and the resources of each."""

    thread_count: int
    executor: Executor
    cache_bytes: float
    class_caches: Sequence[RowCache] = ()
    class_blocks: Sequence[ClassBlock] = ()

    @classmethod
    def from_even_split(cls, resources: Resources, pair_count: int) -> "PairResources":
        thread_count = max(1, min(resources.executor.size, pair_count))
        return cls(thread_count, resources.executor, resources.cache_bytes)

    def get_resources(self, pair: ClassPair) -> Resources:
        first, second = pair
        caches = (self.class_caches[first], self.class_caches[second]) if self.class_caches else ()
        blocks = (self.class_blocks[first], self.class_blocks[second]) if self.class_blocks else ()
        return Resources(
            self.executor.split_threads(self.thread_count), self.cache_bytes, caches, blocks
        )
