"""The formulas of every metric and kernel as vector instructions, dispatched at run time.

A `metric` is an index into `METRICS`. None means the dot product, and removes the dispatch from the
innermost loop at compile time.
"""

import functools
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from widemargin.engine.kernels.definitions import DEFINITIONS, Kernel, KernelDefinition
from widemargin.engine.kernels.metrics import EUCLIDEAN, METRICS, Metric
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit_internal
from widemargin.engine.runtime.symbols import Symbol, call_intrinsic, emit_splat, emit_switch


def _build_metric_intrinsic(metric: Any, x: Any, z: Any, total: Any, add: Any) -> Any:
    """Return an intrinsic's signature and code generator for `add(metric, x, z, total)`, on vectors
    or scalars."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result_type, element_type = values[-1].type, getattr(total, "dtype", total)
        symbols = [
            Symbol(
                builder,
                emit_splat(
                    builder, context.cast(builder, value, value_type, element_type), result_type
                ),
            )
            if isinstance(value_type, types.Number)
            else Symbol(builder, value)
            for value, value_type in zip(values[1:], (x, z, total), strict=True)
        ]
        if metric == types.none:
            return add(EUCLIDEAN, *symbols)
        cases = {n: functools.partial(add, option, *symbols) for n, option in enumerate(METRICS)}
        return emit_switch(builder, values[0], cases, result_type)

    return total(metric, x, z, total), generate_code


def _emit_inner_product(metric: Metric, x: Symbol, z: Symbol, total: Symbol) -> Any:
    if metric is EUCLIDEAN:  # a fused multiply-add rounds only once
        return call_intrinsic(x.builder, "fmuladd", total.value.type, x.value, z.value, total.value)
    return (total + metric.compute_inner_product(Symbol, x, z)).value


def _emit_distance(metric: Metric, x: Symbol, z: Symbol, total: Symbol) -> Any:
    return (total + metric.compute_distance(Symbol, x, z)).value


@intrinsic
def add_inner_product(_: Any, metric: Any, x: Any, z: Any, total: Any) -> Any:
    return _build_metric_intrinsic(metric, x, z, total, _emit_inner_product)


@intrinsic
def add_distance(_: Any, metric: Any, x: Any, z: Any, total: Any) -> Any:
    return _build_metric_intrinsic(metric, x, z, total, _emit_distance)


@intrinsic
def _apply_formula(_: Any, kernel: Any, values: Any, start: Any, stop: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        lanes = simd.NARROW_BYTES * 8 // values.dtype.bitwidth
        vector_type = ir.VectorType(context.get_value_type(values.dtype), lanes)
        data = context.make_array(values)(context, builder, arguments[1]).data
        parameters = SimpleNamespace()
        fields = cgutils.unpack_tuple(builder, arguments[0])
        for name, field_type, value in zip(kernel.fields, kernel, fields, strict=True):
            if isinstance(field_type, types.Float):
                scalar = context.cast(builder, value, field_type, values.dtype)
                value = Symbol(builder, emit_splat(builder, scalar, vector_type))
            setattr(parameters, name, value)

        def emit_loop(definition: KernelDefinition) -> None:
            with cgutils.for_range_slice(builder, *arguments[2:], cgutils.intp_t(lanes)) as (
                offset,
                _,
            ):
                address = builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())
                pairwise_value = Symbol(builder, builder.load(address, align=1))
                builder.store(
                    definition.apply_formula(Symbol, parameters, pairwise_value).value,
                    address,
                    align=1,
                )

        cases = {
            n: functools.partial(emit_loop, definition) for n, definition in enumerate(DEFINITIONS)
        }
        emit_switch(builder, parameters.kind, cases)

    return types.void(kernel, values, types.intp, types.intp), generate_code


@jit_internal
def apply_kernel(kernel: Kernel, values: Array, start: int, stop: int) -> None:
    """Convert the pairwise values in values[start:stop] to kernel values, in place. The range is
    rounded up to a multiple of the narrow vector length."""
    simd.disable_loop_optimizations()
    _apply_formula(kernel, values, start, stop)
