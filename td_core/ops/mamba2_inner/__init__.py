"""Mamba-2 between its projections: the convolution, the step sizes, the scan and the gated norm."""

from torch import Tensor

from td_core.ops.dispatch.inner import Inner
from td_core.ops.dispatch.op import Draw
from td_core.ops.mamba2_inner import reference


def _valid(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Slow decays and small steps, as in a model, so that every term shows in the result."""
    projected, taps, bias, dt_bias, A_log, D, gain = inputs
    return projected, taps / 2, bias / 2, dt_bias / 2 - 3, A_log / 2, D, gain


def _example(draw: Draw) -> tuple[Tensor, ...]:
    shapes = [(3, 7, 2 * 24 + 20 + 4 + 1), (24 + 20, 4), (24 + 20,), (4,), (4,), (4,), (2, 12)]
    return _valid(*[draw(*shape) for shape in shapes])


mamba2_inner = Inner(
    "mamba2_inner",
    reference.run,
    _example,
    fused=("numba", "triton"),
    shape=lambda projected, *rest: (*projected.shape[:2], rest[-1].numel()),
    valid=_valid,
)
