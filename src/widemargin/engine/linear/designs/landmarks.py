"""A kernel model on fixed landmarks, as a linear model whose features are never stored in full.

With K(landmarks, landmarks) = L L', a row's features are L^-1 K(landmarks, row). The Euclidean norm
of their weights w is then the model's RKHS norm, and its dual coefficients are L'^-1 w. Kernel
values are centered by their means over the landmarks, and the intercept compensates for that.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.evaluator import (
    Evaluator,
    Routing,
    can_use_float32,
    compute_kernel_matrix,
    estimate_value_seconds,
)
from widemargin.engine.kernels.rows import Rows
from widemargin.engine.linear.designs.base import (
    MAX_PARTS,
    RELATIVE_ROUNDING,
    SECONDS_PER_BLAS_FLOP,
    Design,
    sum_in_parallel,
)
from widemargin.engine.runtime import symmetric
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import Executor

# Without a ridge, nearly coincident landmarks would get huge coefficients of opposite sign. The
# ridge is this fraction of their variance in feature space, plus the rounding error of their
# values.
RIDGE_FRACTION = 1e-7
# Kernel values this much larger than that variance lose too many digits in uncentered sums.
MAX_MAGNITUDE_RATIO = 1e4
# Rows are read 2 MB at a time, but in batches tall enough for BLAS to reach its full rate.
BATCH_ELEMENTS, MIN_BATCH_ROWS = 1 << 18, 512
# Triangular solves use bands of columns: narrow bands waste fewer operations, wide ones run faster.
BAND_COLUMNS = 128
_OVERFLOW_MESSAGE = "The kernel values of the landmarks overflow float64. Scale the columns of X."


class Landmarks:
    """A `model_shift` implies a linear kernel, and a model of X - model_shift."""

    def __init__(
        self, kernel: Kernel, vectors: Matrix, model_shift: Array | None, executor: Executor
    ) -> None:
        self.kernel, self.n_features, self._offsets = kernel, vectors.shape[0], None
        origin = None
        if model_shift is not None:  # centering lets the coefficients sum to zero
            self._offsets = to_dense(vectors) - model_shift
            origin = model_shift + self._offsets.mean(axis=0)
        self.encoding = Encoding(kernel, vectors, origin)
        self.rows = self.encoding.rows
        self.row_seconds = self.n_features * estimate_value_seconds(self.rows)
        matrix = self._compute_gram(executor)
        self.means, diagonal = matrix.mean(axis=0), matrix.diagonal()
        variances = abs(diagonal - 2 * self.means + self.means.mean())
        ridge = RIDGE_FRACTION * (
            variances + (variances.mean() / 100 or 1)
        ) + RELATIVE_ROUNDING * abs(diagonal)
        mean_square = np.vdot(matrix, matrix) / matrix.size
        while True:  # increase the ridge until an indefinite kernel factorizes
            if not (ridge < np.inf).all():
                raise ValueError(_OVERFLOW_MESSAGE)
            np.fill_diagonal(matrix, matrix.diagonal() + ridge)
            if symmetric.factorize_cholesky(matrix, executor):
                break
            matrix, ridge = self._compute_gram(executor), 10 * ridge
        # Whitening divides errors by the ridge. Up to this total row weight, the errors of float32
        # products, and of a normal matrix that is formed before whitening, are tolerable.
        self.max_inexact_weight = ridge.min() / (RELATIVE_ROUNDING * mean_square + 1e-300)
        self.supports_kernel_sums = np.sqrt(mean_square) <= MAX_MAGNITUDE_RATIO * variances.mean()
        self._factor, self._bands = matrix, make_batches(self.n_features, BAND_COLUMNS)
        self._block_inverses = [
            lapack.dtrtri(matrix[band, band], lower=True)[0].T for band in self._bands
        ]

    def compute_centered_values(self, X: Matrix, executor: Executor) -> Array:
        """Return K(X, landmarks) minus `means`."""
        values = compute_kernel_matrix(self.kernel, self.encoding.encode(X), self.rows, executor)
        values -= self.means + 1e-100  # the offset avoids slow subnormal products
        return values

    def whiten_values(self, values: Array, executor: Executor) -> Array:
        """Transform rows of centered kernel values into features, in place."""

        def solve_batch(part: slice) -> None:
            rows = values[part]
            for band, block_inverse in zip(self._bands, self._block_inverses, strict=True):
                solved_terms = rows[:, : band.start] @ self._factor[band, : band.start].T
                np.matmul(rows[:, band] - solved_terms, block_inverse, out=rows[:, band])

        executor.map(solve_batch, make_batches(len(values), MIN_BATCH_ROWS / 2))
        return values

    def compute_features(self, X: Matrix, executor: Executor) -> Array:
        return self.whiten_values(self.compute_centered_values(X, executor), executor)

    def compute_coefficients(self, weights: Array) -> Array:
        """Map feature weights to coefficients of uncentered kernel values; intercepts come last."""
        coefficients = np.array(
            [
                symmetric.solve_lower(self._factor, output_weights[:-1], True)
                for output_weights in weights
            ]
        )
        return np.c_[coefficients, weights[:, -1] - coefficients @ self.means]

    def compute_feature_sums(self, sums: Array) -> Array:
        """Apply the transpose of the linear map in `compute_coefficients`."""
        centered = sums[:, :-1] - sums[:, -1:] * self.means
        return np.c_[
            [symmetric.solve_lower(self._factor, output_sums) for output_sums in centered],
            sums[:, -1],
        ]

    def compute_dual_model(self, weights: Array) -> tuple[Array, float]:
        """Return the dual coefficients and the intercept for the fitted `weights`."""
        (solution,) = self.compute_coefficients(weights)
        coefficients, intercept = solution[:-1], solution[-1]
        if self._offsets is not None:
            coefficients -= coefficients.mean()
            intercept -= coefficients @ self._offsets @ self._offsets.mean(axis=0)
        return coefficients, float(intercept)

    def compute_weight_vector(self, weights: Array) -> Array | None:
        """Return the weights of X's columns, if they are more accurate than the coefficients."""
        return None

    def _compute_gram(self, executor: Executor) -> Array:
        matrix, all_indices = (
            np.empty((self.n_features, self.n_features)),
            np.arange(self.n_features),
        )
        for band in make_batches(self.n_features, MIN_BATCH_ROWS):
            matrix[band] = compute_kernel_matrix(
                self.kernel, self.rows, self.rows, executor, all_indices[band]
            )
        return matrix


class LinearLandmarks(Landmarks):
    """For a linear kernel with more landmarks than columns. Their kernel matrix is then singular,
    and a ridge would suppress the columns of small scale. The features are instead a row's
    coordinates along the landmarks' principal axes, and `n_features` is the number of those."""

    supports_kernel_sums, max_inexact_weight = False, 0.0

    def __init__(self, vectors: Matrix, model_shift: Array | None) -> None:
        self._shift, offsets = model_shift, to_dense(vectors)
        if model_shift is not None:  # after centering, the coefficients sum to zero
            offsets = offsets - model_shift
            offsets -= offsets.mean(axis=0)
        if not np.isfinite(np.einsum("ij,ij", offsets, offsets)):
            raise ValueError(_OVERFLOW_MESSAGE)
        left_vectors, singular_values, axes = np.linalg.svd(offsets, full_matrices=False)
        is_spanned = singular_values > RELATIVE_ROUNDING * singular_values[0]
        self.n_features = count = max(1, int(is_spanned.sum()))
        self._axes = (axes.T * is_spanned)[:, :count]
        self._coefficients = (left_vectors / np.where(is_spanned, singular_values, np.inf))[
            :, :count
        ]
        self.row_seconds = SECONDS_PER_BLAS_FLOP * 2 * self._axes.size

    def compute_centered_values(self, X: Matrix, executor: Executor) -> Array:
        return (X if self._shift is None else to_dense(X) - self._shift) @ self._axes

    def whiten_values(self, values: Array, executor: Executor) -> Array:
        return values

    def compute_dual_model(self, weights: Array) -> tuple[Array, float]:
        return self._coefficients @ weights[0, :-1], float(weights[0, -1])

    def compute_weight_vector(self, weights: Array) -> Array:
        return self._axes @ weights[0, :-1]


def build_landmarks(
    kernel: Kernel, vectors: Matrix, model_shift: Array | None, executor: Executor
) -> Landmarks:
    if kernel.definition.is_linear and vectors.shape[0] > vectors.shape[1]:
        return LinearLandmarks(vectors, model_shift)
    return Landmarks(kernel, vectors, model_shift, executor)


class LandmarkDesign(Design):
    """The features of X[row_indices], recomputed in batches of rows for every product."""

    def __init__(self, X: Matrix, row_indices: Array, landmarks: Landmarks) -> None:
        self.X, self.row_indices, self.landmarks = X, row_indices, landmarks
        self.n_rows, self.n_features = len(row_indices), landmarks.n_features
        self.shift = np.zeros(self.n_features)
        self.row_seconds = 1e-7 + landmarks.row_seconds
        self.outer_product_seconds = self.row_seconds + SECONDS_PER_BLAS_FLOP * self.n_features**2
        width = X.shape[1] if isinstance(X, np.ndarray) else 1 + X.nnz // X.shape[0]
        self._batch_rows = max(MIN_BATCH_ROWS, BATCH_ELEMENTS // width)
        self._block_rows = max(
            MIN_BATCH_ROWS, min(self._batch_rows, 4 * BATCH_ELEMENTS // landmarks.n_features)
        )

    def matvec(self, weights: Array, executor: Executor) -> Array:
        blocks = self._iterate_blocks(np.arange(self.n_rows), executor)
        return np.hstack([weights[:, :-1] @ block.T for _, block in blocks]) + weights[:, -1:]

    def rmatvec(self, multipliers: Array, executor: Executor) -> Array:
        sums = np.zeros((len(multipliers), self.n_features))
        for batch_indices, block in self._iterate_blocks(
            np.flatnonzero(multipliers.any(axis=0)), executor
        ):
            sums += multipliers[:, batch_indices] @ block
        return np.c_[sums, multipliers.sum(axis=1)]

    def compute_normal_diagonal(self, row_weights: Array, executor: Executor) -> Array:
        blocks = self._iterate_blocks(row_weights.nonzero()[0], executor)
        squares = np.sum(
            [row_weights[batch_indices] @ block**2 for batch_indices, block in blocks], axis=0
        )
        return np.append(squares, row_weights.sum())

    def compute_normal_matrix(
        self, row_weights: Array, executor: Executor, columns: Array | None = None
    ) -> Array:
        landmarks, total = self.landmarks, np.zeros((self.n_features + 1,) * 2)
        has_many_rows = np.count_nonzero(row_weights) > 2 * len(total)
        whitens_last = has_many_rows and abs(row_weights).sum() < landmarks.max_inexact_weight
        for sign in -1, 1:
            nonzero_rows = (sign * row_weights > 0).nonzero()[0]
            for batch in make_batches(len(nonzero_rows), self._block_rows):
                values = landmarks.compute_centered_values(
                    self.X[self.row_indices[nonzero_rows[batch]]], executor
                )
                block = np.empty((len(values), len(total)))
                block[:, -1] = np.sqrt(sign * row_weights[nonzero_rows[batch]])
                np.multiply(values, block[:, -1:].copy(), out=block[:, :-1])
                if not whitens_last:
                    landmarks.whiten_values(block[:, :-1], executor)
                symmetric.add_products(total, block, sign, executor)
        symmetric.copy_lower_to_upper(total, len(total))
        if whitens_last:
            landmarks.whiten_values(total[:, :-1], executor)
            landmarks.whiten_values(total.T[:, :-1], executor)
        return total

    def _iterate_blocks(self, indices: Array, executor: Executor) -> Iterator[tuple[Array, Array]]:
        for batch in make_batches(len(indices), self._block_rows):
            yield (
                indices[batch],
                self.landmarks.compute_features(self.X[self.row_indices[indices[batch]]], executor),
            )


class KernelSumDesign(LandmarkDesign):
    """A much faster variant, in which a product is one kernel sum and one triangular solve."""

    def matvec(self, weights: Array, executor: Executor) -> Array:
        scores, inner_executor = (
            np.empty((len(weights), self.n_rows)),
            executor.split_threads(MAX_PARTS),
        )
        coefficients = self.landmarks.compute_coefficients(weights)

        def score_batch(batch: slice) -> None:
            rows = self.landmarks.encoding.encode(self.X[self.row_indices[batch]])
            scores[:, batch] = self._compute_scores(
                self.landmarks.rows, rows, coefficients, inner_executor
            )

        executor.map(score_batch, make_batches(self.n_rows, self._batch_rows))
        return scores

    def rmatvec(self, multipliers: Array, executor: Executor) -> Array:
        nonzero_rows = np.flatnonzero(multipliers.any(axis=0))
        inner_executor = executor.split_threads(MAX_PARTS)

        def add_terms(part: slice, total: Array) -> None:
            for batch_indices, rows in self._iterate_encoded_rows(nonzero_rows[part]):
                total += self._compute_sums(
                    self.landmarks.rows, rows, multipliers[:, batch_indices], inner_executor
                )

        shape = len(multipliers), self.n_features + 1
        sums = sum_in_parallel(add_terms, shape, len(nonzero_rows), self.row_seconds, executor)
        return self.landmarks.compute_feature_sums(sums)

    def compute_normal_product(
        self, row_weights: Array, vector: Array, executor: Executor
    ) -> Array:
        nonzero_rows, inner_executor = row_weights.nonzero()[0], executor.split_threads(MAX_PARTS)
        coefficients = self.landmarks.compute_coefficients(vector)
        float32_landmarks = (
            self._float32_landmarks
            if row_weights.sum() < self.landmarks.max_inexact_weight
            else None
        )

        def add_terms(part: slice, total: Array) -> None:
            for batch_indices, rows in self._iterate_encoded_rows(nonzero_rows[part]):
                operands = self.landmarks.rows, rows
                if float32_landmarks is not None and can_use_float32(
                    self.landmarks.kernel, rows.compute_unshifted_norms()
                ):
                    operands = float32_landmarks, rows.to_float32()
                scaled = row_weights[batch_indices] * self._compute_scores(
                    *operands, coefficients, inner_executor
                )
                total += self._compute_sums(*operands, scaled, inner_executor)

        sums = sum_in_parallel(
            add_terms, vector.shape, len(nonzero_rows), self.row_seconds, executor
        )
        return self.landmarks.compute_feature_sums(sums)

    @lazy_property
    def _float32_landmarks(self) -> Rows | None:
        rows = self.landmarks.rows
        return (
            rows.to_float32()
            if can_use_float32(self.landmarks.kernel, rows.compute_unshifted_norms())
            else None
        )

    def _iterate_encoded_rows(self, indices: Array) -> Iterator[tuple[Array, Rows]]:
        for batch in make_batches(len(indices), self._batch_rows):
            yield (
                indices[batch],
                self.landmarks.encoding.encode(self.X[self.row_indices[indices[batch]]]),
            )

    def _compute_scores(
        self, landmarks: Rows, rows: Rows, weights: Array, executor: Executor
    ) -> Array:
        routing, targets = (
            Routing.create_identity(len(weights), self.n_features),
            np.arange(rows.n_rows),
        )
        evaluator = Evaluator(self.landmarks.kernel, landmarks, rows)
        sums = evaluator.compute_sums(
            np.arange(self.n_features), weights[:, :-1], targets, routing, executor
        )
        return sums + weights[:, -1:]

    def _compute_sums(
        self, landmarks: Rows, rows: Rows, multipliers: Array, executor: Executor
    ) -> Array:
        routing, sources = Routing.create_identity(*multipliers.shape), np.arange(rows.n_rows)
        evaluator = Evaluator(self.landmarks.kernel, rows, landmarks)
        sums = evaluator.compute_sums(
            sources, multipliers, np.arange(self.n_features), routing, executor
        )
        return np.c_[sums, multipliers.sum(axis=1)]
