"""An automatic model's preprocessing, target transform and decision rule as ONNX operators."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from widemargin.automatic.decisions import DecisionRule
from widemargin.automatic.target import TargetTransform
from widemargin.engine.kernels.definitions import LINEAR
from widemargin.formats.exporters.onnx_columns import ColumnInput
from widemargin.formats.exporters.onnx_identifiers import get_identifier_kind
from widemargin.formats.exporters.onnx_kernels import add_kernel_values
from widemargin.formats.exporters.onnx_nodes import DOUBLE, STRING, Graph
from widemargin.tables.column_types import NumberColumn
from widemargin.tables.numeric_encoder import NumericEncoder, SparseNumericEncoder
from widemargin.tables.piecewise_linear import PiecewiseLinearTransform
from widemargin.tables.preprocessor import Preprocessor

# The name of one matrix with all the columns, or of one tensor of shape (rows, 1) per column index.
InputNames: TypeAlias = str | dict[int, str]

NUMBER, CATEGORY, TEXT, SECONDS = "number", "category", "text", "seconds"
# A NUMBER has any numeric type.
ELEMENT_TYPES = {CATEGORY: STRING, TEXT: STRING, SECONDS: DOUBLE, "identifier": DOUBLE}


def get_input_kinds(model: Any) -> dict[int, str]:
    """Return the kind of ONNX input for each column that `model` uses, by column index."""
    schema = model.preprocessor_.schema if hasattr(model, "preprocessor_") else []
    kinds = {entry.column: entry.onnx_kind for entry in schema if entry.is_used}
    for record in getattr(model, "identifier_offsets_", ()):
        kinds[record.column] = get_identifier_kind(record)
    return dict(sorted(kinds.items())) or dict.fromkeys(range(model.n_features_in_), NUMBER)


def get_input_width(model: Any, column: int) -> int:
    schema = model.preprocessor_.schema if hasattr(model, "preprocessor_") else []
    return schema[column].onnx_width if schema else 1


def add_numeric_matrix(op: Graph, inputs: InputNames, columns: Any = None) -> str:
    """Return the numeric `columns`, by default all, as one float64 matrix."""
    if isinstance(inputs, str):
        X = op("Cast", inputs, to=DOUBLE)
        return X if columns is None else op("Gather", X, np.array(columns, np.int64), axis=1)
    selected = inputs if columns is None else columns
    return op("Concat", *(op("Cast", inputs[column], to=DOUBLE) for column in selected), axis=1)


def add_preprocessing(op: Graph, preprocessor: Preprocessor, inputs: InputNames) -> str:
    blocks = (
        [_add_numeric_encoder(op, preprocessor, inputs)] if preprocessor.numeric_encoder else []
    )
    for entry in preprocessor.encoded_types:
        with _name_column_in_errors(preprocessor, entry.column):
            blocks.append(entry.add_onnx_features(_select_input(op, inputs, entry.column)))
    X = op("Concat", *blocks, axis=1)
    if preprocessor.feature_transform is not None:
        X = _add_piecewise_linear(op, preprocessor.feature_transform, X)
    if preprocessor.projection is None:
        return X
    return add_kernel_values(op, LINEAR, preprocessor.projection.T, X)


def _add_piecewise_linear(op: Graph, transform: PiecewiseLinearTransform, X: str) -> str:
    X = op("Gather", X, transform.feature_indices[:, None], axis=1)
    lower, upper = transform.knots[:, :-1], transform.knots[:, 1:]
    # The signed length of the part of each segment that lies between 0 and X.
    lengths = op("Sub", op("Min", op("Max", X, lower), upper), np.clip(0.0, lower, upper))
    return op("MatMul", op("Mul", lengths, transform.slopes), np.ones(lower.shape[1]))


@contextlib.contextmanager
def _name_column_in_errors(preprocessor: Preprocessor, column: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        name = preprocessor.notes[column].name
        raise ValueError(f"Column {name!r} cannot be exported to ONNX: {error}") from None


def _select_input(op: Graph, inputs: InputNames, column: int) -> ColumnInput:
    return (
        ColumnInput(op, inputs, column)
        if isinstance(inputs, str)
        else ColumnInput(op, inputs[column])
    )


def _add_numeric_encoder(op: Graph, preprocessor: Preprocessor, inputs: InputNames) -> str:
    if isinstance(encoder := preprocessor.numeric_encoder, SparseNumericEncoder):
        X = add_numeric_matrix(op, inputs)
        X = op("Where", op("IsNaN", X), 0.0, X)
        return X if encoder.scales is None else op("Div", X, encoder.scales)
    assert encoder is not None
    if not isinstance(inputs, str):
        inputs = dict(inputs)
        for entry in preprocessor.schema:
            if isinstance(entry, NumberColumn):
                with _name_column_in_errors(preprocessor, entry.column):
                    inputs[entry.column] = entry.add_onnx_numbers(
                        _select_input(op, inputs, entry.column)
                    )
    return _add_numeric_features(op, encoder, add_numeric_matrix(op, inputs, encoder.columns))


def _add_numeric_features(op: Graph, encoder: NumericEncoder, X: str) -> str:
    is_missing = op("IsNaN", X)
    X = op("Where", is_missing, encoder.fill_values, X)
    if len(encoder.asinh_indices):
        is_heavy_tailed, widths = (
            np.zeros(len(encoder.fill_values), bool),
            np.ones(len(encoder.fill_values)),
        )
        is_heavy_tailed[encoder.asinh_indices], widths[encoder.asinh_indices] = (
            True,
            encoder.asinh_scales,
        )
        z = op("Div", op("Sub", X, encoder.fill_values), widths)
        # ONNX Runtime has no float64 Asinh.
        magnitude = op("Log", op("Add", op("Abs", z), op("Sqrt", op("Add", op("Mul", z, z), 1.0))))
        X = op("Where", is_heavy_tailed, op("Mul", op("Sign", z), magnitude), X)
    X = op("Div", op("Sub", X, encoder.centers), encoder.scales)
    if not len(encoder.indicator_indices):
        return X
    indicators = op(
        "Gather",
        op("Cast", is_missing, to=DOUBLE),
        encoder.indicator_indices.astype(np.int64),
        axis=1,
    )
    return op("Concat", X, indicators, axis=1)


def add_inverse_target_transform(op: Graph, transform: TargetTransform, values: str) -> str:
    y = op("Mul", op("Add", op("Mul", values, transform.slope), transform.offset), transform.scale)
    if transform.power != 1:
        y = op("Max", y, 0.0) if transform.power else op("Min", y, 700.0)
        y = op("Pow", y, 1 / transform.power) if transform.power else op("Exp", y)
    y = op("Sub", y, transform.shift)
    y = op("Max", y, transform.lower_bound) if math.isfinite(transform.lower_bound) else y
    return op("Min", y, transform.upper_bound) if math.isfinite(transform.upper_bound) else y


def add_decision_rule(
    op: Graph, rule: DecisionRule | None, outputs: dict[str, str]
) -> dict[str, str]:
    """Replace the scores in a classifier's `outputs` with those of `AutoSVC.decision_function`."""
    if rule is None:
        return outputs
    if len(rule.weights) == 2:
        return outputs | {
            "scores": op(
                "Add", outputs["scores"], np.array([rule.decision_offset, -rule.decision_offset])
            )
        }
    weighted = op("Mul", op("Max", outputs["probabilities"], 1e-300), rule.weights)
    return outputs | {"scores": op("Log", weighted)}
