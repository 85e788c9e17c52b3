"""The inputs that all the problems of one fit share, and the results of that fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.gram import Gram
from widemargin.engine.models.expansion import Coefficients
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.solver_status import SolverStatus
from widemargin.engine.solvers.interface import Resources, Settings, Solver


class FitContext(NamedTuple):
    gram: Gram
    settings: Settings
    resources: Resources
    solver_class: type[Solver]
    linear_features: Matrix | None = None  # X, if the kernel is linear

    def with_tol(self, tol: float) -> "FitContext":
        if tol == self.settings.tol:
            return self
        return self._replace(settings=self.settings._replace(tol=tol))

    def create_solver(self) -> Solver:
        return self.solver_class(self.gram, self.resources)


class BinaryModel(NamedTuple):
    """One decision function, and its solver's statistics."""

    rows: Array  # the row indices of the support vectors
    dual_coefficients: Array
    intercept: float
    gap: float = 0.0
    step_count: int = 0
    status: SolverStatus = SolverStatus.CONVERGED
    C: float = np.nan  # for a classifier, the C that gives the same model
    outlier_rows: Array | None = None  # rows that a ramp loss ignores
    epsilon: float = 0.0  # the tube half-width that nu-SVR found
    sigmoid: tuple[float, float] = (0.0, 0.0)  # log-odds = slope * score + offset
    weight_vector: Array | None = None  # of a linear kernel, if it was solved in the primal

    def get_coefficients(self, rows: Array) -> Array:
        """Return the coefficient of each of `rows`, which is zero for a non-support vector."""
        coefficients = np.zeros(max(rows.max(), self.rows.max(initial=0)) + 1)
        coefficients[self.rows] = self.dual_coefficients
        return coefficients[rows]


class KernelFit(NamedTuple):
    support: Array
    coefficients: Coefficients
    binary_models: Sequence[BinaryModel]
    vectors: Matrix | None = None  # if they are not the rows `support` of X

    @classmethod
    def from_binary_model(cls, binary_model: BinaryModel) -> "KernelFit":
        support_counts = np.array([len(binary_model.rows)], np.int32)
        coefficients = Coefficients(
            binary_model.dual_coefficients[None], np.array([binary_model.intercept]), support_counts
        )
        return cls(binary_model.rows, coefficients, [binary_model])
