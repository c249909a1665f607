"""An item of work is 16 channels of one line. The last four taps, and steps, stay in registers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F2,
    F3,
    RANGE,
    floats,
    helper,
    kernel_for,
    matrix,
    n_parts,
    run,
)
from td_core.ops.cpu.simd import LANES, add_to, load, load_whole, splat, store, store_whole
from td_core.ops.cpu.simd_maths import silu_with_slope

HELD = 4


def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (x,), n_items = floats(x), _n_items(x)
    y = torch.empty_like(x)
    run(convolve, n_parts(n_items, x.numel()), n_items, x, packed(weight, bias), y, y[:0])
    return y


def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    (grad, x), w, n_items = floats(grad, x), packed(weight, bias), _n_items(x)
    parts = n_parts(n_items, x.numel())
    dx, dw = torch.empty_like(x), x.new_zeros(parts, *w.shape)
    run(convolve, parts, n_items, x, w, dx[:0], dx)
    run(convolve_backward, parts, n_items, grad, x, w, dx, dx, dw)
    return dx, *unpacked(dw.sum(0), weight)


def packed(weight: Tensor, bias: Tensor) -> Tensor:
    """A row for the bias, and then one for each lag, of which there are at least ``HELD``."""
    w = torch.cat([bias[None], weight.flip(1).T]).float()
    return F.pad(w, (0, 0, 0, max(0, HELD - weight.shape[1]))).contiguous()


def unpacked(dw: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of ``weight`` and the bias, from that of their ``packed`` form."""
    return dw[1 : 1 + weight.shape[1]].T.flip(1), dw[0].clone()


def _n_items(x: Tensor) -> int:
    return x.shape[0] * -(-x.shape[2] // LANES)


@helper
def _held(w: Any, e: int) -> tuple[Any, ...]:
    return load(w, (0, e)), load(w, (1, e)), load(w, (2, e)), load(w, (3, e)), load(w, (4, e))


@kernel_for(*RANGE, F3, F2, F3, F3)
def convolve(part: int, start: int, stop: int, x: Any, w: Any, y: Any, slopes: Any) -> None:
    """Fill ``y`` and the activation's ``slopes``. Either may be empty."""
    blocks = -(-x.shape[2] // LANES)
    for m in range(start // blocks, -(-stop // blocks)):
        for block in range(max(start - m * blocks, 0), min(stop - m * blocks, blocks)):
            e = block * LANES
            bias, w0, w1, w2, w3 = _held(w, e)
            x1 = x2 = x3 = splat(0.0)
            for t in range(x.shape[1]):
                x0 = load(x, (m, t, e))
                value = bias + w3 * x3 + w2 * x2 + w1 * x1 + w0 * x0
                if len(w) > 1 + HELD:
                    for lag in range(HELD, min(len(w) - 1, t + 1)):
                        value += load(w, (1 + lag, e)) * load(x, (m, t - lag, e))
                value, slope = silu_with_slope(value)
                if len(y):
                    store(y, (m, t, e), value)
                if len(slopes):
                    store(slopes, (m, t, e), slope)
                x1, x2, x3 = x0, x1, x2


@kernel_for(*RANGE, F3, F3, F2, F3, F3, F3)
def convolve_backward(
    part: int, start: int, stop: int, grad: Any, x: Any, w: Any, slopes: Any, dx: Any, dw: Any
) -> None:
    """``dx`` may take the place of ``slopes``."""
    L, blocks = x.shape[1], -(-x.shape[2] // LANES)
    inner = matrix(L, LANES)  # the gradient before the activation
    for m in range(start // blocks, -(-stop // blocks)):
        for block in range(max(start - m * blocks, 0), min(stop - m * blocks, blocks)):
            e = block * LANES
            _, w0, w1, w2, w3 = _held(w, e)
            g1 = g2 = g3 = d_bias = d0 = d1 = d2 = d3 = splat(0.0)
            for t in range(L - 1, -1, -1):
                g0, own = load(grad, (m, t, e)) * load(slopes, (m, t, e)), load(x, (m, t, e))
                store_whole(inner, (t, 0), g0)
                store(dx, (m, t, e), w3 * g3 + w2 * g2 + w1 * g1 + w0 * g0)
                d0, d1, d2, d3 = d0 + g0 * own, d1 + g1 * own, d2 + g2 * own, d3 + g3 * own
                d_bias += g0
                g1, g2, g3 = g0, g1, g2
            add_to(dw, (part, 0, e), d_bias)
            add_to(dw, (part, 1, e), d0)
            add_to(dw, (part, 2, e), d1)
            add_to(dw, (part, 3, e), d2)
            add_to(dw, (part, 4, e), d3)
            for lag in range(HELD, len(w) - 1):
                for t in range(L - lag):
                    g = load_whole(inner, (t + lag, 0))
                    add_to(dx, (m, t, e), load(w, (1 + lag, e)) * g)
                    add_to(dw, (part, 1 + lag, e), g * load(x, (m, t, e)))
