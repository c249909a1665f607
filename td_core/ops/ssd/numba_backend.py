"""The chunked scan with each chunk's matrices in cache. An item of work is one group of a line.

In a chunk, ``decay[t, s] = exp(Σ_{s<r≤t} a_r)`` and ``y = ((C Bᵀ) ∘ decay ∘ weights + D I) x``.
Between chunks each head has a state ``h``, stored as (N, P).
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F1,
    F2,
    F4,
    RANGE,
    floats,
    helper,
    kernel_for,
    matrix,
    n_parts,
    run,
    scratch,
    stage,
)
from td_core.ops.cpu.simd import LANES, if_less, lane_numbers, load, splat, store, total, view
from td_core.ops.cpu.simd_matrices import (
    FULL,
    LEFT_IS_LOWER,
    LEFT_IS_UPPER,
    LOWER_IS_WANTED,
    matmul,
    row_dot,
    scale_rows,
    transposed,
)
from td_core.ops.ssd.torch_backend import LONGEST_CHUNK

# A decay below this is zero: further products would be subnormal, and slow.
NEGLIGIBLE = 1e-30


def forward(*inputs: Tensor) -> Tensor:
    arrays, parts, n_items = _prepare(*inputs)
    y = torch.empty_like(arrays[0])
    run(scan, parts, n_items, *arrays, y)
    return y


def backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    arrays, parts, n_items = _prepare(*inputs)
    x, gates, B, C, D = arrays
    dx, d_gates, dB, dC = (torch.empty_like(t) for t in (x, gates, B, C))
    dD = D.new_zeros(parts, len(D))
    run(scan_backward, parts, n_items, *floats(grad), *arrays, dx, d_gates, dB, dC, dD)
    by_gate = (d.clone(memory_format=torch.contiguous_format) for d in d_gates.permute(2, 0, 3, 1))
    return dx, *by_gate, dB, dC, dD.sum(0)


def _prepare(
    x: Tensor, a: Tensor, weight: Tensor, own: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> tuple[list[Tensor], int, int]:
    """The kernels' inputs, with ``exp(a)``, ``weight`` and ``own`` as (M, H, 3, L); the work."""
    gates = torch.stack([t.float().mT for t in (a.float().exp(), weight, own)], 2)
    n_items = len(x) * B.shape[2]
    return floats(x, gates, B, C, D), n_parts(n_items, x.numel() + B.numel()), n_items


@helper
def as_gates(by_head: Any, M: int, L: int) -> Any:
    """Three rows for each head, along the steps of all lines, as the kernels' (M, H, 3, L)."""
    row = by_head.strides[0]
    return view(by_head, 0, (M, len(by_head) // 3, 3, L), (4 * L, 3 * row, row, 4))


@helper
def _chunking(L: int) -> tuple[int, int]:
    n = -(-L // LONGEST_CHUNK)
    return n, -(-L // n)


@helper
def _by_side(s: Any, t: int, before: Any, same: Any) -> Any:
    """Per column ``s``: ``before`` if ``s < t``, ``same`` if ``s == t``, else zero."""
    return if_less(s, t, before, if_less(t, s, 0.0, same))


@stage(F2, F2, F2, F2, numba.float32)
def _mixing(mix: Any, decay: Any, scores: Any, gates: Any, D: float) -> None:
    """Fill one head's ``decay`` and the matrix ``mix`` that turns x into y."""
    size = gates.shape[1]
    for c in range(0, size, LANES):
        s, weight, d = lane_numbers(c), load(gates, (1, c)), splat(0.0)
        for t in range(c, size):
            d = _by_side(s, t, d * gates[0, t], 1.0)
            d = if_less(d, NEGLIGIBLE, 0.0, d)
            store(decay, (t, c), d)
            score = load(scores, (t, c))
            store(mix, (t, c), _by_side(s, t, score * d * weight, score * gates[2, t] + D))


@stage(F2, F2)
def _edges(edges: Any, gates: Any) -> None:
    """Per step: the decay from the chunk's start, the decay to its end, and that times weight."""
    size = gates.shape[1]
    forward = backward = np.float32(1)
    for t in range(size):
        forward = forward * gates[0, t] if forward > NEGLIGIBLE else np.float32(0)
        edges[0, t] = forward
        s = size - 1 - t
        edges[1, s], edges[2, s] = backward, backward * gates[1, s]
        backward = backward * gates[0, s] if backward > NEGLIGIBLE else np.float32(0)


@stage(F2, F2, numba.float32)
def _scale(out: Any, a: Any, factor: float) -> None:
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), load(a, (i, c)) * factor)


@stage(F2, F2, F2, F2, F2, F2)
def _next_state(after: Any, before: Any, x: Any, B: Any, edges: Any, buffer: Any) -> None:
    _scale(after, before, edges[0, len(x) - 1])
    scale_rows(buffer, x, edges[2], False)
    matmul(after, B.T, buffer, True, FULL)


@kernel_for(*RANGE, F4, F4, F4, F4, F1, F4)
def scan(
    part: int, start: int, stop: int, x: Any, gates: Any, B: Any, C: Any, D: Any, y: Any
) -> None:
    (_, L, H, P), (G, N) = x.shape, B.shape[2:]
    n_chunks, size = _chunking(L)
    all_scores, all_mix, decay = matrix(size, size), matrix(size, size), matrix(size, size)
    flipped, rows, edges = matrix(N, size), matrix(size, P), matrix(3, size)
    states = scratch(H // G * N * P if n_chunks > 1 else 0).reshape(-1, N, P)
    for item in range(start, stop):
        m, g = item // G, item % G
        states[:] = 0
        for t0 in range(0, L, size):
            t1 = min(t0 + size, L)
            n = t1 - t0
            b, c, scores, mix = B[m, t0:t1, g], C[m, t0:t1, g], all_scores[:n, :n], all_mix[:n, :n]
            matmul(scores, c, transposed(flipped, b), False, LOWER_IS_WANTED)
            for i in range(H // G):
                h = g * (H // G) + i
                gate, values, out = gates[m, h, :, t0:t1], x[m, t0:t1, h], y[m, t0:t1, h]
                _mixing(mix, decay, scores, gate, D[h])
                matmul(out, mix, values, False, LEFT_IS_LOWER)
                if n_chunks > 1:
                    _edges(edges, gate)
                if t0 > 0:
                    matmul(rows[:n, :P], c, states[i], False, FULL)
                    scale_rows(out, rows[:n, :P], edges[0], True)
                if t1 < L:
                    _next_state(states[i], states[i], values, b, edges, rows[:n, :P])


@stage(F2, F2, F2, F2, F2, F2, numba.boolean)
def _mixing_backward(
    d_gates: Any, d_scores: Any, d_mix: Any, decay: Any, scores: Any, gates: Any, add: bool
) -> Any:
    """From the gradient of ``mix``: those of ``a``, ``weight``, ``own``, the scores, and ``D``."""
    size = gates.shape[1]
    dD = np.float32(0)
    for t in range(size):
        d_gates[0, t], d_gates[2, t] = 0, d_mix[t, t] * scores[t, t]
        dD += d_mix[t, t]
    for c in range(0, size, LANES):
        s, weight, later = lane_numbers(c), load(gates, (1, c)), splat(0.0)
        for t in range(size - 1, c - 1, -1):
            d = load(d_mix, (t, c))
            decayed = d * load(decay, (t, c))
            own = _by_side(s, t, decayed * weight, d * gates[2, t])
            store(d_scores, (t, c), own + load(d_scores, (t, c)) if add else own)
            # a_t is in every entry from row t down whose column is before t.
            later += if_less(s, t, decayed * load(scores, (t, c)), 0.0)
            d_gates[0, t] += total(if_less(s, t, later * weight, 0.0))
        store(d_gates, (1, c), later)
    return dD


@kernel_for(*RANGE, F4, F4, F4, F4, F4, F1, F4, F4, F4, F4, F2)
def scan_backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    x: Any,
    gates: Any,
    B: Any,
    C: Any,
    D: Any,
    dx: Any,
    d_gates: Any,
    dB: Any,
    dC: Any,
    dD: Any,
) -> None:
    (_, L, H, P), (G, N) = x.shape, B.shape[2:]
    n_chunks, size = _chunking(L)
    heads = H // G
    squares = (matrix(size, size), matrix(size, size), matrix(size, size), matrix(size, size))
    decay, edges = matrix(size, size), matrix(3, size)
    flipped, rows, wide = matrix(max(N, P), max(N, size)), matrix(size, P), matrix(size, N)
    # The state before each chunk, and last the gradient of the state.
    states = scratch((n_chunks + 1) * heads * N * P * (n_chunks > 1)).reshape(-1, heads, N, P)
    for item in range(start, stop):
        m, g = item // G, item % G
        for k in range(n_chunks - 1):
            chunk = slice(k * size, (k + 1) * size)
            for i in range(heads):
                _edges(edges, gates[m, g * heads + i, :, chunk])
                values, b = x[m, chunk, g * heads + i], B[m, chunk, g]
                _next_state(states[k + 1, i], states[k, i], values, b, edges, rows[:, :P])
                states[-1, i] = 0

        for k in range(n_chunks - 1, -1, -1):
            chunk = slice(k * size, min((k + 1) * size, L))
            b, c, db, dc = B[m, chunk, g], C[m, chunk, g], dB[m, chunk, g], dC[m, chunk, g]
            n = len(b)
            scores, mix = squares[0][:n, :n], squares[1][:n, :n]
            d_scores, d_mix = squares[2][:n, :n], squares[3][:n, :n]
            matmul(scores, c, transposed(flipped, b), False, LOWER_IS_WANTED)
            for h in range(g * heads, (g + 1) * heads):
                gate, dy = gates[m, h, :, chunk], grad[m, chunk, h]
                _mixing(mix, decay, scores, gate, D[h])
                matmul(dx[m, chunk, h], mix.T, dy, False, LEFT_IS_UPPER)
                matmul(d_mix, dy, transposed(flipped, x[m, chunk, h]), False, LOWER_IS_WANTED)
                dD[part, h] += _mixing_backward(
                    d_gates[m, h, :, chunk], d_scores, d_mix, decay, scores, gate, h > g * heads
                )
            matmul(dc, d_scores, b, False, LEFT_IS_LOWER)
            matmul(db, d_scores.T, c, False, LEFT_IS_UPPER)

            for i in range(heads if n_chunks > 1 else 0):
                h = g * heads + i
                gate, d_gate = gates[m, h, :, chunk], d_gates[m, h, :, chunk]
                values, state, d_state = x[m, chunk, h], states[k, i], states[-1, i]
                narrow = rows[:n, :P]
                _edges(edges, gate)
                # Through the state that this chunk leaves.
                matmul(narrow, b, d_state, False, FULL)
                scale_rows(dx[m, chunk, h], narrow, edges[2], True)
                running = np.float32(0)
                for j in range(N):
                    running += edges[0, n - 1] * row_dot(state, d_state, j)
                for t in range(n):
                    d_gate[0, t] += running
                    d_weight = edges[1, t] * row_dot(narrow, values, t)
                    d_gate[1, t] += d_weight
                    running += d_weight * gate[1, t]
                scale_rows(narrow, values, edges[2], False)
                matmul(db, narrow, transposed(flipped, d_state), True, FULL)
                _scale(d_state, d_state, edges[0, n - 1])
                # Through the state that it reads.
                matmul(wide[:n, :N], grad[m, chunk, h], transposed(flipped, state), False, FULL)
                scale_rows(dc, wide[:n, :N], edges[0], True)
                running = np.float32(0)
                for t in range(n - 1, -1, -1):
                    running += edges[0, t] * row_dot(c, wide[:n, :N], t)
                    d_gate[0, t] += running
                scale_rows(narrow, grad[m, chunk, h], edges[0], False)
                matmul(d_state, c.T, narrow, True, FULL)
