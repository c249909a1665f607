"""``causal_conv``'s, ``ssd``'s and ``gated_norm``'s kernels, and one for the step sizes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.causal_conv import triton_backend as conv
from td_core.ops.common.triton_support import (
    BUSY_WARPS,
    block,
    cdiv,
    launch,
    load,
    partials,
    program,
    sigmoid,
    softplus,
    unwritten_like,
)
from td_core.ops.dispatch.trial import Shapes
from td_core.ops.gated_norm import triton_backend as norm
from td_core.ops.ssd import triton_backend as ssd

TILE = 1024
WARPS = 4

declines_device = ssd.declines_device


def declines(shapes: Shapes) -> str | None:
    return conv.declines(shapes) or norm.declines(shapes[4:])


def kept(projected: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The convolution's output, the scan's, and the scan's a and Δ."""
    (taps, *_, D, gain), lines = parameters, projected.shape[:2]
    xBC, y = projected.new_empty(*lines, len(taps)), projected.new_empty(*lines, *gain.shape)
    return [xBC, y, *(partials(projected, *lines, len(D)) for _ in range(2))]


def forward(projected: Tensor, *parameters: Tensor, kept: Sequence[Tensor]) -> Tensor:
    (taps, bias, dt_bias, A_log, D, gain), (xBC, y, a, dt) = parameters, kept
    (z, raw, delta), stride = _slices(projected, parameters), projected.shape[2]
    conv.forward(raw, taps, bias, stride, xBC)
    sizes, n_rows = _sizes(a, stride), a.shape[0] * a.shape[1]
    programs = cdiv(n_rows, sizes["ROWS"])
    launch(_steps, programs, a, (delta, dt_bias, A_log), a, dt, n_rows, **sizes)
    x, B, C = _split(xBC, gain, len(D))
    ssd.forward(x, a, dt, dt, B, C, D, strides=(len(taps),) * 2, y=y)
    return norm.forward(y, z, gain, stride).flatten(2)


def backward(
    grad: Tensor, projected: Tensor, *parameters: Tensor, kept: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    (taps, bias, dt_bias, A_log, D, gain), (xBC, y, a, dt) = parameters, kept
    (z, raw, delta), stride = _slices(projected, parameters), projected.shape[2]
    d_projected = unwritten_like(projected, gain.numel() + len(taps) + len(D))
    (dz, d_raw, d_delta), d_xBC = _slices(d_projected, parameters), torch.empty_like(xBC)
    dy, _, d_gain = norm.backward(grad, y, z, gain, stride, dz)
    (x, B, C), into = _split(xBC, gain, len(D)), _split(d_xBC, gain, len(D))
    _, *d_gates, _, _, dD = ssd.backward(
        dy, x, a, dt, dt, B, C, D, strides=(len(taps),) * 2, into=into
    )
    _, *d_conv = conv.backward(d_xBC, raw, taps, bias, stride, d_raw)

    sizes, n_rows = _sizes(a, stride), a.shape[0] * a.shape[1]
    workers = min(cdiv(n_rows, sizes["ROWS"]), BUSY_WARPS // WARPS)
    sums = partials(a, workers, len(D)), partials(a, workers, len(D))
    arguments = (delta, dt_bias, A_log), tuple(d_gates), d_delta, sums, n_rows, workers
    launch(_steps_backward, workers, a, *arguments, **sizes)
    return d_projected, *d_conv, sums[0].sum(0), sums[1].sum(0), dD, d_gain


def _slices(projected: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    taps, *_, D, gain = parameters
    sizes = [gain.numel(), len(taps), len(D)]
    return projected[..., : sum(sizes)].split(sizes, -1)


def _split(xBC: Tensor, gain: Tensor, H: int) -> tuple[Tensor, Tensor, Tensor]:
    E, G = gain.numel(), len(gain)
    x, B, C = xBC.tensor_split([E, (E + xBC.shape[2]) // 2], -1)
    return x.unflatten(-1, (H, -1)), B.unflatten(-1, (G, -1)), C.unflatten(-1, (G, -1))


def _sizes(a: Tensor, stride: int) -> dict[str, int]:
    BH = block(a.shape[2])
    return {"H": a.shape[2], "STRIDE": stride, "BH": BH, "ROWS": cdiv(TILE, BH), "num_warps": WARPS}


@triton.jit(do_not_specialize=["n_rows"])
def _steps(
    inputs: tl.tuple,
    a: tl.tensor,
    dt: tl.tensor,
    n_rows: tl.tensor,
    H: tl.constexpr,
    STRIDE: tl.constexpr,
    BH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, h = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BH)[None, :]
    live = (rows < n_rows) & (h < H)
    steps = softplus(load(inputs[0] + rows * STRIDE + h, live) + load(inputs[1] + h, h < H))
    tl.store(dt + rows * H + h, steps, live)
    tl.store(a + rows * H + h, -tl.exp(load(inputs[2] + h, h < H)) * steps, live)


@triton.jit(do_not_specialize=["n_rows", "workers"])
def _steps_backward(
    inputs: tl.tuple,
    grads: tl.tuple,
    d_delta: tl.tensor,
    sums: tl.tuple,
    n_rows: tl.tensor,
    workers: tl.tensor,
    H: tl.constexpr,
    STRIDE: tl.constexpr,
    BH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """``grads`` are those of the scan's a, weight and own. ``sums`` get dt_bias's and A_log's."""
    h = tl.arange(0, BH)[None, :]
    bias, A = load(inputs[1] + h, h < H), -tl.exp(load(inputs[2] + h, h < H))
    d_bias, dA_log = tl.zeros((ROWS, BH), tl.float32), tl.zeros((ROWS, BH), tl.float32)
    for first_row in range(program() * ROWS, n_rows, workers.to(tl.int64) * ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        at, live = rows * H + h, (rows < n_rows) & (h < H)
        delta, through_a = (
            load(inputs[0] + rows * STRIDE + h, live) + bias,
            load(grads[0] + at, live) * A,
        )
        found = (through_a + load(grads[1] + at, live) + load(grads[2] + at, live)) * sigmoid(delta)
        tl.store(d_delta + rows * STRIDE + h, found, live)
        d_bias += found
        dA_log += through_a * softplus(delta)
    tl.store(sums[0] + program() * H + h, tl.sum(d_bias, 0)[None, :], h < H)
    tl.store(sums[1] + program() * H + h, tl.sum(dA_log, 0)[None, :], h < H)
