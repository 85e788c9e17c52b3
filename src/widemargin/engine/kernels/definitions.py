"""The built-in kernels. No other module distinguishes between them by name.

A kernel is a function of one pairwise value: the distance between two rows for a radial kernel, and
otherwise their dot product. Formulas use the array API, so the same code runs on NumPy and on a
GPU, compiles to vector instructions, and exports to ONNX.
"""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from widemargin.engine.kernels.metrics import CHI_SQUARED, EUCLIDEAN, MANHATTAN, METRICS, Metric
from widemargin.engine.runtime.arrays import Array


class KernelDefinition(abc.ABC):
    name: str
    parameters: tuple[str, ...] = ("gamma",)
    metric: Metric = EUCLIDEAN
    is_radial = False  # a positive function of the distance, with K(x, x) = 1
    is_linear = False  # if so, a model is a single weight vector
    is_separable = False  # exp(-gamma distance), which is one factor per column
    is_in_scikit_learn = True  # if so, gamma="scale" must match scikit-learn's
    # For a formula that is steep at zero: distances below this fraction of the two rows' norms are
    # computed from differences, to avoid cancellation.
    direct_distance_fraction = 0.0

    @abc.abstractmethod
    def apply_formula(self, xp: Any, kernel: Any, pairwise_value: Any) -> Any:
        """Return the kernel value, with the parameters of `kernel` and the namespace `xp`."""

    @abc.abstractmethod
    def compute_error_scale(self, kernel: "Kernel", norms: Array) -> Array:
        """Per row, return an r such that a relative error e in the terms of the pairwise value
        changes K(x, z) by at most e r(x) r(z); for a radial kernel, by e (r(x) r(z) - 4) K(x,
        z)."""

    def compute_sensitivity(self, kernel: "Kernel", norms: Array) -> Array:
        """For a radial kernel, return an s such that the same error changes K(x, z) by at most e
        (s(x) + s(z)) K(x, z). The default is derived from the error scale r."""
        return self.compute_error_scale(kernel, norms) ** 2 / 2 - 2

    def compute_default_gamma(self, distance: float) -> float:
        """Return the default gamma for rows at this typical `distance` from their mean."""
        return 1 / distance

    @property
    def uses_dot_products(self) -> bool:
        """Whether the kernel can be computed from a matrix product and the row norms."""
        return self.metric is EUCLIDEAN and not self.direct_distance_fraction


class Linear(KernelDefinition):
    name, parameters, is_linear = "linear", (), True

    def apply_formula(self, xp: Any, kernel: Any, pairwise_value: Any) -> Any:
        return pairwise_value

    def compute_error_scale(self, kernel: "Kernel", norms: Array) -> Array:
        return np.sqrt(norms)


class Polynomial(KernelDefinition):
    name, parameters = "poly", ("degree", "gamma", "coef0")

    def apply_formula(self, xp: Any, kernel: Any, pairwise_value: Any) -> Any:
        return (kernel.gamma * pairwise_value + kernel.coef0) ** kernel.degree

    def compute_error_scale(self, kernel: "Kernel", norms: Array) -> Array:
        with np.errstate(over="ignore"):
            largest = (kernel.gamma * norms + abs(kernel.coef0)) ** (kernel.degree / 2)
            return math.sqrt(kernel.degree + 1) * largest


class Sigmoid(KernelDefinition):
    name, parameters = "sigmoid", ("gamma", "coef0")

    def apply_formula(self, xp: Any, kernel: Any, pairwise_value: Any) -> Any:
        return xp.tanh(kernel.gamma * pairwise_value + kernel.coef0)

    def compute_error_scale(self, kernel: "Kernel", norms: Array) -> Array:
        return np.sqrt(kernel.gamma * norms + abs(kernel.coef0) + 1)


class Rbf(KernelDefinition):
    name, is_radial, is_separable = "rbf", True, True

    def apply_formula(self, xp: Any, kernel: Any, pairwise_value: Any) -> Any:
        return xp.exp(-kernel.gamma * pairwise_value)

    def compute_error_scale(self, kernel: "Kernel", norms: Array) -> Array:
        return 2 + kernel.gamma * norms

    def compute_sensitivity(self, kernel: "Kernel", norms: Array) -> Array:
        # The terms of the distance are the two norms and twice the inner product.
        return 2 * kernel.gamma * norms


class Laplacian(Rbf):
    name, metric, is_in_scikit_learn = "laplacian", MANHATTAN, False


class ChiSquared(Rbf):
    name, metric, is_in_scikit_learn = "chi2", CHI_SQUARED, False


class Exponential(KernelDefinition):
    name, is_radial, is_in_scikit_learn = "exponential", True, False
    # Even in one dimension, few pairs are this close; for the others, the error grows at most 16x.
    direct_distance_fraction = 1 / 256

    def apply_formula(self, xp: Any, kernel: Any, pairwise_value: Any) -> Any:
        return xp.exp(-kernel.gamma * xp.sqrt(pairwise_value))

    def compute_error_scale(self, kernel: "Kernel", norms: Array) -> Array:
        # Above the threshold, the error of sqrt(distance) is at most e (|x| + |z|) /
        # sqrt(direct_distance_fraction).
        return math.sqrt(32) + kernel.gamma * np.sqrt(norms / self.direct_distance_fraction / 32)

    def compute_default_gamma(self, distance: float) -> float:
        return distance**-0.5


DEFINITIONS = Linear(), Polynomial(), Rbf(), Sigmoid(), Laplacian(), ChiSquared(), Exponential()
BUILTIN_KERNEL_NAMES = tuple(definition.name for definition in DEFINITIONS)


class Kernel(NamedTuple):
    """A kernel with its parameters, as a tuple that compiled code accepts."""

    kind: int  # index into `DEFINITIONS`
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 3

    @classmethod
    def from_name(
        cls, name: str, gamma: float = 1.0, coef0: float = 0.0, degree: int = 3
    ) -> "Kernel":
        return cls(BUILTIN_KERNEL_NAMES.index(name), float(gamma), float(coef0), int(degree))

    @property
    def definition(self) -> KernelDefinition:
        return DEFINITIONS[self.kind]

    @property
    def name(self) -> str:
        return BUILTIN_KERNEL_NAMES[self.kind]

    def get_formula_params(self) -> dict[str, float]:
        """Return the parameters that the kernel's formula uses."""
        return {name: getattr(self, name) for name in self.definition.parameters}

    def apply_formula(self, xp: Any, pairwise_value: Any) -> Any:
        return self.definition.apply_formula(xp, self, pairwise_value)

    def compute_error_scale(self, norms: Array) -> Array:
        return self.definition.compute_error_scale(self, norms)

    def compute_sensitivity(self, norms: Array) -> Array:
        return self.definition.compute_sensitivity(self, norms)

    def get_metric_index(self) -> int:
        return METRICS.index(self.definition.metric)


LINEAR = Kernel.from_name("linear")
