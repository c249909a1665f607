"""Tiles of whole rows of one group, normalised once for all its heads."""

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
    turned,
)
from td_core.ops.dispatch.trial import Shapes

# A row's states stay in one program's registers.
MOST_STATES = 1024
TILE_PAIRS = 512
WARPS = 4


def declines(shapes: Shapes) -> str | None:
    states = shapes[1][0]
    return f"it takes up to {MOST_STATES} states, not {states}" if states > MOST_STATES else None


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, angle: Tensor, stride: int = 0, y: Tensor | None = None
) -> Tensor:
    inputs = x, weight, bias, angle
    sizes, n_rows = _sizes(x, angle, stride), x.shape[0] * x.shape[1]
    y = x.new_empty(*x.shape[:2], *bias.shape) if y is None else y
    launch(_forward, cdiv(n_rows, sizes["ROWS"]) * sizes["G"], x, inputs, y, n_rows, **sizes)
    return y


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    angle: Tensor,
    stride: int = 0,
    dx: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs = x, weight, bias, angle
    sizes, n_rows = _sizes(x, angle, stride), x.shape[0] * x.shape[1]
    G, H, N = sizes["G"], *bias.shape
    workers = min(cdiv(n_rows, sizes["ROWS"]), cdiv(BUSY_WARPS, WARPS * G))
    dx, dangle = torch.empty_like(x) if dx is None else dx, torch.empty_like(angle)
    dweight, dbias = partials(x, workers * G, N), partials(x, workers, H, N).zero_()
    arguments = (inputs, grad, (dx, dweight, dbias, dangle), n_rows, workers)
    launch(_backward, workers * G, x, *arguments, **sizes)
    return dx, dweight.sum(0), dbias.sum(0), dangle


def _sizes(x: Tensor, angle: Tensor, stride: int) -> dict[str, int]:
    (G, N), (H, S) = x.shape[2:], angle.shape[2:]
    ROWS = TILE_PAIRS // block(cdiv(N, 2))
    tile = {"BN": block(N, 2), "ROWS": ROWS, "num_warps": WARPS}
    return {"G": G, "N": N, "H": H, "S": S, "STRIDE": stride or G * N, **tile}


@triton.jit
def _turned(values: tl.tensor, angle: tl.tensor) -> tl.tensor:
    return turned(values, tl.cos(angle), tl.sin(angle))


@triton.jit
def _normed(x: tl.tensor, N: tl.constexpr) -> tl.tuple:
    scale = tl.rsqrt(tl.sum(x * x, 1) / N + 1e-5)[:, None]
    return x * scale, scale


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    inputs: tl.tuple,
    y: tl.tensor,
    n_rows: tl.tensor,
    G: tl.constexpr,
    N: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    BN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    x, weight, bias, angle = inputs
    group, n, s = tl.program_id(0) % G, tl.arange(0, BN)[None, :], tl.arange(0, BN // 2)[None, :]
    rows = program() // G * ROWS + tl.arange(0, ROWS)[:, None]
    live, turns = (rows < n_rows) & (n < N), (rows < n_rows) & (s < S)
    shared = _normed(load(x + rows * STRIDE + group * N + n, live), N)[0] * load(weight + n, n < N)
    for i in range(H // G):
        head = group * (H // G) + i
        phi = load(angle + (rows * H + head) * S + s, turns)
        plain = shared + load(bias + head * N + n, n < N)
        tl.store(y + (rows * H + head) * N + n, _turned(plain, phi), live)


@triton.jit(do_not_specialize=["n_rows", "workers"])
def _backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    n_rows: tl.tensor,
    workers: tl.tensor,
    G: tl.constexpr,
    N: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    BN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A worker adds to its own part of dbias, which starts at zero, tile after tile."""
    x, weights, bias, angle = inputs
    dx, dweights, dbias, dangle = grads
    group, n, s = tl.program_id(0) % G, tl.arange(0, BN)[None, :], tl.arange(0, BN // 2)[None, :]
    worker, weight = program() // G, load(weights + n, n < N)
    dweight = tl.zeros((ROWS, BN), tl.float32)
    for first_row in range(worker * ROWS, n_rows, workers.to(tl.int64) * ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        live, turns = (rows < n_rows) & (n < N), (rows < n_rows) & (s < S)
        normed, scale = _normed(load(x + rows * STRIDE + group * N + n, live), N)
        dshared = tl.zeros((ROWS, BN), tl.float32)
        for i in range(H // G):
            head = group * (H // G) + i
            phi = load(angle + (rows * H + head) * S + s, turns)
            dplain = _turned(load(grad + (rows * H + head) * N + n, live), -phi)
            plain = normed * weight + load(bias + head * N + n, n < N)
            even, odd = tl.split(tl.reshape(plain, (ROWS, BN // 2, 2)))
            deven, dodd = tl.split(tl.reshape(dplain, (ROWS, BN // 2, 2)))
            tl.store(dangle + (rows * H + head) * S + s, even * dodd - odd * deven, turns)
            dshared += dplain
            so_far = dbias + (worker * H + head) * N + n
            total = load(so_far, n < N) + tl.sum(dplain, 0)[None, :]
            tl.debug_barrier()  # Several threads may read the sum that one of them stores.
            tl.store(so_far, total, n < N)
        tl.debug_barrier()
        dweight += dshared * normed
        dnormed = dshared * weight
        along = tl.sum(dnormed * normed, 1)[:, None] / N
        tl.store(dx + rows * STRIDE + group * N + n, scale * (dnormed - normed * along), live)
    tl.store(dweights + program() * N + n, tl.sum(dweight, 0)[None, :], n < N)
