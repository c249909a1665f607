"""An S4 mixer's work on its lines: the long convolution, a GELU, a linear layer and a GLU."""

import torch
from torch import Tensor

from td_core.ops.dispatch.stand_in import StandIn
from td_core.ops.linear import linear
from td_core.ops.s4_block import reference, torch_backend

# A line must stay in cache through all stages.
LONGEST_LINE = 256


def _pays(x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor) -> bool:
    return (
        len(x) >= torch.get_num_threads()
        and x.shape[1] <= LONGEST_LINE
        and linear.pays(x, weight, bias)
    )


s4_block = StandIn(
    "s4_block",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), draw(20, 7) / 2, draw(40, 20) / 4, draw(40)),
    pays=_pays,
    vectors=("AVX2", "AVX512"),
)
