"""A kernel matrix whose products run on a GPU, written against the array API.

A library may silently lower the precision of float32 matrix products. So no error bound is claimed
for them, and every gradient is recomputed in float64 before a gap is certified.
"""

import copy
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.backends.device import to_host
from widemargin.engine.backends.gpu.rows import DeviceRows
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.evaluator import (
    MAX_ACCURATE_EXPONENT,
    can_use_float32,
    has_large_norms,
)
from widemargin.engine.kernels.gram import (
    CostProfile,
    Gram,
    ValueCost,
    estimate_error_magnitude,
)
from widemargin.engine.kernels.tile import Tile
from widemargin.engine.runtime.arrays import Array, make_batches, to_dense
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.state import UNKNOWN_ERROR
from widemargin.engine.solvers.storage import is_single_tile

# Kernel values per block: enough to hide a GPU's launch latency, or few enough for a CPU's cache.
GPU_BLOCK_ELEMENTS, CPU_BLOCK_ELEMENTS = 1 << 26, 1 << 20


class DeviceGram(Gram):
    """Tiles are solved on the CPU, so they come from `host_gram`, a host copy of the matrix."""

    cost_profile = CostProfile(ValueCost.MODERATE, is_cacheable=False)
    seconds_per_value = 1e-11

    def __init__(self, rows: DeviceRows, kernel: Kernel, host_gram: Gram) -> None:
        self.rows, self.kernel, self._host_gram = rows, kernel, host_gram
        self._values, self._error_scales = rows.values, kernel.compute_error_scale(rows.host_norms)
        self._can_use_float32 = can_use_float32(kernel, rows.host_norms)
        self._has_large_norms = has_large_norms(kernel, rows.host_norms)
        max_norm = MAX_ACCURATE_EXPONENT / kernel.gamma if self._has_large_norms else 0.0
        self.error_magnitude = estimate_error_magnitude(kernel, rows.host_norms, max_norm)

    def select_backend(self, variable_count: int) -> Gram:
        return self._host_gram if is_single_tile(variable_count) else self

    @property
    def float32_gram(self) -> Gram:
        return self._float32_gram or self

    @lazy_property
    def _float32_gram(self) -> Gram | None:
        if self.dtype == np.float32 or not self._can_use_float32:
            return None
        gram, device = copy.copy(self), self.rows.device
        gram.dtype, gram._host_gram = np.dtype(np.float32), self._host_gram.float32_gram
        with device.acquire():
            gram._values = device.xp.astype(self._values, device.xp.float32)
        return gram

    @property
    def _uses_dot_products(self) -> bool:
        """Otherwise each distance is summed from differences."""
        must_not_cancel = self.dtype == np.float64 and self._has_large_norms
        return self.kernel.definition.uses_dot_products and not must_not_cancel

    def fill_block(
        self, sources: Array, targets: Array, block: Array, slots: Array, executor: Executor
    ) -> None:
        self._host_gram.fill_block(sources, targets, block, slots, executor)

    def build_tile(self, row_indices: Array, executor: Executor) -> Tile:
        return self._host_gram.build_tile(row_indices, executor)

    def compute_diagonal(self, rows: Array) -> Array:
        return self._host_gram.compute_diagonal(rows)

    def compute_product(
        self, sources: Array, weights: Array, targets: Array, executor: Executor
    ) -> tuple[Array, Array]:
        values = self._multiply(sources, weights[None], targets, executor)[0]
        if self.dtype == np.float32:
            return values, np.full(len(targets), UNKNOWN_ERROR)
        relative_error = 2.0**-53 * (self.rows.column_count + len(sources) + 8)
        absolute_sum = np.einsum("i,i", np.abs(weights), self._error_scales[sources])
        return values, relative_error * absolute_sum * self._error_scales[targets]

    def compute_products(
        self, weights: sparse.csr_array, targets: Array, executor: Executor
    ) -> Array:
        sources = np.unique(weights.indices).astype(np.intp)
        return self._multiply(sources, weights[:, sources].tocsc(), targets, executor)

    def _multiply(self, sources: Array, weights: Any, targets: Array, executor: Executor) -> Array:
        """weights @ K(sources, targets), for dense or sparse weights."""
        device, width = self.rows.device, self._values.shape[1]
        block_size = GPU_BLOCK_ELEMENTS if device.is_gpu else CPU_BLOCK_ELEMENTS
        depth = 1 if self._uses_dot_products else width
        sums = np.zeros((weights.shape[0], len(targets)))
        for target_batch in make_batches(len(targets), block_size / width):
            per_source = max(depth * len(targets[target_batch]), weights.shape[0], width)
            with device.acquire():
                target_rows = self._gather(targets[target_batch])
                total = device.upload(sums[:, target_batch])
                for batch in make_batches(len(sources), block_size / per_source):
                    executor.check_cancelled()
                    block = self._compute_block(*self._gather(sources[batch]), *target_rows)
                    total += device.upload(to_dense(weights[:, batch], self.dtype)) @ block
                sums[:, target_batch] = to_host(total)
        return sums

    def _gather(self, indices: Array) -> tuple[Any, Any]:
        """The values and the norms of these rows."""
        device = self.rows.device
        norms = self.rows.host_norms[indices].astype(self.dtype)
        return self._values[device.upload(indices)], device.upload(norms)

    def _compute_block(self, sources: Any, source_norms: Any, targets: Any, norms: Any) -> Any:
        xp, definition = self.rows.device.xp, self.kernel.definition
        if not self._uses_dot_products:
            terms = definition.metric.compute_distance(xp, sources[:, None], targets)
            return self.kernel.apply_formula(xp, xp.sum(terms, axis=2))
        if not definition.is_radial:
            return self.kernel.apply_formula(xp, sources @ targets.T)
        distances = (-2 * sources) @ targets.T
        distances += source_norms[:, None]
        distances += norms
        return self.kernel.apply_formula(xp, xp.maximum(distances, xp.zeros_like(norms)))
