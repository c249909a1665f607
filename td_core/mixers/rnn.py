"""LSTM and GRU, on torch's own kernels."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.precision import no_autocast, widen
from td_core.registry import register


@dataclass(eq=False, repr=False)
class _RNNMixer(CausalMixer):
    d_model: int
    cell: ClassVar[type[nn.LSTM] | type[nn.GRU]]

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model)
        self.rnn = self.cell(self.d_model, self.d_model, batch_first=True)

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        hidden: Any = None
        if state is not None:
            hidden = tuple(h[None] for h in state) if self.cell is nn.LSTM else state[0][None]
        with no_autocast(x):
            if next(self.rnn.parameters()).dtype.itemsize >= 4:
                y, hidden = self.rnn(widen(x), hidden)
            else:
                weights = {name: widen(p) for name, p in self.rnn.named_parameters()}
                y, hidden = torch.func.functional_call(self.rnn, weights, (widen(x), hidden))
        hidden = hidden if self.cell is nn.LSTM else (hidden,)
        return y.to(x.dtype), tuple(h[0] for h in hidden)


@register("mixer", "lstm")
class LSTMMixer(_RNNMixer):
    """One LSTM layer of width ``d_model``."""

    cell = nn.LSTM


@register("mixer", "gru")
class GRUMixer(_RNNMixer):
    """One GRU layer of width ``d_model``."""

    cell = nn.GRU
