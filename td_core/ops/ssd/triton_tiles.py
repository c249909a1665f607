"""What the chunked scan's kernels share. ``inputs`` is ``(x, a, weight, own, B, C, D)``.

A row is one step of one line, and a chunk is one or two tiles of T rows. A tile is passed around as
``(first row, which of its T rows the line has)``. Square arrays are indexed ``[t, s]``: step t
reads what step s wrote.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from td_core.ops.common.triton_support import load, program


class Dims(NamedTuple):
    """What a kernel is compiled for: the op's sizes, the tiles' sizes, and the products' type."""

    H: tl.constexpr
    P: tl.constexpr
    G: tl.constexpr
    N: tl.constexpr
    X_STRIDE: tl.constexpr  # from one step to the next
    BC_STRIDE: tl.constexpr
    T: tl.constexpr
    TILES: tl.constexpr  # per chunk
    BP: tl.constexpr
    BN: tl.constexpr
    products: tl.constexpr  # "bf16", "tf32" or "tf32x3"


@triton.jit
def factor(values: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """``values`` in the type that is multiplied."""
    return values.to(tl.bfloat16 if DIMS.products == "bf16" else tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """``total + a b`` in float32."""
    precision: tl.constexpr = None if DIMS.products == "bf16" else DIMS.products
    return tl.dot(factor(a, DIMS), factor(b, DIMS), total, input_precision=precision)


@triton.jit
def place(L: tl.tensor, shares: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """This program's line, chunk and group, and the range of its heads."""
    share, group = program() % shares, program() // shares % DIMS.G
    number, chunks = program() // shares // DIMS.G, tl.cdiv(L, DIMS.T * DIMS.TILES)
    first = group.to(tl.int32) * (DIMS.H // DIMS.G)
    heads = (first + share.to(tl.int32), first + DIMS.H // DIMS.G, shares)
    return number // chunks, number % chunks, group.to(tl.int32), heads


@triton.jit
def tile_at(line: tl.tensor, index: tl.tensor, L: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """A line's tile number ``index``, which may lie past its end."""
    return line * L + index * DIMS.T, tl.arange(0, DIMS.T) < (L - index * DIMS.T).to(tl.int32)


@triton.jit
def steps(array: tl.tensor, tile: tl.tuple, head: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """Pointers to one head's steps in an array shaped like a, and their mask."""
    return array + (tile[0] * DIMS.H + head) + tl.arange(0, DIMS.T) * DIMS.H, tile[1]


@triton.jit
def _columns(
    array: tl.tensor,
    tile: tl.tuple,
    part: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Pointers to (T, BLOCK) values in one part of an array (rows, parts, WIDTH), and a mask."""
    t, columns = tl.arange(0, tile[1].shape[0])[:, None], tl.arange(0, BLOCK)[None, :]
    corner = array + (tile[0] * stride + part * WIDTH + first)
    return corner + (t * stride + columns), tile[1][:, None] & (first + columns < WIDTH)


@triton.jit
def of_head(
    array: tl.tensor, tile: tl.tuple, head: tl.tensor, p: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """Pointers to (T, BP) values in an array shaped like y, and their mask."""
    return _columns(array, tile, head, DIMS.H * DIMS.P, p, DIMS.P, DIMS.BP)


@triton.jit
def of_x(
    array: tl.tensor, tile: tl.tuple, head: tl.tensor, p: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """``of_head`` for x or its gradient."""
    return _columns(array, tile, head, DIMS.X_STRIDE, p, DIMS.P, DIMS.BP)


@triton.jit
def of_group(
    array: tl.tensor, tile: tl.tuple, group: tl.tensor, n: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """Pointers to (T, BN) values in an array shaped like B, and their mask."""
    return _columns(array, tile, group, DIMS.BC_STRIDE, n, DIMS.N, DIMS.BN)


@triton.jit
def of_share(
    array: tl.tensor, tile: tl.tuple, shares: tl.tensor, n: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """``of_group`` for this program's part of dB or dC, which are (rows, G, shares, N)."""
    parts = DIMS.G * shares
    stride = tl.where(shares > 1, parts * DIMS.N, DIMS.BC_STRIDE)  # One share is the gradient.
    return _columns(array, tile, program() % parts, stride, n, DIMS.N, DIMS.BN)


@triton.jit
def of_state(
    side: tl.tuple, head: tl.tensor, p: tl.tensor, n: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """Pointers to (BP, BN) values of a state, and their mask.

    ``side`` is ``(states, border, exists)``: a line's ends have no state, and read as zero.
    """
    ps, ns = tl.arange(0, DIMS.BP)[:, None], tl.arange(0, DIMS.BN)[None, :]
    corner = side[0] + (((side[1] * DIMS.H + head) * DIMS.P + p) * DIMS.N + n)
    return corner + (ps * DIMS.N + ns), (p + ps < DIMS.P) & (n + ns < DIMS.N) & side[2]


@triton.jit
def stored(at: tl.tuple) -> tl.tensor:
    """The values at ``(pointers, mask)``, in their own type."""
    return tl.load(at[0], at[1], 0.0)


@triton.jit
def wide(at: tl.tuple) -> tl.tensor:
    """The values at ``(pointers, mask)``, in float32."""
    return load(at[0], at[1])


@triton.jit
def store(at: tl.tuple, values: tl.tensor, ADD: tl.constexpr) -> None:
    """Writes ``values`` at ``(pointers, mask)``, or adds them to what is there."""
    if ADD:
        values += wide(at)
        tl.debug_barrier()  # Several threads may read the value that one of them stores.
    tl.store(at[0], values, at[1])


@triton.jit
def decays(inputs: tl.tuple, tile: tl.tuple, head: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """The decay from s to a later t; from the tile's start through t; from s to its end; in all.

    A difference of running sums would cancel. So each ``a`` is split into a multiple of 2⁻¹¹, whose
    sums float32 holds exactly, and a remainder whose sums are too small for their rounding to show.
    """
    a = wide(steps(inputs[1], tile, head, DIMS))
    a = tl.where(a < -128.0, -128.0, a)  # The decay is zero either way.
    tl.static_assert(DIMS.T * 128 * 2048 <= 2**24)
    coarse = tl.ceil(a * 2048.0) * (1 / 2048)
    fine = a - coarse
    high, low = tl.cumsum(coarse, 0), tl.cumsum(fine, 0)
    all_high, all_low = tl.sum(coarse, 0), tl.sum(fine, 0)
    t = tl.arange(0, DIMS.T)
    exponent = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(t[:, None] > t[None, :], exponent, float("-inf")))
    to_end = tl.exp((all_high - high) + (all_low - low))
    return between, tl.exp(high + low), to_end, tl.exp(all_high + all_low)


@triton.jit
def read(
    keys: tl.tensor,
    side: tl.tuple,
    tile: tl.tuple,
    head: tl.tensor,
    p: tl.tensor,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """(T, BP) values of ``keys stateᵀ``, where the keys are B or C."""
    total = tl.zeros((DIMS.T, DIMS.BP), tl.float32)
    for n in range(0, DIMS.N, DIMS.BN):
        part = stored(of_group(keys, tile, head // (DIMS.H // DIMS.G), n, DIMS))
        total = dot(part, tl.trans(stored(of_state(side, head, p, n, DIMS))), total, DIMS)
    return total
