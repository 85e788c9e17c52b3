"""Kernel values as ONNX operators, by running each kernel's own formulas on named tensors."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime.arrays import Array, Matrix, dense
from widemargin.formats.exporters.onnx_nodes import Graph

MAX_CONSTANT_CELLS = 200_000_000  # a graph must stay under 2 GB
MAX_DENSIFIED_CELLS = 2_000_000  # 16 MB
RARE_SHARE = 0.25  # an entry with its indices takes twice the room of a cell, and more time


def _operator(name: str, is_reversed: bool = False) -> Any:
    def add(*inputs: Any) -> "_Tensor":
        op = next(own.op for own in inputs if isinstance(own, _Tensor))
        # onnxruntime would fold a plain scalar into a matrix product, in float32.
        names = [
            own.name if isinstance(own, _Tensor) else np.full((1, 1), float(own)) for own in inputs
        ]
        return _Tensor(op, op(name, *(reversed(names) if is_reversed else names)))

    return add


class _Tensor:
    """A matrix in a graph. The class is also the namespace `xp` that the formulas take."""

    def __init__(self, op: Graph, name: str) -> None:
        self.op, self.name = op, name

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__ = _operator("Add", True), _operator("Sub", True)
    __rmul__, __rtruediv__ = _operator("Mul", True), _operator("Div", True)
    __pow__, __neg__, minimum, maximum = map(_operator, ("Pow", "Neg", "Min", "Max"))
    abs, exp, log, sqrt, tanh = map(_operator, ("Abs", "Exp", "Log", "Sqrt", "Tanh"))


def needs_one_row(kernel: Kernel, vectors: Matrix) -> bool:
    """All rows at once would take rows x vectors x columns, or make a large matrix dense."""
    is_large = sparse.issparse(vectors) and math.prod(vectors.shape) > MAX_DENSIFIED_CELLS
    return is_large or not kernel.definition.is_from_dot_products


def add_kernel_values(op: Graph, kernel: Kernel, vectors: Matrix, X: str) -> str:
    """Of shape (rows, vectors). If the vectors `needs_one_row`, X must be one."""
    if needs_one_row(kernel, vectors):
        bases = _add_bases_of_row(op, kernel, vectors, X)
    elif kernel.definition.is_radial:
        centre = np.median(vectors := constant_matrix(vectors), axis=0)
        X, vectors = op("Sub", X, centre), vectors - centre  # an offset would ruin the square
        norms = op("Add", op.row_sums(op("Mul", X, X), len(centre)), (vectors**2).sum(axis=1))
        bases = op("Max", op("Sub", norms, op("MatMul", X, 2 * vectors.T)), 0.0)
    else:
        bases = op("MatMul", X, constant_matrix(vectors).T)
    return kernel.formula(_Tensor, _Tensor(op, bases)).name


def constant_matrix(matrix: Matrix) -> Array:
    if math.prod(matrix.shape) > MAX_CONSTANT_CELLS:
        raise ValueError(
            f"ONNX would hold this model as a dense {matrix.shape} matrix, and its limit is 2 GB."
        )
    return dense(matrix)


def _add_bases_of_row(op: Graph, kernel: Kernel, vectors: Matrix, X: str) -> str:
    """Columns that are mostly zero go by their entries, and the others as a dense matrix."""
    metric, (count, width) = kernel.definition.metric, vectors.shape
    is_rare = np.zeros(width, bool)
    if sparse.issparse(vectors):
        vectors = sparse.csr_array(vectors)
        is_rare = np.bincount(vectors.indices, minlength=width) < RARE_SHARE * count
    if len(common := (~is_rare).nonzero()[0]):
        compare = metric.distance if kernel.definition.is_radial else metric.overlap
        x, z = op("Gather", X, common, axis=1), op.add_constant(constant_matrix(vectors[:, common]))
        terms = compare(_Tensor, _Tensor(op, x), _Tensor(op, z)).name
        bases = _Tensor(op, op("Reshape", op.row_sums(terms, len(common)), [1, -1]))
    else:
        bases = _Tensor(op, op.add_constant(np.zeros((1, count))))
    if not len(rare := is_rare.nonzero()[0]):
        return bases.name
    entries, X = vectors[:, rare].tocoo(), op("Gather", X, rare, axis=1)
    x, z = op("Gather", X, entries.col, axis=1), op.add_constant(entries.data[None])
    terms = metric.overlap(_Tensor, _Tensor(op, x), _Tensor(op, z)).name
    sums = np.zeros((1, count)), entries.row[None], terms
    overlaps = _Tensor(op, op("ScatterElements", *sums, axis=1, reduction="add"))
    if not kernel.definition.is_radial:
        return (bases + overlaps).name
    norms = np.bincount(entries.row, metric.overlap(np, entries.data, entries.data), count)
    own = op.row_sums(metric.overlap(_Tensor, _Tensor(op, X), _Tensor(op, X)).name, len(rare))
    return (bases + _Tensor.maximum(_Tensor(op, op("Add", own, norms)) - 2 * overlaps, 0)).name
