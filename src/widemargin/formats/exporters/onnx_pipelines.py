"""Converters that let skl2onnx export pipelines with widemargin estimators."""

import copy
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor

from widemargin import public
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.extras import import_extra
from widemargin.estimators.classifiers import PairwiseClassifier
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.linear_base import LinearEstimator
from widemargin.formats.exporters.onnx_nodes import Graph
from widemargin.formats.exporters.onnx_predictions import (
    add_model,
    count_output_columns,
    has_string_labels,
)
from widemargin.formats.inner_estimator import unwrap_model
from widemargin.tuning.search_base import BaseSearch


class _PipelineGraph(Graph):
    def __init__(self, scope: Any, container: Any) -> None:
        self.scope, self.container = scope, container

    def add_constant(self, value: Array) -> str:
        name, onnx = self.scope.get_unique_variable_name("constant"), import_extra("onnx", "onnx")
        tensor = onnx.numpy_helper.from_array(value, name)
        # Given a TensorProto, skl2onnx copies only `raw_data`, which a string tensor does not use.
        is_string = value.dtype.kind == "O"
        content = (value.shape, tensor.string_data) if is_string else (None, tensor)
        self.container.add_initializer(name, tensor.data_type, *content)
        return name

    def add_node(self, operator: str, inputs: list[str], **attributes: Any) -> str:
        output = self.scope.get_unique_variable_name(operator)
        return self.add_named_node(operator, inputs, output, **attributes)

    def add_named_node(
        self, operator: str, inputs: list[str], output: str, **attributes: Any
    ) -> str:
        name = self.scope.get_unique_operator_name(operator)
        self.container.add_node(operator, inputs, [output], name=name, **attributes)
        return output


def register_with_skl2onnx() -> None:
    """Let skl2onnx convert pipelines that hold our estimators, other than the automatic ones."""
    skl2onnx = import_extra("skl2onnx", "onnx")
    for cls in map(public.import_public_object, public.MODULES_BY_NAME):
        if isinstance(cls, type) and issubclass(
            cls, KernelEstimator | LinearEstimator | BaseSearch
        ):
            # As for scikit-learn's SVMs, skl2onnx adds a ZipMap only to a kernel classifier.
            # The other estimators must still accept the option, since a pipeline always passes it.
            has_zipmap = issubclass(cls, PairwiseClassifier) or cls is public.import_public_object(
                "SVCCV"
            )
            options: dict[str, Any] = {"nocl": [True, False], "raw_scores": [True, False]}
            options["zipmap"] = [True, False, "columns"] if has_zipmap else [True, False]
            options["output_class_labels"] = [True, False] if has_zipmap else [False]
            alias, parser = f"Widemargin{cls.__name__}", None if has_zipmap else _parse_model
            skl2onnx.update_registered_converter(
                cls, alias, _set_output_types, _convert_model, parser=parser, options=options
            )


def _import_data_types() -> Any:
    return import_extra("skl2onnx.common.data_types", "onnx")


def _parse_model(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    alias = import_extra("skl2onnx", "onnx").get_model_alias(type(model))
    operator = scope.declare_local_operator(alias, model)
    operator.inputs, second_output = inputs, "probabilities" if is_classifier(model) else "scores"
    for name in ["variable"] if is_regressor(model) else ["label", second_output]:
        operator.outputs.append(
            scope.declare_local_variable(name, _import_data_types().FloatTensorType())
        )
    _set_output_types(operator)
    return operator.outputs


def _prepare_estimator(operator: Any) -> Any:
    """Return a copy of the inner estimator; under the option "nocl", its labels are indices."""
    model = copy.copy(unwrap_model(operator.raw_operator).estimator)
    if is_classifier(model) and _get_option(operator, "nocl"):
        model.classes_ = np.arange(len(model.classes_))
    return model


def _get_option(operator: Any, option: str) -> bool:
    return operator.scope_inst.get_options(operator.raw_operator, {option: False})[option]


def _set_output_types(operator: Any) -> None:
    model, data_types = _prepare_estimator(operator), _import_data_types()
    is_double = isinstance(operator.inputs[0].type, data_types.DoubleTensorType)
    float_type = data_types.DoubleTensorType if is_double else data_types.FloatTensorType
    label_type = (
        data_types.StringTensorType if has_string_labels(model) else data_types.Int64TensorType
    )
    operator.outputs[0].type = label_type([None])
    operator.outputs[-1].type = float_type([None, count_output_columns(model)])


def _convert_model(scope: Any, operator: Any, container: Any) -> None:
    graph, last_output = _PipelineGraph(scope, container), operator.outputs[-1]
    outputs = add_model(graph, _prepare_estimator(operator), operator.inputs[0].full_name)
    if _get_option(operator, "raw_scores"):
        outputs.pop("probabilities", None)
    if "label" in outputs:
        graph.add_named_node("Identity", [outputs["label"]], operator.outputs[0].full_name)
    proto_type = _import_data_types().guess_proto_type(last_output.type)
    graph.add_named_node("Cast", list(outputs.values())[-1:], last_output.full_name, to=proto_type)
