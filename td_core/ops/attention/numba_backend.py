"""Attention on short lines, with the weights in cache. An item of work is one head of a line.

``q`` is (M, L, H, P); ``k`` and ``v`` are (M, S, H, P); ``seen`` is (M or 1, S, L). Weights are
held as (S, L), so that the softmax runs down columns and a vector holds 16 queries.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F3,
    F4,
    RANGE,
    floats,
    helper,
    kernel_for,
    matrix,
    n_parts,
    run,
)
from td_core.ops.cpu.simd import LANES, if_less, load, load_whole, splat, store_whole
from td_core.ops.cpu.simd_maths import LOG2_E, exp2_negative
from td_core.ops.cpu.simd_matrices import FULL, matmul, transposed
from td_core.ops.dispatch.trial import Shapes

LONGEST_LINE = 128


def declines(shapes: Shapes) -> str | None:
    if max(shapes[0][2], shapes[1][2]) > LONGEST_LINE:
        return f"torch's kernel is faster on lines of more than {LONGEST_LINE} steps"
    return None


def forward(*inputs: Tensor) -> Tensor:
    q, *rest = floats(*inputs)
    y, n_items = torch.empty_like(q), len(q) * q.shape[2]
    run(attend, n_parts(n_items, q.numel()), n_items, q, *rest, y)
    return y


def backward(grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    grad, *arrays = floats(grad, *inputs)
    grads, n_items = [torch.empty_like(t) for t in arrays[:3]], len(grad) * grad.shape[2]
    run(attend_backward, n_parts(n_items, grad.numel()), n_items, grad, *arrays, grad[:0], *grads)
    return grads


@helper
def _weights(p: Any, q: Any, k: Any, seen: Any, buffer: Any) -> None:
    matmul(p, k, transposed(buffer, q), False, FULL)
    scale = np.float32(LOG2_E) / math.sqrt(np.float32(q.shape[1]))
    for t in range(0, len(q), LANES):
        top, summed = splat(-3e38), splat(0.0)
        for s in range(len(k)):
            score = if_less(0.0, load(seen, (s, t)), load_whole(p, (s, t)), -3e38)
            top = if_less(top, score, score, top)
        for s in range(len(k)):
            weight = exp2_negative((load_whole(p, (s, t)) - top) * scale)
            weight = if_less(0.0, load(seen, (s, t)), weight, 0.0)
            store_whole(p, (s, t), weight)
            summed += weight
        share = 1 / if_less(summed, 1.0, 1.0, summed)  # It is at least 1 if there is any key.
        for s in range(len(k)):
            store_whole(p, (s, t), load_whole(p, (s, t)) * share)


@kernel_for(*RANGE, F4, F4, F4, F3, F4)
def attend(part: int, start: int, stop: int, q: Any, k: Any, v: Any, seen: Any, y: Any) -> None:
    (_, L, H, P), S = q.shape, k.shape[1]
    p, buffer = matrix(S, L)[:, :L], matrix(P, L)
    for m in range(start // H, -(-stop // H)):
        own = seen[m if len(seen) > 1 else 0]
        for h in range(max(start - m * H, 0), min(stop - m * H, H)):
            _weights(p, q[m, :, h], k[m, :, h], own, buffer)
            matmul(y[m, :, h], p.T, v[m, :, h], False, FULL)


@kernel_for(*RANGE, F4, F4, F4, F4, F3, F4, F4, F4, F4)
def attend_backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    seen: Any,
    y: Any,
    dq: Any,
    dk: Any,
    dv: Any,
) -> None:
    """It also writes the output again, unless ``y`` is empty."""
    (_, L, H, P), S = q.shape, k.shape[1]
    p, dp, buffer = matrix(S, L)[:, :L], matrix(S, L)[:, :L], matrix(P, L)
    scale = 1 / math.sqrt(P)
    for m in range(start // H, -(-stop // H)):
        own = seen[m if len(seen) > 1 else 0]
        for h in range(max(start - m * H, 0), min(stop - m * H, H)):
            queries, keys, values, dy = q[m, :, h], k[m, :, h], v[m, :, h], grad[m, :, h]
            _weights(p, queries, keys, own, buffer)
            if len(y):
                matmul(y[m, :, h], p.T, values, False, FULL)
            matmul(dv[m, :, h], p, dy, False, FULL)
            matmul(dp, values, transposed(buffer, dy), False, FULL)
            for t in range(0, L, LANES):
                mean = splat(0.0)
                for s in range(S):
                    mean += load_whole(p, (s, t)) * load_whole(dp, (s, t))
                for s in range(S):
                    d_score = load_whole(p, (s, t)) * (load_whole(dp, (s, t)) - mean) * scale
                    store_whole(dp, (s, t), d_score)
            matmul(dk[m, :, h], dp, queries, False, FULL)
            matmul(dq[m, :, h], dp.T, keys, False, FULL)
