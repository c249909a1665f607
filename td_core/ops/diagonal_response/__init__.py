"""The impulse response of diagonal state-space systems, from which S4 and S4D make their taps."""

from typing import Any

import torch
from torch import Tensor

from td_core.ops.diagonal_response import reference, torch_backend
from td_core.ops.dispatch.op import Draw, Op
from td_core.ops.dispatch.trial import Options, Shapes, Trial, takes_tf32

# The kernels raise each mode to each power. The torch backend takes only about 2 √L powers.
LONGEST = 128


def _valid(weights: Tensor, log_d: Tensor) -> tuple[Tensor, Tensor]:
    return weights, torch.stack([-log_d[..., 0].exp() / 20, log_d[..., 1]], -1)


def _example(draw: Draw) -> tuple[Any, ...]:
    return *_valid(draw(2, 5, 3, 2), draw(5, 3, 2)), 19


class DiagonalResponse(Op):
    """Its inputs are parameters, which are small enough to be their own trial."""

    def __call__(self, *arguments: Any) -> Tensor:
        weights, log_d, length = arguments
        return self.run(self.select(weights, log_d) if length <= LONGEST else "torch", *arguments)

    def trials(
        self, shapes: Shapes, dtypes: tuple[torch.dtype, ...], options: Options
    ) -> list[Trial]:
        is_open = any(-1 in shape for shape in shapes)
        return [] if is_open else [Trial(shapes, dtypes, (37, takes_tf32()))]


diagonal_response = DiagonalResponse(
    "diagonal_response",
    reference.run,
    torch_backend.run,
    _example,
    fused=("triton",),
    shape=lambda weights, log_d, length: (*weights.shape[:2], length),
    valid=_valid,
)
