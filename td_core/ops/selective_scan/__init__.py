"""Mamba-1's scan, with its step size, skip connection and gate."""

from torch import Tensor

from td_core.ops.dispatch.op import Draw, Op
from td_core.ops.selective_scan import reference, torch_backend


def _valid(x: Tensor, delta: Tensor, A: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    return x, delta, -A.exp(), *rest


def _example(draw: Draw) -> tuple[Tensor, ...]:
    x, delta, z = (draw(3, 7, 20) for _ in range(3))
    return _valid(x, delta, draw(20, 16), draw(3, 7, 16), draw(3, 7, 16), draw(20), z)


selective_scan = Op(
    "selective_scan",
    reference.run,
    torch_backend.run,
    _example,
    fused=("numba", "triton", "mamba_ssm"),
    valid=_valid,
)
