"""The scan with its step size and gate, 16 channels at a time, with no state kept for backward.

An item of work is one slab of a line's channels. A line is one slab unless there are fewer lines
than threads. Within a segment of steps, the states run through them in registers, two at a time.
"""

from typing import Any

import numba
import torch
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F2,
    F3,
    F4,
    RANGE,
    floats,
    helper,
    inlined,
    kernel_for,
    matrix,
    n_parts,
    run,
    stage,
)
from td_core.ops.cpu.simd import (
    LANES,
    add_to,
    deinterleave,
    load,
    load_whole,
    splat,
    spread,
    store,
    store_whole,
)
from td_core.ops.cpu.simd_maths import LOG2_E, exp2_negative, sigmoid, silu_with_slope, softplus

# Backward recomputes the states of this many steps at a time, which stay in cache.
SEGMENT = 32
# What is held for each step of a segment, as columns of a scratch matrix.
DT, DRIVE, READ, DY, D_DRIVE, D_DT, GATE = range(0, 7 * LANES, LANES)
_INPUTS = (*RANGE, numba.intp, F3, F3, F2, F3, F3, F2, F3)


def forward(*inputs: Tensor) -> Tensor:
    arrays, slabs, parts = _prepare(*inputs)
    y = torch.empty_like(arrays[0])
    run(scan, parts, len(y) * slabs, slabs, *arrays, y)
    return y


def backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    arrays, slabs, parts = _prepare(*inputs)
    x, _, A, B = arrays[:4]
    dx, d_delta, dz = (torch.empty_like(x) for _ in range(3))
    dA, dD = x.new_zeros(parts, *A.shape), x.new_zeros(parts, A.shape[1])
    dB, dC = (x.new_empty(*B.shape[:2], slabs, B.shape[2]) for _ in range(2))
    grads = (dx, d_delta, dA, dB, dC, dD, dz)
    run(scan_backward, parts, len(x) * slabs, slabs, *arrays, x[:0], *floats(grad), *grads)
    return dx, d_delta, dA.sum(0).T, dB.sum(2), dC.sum(2), dD.sum(0), dz


def rates(A: Tensor) -> Tensor:
    """``A`` as the kernels take it: (N, E), in base 2."""
    return (A.T.float() * LOG2_E).contiguous()


def _prepare(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor
) -> tuple[list[Tensor], int, int]:
    """The kernels' inputs; slabs per line; threads."""
    blocks = -(-x.shape[2] // LANES)
    parts = n_parts(len(x) * blocks, x.numel() * A.shape[1] // 4)
    slabs = -(-parts // len(x))
    return floats(x, delta, rates(A), B, C, D[None], z), slabs, parts


@helper
def _slab(item: int, slabs: int, E: int) -> tuple[int, int, int, int]:
    """An item's line, its slab, and that slab's channels."""
    blocks, slab = -(-E // LANES), item % slabs
    return item // slabs, slab, blocks * slab // slabs * LANES, blocks * (slab + 1) // slabs * LANES


@helper
def _begin(steps: Any, x: Any, delta: Any, D: Any, m: int, t0: int, length: int, e: int) -> None:
    for i in range(length):
        value, dt = load(x, (m, t0 + i, e)), softplus(load(delta, (m, t0 + i, e)))
        store_whole(steps, (i, DT), dt)
        store_whole(steps, (i, DRIVE), dt * value)
        store_whole(steps, (i, READ), load(D, (0, e)) * value)


@inlined
def _add(array: Any, i: int, column: int, value: Any) -> None:
    store_whole(array, (i, column), load_whole(array, (i, column)) + value)


@helper
def _gather(keys: Any, B: Any, C: Any, m: int, t0: int, length: int) -> None:
    """A segment's rows of B and then of C, with zeros for the state that makes an odd N even."""
    for i in range(length):
        for n in range(0, B.shape[2], LANES):
            store_whole(keys, (i, n), load(B, (m, t0 + i, n)))
            store_whole(keys, (SEGMENT + i, n), load(C, (m, t0 + i, n)))


@helper
def _two(rows: Any, n: int, e: int) -> tuple[Any, Any]:
    return load(rows, (n, e)), load(rows, (min(n + 1, len(rows) - 1), e))


@helper
def _folded(a: Any, b: Any) -> Any:
    """Half as many lanes of each, with the same totals."""
    even, odd = deinterleave(a, b)
    return even + odd


@stage(F2, F2, F2, F2, F2, numba.intp, numba.intp)
def _advance(after: Any, before: Any, steps: Any, keys: Any, A: Any, length: int, e: int) -> None:
    """Take one block's states through a segment, and add what they give to its reads."""
    for n in range(0, len(A), 2):
        (rate0, rate1), (h0, h1) = _two(A, n, e), _two(before, n, e)
        for i in range(length):
            dt, drive = load_whole(steps, (i, DT)), load_whole(steps, (i, DRIVE))
            h0 = exp2_negative(rate0 * dt) * h0 + drive * spread(keys, (i, n))
            h1 = exp2_negative(rate1 * dt) * h1 + drive * spread(keys, (i, n + 1))
            read = load_whole(steps, (i, READ)) + h0 * spread(keys, (SEGMENT + i, n))
            store_whole(steps, (i, READ), read + h1 * spread(keys, (SEGMENT + i, n + 1)))
        store_whole(after, (n, e), h0)
        store_whole(after, (n + 1, e), h1)


@stage(F2, F2, F2, F2, F2, F2, F2, F2, numba.intp, numba.intp)
def _unwind(
    before: Any,
    carried: Any,
    steps: Any,
    keys: Any,
    A: Any,
    dA: Any,
    held: Any,
    sums: Any,
    length: int,
    e: int,
) -> None:
    """``_advance``, and then back again with the states' gradients, which are ``carried``."""
    for n in range(0, len(A), 2):
        (rate0, rate1), (h0, h1), first = _two(A, n, e), _two(before, n, e), n // 2 * length
        for i in range(length):
            dt, drive = load_whole(steps, (i, DT)), load_whole(steps, (i, DRIVE))
            decay0, decay1 = exp2_negative(rate0 * dt), exp2_negative(rate1 * dt)
            store_whole(held, (i, 0), decay0)
            store_whole(held, (i, LANES), decay1)
            store_whole(held, (i, 2 * LANES), h0)
            store_whole(held, (i, 3 * LANES), h1)
            h0 = decay0 * h0 + drive * spread(keys, (i, n))
            h1 = decay1 * h1 + drive * spread(keys, (i, n + 1))
            read, dy = load_whole(steps, (i, READ)), load_whole(steps, (i, DY))
            read += h0 * spread(keys, (SEGMENT + i, n))
            store_whole(steps, (i, READ), read + h1 * spread(keys, (SEGMENT + i, n + 1)))
            _add(sums, first + i, LANES, _folded(h0 * dy, h1 * dy))
        dh0, dh1 = _two(carried, n, e)
        d_rate0 = d_rate1 = splat(0.0)
        for i in range(length - 1, -1, -1):
            dt, drive = load_whole(steps, (i, DT)), load_whole(steps, (i, DRIVE))
            dh0 += load_whole(steps, (i, DY)) * spread(keys, (SEGMENT + i, n))
            dh1 += load_whole(steps, (i, DY)) * spread(keys, (SEGMENT + i, n + 1))
            _add(sums, first + i, 0, _folded(dh0 * drive, dh1 * drive))
            d_drive = load_whole(steps, (i, D_DRIVE)) + dh0 * spread(keys, (i, n))
            store_whole(steps, (i, D_DRIVE), d_drive + dh1 * spread(keys, (i, n + 1)))
            dh0, dh1 = dh0 * load_whole(held, (i, 0)), dh1 * load_whole(held, (i, LANES))
            # The gradients of the decays' exponents.
            d0, d1 = dh0 * load_whole(held, (i, 2 * LANES)), dh1 * load_whole(held, (i, 3 * LANES))
            d_rate0, d_rate1 = d_rate0 + d0 * dt, d_rate1 + d1 * dt
            store_whole(steps, (i, D_DT), load_whole(steps, (i, D_DT)) + d0 * rate0 + d1 * rate1)
        store_whole(carried, (n, e), dh0)
        store_whole(carried, (n + 1, e), dh1)
        add_to(dA, (n, e), d_rate0)
        if n + 1 < len(A):
            add_to(dA, (n + 1, e), d_rate1)


@kernel_for(*_INPUTS, F3)
def scan(
    part: int,
    start: int,
    stop: int,
    slabs: int,
    x: Any,
    delta: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any,
    z: Any,
    y: Any,
) -> None:
    (N, E), L = A.shape, x.shape[1]
    states, steps, keys = matrix(N + 1, E), matrix(SEGMENT, DY), matrix(2 * SEGMENT, N + 1)
    zeros = matrix(N + 1, E)
    for item in range(start, stop):
        m, _, first, last = _slab(item, slabs, E)
        for t0 in range(0, L, SEGMENT):
            length = min(SEGMENT, L - t0)
            _gather(keys, B, C, m, t0, length)
            for e in range(first, last, LANES):
                _begin(steps, x, delta, D, m, t0, length, e)
                _advance(states, states if t0 else zeros, steps, keys, A, length, e)
                for i in range(length):
                    gate = load(z, (m, t0 + i, e))
                    store(y, (m, t0 + i, e), load_whole(steps, (i, READ)) * gate * sigmoid(gate))


@kernel_for(*_INPUTS, F3, F3, F3, F3, F3, F4, F4, F2, F3)
def scan_backward(
    part: int,
    start: int,
    stop: int,
    slabs: int,
    x: Any,
    delta: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any,
    z: Any,
    y: Any,
    grad: Any,
    dx: Any,
    d_delta: Any,
    dA: Any,
    dB: Any,
    dC: Any,
    dD: Any,
    dz: Any,
) -> None:
    """It also writes the output again, unless ``y`` is empty."""
    (N, E), L = A.shape, x.shape[1]
    segments, longest = -(-L // SEGMENT), min(L, SEGMENT)
    rows = N + N % 2
    starts, carried = matrix(segments * rows, E), matrix(rows, E)  # before each segment; gradients
    steps, held = matrix(longest, GATE + LANES), matrix(longest, 4 * LANES)
    keys, totals = matrix(2 * SEGMENT, rows), matrix(1, LANES)
    # dB and dC for each two states, summed over blocks of channels but not yet over lanes.
    sums = matrix(rows // 2 * longest, 2 * LANES)
    for item in range(start, stop):
        m, slab, first, last = _slab(item, slabs, E)
        for segment in range(segments - 1):
            before, t0 = starts[segment * rows :], segment * SEGMENT
            _gather(keys, B, C, m, t0, SEGMENT)
            for e in range(first, last, LANES):
                _begin(steps, x, delta, D, m, t0, SEGMENT, e)
                _advance(before[rows:], before, steps, keys, A, SEGMENT, e)

        for n in range(rows):
            for e in range(first, last, LANES):
                store_whole(carried, (n, e), splat(0.0))
        for segment in range(segments - 1, -1, -1):
            before, t0 = starts[segment * rows :], segment * SEGMENT
            length = min(SEGMENT, L - t0)
            _gather(keys, B, C, m, t0, length)
            for e in range(first, last, LANES):
                _begin(steps, x, delta, D, m, t0, length, e)
                for i in range(length):
                    gate, slope = silu_with_slope(load(z, (m, t0 + i, e)))
                    g = load(grad, (m, t0 + i, e))
                    store_whole(steps, (i, DY), g * gate)
                    store(dz, (m, t0 + i, e), g * slope)
                    store_whole(steps, (i, D_DRIVE), splat(0.0))
                    store_whole(steps, (i, D_DT), splat(0.0))
                    store_whole(steps, (i, GATE), gate)
                _unwind(before, carried, steps, keys, A, dA[part], held, sums, length, e)
                d_skip = splat(0.0)
                for i in range(length):
                    at, read = (m, t0 + i, e), load_whole(steps, (i, READ))
                    value, dy = load(x, at), load_whole(steps, (i, DY))
                    d_drive = load_whole(steps, (i, D_DRIVE))
                    d_dt = load_whole(steps, (i, D_DT)) * (1 / LOG2_E) + d_drive * value
                    store(d_delta, at, d_dt * sigmoid(load(delta, at)))
                    store(dx, at, d_drive * load_whole(steps, (i, DT)) + dy * load(D, (0, e)))
                    store(dz, at, load(dz, at) * read)
                    if len(y):
                        store(y, at, read * load_whole(steps, (i, GATE)))
                    d_skip += dy * value
                add_to(dD, (part, e), d_skip)
            for n in range(0, N, 2):
                for i in range(length):
                    row, zero = n // 2 * length + i, splat(0.0)
                    four = _folded(load_whole(sums, (row, 0)), load_whole(sums, (row, LANES)))
                    store_whole(totals, (0, 0), _folded(_folded(four, zero), zero))
                    store_whole(sums, (row, 0), zero)
                    store_whole(sums, (row, LANES), zero)
                    for k in range(min(2, N - n)):
                        dB[m, t0 + i, slab, n + k] = totals[0, k]
                        dC[m, t0 + i, slab, n + k] = totals[0, 2 + k]
