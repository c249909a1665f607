"""Tiles of whole rows of one group; backward recomputes the norm. With no weight, it only gates."""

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

# A group's channels stay in one program's registers.
WIDEST_GROUP = 8192
TILE = 1024


def declines(shapes: Shapes) -> str | None:
    width = shapes[2][1]
    if width > WIDEST_GROUP:
        return f"it takes up to {WIDEST_GROUP} channels a group, not {width}"
    return None


def forward(x: Tensor, z: Tensor, weight: Tensor | None, stride: int = 0) -> Tensor:
    """``stride`` is that of ``z``."""
    sizes, n_rows = _sizes(x, stride), x.shape[0] * x.shape[1]
    y, programs = x.new_empty(x.shape), cdiv(n_rows, sizes["ROWS"]) * sizes["G"]
    launch(_forward, programs, x, x, z, weight, y, n_rows, **sizes)
    return y


def backward(
    grad: Tensor,
    x: Tensor,
    z: Tensor,
    weight: Tensor | None,
    stride: int = 0,
    dz: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sizes, n_rows = _sizes(x, stride), x.shape[0] * x.shape[1]
    workers = min(cdiv(n_rows, sizes["ROWS"]), cdiv(BUSY_WARPS, sizes["num_warps"] * sizes["G"]))
    dx, dz = torch.empty_like(x), torch.empty_like(z) if dz is None else dz
    dweight = None if weight is None else partials(x, workers, *weight.shape)
    arguments = (x, z, weight, grad, dx, dz, dweight, n_rows, workers)
    launch(_backward, workers * sizes["G"], x, *arguments, **sizes)
    return (dx, dz) if dweight is None else (dx, dz, dweight.sum(0))


def _sizes(x: Tensor, stride: int) -> dict[str, int]:
    G, W = x.shape[2:]
    BW = block(W)
    tile = {"BW": BW, "ROWS": cdiv(TILE, BW), "num_warps": block(BW // 256, 4, 16)}
    return {"G": G, "W": W, "STRIDE": stride or G * W, **tile}


@triton.jit
def _inverse_rms(x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / W + 1e-5)[:, None]


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    n_rows: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    STRIDE: tl.constexpr,
    BW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    group, w = program() % G, tl.arange(0, BW)[None, :]
    rows = program() // G * ROWS + tl.arange(0, ROWS)[:, None]
    at, live = (rows * G + group) * W + w, (rows < n_rows) & (w < W)
    gated = load(x + at, live) * silu(load(z + rows * STRIDE + group * W + w, live))[0]
    if weight is not None:
        gated = gated * _inverse_rms(gated, W) * load(weight + group * W + w, w < W)
    tl.store(y + at, gated, live)


@triton.jit(do_not_specialize=["n_rows", "workers"])
def _backward(
    xs: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    dx: tl.tensor,
    dz: tl.tensor,
    dweights: tl.tensor,
    n_rows: tl.tensor,
    workers: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    STRIDE: tl.constexpr,
    BW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    group, w = program() % G, tl.arange(0, BW)[None, :]
    dweight = tl.zeros((ROWS, BW), tl.float32)
    if weight is not None:
        gain = load(weight + group * W + w, w < W)
    for first_row in range(program() // G * ROWS, n_rows, workers.to(tl.int64) * ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        at, live = (rows * G + group) * W + w, (rows < n_rows) & (w < W)
        x, dgated = load(xs + at, live), load(grad + at, live)
        gate, slope = silu(load(z + rows * STRIDE + group * W + w, live))
        if weight is not None:
            scale = _inverse_rms(x * gate, W)
            normed, dnormed = x * gate * scale, dgated * gain
            dweight += dgated * normed
            dgated = scale * (dnormed - normed * tl.sum(dnormed * normed, 1)[:, None] / W)
        tl.store(dx + at, dgated * gate, live)
        tl.store(dz + rows * STRIDE + group * W + w, dgated * x * slope, live)
    if weight is not None:
        tl.store(dweights + program() * W + w, tl.sum(dweight, 0)[None, :], w < W)
