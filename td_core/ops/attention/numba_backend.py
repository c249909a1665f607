"""Attention on short lines, with the weights in cache. An item of work is one head of a line.

``q`` is (M, L, H, P); ``k`` and ``v`` are (M, S, H, P); ``seen`` is (M or 1, S, L). Weights are
held as (S, L), so that the softmax runs down columns and a vector holds 16 queries.
"""

import math
from typing import Any

import torch
from torch import Tensor

from td_core.ops.numba_support import floats, helper, kernel, matrix, n_parts, run
from td_core.ops.simd import LANES, if_less, load, splat, store
from td_core.ops.simd_maths import LOG2_E, exp2_negative
from td_core.ops.simd_matrices import FULL, NOTHING, matmul_fetching, rows_of, transposed
from td_core.ops.trial import Shapes

LONGEST_LINE = 128


def declines(shapes: Shapes) -> str | None:
    if max(shapes[0][2], shapes[1][2]) > LONGEST_LINE:
        return f"torch's kernel is faster on lines of more than {LONGEST_LINE} steps"
    return None


def forward(*inputs: Tensor) -> Tensor:
    q, *rest = floats(*inputs)
    y, n_items = torch.empty_like(q), len(q) * q.shape[2]
    run(_forward, n_parts(n_items, q.numel()), n_items, q, *rest, y)
    return y


def backward(grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    grad, *arrays = floats(grad, *inputs)
    grads, n_items = [torch.empty_like(t) for t in arrays[:3]], len(grad) * grad.shape[2]
    run(_backward, n_parts(n_items, grad.numel()), n_items, grad, *arrays, *grads)
    return grads


@helper
def _coming(lines: Any, item: int) -> tuple[int, int]:
    """One head's share of the memory of the line after ``item``'s."""
    address, size = rows_of(lines, 1, 1)
    share = size // lines.shape[2]
    return address + item * share, share


@kernel
def _weights(p: Any, q: Any, k: Any, seen: Any, buffer: Any, next_q: Any, next_k: Any) -> None:
    matmul_fetching(p, k, transposed(buffer, q), False, FULL, next_q, next_k)
    scale = LOG2_E / math.sqrt(q.shape[1])
    for t in range(0, len(q), LANES):
        top, summed = splat(-3e38), splat(0.0)
        for s in range(len(k)):
            score = if_less(0.0, load(seen, (s, t)), load(p, (s, t)), -3e38)
            top = if_less(top, score, score, top)
        for s in range(len(k)):
            weight = exp2_negative((load(p, (s, t)) - top) * scale)
            weight = if_less(0.0, load(seen, (s, t)), weight, 0.0)
            store(p, (s, t), weight)
            summed += weight
        share = 1 / if_less(summed, 1.0, 1.0, summed)  # It is at least 1 if there is any key.
        for s in range(len(k)):
            store(p, (s, t), load(p, (s, t)) * share)


@kernel
def _forward(part: int, start: int, stop: int, q: Any, k: Any, v: Any, seen: Any, y: Any) -> None:
    (_, L, H, P), S = q.shape, k.shape[1]
    p, buffer = matrix(S, L)[:, :L], matrix(P, L)
    for item in range(start, stop):
        m, h = divmod(item, H)
        next_q, next_k = _coming(q, item), _coming(k, item)
        _weights(p, q[m, :, h], k[m, :, h], seen[m % len(seen)], buffer, next_q, next_k)
        next_v, next_y = _coming(v, item), _coming(y, item)
        matmul_fetching(y[m, :, h], p.T, v[m, :, h], False, FULL, next_v, next_y)


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    seen: Any,
    dq: Any,
    dk: Any,
    dv: Any,
) -> None:
    (_, L, H, P), S = q.shape, k.shape[1]
    p, dp, buffer = matrix(S, L)[:, :L], matrix(S, L)[:, :L], matrix(P, L)
    scale = 1 / math.sqrt(P)
    for item in range(start, stop):
        m, h = divmod(item, H)
        queries, keys, dy = q[m, :, h], k[m, :, h], grad[m, :, h]
        _weights(p, queries, keys, seen[m % len(seen)], buffer, _coming(q, item), _coming(k, item))
        matmul_fetching(dv[m, :, h], p, dy, False, FULL, _coming(grad, item), _coming(dv, item))
        flipped = transposed(buffer, dy)
        matmul_fetching(dp, v[m, :, h], flipped, False, FULL, _coming(v, item), NOTHING)
        for t in range(0, L, LANES):
            mean = splat(0.0)
            for s in range(S):
                mean += load(p, (s, t)) * load(dp, (s, t))
            for s in range(S):
                store(dp, (s, t), load(p, (s, t)) * (load(dp, (s, t)) - mean) * scale)
        matmul_fetching(dk[m, :, h], dp, queries, False, FULL, _coming(dk, item), NOTHING)
        matmul_fetching(dq[m, :, h], dp.T, keys, False, FULL, _coming(dq, item), NOTHING)
