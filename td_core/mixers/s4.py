"""S4 (arXiv 2111.00396) and S4D (arXiv 2206.11893)."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from td_core.mixers.s4_kernel import SSMKernel
from td_core.mixers.ssm_parts import GatedOutput
from td_core.mixers.streaming import State
from td_core.ops.dispatch.stand_in import may_replace
from td_core.ops.long_conv import long_conv
from td_core.ops.long_conv.ring import ring_conv
from td_core.ops.s4_block import s4_block
from td_core.registry import register


@dataclass(eq=False, repr=False)
class _ConvolutionMixer(nn.Module):
    d_model: int
    d_state: int = 64
    low_rank: ClassVar[bool]
    causal: ClassVar[bool] = True
    takes_ring: ClassVar[bool] = True
    takes_gaps: ClassVar[bool] = True
    starts_from_zeros: ClassVar[bool] = True
    takes_autocast_dtype: ClassVar[bool] = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.kernel = SSMKernel(self.d_model, self.d_state, self.low_rank)
        self.output = GatedOutput(self.d_model)

    def forward(self, x: Tensor, *, ring: bool = False, gaps: Tensor | None = None) -> Tensor:
        if gaps is not None:
            return self.output(self.kernel.unevenly(x, gaps), x)
        if ring:
            return self.output(ring_conv(x, self.kernel.taps(x.shape[1])), x)
        if self.kernel.is_brief(x):
            return self.output(self.kernel(x), x)
        skip = F.pad(self.output.D[:, None], (0, x.shape[1] - 1))  # As a tap, it costs no pass.
        taps, layer = self.kernel.taps(x.shape[1]) + skip, self.output.linear
        if may_replace(self.output, GatedOutput) and may_replace(layer, nn.Linear):
            inputs = x, taps, layer.weight, layer.bias
            if (backend := s4_block.select(*inputs)) == "numba":
                return s4_block.run(backend, *inputs)
        return self.output(long_conv(x, taps), None)

    def prefill(self, x: Tensor) -> tuple[Tensor, State]:
        """``forward``, and the state from which ``step`` continues."""
        return self(x), (self.kernel.final_state(x),)

    def step(self, x_t: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """One more position, ``(M, H)``."""
        y, h = self.kernel.step(x_t, None if state is None else state[0])
        return self.output(y, x_t), (h,)


@register("mixer", "s4")
class S4Mixer(_ConvolutionMixer):
    """A HiPPO-LegS system per channel, diagonal plus low rank, with ``d_state`` real states."""

    low_rank = True


@register("mixer", "s4d")
class S4DMixer(_ConvolutionMixer):
    """A diagonal system per channel, with ``d_state`` real states."""

    low_rank = False
