"""The offsets of a model's repeating identifiers as ONNX operators."""

import numpy as np

from widemargin.automatic.identifier_offsets import IdentifierOffsets
from widemargin.formats.exporters.onnx_kernels import densify_constant
from widemargin.formats.exporters.onnx_nodes import DOUBLE, INT64, Graph
from widemargin.tables.column_types import NumberColumn


def get_identifier_kind(record: IdentifierOffsets) -> str:
    """Numbers that float32 would round get an input of their own, which is always float64."""
    if not isinstance(record.parser, NumberColumn):
        return "category"
    spacings = np.spacing(np.abs(record.known_values).astype(np.float32))
    return "number" if (spacings < 1).all() else "identifier"


def add_identifier_offsets(op: Graph, record: IdentifierOffsets, cells: str) -> str:
    """`cells` are strings or float64 numbers, of shape (rows, 1). Returns (rows, outputs)."""
    value_count = len(record.known_values)
    lookup = {
        "domain": "ai.onnx.ml",
        "values_int64s": range(value_count),
        "default_int64": value_count,
    }
    if isinstance(record.parser, NumberColumn):
        integers, keys = op("Cast", cells, to=INT64), np.asarray(record.known_values, np.int64)
        indices = op("LabelEncoder", integers, keys_int64s=keys.tolist(), **lookup)
        is_integer = op("Equal", op("Cast", integers, to=DOUBLE), cells)
        indices = op("Where", is_integer, indices, np.int64(value_count))
    else:
        # StringSplit strips spaces. The extra row keeps its last axis if every cell is empty.
        padded = op("Concat", np.array([["-"]], object), cells, axis=0)
        stripped = op("StringSplit", padded, maxsplit=0)
        stripped = op("Slice", stripped, [1], [np.iinfo(np.int64).max])
        indices = op("LabelEncoder", stripped, keys_strings=record.known_values, **lookup)
    offsets = op("Gather", np.pad(record.offsets, [(0, 1), (0, 0)]), op("Reshape", indices, [-1]))
    return op("MatMul", offsets, densify_constant(record.output_weights))
