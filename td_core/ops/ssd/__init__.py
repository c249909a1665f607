"""The scan of Mamba-2 and Mamba-3: one scalar decay per head, computed in chunks."""

from torch import Tensor

from td_core.ops.dispatch.op import Draw, Op
from td_core.ops.ssd import reference, torch_backend


def _valid(
    x: Tensor, a: Tensor, weight: Tensor, own: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> tuple[Tensor, ...]:
    """Slow decays and scores near 1, so that every term shows in the result."""
    return x, -0.01 * a.exp(), weight.sigmoid(), own.sigmoid(), B / B.shape[3] ** 0.5, C, D


def _example(draw: Draw) -> tuple[Tensor, ...]:
    shapes = [(2, 70, 2, 16), *[(2, 70, 2)] * 3, *[(2, 70, 1, 16)] * 2, (2,)]
    return _valid(*[draw(*shape) for shape in shapes])


ssd = Op(
    "ssd",
    reference.run,
    torch_backend.run,
    _example,
    fused=("numba", "triton", "mamba_ssm"),
    valid=_valid,
)
