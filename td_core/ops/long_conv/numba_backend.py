"""The convolution summed directly, 16 channels at a time. An item is one such block of a line."""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F2,
    F3,
    F4,
    RANGE,
    floats,
    helper,
    kernel_for,
    matrix,
    n_parts,
    run,
    stage,
)
from td_core.ops.cpu.simd import LANES, add_to, load, load_whole, prefetch, splat, store
from td_core.ops.dispatch.trial import Shapes

LONGEST_LINE = 1024
# Outputs are summed four at a time, which reads this many zeros past each end of the taps.
MARGIN = 3


def declines(shapes: Shapes) -> str | None:
    if shapes[0][1] > LONGEST_LINE:
        return f"lines of more than {LONGEST_LINE} steps are cheaper by FFT"
    return None


def forward(x: Tensor, taps: Tensor) -> Tensor:
    (x,), blocks = floats(x), as_blocks(taps)
    y, n_items = torch.empty_like(x), len(x) * len(blocks)
    run(convolve, n_parts(n_items, x.numel()), n_items, x, blocks, y)
    return y


def backward(grad: Tensor, x: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    (grad, x), flipped = floats(grad, x), as_blocks(taps.flip(1))
    n_items = len(x) * len(flipped)
    parts = n_parts(n_items, x.numel())
    dx, d_taps = torch.empty_like(x), x.new_zeros(parts, len(flipped), taps.shape[1], LANES)
    run(convolve_backward, parts, n_items, grad, x, flipped, dx, d_taps)
    return dx, from_blocks(d_taps, taps)


def as_blocks(taps: Tensor) -> Tensor:
    """(E, K) as (blocks, K and its margins, 16)."""
    padded = F.pad(taps.float(), (MARGIN, MARGIN, 0, -len(taps) % LANES))
    return padded.unflatten(0, (-1, LANES)).mT.contiguous()


def from_blocks(d_taps: Tensor, taps: Tensor) -> Tensor:
    """The gradient of ``taps``, from each thread's, which is in blocks with no margins."""
    return d_taps.sum(0).mT.flatten(0, 1)[: len(taps)]


@helper
def _fetch(lines: Any, m: int, t: int, block: int) -> None:
    place = m * lines.strides[0] + t * lines.strides[1] + block * LANES * 4
    prefetch(np.int64(lines.ctypes.data) + place)


@stage(F2, numba.intp, F2, F2, numba.intp, numba.boolean)
def _convolve(out: Any, e: int, a: Any, b: Any, shift: int, add: bool) -> None:
    """``out[t, e:] = Σ_s a[s] b[t - s + shift]``, where ``b`` counts from after its margin."""
    for t in range(0, len(out), 4):
        first = max(0, t + shift - (len(b) - 2 * MARGIN) + 1)
        at = t + shift + MARGIN
        y0 = y1 = y2 = y3 = splat(0.0)
        b1, b2 = load_whole(b, (at - first + 1, 0)), load_whole(b, (at - first + 2, 0))
        b3 = load_whole(b, (at - first + 3, 0))
        for s in range(first, min(len(a), at + 1)):
            value, b0 = load_whole(a, (s, 0)), load_whole(b, (at - s, 0))
            y0, y1, y2, y3 = y0 + value * b0, y1 + value * b1, y2 + value * b2, y3 + value * b3
            b1, b2, b3 = b0, b1, b2
        for row, y in ((t, y0), (t + 1, y1), (t + 2, y2), (t + 3, y3)):
            if row < len(out) and add:
                add_to(out, (row, e), y)
            elif row < len(out):
                store(out, (row, e), y)


@kernel_for(*RANGE, F3, F3, F3)
def convolve(part: int, start: int, stop: int, x: Any, taps: Any, y: Any) -> None:
    L, K = x.shape[1], taps.shape[1] - 2 * MARGIN
    line = matrix(L, LANES)
    for item in range(start, stop):
        m, block = divmod(item, len(taps))
        for t in range(L):
            store(line, (t, 0), load(x, (m, t, block * LANES)))
            _fetch(x, m + 1, t, block)
            _fetch(y, m + 1, t, block)
        _convolve(y[m], block * LANES, line, taps[block], K - L, False)


@kernel_for(*RANGE, F3, F3, F3, F3, F4)
def convolve_backward(
    part: int, start: int, stop: int, grad: Any, x: Any, flipped: Any, dx: Any, d_taps: Any
) -> None:
    L, K = x.shape[1], d_taps.shape[2]
    dy = matrix(L, LANES)
    backward = matrix(L + 2 * MARGIN, LANES)  # the line, last step first
    for item in range(start, stop):
        m, block = divmod(item, len(flipped))
        for t in range(L):
            store(dy, (t, 0), load(grad, (m, t, block * LANES)))
            store(backward, (MARGIN + L - 1 - t, 0), load(x, (m, t, block * LANES)))
            _fetch(grad, m + 1, t, block)
            _fetch(x, m + 1, t, block)
            _fetch(dx, m + 1, t, block)
        _convolve(dx[m], block * LANES, dy, flipped[block], L - 1, False)
        _convolve(d_taps[part, block], 0, dy, backward, 2 * L - 1 - K, True)
