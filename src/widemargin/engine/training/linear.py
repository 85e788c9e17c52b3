"""Trains linear models: one problem per class or target, in the coordinates of the input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.linear.designs.base import Design
from widemargin.engine.linear.problems.losses import Loss
from widemargin.engine.linear.problems.primal import Primal
from widemargin.engine.linear.solvers.run import LinearSettings
from widemargin.engine.linear.solvers.selection import LinearFit, LinearStart, solve_linear
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.runtime.threads import MIN_PARALLEL_SECONDS, Executor

# This gap is small because the multipliers converge more slowly than the objective.
MULTIPLIER_DUALITY_GAP = 1e-8
MAX_SQUARED_MAGNITUDE = 1e280  # leaves room for sums in float64


class ObjectiveBounds(NamedTuple):
    objective: float
    lower_bound: float  # on the optimal objective


def build_checked_design(X: Matrix, allow_shift: bool, executor: Executor) -> Design:
    design, squared_magnitude = select_dataset(X).build_design(allow_shift, executor)
    if not squared_magnitude < MAX_SQUARED_MAGNITUDE:
        raise ValueError("The data's values overflow float64 when squared. Scale the columns.")
    return design


class LinearTrainer:
    """Fits models to one design. Weights are passed and returned in the input's coordinates."""

    def __init__(
        self,
        design: Design,
        intercept_scaling: float,
        is_l1: bool,
        settings: LinearSettings,
        executor: Executor,
    ) -> None:
        self.design = design
        self.intercept_scaling = intercept_scaling
        self.is_l1 = is_l1
        self.settings = settings
        self.executor = (
            executor if design.n_rows * design.row_seconds > MIN_PARALLEL_SECONDS else Executor()
        )

    def compute_scores(self, weights: Array) -> Array:
        return self.design.matvec(self._to_design_coordinates(weights), self.executor)

    def fit(
        self,
        losses: Sequence[Callable[[], Loss]],
        start: LinearStart | None,
        keep_multipliers: bool,
        tol_override: float | None = None,
    ) -> LinearFit:
        """Solve independent problems in parallel. Each loss is built just before it is solved."""
        self.settings.monitor.add_tasks(len(losses))
        settings = self.settings._replace(tol=tol_override or self.settings.tol)

        def fit_problem(problem_index: int) -> LinearFit:
            outputs = slice(problem_index, None if len(losses) == 1 else problem_index + 1)
            problem_start = None
            if start is not None:
                multipliers = None if start.multipliers is None else start.multipliers[outputs]
                problem_start = LinearStart(
                    self._to_design_coordinates(start.weights[outputs]), multipliers
                )
            if len(losses) > 1 and settings.monitor.is_expired():
                weights = (
                    self._build_rejecting_weights()
                    if problem_start is None
                    else problem_start.weights
                )
                return LinearFit(weights, None, 1.0, 0, SolverStatus.MAX_TIME)
            problem = Primal(
                self.design, losses[problem_index](), self.intercept_scaling, self.is_l1
            )
            executor = self.executor.split_threads(len(losses))
            result = solve_linear(
                problem, settings, executor, problem_start, refine=tol_override is None
            )
            if (
                len(losses) > 1
                and not result.weights.any()
                and result.status == SolverStatus.MAX_TIME
            ):
                result = result._replace(weights=self._build_rejecting_weights())
            return result if keep_multipliers else result._replace(multipliers=None)

        with limit_blas_threads():
            fits = self.executor.map(fit_problem, range(len(losses)))
        weights = np.concatenate([problem_fit.weights for problem_fit in fits])
        multipliers = np.zeros((len(weights), self.design.n_rows)) if keep_multipliers else None
        for problem_index, problem_fit in enumerate(fits):
            if multipliers is not None and problem_fit.multipliers is not None:
                multipliers[problem_index : problem_index + len(problem_fit.multipliers)] = (
                    problem_fit.multipliers
                )
        return LinearFit(
            self._to_input_coordinates(weights),
            multipliers,
            max(problem_fit.gap for problem_fit in fits),
            max(problem_fit.rounds for problem_fit in fits),
            max(problem_fit.status for problem_fit in fits),
            sum(problem_fit.objective for problem_fit in fits),
        )

    def _build_rejecting_weights(self) -> Array:
        """Return weights for a class that timed out: every row gets the negative class's score."""
        return np.append(np.zeros(self.design.n_features), -1.0 if self.intercept_scaling else 0.0)[
            None
        ]

    def evaluate_optimality(
        self, losses: Sequence[Callable[[], Loss]], weights: Array
    ) -> tuple[Array, list[ObjectiveBounds]]:
        """Return the optimal multipliers, and per problem, the objective at `weights` and a lower
        bound on the optimum."""
        fit, bounds = self.fit(losses, LinearStart(weights), True, MULTIPLIER_DUALITY_GAP), []
        assert fit.multipliers is not None
        for problem_index, make_loss in enumerate(losses):
            outputs = slice(problem_index, None if len(losses) == 1 else problem_index + 1)
            problem = Primal(self.design, make_loss(), self.intercept_scaling, self.is_l1)
            objective = problem.compute_objective(
                weights[outputs], self.compute_scores(weights[outputs])
            )
            multipliers = problem.make_feasible(fit.multipliers[outputs])
            sums = self.design.rmatvec(multipliers, self.executor)
            bounds.append(
                ObjectiveBounds(objective, problem.compute_lower_bound(multipliers, sums))
            )
        return fit.multipliers, bounds

    def _to_design_coordinates(self, weights: Array) -> Array:
        used_columns = self.design.used_columns
        return self._shift_intercepts(
            weights if used_columns is None else weights.take(np.append(used_columns, -1), 1), 1
        )

    def _to_input_coordinates(self, weights: Array) -> Array:
        if self.design.used_columns is None:
            return self._shift_intercepts(weights, -1)
        input_weights = np.zeros((len(weights), self.design.n_input_features + 1))
        input_weights[:, np.append(self.design.used_columns, -1)] = self._shift_intercepts(
            weights, -1
        )
        return input_weights

    def _shift_intercepts(self, weights: Array, sign: int) -> Array:
        if self.design.shift.any():
            weights = weights.copy()
            weights[:, -1] += sign * np.einsum("of,f->o", weights[:, :-1], self.design.shift)
        return weights
