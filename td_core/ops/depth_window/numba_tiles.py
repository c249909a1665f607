"""What the CPU kernels are written in: tiles of 16 cells, with one cell in each lane of a vector.

A *block* is the address of consecutive vectors, such as one per channel. With the cells in the
lanes, the memory's equations need no sum across a vector, whatever the width and the key's length.
The stream itself stays in *rows*, one per cell, and is turned on its way in and out.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from td_core.ops.cpu.kernels import helper
from td_core.ops.cpu.simd import LANES, load, prefetch, splat, store, vector

FLOAT, VECTOR = 4, 4 * LANES  # bytes
_FLOATS = ir.VectorType(ir.FloatType(), LANES)

# Called a few times per tile, so a call costs nothing, and compiling each once saves seconds.
shared = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _vector_at(builder: Any, block: Any, i: Any) -> Any:
    return builder.gep(builder.inttoptr(block, _FLOATS.as_pointer()), [i])


@intrinsic
def get(typing: Any, block: Any, i: Any) -> Any:
    """Vector ``i`` of a block."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_vector_at(builder, *values), align=FLOAT)

    return vector(numba.int64, numba.int64), generate


@intrinsic
def put(typing: Any, block: Any, i: Any, value: Any) -> Any:
    """Write vector ``i`` of a block."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _vector_at(builder, *values[:2]), align=FLOAT)
        return context.get_dummy_value()

    return numba.none(numba.int64, numba.int64, vector), generate


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """The floats from ``address`` on, to be indexed."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.float32)(numba.int64), generate


@intrinsic
def transpose(typing: Any, block: Any) -> Any:
    """Swap the vectors and the lanes of a block's first 16 vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [_vector_at(builder, values[0], ir.IntType(64)(i)) for i in range(LANES)]
        rows, half = [builder.load(place, align=FLOAT) for place in places], LANES // 2
        zipped = [i // 2 + LANES * (i % 2) for i in range(2 * LANES)]
        lanes = ir.VectorType(ir.IntType(32), LANES)
        halves = [ir.Constant(lanes, zipped[:LANES]), ir.Constant(lanes, zipped[LANES:])]
        for _ in range(4):  # Each round moves one bit of the row's number into the lane's.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in halves]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=FLOAT)
        return context.get_dummy_value()

    return numba.none(numba.int64), generate


@helper
def get_some(address: int, count: int) -> Any:
    """Up to ``count`` floats, and then zeros."""
    return load(numba.carray(pointer(address), count), (0,))


@helper
def put_some(address: int, count: int, value: Any) -> None:
    """Write no more than ``count`` floats."""
    store(numba.carray(pointer(address), count), (0,), value)


@helper
def add(block: int, i: int, value: Any) -> None:
    put(block, i, get(block, i) + value)


@helper
def dot(a: int, b: int, count: int) -> Any:
    products = splat(0.0)
    for i in range(count):
        products += get(a, i) * get(b, i)
    return products


@shared
def inverse_root(block: int) -> None:
    """Replace a block's first vector ``v`` by ``1 / √v``."""
    values = pointer(block)
    for lane in range(LANES):
        values[lane] = np.float32(1) / np.sqrt(values[lane])


@shared
def take_over(block: int, source: int, count: int) -> None:
    """Make ``block`` hold what ``source`` does, or zeros if that address is 0."""
    if source != block:
        for i in range(count):
            put(block, i, get(source, i) if source else splat(0.0))


@shared
def to_lanes(block: int, rows: int, pitch: int, cells: int, width: int) -> None:
    """Turn ``width`` floats of each row into a block, with zeros up to a multiple of 16 both ways.

    The rows start ``pitch`` bytes apart.
    """
    for c in range(0, width, LANES):
        for cell in range(LANES):
            count = width - c if cell < cells else 0
            put(block, c + cell, get_some(rows + cell * pitch + FLOAT * c, count))
        transpose(block + VECTOR * c)


@shared
def to_rows(rows: int, plus: int, pitch: int, cells: int, width: int, block: int) -> None:
    """The inverse of ``to_lanes``, plus the rows at ``plus`` unless it is 0. Spoils ``block``."""
    for c in range(0, width, LANES):
        transpose(block + VECTOR * c)
        for cell in range(cells):
            value, offset = get(block, c + cell), cell * pitch + FLOAT * c
            if plus:
                value += get_some(plus + offset, width - c)
            put_some(rows + offset, width - c, value)


@shared
def add_rows(out: int, a: int, b: int, count: int) -> None:
    """``out = a + b`` for ``count`` floats. An ``a`` at the address 0 counts as zeros."""
    for c in range(0, count, LANES):
        value = get_some(b + FLOAT * c, count - c)
        if a:
            value += get_some(a + FLOAT * c, count - c)
        put_some(out + FLOAT * c, count - c, value)


@shared
def add_product(out: Any, a: Any, b: Any, sizes: Any, soon: Any) -> None:
    """``out += a @ b``, four rows by 32 columns at a time.

    A matrix is its address, the bytes between rows, and the bytes between columns (``a``) or
    between vectors of 16 columns (``out`` and ``b``). ``sizes`` is ``(rows, depth, columns)``.

    A product has no use for the memory bus, so meanwhile it fetches what the caller needs next:
    ``soon`` is that data's address, and the bytes to advance at each of the innermost steps.
    """
    rows, depth, columns = sizes
    ahead, stride = soon
    for c in range(0, columns, 2 * LANES):
        left, right = columns - c, columns - c - LANES
        out_left = out[0] + c // LANES * out[2]
        for i in range(0, rows, 4):
            # Past the last row, a block repeats it, and writes the same result again.
            j, k, n = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
            ai, aj, ak, an = a[0] + i * a[1], a[0] + j * a[1], a[0] + k * a[1], a[0] + n * a[1]
            il = jl = kl = nl = ir_ = jr = kr = nr = splat(0.0)
            column, row = 0, b[0] + c // LANES * b[2]
            if right > 0:
                for _ in range(depth):
                    first, second = get_some(row, left), get_some(row + b[2], right)
                    fi, fj = pointer(ai + column)[0], pointer(aj + column)[0]
                    fk, fn = pointer(ak + column)[0], pointer(an + column)[0]
                    il, jl = il + first * fi, jl + first * fj
                    kl, nl = kl + first * fk, nl + first * fn
                    ir_, jr = ir_ + second * fi, jr + second * fj
                    kr, nr = kr + second * fk, nr + second * fn
                    prefetch(ahead)
                    column, row, ahead = column + a[2], row + b[1], ahead + stride
                _add_four(out_left + out[2], out[1], (i, j, k, n), right, (ir_, jr, kr, nr))
            else:
                for _ in range(depth):
                    first = get_some(row, left)
                    fi, fj = pointer(ai + column)[0], pointer(aj + column)[0]
                    fk, fn = pointer(ak + column)[0], pointer(an + column)[0]
                    il, jl = il + first * fi, jl + first * fj
                    kl, nl = kl + first * fk, nl + first * fn
                    column, row = column + a[2], row + b[1]
            _add_four(out_left, out[1], (i, j, k, n), left, (il, jl, kl, nl))


@helper
def _add_four(out: int, pitch: int, rows: Any, count: int, sums: Any) -> None:
    """All are read before any is written, as rows may repeat."""
    i, j = out + rows[0] * pitch, out + rows[1] * pitch
    k, n = out + rows[2] * pitch, out + rows[3] * pitch
    old = get_some(i, count), get_some(j, count), get_some(k, count), get_some(n, count)
    put_some(i, count, old[0] + sums[0])
    put_some(j, count, old[1] + sums[1])
    put_some(k, count, old[2] + sums[2])
    put_some(n, count, old[3] + sums[3])
