"""Tiles of rows that ignore where lines end, so that a tile is full at any line length.

A row is one step of one line. A tap that would reach into another line is masked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.common.triton_support import (
    BUSY_WARPS,
    block,
    cdiv,
    launch,
    load,
    partials,
    program,
    silu,
)
from td_core.ops.dispatch.trial import Shapes

# Backward recomputes the activation once per tap, so its work grows with the square of the taps.
MOST_TAPS = 8
WARPS = 4


def declines(shapes: Shapes) -> str | None:
    taps = shapes[1][1]
    return f"it takes up to {MOST_TAPS} taps, not {taps}" if taps > MOST_TAPS else None


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int = 0, y: Tensor | None = None
) -> Tensor:
    M, L, E = x.shape
    sizes = _sizes(weight, 1024, stride)
    y = x.new_empty(x.shape) if y is None else y
    programs = cdiv(M * L, sizes["ROWS"]) * cdiv(E, sizes["BE"])
    launch(_forward, programs, x, (x, weight, bias), y, M * L, L, **sizes)
    return y


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, stride: int = 0, dx: Tensor | None = None
) -> tuple[Tensor, ...]:
    (M, L, E), K = x.shape, weight.shape[1]
    sizes = _sizes(weight, 512 if K <= 4 else 256, stride)
    blocks = cdiv(E, sizes["BE"])
    workers = min(cdiv(M * L, sizes["ROWS"]), cdiv(BUSY_WARPS, WARPS * blocks))
    dx = torch.empty_like(x) if dx is None else dx
    sums = partials(x, workers, E, K), partials(x, workers, E)
    arguments = ((x, weight, bias), grad, dx, sums, M * L, L, workers)
    launch(_backward, workers * blocks, x, *arguments, **sizes)
    return dx, sums[0].sum(0), sums[1].sum(0)


def _sizes(weight: Tensor, tile: int, stride: int) -> dict[str, int]:
    E, K = weight.shape
    BE = block(E, 16, 64)
    return {"E": E, "K": K, "STRIDE": stride or E, "BE": BE, "ROWS": tile // BE, "num_warps": WARPS}


@triton.jit
def _parameters(inputs: tl.tuple, e: tl.tensor, E: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    """A tuple of the K taps, and the bias."""
    taps: tl.tuple = ()
    for k in tl.static_range(K):
        taps += (load(inputs[1] + e * K + k, e < E),)
    return taps, load(inputs[2] + e, e < E)


@triton.jit
def _shifted(
    tile: tl.tensor,
    live: tl.tensor,
    t: tl.tensor,
    L: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
) -> tl.tuple:
    """The tile ``FIRST``, ..., ``STOP - 1`` steps later, with zeros outside each row's own line."""
    tiles: tl.tuple = ()
    for shift in tl.static_range(FIRST, STOP):
        tiles += (load(tile + shift * STRIDE, live & (t + shift >= 0) & (t + shift < L)),)
    return tiles


@triton.jit
def _steps(first_row: tl.tensor, L: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Each row's step in its line, with the slow 64-bit division done once."""
    return ((first_row % L).to(tl.int32) + tl.arange(0, ROWS)[:, None]) % L


@triton.jit(do_not_specialize=["n_rows", "L"])
def _forward(
    inputs: tl.tuple,
    y: tl.tensor,
    n_rows: tl.tensor,
    L: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    first_row = program() // BLOCKS * ROWS
    rows = first_row + tl.arange(0, ROWS)[:, None]
    e = tl.program_id(0) % BLOCKS * BE + tl.arange(0, BE)[None, :]
    at, live = rows * E + e, (rows < n_rows) & (e < E)
    taps, total = _parameters(inputs, e, E, K)
    xs = _shifted(
        inputs[0] + rows * STRIDE + e, live, _steps(first_row, L, ROWS), L, STRIDE, 1 - K, 1
    )
    for k in tl.static_range(K):
        total = total + taps[k] * xs[k]
    tl.store(y + at, silu(total)[0], live)


@triton.jit(do_not_specialize=["n_rows", "L", "workers"])
def _backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    dx: tl.tensor,
    sums: tl.tuple,
    n_rows: tl.tensor,
    L: tl.tensor,
    workers: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """``sums`` get each worker's gradients of the taps and of the bias."""
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    worker = program() // BLOCKS
    e = tl.program_id(0) % BLOCKS * BE + tl.arange(0, BE)[None, :]
    taps, bias = _parameters(inputs, e, E, K)
    totals: tl.tuple = ()
    for _ in tl.static_range(K + 1):
        totals += (tl.zeros((ROWS, BE), tl.float32),)

    for first_row in range(worker * ROWS, n_rows, workers.to(tl.int64) * ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        at, live = rows * E + e, (rows < n_rows) & (e < E)
        t = _steps(tl.cast(first_row, tl.int64), L, ROWS)
        xs = _shifted(inputs[0] + rows * STRIDE + e, live, t, L, STRIDE, 1 - K, K)
        grads = _shifted(grad + at, live, t, L, E, 0, K)
        dx_tile = tl.zeros((ROWS, BE), tl.float32)
        for later in tl.static_range(K):
            total = bias
            for k in tl.static_range(K):
                total = total + taps[k] * xs[later + k]
            d_total = grads[later] * silu(total)[1]
            dx_tile += taps[K - 1 - later] * d_total
            if later == 0:
                updated: tl.tuple = ()
                for k in tl.static_range(K):
                    updated += (totals[k] + d_total * xs[k],)
                updated += (totals[K] + d_total,)
                totals = updated
        tl.store(dx + rows * STRIDE + e, dx_tile, live)

    for k in tl.static_range(K):
        tl.store(sums[0] + (worker * E + e) * K + k, tl.sum(totals[k], 0)[None, :], e < E)
    tl.store(sums[1] + worker * E + e, tl.sum(totals[K], 0)[None, :], e < E)
