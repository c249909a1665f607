"""``norm_rotate``'s, ``ssd``'s and ``gated_norm``'s kernels, after ``triton_gates``'s."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from td_core.ops.common.triton_support import partials, unwritten_like
from td_core.ops.dispatch.trial import Shapes
from td_core.ops.gated_norm import triton_backend as gate
from td_core.ops.mamba3_inner import triton_gates as gates
from td_core.ops.norm_rotate import triton_backend as rotate
from td_core.ops.ssd import triton_backend as ssd

declines_device = ssd.declines_device


def declines(shapes: Shapes) -> str | None:
    return rotate.declines(shapes[1:])


def kept(projected: Tensor, *arguments: Any) -> list[Tensor]:
    """B and C, the scan's output, its a, weight and own, and the angles."""
    lines, (H, N), (E, _, S) = projected.shape[:2], arguments[3].shape, arguments[6:]
    narrow = [projected.new_empty(*lines, H, width) for width in (N, N, E // H)]
    return narrow + [partials(projected, *lines, *shape) for shape in [(H,), (H,), (H,), (H, S)]]


def forward(projected: Tensor, *arguments: Any, kept: Sequence[Tensor]) -> Tensor:
    (dt_bias, B_gain, C_gain, B_bias, C_bias, D), (B, C, y, *own, angle) = arguments[:6], kept
    (z, x, raw_B, raw_C, rest), stride = _slices(projected, arguments), projected.shape[2]
    gates.forward(rest, dt_bias, stride, (*own, angle))
    rotate.forward(raw_B, B_gain, B_bias, angle, stride, B)
    rotate.forward(raw_C, C_gain, C_bias, angle, stride, C)
    ssd.forward(x, *own, B, C, D, strides=(stride, 0), y=y)
    return gate.forward(y, z, None, stride).flatten(2)


def backward(
    grad: Tensor, projected: Tensor, *arguments: Any, kept: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    (dt_bias, B_gain, C_gain, B_bias, C_bias, D), (B, C, y, *own, angle) = arguments[:6], kept
    (z, x, raw_B, raw_C, rest), stride = _slices(projected, arguments), projected.shape[2]
    d_projected = unwritten_like(projected, sum(_sizes(arguments)))
    dz, dx, d_raw_B, d_raw_C, d_rest = _slices(d_projected, arguments)
    dy, _ = gate.backward(grad, y, z, None, stride, dz)
    _, *d_own, dB, dC, dD = ssd.backward(
        dy, x, *own, B, C, D, strides=(stride, 0), into=(dx, None, None)
    )
    _, dB_gain, dB_bias, of_B = rotate.backward(dB, raw_B, B_gain, B_bias, angle, stride, d_raw_B)
    _, dC_gain, dC_bias, of_C = rotate.backward(dC, raw_C, C_gain, C_bias, angle, stride, d_raw_C)
    d_bias = gates.backward((*d_own, of_B, of_C), rest, dt_bias, stride, d_rest)
    return d_projected, d_bias, dB_gain, dC_gain, dB_bias, dC_bias, dD


def _sizes(arguments: Sequence[Any]) -> list[int]:
    (H, N), (E, G, S) = arguments[3].shape, arguments[6:]
    return [E, E, G * N, G * N, 3 * H + S]


def _slices(projected: Tensor, arguments: Sequence[Any]) -> list[Tensor]:
    sizes, (H, N) = _sizes(arguments), arguments[3].shape
    z, x, B, C, rest = projected[..., : sum(sizes)].split(sizes, -1)
    return [z, x.unflatten(-1, (H, -1)), B.unflatten(-1, (-1, N)), C.unflatten(-1, (-1, N)), rest]
