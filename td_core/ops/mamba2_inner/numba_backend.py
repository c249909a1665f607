"""Stages are ``causal_conv``'s, ``ssd``'s and ``gated_norm``'s kernels; see ``line_kernels``."""

from collections.abc import Sequence
from typing import Any

import torch
from numba.types import UniTuple
from torch import Tensor

from td_core.ops.causal_conv.numba_backend import convolve, convolve_backward, packed, unpacked
from td_core.ops.cpu import line_kernels
from td_core.ops.cpu.kernels import F2, F3, floats, helper, kernel, matrix, stage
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
from td_core.ops.cpu.simd import LANES, load, load_whole, store_whole, total
from td_core.ops.cpu.simd_maths import exp, sigmoid, softplus
from td_core.ops.cpu.simd_matrices import transposed
from td_core.ops.gated_norm.numba_backend import normalise, normalise_backward
from td_core.ops.ssd.numba_backend import as_gates, scan, scan_backward


def forward(x: Tensor, *parameters: Tensor, layers: Sequence[Tensor] = ()) -> Tensor:
    return line_kernels.forward(_forward, x, parameters[-1].numel(), layers, _prepared(*parameters))


def backward(
    grad: Tensor, x: Tensor, *parameters: Tensor, layers: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    w, (taps, *_, D, gain) = _prepared(*parameters), parameters
    shapes = [w[0].shape, D.shape, D.shape, D.shape, gain.shape]
    dx, (d_conv, *sums), d_layers = line_kernels.backward(
        _backward, grad, x, gain.numel(), layers, shapes, w
    )
    return dx, *unpacked(d_conv, taps), *sums, *d_layers


def _prepared(*parameters: Tensor) -> tuple[Tensor, ...]:
    taps, bias, dt_bias, A_log, D, gain = floats(*parameters)
    return packed(taps, bias), torch.stack([dt_bias, -A_log.exp(), D]), gain


@helper
def _sizes(w: Any) -> tuple[int, int, int, int, int]:
    """E, G, N, H, and the convolution's channels."""
    (G, W), width = w[2].shape, w[0].shape[1]
    return G * W, G, (width - G * W) // (2 * G), w[1].shape[1], width


@helper
def _split(xBC: Any, E: int, G: int, N: int, H: int) -> Any:
    return heads(xBC, 0, H, E // H), heads(xBC, E, G, N), heads(xBC, E + G * N, G, N)


@stage(F3, UniTuple(F2, 3), F3, F2, F2, F3, F3)
def _scan(p: Any, w: Any, xBC: Any, deltas: Any, gates: Any, scanned: Any, slopes: Any) -> None:
    """All but the norm. ``deltas`` has a row for each head, and ``gates`` three."""
    (E, G, N, H, width), (n, L, _), own = _sizes(w), p.shape, w[1]
    convolve(0, 0, n * -(-width // LANES), p[:, :, E : E + width], w[0], xBC, slopes)
    delta = transposed(deltas, rows(p, E + width, H))
    for h in range(H):
        for i in range(0, n * L, LANES):
            dt = softplus(load(delta, (h, i)) + own[0, h])
            store_whole(gates, (3 * h, i), exp(dt * own[1, h]))
            store_whole(gates, (3 * h + 1, i), dt)
            store_whole(gates, (3 * h + 2, i), dt)
    x, B, C = _split(xBC, E, G, N, H)
    scan(0, 0, n * G, x, as_gates(gates, n, L), B, C, own[2], heads(scanned, 0, H, E // H))


@kernel
def _forward(
    part: int, start: int, stop: int, u: Any, y: Any, weights: Any, rooms: Any, w: Any
) -> None:
    E, G, _, H, width = _sizes(w)
    xBC, scanned = block_like(rooms, width), block_like(rooms, E)
    deltas, gates = matrix(H, len(xBC) * u.shape[1]), matrix(3 * H, len(xBC) * u.shape[1])
    for first in range(start, stop, len(xBC)):
        last = min(first + len(xBC), stop)
        p, out = enter(part, first, last, u, y, weights, rooms)
        _scan(p, w, xBC, deltas, gates, scanned, xBC[:0])
        given = head_rows(scanned, 0, G, E // G), head_rows(p, 0, G, E // G), w[2]
        normalise(0, 0, len(p) * p.shape[1], *given, head_rows(out, 0, G, E // G))
        leave(out, y[first:last], weights)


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
) -> None:
    (E, G, N, H, width), L, own = _sizes(w), u.shape[1], w[1]
    xBC, scanned = block_like(rooms, width), block_like(rooms, E)
    d_xBC, d_scanned, steps = block_like(rooms, width), block_like(rooms, E), len(xBC) * L
    deltas, gates, d_gates = matrix(H, steps), matrix(3 * H, steps), matrix(3 * H, steps)
    d_conv, d_bias, dA_log, dD, d_gain = sums
    for first in range(start, stop, len(xBC)):
        last = min(first + len(xBC), stop)
        n, W = last - first, E // G
        p, d_out, dp, out = enter_backward(part, first, last, grad, u, du, weights, rooms)
        raw, d_raw = p[:, :, E : E + width], dp[:, :, E : E + width]
        _scan(p, w, xBC, deltas, gates, scanned, d_raw)

        given = head_rows(d_out, 0, G, W), head_rows(scanned, 0, G, W), head_rows(p, 0, G, W)
        dy, dz = head_rows(d_scanned, 0, G, W), head_rows(dp, 0, G, W)
        normalise_backward(part, 0, n * L, *given, w[2], head_rows(out, 0, G, W), dy, dz, d_gain)
        (x, B, C), (dx, dB, dC) = _split(xBC, E, G, N, H), _split(d_xBC, E, G, N, H)
        inputs = heads(d_scanned, 0, H, E // H), x, as_gates(gates, n, L), B, C, own[2]
        scan_backward(part, 0, n * G, *inputs, dx, as_gates(d_gates, n, L), dB, dC, dD)
        convolve_backward(part, 0, n * -(-width // LANES), d_xBC, raw, w[0], d_raw, d_raw, d_conv)

        d = d_gates[:, : n * L]
        for h in range(H):
            for i in range(0, n * L, LANES):
                through_a = load(d, (3 * h, i)) * own[1, h]
                d_dt = through_a + load(d, (3 * h + 1, i)) + load(d, (3 * h + 2, i))
                d_delta = d_dt * sigmoid(load(deltas[:, : n * L], (h, i)) + own[0, h])
                store_whole(deltas, (h, i), d_delta)
                d_bias[part, h] += total(d_delta)
                dA_log[part, h] += total(through_a * load_whole(gates, (3 * h + 1, i)))
        transposed(rows(dp, E + width, H), deltas[:, : n * L])
        leave_backward(part, dp, E + width + H, out, grad, u, du, first, weights, d_layers)
