"""A monotone piecewise-linear transform per feature: the learned part of a Laplacian kernel."""

import dataclasses

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix, make_batches
from widemargin.engine.runtime.jit import jit

ELEMENTS_PER_CALL = 1 << 21  # keeps each compiled call short, so that Ctrl-C is handled


@dataclasses.dataclass
class PiecewiseLinearTransform:
    """Each function is constant outside its knots, and maps 0 to 0 to preserve sparsity."""

    feature_indices: Array  # indices of the encoded features whose learned weight is not zero
    knots: Array  # (features, segments + 1), ascending; padded by repeating the last knot
    slopes: Array  # (features, segments)

    def __post_init__(self) -> None:
        n_features, n_segments = self.slopes.shape  # compiled code does not check bounds
        if self.knots.shape != (n_features, n_segments + 1) or self.feature_indices.shape != (
            n_features,
        ):
            raise ValueError(
                f"The shapes of the model's knots {self.knots.shape}, slopes {self.slopes.shape} "
                f"and feature indices {self.feature_indices.shape} do not agree."
            )

    def extend_outer_segments(self, fraction: float) -> "PiecewiseLinearTransform":
        """Return a copy whose outer segments are longer by `fraction` of each feature's range."""
        first, last = self.knots[:, :1], self.knots[:, -1:]
        directions = 1.0 * (self.knots == last) - (self.knots == first)
        return dataclasses.replace(self, knots=self.knots + fraction * (last - first) * directions)

    def transform(self, encoded: Matrix) -> Matrix:
        if isinstance(encoded, np.ndarray):
            features = encoded.take(self.feature_indices, axis=1).astype(
                np.float64, order="C", copy=False
            )
            for rows in make_batches(len(features), ELEMENTS_PER_CALL / len(self.feature_indices)):
                _transform_values(
                    features[rows], np.arange(len(self.feature_indices)), self.knots, self.slopes
                )
            return features
        features = sparse.csr_array(encoded[:, self.feature_indices], dtype=np.float64)
        for batch in make_batches(features.nnz, ELEMENTS_PER_CALL):
            feature_indices = features.indices[batch].astype(np.intp)
            _transform_values(features.data[None, batch], feature_indices, self.knots, self.slopes)
        return features


@jit
def _transform_values(values: Array, feature_indices: Array, knots: Array, slopes: Array) -> None:
    """Transform `values` in place. Its column j uses the function `feature_indices[j]`."""
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            feature, x, y = feature_indices[column], values[row, column], 0.0
            for segment in range(slopes.shape[1]):
                lower, upper = knots[feature, segment], knots[feature, segment + 1]
                if upper == lower:
                    break
                length = min(max(x, lower), upper) - min(max(0.0, lower), upper)
                y += slopes[feature, segment] * length
            values[row, column] = y
