"""The solvers' interface to the kernel matrix of the training rows: tiles and products."""

import abc
import copy
import enum
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import BATCH_ELEMENTS, Encoding
from widemargin.engine.kernels.evaluator import Evaluator, Routing, can_use_float32
from widemargin.engine.kernels.rows import Rows, get_row_entries
from widemargin.engine.kernels.tile import Tile, allocate_block, build_full_tile, build_lazy_tile
from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.engine.runtime.jit import jit_reductions
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import Executor

# Reading a value from memory costs about a quarter of this, so costlier values are cached.
MIN_CACHED_VALUE_SECONDS = 1.6e-9
# Each lazy row of a tile reads all the tile's data rows, so with more entries per row than this,
# filling the tile at once is faster.
MAX_LAZY_ENTRIES = 28
# Solvers square kernel values, which must therefore stay well inside the range of float64.
MAX_KERNEL_VALUE = 1e140
SUPPLIED_BATCH_ELEMENTS = 1 << 20  # amortises the call of a user-supplied kernel


class ValueCost(enum.IntEnum):
    """The cost of computing one kernel value."""

    MINIMAL = enum.auto()  # tiles compute their rows lazily
    MODERATE = enum.auto()  # still less than reading the value back from memory
    HIGH = enum.auto()


class CostProfile(NamedTuple):
    """The facts from which `solvers.storage.StoragePolicy` decides how to store kernel values."""

    value_cost: ValueCost
    has_cheap_products: bool = False  # products need no kernel values
    is_cacheable: bool = True  # false if products belong on a device or on a cluster's workers


class Gram(abc.ABC):
    dtype: np.dtype = np.dtype(np.float64)
    cost_profile: CostProfile
    is_distributed = False  # whether the rows may be too many for this process to hold
    seconds_per_value = 2e-9  # an estimate for user-supplied kernels
    error_magnitude: float  # a typical value's rounding error, in units of machine epsilon

    @property
    def is_compute_bound(self) -> bool:
        return self.cost_profile.value_cost is ValueCost.HIGH

    def select_backend(self, variable_count: int) -> "Gram":
        """Return the implementation of this matrix that is fastest for `variable_count`
        variables."""
        return self

    @property
    def float32_gram(self) -> "Gram":
        """The float32 version of this matrix, or the matrix itself if it has none."""
        return self

    @property
    def float32_storage_gram(self) -> "Gram":
        """The float32 version to use if the full matrix is stored in memory."""
        return self.float32_gram

    @abc.abstractmethod
    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        """Write K(sources[s], targets[t]) to block[slots[s], t]."""

    @abc.abstractmethod
    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        """Per target, return the sum of weights[s] K(sources[s], target) and a bound on its
        error."""

    def compute_exact_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> Array:
        """As `compute_product` without the error bound. `sources` and `targets` each have distinct
        rows."""
        return self.compute_product(sources, weights, targets, executor)[0]

    def compute_products(
        self, weights: sparse.csr_array, targets: Array, executor: Executor
    ) -> Array:
        """Return sums of shape (outputs, targets), for `weights` of shape (outputs, all rows)."""
        sources = np.bincount(weights.indices, minlength=1).nonzero()[0]
        source_weights, sums = weights[:, sources], np.empty((weights.shape[0], len(targets)))
        for batch in make_batches(
            len(targets), max(64, BATCH_ELEMENTS // max(1, len(sources)) // 64 * 64)
        ):
            block = self.compute_block(sources, targets[batch], executor)
            sums[:, batch] = (source_weights @ block)[:, : batch.stop - batch.start]
        return sums

    def compute_diagonal(self, rows: Array) -> Array:
        parts = (rows[batch] for batch in make_batches(len(rows), 64))
        return np.concatenate(
            [self.compute_block(part, part, Executor()).diagonal() for part in parts]
        )

    def compute_error_weights(self, sources: Array, weights: Array) -> Array:
        return np.abs(weights)

    def compute_error_bound(
        self, error_weights: Array, absolute_sum: Array, targets: Array
    ) -> Array:
        """Bound the error of a product, given absolute_sum = error_weights @ |K|."""
        return np.finfo(self.dtype).eps * len(error_weights) * absolute_sum

    def compute_block(self, sources: Array, targets: Array, executor: Executor) -> Array:
        block = allocate_block(len(sources), len(targets), self.dtype)
        self.fill_block(sources, targets, block, np.arange(len(sources)), executor)
        return block

    def compute_block_and_transpose(
        self, sources: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        """Return K(sources, targets) and its transpose."""
        block = self.compute_block(sources, targets, executor)
        return block, np.ascontiguousarray(block[:, : len(targets)].T)

    def build_tile(self, row_indices: Array, executor: Executor) -> Tile:
        return build_full_tile(self.compute_block(row_indices, row_indices, executor))

    def build_reusable_tile(self, row_indices: Array) -> tuple[Tile, Array]:
        """Return a lazy tile whose rows can be replaced, and the diagonal of the full matrix."""
        raise NotImplementedError("A lazy tile needs a value_cost of ValueCost.MINIMAL.")


class ComputedGram(Gram):
    """A built-in kernel, evaluated on demand. `rows` defaults to `encoding.rows`."""

    def __init__(self, kernel: Kernel, encoding: Encoding, rows: Rows | None = None) -> None:
        self.kernel, self.encoding, self.rows = kernel, encoding, rows or encoding.rows
        rows, self.dtype = self.rows, self.rows.values.dtype
        self._evaluator = evaluator = Evaluator(kernel, rows, rows)
        self.seconds_per_value = evaluator.seconds_per_value
        self.cost_profile = CostProfile(self._classify_value_cost())
        rule = evaluator.direct_distance_rule
        max_norm = 0.0 if rule is None else rule.min_norm_sum
        self.error_magnitude = estimate_error_magnitude(
            kernel, rows.compute_unshifted_norms(), max_norm
        )

    def _classify_value_cost(self) -> ValueCost:
        rows, entry_count = self.rows, len(self.rows.values)
        if self.seconds_per_value * 4 / self.dtype.itemsize > MIN_CACHED_VALUE_SECONDS:
            return ValueCost.HIGH
        if (
            entry_count <= MAX_LAZY_ENTRIES * rows.n_rows
            and rows.layout.n_columns == rows.layout.n_panel_columns < 256
            and self._evaluator.direct_distance_rule is None
        ):
            return ValueCost.MINIMAL
        return ValueCost.MODERATE

    @property
    def float32_gram(self) -> "ComputedGram":
        return self._float32_gram or self  # caching `self` would create a reference cycle

    @lazy_property
    def _float32_gram(self) -> "ComputedGram | None":
        if not can_use_float32(
            self.kernel, (rows := self.encoding.float32_rows).compute_unshifted_norms()
        ):
            return None
        return type(self)(self.kernel, self.encoding, rows)

    def with_sources(self, source_rows: Rows) -> Self:
        """Return a copy whose sources are `source_rows`, which must have the same encoding."""
        gram = copy.copy(self)
        gram._evaluator = self._evaluator.with_sources(source_rows)
        return gram

    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        self._evaluator.fill_block(sources, targets, block, slots, executor)

    def compute_block(self, sources: Array, targets: Array, executor: Executor) -> Array:
        block = allocate_block(len(sources), len(targets), self.dtype)
        transposed = block if sources is targets else None
        self._evaluator.fill_block(
            sources, targets, block, np.arange(len(sources)), executor, transposed
        )
        return block

    def compute_block_and_transpose(
        self, sources: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        block = allocate_block(len(sources), len(targets), self.dtype)
        transposed = allocate_block(block.shape[1], len(sources), self.dtype)
        self._evaluator.fill_block(
            sources, targets, block, np.arange(len(sources)), executor, transposed
        )
        return block, transposed

    def compute_exact_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> Array:
        """Use symmetry to evaluate each pair of rows that are both sources and targets once."""
        row_weights, is_target = np.zeros(self.rows.n_rows), np.zeros(self.rows.n_rows, bool)
        row_weights[sources], is_target[targets] = weights, True
        is_symmetric = row_weights[targets] != 0
        # A few remaining targets cost less as zero-weight sources than in a separate pass.
        is_symmetric |= 4 * np.count_nonzero(~is_symmetric) < len(sources)
        values, symmetric_targets = np.empty(len(targets)), targets[is_symmetric]
        if len(symmetric_targets):
            order = np.concatenate((symmetric_targets, sources[~is_target[sources]]))
            values[is_symmetric] = self._evaluator.compute_symmetric_sums(
                order, row_weights[order], len(symmetric_targets), executor
            )
        if len(other_targets := targets[~is_symmetric]):
            routing = Routing.create_identity(1, len(sources))
            (values[~is_symmetric],) = self._evaluator.compute_sums(
                sources, weights[None], other_targets, routing, executor
            )
        return values

    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        weight_pair = np.array([weights, self.compute_error_weights(sources, weights)])
        routing = Routing.create_identity(2, len(sources))
        values, absolute_sum = self._evaluator.compute_sums(
            sources, weight_pair, targets, routing, executor
        )
        return values, self.compute_error_bound(weight_pair[1], absolute_sum, targets)

    def compute_error_weights(self, sources: Array, weights: Array) -> Array:
        return self._evaluator.compute_error_weights(sources, weights)

    def compute_error_bound(
        self, error_weights: Array, absolute_sum: Array, targets: Array
    ) -> Array:
        return self._evaluator.compute_error_bound(error_weights, absolute_sum, targets)

    def compute_diagonal(self, rows: Array) -> Array:
        return self.full_diagonal[rows]

    @lazy_property
    def full_diagonal(self) -> Array:
        return self.kernel.apply_formula(np, self.rows.compute_diagonal_pairwise_values())

    def build_tile(self, row_indices: Array, executor: Executor) -> Tile:
        if self.cost_profile.value_cost is ValueCost.MINIMAL:
            return self.build_reusable_tile(row_indices)[0]
        return super().build_tile(row_indices, executor)

    def build_reusable_tile(self, row_indices: Array) -> tuple[Tile, Array]:
        diagonal = self.full_diagonal
        return build_lazy_tile(self.kernel, self.rows, row_indices, diagonal[row_indices]), diagonal


class LinearGram(ComputedGram):
    """The linear kernel. Products are computed through the primal weight vector, in float64."""

    def __init__(self, kernel: Kernel, encoding: Encoding, rows: Rows | None = None) -> None:
        super().__init__(kernel, encoding, rows)
        self.cost_profile = self.cost_profile._replace(has_cheap_products=True)
        self._float64_gram = None if rows is None else LinearGram(kernel, encoding)

    @property
    def float32_gram(self) -> "ComputedGram":
        return self

    @property
    def float32_storage_gram(self) -> Gram:
        return super().float32_gram

    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        if self._float64_gram is not None:
            return self._float64_gram.compute_product(sources, weights, targets, executor)
        values, weight_vector = np.empty(len(targets)), np.zeros(self.rows.layout.n_columns)
        source_rows = self._evaluator.source_rows
        _compute_linear_product(
            source_rows, sources, weights, self.rows, targets, weight_vector, values
        )
        return values, self.compute_error_bound(
            self.compute_error_weights(sources, weights), values, targets
        )

    compute_exact_product = Gram.compute_exact_product

    def compute_products(
        self, weights: sparse.csr_array, targets: Array, executor: Executor
    ) -> Array:
        sources = weights.indices.astype(np.intp)
        spans = map(slice, weights.indptr, weights.indptr[1:])
        return np.array(
            [self.compute_product(sources[s], weights.data[s], targets, executor)[0] for s in spans]
        )


def build_computed_gram(encoding: Encoding, kernel: Kernel) -> ComputedGram:
    _require_finite_values(kernel, encoding.rows.compute_unshifted_norms())
    return (LinearGram if kernel.definition.is_linear else ComputedGram)(kernel, encoding)


def _require_finite_values(kernel: Kernel, norms: Array) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        error_scale = kernel.compute_error_scale(norms.max(keepdims=True))[0]
        in_range = error_scale ** (1 if kernel.definition.is_radial else 2) < MAX_KERNEL_VALUE
    if not in_range:
        raise ValueError(
            "The dual coefficients or intercepts are not finite for this data: its kernel values "
            "overflow. Scale the columns, or lower gamma or degree."
        )


def estimate_error_magnitude(kernel: Kernel, norms: Array, max_norm: float) -> float:
    """Estimate `Gram.error_magnitude`. Above a nonzero `max_norm`, distances come from
    differences."""
    sample = np.sort(norms[:: max(1, len(norms) // 64)])
    # An outlier has negligible radial kernel values, but dominates the other kernels.
    typical = sample[len(sample) // 2 if kernel.definition.is_radial else len(sample) * 9 // 10]
    return float(kernel.compute_error_scale(np.minimum(typical, max_norm or np.inf)) ** 2 / 4)


@jit_reductions
def _compute_linear_product(
    source_rows: Rows,
    sources: Array,
    weights: Array,
    rows: Rows,
    targets: Array,
    weight_vector: Array,
    values: Array,
) -> None:
    is_dense = rows.layout.is_dense
    for s in range(len(sources)):
        (columns, row_values), weight = get_row_entries(source_rows, sources[s]), weights[s]
        for entry in range(len(row_values)):
            weight_vector[np.uint64(entry) if is_dense else columns[entry]] += (
                weight * row_values[entry]
            )
    for t in range(len(targets)):
        (columns, row_values), total = get_row_entries(rows, targets[t]), 0.0
        for entry in range(len(row_values)):
            total += (
                weight_vector[np.uint64(entry) if is_dense else columns[entry]] * row_values[entry]
            )
        values[t] = total


class SuppliedGram(Gram):
    """A matrix of externally supplied values, whose products are sums over blocks."""

    cost_profile = CostProfile(ValueCost.HIGH)
    error_magnitude = 0.0  # unknown; a stalled solver is noticed by its lack of progress

    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        values, absolute_sum = np.zeros((2, len(targets)))
        for batch in make_batches(len(sources), SUPPLIED_BATCH_ELEMENTS / max(1, len(targets))):
            executor.check_cancelled()
            terms = (
                weights[batch, None]
                * self.compute_block(sources[batch], targets, executor)[:, : len(targets)]
            )
            values += terms.sum(axis=0)
            absolute_sum += np.abs(terms).sum(axis=0)
        return values, self.compute_error_bound(weights, absolute_sum, targets)


class CallableGram(SuppliedGram):
    """A matrix computed by a function of source indices and target indices."""

    def __init__(self, values: Callable[[Array, Array], Array]) -> None:
        self._values = values

    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        for batch in make_batches(len(sources), SUPPLIED_BATCH_ELEMENTS / max(1, len(targets))):
            executor.check_cancelled()
            block[slots[batch], : len(targets)] = self._values(sources[batch], targets)
        block[slots, len(targets) :] = 0
