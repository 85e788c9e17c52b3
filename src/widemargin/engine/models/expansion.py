"""Fitted kernel models: each output is a weighted sum of kernel values, plus an intercept."""

import abc
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.evaluator import Evaluator, Routing, can_use_float32
from widemargin.engine.kernels.panels import count_panel_lanes
from widemargin.engine.kernels.rows import Rows
from widemargin.engine.kernels.small_batch import (
    MAX_SMALL_BATCH_ROWS,
    SmallBatchPredictor,
    build_small_batch_predictor,
    should_use_small_batch_path,
)
from widemargin.engine.models import voting
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.engine.runtime.threads import Executor

# A batch of queries has at most this many input elements and output values, or
# ELEMENTS_PER_COEFFICIENT per model coefficient if that is more. Its size is a multiple of the
# panel size, unless there are too many class pairs.
BATCH_ELEMENTS, ELEMENTS_PER_COEFFICIENT = 1 << 21, 8
PANEL_ROWS = count_panel_lanes(np.dtype(np.float32))
# Below this much work, float32 saves less time than checking its error bound costs.
MIN_FLOAT32_SECONDS = 3e-4
# Margins are at 1, so with a larger median error bound most labels would be computed twice.
MAX_FLOAT32_ERROR = 1.0


class Coefficients(NamedTuple):
    """In the layout of scikit-learn's `dual_coef_`, `intercept_` and `n_support_`."""

    dual: Array
    intercepts: Array
    counts: Array

    def build_routing(self) -> Routing:
        if len(self.intercepts) == 1:
            return Routing.create_identity(1, self.dual.shape[1])
        sections = np.concatenate(([0], np.cumsum(self.counts, dtype=np.intp)))
        return Routing(sections, voting.get_pair_indices(len(self.counts)), len(self.intercepts))

    def to_sparse_matrix(self) -> sparse.csr_array:
        """Return the weights as a matrix of shape (outputs, support vectors)."""
        sections, outputs, n_outputs = self.build_routing()
        rows, vectors = self.dual.nonzero()
        coordinates = outputs[np.searchsorted(sections, vectors, "right") - 1, rows], vectors
        return sparse.csr_array(
            (self.dual[rows, vectors], coordinates), (n_outputs, self.dual.shape[1])
        )


class DecisionModel(abc.ABC):
    """Computes decision values and predicted classes, one batch of rows at a time."""

    def __init__(self, coefficients: Coefficients) -> None:
        dual, intercepts, counts = self.coefficients = coefficients
        self.tie_breaks = np.zeros(len(counts))  # added to the votes; the lowest class wins a tie
        n_outputs = max(1, len(counts) * (len(counts) - 1) // 2)
        if (
            dual.shape != (max(1, len(counts) - 1), counts.sum())
            or intercepts.shape != (n_outputs,)
            or counts.min() < 0
        ):
            raise ValueError(
                "The model's coefficients, intercepts and counts do not agree: their shapes are "
                f"{dual.shape}, {intercepts.shape} and {counts.shape}, and the counts are {counts}."
            )

    def compute_decision_values(self, X: Matrix, executor: Executor) -> Array:
        """Return float64 decision values of shape (outputs, rows)."""
        parts = [self._compute_batch_values(batch, executor) for batch in self._split_batches(X)]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def iterate_decision_values(self, X: Matrix, executor: Executor) -> Iterator[Array]:
        return (self._compute_batch_values(batch, executor) for batch in self._split_batches(X))

    def compute_class_scores(self, X: Matrix, executor: Executor) -> Array:
        """Return one score per class, of shape (rows, classes), for three or more classes."""
        n_classes, parts = len(self.coefficients.counts), self.iterate_decision_values(X, executor)
        # Unlike a loop variable, `map` releases each batch before the next one is computed.
        return np.vstack(
            list(map(voting.compute_one_vs_rest_scores, parts, itertools.repeat(n_classes)))
        )

    def predict_class_indices(self, X: Matrix, executor: Executor) -> Array:
        """Return the class indices that the float64 values imply. With one output, the index is 1
        where the value is non-negative."""
        parts = [self._predict_batch(batch, executor) for batch in self._split_batches(X)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @abc.abstractmethod
    def _compute_batch_values(self, X: Matrix, executor: Executor) -> Array: ...

    def _predict_batch(self, X: Matrix, executor: Executor) -> Array:
        return self._select_classes(self._compute_batch_values(X, executor))

    def _select_classes(self, values: Array) -> Array:
        if len(values) == 1:
            return (values[0] >= 0).astype(np.intp)
        return voting.find_winners(values, self.tie_breaks)

    def _select_classes_with_error(self, values: Array, error: Array) -> tuple[Array, Array]:
        """Return the class indices, and a mask of those that an error of `error` could change."""
        if len(values) == 1:
            return self._select_classes(values), ~(np.abs(values[0]) > error)
        return voting.find_winners_with_error(values, error, self.tie_breaks)

    def _split_batches(self, X: Matrix) -> list[Matrix]:
        if X.shape[0] <= simd.SHORT_LANE_COUNT:
            return [X]
        max_elements = max(BATCH_ELEMENTS, ELEMENTS_PER_COEFFICIENT * self.coefficients.dual.size)
        n_outputs = len(self.coefficients.intercepts)
        batch_size = (
            max(max_elements // (self._count_row_elements(X) + n_outputs) // PANEL_ROWS, 2)
            * PANEL_ROWS
        )
        if batch_size * n_outputs > max_elements:
            batch_size = (
                max_elements // n_outputs // (PANEL_ROWS // 2) * (PANEL_ROWS // 2)
                or simd.SHORT_LANE_COUNT
            )
        return (
            [X]
            if X.shape[0] <= batch_size
            else [X[batch] for batch in make_batches(X.shape[0], batch_size)]
        )

    def _count_row_elements(self, X: Matrix) -> int:
        """Return the number of array elements that one query row occupies."""
        return X.shape[1] if isinstance(X, np.ndarray) else X.nnz // X.shape[0]


class SuppliedKernelModel(DecisionModel):
    """A model whose input X is the kernel matrix between queries and support vectors."""

    @lazy_property
    def _weights(self) -> sparse.csr_array:
        return self.coefficients.to_sparse_matrix()

    def _compute_batch_values(self, X: Matrix, executor: Executor) -> Array:
        return self._weights @ X.T + self.coefficients.intercepts[:, None]


class _SumOperands(NamedTuple):
    """The operands of the weighted kernel sums, in either float32 or float64."""

    evaluator: Evaluator
    weights: Array
    routing: Routing

    def compute_sums(
        self, queries: Rows, query_indices: Array, executor: Executor
    ) -> tuple[Array, Evaluator]:
        evaluator, sources = self.evaluator.with_targets(queries), np.arange(self.weights.shape[1])
        return evaluator.compute_sums(
            sources, self.weights, query_indices, self.routing, executor
        ), evaluator


class KernelModel(DecisionModel):
    """A model with a built-in kernel. Each kernel value is computed once for all class pairs."""

    def __init__(self, coefficients: Coefficients, vectors: Matrix, kernel: Kernel) -> None:
        super().__init__(coefficients)
        if vectors.shape[0] != coefficients.dual.shape[1]:
            raise ValueError(
                "The model's coefficients and support vectors do not agree: there are "
                f"{coefficients.dual.shape[1]} coefficients for {vectors.shape[0]} vectors."
            )
        self.vectors, self.kernel = vectors, kernel

    @lazy_property
    def _encoding(self) -> Encoding:
        return Encoding(self.kernel, self.vectors)

    @lazy_property
    def _float64_expansion(self) -> _SumOperands:
        evaluator = Evaluator(self.kernel, self._encoding.rows, self._encoding.rows)
        return _SumOperands(
            evaluator,
            np.array(self.coefficients.dual, order="C"),
            self.coefficients.build_routing(),
        )

    @lazy_property
    def _float32_expansion(self) -> _SumOperands | None:
        """The expansion has an extra output for the error bound. It is None if that bound would
        leave too many labels uncertain."""
        rows, (_, dual, (sections, outputs, n_outputs)) = (
            self._encoding.float32_rows,
            self._float64_expansion,
        )
        max_weights, sources = np.abs(dual).max(axis=0), np.arange(rows.n_rows)
        if not (
            can_use_float32(self.kernel, rows.compute_unshifted_norms())
            and max_weights.max() < 1e15
        ):
            return None
        evaluator = Evaluator(self.kernel, rows, rows)
        weights = np.vstack(
            [dual, evaluator.compute_error_weights(sources, max_weights)], dtype=np.float32
        )
        routing = Routing(sections, np.c_[outputs, [n_outputs] * len(outputs)], n_outputs + 1)
        expansion = _SumOperands(evaluator, weights, routing)
        sample = sources[:: max(1, len(sources) // 32)].copy()
        _, error = self._compute_float32_values(expansion, rows, sample, Executor())
        return expansion if np.median(error) < MAX_FLOAT32_ERROR else None

    @lazy_property
    def _small_batch_predictor(self) -> SmallBatchPredictor | None:
        _, dual, routing = self._float64_expansion
        return build_small_batch_predictor(
            self.kernel, self._encoding, dual, routing, self.coefficients.intercepts
        )

    def _count_row_elements(self, X: Matrix) -> int:
        is_densified = self._encoding.layout.is_dense or self._encoding.shift is not None
        return X.shape[1] if is_densified else super()._count_row_elements(X)

    def _compute_batch_values(self, X: Matrix, executor: Executor) -> Array:
        is_small_batch = type(X) is np.ndarray and should_use_small_batch_path(
            len(X), self.coefficients.dual.size
        )
        if is_small_batch and self._small_batch_predictor is not None:
            return self._small_batch_predictor.compute_decision_values(X)
        sums, _ = self._float64_expansion.compute_sums(
            self._encoding.encode(X, np.float64, executor), np.arange(X.shape[0]), executor
        )
        sums += self.coefficients.intercepts[:, None]
        return sums

    def _predict_batch(self, X: Matrix, executor: Executor) -> Array:
        seconds = (
            X.shape[0] * self.vectors.shape[0] * self._float64_expansion.evaluator.seconds_per_value
        )
        if (
            X.shape[0] <= MAX_SMALL_BATCH_ROWS
            or seconds < MIN_FLOAT32_SECONDS
            or self._float32_expansion is None
        ):
            return self._select_classes(self._compute_batch_values(X, executor))
        queries, all_indices = self._encoding.encode(X, np.float32, executor), np.arange(X.shape[0])
        with np.errstate(over="ignore", invalid="ignore"):  # such rows count as uncertain
            values, error = self._compute_float32_values(
                self._float32_expansion, queries, all_indices, executor
            )
        class_indices, is_uncertain = self._select_classes_with_error(values, error)
        del values  # the float64 pass allocates as much again
        if len(uncertain_indices := (is_uncertain | ~(error < 1e10)).nonzero()[0]):
            class_indices[uncertain_indices] = self._select_classes(
                self._compute_batch_values(X[uncertain_indices], executor)
            )
        return class_indices

    def _compute_float32_values(
        self, expansion: _SumOperands, queries: Rows, query_indices: Array, executor: Executor
    ) -> tuple[Array, Array]:
        sums, evaluator = expansion.compute_sums(queries, query_indices, executor)
        error = evaluator.compute_error_bound(expansion.weights[-1], sums[-1], query_indices)
        sums[:-1] += self.coefficients.intercepts[:, None]
        return sums[:-1], error
