"""LSTM and GRU, with the parameters of torch's own layers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from td_core import internals
from td_core.checks import positive
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.common.precision import no_autocast, widen
from td_core.ops.dispatch.stand_in import may_replace
from td_core.ops.rnn import rnn
from td_core.registry import register


@dataclass(eq=False, repr=False)
class _RNNMixer(CausalMixer):
    d_model: int
    cell: ClassVar[type[nn.LSTM] | type[nn.GRU]]

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model)
        self.rnn = self.cell(self.d_model, self.d_model, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        layer: Any = self.rnn
        if may_replace(layer, self.cell) and self._is_as_built() and x.ndim == 3:
            weights = layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0, layer.bias_hh_l0
            if (backend := rnn.select(x, *weights)) != "torch":
                return rnn.run(backend, x, *weights)
        return super().forward(x)

    def _is_as_built(self) -> bool:
        """A subclass may have its own ``advance``, or a deeper or two-way layer."""
        layer = self.rnn
        one_layer = internals.n_weights(layer) == 4 and layer.num_layers == 1 and layer.bias
        usual = one_layer and layer.batch_first and layer.input_size == layer.hidden_size
        return usual and type(self).advance is _RNNMixer.advance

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
