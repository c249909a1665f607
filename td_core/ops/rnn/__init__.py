"""One LSTM or GRU layer over whole lines, from a state of zeros."""

import torch
from torch import Tensor

from td_core.ops.dispatch.stand_in import StandIn
from td_core.ops.rnn import reference, torch_backend

# The weights must stay in cache, and a call must outweigh its fixed cost. Torch fuses an LSTM's
# cell too, so that is harder to beat.
GRU_WIDTHS, LEAST_GRU_VALUES = range(1, 257), 2**15
LSTM_WIDTHS, LEAST_LSTM_VALUES = range(32, 65), 2**17


def _pays(x: Tensor, w_x: Tensor, *others: Tensor) -> bool:
    if len(w_x) == 4 * x.shape[-1]:
        return x.shape[-1] in LSTM_WIDTHS and x.numel() >= LEAST_LSTM_VALUES
    return x.shape[-1] in GRU_WIDTHS and x.numel() >= LEAST_GRU_VALUES


class RNN(StandIn):
    """See ``reference.run``."""

    def differentiable(self, backend: str, *inputs: Tensor) -> Tensor:
        """Both cells: the GRU takes three of the LSTM's four gates."""
        x, *weights = inputs
        three = [w[: 3 * x.shape[-1]] for w in weights]
        return torch.cat([self.run(backend, x, *weights), self.run(backend, x, *three)])


rnn = RNN(
    "rnn",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), draw(80, 20) / 4, draw(80, 20) / 4, draw(80), draw(80)),
    pays=_pays,
    vectors=("AVX2", "AVX512"),
)
