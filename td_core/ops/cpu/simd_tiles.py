"""The inner loops of a matrix product and a transpose, as LLVM code, which compiles quickly."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from td_core.internals.numba_cache import cgutils
from td_core.ops.cpu.simd import (
    LANES,
    ZIPPED,
    broadcast,
    has_wide_registers,
    lanes_below,
    move,
    shuffle,
)

# A tile's rows. A tall one is for CPUs whose registers hold a single vector of each row.
TALL, SHORT = 6, 4


@intrinsic
def tile_rows(typing: Any) -> Any:
    """The most rows that a tile has on this CPU."""

    def generate(context: Any, *_: Any) -> Any:
        return context.get_constant(types.intp, SHORT if has_wide_registers(context) else TALL)

    return types.intp(), generate


def _address(builder: Any, array: Any, i: Any, j: Any, contiguous: bool = True) -> Any:
    down, across = cgutils.unpack_tuple(builder, array.strides)
    offset = builder.add(builder.mul(i, down), builder.mul(j, j.type(4) if contiguous else across))
    byte = builder.gep(builder.bitcast(array.data, ir.IntType(8).as_pointer()), [offset])
    return builder.bitcast(byte, ir.FloatType().as_pointer())


@intrinsic
def transpose_square(typing: Any, out: Any, a: Any, i: Any, j: Any) -> Any:
    """Write the transpose of the 16 x 16 values from ``a[i, j]`` on, from ``out[j, i]`` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        out, a = (
            context.make_array(signature.args[n])(context, builder, values[n]) for n in (0, 1)
        )
        i, j = values[2:]

        def row(array: Any, first: Any, n: int, column: Any) -> Any:
            return _address(builder, array, builder.add(first, first.type(n)), column)

        rows = [move(builder, row(a, i, n, j), None) for n in range(LANES)]
        for _ in range(4):  # Each round moves one bit of the row's number into the lane's.
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [shuffle(builder, *pair, half) for pair in pairs for half in ZIPPED]
        for n, value in enumerate(rows):
            move(builder, row(out, j, n, i), None, value)
        return context.get_dummy_value()

    return types.none(out, a, types.intp, types.intp), generate


@intrinsic
def columns_of_product(
    typing: Any, out: Any, a: Any, b: Any, add: Any, rows: Any, inner: Any, columns: Any
) -> Any:
    """Compute part of ``out = a @ b``, or of ``out += a @ b``, and give how many columns it took.

    The last three arguments are ``(start, stop)``. The part is up to ``tile_rows``, and as many of
    the columns as the registers hold.
    """
    return types.intp(out, a, b, add, rows, inner, columns), _generate


def _generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    out, a, b = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[:3], values, strict=False)
    )
    (row, row_stop), inner, (column, column_stop) = (
        cgutils.unpack_tuple(builder, pair) for pair in values[4:]
    )
    number = row.type
    # Past the last row, a tile repeats it, and writes the same result again.
    last = builder.sub(row_stop, number(1))
    rows = [builder.add(row, number(i)) for i in range(TALL)]
    rows = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in rows]
    width = builder.sub(cgutils.unpack_tuple(builder, out.shape)[1], column)

    def address(array: Any, i: Any, j: Any) -> Any:
        return _address(builder, array, i, j, contiguous=array is not a)

    def tile(rows: list[Any], n_vectors: int, whole: bool) -> None:
        starts = [builder.add(column, number(LANES * v)) for v in range(n_vectors)]
        tail = lanes_below(builder, builder.sub(width, number(LANES * (n_vectors - 1))))
        masks = [None] * (n_vectors - 1) + [None if whole else tail]
        places = [(i, j, mask) for i in rows for j, mask in zip(starts, masks, strict=True)]
        zeros = ir.Constant(ir.VectorType(ir.FloatType(), LANES), None)
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in places]
        with builder.if_then(values[3]):
            for total, (i, j, mask) in zip(sums, places, strict=True):
                builder.store(move(builder, address(out, i, j), mask), total)
        with cgutils.for_range(builder, inner[1], inner[0]) as loop:
            right = [move(builder, address(b, loop.index, j), m) for _, j, m in places[:n_vectors]]
            for r, i in enumerate(rows):
                left = broadcast(builder, builder.load(address(a, i, loop.index)))
                for total, factor in zip(sums[r * n_vectors :], right, strict=False):
                    product = builder.fmul(left, factor, flags=["contract"])
                    added = builder.fadd(builder.load(total), product, flags=["contract"])
                    builder.store(added, total)
        for total, (i, j, mask) in zip(sums, places, strict=True):
            move(builder, address(out, i, j), mask, builder.load(total))

    if not has_wide_registers(context):  # One vector a row fills them, and masks are slow.
        is_whole = builder.icmp_signed(">=", width, number(LANES))
        is_tall = builder.icmp_signed(">", builder.sub(row_stop, row), number(SHORT))
        for tall, height in ((is_tall, TALL), (builder.not_(is_tall), SHORT)):
            for fits, whole in ((is_whole, True), (builder.not_(is_whole), False)):
                with builder.if_then(builder.and_(tall, fits)):
                    tile(rows[:height], 1, whole)
        return number(LANES)
    wanted = builder.sub(column_stop, column)
    for n_vectors in (4, 3, 2, 1):
        fits = builder.icmp_signed(">", wanted, number(LANES * (n_vectors - 1)))
        if n_vectors < 4:
            fits = builder.and_(fits, builder.icmp_signed("<=", wanted, number(LANES * n_vectors)))
        with builder.if_then(fits):
            tile(rows[:SHORT], n_vectors, False)
    return number(4 * LANES)
