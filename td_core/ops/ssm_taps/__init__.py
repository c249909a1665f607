"""S4's and S4D's taps from their parameters, in one call in place of a hundred small ones."""

from typing import Any

from td_core.ops.dispatch.op import Draw, Op
from td_core.ops.ssm_taps import reference

# The kernel takes one step at a time in float32. Longer taps come from tables of powers.
LONGEST = 256


def _example(draw: Draw) -> tuple[Any, ...]:
    low_rank = draw(5, 3, 2), draw(5, 3, 2)
    return draw(2, 5, 3, 2), draw(5) - 2, draw(5, 3), draw(5, 3), *low_rank, 19


ssm_taps = Op(
    "ssm_taps",
    reference.run,
    reference.run,
    _example,
    fused=("numba",),
    shape=lambda C, *rest: (*C.shape[:2], rest[-1]),
)
