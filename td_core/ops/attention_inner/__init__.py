"""Self-attention between its projections, with rotary positions, on a CPU's short lines."""

from typing import Any

from td_core.ops.attention_inner import reference
from td_core.ops.dispatch.inner import Inner
from td_core.ops.dispatch.op import Draw

# Torch's kernel is faster on longer lines.
LONGEST_LINE = 128


def _example(draw: Draw) -> tuple[Any, ...]:
    return draw(3, 7, 3 * 14), draw(3), draw(3, 7) > 0, 2, 1


attention_inner = Inner(
    "attention_inner",
    reference.run,
    _example,
    fused=("numba",),
    shape=lambda projected, *_: (*projected.shape[:2], projected.shape[2] // 3),
    suits=lambda backend, shapes: 0 <= shapes[0][1] <= LONGEST_LINE,
    n_constants=2,
)
