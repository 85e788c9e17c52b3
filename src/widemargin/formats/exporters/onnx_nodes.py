"""Building an ONNX graph one operator at a time."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.extras import import_extra

INT64, STRING, DOUBLE = 7, 8, 11  # the element types of onnx.TensorProto; onnx is optional
MAX_GRAPH_BYTES = 2_000_000_000  # protobuf serializes at most 2 GiB


def require_graph_size(byte_count: int) -> None:
    if byte_count > MAX_GRAPH_BYTES:
        raise ValueError(
            f"This model's graph needs at least {byte_count:,} bytes, which exceeds ONNX's file "
            "size limit of 2 GB."
        )


class Graph(abc.ABC):
    """A call adds a node and returns its output tensor. An input is a tensor name or a constant."""

    input_dtype: np.dtype[Any] = np.dtype(np.float64)  # in which the caller passes numbers

    @abc.abstractmethod
    def add_constant(self, value: Array) -> str: ...

    @abc.abstractmethod
    def add_node(self, operator: str, inputs: list[str], **attributes: Any) -> str: ...

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [
            value if isinstance(value, str) else self.add_constant(np.asarray(value))
            for value in inputs
        ]
        return self.add_node(operator, names, **attributes)

    def add_row_sums(self, matrix: str, n_columns: int) -> str:
        return self("MatMul", matrix, np.ones((n_columns, 1)))


class GraphBuilder(Graph):
    """A standalone graph or a subgraph. `prefix` keeps its tensor names unique in outer scopes."""

    def __init__(self, prefix: str) -> None:
        self.onnx, self.prefix = import_extra("onnx", "onnx"), prefix
        self.nodes: list[Any] = []
        self._constants: list[Any] = []
        self._byte_count = 0

    def _reserve_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        require_graph_size(self._byte_count)

    def add_constant(self, value: Array) -> str:
        self._reserve_bytes(value.nbytes)
        name = f"{self.prefix}c{len(self._constants)}"
        self._constants.append(self.onnx.numpy_helper.from_array(value, name))
        return name

    def add_node(self, operator: str, inputs: list[str], **attributes: Any) -> str:
        name = f"{self.prefix}{operator}{len(self.nodes)}"
        outputs = [name, f"{name}/counts"] if operator == "StringSplit" else [name]
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, outputs, **attributes))
        self._reserve_bytes(self.nodes[-1].ByteSize())  # a Scan node includes its body
        return name

    def make_value_info(
        self, name: str, shape: Sequence[int | None], element_type: int = DOUBLE
    ) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, element_type, shape)

    def make_graph_proto(self, name: str, inputs: list[Any], outputs: list[Any]) -> Any:
        return self.onnx.helper.make_graph(self.nodes, name, inputs, outputs, self._constants)


class RowLoop(GraphBuilder):
    """The body of a Scan node, which runs once per row of some matrices in the `outer` graph."""

    def __init__(self, outer: Graph) -> None:
        super().__init__(f"{getattr(outer, 'prefix', '')}row/")
        self._outer, self.input_dtype = outer, outer.input_dtype
        self._matrices: list[str] = []
        self._row_count = ""
        self._row_inputs: list[Any] = []

    def add_input(self, matrix: str, n_columns: int, element_type: int = DOUBLE) -> str:
        """Return the current row of the outer graph's `matrix`, with shape (1, n_columns)."""
        name = f"{self.prefix}input{len(self._row_inputs)}"
        op, is_string = self._outer, element_type == STRING
        matrix = matrix if is_string else op("Cast", matrix, to=element_type)
        # onnxruntime's Scan fails on zero rows, so an empty matrix gets one padding row.
        self._row_count = op("Slice", op("Shape", matrix), [0], [1])
        padding = np.full((1, n_columns), "", object) if is_string else np.zeros((1, n_columns))
        padded = op("Concat", matrix, padding, axis=0)
        self._matrices.append(op("Slice", padded, [0], op("Max", self._row_count, [1])))
        self._row_inputs.append(self.make_value_info(name, [n_columns], element_type))
        return self("Reshape", name, [1, n_columns])

    def close_loop(self, row: str, n_columns: int) -> str:
        """Add the Scan node to the outer graph, and return the matrix that stacks each `row`."""
        output = self.make_value_info(self("Reshape", row, [-1]), [n_columns])
        body = self.make_graph_proto("row", self._row_inputs, [output])
        stacked = self._outer(
            "Scan", *self._matrices, body=body, num_scan_inputs=len(self._row_inputs)
        )
        return self._outer("Slice", stacked, [0], self._row_count)
