"""``long_conv``'s and ``linear``'s kernels on a block of lines at a time. An item is one line."""

from typing import Any

import torch
from torch import Tensor

from td_core.ops.cpu.kernels import floats, kernel, n_parts, run
from td_core.ops.cpu.line_kernels import rows
from td_core.ops.cpu.simd import LANES
from td_core.ops.cpu.simd_matrices import spaced
from td_core.ops.linear.numba_backend import BLOCK, multiply, multiply_backward
from td_core.ops.long_conv.numba_backend import as_blocks, convolve, convolve_backward, from_blocks


def forward(
    keep: bool, x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, list[Tensor]]:
    (x, bias), (M, L, E) = floats(x, bias), x.shape
    if (taps.shape, weight.shape, bias.shape) != ((E, L), (2 * E, E), (2 * E,)):
        raise RuntimeError(f"An input of shape {tuple(x.shape)} does not fit these weights.")
    parts, rooms = _rooms(x, 1)
    y, halves = torch.empty_like(x), x.new_empty(M, L, 2 * E)
    weights = as_blocks(taps), spaced(weight.T), bias[None]
    run(_forward, parts, M, x, *weights, halves, y, rooms, x.new_empty(parts, BLOCK, E))
    return y, [halves]


def backward(
    grad: Tensor, kept: list[Tensor], x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    (grad, x, halves), (M, L, E) = floats(grad, x, *kept), x.shape
    parts, rooms = _rooms(x, 2)
    weights = as_blocks(taps), as_blocks(taps.flip(1)), spaced(weight)
    dx, d_taps = torch.empty_like(x), x.new_zeros(parts, len(weights[0]), L, LANES)
    dw, db = x.new_zeros(parts, 2 * E, E), x.new_zeros(parts, 2 * E)
    buffers = x.new_empty(parts, BLOCK, E), x.new_empty(parts, BLOCK, 2 * E)
    run(_backward, parts, M, (grad, x, halves), weights, (dx, d_taps, dw, db), rooms, buffers)
    return dx, from_blocks(d_taps, taps), dw.sum(0), db.sum(0)


def _rooms(x: Tensor, count: int) -> tuple[int, Tensor]:
    """The threads, and ``count`` blocks of lines for each."""
    M, L, E = x.shape
    parts = n_parts(M, 3 * x.numel())
    return parts, x.new_empty(parts, count, max(1, BLOCK // L), L, E)


@kernel
def _forward(
    part: int,
    start: int,
    stop: int,
    x: Any,
    taps: Any,
    w: Any,
    bias: Any,
    halves: Any,
    y: Any,
    rooms: Any,
    buffers: Any,
) -> None:
    (_, L, E), room = x.shape, rooms[part, 0]
    for first in range(start, stop, len(room)):
        n = min(len(room), stop - first)
        convolve(0, 0, n * len(taps), x[first:], taps, room)
        outputs = rows(halves[first:], 0, 2 * E), rows(y[first:], 0, E)
        multiply(part, 0, n * L, rows(room, 0, E), w, bias, *outputs, buffers, True, True, True)


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    inputs: Any,
    weights: Any,
    grads: Any,
    rooms: Any,
    buffers: Any,
) -> None:
    (grad, x, halves), (taps, flipped, w), (dx, d_taps, dw, db) = inputs, weights, grads
    (_, L, E), room, d_room = x.shape, rooms[part, 0], rooms[part, 1]
    for first in range(start, stop, len(room)):
        n = min(len(room), stop - first)
        convolve(0, 0, n * len(taps), x[first:], taps, room)
        given = rows(grad[first:], 0, E), rows(room, 0, E), w, rows(halves[first:], 0, 2 * E)
        multiply_backward(part, 0, n * L, *given, rows(d_room, 0, E), dw, db, *buffers, True, True)
        convolve_backward(part, 0, n * len(taps), d_room, x[first:], flipped, dx[first:], d_taps)
