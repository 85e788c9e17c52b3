"""Attribution of a model's scores to its support vectors and to the input columns."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.engine.kernels.encoding import Encoding
from widemargin.engine.kernels.evaluator import compute_kernel_matrix
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.estimators.custom_kernels import count_rows, take_rows
from widemargin.estimators.view import KernelView, make_view
from widemargin.inspection.contributions import (
    BATCH_ELEMENTS,
    Contributions,
    ExplainedScore,
    compute_contributions,
)
from widemargin.inspection.explanation import Explanation
from widemargin.inspection.model_adapter import ModelAdapter


def explain(
    model: Any, X: Any, *, baseline: Any = None, classes: Any = None, top: int = 5
) -> Explanation:
    """Return each row's most influential support vectors, and each column's contribution.

    The contributions are Shapley values. They are exact for the linear kernel and for the kernels
    that are products over the columns: "rbf", "laplacian" and "chi2". For other kernels, and for an
    automatic model that projects its columns linearly, as for outliers, they are exact if at most
    12 columns differ from the baseline, and otherwise estimated. If an automatic regressor
    transforms its target, they are computed on the transformed scale, and then rescaled to sum to
    the prediction minus the base value. A repeating identifier contributes what its offset adds to
    the score of an unseen value.

    Parameters
    ----------
    model : a fitted widemargin estimator, or a pipeline or grid search that ends in one
        An automatic model is explained by its raw columns, a pipeline by those of its last step.
    X : the rows to explain, as for ``predict``
    baseline : one row or several, in the form of X, optional
        The values that replace a column when it is left out; with several rows, the results are
        averaged. The default is the mean of the support vectors, or for sparse features and for
        linear estimators, zero in every feature.
    classes : pair of classes, optional
        Explain the score of the first against the second. The default is ``decision_function`` for
        two classes, and with more, each row's predicted class against the runner-up.
    top : int, default=5
        The number of support vectors to report per row.
    """
    if not isinstance(top, int | np.integer) or top < 0:
        raise ValueError(f"top must be an integer of at least 0; got {top!r}.")
    adapter = ModelAdapter(model)
    (X,) = adapter.materialize_inputs(X)
    view, encoded = adapter.view, adapter.encode_columns(X)
    features, output_weights = adapter.project_features(encoded), view.get_output_weights()
    n_rows, identifier_offsets = count_rows(features), adapter.compute_identifier_offsets(X)
    pairs = _select_class_pairs(adapter, features, classes, list(identifier_offsets.values()))
    baselines, baseline_description = _resolve_baselines(adapter, features, baseline)
    top = min(top, len(adapter.support_indices)) if adapter.has_support_vectors else 0
    scores, base_values, blocks = np.empty(n_rows), np.full(n_rows, np.nan), []
    support, influences = np.full((n_rows, top), -1), np.zeros((n_rows, top))
    shifts = np.zeros(n_rows)
    for positive, negative in set(map(tuple, pairs.tolist())):
        rows = (pairs == [positive, negative]).all(axis=1).nonzero()[0]
        signs = adapter.get_output_signs(positive, negative) if adapter.is_classifier else {0: 1.0}
        combine_outputs = functools.partial(_combine_outputs, signs)
        score = ExplainedScore(adapter, combine_outputs, combine_outputs(output_weights))
        pair_features = take_rows(features, rows)
        raw_scores = combine_outputs(view.compute_decision_values(pair_features))
        scores[rows] = adapter.postprocess_scores(raw_scores, positive)
        for column, offsets in identifier_offsets.items():
            shifts[rows] += combine_outputs(offsets[rows].T)
            shifted_scores = adapter.postprocess_scores(raw_scores + shifts[rows], positive)
            changes, scores[rows] = shifted_scores - scores[rows], shifted_scores
            blocks.append(Contributions(rows, np.full(len(rows), column), changes, True))
        if term_count := min(top, int(np.count_nonzero(score.weights))):
            largest = _find_largest_terms(score, pair_features, term_count)
            support[rows, :term_count], influences[rows, :term_count] = largest
        if baselines is not None:
            baseline_scores = combine_outputs(
                view.compute_decision_values(adapter.project_features(baselines))
            )
            base_values[rows] = adapter.postprocess_scores(baseline_scores, positive).mean()
            for block in _compute_scaled_contributions(
                score, take_rows(encoded, rows), raw_scores, baselines, baseline_scores
            ):
                blocks.append(block._replace(rows=rows[block.rows]))
    return Explanation(
        scores,
        adapter.classes[pairs] if adapter.is_classifier else None,
        base_values,
        _assemble_matrix(blocks, features, len(adapter.input_names)) if blocks else None,
        adapter.input_names if blocks else [],
        baseline_description,
        all(block.is_exact for block in blocks),
        support,
        influences * adapter.target_transform.slope * adapter.target_transform.scale,
        X.index if isinstance(X, pd.DataFrame | pd.Series) else range(n_rows),
    )


def _compute_scaled_contributions(
    score: ExplainedScore,
    encoded: Matrix,
    raw_scores: Array,
    baselines: Matrix,
    baseline_scores: Array,
) -> list[Contributions]:
    """Return the contributions to `raw_scores` in the units of the target. Under a nonlinear target
    transform, they are rescaled per row and baseline to sum to the change in the prediction."""
    transform = score.adapter.target_transform
    scale = transform.slope * transform.scale
    raw_changes = raw_scores[:, None] - baseline_scores
    changes = transform.compute_predictions(raw_scores)[:, None] - transform.compute_predictions(
        baseline_scores
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(abs(raw_changes) > 1e-9, changes / raw_changes, scale)
    if np.allclose(ratios, scale, rtol=1e-6, atol=0):
        block = compute_contributions(score, encoded, baselines)
        return [block._replace(values=scale * block.values)]
    baseline_count = len(baseline_scores)
    blocks = (
        compute_contributions(score, encoded, baselines[index : index + 1])
        for index in range(baseline_count)
    )
    return [
        block._replace(
            values=block.values * row_ratios[block.rows] / baseline_count, is_exact=False
        )
        for block, row_ratios in zip(blocks, ratios.T, strict=True)
    ]


def _combine_outputs(signs: dict[int, float], outputs: Matrix) -> Array:
    return np.sum([sign * to_dense(outputs[row : row + 1])[0] for row, sign in signs.items()], 0)


def _select_class_pairs(
    adapter: ModelAdapter, features: Matrix, classes: Any, offsets: list[Array]
) -> Array:
    """Return, per row, the indices of the two classes whose score is explained."""
    n_rows = count_rows(features)
    if classes is not None:
        if not adapter.is_classifier or len(classes) != 2 or classes[0] == classes[1]:
            raise ValueError(f"classes must be two of a classifier's classes; got {classes!r}.")
        return np.tile(adapter.encode_class_labels(np.array(classes, object), 2), (n_rows, 1))
    if len(adapter.classes) <= 2:
        return np.tile([1, 0], (n_rows, 1))
    view = adapter.view
    if offsets:
        features = view.compute_decision_values(features).T + sum(offsets)
        view = make_view(view.copy_for_decision_values())
    predictions = np.searchsorted(adapter.classes, view.estimator.predict(features))
    runners_up = np.empty(n_rows, np.intp)
    for class_index in np.unique(predictions):
        rows = (predictions == class_index).nonzero()[0]
        values = view.compute_decision_values(take_rows(features, rows))
        closest = adapter.compute_pair_scores(values, class_index).argmin(axis=0)
        runners_up[rows] = closest + (closest >= class_index)
    return np.c_[predictions, runners_up]


def _find_largest_terms(
    score: ExplainedScore, features: Matrix, term_count: int
) -> tuple[Array, Array]:
    """Return, per row, the training indices of the support vectors whose terms in the score are
    largest in magnitude, and the values of those terms."""
    adapter, view, nonzero = score.adapter, score.adapter.view, score.weights.nonzero()[0]
    assert isinstance(view, KernelView)
    encoding = view.kernel and Encoding(view.kernel, view.vectors[nonzero])
    support, influences = [], []
    for batch in make_batches(count_rows(features), BATCH_ELEMENTS / len(nonzero)):
        batch_features = take_rows(features, np.arange(batch.start, batch.stop))
        if view.kernel is None or encoding is None:
            terms = view.compute_custom_kernel_values(batch_features)[:, nonzero]
        else:
            batch_rows = encoding.encode(batch_features)
            terms = compute_kernel_matrix(view.kernel, batch_rows, encoding.rows, view.executor)
        terms, rows = terms * score.weights[nonzero], np.arange(len(terms))[:, None]
        largest = np.argpartition(-abs(terms), term_count - 1, axis=1)[:, :term_count]
        largest = largest[rows, np.argsort(-abs(terms[rows, largest]), axis=1, kind="stable")]
        support.append(adapter.support_indices[nonzero[largest]])
        influences.append(terms[rows, largest])
    return np.vstack(support), np.vstack(influences)


def _assemble_matrix(blocks: list[Contributions], features: Matrix, n_columns: int) -> Matrix:
    entries = zip(*((block.rows, block.columns, block.values) for block in blocks), strict=True)
    rows, columns, values = map(np.concatenate, entries)
    shape = features.shape[0], n_columns
    if sparse.issparse(features) and shape == features.shape:
        return sparse.csr_array((values, (rows, columns)), shape)
    return np.bincount(rows * n_columns + columns, values, shape[0] * n_columns).reshape(shape)


def _resolve_baselines(
    adapter: ModelAdapter, features: Matrix, baseline: Any
) -> tuple[Matrix | None, str]:
    """Return the encoded baseline rows and their description."""
    if adapter.view.kernel is None:
        return None, "nothing"
    if baseline is not None:
        if isinstance(baseline, pd.Series):
            baseline = baseline.to_frame().T.infer_objects()
        (baseline,) = adapter.materialize_inputs(baseline)
        is_single_row = np.ndim(baseline) == 1
        rows = adapter.encode_columns(np.array(baseline)[None] if is_single_row else baseline)
        n_rows = rows.shape[0]
        return rows, "the given baseline" if n_rows == 1 else f"the {n_rows:,} given baseline rows"
    vectors = adapter.view.vectors
    if not adapter.has_support_vectors or sparse.issparse(features) or not vectors.shape[0]:
        return np.zeros((1, features.shape[1])), "zero in every feature"
    vector_kind = "landmarks" if adapter.view.is_approximate else "support vectors"
    mean = to_dense(vectors.mean(axis=0)).ravel()
    if adapter.feature_projection is not None:
        mean = np.linalg.lstsq(to_dense(adapter.feature_projection).T, mean)[0]
    return mean[None], f"the mean of the {vector_kind}"
