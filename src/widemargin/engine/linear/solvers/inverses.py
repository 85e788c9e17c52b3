"""Exact and approximate inverses of the Hessian, ridge + X' curvatures X."""

import abc
import itertools

import numpy as np

from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, Primal
from widemargin.engine.linear.solvers.positive_definite import Cholesky
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor


class HessianInverse(abc.ABC):
    # Limits for the conjugate gradients that this inverse preconditions. An exact inverse needs no
    # steps.
    max_steps, tolerance = 300, 0.01

    def __init__(self, problem: Primal, executor: Executor) -> None:
        self.problem, self.design, self.executor = problem, problem.design, executor

    @abc.abstractmethod
    def update(self, curvatures: Array, ridge: Array) -> None: ...

    @abc.abstractmethod
    def matvec(self, rhs: Array) -> Array: ...


class CholeskyInverse(HessianInverse):
    """The Cholesky factorisation of the full Hessian."""

    max_steps = 0

    def __init__(self, problem: Primal, executor: Executor) -> None:
        super().__init__(problem, executor)
        self._row_weights, self._max_diagonal = np.zeros(self.design.n_rows), np.zeros(1)
        self._matrix, self._max_curvature = np.zeros((self.design.n_features + 1,) * 2), 1.0
        self._inexact_weight = (
            0.0  # the part of the matrix that `design.max_inexact_weight` applies to
        )

    def update(self, curvatures: Array, ridge: Array) -> None:
        self._factorize(curvatures, ridge, curvatures.max())

    def _factorize(self, curvatures: Array, ridge: Array, max_curvature: float) -> None:
        vars(self).pop("_factor", None)  # frees memory
        has_one_output = len(ridge) == 1
        matrix = (
            self._update_normal_matrix(curvatures[0], max_curvature)
            if has_one_output
            else self._build_multiclass_hessian(curvatures)
        )
        self._factor = Cholesky(matrix, ridge.ravel(), self.executor)

    def matvec(self, rhs: Array) -> Array:
        return self._factor.solve(rhs.ravel()).reshape(rhs.shape)

    def _update_normal_matrix(self, row_weights: Array, max_curvature: float) -> Array:
        """An increase of sigma scales most row weights by one ratio. The matrix is rescaled, and
        only the other rows are updated, until cancellation would become significant."""
        ratio = (max_curvature or 1.0) / self._max_curvature
        self._max_curvature = max_curvature or 1.0
        if ratio != 1:
            self._matrix *= ratio
            self._inexact_weight *= ratio
            self._max_diagonal, scaled = self._max_diagonal * ratio, self._row_weights * ratio
            self._row_weights = np.where(
                abs(scaled - row_weights) < 1e-14 * scaled, row_weights, scaled
            )
        change, self._row_weights = row_weights - self._row_weights, row_weights
        is_accurate = self._inexact_weight <= self.design.max_inexact_weight
        if is_accurate and np.count_nonzero(change != 0) < np.count_nonzero(row_weights != 0):
            self._matrix += self._compute_normal(change)
            self._max_diagonal = np.maximum(self._max_diagonal, self._matrix.diagonal())
            if (self._max_diagonal < 1e6 * (self._matrix.diagonal() + 1)).all():
                return self._matrix
        self._inexact_weight = 0.0
        self._matrix = self._compute_normal(row_weights)
        self._max_diagonal = self._matrix.diagonal().copy()
        return self._matrix

    def _compute_normal(self, row_weights: Array) -> Array:
        if (
            self.design.max_inexact_weight
            and (total := abs(row_weights).sum()) < self.design.max_inexact_weight
        ):
            self._inexact_weight += total
        return self.design.compute_normal_matrix(row_weights, self.executor)

    def _build_multiclass_hessian(self, curvatures: Array) -> Array:
        """With several outputs, only the differences between a row's scores have curvature."""
        n_outputs, size = len(curvatures), self.design.n_features + 1
        fractions = curvatures / np.maximum(curvatures.sum(axis=0), 1e-300)
        blocks = np.zeros((n_outputs, size, n_outputs, size))
        for a, b in itertools.combinations(range(n_outputs), 2):
            if (row_weights := curvatures[a] * fractions[b]).any():
                normal = self.design.compute_normal_matrix(row_weights, self.executor)
                blocks[a, :, b] = blocks[b, :, a] = -normal
                blocks[a, :, a] += normal
                blocks[b, :, b] += normal
        if (
            self.problem.intercept_scaling == FREE_INTERCEPT
        ):  # raising every intercept changes nothing
            blocks[:, -1, :, -1] += blocks[:, -1, :, -1].diagonal().min()
        return blocks.reshape(n_outputs * size, -1)


class NonzeroColumnInverse(CholeskyInverse):
    """For one output. Columns that are zero in every row with curvature, such as the border of an
    image, are omitted from the factorisation."""

    def _factorize(self, curvatures: Array, ridge: Array, max_curvature: float) -> None:
        matrix, self._ridge = self._update_normal_matrix(curvatures[0], max_curvature), ridge[0]
        self._nonzero_columns = columns = np.union1d(
            matrix.diagonal().nonzero()[0], len(matrix) - 1
        )
        self._factor = Cholesky(
            matrix[columns].take(columns, axis=1), self._ridge[columns], self.executor
        )

    def matvec(self, rhs: Array) -> Array:
        solution = rhs / self._ridge
        solution[self._nonzero_columns] = self._factor.solve(rhs[self._nonzero_columns])
        return solution


class SampledInverse(CholeskyInverse):
    """The Hessian of a weighted sample of the rows.

    A row is drawn with a probability proportional to its leverage: the fraction of the curvature in
    its direction that it supplies. Every direction is then represented about equally well, however
    uneven the data. The leverages are estimated from the sample's own Hessian, which overestimates
    exactly those rows whose directions the sample lacks.
    """

    max_steps = HessianInverse.max_steps
    # Per column: the rows in the initial uniform sample, and the most that a later draw adds. With
    # k rows per unit of leverage, each step of conjugate gradients reduces the error about k times.
    INITIAL_ROWS, MAX_ADDED_ROWS, ROWS_PER_LEVERAGE = 2, 18, 12
    # This many random probes estimate each leverage to within a third, and cost less than the
    # Hessian work that they save.
    PROBE_COUNT = 16
    # A change in this fraction of the curvature can add directions that the sample lacks.
    STALE_FRACTION = 0.1

    def __init__(self, problem: Primal, executor: Executor) -> None:
        super().__init__(problem, executor)
        n_rows, self._generator = self.design.n_rows, np.random.default_rng(0)
        self._uniform_draws = self._generator.random(n_rows)
        self._leverage_curvatures = np.zeros(n_rows)
        self._probabilities = np.full(
            n_rows, min(1, self.INITIAL_ROWS * len(self._matrix) / n_rows)
        )

    def update(self, curvatures: Array, ridge: Array) -> None:
        ridge, (row_weights,) = ridge.copy(), curvatures
        ridge[0, -1] += 1e-8 * row_weights.max()  # the sample may contain no row with curvature
        self._factorize(self._sample_curvatures(curvatures), ridge, row_weights.max())
        is_stale = (
            abs(row_weights - self._leverage_curvatures).sum()
            > self.STALE_FRACTION * row_weights.sum()
        )
        if is_stale and (self._probabilities[row_weights > 0] < 1).any():
            self._increase_probabilities(row_weights)
            self._factorize(self._sample_curvatures(curvatures), ridge, row_weights.max())

    def _sample_curvatures(self, curvatures: Array) -> Array:
        return curvatures * (self._uniform_draws < self._probabilities) / self._probabilities

    def _increase_probabilities(self, row_weights: Array) -> None:
        noise = self._generator.standard_normal((self.PROBE_COUNT, len(self._matrix)))
        probes = np.array([self._factor.solve_upper(sample) for sample in noise])
        scores = self.design.matvec(probes, self.executor)
        leverages = np.minimum(
            1, row_weights * np.einsum("pr,pr->r", scores, scores) / self.PROBE_COUNT
        )
        max_rows_per_leverage = self.MAX_ADDED_ROWS * len(self._matrix) / leverages.sum()
        target_probabilities = leverages * min(self.ROWS_PER_LEVERAGE, max_rows_per_leverage)
        # A small increase is not worth reweighting a sampled row.
        self._probabilities = np.where(
            target_probabilities > 1.5 * self._probabilities,
            np.minimum(1, target_probabilities),
            self._probabilities,
        )
        self._leverage_curvatures = row_weights


class WoodburyInverse(HessianInverse):
    """Uses the Woodbury identity, with one unknown per rank-one term of the loss's Hessian.

    Its subtraction cancels badly at large curvatures, so a few steps refine the result.
    """

    max_steps, tolerance = 10, 1e-8

    def __init__(self, problem: Primal, executor: Executor) -> None:
        super().__init__(problem, executor)
        self._cached_rows, self._products = np.empty(0, np.intp), np.empty((0, 0))

    def update(self, curvatures: Array, ridge: Array) -> None:
        vars(self).pop("_factor", None)  # frees memory
        self._rows, self._vectors, coefficients = self.problem.loss.decompose_hessian(curvatures)
        self._has_curvature = curvatures != 0
        matrix = self._update_row_products()
        if len(ridge) > 1:
            matrix *= self._vectors.T @ self._vectors
        self._factor = Cholesky(matrix, 1 / coefficients, self.executor)
        self._intercept_solutions = np.array(
            [self._factor.solve(vector) for vector in self._vectors]
        )
        complement = self._intercept_solutions @ self._vectors.T
        if self.problem.intercept_scaling == FREE_INTERCEPT and len(ridge) > 1:
            complement += complement.diagonal().min()
        self._schur_complement = Cholesky(complement, ridge[:, -1], self.executor)

    def matvec(self, rhs: Array) -> Array:
        direction = rhs.copy()
        direction[:, -1] = 0
        scores = self.design.matvec_masked(direction, self._has_curvature, self.executor)
        unknowns = self._factor.solve((scores[:, self._rows] * self._vectors).sum(axis=0))
        intercepts = self._schur_complement.solve(rhs[:, -1] - self._vectors @ unknowns)
        unknowns += intercepts @ self._intercept_solutions
        row_weights = [
            np.bincount(self._rows, vector * unknowns, self.design.n_rows)
            for vector in self._vectors
        ]
        direction -= self.design.rmatvec(np.array(row_weights), self.executor)
        direction[:, -1] = intercepts
        return direction

    def _update_row_products(self) -> Array:
        """Products of rows that lost their curvature stay cached while those rows are a
        minority."""
        cache_indices = np.full(self.design.n_rows, -1)
        cache_indices[self._cached_rows] = np.arange(len(self._cached_rows))
        if len(new_rows := np.unique(self._rows[cache_indices[self._rows] < 0])):
            if len(self._cached_rows) + len(new_rows) > min(
                2 * len(self._rows), self.design.max_order
            ):
                is_kept = np.isin(self._cached_rows, self._rows)
                self._cached_rows = self._cached_rows[is_kept]
                self._products = self._products[is_kept][:, is_kept]
            count = len(self._cached_rows)
            self._cached_rows = np.append(self._cached_rows, new_rows) if count else new_rows
            new_products = self.design.compute_row_products(
                new_rows, self._cached_rows, self.executor
            )
            self._products = np.block([[self._products, new_products[:, :count].T], [new_products]])
            cache_indices[self._cached_rows] = np.arange(len(self._cached_rows))
        return self._products[cache_indices[self._rows]].take(cache_indices[self._rows], axis=1)


class DiagonalInverse(HessianInverse):
    """When few rows have curvature, many eigenvalues are exactly 1, and the full diagonal would
    spread them out. The diagonal is then scaled by 0.01, and the tolerance is tighter."""

    _total_curvature = 0.0  # at the last computation of the diagonal

    def update(self, curvatures: Array, ridge: Array) -> None:
        is_tall = self.problem.loss.compute_hessian_rank(curvatures) > ridge.size
        diagonal_scale, self.tolerance = (1.0, 0.05) if is_tall else (0.01, 0.01)
        if not (
            is_tall and 0.7 * self._total_curvature < curvatures.sum() < self._total_curvature / 0.7
        ):
            self._total_curvature = curvatures.sum()
            self._diagonals = [
                self.design.compute_normal_diagonal(row_weights, self.executor)
                for row_weights in curvatures
            ]
        self._scales = 1 / (ridge + diagonal_scale * np.array(self._diagonals))

    def matvec(self, rhs: Array) -> Array:
        return self._scales * rhs
