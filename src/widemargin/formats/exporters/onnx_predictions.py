"""A model's predictions as standard ONNX tensor operators, computed in float64."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector

from widemargin.engine.kernels.definitions import LINEAR
from widemargin.engine.models.probability import MIN_PAIR_PROBABILITY, Sigmoids
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.view import EstimatorView, LinearView, make_view
from widemargin.formats.exporters import onnx_tables
from widemargin.formats.exporters.onnx_identifiers import (
    add_identifier_offsets,
    get_identifier_kind,
)
from widemargin.formats.exporters.onnx_kernels import (
    add_kernel_values,
    densify_constant,
    needs_row_loop,
)
from widemargin.formats.exporters.onnx_nodes import DOUBLE, INT64, Graph, RowLoop
from widemargin.formats.exporters.onnx_tables import InputNames
from widemargin.formats.inner_estimator import unwrap_model


def has_string_labels(model: Any) -> bool:
    return is_classifier(model) and model.classes_.dtype.kind not in "iubf"


def count_output_columns(model: Any) -> int:
    return len(model.classes_) if is_classifier(model) else 1


def add_model(op: Graph, model: Any, inputs: InputNames) -> dict[str, str]:
    """Return the output tensors by name: "label", "scores" and any "probabilities", or "value"."""
    estimator, _, target_transform, decision_rule = unwrap_model(model)
    values = _add_decision_values(op, model, view := make_view(estimator), inputs)
    for record in getattr(model, "identifier_offsets_", ()):
        if isinstance(inputs, str) or get_identifier_kind(record) != onnx_tables.CATEGORY:
            cells = onnx_tables.add_numeric_matrix(op, inputs, [record.column])
        else:
            cells = inputs[record.column]
        values = op("Add", values, add_identifier_offsets(op, record, cells))
    if is_outlier_detector(estimator):
        return {
            "label": _add_label_lookup(op, op("Less", values, 0.0), np.array([1, -1])),
            "scores": values,
        }
    if not is_classifier(estimator):
        return {"value": onnx_tables.add_inverse_target_transform(op, target_transform, values)}
    outputs = _add_classifier_outputs(op, view, values)
    return onnx_tables.add_decision_rule(op, decision_rule, outputs)


def _add_decision_values(op: Graph, model: Any, view: EstimatorView, inputs: InputNames) -> str:
    """Compute the inner estimator's decision values from the raw columns."""
    kernel, vectors, weights = LINEAR, view.vectors, None
    if not isinstance(view, LinearView):
        kernel, vectors, coefficients, _ = view.to_expansion()
        weights = densify_constant(coefficients.to_sparse_matrix()).T
        if not len(weights):
            vectors, weights = np.zeros((1, vectors.shape[1])), np.zeros((1, weights.shape[1]))
    preprocessor, kinds = getattr(model, "preprocessor_", None), onnx_tables.get_input_kinds(model)
    projection, loop = getattr(preprocessor, "projection", None), None
    if (
        onnx_tables.TEXT in kinds.values()
        or needs_row_loop(kernel, vectors)
        or needs_row_loop(LINEAR, projection)
    ):
        op = loop = RowLoop(op)
        if isinstance(inputs, str):
            inputs = loop.add_input(inputs, model.n_features_in_)
        else:
            inputs = {
                column: loop.add_input(
                    name,
                    onnx_tables.get_input_width(model, column),
                    onnx_tables.ELEMENT_TYPES.get(kinds[column], DOUBLE),
                )
                for column, name in inputs.items()
            }
    if preprocessor is None:
        X = onnx_tables.add_numeric_matrix(op, inputs)
    else:
        X = onnx_tables.add_preprocessing(op, preprocessor, inputs)
    X = add_kernel_values(op, kernel, vectors, X)
    values = op("Add", X if weights is None else op("MatMul", X, weights), view.intercepts)
    return values if loop is None else loop.close_loop(values, len(view.intercepts))


def _add_label_lookup(op: Graph, class_indices: str, labels: Array) -> str:
    indices = op("Reshape", op("Cast", class_indices, to=INT64), np.array([-1], np.int64))
    is_numeric = labels.dtype.kind in "iubf"
    labels = labels.astype(np.int64) if is_numeric else labels.astype(str).astype(object)
    return op("Gather", labels, indices)


def _add_classifier_outputs(op: Graph, view: EstimatorView, values: str) -> dict[str, str]:
    n_classes, is_linear = len(view.classes), isinstance(view, LinearView)
    if n_classes == 2:
        scores = op("Mul", values, np.array([-1.0, 1.0]))
        predicted = op("Greater", values, 0.0) if is_linear else op("Not", op("Less", values, 0.0))
    elif is_linear:
        scores, predicted = values, op("ArgMax", values, axis=1)
    else:
        # One-hot matrices of each pair's first and second class.
        first, second = (np.eye(n_classes)[classes] for classes in np.triu_indices(n_classes, 1))
        wins = op("Cast", op("Greater", values, 0.0), to=DOUBLE)
        votes = op("Add", op("MatMul", wins, first - second), second.sum(axis=0))
        confidences = op("MatMul", values, first - second)
        divisors = op("Mul", op("Add", op("Abs", confidences), 1.0), 3.0)
        scores = op("Add", votes, op("Div", confidences, divisors))
        if (tie_breaks := view.to_expansion().tie_breaks) is not None:
            votes = op("Add", votes, tie_breaks)
        predicted = op("ArgMax", scores if view.estimator.break_ties else votes, axis=1)
    outputs = {"scores": scores}
    if (sigmoids := view.sigmoids) is not None:
        outputs["probabilities"] = _add_probabilities(op, sigmoids, values)
        weights = 1.0 if sigmoids.decision_weights is None else sigmoids.decision_weights
        predicted = op("ArgMax", op("Mul", outputs["probabilities"], weights), axis=1)
    return {"label": _add_label_lookup(op, predicted, view.classes), **outputs}


def _add_probabilities(op: Graph, sigmoids: Sigmoids, values: str) -> str:
    n_classes = sigmoids.n_classes
    logits = op("Add", op("Mul", values, sigmoids.slopes), sigmoids.offsets)
    if n_classes == 2:
        logits = op("Mul", logits, np.array([-1.0, 1.0]))
    probabilities = op("Div", 1.0, op("Add", op("Exp", op("Min", op("Neg", logits), 700.0)), 1.0))
    if n_classes > 2 and not sigmoids.is_one_vs_rest:
        probabilities = _add_pairwise_coupling(op, probabilities, sigmoids.slopes != 0, n_classes)
    return op("Div", probabilities, op.add_row_sums(probabilities, n_classes))


def _add_pairwise_coupling(op: Graph, probabilities: str, is_fitted: Array, n_classes: int) -> str:
    """Solve the linear system of `couple_probabilities` by Gauss-Jordan elimination."""
    first, second = np.triu_indices(n_classes, 1)
    class_mask = np.isin(np.arange(n_classes), [first[is_fitted], second[is_fitted]]) * 1.0
    pair_mask, identity = np.outer(class_mask, class_mask), np.eye(n_classes)
    pair_indices = np.zeros((n_classes, n_classes), np.int64)
    pair_indices[first, second] = pair_indices[second, first] = np.arange(len(first))
    clipped = op("Min", op("Max", probabilities, MIN_PAIR_PROBABILITY), 1 - MIN_PAIR_PROBABILITY)
    upper, lower = np.triu(pair_mask, 1), np.tril(pair_mask, -1)
    # pairwise[:, i, j] is the probability of class i, given that the class is i or j.
    gathered = op("Gather", clipped, pair_indices, axis=1)
    pairwise = op("Add", op("Mul", gathered, upper - lower), lower)
    transposed = op("Add", op("Mul", gathered, lower - upper), upper)
    # onnxruntime 1.19 cannot broadcast a MatMul's left operand over zero rows, and fuses a
    # Transpose into a MatMul that has no float64 kernel.
    column_sums = op.add_row_sums(op("Mul", transposed, transposed), n_classes)
    system = op("Sub", op("Mul", column_sums, identity), op("Mul", pairwise, transposed))
    system = op("Add", system, pair_mask + np.diag(1 - class_mask))
    # Append `class_mask` as the right-hand side.
    system = op("MatMul", system, np.eye(n_classes, n_classes + 1))
    system = op("Add", system, np.c_[np.zeros((n_classes, n_classes)), class_mask])
    for index in range(n_classes):
        pivot = np.array([index], np.int64)
        column, row = op("Gather", system, pivot, axis=2), op("Gather", system, pivot, axis=1)
        row = op("Div", row, op("Gather", column, pivot, axis=1))
        system = op("Sub", system, op("Mul", op("Sub", column, identity[:, pivot]), row))
    return op("Gather", system, np.array(n_classes, np.int64), axis=2)
