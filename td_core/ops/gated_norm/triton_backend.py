"""Tiles of whole rows of one group; backward recomputes the norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.trial import Shapes
from td_core.ops.triton_common import BUSY_WARPS, block, cdiv, launch, load, partials, program, silu

# A group's channels stay in one program's registers.
WIDEST_GROUP = 8192
TILE = 1024


def declines(shapes: Shapes) -> str | None:
    width = shapes[2][1]
    if width > WIDEST_GROUP:
        return f"it takes up to {WIDEST_GROUP} channels a group, not {width}"
    return None


def forward(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    inputs = tuple(t.contiguous() for t in (x, z, weight))
    sizes, n_rows = _sizes(weight), x.shape[0] * x.shape[1]
    y = x.new_empty(x.shape)
    launch(_forward, cdiv(n_rows, sizes["ROWS"]) * sizes["G"], x, inputs, y, n_rows, **sizes)
    return y


def backward(grad: Tensor, x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    inputs = tuple(t.contiguous() for t in (x, z, weight))
    sizes, n_rows = _sizes(weight), x.shape[0] * x.shape[1]
    workers = min(cdiv(n_rows, sizes["ROWS"]), cdiv(BUSY_WARPS, sizes["num_warps"] * sizes["G"]))
    dx, dz = torch.empty_like(inputs[0]), torch.empty_like(inputs[1])
    dweight = partials(x, workers, *weight.shape)
    arguments = (inputs, grad.contiguous(), (dx, dz, dweight), n_rows, workers)
    launch(_backward, workers * sizes["G"], x, *arguments, **sizes)
    return dx, dz, dweight.sum(0)


def _sizes(weight: Tensor) -> dict[str, int]:
    G, W = weight.shape
    BW = block(W)
    return {"G": G, "W": W, "BW": BW, "ROWS": cdiv(TILE, BW), "num_warps": block(BW // 256, 4, 16)}


@triton.jit
def _inverse_rms(x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / W + 1e-5)[:, None]


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    inputs: tl.tuple,
    y: tl.tensor,
    n_rows: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    BW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    x, z, weight = inputs
    group, w = program() % G, tl.arange(0, BW)[None, :]
    rows = program() // G * ROWS + tl.arange(0, ROWS)[:, None]
    at, live = (rows * G + group) * W + w, (rows < n_rows) & (w < W)
    gated = load(x + at, live) * silu(load(z + at, live))[0]
    tl.store(y + at, gated * _inverse_rms(gated, W) * load(weight + group * W + w, w < W), live)


@triton.jit(do_not_specialize=["n_rows", "workers"])
def _backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    n_rows: tl.tensor,
    workers: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    BW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    group, w = program() % G, tl.arange(0, BW)[None, :]
    weight = load(inputs[2] + group * W + w, w < W)
    dweight = tl.zeros((ROWS, BW), tl.float32)
    for first_row in range(program() // G * ROWS, n_rows, workers.to(tl.int64) * ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        at, live = (rows * G + group) * W + w, (rows < n_rows) & (w < W)
        x, dy = load(inputs[0] + at, live), load(grad + at, live)
        gate, slope = silu(load(inputs[1] + at, live))
        scale = _inverse_rms(x * gate, W)
        normed, dnormed = x * gate * scale, dy * weight
        dgated = scale * (dnormed - normed * tl.sum(dnormed * normed, 1)[:, None] / W)
        dweight += dy * normed
        tl.store(grads[0] + at, dgated * gate, live)
        tl.store(grads[1] + at, dgated * x * slope, live)
    tl.store(grads[2] + program() * W + w, tl.sum(dweight, 0)[None, :], w < W)
