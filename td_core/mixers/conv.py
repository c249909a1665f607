"""The temporal convolutional network's mixer."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.dispatch.tracing import is_bare
from td_core.registry import register

MOST_FOR_PRODUCTS = 2**13  # input values


@register("mixer", "tcn")
@dataclass(eq=False, repr=False)
class TCNMixer(CausalMixer):
    """Causal convolutions at the dilations 1, 2, 4, ..., each adding to the one before.

    Args:
        d_model: The width.
        kernel_size: Taps per convolution, at least 2.
        levels: How many convolutions. Together they see ``reach`` positions back.
    """

    d_model: int
    kernel_size: int = 3
    levels: int = 4

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model, kernel_size=self.kernel_size, levels=self.levels)
        if self.kernel_size < 2:
            raise ValueError("kernel_size must be at least 2: one tap mixes nothing.")
        if self.levels > 30:
            raise ValueError(
                f"levels must be at most 30, not {self.levels}: each doubles the reach."
            )
        d = self.d_model
        self.convs = nn.ModuleList(
            nn.Conv1d(d, d, self.kernel_size, dilation=2**level) for level in range(self.levels)
        )
        self.out_proj = nn.Linear(d, d)
        self.reach = (self.kernel_size - 1) * (2**self.levels - 1)

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        if self._is_few(x):
            return self._advance_few(x, state)
        h = x.transpose(1, 2)
        histories = []
        for level, conv in enumerate(self.convs):
            span = (self.kernel_size - 1) * 2**level
            padded = F.pad(h, (span, 0)) if state is None else torch.cat([state[level], h], -1)
            histories.append(padded[..., -span:])
            h = h + F.gelu(conv(padded))
        return self.out_proj(h.transpose(1, 2)), tuple(histories)

    def _is_few(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not x.is_cpu or x.numel() > MOST_FOR_PRODUCTS:
            return False
        return all(is_bare(conv, nn.Conv1d) for conv in self.convs)

    def _advance_few(self, h: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Each convolution as one matrix product, which starts far sooner on a CPU."""
        histories = []
        convs: Any = self.convs
        for level, conv in enumerate(convs):
            span = (self.kernel_size - 1) * 2**level
            if state is None:
                padded = F.pad(h, (0, 0, span, 0)).mT
            else:
                padded = torch.cat([state[level], h.mT], -1)
            histories.append(padded[..., -span:])
            taps = padded.unfold(-1, span + 1, 1)[..., :: 2**level].transpose(1, 2).flatten(2)
            h = h + F.gelu(F.linear(taps, conv.weight.flatten(1), conv.bias))
        return self.out_proj(h), tuple(histories)
