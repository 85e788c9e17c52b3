"""The subproblem of proximal Newton: a quadratic in some of the weights, plus their L1 penalty.

Coordinate descent solves it until the largest violation has fallen by a fixed factor.
"""

import abc

import numpy as np
from scipy import sparse

from widemargin.engine.linear.designs.base import MAX_ORDER
from widemargin.engine.linear.designs.row_access import SparseRows, add_row, dot_row
from widemargin.engine.linear.designs.stored import to_sparse_rows
from widemargin.engine.linear.solvers.positive_definite import Cholesky
from widemargin.engine.linear.solvers.run import LinearRun
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit, jit_internal

# The quadratic model is valid only until a row's curvature changes, so it is solved inexactly.
VIOLATION_REDUCTION = 0.02
# An inexact solution is still a descent direction, so these limits only bound the time.
MAX_FACTORIZATIONS, MAX_SPARSE_EPOCHS = 20, 300


class Lasso(abc.ABC):
    """The subproblem over `columns`, plus the intercept if the model has one."""

    def __init__(self, run: LinearRun, columns: Array, gradient: Array) -> None:
        if run.problem.intercept_scaling:
            columns = np.append(columns, run.problem.design.n_features)
        self.columns, self.penalties = columns, run.problem.compute_penalty_weights()[columns]
        self.weights, self.gradient = run.weights[0, columns], gradient[columns]
        self.executor = run.executor
        violations = _compute_violations(self.weights, self.gradient, self.penalties)
        self.tolerance = VIOLATION_REDUCTION * violations.max(initial=0)

    @abc.abstractmethod
    def solve_weights(self) -> Array: ...


def build_lasso(run: LinearRun, curvatures: Array, columns: Array, gradient: Array) -> Lasso:
    """If the Hessian of `columns` is too large, a sparse X is read directly, and for a dense X only
    the columns with the largest violations are optimised."""
    design = run.problem.design
    if len(columns) > MAX_ORDER:
        if design.sparse_rows is not None:
            return _SparseLasso(run, columns, gradient, design.sparse_rows, curvatures)
        violations = _compute_violations(run.weights[0, columns], gradient[columns], 1.0)
        columns = np.sort(columns[np.argpartition(violations, -MAX_ORDER)[-MAX_ORDER:]])
    return _HessianLasso(
        run, columns, gradient, design.compute_normal_matrix(curvatures, run.executor, columns)
    )


class _HessianLasso(Lasso):
    """Coordinate descent finds the nonzero weights. If it converges slowly, their linear system is
    solved directly."""

    def __init__(self, run: LinearRun, columns: Array, gradient: Array, hessian: Array) -> None:
        super().__init__(run, columns, gradient)
        self._hessian = np.ascontiguousarray(hessian[: len(self.columns), : len(self.columns)])
        np.fill_diagonal(self._hessian, _make_positive(self._hessian.diagonal()))

    def solve_weights(self) -> Array:
        size = len(self.weights)
        epoch_count = max(10, size // 20)  # together about as costly as a factorisation
        tolerance = self.tolerance * (1e-6 if size < 64 else 1)  # cheaper than another Newton step
        for _ in range(MAX_FACTORIZATIONS):
            self.executor.check_cancelled()
            state = self.gradient, self.weights, self.penalties
            if _run_dense_epochs(self._hessian, *state, tolerance, epoch_count) <= tolerance:
                break
            self._solve_active_set()
        return self.weights

    def _solve_active_set(self) -> None:
        """Minimise with the current signs, fixing each weight that reaches zero on the way."""
        active = ((self.weights != 0) | (self.penalties == 0)).nonzero()[0]
        if not len(active):
            return
        weights = self.weights[active]
        penalties = self.penalties[active]
        hessian_rows = self._hessian[active]
        # With fewer active rows than weights the block is singular, and the updates below would
        # cancel.
        block = hessian_rows.take(active, axis=1)
        factor = Cholesky(block, 1e-10 * block.diagonal(), self.executor)
        direction = factor.solve(-self.gradient[active] - penalties * np.sign(weights))
        fixed_updates, is_free = np.empty((len(active), len(active))), np.ones(len(active), bool)
        for count in range(len(active)):
            self.executor.check_cancelled()
            crosses_zero = (direction * weights < 0) & (penalties > 0)
            max_steps = np.divide(-weights, direction, np.ones(len(active)), where=crosses_zero)
            step = min(1.0, max_steps[blocking := max_steps.argmin()])
            weights += step * direction
            if step == 1:
                break
            # The column of the inverse Hessian, conditional on the weights that are already fixed.
            column = (
                factor.solve(np.arange(len(active)) == blocking)
                - fixed_updates[:count, blocking] @ fixed_updates[:count]
            )
            weights[blocking], is_free[blocking] = 0.0, False
            if not column[blocking] > 0:
                break
            fixed_updates[count] = column / np.sqrt(column[blocking])
            direction = (
                (1 - step) * (direction - direction[blocking] / column[blocking] * column) * is_free
            )
        self.gradient += (weights - self.weights[active]) @ hessian_rows
        self.weights[active] = weights


class _SparseLasso(Lasso):
    def __init__(
        self, run: LinearRun, columns: Array, gradient: Array, rows: SparseRows, curvatures: Array
    ) -> None:
        super().__init__(run, columns, gradient)
        active_rows = curvatures.nonzero()[0]
        block = rows.to_csr(len(gradient) - 1)[active_rows].T.tocsr()[columns]
        block = sparse.vstack([block, sparse.csr_array(np.ones((1, len(active_rows))))], "csr")
        block.sum_duplicates()
        block.data *= np.sqrt(curvatures[active_rows])[block.indices]
        self._diagonal = _make_positive(block.power(2).sum(axis=1))
        self._block, self._scores = to_sparse_rows(block), np.zeros(len(active_rows))

    def solve_weights(self) -> Array:
        generator, state = np.random.default_rng(0), (self.gradient, self.weights, self.penalties)
        for _ in range(MAX_SPARSE_EPOCHS):
            self.executor.check_cancelled()
            order = generator.permutation(len(self.weights))
            violation = _run_sparse_epoch(self._block, self._diagonal, order, self._scores, *state)
            if violation <= self.tolerance:
                break
        return self.weights


def _compute_violations(weights: Array, gradient: Array, penalties: Array | float) -> Array:
    return np.where(
        weights, np.abs(gradient + penalties * np.sign(weights)), abs(gradient) - penalties
    )


def _make_positive(diagonal: Array) -> Array:
    """A column that is zero in every row with curvature still needs a finite step."""
    return diagonal * (1 + 1e-13) + 1e-12 * (diagonal <= 0)


@jit_internal
def _minimize_coordinate(
    weight: float, derivative: float, curvature: float, penalty: float
) -> float:
    target = weight * curvature - derivative
    return (max(target - penalty, 0.0) + min(target + penalty, 0.0)) / curvature


@jit
def _run_dense_epochs(
    hessian: Array,
    gradient: Array,
    weights: Array,
    penalties: Array,
    tolerance: float,
    epoch_count: int,
) -> float:
    """Return the largest violation in the last epoch."""
    max_violation = 0.0
    for _ in range(epoch_count):
        max_violation = 0.0
        for j in range(len(weights)):
            new = _minimize_coordinate(weights[j], gradient[j], hessian[j, j], penalties[j])
            change, hessian_row = new - weights[j], hessian[j]
            max_violation = max(max_violation, abs(change) * hessian[j, j])
            if abs(change) * hessian[j, j] > tolerance / 4 or (new == 0 and change != 0):
                weights[j] = new
                for k in range(len(gradient)):
                    gradient[k] += change * hessian_row[k]
        if max_violation <= tolerance:
            break
    return max_violation


@jit
def _run_sparse_epoch(
    block: SparseRows,
    diagonal: Array,
    order: Array,
    scores: Array,
    initial_gradient: Array,
    weights: Array,
    penalties: Array,
) -> float:
    """`scores` is block' times the change of the weights so far."""
    max_violation = 0.0
    for j in order:
        derivative = initial_gradient[j] + dot_row(block, j, scores)
        new = _minimize_coordinate(weights[j], derivative, diagonal[j], penalties[j])
        if new != weights[j]:
            add_row(block, j, new - weights[j], scores)
            max_violation = max(max_violation, abs(new - weights[j]) * diagonal[j])
            weights[j] = new
    return max_violation
