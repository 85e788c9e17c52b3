"""The design matrix of a linear model, as solvers use it: products with X and a column of ones.

Sums over rows are split into parts that depend only on the data, and are added in a fixed order, so
that the thread count cannot change a result.
"""

import abc
from collections.abc import Callable

import numpy as np

from widemargin.engine.linear.designs.row_access import SparseRows
from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.engine.runtime.threads import MAX_CALL_SECONDS, MIN_PARALLEL_SECONDS, Executor

# Each part has its own partial sum to add, and more threads would exceed the memory bandwidth.
MAX_PARTS = 8
# A matrix of this order takes 50 MB, and a tenth of a second to factorise.
MAX_ORDER = 2500
# An estimated cost. Strategy depends on such estimates and never on measured time.
SECONDS_PER_BLAS_FLOP = 3e-11
# The relative rounding error of a float64 sum of many terms, such as a score or a kernel value.
RELATIVE_ROUNDING = 1e-14


class Design(abc.ABC):
    n_rows: int
    n_features: int
    shift: Array  # subtracted from each row
    used_columns: Array | None = None  # indices of the caller's columns, if only some are kept
    n_input_features: int  # the caller's column count, if only some are kept
    row_seconds: float  # estimated time per row of a matrix-vector product
    outer_product_seconds: float  # estimated time per row of `compute_normal_matrix`
    max_order: float = MAX_ORDER  # of the largest square matrix that a solver may store
    # Below this total row weight, `compute_normal_matrix` may trade accuracy for speed. Its error
    # is then small only relative to the penalty, so such a matrix must not be scaled beyond this
    # weight.
    max_inexact_weight = 0.0
    has_row_products = False  # whether `compute_row_products` is implemented
    sparse_rows: SparseRows | None = None  # X, if it is compressed and in local memory
    transposed_copy: Array | None = None  # the dense [X - shift, 1]', if the design is small

    @abc.abstractmethod
    def matvec(self, weights: Array, executor: Executor) -> Array:
        """Return scores of shape (outputs, rows), for `weights` of shape (outputs, features +
        1)."""

    def matvec_masked(self, weights: Array, mask: Array, executor: Executor) -> Array:
        """As `matvec`, but scores outside `mask` may be zero."""
        return self.matvec(weights, executor)

    @abc.abstractmethod
    def rmatvec(self, multipliers: Array, executor: Executor) -> Array:
        """Map shape (outputs, rows) to (outputs, features + 1). Zero multipliers cost very
        little."""

    @abc.abstractmethod
    def compute_normal_matrix(
        self, row_weights: Array, executor: Executor, columns: Array | None = None
    ) -> Array:
        """Return the sum of weight x x' over rows, for the ascending `columns` and the
        intercept."""

    def compute_normal_product(
        self, row_weights: Array, vector: Array, executor: Executor
    ) -> Array:
        """Return `compute_normal_matrix` times a `vector` of shape (1, features + 1), in float32 or
        better."""
        scores = self.matvec_masked(vector, row_weights[None] != 0, executor)
        return self.rmatvec(row_weights * scores, executor)

    @abc.abstractmethod
    def compute_normal_diagonal(self, row_weights: Array, executor: Executor) -> Array: ...

    def compute_row_products(
        self, left_rows: Array, right_rows: Array, executor: Executor
    ) -> Array:
        """Return the dot products of `left_rows` with `right_rows`, without the column of ones."""
        raise NotImplementedError

    def compute_mean_squared_norm(self, executor: Executor) -> float:
        """Estimate the mean squared norm of a row."""
        sample = np.zeros(self.n_rows)
        sample[:: max(1, self.n_rows // 64)] = 1
        diagonal = self.compute_normal_diagonal(sample, executor)
        return float(diagonal[:-1].sum() / diagonal[-1])


def sum_in_parallel(
    add_terms: Callable[[slice, Array], None],
    shape: tuple[int, int],
    n_items: int,
    item_seconds: float,
    executor: Executor,
) -> Array:
    """Sum over `n_items` items. `add_terms(batch, total)` adds a slice of them to `total`."""
    if n_items * item_seconds < 2 * MIN_PARALLEL_SECONDS:
        add_terms(slice(0, n_items), total := np.zeros(shape))
        return total
    # Each partial sum costs time to clear and to add, and a large one costs memory too.
    overhead = max(MIN_PARALLEL_SECONDS, 1e-7 * shape[0] * shape[1])
    n_parts = 2 ** int(np.log2(min(MAX_PARTS, max(1, n_items * item_seconds / overhead))))

    def sum_part(part: slice) -> Array:
        total = np.zeros(shape)
        for batch in make_batches(part.stop - part.start, MAX_CALL_SECONDS / item_seconds):
            executor.check_cancelled()
            add_terms(slice(part.start + batch.start, part.start + batch.stop), total)
        return total

    first, *others = executor.map(sum_part, make_batches(n_items, -(-n_items // n_parts)))
    for other in others:
        first += other
    return first
