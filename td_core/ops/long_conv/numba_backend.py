"""The convolution summed directly, 16 channels at a time. An item is one such block of a line."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.numba_support import floats, helper, kernel, n_parts, run, scratch
from td_core.ops.simd import LANES, load, splat, store
from td_core.ops.simd_maths import add_to
from td_core.ops.trial import Shapes

LONGEST_LINE = 1024
# Outputs are summed four at a time, which reads this many zeros past each end of the taps.
MARGIN = 3


def declines(shapes: Shapes) -> str | None:
    if shapes[0][1] > LONGEST_LINE:
        return f"lines of more than {LONGEST_LINE} steps are cheaper by FFT"
    return None


def forward(x: Tensor, taps: Tensor) -> Tensor:
    (x,), blocks = floats(x), _blocks(taps)
    y, n_items = torch.empty_like(x), len(x) * len(blocks)
    run(_forward, n_parts(n_items, x.numel()), n_items, x, blocks, y)
    return y


def backward(grad: Tensor, x: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    (grad, x), flipped = floats(grad, x), _blocks(taps.flip(1))
    n_items = len(x) * len(flipped)
    parts = n_parts(n_items, x.numel())
    dx, d_taps = torch.empty_like(x), x.new_zeros(parts, len(flipped), taps.shape[1], LANES)
    run(_backward, parts, n_items, grad, x, flipped, dx, d_taps)
    return dx, d_taps.sum(0).mT.flatten(0, 1)[: len(taps)]


def _blocks(taps: Tensor) -> Tensor:
    """(E, K) as (blocks, K and its margins, 16)."""
    padded = F.pad(taps.float(), (MARGIN, MARGIN, 0, -len(taps) % LANES))
    return padded.unflatten(0, (-1, LANES)).mT.contiguous()


@helper
def _convolve(out: Any, e: int, a: Any, b: Any, shift: int, add: bool) -> None:
    """``out[t, e:] = Σ_s a[s] b[t - s + shift]``, where ``b`` counts from after its margin."""
    for t in range(0, len(out), 4):
        first = max(0, t + shift - (len(b) - 2 * MARGIN) + 1)
        at = t + shift + MARGIN
        y0 = y1 = y2 = y3 = splat(0.0)
        b1, b2 = load(b, (at - first + 1, 0)), load(b, (at - first + 2, 0))
        b3 = load(b, (at - first + 3, 0))
        for s in range(first, min(len(a), at + 1)):
            value, b0 = load(a, (s, 0)), load(b, (at - s, 0))
            y0, y1, y2, y3 = y0 + value * b0, y1 + value * b1, y2 + value * b2, y3 + value * b3
            b1, b2, b3 = b0, b1, b2
        for row, y in ((t, y0), (t + 1, y1), (t + 2, y2), (t + 3, y3)):
            if row < len(out) and add:
                add_to(out, (row, e), y)
            elif row < len(out):
                store(out, (row, e), y)


@kernel
def _forward(part: int, start: int, stop: int, x: Any, taps: Any, y: Any) -> None:
    L, K = x.shape[1], taps.shape[1] - 2 * MARGIN
    line = scratch(L * LANES).reshape(L, LANES)
    for item in range(start, stop):
        m, block = divmod(item, len(taps))
        for t in range(L):
            store(line, (t, 0), load(x, (m, t, block * LANES)))
        _convolve(y[m], block * LANES, line, taps[block], K - L, False)


@kernel
def _backward(
    part: int, start: int, stop: int, grad: Any, x: Any, flipped: Any, dx: Any, d_taps: Any
) -> None:
    L, K = x.shape[1], d_taps.shape[2]
    dy = scratch(L * LANES).reshape(L, LANES)
    backward = scratch((L + 2 * MARGIN) * LANES).reshape(-1, LANES)  # the line, last step first
    for item in range(start, stop):
        m, block = divmod(item, len(flipped))
        for t in range(L):
            store(dy, (t, 0), load(grad, (m, t, block * LANES)))
            store(backward, (MARGIN + L - 1 - t, 0), load(x, (m, t, block * LANES)))
        _convolve(dx[m], block * LANES, dy, flipped[block], L - 1, False)
        _convolve(d_taps[part, block], 0, dy, backward, 2 * L - 1 - K, True)
