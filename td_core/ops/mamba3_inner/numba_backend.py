"""The main stages are ``norm_rotate``'s and ``ssd``'s kernels; see ``line_kernels``.

The gates are held transposed: a row for each of δ, a and τ of each head, along a block's steps.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numba.types import Tuple, UniTuple, intp
from torch import Tensor

from td_core.ops.cpu import line_kernels
from td_core.ops.cpu.kernels import F1, F2, F3, floats, helper, kernel, matrix, stage
from td_core.ops.cpu.line_kernels import (
    block_like,
    enter,
    enter_backward,
    head_rows,
    heads,
    leave,
    leave_backward,
    rows,
)
from td_core.ops.cpu.simd import LANES, if_less, load, load_whole, splat, store, store_whole, total
from td_core.ops.cpu.simd_maths import exp, sigmoid, silu_with_slope, softplus
from td_core.ops.cpu.simd_matrices import transposed
from td_core.ops.mamba3_inner.reference import LEAST_RATE
from td_core.ops.norm_rotate.numba_backend import rotate, rotate_backward
from td_core.ops.ssd.numba_backend import as_gates, scan, scan_backward

_PARAMETERS, _SIZES, _SCRATCH = UniTuple(F2, 5), UniTuple(intp, 5), Tuple((F3,) * 4 + (F2,) * 3)


def forward(x: Tensor, *arguments: Any, layers: Sequence[Tensor] = ()) -> Tensor:
    return line_kernels.forward(_forward, x, arguments[-3], layers, *_prepared(*arguments))


def backward(
    grad: Tensor, x: Tensor, *arguments: Any, layers: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    shapes, width = [t.shape for t in arguments[:-3]], arguments[-3]
    dx, sums, d_layers = line_kernels.backward(
        _backward, grad, x, width, layers, shapes, *_prepared(*arguments)
    )
    return dx, *sums, *d_layers


def _prepared(*arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """The parameters, and the sizes E, G, S, H and N."""
    dt_bias, B_gain, C_gain, B_bias, C_bias, D = floats(*arguments[:-3])
    w = torch.stack([dt_bias, D]), B_gain[None], C_gain[None], B_bias, C_bias
    return w, (*arguments[-3:], *B_bias.shape)


@helper
def _scratch(rooms: Any, sizes: Any) -> Any:
    """Blocks for B, C, the angles and the scan's output; the raw gates, Δ and ssd's gates."""
    E, _, S, H, N = sizes
    B, C, angle = block_like(rooms, H * N), block_like(rooms, H * N), block_like(rooms, H * S)
    steps = B.shape[0] * B.shape[1]
    return (
        B,
        C,
        angle,
        block_like(rooms, E),
        matrix(3 * H, steps),
        matrix(H, steps),
        matrix(3 * H, steps),
    )


@helper
def _rate_with_slope(a: Any) -> tuple[Any, Any]:
    below = 1 / (1 - if_less(a, 0.0, a, 0.0))
    rate, slope = if_less(a, 0.0, below, 1 + a), below * below
    return if_less(rate, LEAST_RATE, LEAST_RATE, rate), if_less(rate, LEAST_RATE, 0.0, slope)


@helper
def _tanh(x: Any) -> Any:
    return 2 * sigmoid(x + x) - 1


@stage(F3, _PARAMETERS, _SIZES, _SCRATCH)
def _scan(p: Any, w: Any, sizes: Any, scratch: Any) -> None:
    """Fill ``scratch``: all but the last gate."""
    (E, G, S, H, N), (n, L, _), own = sizes, p.shape, w[0]
    B, C, angle, scanned, raw, dts, gates = scratch
    rest = 2 * E + 2 * G * N
    given = transposed(raw, rows(p, rest, 3 * H))
    for h in range(H):
        for i in range(0, n * L, LANES):
            dt, tau = softplus(load(given, (h, i)) + own[0, h]), load(given, (2 * H + h, i))
            store_whole(dts, (h, i), dt)
            store_whole(gates, (3 * h, i), exp(-_rate_with_slope(load(given, (H + h, i)))[0] * dt))
            store_whole(gates, (3 * h + 1, i), sigmoid(-tau) * dt)
            store_whole(gates, (3 * h + 2, i), sigmoid(tau) * dt)
        for first in range(0, n * L, L):
            for i in range(first, first + L - 1):
                gates[3 * h + 1, i] = gates[3 * h + 2, i] + gates[3 * h + 1, i + 1]
            gates[3 * h + 1, first + L - 1] = gates[3 * h + 2, first + L - 1]

    theta, angles = rows(p, rest + 3 * H, S), head_rows(angle, 0, H, S)
    for first in range(0, n * L, L):
        for i in range(first, first + L):
            for s in range(0, S, LANES):
                speed = _tanh(load(theta, (i, s))) * math.pi
                for h in range(H):
                    before = load(angles, (i - 1, h, s)) if i > first else splat(0.0)
                    store(angles, (i, h, s), before + speed * dts[h, i])

    rotate(0, 0, n * L, head_rows(p, 2 * E, G, N), w[1], w[3], angles, head_rows(B, 0, H, N))
    rotate(
        0, 0, n * L, head_rows(p, 2 * E + G * N, G, N), w[2], w[4], angles, head_rows(C, 0, H, N)
    )
    x, y = heads(p, E, H, E // H), heads(scanned, 0, H, E // H)
    scan(0, 0, n * H, x, as_gates(gates, n, L), heads(B, 0, H, N), heads(C, 0, H, N), own[1], y)


@kernel
def _forward(
    part: int, start: int, stop: int, u: Any, y: Any, weights: Any, rooms: Any, w: Any, sizes: Any
) -> None:
    E, scratch = sizes[0], _scratch(rooms, sizes)
    lines, scanned = len(scratch[3]), rows(scratch[3], 0, E)
    for first in range(start, stop, lines):
        last = min(first + lines, stop)
        p, out = enter(part, first, last, u, y, weights, rooms)
        _scan(p, w, sizes, scratch)
        z, gated = rows(p, 0, E), rows(out, 0, E)
        for i in range(len(z)):
            for e in range(0, E, LANES):
                gate = load(z, (i, e))
                store(gated, (i, e), load(scanned, (i, e)) * gate * sigmoid(gate))
        leave(out, y[first:last], weights)


@stage(F3, F3, _PARAMETERS, _SIZES, _SCRATCH, _SCRATCH, F1)
def _gates_backward(p: Any, dp: Any, w: Any, sizes: Any, scratch: Any, d: Any, d_bias: Any) -> None:
    """``d`` is as ``scratch``. Its angles are those of B, and those of ``scratch`` are C's."""
    (E, G, S, H, N), (n, L, _) = sizes, p.shape
    raw, dts, rest, (d_raw, d_dts, d_gates) = scratch[4], scratch[5], 2 * E + 2 * G * N, d[4:]
    theta, d_theta = rows(p, rest + 3 * H, S), rows(dp, rest + 3 * H, S)
    later, of_C = head_rows(d[2], 0, H, S), head_rows(scratch[2], 0, H, S)
    for first in range(0, n * L, L):
        for i in range(first + L - 1, first - 1, -1):
            for h in range(H):
                d_dts[h, i] = 0
                d_raw[2 * H + h, i] = d_gates[3 * h + 1, i - 1] if i > first else 0  # of carried
            for s in range(0, S, LANES):
                tanh, d_speed = _tanh(load(theta, (i, s))), splat(0.0)
                for h in range(H):
                    summed = load(later, (i, h, s)) + load(of_C, (i, h, s))
                    if i < first + L - 1:
                        summed += load(later, (i + 1, h, s))
                    store(later, (i, h, s), summed)
                    d_speed += summed * dts[h, i]
                    d_dts[h, i] += total(summed * tanh * math.pi)
                store(d_theta, (i, s), d_speed * math.pi * (1 - tanh * tanh))

    given, d_given = raw[:, : n * L], d_raw[:, : n * L]
    through_angles, through_scan = d_dts[:, : n * L], d_gates[:, : n * L]
    for h in range(H):
        for i in range(0, n * L, LANES):
            dt, tau = load_whole(dts, (h, i)), load(given, (2 * H + h, i))
            (rate, slope), da = (
                _rate_with_slope(load(given, (H + h, i))),
                load(through_scan, (3 * h, i)),
            )
            d_own = load(through_scan, (3 * h + 1, i)) + load(through_scan, (3 * h + 2, i))
            d_carried, now, then = load(d_given, (2 * H + h, i)), sigmoid(tau), sigmoid(-tau)
            d_dt = load(through_angles, (h, i)) - da * rate + d_own * now + d_carried * then
            d_delta = d_dt * sigmoid(load(given, (h, i)) + w[0][0, h])
            d_bias[h] += total(d_delta)
            store(d_given, (h, i), d_delta)
            store(d_given, (H + h, i), -da * dt * slope)
            store(d_given, (2 * H + h, i), (d_own - d_carried) * dt * now * then)
    transposed(rows(dp, rest, 3 * H), d_given)


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    u: Any,
    du: Any,
    weights: Any,
    d_layers: Any,
    rooms: Any,
    sums: Any,
    w: Any,
    sizes: Any,
) -> None:
    (E, G, S, H, N), L, P = sizes, u.shape[1], sizes[0] // sizes[3]
    scratch, d = _scratch(rooms, sizes), _scratch(rooms, sizes)
    (B, C, angle, scanned, _, _, gates), (dB, dC, d_angle, d_scanned, _, _, d_gates) = scratch, d
    d_bias, dB_gain, dC_gain, dB_bias, dC_bias, dD = sums
    for first in range(start, stop, len(B)):
        last = min(first + len(B), stop)
        n = last - first
        p, d_out, dp, out = enter_backward(part, first, last, grad, u, du, weights, rooms)
        _scan(p, w, sizes, scratch)
        z, dz, gated, d_gated = rows(p, 0, E), rows(dp, 0, E), rows(out, 0, E), rows(d_out, 0, E)
        y, dy = rows(scanned, 0, E), rows(d_scanned, 0, E)
        for i in range(n * L):
            for e in range(0, E, LANES):
                (gate, slope), g = silu_with_slope(load(z, (i, e))), load(d_gated, (i, e))
                store(gated, (i, e), load(y, (i, e)) * gate)
                store(dz, (i, e), g * load(y, (i, e)) * slope)
                store(dy, (i, e), g * gate)

        inputs = heads(p, E, H, P), as_gates(gates, n, L), heads(B, 0, H, N), heads(C, 0, H, N)
        grads = heads(dp, E, H, P), as_gates(d_gates, n, L), heads(dB, 0, H, N), heads(dC, 0, H, N)
        scan_backward(part, 0, n * H, heads(d_scanned, 0, H, P), *inputs, w[0][1], *grads, dD)
        # The gradient of C's angles takes the place of the angles, which it is the last to read.
        angles, at = head_rows(angle, 0, H, S), 2 * E
        given = head_rows(dB, 0, H, N), head_rows(p, at, G, N), w[1], w[3], angles
        found = head_rows(dp, at, G, N), dB_gain, dB_bias, head_rows(d_angle, 0, H, S)
        rotate_backward(part, 0, n * L, *given, *found)
        given = head_rows(dC, 0, H, N), head_rows(p, at + G * N, G, N), w[2], w[4], angles
        found = head_rows(dp, at + G * N, G, N), dC_gain, dC_bias, angles
        rotate_backward(part, 0, n * L, *given, *found)
        _gates_backward(p, dp, w, sizes, scratch, d, d_bias[part])
        used = 2 * E + 2 * G * N + 3 * H + S
        leave_backward(part, dp, used, out, grad, u, du, first, weights, d_layers)
