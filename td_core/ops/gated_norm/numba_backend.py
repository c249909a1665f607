"""An item of work is one position."""

import math
from typing import Any

import torch
from torch import Tensor

from td_core.ops.numba_support import floats, kernel, n_parts, run, scratch
from td_core.ops.simd import LANES, load, splat, store, total
from td_core.ops.simd_maths import add_to, sigmoid, silu_with_slope


def forward(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    rows, z, weight = floats(x.flatten(0, 1), z.flatten(0, 1), weight)
    y = torch.empty_like(rows)
    run(_forward, n_parts(len(rows), x.numel()), len(rows), rows, z, weight, y)
    return y.view(x.shape)


def backward(grad: Tensor, x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    grad, rows, z, weight = floats(grad.flatten(0, 1), x.flatten(0, 1), z.flatten(0, 1), weight)
    parts = n_parts(len(rows), x.numel())
    dx, dz, dw = torch.empty_like(rows), torch.empty_like(rows), z.new_zeros(parts, *weight.shape)
    run(_backward, parts, len(rows), grad, rows, z, weight, dx, dz, dw)
    return dx.view(x.shape), dz.view(x.shape), dw.sum(0)


@kernel
def _forward(part: int, start: int, stop: int, x: Any, z: Any, w: Any, y: Any) -> None:
    G, E = w.shape
    for i in range(start, stop):
        for g in range(G):
            squares = splat(0.0)
            for e in range(0, E, LANES):
                gate = load(z, (i, g, e))
                gated = load(x, (i, g, e)) * gate * sigmoid(gate)
                squares += gated * gated
                store(y, (i, g, e), gated * load(w, (g, e)))
            scale = 1 / math.sqrt(total(squares) / E + 1e-5)
            for e in range(0, E, LANES):
                store(y, (i, g, e), load(y, (i, g, e)) * scale)


@kernel
def _backward(
    part: int, start: int, stop: int, grad: Any, x: Any, z: Any, w: Any, dx: Any, dz: Any, dw: Any
) -> None:
    G, E = w.shape
    kept = scratch(2 * -(-E // LANES) * LANES).reshape(2, -1)  # the gate and its slope
    for i in range(start, stop):
        for g in range(G):
            squares, along = splat(0.0), splat(0.0)
            for e in range(0, E, LANES):
                gate, slope = silu_with_slope(load(z, (i, g, e)))
                store(kept, (0, e), gate)
                store(kept, (1, e), slope)
                gated = load(x, (i, g, e)) * gate
                squares += gated * gated
                along += gated * load(grad, (i, g, e)) * load(w, (g, e))
            scale = 1 / math.sqrt(total(squares) / E + 1e-5)
            shrink = total(along) * scale * scale / E
            for e in range(0, E, LANES):
                value, gate, dy = load(x, (i, g, e)), load(kept, (0, e)), load(grad, (i, g, e))
                d_gated = (dy * load(w, (g, e)) - value * gate * shrink) * scale
                store(dx, (i, g, e), d_gated * gate)
                store(dz, (i, g, e), d_gated * value * load(kept, (1, e)))
                add_to(dw, (part, g, e), dy * value * gate * scale)
