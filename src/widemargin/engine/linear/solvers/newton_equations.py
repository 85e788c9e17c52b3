"""The Newton system, (ridge + X' curvatures X) direction = rhs, and the choice of its solver.

The system is factorised in the space of the weights, or by the Woodbury identity in that of the
rows with curvature, if those are fewer. Conjugate gradients solve it when neither matrix fits in
memory, or when a sampled Hessian is much cheaper.
"""

import numpy as np

from widemargin.engine.linear.designs.base import MAX_ORDER
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, NO_INTERCEPT, Primal
from widemargin.engine.linear.solvers.inverses import (
    CholeskyInverse,
    DiagonalInverse,
    HessianInverse,
    SampledInverse,
    WoodburyInverse,
)
from widemargin.engine.linear.solvers.positive_definite import solve_conjugate_gradients
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor

# Beyond this order, a sampled Hessian and a few products are faster than the full Hessian. With a
# non-smooth loss few rows have curvature, so the threshold is `MAX_ORDER` instead.
MIN_SAMPLED_ORDER = 600
# Below this order, factorising takes less time than the products that the Woodbury identity needs.
MIN_WOODBURY_ORDER = 300
# After conjugate gradients have failed to converge, matrices of up to 512 MB are allowed.
MAX_FALLBACK_ORDER = 8000


class NewtonEquations:
    """Persists between steps, so that the inverse can reuse most of its matrix."""

    def __init__(self, problem: Primal, executor: Executor) -> None:
        self.problem, self.executor = problem, executor
        self._inverse: HessianInverse | None = None
        self._max_order, self._n_products = problem.design.max_order, 0

    def update(self, curvatures: Array) -> None:
        problem, loss = self.problem, self.problem.loss
        ridge = np.tile(problem.compute_penalty_weights(), (loss.n_outputs, 1))
        # If no row has curvature, nothing else limits the intercept's step.
        if problem.intercept_scaling == FREE_INTERCEPT:
            max_curvatures = curvatures.max(axis=1)
            fallback_curvature = max_curvatures.max() or loss.costs.max() / loss.scale
            ridge[:, -1] = np.where(max_curvatures, 1e-14 * max_curvatures, fallback_curvature)
        elif problem.intercept_scaling == NO_INTERCEPT:
            ridge[:, -1] = 1e200
        self._curvatures, self._ridge = curvatures, ridge
        if (
            isinstance(self._inverse, DiagonalInverse)
            and self._n_products >= self._inverse.max_steps
        ):
            self._max_order = max(self._max_order, MAX_FALLBACK_ORDER)
        inverse_class, self._n_products = self._select_inverse(), 0
        # Frees memory.
        self._inverse = self._inverse if type(self._inverse) is inverse_class else None
        self._inverse = self._inverse or inverse_class(problem, self.executor)
        self._inverse.update(curvatures, ridge)

    def solve(self, rhs: Array) -> Array:
        inverse = self._inverse
        assert inverse is not None
        if inverse.max_steps:
            limits = inverse.max_steps, inverse.tolerance
            direction = solve_conjugate_gradients(
                self._multiply_hessian, inverse.matvec, rhs, *limits
            )
        else:
            direction = inverse.matvec(rhs)
        direction[:, -1] *= self.problem.intercept_scaling != NO_INTERCEPT
        return direction

    def _select_inverse(self) -> type[HessianInverse]:
        design, loss = self.problem.design, self.problem.loss
        order = loss.n_outputs * design.n_features
        fits_in_memory = order <= self._max_order
        if design.has_row_products and order > MIN_WOODBURY_ORDER:
            rank = loss.compute_hessian_rank(self._curvatures)
            # A new method must rebuild its matrix, so the threshold has hysteresis.
            max_rank_fraction = 0.8 if isinstance(self._inverse, WoodburyInverse) else 0.5
            if 0 < rank <= (max_rank_fraction * order if fits_in_memory else self._max_order):
                return WoodburyInverse
        if not fits_in_memory:
            return DiagonalInverse
        is_large = order > (MIN_SAMPLED_ORDER if loss.is_smooth else MAX_ORDER)
        is_recomputed = design.max_order == np.inf
        return (
            SampledInverse
            if is_large and is_recomputed and loss.n_outputs == 1
            else CholeskyInverse
        )

    def _multiply_hessian(self, vector: Array) -> Array:
        self.executor.check_cancelled()
        self._n_products += 1
        design, curvatures = self.problem.design, self._curvatures
        if len(curvatures) == 1:
            return self._ridge * vector + design.compute_normal_product(
                curvatures[0], vector, self.executor
            )
        score_change = design.matvec_masked(vector, curvatures != 0, self.executor)
        row_products = self.problem.loss.apply_hessian(curvatures, score_change)
        return self._ridge * vector + design.rmatvec(row_products, self.executor)
