"""Mamba-3 between its projections: the gates, the rotation of B and C, the scan and the gate."""

from typing import Any

from torch import Tensor

from td_core.ops.dispatch.inner import Inner
from td_core.ops.dispatch.op import Draw
from td_core.ops.mamba3_inner import reference


def _valid(projected: Tensor, dt_bias: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    """Small steps, as in a model, so that a line's end still depends on its start."""
    return projected, dt_bias / 2 - 3, *rest


def _example(draw: Draw) -> tuple[Any, ...]:
    shapes = [(3, 7, 2 * 24 + 28 + 15 + 1), (4,), (7,), (7,), (4, 7), (4, 7), (4,)]
    return *_valid(*[draw(*shape) for shape in shapes]), 24, 2, 3


mamba3_inner = Inner(
    "mamba3_inner",
    reference.run,
    _example,
    fused=("numba", "triton"),
    shape=lambda projected, *rest: (*projected.shape[:2], rest[-3]),
    valid=_valid,
)
