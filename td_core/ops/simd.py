"""A vector of 16 floats for numba, so that the kernels say how they vectorise.

A ``Vector`` has ``+ - * /`` and unary minus, with itself or a scalar. ``load`` and ``store`` move
one along an array's last axis, which must be contiguous; lanes past that axis's end read as zero
and are not written. LLVM splits a vector over as many registers as the CPU needs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """LLVM code that picks ``lanes`` from those of ``a`` followed by those of ``b``."""
    return builder.shuffle_vector(a, b, ir.Constant(_INTS, list(lanes)))


def broadcast(builder: Any, scalar: Any) -> Any:
    """LLVM code that puts ``scalar`` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return shuffle(builder, first, empty, [0] * LANES)


def _lanewise(emit: Callable[..., Any], n_results: int = 1) -> Callable[..., Any]:
    """An intrinsic's typing, for ``emit(builder, *vectors)``; scalar arguments fill all lanes."""

    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vectors = [
                value
                if kind == vector
                else broadcast(builder, context.cast(builder, value, kind, types.float32))
                for value, kind in zip(values, signature.args, strict=True)
            ]
            result = emit(builder, *vectors)
            return result if n_results == 1 else context.make_tuple(builder, returned, result)

        returned = vector if n_results == 1 else types.UniTuple(vector, n_results)
        return returned(*kinds), generate

    return typed


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a: _lanewise(emit)(a))


def _binary(emit: Callable[..., Any], n_results: int = 1) -> Any:
    return intrinsic(lambda typing, a, b: _lanewise(emit, n_results)(a, b))


def _define_operator(instruction: str, *operators: Any) -> None:
    """Emit the instruction in place: an ``overload`` would compile a function per pair of types."""

    def typed(a: Any, b: Any) -> Any:
        known = all(isinstance(kind, Vector | types.Number) for kind in (a, b))
        return vector if known and vector in (a, b) else None

    def emit(builder: Any, a: Any, b: Any) -> Any:
        # Products may fuse with sums, but nothing is reordered and NaN stays NaN.
        return getattr(builder, instruction)(a, b, flags=["contract"])

    for symbol in operators:
        type_callable(symbol)(lambda context: typed)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(symbol, *kinds)(_lanewise(emit)(vector, vector)[1])


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
type_callable(operator.neg)(lambda context: lambda a: vector if a == vector else None)
lower_builtin(operator.neg, Vector)(_lanewise(lambda builder, a: builder.fneg(a))(vector)[1])


def _power_of_two(builder: Any, n: Any) -> Any:
    # Adding 2^23 leaves the biased exponent in the lowest bits, and a shift puts it in place.
    biased = builder.bitcast(builder.fadd(n, ir.Constant(_FLOATS, [2.0**23 + 127] * LANES)), _INTS)
    return builder.bitcast(builder.shl(biased, ir.Constant(_INTS, [23] * LANES)), _FLOATS)


def _shuffles(first: Sequence[int], second: Sequence[int]) -> Any:
    return _binary(lambda builder, a, b: [shuffle(builder, a, b, s) for s in (first, second)], 2)


splat = _unary(lambda builder, a: a)
rint = _unary(lambda builder, a: _call(builder, "llvm.rint.v16f32", _FLOATS, a))
power_of_two = _unary(_power_of_two)  # of whole numbers from -127, which gives 0, to 127
lane_numbers = _unary(  # a, a + 1, ..., a + 15
    lambda builder, a: builder.fadd(a, ir.Constant(_FLOATS, [float(i) for i in range(LANES)]))
)
_ZIPPED = [i // 2 + LANES * (i % 2) for i in range(2 * LANES)]
ZIPPED = _ZIPPED[:LANES], _ZIPPED[LANES:]
interleave = _shuffles(*ZIPPED)
deinterleave = _shuffles(range(0, 2 * LANES, 2), range(1, 2 * LANES, 2))


@intrinsic
def if_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """``then if a < b else otherwise`` in each lane."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _lanewise(emit)(a, b, then, otherwise)


@intrinsic
def total(typing: Any, a: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        v = values[0]
        for distance in (8, 4, 2, 1):
            v = builder.fadd(v, shuffle(builder, v, v, [i ^ distance for i in range(LANES)]))
        return builder.extract_element(v, ir.IntType(32)(0))

    return types.float32(vector), generate


def has_wide_registers(context: Any) -> bool:
    """Whether the CPU has AVX-512: 32 registers of a vector each, and masks that cost nothing."""
    return "+avx512f" in context.codegen().magic_tuple()[2]


def lanes_below(builder: Any, count: Any) -> Any:
    """LLVM code for a mask of the first ``count`` lanes."""
    lanes = broadcast(builder, builder.trunc(count, ir.IntType(32)))
    return builder.icmp_signed("<", ir.Constant(_INTS, list(range(LANES))), lanes)


def move(builder: Any, start: Any, mask: Any, value: Any = None) -> Any:
    """LLVM code that loads a vector from ``start``, or stores ``value`` there; under any mask."""
    pointer, alignment = builder.bitcast(start, _FLOATS.as_pointer()), ir.IntType(32)(4)
    if mask is None:
        return builder.load(pointer, align=4) if value is None else builder.store(value, pointer, 4)
    if value is None:
        zeros = ir.Constant(_FLOATS, None)
        name = "llvm.masked.load.v16f32.p0"
        return _call(builder, name, _FLOATS, pointer, alignment, mask, zeros)
    name = "llvm.masked.store.v16f32.p0"
    return _call(builder, name, ir.VoidType(), value, pointer, alignment, mask)


def _access(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Load from ``array[index]``, or store there if a third value is given."""
    kind, index_kinds = signature.args[:2]
    array = context.make_array(kind)(context, builder, values[0])
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    index = [context.cast(builder, i, index_kind, types.intp) for i, index_kind in pairs]
    offset = index[-1].type(0)
    for i, stride in zip(index[:-1], cgutils.unpack_tuple(builder, array.strides), strict=False):
        offset = builder.add(offset, builder.mul(i, stride))
    row = builder.gep(builder.bitcast(array.data, ir.IntType(8).as_pointer()), [offset])
    start = builder.gep(builder.bitcast(row, ir.FloatType().as_pointer()), [index[-1]])

    left = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    mask, stored = lanes_below(builder, left), values[2:]
    if has_wide_registers(context):
        return move(builder, start, mask, *stored)
    result = cgutils.alloca_once(builder, _FLOATS)
    is_whole = builder.icmp_signed(">=", left, left.type(LANES))
    with builder.if_else(is_whole, likely=True) as branches:
        for branch, lanes in zip(branches, (None, mask), strict=True):
            with branch:
                moved = move(builder, start, lanes, *stored)
                if not stored:
                    builder.store(moved, result)
    return builder.load(result)


def _addresses(array: Any, index: Any) -> bool:
    return array.dtype == types.float32 and len(index) == array.ndim


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The 16 values from ``array[index]`` on."""
    return (vector(array, index), _access) if _addresses(array, index) else None


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write 16 values from ``array[index]`` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _access(context, builder, signature, values)
        return context.get_dummy_value()

    return (types.none(array, index, vector), generate) if _addresses(array, index) else None


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to bring the cache line at ``address`` from memory. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], ir.IntType(8).as_pointer())
        read, second_level, data = (ir.IntType(32)(n) for n in (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, second_level, data)
        return context.get_dummy_value()

    return types.none(types.int64), generate
