"""An item of work is one position. Channels go 32 at a time, as 16 pairs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F2,
    F3,
    RANGE,
    floats,
    helper,
    kernel_for,
    n_parts,
    run,
    scratch,
)
from td_core.ops.cpu.simd import LANES, add_to, deinterleave, interleave, load, splat, store, total
from td_core.ops.cpu.simd_maths import sin_cos


def forward(x: Tensor, weight: Tensor, bias: Tensor, angle: Tensor) -> Tensor:
    inputs = floats(x.flatten(0, 1), weight[None], bias, angle.flatten(0, 1))
    rows = len(inputs[0])
    y = inputs[0].new_empty(rows, *bias.shape)
    run(rotate, n_parts(rows, y.numel()), rows, *inputs, y)
    return y.unflatten(0, x.shape[:2])


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, angle: Tensor
) -> tuple[Tensor, ...]:
    inputs = floats(x.flatten(0, 1), weight[None], bias, angle.flatten(0, 1))
    rows = len(inputs[0])
    parts = n_parts(rows, grad.numel())
    dx, d_angle = torch.empty_like(inputs[0]), torch.empty_like(inputs[3])
    dw, db = dx.new_zeros(parts, len(weight)), dx.new_zeros(parts, *bias.shape)
    run(rotate_backward, parts, rows, *floats(grad.flatten(0, 1)), *inputs, dx, dw, db, d_angle)
    return dx.view(x.shape), dw.sum(0), db.sum(0), d_angle.view(angle.shape)


@helper
def _scale(x: Any, i: int, g: int) -> Any:
    squares = splat(0.0)
    for n in range(0, x.shape[2], LANES):
        squares += load(x, (i, g, n)) * load(x, (i, g, n))
    return np.float32(1) / math.sqrt(total(squares) / np.float32(x.shape[2]) + np.float32(1e-5))


@helper
def _shifted(x: Any, w: Any, bias: Any, scale: float, i: int, g: int, h: int, n: int) -> Any:
    return load(x, (i, g, n)) * scale * load(w, (0, n)) + load(bias, (h, n))


@helper
def _turned(low: Any, high: Any, angle: Any) -> tuple[Any, Any]:
    sin, cos = sin_cos(angle)
    even, odd = deinterleave(low, high)
    return interleave(even * cos - odd * sin, even * sin + odd * cos)


@kernel_for(*RANGE, F3, F2, F2, F3, F3)
def rotate(part: int, start: int, stop: int, x: Any, w: Any, bias: Any, angle: Any, y: Any) -> None:
    (H, N), G = bias.shape, x.shape[1]
    served = H // G
    for i in range(start, stop):
        for g in range(G):
            scale = _scale(x, i, g)
            for h in range(g * served, (g + 1) * served):
                for n in range(0, N, 2 * LANES):
                    low = _shifted(x, w, bias, scale, i, g, h, n)
                    high = _shifted(x, w, bias, scale, i, g, h, n + LANES)
                    if n // 2 < angle.shape[2]:
                        low, high = _turned(low, high, load(angle, (i, h, n // 2)))
                    store(y, (i, h, n), low)
                    store(y, (i, h, n + LANES), high)


@kernel_for(*RANGE, F3, F3, F2, F2, F3, F3, F2, F3, F3)
def rotate_backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    x: Any,
    w: Any,
    bias: Any,
    angle: Any,
    dx: Any,
    dw: Any,
    db: Any,
    d_angle: Any,
) -> None:
    (H, N), G = bias.shape, x.shape[1]
    served = H // G
    summed = scratch(N).reshape(1, N)  # the gradient of the normed values, over a group's heads
    for i in range(start, stop):
        for g in range(G):
            scale = _scale(x, i, g)
            for h in range(g * served, (g + 1) * served):
                for n in range(0, N, 2 * LANES):
                    low, high = load(grad, (i, h, n)), load(grad, (i, h, n + LANES))
                    if n // 2 < angle.shape[2]:
                        low, high = _turned(low, high, -load(angle, (i, h, n // 2)))
                        d_even, d_odd = deinterleave(low, high)
                        even, odd = deinterleave(
                            _shifted(x, w, bias, scale, i, g, h, n),
                            _shifted(x, w, bias, scale, i, g, h, n + LANES),
                        )
                        store(d_angle, (i, h, n // 2), d_odd * even - d_even * odd)
                    add_to(db, (part, h, n), low)
                    add_to(db, (part, h, n + LANES), high)
                    add_to(summed, (0, n), low)
                    add_to(summed, (0, n + LANES), high)
            along = splat(0.0)
            for n in range(0, N, LANES):
                product = load(summed, (0, n)) * load(x, (i, g, n)) * scale
                add_to(dw, (part, n), product)
                along += product * load(w, (0, n))
            shrink = total(along) * scale / np.float32(N)
            for n in range(0, N, LANES):
                d_normed = load(summed, (0, n)) * load(w, (0, n))
                store(dx, (i, g, n), (d_normed - load(x, (i, g, n)) * shrink) * scale)
                store(summed, (0, n), splat(0.0))
