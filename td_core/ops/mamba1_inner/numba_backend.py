"""The stages are ``causal_conv``'s and ``selective_scan``'s kernels; see ``line_kernels``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from td_core.ops.causal_conv.numba_backend import convolve, convolve_backward, packed, unpacked
from td_core.ops.cpu import line_kernels
from td_core.ops.cpu.kernels import floats, helper, kernel
from td_core.ops.cpu.line_kernels import (
    block_like,
    enter,
    enter_backward,
    heads,
    leave,
    leave_backward,
    rows,
)
from td_core.ops.cpu.simd import LANES, add_to, load, splat, store
from td_core.ops.cpu.simd_matrices import FULL, matmul, spaced
from td_core.ops.selective_scan.numba_backend import rates, scan, scan_backward


def forward(x: Tensor, *parameters: Tensor, layers: Sequence[Tensor] = ()) -> Tensor:
    return line_kernels.forward(_forward, x, len(parameters[-1]), layers, _prepared(*parameters))


def backward(
    grad: Tensor, x: Tensor, *parameters: Tensor, layers: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    w, (taps, _, x_weight, dt_weight, _, A, D) = _prepared(*parameters), parameters
    shapes = [w[0].shape, x_weight.shape, dt_weight.T.shape, D.shape, A.T.shape, D.shape]
    dx, sums, d_layers = line_kernels.backward(
        _backward, grad, x, len(D), layers, shapes, w, *floats(x_weight, dt_weight)
    )
    d_conv, dx_weight, ddt_weight, ddt_bias, dA, dD = sums
    return dx, *unpacked(d_conv, taps), dx_weight, ddt_weight.T, ddt_bias, dA.T, dD, *d_layers


def _prepared(*parameters: Tensor) -> tuple[Tensor, ...]:
    taps, bias, x_weight, dt_weight, dt_bias, A, D = floats(*parameters)
    return (
        packed(taps, bias),
        spaced(x_weight.T),
        spaced(dt_weight.T),
        dt_bias[None],
        rates(A),
        D[None],
    )


@helper
def _scan_inputs(p: Any, w: Any, x: Any, small: Any, delta: Any, slopes: Any) -> Any:
    """Fill ``x``, the small projection and ``delta``, and give the scan's arguments."""
    conv, x_weight, dt_weight, dt_bias, A, D = w
    (N, E), R = A.shape, len(dt_weight)
    convolve(0, 0, len(p) * -(-E // LANES), p[:, :, :E], conv, x, slopes)
    matmul(rows(small, 0, R + 2 * N), rows(x, 0, E), x_weight, False, FULL)
    deltas = rows(delta, 0, E)
    for i in range(len(deltas)):
        for e in range(0, E, LANES):
            store(deltas, (i, e), load(dt_bias, (0, e)))
    matmul(deltas, rows(small, 0, R), dt_weight, True, FULL)
    return x, delta, A, small[:, :, R : R + N], small[:, :, R + N :], D, p[:, :, E : 2 * E]


@kernel
def _forward(
    part: int, start: int, stop: int, u: Any, y: Any, weights: Any, rooms: Any, w: Any
) -> None:
    (N, E), R = w[4].shape, len(w[2])
    x, small, delta = block_like(rooms, E), block_like(rooms, R + 2 * N), block_like(rooms, E)
    for first in range(start, stop, len(x)):
        last = min(first + len(x), stop)
        n = last - first
        p, out = enter(part, first, last, u, y, weights, rooms)
        scan(0, 0, n, 1, *_scan_inputs(p, w, x[:n], small[:n], delta[:n], p[:0, :, :E]), out)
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
    x_weight: Any,
    dt_weight: Any,
) -> None:
    (N, E), R = w[4].shape, len(w[2])
    x, small, delta = block_like(rooms, E), block_like(rooms, R + 2 * N), block_like(rooms, E)
    dx, d_small, d_delta = block_like(rooms, E), block_like(rooms, R + 2 * N), block_like(rooms, E)
    d_conv, dx_weight, ddt_weight, ddt_bias, dA, dD = sums
    for first in range(start, stop, len(x)):
        last = min(first + len(x), stop)
        n = last - first
        p, d_out, dp, out = enter_backward(part, first, last, grad, u, du, weights, rooms)
        raw, d_raw = p[:, :, :E], dp[:, :, :E]
        inputs = _scan_inputs(p, w, x[:n], small[:n], delta[:n], d_raw)
        dB, dC, dz = heads(d_small, R, 1, N), heads(d_small, R + N, 1, N), dp[:, :, E : 2 * E]
        scan_backward(part, 0, n, 1, *inputs, out, d_out, dx, d_delta, dA, dB, dC, dD, dz)

        deltas, smalls = rows(d_delta[:n], 0, E), rows(d_small[:n], 0, R + 2 * N)
        for e in range(0, E, LANES):
            summed = splat(0.0)
            for i in range(len(deltas)):
                summed += load(deltas, (i, e))
            add_to(ddt_bias, (part, e), summed)
        matmul(ddt_weight[part], rows(small[:n], 0, R).T, deltas, True, FULL)
        matmul(smalls[:, :R], deltas, dt_weight, False, FULL)
        matmul(dx_weight[part], smalls.T, rows(x[:n], 0, E), True, FULL)
        matmul(rows(dx[:n], 0, E), smalls, x_weight, True, FULL)
        convolve_backward(part, 0, n * -(-E // LANES), dx, raw, w[0], d_raw, d_raw, d_conv)
        leave_backward(part, dp, 2 * E, out, grad, u, du, first, weights, d_layers)
