"""The main stage is ``attention``'s kernel; see ``line_kernels``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from td_core.ops.attention.numba_backend import attend, attend_backward
from td_core.ops.cpu import line_kernels
from td_core.ops.cpu.kernels import F4, helper, kernel, stage
from td_core.ops.cpu.line_kernels import (
    block_like,
    enter,
    enter_backward,
    heads,
    leave,
    leave_backward,
)
from td_core.ops.cpu.simd import LANES, load, store, swap_pairs


def forward(x: Tensor, *arguments: Any, layers: Sequence[Tensor] = ()) -> Tensor:
    width = (len(layers[0]) if layers else x.shape[2]) // 3
    return line_kernels.forward(_forward, x, width, layers, *_prepared(x, width, *arguments))


def backward(
    grad: Tensor, x: Tensor, *arguments: Any, layers: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    width = (len(layers[0]) if layers else x.shape[2]) // 3
    prepared = _prepared(x, width, *arguments)
    dx, _, d_layers = line_kernels.backward(_backward, grad, x, width, layers, [], *prepared)
    return dx, *d_layers


def _prepared(
    x: Tensor, width: int, rates: Tensor, mask: Tensor, H: int, causal: int
) -> tuple[Tensor, Tensor, int]:
    """Each step's factors for a head's channels and their partners; ``attention``'s ``seen``; H."""
    L, pairs = x.shape[1], len(rates)
    angle = torch.arange(L, device="cpu")[:, None] * rates.float()
    turns = angle.new_zeros(2, 2, L, width // H)  # forwards and back; own and partner
    turns[:, 0] = 1  # An odd channel stays as it is.
    turns[:, 0, :, : 2 * pairs] = angle.cos().repeat_interleave(2, 1)
    turns[0, 1, :, : 2 * pairs] = torch.stack([-angle.sin(), angle.sin()], 2).flatten(1)
    turns[1, 1] = -turns[0, 1]
    seen = angle.new_ones(L, L)
    return turns, (seen.triu() if causal else seen) * mask[..., None], H


@stage(F4, F4, F4)
def _turn(out: Any, x: Any, turns: Any) -> None:
    lines, L, H, P = x.shape
    for m in range(lines):
        for t in range(L):
            for e in range(0, P, LANES):
                own, partner = load(turns, (0, 0, t, e)), load(turns, (0, 1, t, e))
                for h in range(H):
                    value = load(x, (m, t, h, e))
                    store(out, (m, t, h, e), value * own + swap_pairs(value) * partner)


@helper
def _split(qk: Any, p: Any, H: int, P: int) -> Any:
    return heads(qk, 0, H, P), heads(qk, H * P, H, P), heads(p, 2 * H * P, H, P)


@kernel
def _forward(
    part: int,
    start: int,
    stop: int,
    u: Any,
    y: Any,
    weights: Any,
    rooms: Any,
    turns: Any,
    seen: Any,
    H: int,
) -> None:
    P = turns.shape[3]
    qk = block_like(rooms, 2 * H * P)
    for first in range(start, stop, len(qk)):
        last = min(first + len(qk), stop)
        p, out = enter(part, first, last, u, y, weights, rooms)
        _turn(heads(qk, 0, 2 * H, P), heads(p, 0, 2 * H, P), turns)
        own = seen[first:] if len(seen) > 1 else seen
        attend(0, 0, len(p) * H, *_split(qk, p, H, P), own, heads(out, 0, H, P))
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
    turns: Any,
    seen: Any,
    H: int,
) -> None:
    P = turns.shape[3]
    qk = block_like(rooms, 2 * H * P)
    for first in range(start, stop, len(qk)):
        last = min(first + len(qk), stop)
        p, d_out, dp, out = enter_backward(part, first, last, grad, u, du, weights, rooms)
        _turn(heads(qk, 0, 2 * H, P), heads(p, 0, 2 * H, P), turns)
        own = seen[first:] if len(seen) > 1 else seen
        inputs = heads(d_out, 0, H, P), *_split(qk, p, H, P), own, heads(out, 0, H, P)
        attend_backward(0, 0, len(p) * H, *inputs, *_split(dp, dp, H, P))
        _turn(heads(dp, 0, 2 * H, P), heads(dp, 0, 2 * H, P), turns[1:])
        leave_backward(part, dp, 3 * H * P, out, grad, u, du, first, weights, d_layers)
