"""An item of work is one position."""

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
from td_core.ops.cpu.simd import LANES, add_to, load, splat, store, total
from td_core.ops.cpu.simd_maths import sigmoid, silu_with_slope


def forward(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    rows, z, weight = floats(x.flatten(0, 1), z.flatten(0, 1), weight)
    y = torch.empty_like(rows)
    run(normalise, n_parts(len(rows), x.numel()), len(rows), rows, z, weight, y)
    return y.view(x.shape)


def backward(grad: Tensor, x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    grad, rows, z, weight = floats(grad.flatten(0, 1), x.flatten(0, 1), z.flatten(0, 1), weight)
    parts = n_parts(len(rows), x.numel())
    dx, dz, dw = torch.empty_like(rows), torch.empty_like(rows), z.new_zeros(parts, *weight.shape)
    run(normalise_backward, parts, len(rows), grad, rows, z, weight, dx[:0], dx, dz, dw)
    return dx.view(x.shape), dz.view(x.shape), dw.sum(0)


@kernel_for(*RANGE, F3, F3, F2, F3)
def normalise(part: int, start: int, stop: int, x: Any, z: Any, w: Any, y: Any) -> None:
    (G, E), share = w.shape, np.float32(1 / w.shape[1])
    for i in range(start, stop):
        for g in range(G):
            squares = splat(0.0)
            for e in range(0, E, LANES):
                gate = load(z, (i, g, e))
                gated = load(x, (i, g, e)) * gate * sigmoid(gate)
                squares += gated * gated
                store(y, (i, g, e), gated * load(w, (g, e)))
            scale = _inverse_rms(squares, share)
            for e in range(0, E, LANES):
                store(y, (i, g, e), load(y, (i, g, e)) * scale)


@helper
def _inverse_rms(squares: Any, share: Any) -> Any:
    return np.float32(1) / math.sqrt(total(squares) * share + np.float32(1e-5))


@kernel_for(*RANGE, F3, F3, F3, F2, F3, F3, F3, F3)
def normalise_backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    x: Any,
    z: Any,
    w: Any,
    y: Any,
    dx: Any,
    dz: Any,
    dw: Any,
) -> None:
    """It also writes the output again, unless ``y`` is empty."""
    (G, E), share = w.shape, np.float32(1 / w.shape[1])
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
            scale = _inverse_rms(squares, share)
            shrink = total(along) * scale * scale * share
            for e in range(0, E, LANES):
                value, gate, dy = load(x, (i, g, e)), load(kept, (0, e)), load(grad, (i, g, e))
                d_gated = (dy * load(w, (g, e)) - value * gate * shrink) * scale
                store(dx, (i, g, e), d_gated * gate)
                store(dz, (i, g, e), d_gated * value * load(kept, (1, e)))
                normed = value * gate * scale
                add_to(dw, (part, g, e), dy * normed)
                if len(y):
                    store(y, (i, g, e), normed * load(w, (g, e)))
