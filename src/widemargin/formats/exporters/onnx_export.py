"""Exporting a model as an ONNX file, with its declared inputs, outputs and metadata."""

import json
import os
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from widemargin import public
from widemargin.estimators.validation import to_label_list
from widemargin.formats.atomic import open_atomic
from widemargin.formats.exporters import onnx_tables
from widemargin.formats.exporters.onnx_nodes import DOUBLE, INT64, STRING, GraphBuilder
from widemargin.formats.exporters.onnx_predictions import (
    add_model,
    count_output_columns,
    has_string_labels,
)
from widemargin.formats.inner_estimator import unwrap_model

# The IR version and the opsets for each kind of input. The string operators need opset 20, and a
# graph without them declares less, so that it also runs on older runtimes.
_NUMERIC_VERSIONS = 8, {"": 17}
_CATEGORICAL_VERSIONS = 9, {"": 20}
_TEXT_VERSIONS = 9, {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1}
_OUTPUT_NAMES = "label", "scores", "probabilities", "value"


def to_onnx(
    model: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    dtype: Any = np.float64,
    by_column: bool | None = None,
) -> Any:
    """The model as an `onnx.ModelProto`, also written to `path` if one is given.

    With `by_column`, each column in use is an input of its own name and of shape (rows, 1): numbers
    of `dtype`, strings for categories and text, and float64 seconds for dates. Otherwise the input
    "X" is a matrix of `dtype` with the training columns in order. By default, it is the matrix
    wherever all the columns are numbers.

    A classifier gives "label" and "scores", with a column per class in the order of ``classes_``,
    and "probabilities" if it has them. A regressor gives "value", and an outlier detector "label"
    and "scores".
    """
    unwrap_model(model)  # raises unless `model` is a fitted widemargin estimator
    kinds = onnx_tables.get_input_kinds(model)
    non_numeric_kinds = sorted(set(kinds.values()) - {onnx_tables.NUMBER})
    if non_numeric_kinds and by_column is False:
        raise ValueError(
            f"One matrix cannot hold columns of the kinds {non_numeric_kinds}. Set by_column=True."
        )
    input_names = _make_input_names(model, kinds) if non_numeric_kinds or by_column else {}
    graph = GraphBuilder(_find_unused_prefix(input_names))
    graph.input_dtype, helper = np.dtype(dtype), graph.onnx.helper
    numeric_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    input_types = {
        column: onnx_tables.ELEMENT_TYPES.get(kind, numeric_type) for column, kind in kinds.items()
    }
    inputs = [
        graph.make_value_info(
            name, [None, onnx_tables.get_input_width(model, column)], input_types[column]
        )
        for column, name in input_names.items()
    ] or [graph.make_value_info("X", [None, model.n_features_in_], numeric_type)]
    outputs = []
    for name, tensor in add_model(graph, model, input_names or "X").items():
        graph.nodes.append(helper.make_node("Identity", [tensor], [name]))
        if name == "label":
            label_type = STRING if has_string_labels(model) else INT64
            outputs.append(graph.make_value_info(name, [None], label_type))
        else:
            outputs.append(graph.make_value_info(name, [None, count_output_columns(model)], DOUBLE))
    if onnx_tables.TEXT in non_numeric_kinds:
        ir_version, opsets = _TEXT_VERSIONS
    elif STRING in input_types.values():
        ir_version, opsets = _CATEGORICAL_VERSIONS
    else:
        ir_version, opsets = _NUMERIC_VERSIONS
    if getattr(model, "identifier_offsets_", ()):
        opsets = opsets | {"ai.onnx.ml": 3}
    proto = helper.make_model(
        graph.make_graph_proto(type(model).__name__, inputs, outputs),
        producer_name="widemargin",
        producer_version=public.__version__,
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        ir_version=ir_version,
    )
    helper.set_model_props(proto, _build_metadata(model, input_names, kinds))
    if path is not None:
        with open_atomic(path) as stream:
            stream.write(proto.SerializeToString())
    return proto


def _get_column_names(model: Any) -> list[str]:
    if hasattr(model, "feature_names_in_"):
        return model.feature_names_in_.tolist()
    first_index = model.preprocessor_.first_column_number if hasattr(model, "preprocessor_") else 0
    return [f"x{first_index + column}" for column in range(model.n_features_in_)]


def _make_input_names(model: Any, kinds: dict[int, str]) -> dict[int, str]:
    """Append underscores to a column name that is empty or collides with an output's name."""
    column_names, input_names = _get_column_names(model), {}
    reserved_names = {"", *_OUTPUT_NAMES}
    for column in kinds:
        name = column_names[column]
        while name in reserved_names or (name != column_names[column] and name in column_names):
            name += "_"
        input_names[column] = name
        reserved_names.add(name)
    return input_names


def _find_unused_prefix(input_names: dict[int, str]) -> str:
    prefix = "/"
    while any(name.startswith(prefix) for name in input_names.values()):
        prefix += "/"
    return prefix


def _build_metadata(
    model: Any, input_names: dict[int, str], kinds: dict[int, str]
) -> dict[str, str]:
    metadata: dict[str, Any] = {}
    if is_classifier(model):
        metadata["classes"] = to_label_list(model.classes_)
    if input_names or hasattr(model, "feature_names_in_"):
        metadata["columns"] = column_names = _get_column_names(model)
    if input_names:
        metadata["inputs"] = {
            name: {"column": column_names[column], "kind": kinds[column]}
            for column, name in input_names.items()
        }
    return {key: json.dumps(value, default=str) for key, value in metadata.items()}
