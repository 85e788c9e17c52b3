"""The metrics that compare two rows, as sums over their columns.

Each metric has a generalised inner product, whose term is zero if either element is zero, so zeros
can be skipped. A row's norm is its inner product with itself, and distance(x, z) = norm(x) +
norm(z) - 2 inner_product(x, z).

`xp` is any array API namespace: NumPy, a GPU library, or a code generator.
"""

import abc
from typing import Any

_DENOMINATOR_EPSILON = 1e-37  # makes 0 / 0 zero, in float32 too


class Metric(abc.ABC):
    allows_shift = True  # whether the distance is translation invariant
    allows_negatives = True

    @abc.abstractmethod
    def compute_inner_product(self, xp: Any, x: Any, z: Any) -> Any: ...

    @abc.abstractmethod
    def compute_distance(self, xp: Any, x: Any, z: Any) -> Any:
        """Return one column's distance term, computed from x - z to avoid cancellation."""


class SquaredEuclidean(Metric):
    def compute_inner_product(self, xp: Any, x: Any, z: Any) -> Any:
        return x * z

    def compute_distance(self, xp: Any, x: Any, z: Any) -> Any:
        difference = x - z
        return difference * difference


class Manhattan(Metric):
    def compute_inner_product(self, xp: Any, x: Any, z: Any) -> Any:
        """Return min(|x|, |z|) if the signs agree, and otherwise zero."""
        return xp.abs(xp.minimum(xp.maximum(z, xp.minimum(x, 0.0)), xp.maximum(x, 0.0)))

    def compute_distance(self, xp: Any, x: Any, z: Any) -> Any:
        return xp.abs(x - z)


class ChiSquaredMetric(Metric):
    allows_shift = allows_negatives = False

    def compute_inner_product(self, xp: Any, x: Any, z: Any) -> Any:
        return 2.0 * x * z / (x + z + _DENOMINATOR_EPSILON)

    def compute_distance(self, xp: Any, x: Any, z: Any) -> Any:
        difference = x - z
        return difference * (difference / (x + z + _DENOMINATOR_EPSILON))


# Index 0 must be the metric whose inner product is the dot product.
METRICS = EUCLIDEAN, MANHATTAN, CHI_SQUARED = SquaredEuclidean(), Manhattan(), ChiSquaredMetric()
