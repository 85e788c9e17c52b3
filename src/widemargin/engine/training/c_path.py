"""The regularization path: the folds of one class pair or regression, for ascending C values."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.training.context import BinaryModel, FitContext
from widemargin.engine.training.fold_solver import FoldSolver
from widemargin.engine.training.formulations import CFormulation, Examples, sum_per_row
from widemargin.engine.training.initialization import (
    compute_warm_start_scale,
    prefers_linear_engine,
)


class CPath:
    """`weights` has one row per fold. `formulation.C` is 1, and `solve_at` scales the bounds."""

    def __init__(
        self,
        context: FitContext,
        formulation: CFormulation,
        rows: Array,
        targets: Array,
        weights: Array,
    ) -> None:
        self.context, self.formulation, self.weights = context, formulation, weights
        self._examples = Examples(rows, targets, np.ones(len(rows)))
        self._problem = formulation.build_dual(self._examples)
        self._bound_factors = weights.repeat(formulation.variables_per_row, axis=1)
        self._uses_linear_engine = prefers_linear_engine(context, len(rows))
        solver = context.create_solver()
        start = solver.evaluate_start(self._problem, context.settings.monitor)
        refitter = solver.create_refitter(start)
        refitter.preload_kernel_values()
        tol = formulation.compute_tolerance(context.settings.tol, self._examples)
        self._solver = FoldSolver(context.with_tol(tol), refitter, start, len(weights))
        self._last_C: float | None = None

    def solve_at(self, C: float, warm_starts: list[BinaryModel]) -> list[BinaryModel]:
        """Return one model per fold. The first call starts from `warm_starts`, if there is one for
        each fold."""
        initial_points, rows = self._prepare_initial_points(C, warm_starts), self._examples.rows
        initial_multipliers = (
            np.repeat(initial_points, self.formulation.variables_per_row, axis=1)
            if initial_points
            else None
        )
        folds = self._solver.solve(self._problem, C * self._bound_factors, initial_multipliers)
        self._last_C = C
        parameters = self.formulation.extract_parameters(self._examples, folds.rho)
        intercepts = parameters.intercept.tolist()
        status = max(self._solver.statuses)
        return [
            BinaryModel(
                rows[coefficients != 0],
                coefficients[coefficients != 0],
                intercept,
                status=status,
                C=C,
                weight_vector=weight_vector,
            )
            for coefficients, intercept, weight_vector in zip(
                sum_per_row(folds.multipliers, len(rows)),
                intercepts,
                self._solver.weight_vectors,
                strict=True,
            )
        ]

    def _prepare_initial_points(self, C: float, warm_starts: list[BinaryModel]) -> list[Array]:
        """Return an initial point per fold, or an empty list if the folds resume from their current
        solutions."""
        starts: Sequence[BinaryModel | None] = warm_starts
        if self._uses_linear_engine:  # the linear engine is faster from a cold start
            starts = [None] * len(self.weights)
        elif self._last_C is not None:
            folds = zip(self._solver.folds.multipliers, self._bound_factors, strict=True)
            scales = [compute_warm_start_scale(*fold, self._last_C, C) for fold in folds]
            self._solver.rescale(np.array(scales))
            return []
        if len(starts) != len(self.weights):
            return []
        formulation = dataclasses.replace(self.formulation, C=C)
        initial_points = (
            formulation.compute_initial_point(
                self.context, self._examples._replace(weights=fold_weights, warm_start=start)
            )
            for fold_weights, start in zip(self.weights, starts, strict=True)
        )
        return [
            np.zeros(self.weights.shape[1]) if initial_point is None else initial_point
            for initial_point in initial_points
        ]
