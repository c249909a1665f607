"""An item of work is 16 channels of one line."""

from typing import Any

import torch
from torch import Tensor

from td_core.ops.numba_support import floats, helper, kernel, n_parts, run, scratch
from td_core.ops.simd import LANES, load, splat, store
from td_core.ops.simd_maths import add_to, sigmoid, silu_with_slope


def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x, by_lag, bias = floats(x, weight.flip(1).T, bias)
    y = torch.empty_like(x)
    run(_forward, n_parts(_n_items(x), x.numel()), _n_items(x), x, by_lag, bias[None], y)
    return y


def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    grad, x, by_lag, bias = floats(grad, x, weight.flip(1).T, bias)
    parts = n_parts(_n_items(x), x.numel())
    dx, dw, db = (
        torch.empty_like(x),
        x.new_zeros(parts, *by_lag.shape),
        x.new_zeros(parts, len(bias)),
    )
    run(_backward, parts, _n_items(x), grad, x, by_lag, bias[None], dx, dw, db)
    return dx, dw.sum(0).T.flip(1), db.sum(0)


def _n_items(x: Tensor) -> int:
    return x.shape[0] * -(-x.shape[2] // LANES)


@helper
def _convolved(x: Any, w: Any, bias: Any, m: int, t: int, e: int) -> Any:
    value = load(bias, (0, e))
    for lag in range(min(len(w), t + 1)):
        value += load(w, (lag, e)) * load(x, (m, t - lag, e))
    return value


@kernel
def _forward(part: int, start: int, stop: int, x: Any, w: Any, bias: Any, y: Any) -> None:
    _, L, E = x.shape
    blocks = -(-E // LANES)
    for m in range(start // blocks, -(-stop // blocks)):
        first, last = max(start - m * blocks, 0), min(stop - m * blocks, blocks)
        for t in range(L):
            for e in range(first * LANES, last * LANES, LANES):
                value = _convolved(x, w, bias, m, t, e)
                store(y, (m, t, e), value * sigmoid(value))


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    x: Any,
    w: Any,
    bias: Any,
    dx: Any,
    dw: Any,
    db: Any,
) -> None:
    _, L, E = x.shape
    blocks = -(-E // LANES)
    inner = scratch(L * blocks * LANES).reshape(L, -1)  # the gradient before the activation
    for m in range(start // blocks, -(-stop // blocks)):
        first, last = max(start - m * blocks, 0), min(stop - m * blocks, blocks)
        for t in range(L):
            for e in range(first * LANES, last * LANES, LANES):
                _, slope = silu_with_slope(_convolved(x, w, bias, m, t, e))
                g = load(grad, (m, t, e)) * slope
                store(inner, (t, e), g)
                add_to(db, (part, e), g)
        for t in range(L):
            for e in range(first * LANES, last * LANES, LANES):
                value, own = splat(0.0), load(x, (m, t, e))
                for lag in range(min(len(w), L - t)):
                    g = load(inner, (t + lag, e))
                    value += load(w, (lag, e)) * g
                    add_to(dw, (part, lag, e), g * own)
                store(dx, (m, t, e), value)
