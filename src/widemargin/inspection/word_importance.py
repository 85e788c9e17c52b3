"""The words in an automatic model's text columns that have the largest effect on its scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, to_dense
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.tables.column_types import TextColumn

# A nonlinear model is evaluated on this many candidates per reported word, because the linear
# approximation that selects them ranks them inexactly.
CANDIDATES_PER_WORD = 5


class TopWords(NamedTuple):
    column: int
    class_index: int  # for a regressor, 0 for lower predictions and 1 for higher ones
    words: list[str]


def iter_top_words(
    adapter: ModelAdapter, class_indices: list[int], word_count: int
) -> Iterator[TopWords]:
    """Yield, per text column and class, the words that raise the class's score most when each is
    the only word of the text."""
    preprocessor, view = adapter.model.preprocessor_, adapter.view
    n_features = len(adapter.source_columns)
    encoded_indices = (
        preprocessor.feature_transform.feature_indices
        if preprocessor.feature_transform
        else np.arange(n_features)
    )
    for encoder in preprocessor.schema:
        if not isinstance(encoder, TextColumn):
            continue
        offset = np.argmax(preprocessor.get_unpruned_source_columns() == encoder.column)
        vocabulary_indices = encoded_indices - offset
        if not len(word_features := np.flatnonzero(adapter.source_columns == encoder.column)):
            continue
        vectors = sparse.csr_array(view.vectors)[:, word_features]
        for class_index in class_indices:
            signs = _sum_output_signs(adapter, class_index)
            effects = to_dense(signs @ view.get_output_weights()).ravel() @ vectors
            candidates = np.argsort(-effects, kind="stable")[: word_count * CANDIDATES_PER_WORD]
            effects = effects[candidates]
            if not view.is_linear:  # Row 0 is an empty text, and each other row has one word.
                maxima = to_dense(vectors[:, candidates].max(axis=0)).ravel()
                indices = np.arange(1, len(candidates) + 1), word_features[candidates]
                texts = sparse.csr_array((maxima, indices), (len(candidates) + 1, n_features))
                scores = signs @ view.compute_decision_values(
                    texts if sparse.issparse(view.vectors) else to_dense(texts)
                )
                effects = scores[1:] - scores[0]
            order = np.argsort(-effects, kind="stable")[: min(word_count, np.sum(effects > 0))]
            selected = vocabulary_indices[word_features[candidates[order]]]
            yield TopWords(encoder.column, class_index, [encoder.vocabulary[i] for i in selected])


def _sum_output_signs(adapter: ModelAdapter, class_index: int) -> Array:
    """Return each output's coefficient in the sum of the class's scores against all the others."""
    if not adapter.is_classifier:
        return np.array([2.0 * class_index - 1])
    signs = np.zeros(len(adapter.view.intercepts))
    for other in set(range(len(adapter.classes))) - {class_index}:
        for output, sign in adapter.get_output_signs(class_index, other).items():
            signs[output] += sign
    return signs
