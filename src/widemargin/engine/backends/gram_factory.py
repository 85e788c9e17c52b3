"""The kernel matrices of rows in local memory, computed on the CPU or on a GPU."""

from widemargin.engine.backends.device import Device
from widemargin.engine.backends.gpu.gram import DeviceGram
from widemargin.engine.backends.gpu.rows import DeviceRows
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.gram import ComputedGram, Gram, build_computed_gram
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor


class GramFactory:
    """Builds the matrices of one family of kernels, which share their copies of X."""

    def __init__(
        self, X: Matrix, origin: Array | None, device: Device | None, executor: Executor | None
    ) -> None:
        self._X, self.origin, self._device, self._executor = X, origin, device, executor
        self._encoding: Encoding | None = None
        self._device_rows: DeviceRows | None = None

    def build_gram(self, kernel: Kernel) -> Gram:
        host_gram = self.build_host_gram(kernel)
        # A linear kernel's products go through the weight vector, and gain nothing on a GPU.
        if self._device is None or kernel.definition.is_linear:
            return host_gram
        self._device_rows = self._device_rows or DeviceRows(self._X, kernel, self._device)
        return DeviceGram(self._device_rows, kernel, host_gram)

    def build_host_gram(self, kernel: Kernel) -> ComputedGram:
        self._encoding = self._encoding or Encoding(kernel, self._X, self.origin, self._executor)
        return build_computed_gram(self._encoding, kernel)
