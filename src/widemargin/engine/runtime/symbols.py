"""Operator overloading that emits LLVM instructions, so that a NumPy formula compiles as is.

The `Symbol` class is also the formula's namespace: `Symbol.exp(x)` stands for `xp.exp(x)`.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils

Operand: TypeAlias = "Symbol | float"


def emit_splat(builder: Any, scalar: Any, llvm_type: Any) -> Any:
    """Broadcast `scalar` to every lane of `llvm_type`. For a scalar type, return it unchanged."""
    if not isinstance(llvm_type, ir.VectorType):
        return scalar
    empty = ir.Constant(llvm_type, ir.Undefined)
    first_lane = builder.insert_element(empty, scalar, cgutils.int32_t(0))
    zero_mask = ir.Constant(ir.VectorType(cgutils.int32_t, llvm_type.count), None)
    return builder.shuffle_vector(first_lane, empty, zero_mask)


def call_intrinsic(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Call an LLVM intrinsic that is overloaded on the type of its first argument."""
    llvm_type = values[0].type
    is_vector = isinstance(llvm_type, ir.VectorType)
    suffix = (
        f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
        if is_vector
        else llvm_type.intrinsic_name
    )
    prototype = ir.FunctionType(result_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}.{suffix}")
    return builder.call(function, values)


def emit_switch(
    builder: Any, selector: Any, cases: Mapping[int, Callable[[], Any]], llvm_type: Any = None
) -> Any:
    """Emit a switch on `selector`, in which each of `cases` emits one branch. With an `llvm_type`,
    return the value of the branch that is taken."""
    blocks = {case: builder.append_basic_block() for case in cases}
    branch, end = builder.switch(selector, blocks[min(cases)]), builder.append_basic_block()
    result = llvm_type and cgutils.alloca_once(builder, llvm_type)
    for case, block in blocks.items():
        branch.add_case(ir.Constant(selector.type, case), block)
        builder.position_at_end(block)
        value = cases[case]()
        if llvm_type:
            builder.store(value, result)
        builder.branch(end)
    builder.position_at_end(end)
    return llvm_type and builder.load(result)


@functools.cache
def _compute_exp2_coefficients(bits: int) -> list[float]:
    """Return a polynomial for 2**f on [-1/2, 1/2], exact at 0 and within a few ulps elsewhere."""
    taylor = [math.log(2) ** k / math.factorial(k) for k in range(1, 16)]
    series = np.polynomial.Polynomial(taylor).convert([-0.5, 0.5], np.polynomial.Chebyshev)
    truncated = series.truncate(5 if bits == 32 else 11).convert(kind=np.polynomial.Polynomial)
    return [1.0, *map(float, truncated.coef)]


class Symbol:
    """A float, or a vector of floats, in the function that `builder` is emitting."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _to_llvm_value(self, other: Operand) -> Any:
        if isinstance(other, Symbol):
            return other.value
        scalar = getattr(self.value.type, "element", self.value.type)
        return emit_splat(self.builder, ir.Constant(scalar, float(other)), self.value.type)

    def _emit_binary(self, instruction: str, a: Operand, b: Operand) -> "Symbol":
        return Symbol(
            self.builder,
            getattr(self.builder, instruction)(self._to_llvm_value(a), self._to_llvm_value(b)),
        )

    def _emit_intrinsic(self, name: str, *others: Operand) -> "Symbol":
        values = self.value, *map(self._to_llvm_value, others)
        return Symbol(self.builder, call_intrinsic(self.builder, name, self.value.type, *values))

    def _select_other_if(self, comparison: str, other: Operand) -> "Symbol":
        """Return `other` where `other <comparison> self` holds, and else `self`, even if NaN."""
        is_selected = self.builder.fcmp_ordered(comparison, self._to_llvm_value(other), self.value)
        return Symbol(
            self.builder, self.builder.select(is_selected, self._to_llvm_value(other), self.value)
        )

    def __add__(self, other: Operand) -> "Symbol":
        return self._emit_binary("fadd", self, other)

    def __sub__(self, other: Operand) -> "Symbol":
        return self._emit_binary("fsub", self, other)

    def __rsub__(self, other: float) -> "Symbol":
        return self._emit_binary("fsub", other, self)

    def __mul__(self, other: Operand) -> "Symbol":
        return self._emit_binary("fmul", self, other)

    def __truediv__(self, other: Operand) -> "Symbol":
        return self._emit_binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Symbol":
        return self._emit_binary("fdiv", other, self)

    def __neg__(self) -> "Symbol":
        return Symbol(self.builder, self.builder.fneg(self.value))

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: Any) -> "Symbol":
        """Repeated multiplication. `exponent` is a non-negative LLVM integer."""
        builder = self.builder
        power = cgutils.alloca_once_value(builder, self._to_llvm_value(1.0))
        with cgutils.for_range(builder, exponent):
            builder.store(builder.fmul(builder.load(power), self.value), power)
        return Symbol(builder, builder.load(power))

    def maximum(self, other: Operand) -> "Symbol":
        return self._select_other_if(">", other)

    def minimum(self, other: Operand) -> "Symbol":
        return self._select_other_if("<", other)

    def abs(self) -> "Symbol":
        return self._emit_intrinsic("fabs")

    def sqrt(self) -> "Symbol":
        return self._emit_intrinsic("sqrt")

    def exp(self) -> "Symbol":
        return self.compute_exp2(math.log2(math.e))

    def tanh(self) -> "Symbol":
        exponential = self.minimum(20.0).compute_exp2(2 * math.log2(math.e))
        return (exponential - 1.0) / (exponential + 1.0)

    def compute_exp2(self, scale: float) -> "Symbol":
        """Return 2**(scale * self) for a vector, valid up to 2**100. Small results and NaN are
        clamped to 2**-63 in float32 and 2**-511 in float64, so that products avoid slow
        subnormals."""
        builder, llvm_type = self.builder, self.value.type
        bits = 32 if llvm_type.element == ir.FloatType() else 64
        limits = np.finfo(f"float{bits}")
        x = Symbol(builder, self._to_llvm_value(limits.minexp // 2 / scale)).maximum(self)
        # Adding it leaves the nearest integer in the low bits.
        rounding_offset = 1.5 * 2.0**limits.nmant
        rounded = x._emit_intrinsic("fmuladd", scale, rounding_offset)
        fraction = x._emit_intrinsic("fmuladd", scale, rounding_offset - rounded)
        *lower, highest = _compute_exp2_coefficients(bits)
        power: Operand = highest
        for coefficient in reversed(lower):
            power = fraction._emit_intrinsic("fmuladd", power, coefficient)
        integer_type = ir.VectorType(ir.IntType(bits), llvm_type.count)
        shift = ir.Constant(integer_type, [int(limits.nmant)] * llvm_type.count)
        exponent = builder.shl(builder.bitcast(rounded.value, integer_type), shift)
        scaled = builder.add(builder.bitcast(self._to_llvm_value(power), integer_type), exponent)
        return Symbol(builder, builder.bitcast(scaled, llvm_type))
