"""Explicit SIMD vectors of floats for compiled code.

A vector spans several registers, and LLVM splits it for the target processor. `load` returns a
narrow vector, for arithmetic with many temporaries. `load_wide` returns one with enough independent
registers to saturate the multiply-add units. Six vectors from `load_block` fill the registers in a
matrix product. Vectors combine with each other and with scalars through + - * / and the functions
below. Offsets count elements from the start of a C-contiguous array of any rank, and are not
bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from widemargin.engine.runtime.symbols import Symbol, call_intrinsic, emit_splat


def _detect_registers() -> tuple[int, int]:
    """Return the size of a vector register in bytes, and the number of registers."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 64, 32
    return 32 if "+avx" in features else 16, 16 if "+sse" in features else 32


REGISTER_BYTES, N_REGISTERS = _detect_registers()
NARROW_BYTES = 2 * REGISTER_BYTES
WIDE_BYTES = 8 * REGISTER_BYTES  # two multiply-add units with a latency of four cycles
BLOCK_BYTES = N_REGISTERS // 8 * REGISTER_BYTES
SHORT_LANE_COUNT = 8  # lanes of a short vector, whatever the processor and dtype


class Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        item = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(item, vector.count))


register_model(Vector)(_VectorModel)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(definition)


def _get_vector_type(array: Any, byte_count: int | None) -> Vector:
    return Vector(
        array.dtype,
        SHORT_LANE_COUNT if byte_count is None else byte_count * 8 // array.dtype.bitwidth,
    )


def _find_vector_type(*value_types: Any) -> Any:
    return next((value_type for value_type in value_types if isinstance(value_type, Vector)), None)


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    item = context.cast(builder, value, value_type, vector.dtype)
    return emit_splat(builder, item, context.get_value_type(vector))


def make_lanewise_codegen(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that calls `emit` with the builder and each argument as a vector."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        vector = signature.return_type
        return emit(builder, *(_broadcast(context, builder, *pair, vector) for pair in pairs))

    return generate_code


def _emit_address(context: Any, builder: Any, value_type: Any, values: Any, target: Any) -> Any:
    """Return a `target` pointer to an element, given the array and offset in `values[:2]`."""
    data = context.make_array(value_type)(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), target.as_pointer())


def _define_operator(functions: tuple[Any, Any], instruction: str) -> None:
    generate_code = make_lanewise_codegen(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for function in functions:
        type_callable(function)(lambda _: lambda a, b: _find_vector_type(a, b))
        for value_types in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *value_types)(generate_code)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


def _define_width(byte_count: int | None) -> tuple[Callable[..., Any], ...]:
    """Return the lane count, load and broadcast intrinsics for vectors of `byte_count` bytes, or of
    `SHORT_LANE_COUNT` lanes if that is None. Each takes its dtype from an array argument."""

    def get_lane_count(_: Any, array: Any) -> Any:
        count = _get_vector_type(array, byte_count).count
        return types.intp(array), lambda *_: cgutils.intp_t(count)

    def load(_: Any, array: Any, offset: Any) -> Any:
        vector = _get_vector_type(array, byte_count)

        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            target = context.get_value_type(vector)
            return builder.load(_emit_address(context, builder, array, values, target), align=1)

        return vector(array, types.intp), generate_code

    def fill(_: Any, array: Any, value: Any) -> Any:
        vector = _get_vector_type(array, byte_count)

        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _broadcast(context, builder, values[1], value, vector)

        return vector(array, value), generate_code

    return _intrinsic(get_lane_count), _intrinsic(load), _intrinsic(fill)


count_lanes, load, fill = _define_width(NARROW_BYTES)
count_wide_lanes, load_wide, fill_wide = _define_width(WIDE_BYTES)
count_block_lanes, load_block, fill_block = _define_width(BLOCK_BYTES)
count_register_lanes, _, _ = _define_width(REGISTER_BYTES)
_, load_short, fill_short = _define_width(None)


def _emit_store(builder: Any, value: Any, address: Any, is_nontemporal: bool) -> None:
    instruction = builder.store(value, address, align=REGISTER_BYTES if is_nontemporal else 1)
    if is_nontemporal:
        instruction.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))


def _define_stores(is_nontemporal: bool) -> tuple[Callable[..., Any], ...]:
    def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
            address = _emit_address(context, builder, array, values, values[2].type)
            _emit_store(builder, values[2], address, is_nontemporal)

        return types.void(array, types.intp, vector), generate_code

    def transpose(
        _: Any,
        source: Any,
        start: Any,
        source_stride: Any,
        target: Any,
        target_start: Any,
        target_stride: Any,
    ) -> Any:
        """Transpose a square block of side `count_register_lanes`.

        Source row i starts at start + i * source_stride, or at start + source_stride[i] if that is
        an array. Target row i starts at target_start + i * target_stride.
        """

        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
            rows = _emit_transpose(
                builder, _emit_square_load(context, builder, source, source_stride, values)
            )
            for row_index, row in enumerate(rows):
                offset = builder.add(values[4], builder.mul(values[5], cgutils.intp_t(row_index)))
                address = _emit_address(context, builder, target, (values[3], offset), row.type)
                _emit_store(builder, row, address, is_nontemporal)

        index = types.intp
        source_stride = source_stride if isinstance(source_stride, types.Array) else index
        return types.void(source, index, source_stride, target, index, index), generate_code

    return _intrinsic(store), _intrinsic(transpose)


def _emit_square_load(
    context: Any, builder: Any, source: Any, source_stride: Any, values: Any
) -> list[Any]:
    value_type, rows = context.get_value_type(_get_vector_type(source, REGISTER_BYTES)), []
    for row in map(cgutils.intp_t, range(value_type.count)):
        if isinstance(source_stride, types.Array):
            row_offset = builder.load(
                _emit_address(context, builder, source_stride, (values[2], row), cgutils.intp_t)
            )
        else:
            row_offset = builder.mul(values[2], row)
        array_and_offset = values[0], builder.add(values[1], row_offset)
        rows.append(
            builder.load(
                _emit_address(context, builder, source, array_and_offset, value_type), align=1
            )
        )
    return rows


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a square block by interleaving its rows log2(side) times."""
    side = len(rows)
    order = [lane + other for lane in range(side) for other in (0, side)]
    indices = ir.VectorType(cgutils.int32_t, side)
    halves = ir.Constant(indices, order[:side]), ir.Constant(indices, order[side:])
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows, rows[side // 2 :], strict=False)
        rows = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
    return rows


store, transpose = _define_stores(is_nontemporal=False)
# These stores bypass the caches, and need register-aligned addresses. Other threads see the values
# after the writer's next `fetch_and_increment`.
store_nontemporal, transpose_nontemporal = _define_stores(is_nontemporal=True)


@_intrinsic
def accumulate_float64(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Add a float32 or float64 vector to the elements of a float64 array from `offset` on."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        doubles = ir.VectorType(ir.DoubleType(), vector.count)
        address = _emit_address(context, builder, array, values, doubles)
        term = values[2] if values[2].type == doubles else builder.fpext(values[2], doubles)
        builder.store(builder.fadd(builder.load(address, align=1), term), address, align=1)

    return types.void(array, types.intp, vector), generate_code


def _emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_intrinsic(builder, "fmuladd", a.type, a, b, c)


def _emit_where_greater(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


@_intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, fused where the processor supports it. Also accepts three scalars."""
    if vector := _find_vector_type(a, b, c):
        return vector(a, b, c), make_lanewise_codegen(_emit_multiply_add)
    return c(c, c, c), lambda _, builder, __, values: _emit_multiply_add(builder, *values)


@_intrinsic
def where_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return _find_vector_type(a, b)(a, b, then, otherwise), make_lanewise_codegen(
        _emit_where_greater
    )


@_intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    generate_code = make_lanewise_codegen(
        lambda builder, a, b: _emit_where_greater(builder, a, b, a, b)
    )
    return _find_vector_type(a, b)(a, b), generate_code


@_intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    generate_code = make_lanewise_codegen(
        lambda builder, a, b: _emit_where_greater(builder, b, a, a, b)
    )
    return _find_vector_type(a, b)(a, b), generate_code


@_intrinsic
def make_lane_indices(_: Any, like: Any) -> Any:
    """Return the vector 0, 1, 2, ... in the type of `like`."""
    numbers = [float(lane) for lane in range(like.count)]
    return like(like), make_lanewise_codegen(lambda _, vector: ir.Constant(vector.type, numbers))


@_intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum over the lanes, none of which may be NaN."""

    def generate_code(_: Any, builder: Any, __: Any, values: Any) -> Any:
        result = call_intrinsic(builder, "vector.reduce.fmax", values[0].type.element, values[0])
        result.fastmath.add("nnan")
        return result

    return vector.dtype(vector), generate_code


@_intrinsic
def select_by_key(_: Any, items: Any, keys: Any, key: Any) -> Any:
    """Return `items` at the first lane where `keys` equals `key`. Such a lane must exist."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        key_vector = _broadcast(context, builder, values[2], key, keys)
        mask = builder.bitcast(
            builder.fcmp_ordered("==", values[1], key_vector), ir.IntType(keys.count)
        )
        lane = builder.and_(builder.cttz(mask, cgutils.false_bit), mask.type(keys.count - 1))
        return builder.extract_element(values[0], lane)

    return items.dtype(items, keys, key), generate_code


@_intrinsic
def approximate_ratio(_: Any, a: Any, b: Any) -> Any:
    """Return a / b with a relative error of at most 1/8, for positive vectors. The bit pattern of a
    float is approximately linear in its logarithm."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = ir.VectorType(
            ir.IntType(64 if a.type.element == ir.DoubleType() else 32), a.type.count
        )
        numerator, denominator, one = (
            builder.bitcast(v, bits) for v in (a, b, a.type([1.0] * a.type.count))
        )
        return builder.bitcast(builder.sub(numerator, builder.sub(denominator, one)), a.type)

    return a(a, b), make_lanewise_codegen(emit)


@_intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum over the lanes, by pairwise reduction."""

    def generate_code(_: Any, builder: Any, __: Any, values: Any) -> Any:
        result, count = values[0], vector.count
        while count := count // 2:
            indices = ir.VectorType(cgutils.int32_t, count)
            halves = (
                ir.Constant(indices, list(range(start, start + count))) for start in (0, count)
            )
            result = builder.fadd(
                *(builder.shuffle_vector(result, result, half) for half in halves)
            )
        return builder.extract_element(result, cgutils.int32_t(0))

    return vector.dtype(vector), generate_code


@_intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """See `Symbol.compute_exp2`."""
    return vector(vector), make_lanewise_codegen(
        lambda builder, x: Symbol(builder, x).compute_exp2(1.0).value
    )


@_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of an element. Any `offset` is safe."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _emit_address(context, builder, array, values, cgutils.int8_t)
        read_all_caches_flags = map(cgutils.int32_t, (0, 3, 1))
        prototype = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [address, *read_all_caches_flags])

    return types.void(array, types.intp), generate_code


@_intrinsic
def disable_loop_optimizations(_: Any) -> Any:
    """Tell LLVM not to unroll or vectorize the calling function. With explicit vectors, those
    optimizations gain nothing and double the compile time."""

    def generate_code(_: Any, builder: Any, *__: Any) -> None:
        builder.function.attributes.add("optsize")

    return types.void(), generate_code


@_intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically increment a shared one-element int64 array, and return its previous value."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate_code
