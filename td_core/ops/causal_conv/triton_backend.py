"""Tiles of rows that ignore where lines end, so that a tile is full at any line length.

A row is one step of one line. A tap that would reach into another line is masked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.trial import Shapes
from td_core.ops.triton_common import BUSY_WARPS, block, cdiv, launch, load, partials, program, silu

# Backward recomputes the activation once per tap, so its work grows with the square of the taps.
MOST_TAPS = 8
WARPS = 4


def declines(shapes: Shapes) -> str | None:
    taps = shapes[1][1]
    return f"it takes up to {MOST_TAPS} taps, not {taps}" if taps > MOST_TAPS else None


def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    inputs = tuple(t.contiguous() for t in (x, weight, bias))
    M, L, E = x.shape
    sizes = _sizes(weight, 1024)
    y = x.new_empty(x.shape)
    programs = cdiv(M * L, sizes["ROWS"]) * cdiv(E, sizes["BE"])
    launch(_forward, programs, x, inputs, y, M * L, L, **sizes)
    return y


def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    inputs = tuple(t.contiguous() for t in (x, weight, bias))
    (M, L, E), K = x.shape, weight.shape[1]
    sizes = _sizes(weight, 512 if K <= 4 else 256)
    blocks = cdiv(E, sizes["BE"])
    workers = min(cdiv(M * L, sizes["ROWS"]), cdiv(BUSY_WARPS, WARPS * blocks))
    dx, sums = torch.empty_like(inputs[0]), partials(x, workers, K + 1, E)
    arguments = (inputs, grad.contiguous(), dx, sums, M * L, L, workers)
    launch(_backward, workers * blocks, x, *arguments, **sizes)
    total = sums.sum(0)
    return dx, total[:K].T.clone(memory_format=torch.contiguous_format), total[K].clone()


def _sizes(weight: Tensor, tile: int) -> dict[str, int]:
    E, K = weight.shape
    BE = block(E, 16, 64)
    return {"E": E, "K": K, "BE": BE, "ROWS": tile // BE, "num_warps": WARPS}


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
    E: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
) -> tl.tuple:
    """The tile ``FIRST``, ..., ``STOP - 1`` steps later, with zeros outside each row's own line."""
    tiles: tl.tuple = ()
    for shift in tl.static_range(FIRST, STOP):
        tiles += (load(tile + shift * E, live & (t + shift >= 0) & (t + shift < L)),)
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
    BE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    first_row = program() // BLOCKS * ROWS
    rows = first_row + tl.arange(0, ROWS)[:, None]
    e = tl.program_id(0) % BLOCKS * BE + tl.arange(0, BE)[None, :]
    at, live = rows * E + e, (rows < n_rows) & (e < E)
    taps, total = _parameters(inputs, e, E, K)
    xs = _shifted(inputs[0] + at, live, _steps(first_row, L, ROWS), L, E, 1 - K, 1)
    for k in tl.static_range(K):
        total = total + taps[k] * xs[k]
    tl.store(y + at, silu(total)[0], live)


@triton.jit(do_not_specialize=["n_rows", "L", "workers"])
def _backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    n_rows: tl.tensor,
    L: tl.tensor,
    workers: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    BE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """``sums`` (workers, K + 1, E) gets each worker's gradients of the taps and of the bias."""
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
        xs = _shifted(inputs[0] + at, live, t, L, E, 1 - K, K)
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
        tl.store(dx + at, dx_tile, live)

    for k in tl.static_range(K + 1):
        tl.store(sums + (worker * (K + 1) + k) * E + e, tl.sum(totals[k], 0)[None, :], e < E)
