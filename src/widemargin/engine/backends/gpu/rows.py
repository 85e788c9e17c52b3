"""The training rows as a dense matrix in device memory, written against the array API."""

from typing import Any

import numpy as np

from widemargin.engine.backends.device import Device, to_host
from widemargin.engine.kernels.compression import find_column_modes, should_densify
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense

# At 12 bytes each, for float64 and a lower precision, this many elements take 24 GB.
MAX_ELEMENTS = 2**31
UPLOAD_BATCH_ELEMENTS = 1 << 23


class DeviceRows:
    """`values` is X in float64, shifted if the kernel allows it.
    It serves every kernel of the same `Encoding.get_family`."""

    def __init__(self, X: Matrix, kernel: Kernel, device: Device) -> None:
        definition, xp = kernel.definition, device.xp
        shift = None
        if not should_densify(X):
            X = X[:, np.union1d(X.indices, [0])]  # the used columns, and at least one
        elif definition.is_radial and definition.metric.allows_shift:
            shift = find_column_modes(X)
        self.device, (self.row_count, self.column_count) = device, X.shape
        if self.row_count * self.column_count > MAX_ELEMENTS:
            raise ValueError(
                f"A device stores X densely, with at most {MAX_ELEMENTS:,} elements; X has "
                f'{self.row_count:,} rows of {self.column_count:,} used columns. Use device="cpu".'
            )
        shape = self.row_count, self.column_count
        with device.acquire():
            self.values: Any = xp.zeros(shape, dtype=xp.float64, device=device.handle)
            norms = xp.zeros_like(self.values[:, 0])
            for batch in make_batches(self.row_count, UPLOAD_BATCH_ELEMENTS / self.column_count):
                block = self.values[batch]
                block[...] = device.upload(_as_floats(X[batch]))
                if shift is not None:
                    block -= device.upload(shift)
                norms[batch] = xp.sum(
                    definition.metric.compute_inner_product(xp, block, block), axis=1
                )
            self.host_norms: Array = to_host(norms)


def _as_floats(X: Matrix) -> Array:
    return to_dense(X, np.float32 if X.dtype == np.float32 else np.float64)
