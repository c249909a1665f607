"""``causal_conv``'s and ``selective_scan``'s kernels, with torch's products between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from td_core.ops.causal_conv import triton_backend as conv
from td_core.ops.common.triton_support import unwritten_like
from td_core.ops.dispatch.trial import Shapes
from td_core.ops.selective_scan import triton_backend as scan


def declines(shapes: Shapes) -> str | None:
    return conv.declines(shapes) or scan.declines(shapes[4:])


def kept(projected: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The convolution's output, the small projection, and the steps before their softplus."""
    small, E = parameters[2].shape
    return [projected.new_empty(*projected.shape[:2], width) for width in (E, small, E)]


def forward(projected: Tensor, *parameters: Tensor, kept: Sequence[Tensor]) -> Tensor:
    (taps, bias, *own, A, D), (x, small, delta) = parameters, kept
    x_weight, dt_weight, dt_bias = (t.to(projected.dtype) for t in own)
    conv.forward(projected[..., : len(D)], taps, bias, projected.shape[2], x)
    torch.mm(_rows(x), x_weight.T, out=_rows(small))
    torch.addmm(dt_bias, _rows(small)[:, : dt_weight.shape[1]], dt_weight.T, out=_rows(delta))
    return scan.forward(*_scan_inputs(projected, kept, A, D), strides=_strides(projected, small))


def backward(
    grad: Tensor, projected: Tensor, *parameters: Tensor, kept: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    (taps, bias, x_weight, dt_weight, _, A, D), (x, small, _) = parameters, kept
    E, R = dt_weight.shape
    d_projected = unwritten_like(projected, 2 * E)
    inputs, dz = _scan_inputs(projected, kept, A, D), d_projected[..., E : 2 * E]
    dx, d_delta, dA, dBC, dD, _ = scan.gradients(
        grad, *inputs, strides=_strides(projected, small), dz=dz
    )
    d_delta = _rows(d_delta)
    d_small = torch.cat([d_delta @ dt_weight.to(dx.dtype), _rows(dBC).to(dx.dtype)], 1)
    _rows(dx).addmm_(d_small, x_weight.to(dx.dtype))
    _, *d_conv = conv.backward(
        dx, projected[..., :E], taps, bias, projected.shape[2], d_projected[..., :E]
    )
    own = d_small.T @ _rows(x), d_delta.T @ _rows(small)[:, :R], d_delta.sum(0, dtype=torch.float32)
    return d_projected, *d_conv, *own, dA, dD


def _scan_inputs(
    projected: Tensor, kept: Sequence[Tensor], A: Tensor, D: Tensor
) -> tuple[Tensor, ...]:
    (x, small, delta), (E, N) = kept, A.shape
    return x, delta, A, small[..., -2 * N : -N], small[..., -N:], D, projected[..., E : 2 * E]


def _strides(projected: Tensor, small: Tensor) -> tuple[int, int]:
    return projected.shape[2], small.shape[2]


def _rows(t: Tensor) -> Tensor:
    return t.view(-1, t.shape[2])
