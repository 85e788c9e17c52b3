"""Resolving a device name such as "cuda" to an array library and a device."""

import contextlib
import importlib.util
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.extras import import_extra

DEVICE_NAME_PATTERN = re.compile(r"(?:(torch|cupy):)?(cuda(?::(\d+))?)|torch:cpu")


class Device:
    """`xp` is the array API namespace, and `handle` is that library's device identifier."""

    def __init__(self, xp: Any, handle: Any, is_gpu: bool) -> None:
        self.xp, self.handle, self.is_gpu = xp, handle, is_gpu
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold this context while using the device's arrays. It serialises threads, which bounds
        memory use, and makes this GPU current, since CuPy uses the thread's current GPU."""
        with self._lock, self._make_current():
            yield

    def _make_current(self) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self.handle, str):  # PyTorch follows each array to its device
            return contextlib.nullcontext()
        return type(self.handle)(self.handle.id)

    def upload(self, array: Array) -> Any:
        """On a CPU, the result may share memory with `array`."""
        return self.xp.asarray(np.require(array, requirements=["C", "W"]), device=self.handle)


def find_device(name: str) -> Device:
    match = DEVICE_NAME_PATTERN.fullmatch(name)
    assert match is not None
    libraries = ["torch"] if not match[2] else [match[1]] if match[1] else ["torch", "cupy"]
    gpu_index, reasons = int(match[3] or 0), []
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            reasons.append(f"{library} is not installed")
            continue
        module = importlib.import_module(library)
        xp = import_extra(f"array_api_compat.{library}", "gpu")
        if not match[2]:
            return Device(xp, "cpu", False)
        if (count := _count_gpus(module)) > gpu_index:
            handle = f"cuda:{gpu_index}" if library == "torch" else module.cuda.Device(gpu_index)
            return Device(xp, handle, True)
        reasons.append(f"{library} finds {count or 'no'} GPU{'s' * (count > 1)}")
    raise ValueError(
        f"device={name!r} is not available: {', and '.join(reasons)}. It needs a build of PyTorch "
        'or CuPy for this machine\'s GPU; or use device="cpu".'
    )


def _count_gpus(library: Any) -> int:
    if library.__name__ == "torch":
        return library.cuda.device_count() if library.cuda.is_available() else 0
    try:
        return library.cuda.runtime.getDeviceCount()
    except RuntimeError:  # there is no driver
        return 0


def to_host(value: Any) -> Any:
    """Convert a PyTorch or CuPy array to NumPy; return any other value unchanged."""
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):
        is_low_precision = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_low_precision else value).detach().cpu().to_dense().numpy()
    return value.get() if type(value).__module__.startswith("cupy") else value
