"""The scan with its step size and gate, 16 channels at a time, with no state kept for backward.

An item of work is one slab of a line's channels. A line is one slab unless there are fewer lines
than threads.
"""

from typing import Any

import torch
from torch import Tensor

from td_core.ops.numba_support import floats, helper, kernel, n_parts, run, scratch
from td_core.ops.simd import LANES, load, splat, store, total
from td_core.ops.simd_maths import LOG2_E, add_to, exp2_negative, sigmoid, silu_with_slope, softplus

# Backward recomputes the states of this many steps at a time, which stay in cache.
SEGMENT = 32


def forward(*inputs: Tensor) -> Tensor:
    arrays, slabs, parts = _prepare(*inputs)
    y = torch.empty_like(arrays[0])
    run(_forward, parts, len(y) * slabs, slabs, *arrays, y)
    return y


def backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    arrays, slabs, parts = _prepare(*inputs)
    x, _, A, B = arrays[:4]
    dx, d_delta, dz = (torch.empty_like(x) for _ in range(3))
    dA, dD = x.new_zeros(parts, *A.shape), x.new_zeros(parts, A.shape[1])
    dB, dC = x.new_empty(slabs, *B.shape), x.new_empty(slabs, *B.shape)
    grads = (dx, d_delta, dA, dB, dC, dD, dz)
    run(_backward, parts, len(x) * slabs, slabs, *floats(grad), *arrays, *grads)
    return dx, d_delta, dA.sum(0).T, dB.sum(0), dC.sum(0), dD.sum(0), dz


def _prepare(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor
) -> tuple[list[Tensor], int, int]:
    """The kernels' inputs, with ``A`` as (N, E) in base 2; slabs per line; threads."""
    blocks = -(-x.shape[2] // LANES)
    parts = n_parts(len(x) * blocks, x.numel() * A.shape[1] // 4)
    slabs = -(-parts // len(x))
    return floats(x, delta, A.T.float() * LOG2_E, B, C, D[None], z), slabs, parts


@helper
def _slab(item: int, slabs: int, E: int) -> tuple[int, int, int, int]:
    """An item's line, its slab, and that slab's channels."""
    blocks, slab = -(-E // LANES), item % slabs
    return item // slabs, slab, blocks * slab // slabs * LANES, blocks * (slab + 1) // slabs * LANES


@kernel
def _forward(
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
    h = scratch(N * -(-E // LANES) * LANES).reshape(N, -1)
    for item in range(start, stop):
        m, _, first, last = _slab(item, slabs, E)
        h[:] = 0
        for t in range(L):
            for e in range(first, last, LANES):
                value, dt = load(x, (m, t, e)), softplus(load(delta, (m, t, e)))
                drive, read = dt * value, load(D, (0, e)) * value
                for n in range(N):
                    state = exp2_negative(load(A, (n, e)) * dt) * load(h, (n, e))
                    state += drive * B[m, t, n]
                    store(h, (n, e), state)
                    read += state * C[m, t, n]
                gate = load(z, (m, t, e))
                store(y, (m, t, e), read * gate * sigmoid(gate))


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    slabs: int,
    grad: Any,
    x: Any,
    delta: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any,
    z: Any,
    dx: Any,
    d_delta: Any,
    dA: Any,
    dB: Any,
    dC: Any,
    dD: Any,
    dz: Any,
) -> None:
    (N, E), L = A.shape, x.shape[1]
    width, segments = -(-E // LANES) * LANES, -(-L // SEGMENT)
    starts = scratch(segments * N * width).reshape(segments, N, width)  # states before a segment
    carried = scratch(N * width).reshape(N, width)  # the state's gradient
    h = scratch((SEGMENT + 1) * N * LANES).reshape(SEGMENT + 1, N, LANES)
    steps = scratch(SEGMENT * LANES).reshape(SEGMENT, LANES)
    # dB and dC, summed over blocks of channels but not yet over lanes.
    sums = scratch(SEGMENT * N * 2 * LANES).reshape(SEGMENT, N, 2 * LANES)
    for item in range(start, stop):
        m, slab, first, last = _slab(item, slabs, E)
        for t in range((segments - 1) * SEGMENT):
            source, target = (t - 1) // SEGMENT + 1, t // SEGMENT + 1
            for e in range(first, last, LANES):
                dt = softplus(load(delta, (m, t, e)))
                drive = dt * load(x, (m, t, e))
                for n in range(N):
                    state = exp2_negative(load(A, (n, e)) * dt) * load(starts, (source, n, e))
                    store(starts, (target, n, e), state + drive * B[m, t, n])

        carried[:] = 0
        for segment in range(segments - 1, -1, -1):
            t0 = segment * SEGMENT
            length = min(SEGMENT, L - t0)
            for e in range(first, last, LANES):
                for n in range(N):
                    store(h, (0, n, 0), load(starts, (segment, n, e)))
                for i in range(length):
                    t = t0 + i
                    value, dt = load(x, (m, t, e)), softplus(load(delta, (m, t, e)))
                    store(steps, (i, 0), dt)
                    gate, slope = silu_with_slope(load(z, (m, t, e)))
                    g = load(grad, (m, t, e))
                    drive, read, dy = dt * value, load(D, (0, e)) * value, g * gate
                    for n in range(N):
                        state = exp2_negative(load(A, (n, e)) * dt) * load(h, (i, n, 0))
                        state += drive * B[m, t, n]
                        store(h, (i + 1, n, 0), state)
                        read += state * C[m, t, n]
                        add_to(sums, (i, n, LANES), dy * state)
                    store(dz, (m, t, e), g * read * slope)
                    store(dx, (m, t, e), dy)
                for i in range(length - 1, -1, -1):
                    t = t0 + i
                    value, dt, dy = load(x, (m, t, e)), load(steps, (i, 0)), load(dx, (m, t, e))
                    drive, d_drive, d_dt = dt * value, splat(0.0), splat(0.0)
                    for n in range(N):
                        rate = load(A, (n, e))
                        dh = load(carried, (n, e)) + dy * C[m, t, n]
                        add_to(sums, (i, n, 0), dh * drive)
                        d_drive += dh * B[m, t, n]
                        dh *= exp2_negative(rate * dt)
                        store(carried, (n, e), dh)
                        d_exponent = dh * load(h, (i, n, 0))
                        add_to(dA, (part, n, e), d_exponent * dt)
                        d_dt += d_exponent * rate
                    d_dt = d_dt * (1 / LOG2_E) + d_drive * value
                    store(d_delta, (m, t, e), d_dt * sigmoid(load(delta, (m, t, e))))
                    store(dx, (m, t, e), d_drive * dt + dy * load(D, (0, e)))
                    add_to(dD, (part, e), dy * value)
            for i in range(length):
                for n in range(N):
                    dB[slab, m, t0 + i, n] = total(load(sums, (i, n, 0)))
                    dC[slab, m, t0 + i, n] = total(load(sums, (i, n, LANES)))
                    store(sums, (i, n, 0), splat(0.0))
                    store(sums, (i, n, LANES), splat(0.0))
