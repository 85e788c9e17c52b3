"""A kernel matrix that is read from memory: the user's precomputed matrix, or pairwise values that
are computed once for every gamma, fold and C."""

import numpy as np

from widemargin.engine.kernels.compiled_formulas import apply_kernel
from widemargin.engine.kernels.definitions import LINEAR, Kernel
from widemargin.engine.kernels.evaluator import Evaluator, choose_direct_distance_rule
from widemargin.engine.kernels.gram import ComputedGram, SuppliedGram
from widemargin.engine.kernels.tile import allocate_block
from widemargin.engine.runtime.arrays import Array, as_read_only
from widemargin.engine.runtime.jit import jit
from widemargin.engine.runtime.threads import Executor


def can_store_pairwise_values(gram: ComputedGram) -> bool:
    """Whether the pairwise values are independent of gamma."""
    direct_distance_rule = choose_direct_distance_rule(gram.kernel, gram.rows)
    return direct_distance_rule is None or not direct_distance_rule.min_norm_sum


def compute_pairwise_matrix(gram: ComputedGram, executor: Executor) -> Array:
    evaluator, all_indices = Evaluator(LINEAR, gram.rows, gram.rows), np.arange(gram.rows.n_rows)
    evaluator.direct_distance_rule = choose_direct_distance_rule(gram.kernel, gram.rows)
    pairwise_values = allocate_block(len(all_indices), len(all_indices), gram.dtype)
    evaluator.fill_block(
        all_indices, all_indices, pairwise_values, all_indices, executor, pairwise_values
    )
    return pairwise_values


class StoredGram(SuppliedGram):
    """`matrix` holds kernel values, or if `computed` is given, the pairwise values of that
    matrix."""

    def __init__(self, matrix: Array, computed: ComputedGram | None = None) -> None:
        self._matrix = as_read_only(np.asarray(matrix, matrix.dtype.newbyteorder("=")))
        self.kernel = LINEAR
        if computed is not None:
            self.kernel, self.error_magnitude = computed.kernel, computed.error_magnitude

    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        executor.check_cancelled()
        _fill_block(self.kernel, self._matrix, sources, targets, block, slots)


@jit
def _fill_block(
    kernel: Kernel,
    pairwise_values: Array,
    sources: Array,
    targets: Array,
    block: Array,
    slots: Array,
) -> None:
    width = block.shape[1]
    for s in range(len(sources)):
        row, block_row = pairwise_values[sources[s]], block[slots[s]]
        for t in range(len(targets)):
            block_row[t] = row[np.uint64(targets[t])]
        for t in range(len(targets), width):
            block_row[t] = 0.0
        apply_kernel(kernel, block, slots[s] * width, (slots[s] + 1) * width)
