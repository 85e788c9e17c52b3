"""The columns' Shapley contributions to one score, by the method that suits the model's kernel."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.inspection import shapley
from widemargin.inspection.model_adapter import ModelAdapter

BATCH_ELEMENTS = 1 << 21  # 16 MB of float64, which makes the overhead per batch negligible


class Contributions(NamedTuple):
    """A matrix of shape (rows, input columns) in COO format. Duplicate entries are summed."""

    rows: Array
    columns: Array
    values: Array
    is_exact: bool = True


class ExplainedScore(NamedTuple):
    """A signed sum of the model's outputs, such as the score of one class against another."""

    adapter: ModelAdapter
    combine_outputs: Callable[[Matrix], Array]  # that sum, of any matrix with a row per output
    weights: Array  # of each of the model's vectors in the score


def compute_contributions(
    score: ExplainedScore, features: Matrix, baselines: Matrix
) -> Contributions:
    adapter = score.adapter
    if adapter.view.is_linear:
        origin = to_dense(baselines.mean(axis=0)).reshape(1, -1)
        if sparse.issparse(features):
            origin = sparse.csr_array(np.ones((features.shape[0], 1))) @ sparse.csr_array(origin)
        differences = sparse.coo_array(features - origin)
        coef = score.combine_outputs(adapter.view.get_weight_vectors())
        columns = adapter.source_columns[differences.col]
        return Contributions(differences.row, columns, differences.data * coef[differences.col])
    explainer, kernel = _KernelAgnosticExplainer(score), adapter.view.kernel
    if kernel is not None and kernel.definition.is_separable and adapter.feature_projection is None:
        explainer = _ProductKernelExplainer(score, kernel)
    prepared_baselines = [
        explainer.prepare_baseline(to_dense(baselines[index : index + 1])[0])
        for index in range(baselines.shape[0])
    ]

    def average_over_baselines(row_index: int) -> tuple[Array, Array]:
        row = to_dense(features[row_index : row_index + 1])[0]
        per_baseline = (explainer.explain_row(row, *prepared) for prepared in prepared_baselines)
        total = functools.reduce(np.add, per_baseline)
        return (columns := total.nonzero()[0]), total[columns] / len(prepared_baselines)

    results = adapter.view.executor.map(average_over_baselines, range(features.shape[0]))
    rows = np.arange(len(results)).repeat([len(columns) for columns, _ in results])
    columns, values = map(np.concatenate, zip(*results, strict=True))
    return Contributions(rows, columns, values, explainer.is_exact)


class _KernelAgnosticExplainer:
    """Computes Shapley values by evaluating the model on coalitions of the input columns."""

    def __init__(self, score: ExplainedScore) -> None:
        self.score, self.source_columns, self.is_exact = score, score.adapter.source_columns, True
        self.n_columns = len(score.adapter.input_names)

    def prepare_baseline(self, baseline: Array) -> tuple[Array, Array]:
        """Return `baseline` and its distances to the support vectors, if the method needs them."""
        return baseline, baseline[:0]

    def explain_row(self, row: Array, baseline: Array, distances: Array) -> Array:
        differing, values = (row != baseline).nonzero()[0], np.zeros(self.n_columns)
        columns, players = np.unique(self.source_columns[differing], return_inverse=True)
        if len(columns):
            values[columns] = self._explain_features(row, baseline, distances, differing, players)
        return values

    def _explain_features(
        self, row: Array, baseline: Array, distances: Array, differing: Array, players: Array
    ) -> Array:
        """Return a value per player. `differing` indexes the features in which `row` and `baseline`
        differ, and `players` gives the player index of each."""
        adapter = self.score.adapter

        def evaluate_coalitions(coalitions: Array) -> Array:
            scores = []
            for batch in make_batches(len(coalitions), BATCH_ELEMENTS / len(row)):
                is_present = np.zeros((batch.stop - batch.start, len(row)), bool)
                is_present[:, differing] = coalitions[batch][:, players]
                points = adapter.project_features(np.where(is_present, row, baseline))
                scores.append(
                    self.score.combine_outputs(adapter.view.compute_decision_values(points))
                )
            return np.concatenate(scores)

        values, is_exact = shapley.compute_generic_values(evaluate_coalitions, players.max() + 1)
        self.is_exact &= is_exact
        return values


class _ProductKernelExplainer(_KernelAgnosticExplainer):
    """Computes Shapley values in closed form, for a kernel with one factor per column."""

    def __init__(self, score: ExplainedScore, kernel: Kernel) -> None:
        super().__init__(score)
        nonzero = score.weights.nonzero()[0]
        padding = np.zeros(-len(nonzero) % shapley.LANES, np.intp)
        self.weights = np.append(score.weights[nonzero], padding)
        vectors = score.adapter.view.vectors[np.r_[nonzero, padding]]
        self.is_sparse, self.kernel = sparse.issparse(vectors), kernel
        self.transposed_vectors = (
            sparse.csr_array(vectors.T) if self.is_sparse else vectors.T.copy()
        )

    def prepare_baseline(self, baseline: Array) -> tuple[Array, Array]:
        compute_distance = functools.partial(self.kernel.definition.metric.compute_distance, np)
        if not self.is_sparse:
            return baseline, compute_distance(self.transposed_vectors, baseline[:, None]).sum(
                axis=0
            )
        entries, from_zero = self.transposed_vectors.tocoo(), compute_distance(0.0, baseline)
        changes = compute_distance(entries.data, baseline[entries.row]) - from_zero[entries.row]
        return baseline, from_zero.sum() + np.bincount(entries.col, changes, len(self.weights))

    def explain_row(self, row: Array, baseline: Array, distances: Array) -> Array:
        if self.is_sparse:
            return super().explain_row(row, baseline, distances)
        arguments = self.weights, distances, np.array(row), np.array(baseline), self.source_columns
        return shapley.compute_product_values(self.kernel, self.transposed_vectors, *arguments)

    def _explain_features(
        self, row: Array, baseline: Array, distances: Array, differing: Array, players: Array
    ) -> Array:
        transposed_vectors = self.transposed_vectors[differing].toarray()
        arguments = self.weights, distances, row[differing], baseline[differing], players
        return shapley.compute_product_values(self.kernel, transposed_vectors, *arguments)
