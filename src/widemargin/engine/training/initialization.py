"""Initial multipliers for the kernel solver, which then converges and certifies the solution."""

import numpy as np

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.kernels.low_rank import compute_low_rank_features
from widemargin.engine.linear.designs.base import Design
from widemargin.engine.linear.designs.small import build_local_design
from widemargin.engine.linear.problems.losses import LossTerms, ScalarLoss
from widemargin.engine.linear.problems.primal import FREE_INTERCEPT, Primal
from widemargin.engine.linear.solvers.run import LinearSettings
from widemargin.engine.linear.solvers.selection import solve_linear
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.solvers.storage import StoragePolicy, is_single_tile
from widemargin.engine.training.context import BinaryModel, FitContext
from widemargin.engine.training.linear import build_checked_design

# A relative duality gap of this fraction of `tol` usually brings the KKT gap within `tol`.
GAP_PER_TOL = 1e-3
# Factorizing up to this rank costs about as much as the steps taken before a stall is detected.
MAX_RANK = 1500
MAX_ROUNDS = 1000  # a problem that needs more rounds is left to the kernel solver
# Up to this many wide rows, SMO on the full kernel matrix was at worst 1.4 times slower than the
# linear engine, and at best 40 times faster.
MAX_WIDE_ROWS = 6000
# If more than this fraction of the support vectors are at their bound, the multipliers are expected
# to scale with C.
MIN_BOUNDED_FRACTION = 0.3


def prefers_linear_engine(context: FitContext, n_rows: int) -> bool:
    """Return whether the kernel is linear and the problem is not a cheap single tile. `max_iter`
    counts steps of the kernel solver, so with that limit only the kernel solver runs."""
    is_cheap = n_rows <= MAX_WIDE_ROWS if context.gram.is_compute_bound else is_single_tile(n_rows)
    has_step_limit = context.settings.max_steps < np.inf
    return context.linear_features is not None and not is_cheap and not has_step_limit


def compute_linear_start(context: FitContext, rows: Array, terms: LossTerms) -> Array | None:
    """Return the linear engine's multipliers, or None if that engine is not preferred."""
    if not prefers_linear_engine(context, len(rows)) or terms.costs.max() == np.inf:
        return None
    return _solve_linear_multipliers(context, *build_design(context, rows), terms)


def build_design(context: FitContext, rows: Array) -> tuple[Design, Array]:
    """Return a design that contains `rows` of a linear kernel's X, and their indices in it."""
    X = context.linear_features
    assert X is not None
    if len(rows) == X.shape[0] or select_dataset(X).cluster:  # the other rows get zero cost
        return build_checked_design(X, True, context.resources.executor), rows
    return build_local_design(X[np.sort(rows)], True), np.argsort(np.argsort(rows))


def build_loss(design: Design, indices: Array, terms: LossTerms) -> ScalarLoss:
    """Return the loss with `terms` for the rows at `indices`, and zero cost for the other rows."""
    targets, costs = np.ones(design.n_rows), np.zeros(design.n_rows)
    targets[indices], costs[indices] = terms.targets, terms.costs
    return ScalarLoss(terms._replace(targets=targets, costs=costs))


def compute_low_rank_start(context: FitContext, rows: Array, terms: LossTerms) -> Array | None:
    """Return the linear engine's multipliers if the kernel matrix has a low rank, and otherwise
    None. Such a problem is nearly a linear program, whose many vertices decomposition would visit
    one by one."""
    if context.gram.is_distributed:  # the factor would have to fit in this process
        return None
    max_rank_in_memory = (
        StoragePolicy(context.gram, context.resources).available_bytes / 16 / len(rows)
    )
    with limit_blas_threads():
        max_rank = int(min(MAX_RANK, len(rows) / 2, max_rank_in_memory))
        features = compute_low_rank_features(
            context.gram, rows, max_rank, context.resources.executor
        )
    if features is None or not features.size:
        return None
    return _solve_linear_multipliers(
        context, build_local_design(features, False), np.arange(len(rows)), terms
    )


def _solve_linear_multipliers(
    context: FitContext, design: Design, indices: Array, terms: LossTerms
) -> Array | None:
    """Return the multipliers of the rows at `indices` of the design, or None if inaccurate."""
    settings, loss = context.settings, build_loss(design, indices, terms)
    linear_settings = LinearSettings(
        GAP_PER_TOL * settings.tol, MAX_ROUNDS, settings.monitor.without_progress()
    )
    with limit_blas_threads():
        fit = solve_linear(
            Primal(design, loss, FREE_INTERCEPT), linear_settings, context.resources.executor
        )
    if fit.multipliers is None or fit.gap > 0.1:
        return None
    return fit.multipliers[0, indices]


def rescale_warm_start(warm_start: BinaryModel, rows: Array, weights: Array, C: float) -> Array:
    """Return the coefficients of `warm_start`, rescaled for bounds of `C` times `weights`."""
    coefficients = warm_start.get_coefficients(rows)
    return coefficients * compute_warm_start_scale(coefficients, weights, warm_start.C, C)


def compute_warm_start_scale(multipliers: Array, weights: Array, old_C: float, C: float) -> float:
    """Return the factor for the multipliers when C changes. Near a hard margin they are independent
    of C, and otherwise proportional to it."""
    if not 0 < C / old_C < np.inf:
        return 1.0
    bounded_count = np.count_nonzero(np.abs(multipliers) >= (1 - 1e-9) * old_C * weights)
    if bounded_count > MIN_BOUNDED_FRACTION * np.count_nonzero(multipliers):
        return C / old_C
    return 1.0
