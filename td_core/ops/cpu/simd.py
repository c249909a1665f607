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
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from td_core.internals.numba_cache import borrowed, cgutils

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


def _constant(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * LANES)


@intrinsic
def power_of_two(typing: Any, x: Any, terms: Any) -> Any:
    """``2^n p(f)``, where ``x = n + f`` for a whole ``n`` below 128, and ``p`` has these ``terms``.

    It is zero, or subnormal, below -126.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, every, wide = values[0], ir.IntType(16)(-1), has_wide_registers(context)
        nearest, as_set = ir.IntType(32)(8), ir.IntType(32)(4)
        if wide:
            name = "llvm.x86.avx512.mask.reduce.ps.512"
            f = _call(builder, name, _FLOATS, x, nearest, x, every, as_set)
        else:
            x = builder.select(builder.fcmp_ordered("<", x, _constant(-127)), _constant(-127), x)
            # This rounds to a whole number, and leaves its biased exponent in the lowest bits.
            rounded = builder.fadd(x, rounder := _constant(1.5 * 2**23 + 127))
            f = builder.fsub(x, builder.fsub(rounded, rounder))
        *lower, p = (
            broadcast(builder, builder.fptrunc(term, ir.FloatType()))
            for term in cgutils.unpack_tuple(builder, values[1])
        )
        for term in reversed(lower):
            p = builder.fadd(builder.fmul(p, f, flags=["contract"]), term, flags=["contract"])
        if wide:
            name = "llvm.x86.avx512.mask.scalef.ps.512"
            return _call(builder, name, _FLOATS, p, builder.fsub(x, f), p, every, as_set)
        shifted = builder.shl(builder.bitcast(rounded, _INTS), ir.Constant(_INTS, [23] * LANES))
        return builder.fmul(builder.bitcast(shifted, _FLOATS), p, flags=["contract"])

    return vector(vector, terms), generate


def _shuffles(first: Sequence[int], second: Sequence[int]) -> Any:
    return _binary(lambda builder, a, b: [shuffle(builder, a, b, s) for s in (first, second)], 2)


splat = _unary(lambda builder, a: a)
rint = _unary(lambda builder, a: _call(builder, "llvm.rint.v16f32", _FLOATS, a))
lane_numbers = _unary(  # a, a + 1, ..., a + 15
    lambda builder, a: builder.fadd(a, ir.Constant(_FLOATS, [float(i) for i in range(LANES)]))
)
_ZIPPED = [i // 2 + LANES * (i % 2) for i in range(2 * LANES)]
ZIPPED = _ZIPPED[:LANES], _ZIPPED[LANES:]
interleave = _shuffles(*ZIPPED)
swap_pairs = _unary(lambda builder, a: shuffle(builder, a, a, [i ^ 1 for i in range(LANES)]))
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
    return "+avx512dq" in context.codegen().magic_tuple()[2]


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


def _locate(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """The array, the index, and the address of ``array[index]``."""
    kind, index_kinds = signature.args[:2]
    array = context.make_array(kind)(context, builder, values[0])
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    index = [context.cast(builder, i, index_kind, types.intp) for i, index_kind in pairs]
    offset = index[-1].type(0)
    for i, stride in zip(index[:-1], cgutils.unpack_tuple(builder, array.strides), strict=False):
        offset = builder.add(offset, builder.mul(i, stride))
    row = builder.gep(builder.bitcast(array.data, ir.IntType(8).as_pointer()), [offset])
    return array, index, builder.gep(builder.bitcast(row, ir.FloatType().as_pointer()), [index[-1]])


def _access_whole(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return move(builder, _locate(context, builder, signature, values)[2], None, *values[2:])


def _access(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Load from ``array[index]``, or store there if a third value is given."""
    array, index, start = _locate(context, builder, signature, values)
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


def _loader(access: Callable[..., Any]) -> Any:
    def typed(typing: Any, array: Any, index: Any) -> Any:
        return (vector(array, index), access) if _addresses(array, index) else None

    return intrinsic(typed)


def _storer(access: Callable[..., Any]) -> Any:
    def generate(context: Any, *arguments: Any) -> Any:
        access(context, *arguments)
        return context.get_dummy_value()

    def typed(typing: Any, array: Any, index: Any, value: Any) -> Any:
        return (types.none(array, index, vector), generate) if _addresses(array, index) else None

    return intrinsic(typed)


def _add(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    held = _access(context, builder, signature, values[:2])
    added = builder.fadd(held, values[2], flags=["contract"])
    return _access(context, builder, signature, (*values[:2], added))


def _spread(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return broadcast(builder, builder.load(_locate(context, builder, signature, values)[2]))


load, store = _loader(_access), _storer(_access)  # the 16 values from array[index] on
load_whole, store_whole = _loader(_access_whole), _storer(_access_whole)  # where all 16 exist
add_to = _storer(_add)
spread = _loader(_spread)  # array[index] in every lane


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to bring the cache line at ``address`` from memory. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], ir.IntType(8).as_pointer())
        read, second_level, data = (ir.IntType(32)(n) for n in (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, second_level, data)
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def view(typing: Any, array: Any, first: Any, shape: Any, strides: Any) -> Any:
    """``as_strided`` from the float number ``first`` on, which compiles in no time."""
    kind, sizes = (
        types.Array(types.float32, len(shape), "A"),
        types.UniTuple(types.intp, len(shape)),
    )

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, result = (
            context.make_array(array)(context, builder, values[0]),
            context.make_array(kind)(context, builder),
        )
        data, itemsize = builder.gep(base.data, [values[1]]), base.itemsize
        context.populate_array(
            result,
            data=data,
            shape=values[2],
            strides=values[3],
            itemsize=itemsize,
            meminfo=base.meminfo,
        )
        return borrowed(context, builder, kind, result)

    return kind(array, types.intp, sizes, sizes), generate
