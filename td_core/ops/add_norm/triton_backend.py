"""Tiles of whole cells. A kernel is compiled for just the tensors that it is given."""

import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.add_norm.reference import Inputs
from td_core.ops.common.triton_support import (
    BUSY_WARPS,
    block,
    cdiv,
    launch,
    load,
    partials,
    program,
)

TILE = 1024


def forward(inputs: Inputs, total: Tensor | None, lines: Tensor | None, eps: float) -> None:
    cells = inputs.x if total is None else total
    assert cells is not None
    sizes = _sizes(cells)
    programs = cdiv(len(cells), sizes["ROWS"])
    launch(_forward, programs, cells, *inputs, total, lines, len(cells), eps, **sizes)


def backward(
    saved: Inputs,
    d_total: Tensor | None,
    d_lines: Tensor | None,
    dx: Tensor | None,
    dy: Tensor | None,
    eps: float,
) -> Tensor | None:
    cells = d_total if dx is None else dx
    assert cells is not None
    sizes = _sizes(cells)
    workers = min(cdiv(len(cells), sizes["ROWS"]), cdiv(BUSY_WARPS, sizes["num_warps"]))
    own = None if dx is None else partials(cells, workers, 2, sizes["H"])
    tensors = (saved.x, saved.weight, *saved[4:], d_total, d_lines, dx, dy, own)
    launch(_backward, workers, cells, *tensors, len(cells), workers, eps, **sizes)
    return None if own is None else own.sum(0)


def _sizes(cells: Tensor) -> dict[str, int]:
    H = cells.shape[1]
    BH = block(H)
    return {"H": H, "BH": BH, "ROWS": cdiv(TILE, BH), "num_warps": block(BH // 256, 4, 16)}


@triton.jit
def _slots(slots: tl.tensor, cells: tl.tensor, exists: tl.tensor) -> tl.tensor:
    found = cells
    if slots is not None:
        found = tl.load(slots + cells, exists, 0)
    return found


@triton.jit
def _present(mask: tl.tensor, cells: tl.tensor, exists: tl.tensor) -> tl.tensor:
    present = exists
    if mask is not None:
        present = tl.load(mask + cells, exists, 0) != 0
    return present


@triton.jit
def _normed(x: tl.tensor, live: tl.tensor, eps: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """The normalised rows of ``x``, which is zero where it is not ``live``, and their scales."""
    centred = tl.where(live, x - tl.sum(x, 1)[:, None] / H, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / H + eps)[:, None]
    return tl.where(live, centred * scale, 0.0), scale


@triton.jit(do_not_specialize=["n_cells"])
def _forward(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    y_slots: tl.tensor,
    slots: tl.tensor,
    total: tl.tensor,
    lines: tl.tensor,
    n_cells: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    BH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    cells, h = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BH)[None, :]
    exists = cells < n_cells
    inside, live = exists & (h < H), _present(mask, cells, exists) & (h < H)
    value = tl.zeros((ROWS, BH), tl.float32)
    if x is not None:
        value = load(x + cells * H + h, inside)
    if y is not None:
        value += load(y + _slots(y_slots, cells, exists) * H + h, live)
        stored = value.to(total.dtype.element_ty)
        tl.store(total + cells * H + h, stored, inside)
        value = stored.to(tl.float32)  # Backward sees the stored sum.
    if lines is not None:
        normed = _normed(value, live, eps, H)[0] * load(weight + h, h < H) + load(bias + h, h < H)
        tl.store(lines + _slots(slots, cells, exists) * H + h, tl.where(live, normed, 0.0), inside)


@triton.jit(do_not_specialize=["n_cells", "workers"])
def _backward(
    x: tl.tensor,
    weight: tl.tensor,
    mask: tl.tensor,
    y_slots: tl.tensor,
    slots: tl.tensor,
    d_total: tl.tensor,
    d_lines: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    own: tl.tensor,
    n_cells: tl.tensor,
    workers: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    BH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """``own`` (workers, 2, H) gets each worker's gradients of the weight and of the bias."""
    h = tl.arange(0, BH)[None, :]
    dweight, dbias = tl.zeros((ROWS, BH), tl.float32), tl.zeros((ROWS, BH), tl.float32)
    for first in range(program() * ROWS, n_cells, workers.to(tl.int64) * ROWS):
        cells = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        exists = cells < n_cells
        inside, live = exists & (h < H), _present(mask, cells, exists) & (h < H)
        value = tl.zeros((ROWS, BH), tl.float32)
        if d_total is not None:
            value = load(d_total + cells * H + h, inside)
        if d_lines is not None:
            normed, scale = _normed(load(x + cells * H + h, live), live, eps, H)
            grad = load(d_lines + _slots(slots, cells, exists) * H + h, live)
            dweight += grad * normed
            dbias += grad
            grad *= load(weight + h, h < H)
            shift = tl.sum(grad, 1)[:, None] + normed * tl.sum(grad * normed, 1)[:, None]
            value += tl.where(live, (grad - shift / H) * scale, 0.0)
            tl.store(dx + cells * H + h, value, inside)
        if dy is not None:
            at = _slots(y_slots, cells, exists) * H + h
            tl.store(dy + at, tl.where(live, value, 0.0), inside)
    if own is not None:
        tl.store(own + program() * 2 * H + h, tl.sum(dweight, 0)[None, :], h < H)
        tl.store(own + (program() * 2 + 1) * H + h, tl.sum(dbias, 0)[None, :], h < H)
