"""ADMM for Crammer and Singer's loss: for many classes and correlated or unscaled columns.

On such data, coordinate descent needs thousands of epochs, and Newton's method a hundred
factorisations of order classes * features. ADMM needs only one matrix of order features per class:

    multipliers = prox(centers, scores)
    weights    += inverse(ridge + sigma X'X) (X'(2 multipliers - centers) - ridge weights)

A class's matrix covers the working set: the rows in which its score is at or near the maximum. Each
round selects that set again from all the scores, and measures the duality gap. The method stops at
the target gap, or when the gap no longer decreases.
"""

import numpy as np

from widemargin.engine.linear.designs.base import sum_in_parallel
from widemargin.engine.linear.designs.row_access import (
    AnyRows,
    add_row,
    dot_row,
    prefetch_next_rows,
)
from widemargin.engine.linear.designs.stored import SECONDS_PER_ELEMENT, StoredDesign
from widemargin.engine.linear.problems.crammer_singer import CrammerSingerLoss, project_multipliers
from widemargin.engine.linear.problems.primal import NO_INTERCEPT, Primal
from widemargin.engine.linear.solvers.inverses import NonzeroColumnInverse
from widemargin.engine.linear.solvers.newton import MAX_INITIAL_CURVATURE
from widemargin.engine.linear.solvers.run import LinearRun
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit

RELAXATION = 1.8  # ADMM converges below 2, and its slowest modes in proportion
# A class is in a row's working set within this distance of the maximum, where the margin is 1.
WORKING_MARGIN = 0.3
# Rounds are long enough for the iterations to outweigh the factorisations. The first working sets
# are large and change quickly, so the rounds lengthen gradually.
MAX_ITERATIONS_PER_ROUND, ITERATION_INCREMENT = 50, 5
# Rounds in which the gap does not halve, after which Newton's method takes over.
MAX_STALLED_ROUNDS = 60
# Typical of problems on which coordinate descent is slow.
EXPECTED_ITERATIONS = 1500
# The matrices may have as many elements as this many of the largest that a solver may hold.
MAX_MATRIX_COUNT = 4
SOLVE_OVERHEAD_SECONDS = 2e-5  # per class and iteration, in Python


def estimate_admm_seconds(problem: Primal) -> float:
    """Return infinity for any other loss, or if the matrices would take too much memory."""
    design, loss = problem.design, problem.loss
    element_count = loss.n_outputs * design.n_features**2
    if not isinstance(loss, CrammerSingerLoss) or (
        element_count > MAX_MATRIX_COUNT * design.max_order**2
    ):
        return np.inf
    solve_seconds = element_count * SECONDS_PER_ELEMENT + loss.n_outputs * SOLVE_OVERHEAD_SECONDS
    return EXPECTED_ITERATIONS * (solve_seconds + design.n_rows * design.row_seconds)


def run_admm(run: LinearRun, design: StoredDesign) -> bool:
    """Return whether the run has finished."""
    solver, best_gap, stalled_rounds = _Admm(run, design), np.inf, 0
    while stalled_rounds < MAX_STALLED_ROUNDS and run.start_round():
        if run.certify_gap(solver.run_round()):
            return True
        stalled_rounds = 0 if run.gap < best_gap / 2 else stalled_rounds + 1
        best_gap = best_gap if stalled_rounds else run.gap
    return run.stop_reason is not None


class _Admm:
    def __init__(self, run: LinearRun, design: StoredDesign) -> None:
        assert isinstance(run.problem.loss, CrammerSingerLoss)
        self._run, self._design, self._loss = run, design, run.problem.loss
        self._inverses = [NonzeroColumnInverse(run.problem, run.executor) for _ in run.weights]
        self._sigma = MAX_INITIAL_CURVATURE / (
            design.compute_mean_squared_norm(run.executor) or 1.0
        )
        self._penalty_weights, self._round_count = run.problem.compute_penalty_weights(), 0
        run.weights -= run.weights.mean(axis=0)
        self._scores = run.compute_scores()

    def run_round(self) -> Array:
        """Iterate on a new working set, and return the scores."""
        run, is_working = self._run, self._select_working_set()
        inverses = self._factorize_classes(is_working)
        rows = np.flatnonzero(is_working.any(axis=0))
        mask = np.ascontiguousarray(is_working[:, rows].T)
        multipliers = np.ascontiguousarray(run.multipliers[:, rows].T)
        centers = multipliers.copy()
        self._round_count += 1
        for _ in range(min(MAX_ITERATIONS_PER_ROUND, ITERATION_INCREMENT * self._round_count)):
            run.executor.check_cancelled()
            self._update_weights(
                inverses, self._update_multipliers(rows, mask, centers, multipliers)
            )
        previous_scores, self._scores = self._scores, run.compute_scores()
        multiplier_change = np.linalg.norm(multipliers.T - run.multipliers[:, rows])
        score_change = np.linalg.norm((self._scores - previous_scores)[is_working])
        run.multipliers[:, rows] = multipliers.T
        # The best sigma is the ratio of the dual and primal distances to the optimum. The last
        # changes estimate it, so it moves halfway there on a log scale.
        if multiplier_change and score_change:
            ratio = multiplier_change / score_change / self._sigma
            self._sigma *= float(np.clip(ratio**0.5, 0.5, 2))
        return self._scores

    def _select_working_set(self) -> Array:
        """Return a mask of shape (classes, rows), outside which the multipliers stay zero."""
        loss = self._loss
        is_label = loss.labels == np.arange(loss.n_outputs)[:, None]
        excess = self._scores - is_label
        is_working = (excess >= excess.max(axis=0) - WORKING_MARGIN) | is_label
        is_working |= self._run.multipliers != 0
        return is_working & (is_working.sum(axis=0) > 1) & (loss.costs > 0)

    def _factorize_classes(self, is_working: Array) -> list[NonzeroColumnInverse]:
        ridge = self._penalty_weights[None].copy()
        # A free intercept needs some curvature in a class without working rows.
        ridge[0, -1] += (
            1e200 if self._run.problem.intercept_scaling == NO_INTERCEPT else self._sigma
        )
        curvatures, class_count = self._sigma * is_working, len(is_working)
        # From zero weights, every class has every row.
        matrix_count = 1 if (is_working == is_working[0]).all() else class_count
        for class_index in range(matrix_count):
            self._run.executor.check_cancelled()
            self._inverses[class_index].update(curvatures[class_index : class_index + 1], ridge)
        return self._inverses[:matrix_count] * (class_count // matrix_count)

    def _update_multipliers(
        self, rows: Array, mask: Array, centers: Array, multipliers: Array
    ) -> Array:
        """Return X'(2 multipliers - centers), with the proximal centers from before the update."""
        run, loss = self._run, self._loss

        def add_terms(batch: slice, total: Array) -> None:
            state = mask[batch], centers[batch], multipliers[batch]
            terms = loss.labels, loss.costs, self._sigma
            _update_rows(self._design.rows, rows[batch], *state, *terms, run.weights, total)

        row_seconds = 4 * self._design.row_seconds
        return sum_in_parallel(add_terms, run.weights.shape, len(rows), row_seconds, run.executor)

    def _update_weights(self, inverses: list[NonzeroColumnInverse], sums: Array) -> None:
        weights = self._run.weights
        residuals = sums - self._penalty_weights * weights
        steps = np.array(
            [inverse.matvec(rhs) for inverse, rhs in zip(inverses, residuals, strict=True)]
        )
        steps[:, -1] *= self._run.problem.intercept_scaling != NO_INTERCEPT
        # Adding one vector to every class changes only the penalty. The matrices overrate that
        # direction's curvature by orders of magnitude, so it is kept at its optimum of zero.
        weights += RELAXATION * (steps - steps.mean(axis=0))


@jit
def _update_rows(
    X: AnyRows,
    rows: Array,
    mask: Array,
    centers: Array,
    multipliers: Array,
    labels: Array,
    costs: Array,
    sigma: float,
    weights: Array,
    total: Array,
) -> None:
    for i, row in enumerate(rows):
        prefetch_next_rows(X, rows, i)
        values, label = multipliers[i], labels[row]
        for class_index in range(len(values)):
            values[class_index] = np.inf  # projected to zero
            if mask[i, class_index]:
                score = dot_row(X, row, weights[class_index]) + weights[class_index, -1]
                values[class_index] = centers[i, class_index] + sigma * (
                    (class_index == label) - score
                )
        project_multipliers(values, label, costs[row])
        for class_index in range(len(values)):
            reflection = 2 * values[class_index] - centers[i, class_index]
            if reflection:
                add_row(X, row, reflection, total[class_index])
                total[class_index, -1] += reflection
            centers[i, class_index] += RELAXATION * (values[class_index] - centers[i, class_index])
