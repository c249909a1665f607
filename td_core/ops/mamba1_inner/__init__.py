"""Mamba-1 between its projections: the convolution, the two small projections, and the scan."""

from torch import Tensor

from td_core.ops.dispatch.inner import Inner
from td_core.ops.dispatch.op import Draw
from td_core.ops.mamba1_inner import reference


def _valid(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Projections that keep their inputs' size, and small steps, as in a model."""
    projected, taps, bias, x_weight, dt_weight, dt_bias, A, D = inputs
    weights = (w / w.shape[1] ** 0.5 for w in (x_weight, dt_weight))
    return projected, taps / 2, bias, *weights, dt_bias - 2, -A.exp(), D


def _example(draw: Draw) -> tuple[Tensor, ...]:
    shapes = [(3, 7, 41), (20, 4), (20,), (12, 20), (20, 2), (20,), (20, 5), (20,)]
    return _valid(*[draw(*shape) for shape in shapes])


mamba1_inner = Inner(
    "mamba1_inner",
    reference.run,
    _example,
    fused=("numba", "triton"),
    shape=lambda projected, *rest: (*projected.shape[:2], len(rest[-1])),
    valid=_valid,
)
