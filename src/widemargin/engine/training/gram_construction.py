"""Builds the Gram matrix of a built-in kernel on the user's data."""

from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.backends.device import Device
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.gram import Gram
from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor


def build_builtin_gram(
    X: Matrix,
    kernel: Kernel,
    sums_to_zero: bool,
    device: Device | None = None,
    executor: Executor | None = None,
) -> tuple[Gram, Array | None]:
    """Return the Gram matrix, and the shift of X that a linear model's intercept must offset."""
    origin = find_kernel_origin(X, kernel, sums_to_zero)
    gram = select_dataset(X).build_gram(kernel, origin, device, executor)
    return gram, origin if kernel.definition.is_linear else None


def find_kernel_origin(X: Matrix, kernel: Kernel, sums_to_zero: bool) -> Array | None:
    """Return the point to subtract from the rows, if any. For a linear kernel, this changes only
    the intercept, provided that the coefficients sum to zero."""
    return select_dataset(X).find_origin(kernel, kernel.definition.is_linear and sums_to_zero)
