"""An item of work is one row. Rows go a block at a time, which passes all stages while in cache."""

from typing import Any

import torch
from numba import boolean
from torch import Tensor

from td_core.ops.cpu.kernels import F2, F3, RANGE, kernel_for, n_parts, run
from td_core.ops.cpu.simd import LANES, add_to, load, store
from td_core.ops.cpu.simd_maths import gelu_with_slope, sigmoid
from td_core.ops.cpu.simd_matrices import FULL, matmul_fetching, rows_of, spaced

BLOCK = 64


def forward(
    keep: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
    glu: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    (N, K), rows = _sizes(x, weight, bias, glu), x.reshape(-1, x.shape[-1]).contiguous()
    parts = n_parts(len(rows), len(rows) * (N + K))
    y = x.new_empty(*x.shape[:-1], N // 2 if glu else N)
    out = y.view(len(rows), -1)
    # What the GLU reads: every row if backward will need them, or else a block per thread.
    halves = x.new_empty(len(rows) if keep else parts * BLOCK, N) if glu else out
    shift = x.new_empty(0, N) if bias is None else bias[None].contiguous()
    buffers = x.new_empty(parts, BLOCK * gelu, K)
    flags = gelu, glu, keep or not glu
    run(multiply, parts, len(rows), rows, spaced(weight.T), shift, halves, out, buffers, *flags)
    return y, [halves] if glu else []


def backward(
    grad: Tensor,
    kept: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
    glu: bool = False,
) -> tuple[Tensor, ...]:
    (N, K), rows = weight.shape, x.reshape(-1, x.shape[-1]).contiguous()
    grad = grad.reshape(len(rows), -1).contiguous()
    parts = n_parts(len(rows), len(rows) * (N + K))
    dx, dw = torch.empty_like(rows), x.new_zeros(parts, N, K)
    db = x.new_zeros(parts, 0 if bias is None else N)
    buffers = x.new_empty(parts, BLOCK * gelu, K), x.new_empty(parts, BLOCK * glu, N)
    inputs = grad, rows, spaced(weight), kept[0].contiguous() if glu else grad
    run(multiply_backward, parts, len(rows), *inputs, dx, dw, db, *buffers, gelu, glu)
    return dx.view(x.shape), dw.sum(0), *([] if bias is None else [db.sum(0)])


def _sizes(x: Tensor, weight: Tensor, bias: Tensor | None, glu: bool) -> tuple[int, int]:
    """The kernels check no bounds, so a misfit is refused here."""
    N, K = weight.shape
    if x.shape[-1] != K or (glu and N % 2) or (bias is not None and bias.shape != (N,)):
        raise RuntimeError(f"An input of shape {tuple(x.shape)} does not fit {N} x {K} weights.")
    return N, K


@kernel_for(*RANGE, F2, F2, F2, F2, F2, F3, boolean, boolean, boolean)
def multiply(
    part: int,
    start: int,
    stop: int,
    x: Any,
    w: Any,
    bias: Any,
    halves: Any,
    y: Any,
    buffers: Any,
    gelu: bool,
    glu: bool,
    every_row: bool,
) -> None:
    K, N, E = x.shape[1], halves.shape[1], y.shape[1]
    for first in range(start, stop, BLOCK):
        n = BLOCK if first + BLOCK < stop else stop - first
        at = first if every_row else part * BLOCK
        block, product = x[first : first + n], halves[at : at + n]
        if gelu:
            for i in range(n):
                for k in range(0, K, LANES):
                    store(buffers, (part, i, k), gelu_with_slope(load(block, (i, k)))[0])
            block = buffers[part][:n]
        for i in range(n * len(bias)):
            for e in range(0, N, LANES):
                store(product, (i, e), load(bias, (0, e)))
        next_x, next_y = rows_of(x, first + n, n), rows_of(halves, at + n * every_row, n)
        matmul_fetching(product, block, w, len(bias) > 0, FULL, next_x, next_y)
        for i in range(n if glu else 0):
            for e in range(0, E, LANES):
                gate = sigmoid(load(product, (i, E + e)))
                store(y, (first + i, e), load(product, (i, e)) * gate)


@kernel_for(*RANGE, F2, F2, F2, F2, F2, F3, F2, F3, F3, boolean, boolean)
def multiply_backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    x: Any,
    w: Any,
    halves: Any,
    dx: Any,
    dw: Any,
    db: Any,
    activated: Any,
    d_halves: Any,
    gelu: bool,
    glu: bool,
) -> None:
    K, E = x.shape[1], grad.shape[1]
    d_values = d_halves[part][:, :E]
    for first in range(start, stop, BLOCK):
        n = BLOCK if first + BLOCK < stop else stop - first
        block, dy, out = x[first : first + n], grad[first : first + n], dx[first : first + n]
        if glu:
            for i in range(n):
                for e in range(0, E, LANES):
                    gate = sigmoid(load(halves, (first + i, E + e)))
                    d_value = load(dy, (i, e)) * gate
                    store(d_values, (i, e), d_value)
                    d_gate = d_value * load(halves, (first + i, e)) * (1 - gate)
                    store(d_halves, (part, i, E + e), d_gate)
            dy = d_halves[part][:n]
        for i in range(n):
            for e in range(0, db.shape[1], LANES):
                add_to(db, (part, e), load(dy, (i, e)))
        next_x, next_dx = rows_of(x, first + n, n), rows_of(dx, first + n, n)
        matmul_fetching(out, dy, w, False, FULL, next_x, next_dx)
        if gelu:
            for i in range(n):
                for k in range(0, K, LANES):
                    value, slope = gelu_with_slope(load(block, (i, k)))
                    store(activated, (part, i, k), value)
                    store(out, (i, k), load(out, (i, k)) * slope)
            block = activated[part][:n]
        next_grad, next_halves = rows_of(grad, first + n, n), rows_of(halves, first + n, n * glu)
        matmul_fetching(dw[part], dy.T, block, True, FULL, next_grad, next_halves)
