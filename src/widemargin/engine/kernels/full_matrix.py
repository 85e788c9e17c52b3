"""A problem's full kernel matrix, for problems that need most of its rows.

By symmetry, the full matrix costs no more than half of its rows computed individually.
"""

import threading

import numpy as np

from widemargin.engine.kernels.cache import add_weighted_rows, gather_submatrix
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.kernels.tile import (
    Tile,
    allocate_block,
    build_full_tile,
    build_pair_tile,
    find_slots,
)
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor


class ClassBlock:
    """The kernel block of one class. If `is_kept`, it is computed once for all pairs of the
    class."""

    def __init__(self, gram: Gram, rows: Array, is_kept: bool) -> None:
        self.gram, self.rows, self._is_kept = gram, rows, is_kept
        self._values: Array | None = None
        self._lock = threading.Lock()

    def get_values(self, executor: Executor) -> Array:
        if not self._is_kept:
            return self.gram.compute_block(self.rows, self.rows, executor)
        with self._lock:
            if self._values is None:
                self._values = self.gram.compute_block(self.rows, self.rows, executor)
            return self._values


class FullMatrix:
    """Has the interface of `CachedProduct`. For a class pair, `classes` has the two class
    blocks."""

    overflowed = False

    def __init__(
        self, gram: Gram, rows: Array, executor: Executor, classes: tuple[ClassBlock, ...] = ()
    ):
        self.gram, self.rows = gram, rows
        if classes:
            diagonal_blocks = [class_block.get_values(executor) for class_block in classes]
            cross_blocks = gram.compute_block_and_transpose(
                classes[0].rows, classes[1].rows, executor
            )
            self._tile = build_pair_tile(
                diagonal_blocks, cross_blocks, [len(class_block.rows) for class_block in classes]
            )
        else:
            self._tile = build_full_tile(gram.compute_block(rows, rows, executor))

    def compute_product(
        self, indices: Array, weights: Array, executor: Executor
    ) -> tuple[Array, Array]:
        weight_pair = np.array(
            [weights, self.gram.compute_error_weights(self.rows[indices], weights)]
        )
        sums = np.zeros((2, self._tile.values.shape[1]))
        add_weighted_rows(self._tile.values, self._find_slots(indices), weight_pair, sums, executor)
        values, absolute_sum = sums[:, : len(self.rows)]
        return values, self.gram.compute_error_bound(weight_pair[1], absolute_sum, self.rows)

    def build_tile(self, indices: Array, executor: Executor) -> Tile:
        if len(indices) == len(self.rows) and (indices[1:] > indices[:-1]).all():
            return self._tile
        block = allocate_block(len(indices), len(indices), self.gram.dtype)
        order = np.arange(len(indices))
        gather_submatrix(
            self._tile.values, self._find_slots(indices), indices, block, order, 0, executor
        )
        return build_full_tile(block)

    def release_rows(self, indices: Array) -> None:
        pass

    def _find_slots(self, indices: Array) -> Array:
        find_slots(
            self._tile, np.ascontiguousarray(indices), slots := np.empty(len(indices), np.intp)
        )
        return slots
