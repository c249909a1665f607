"""One LSTM or GRU layer over whole lines, from a state of zeros."""

import torch
from torch import Tensor

from td_core.ops.rnn import reference, torch_backend
from td_core.ops.stand_in import StandIn

# The weights must stay in cache, and a call must outweigh its fixed cost.
MOST_WIDTH = 256
LEAST_VALUES = 2**15


def _pays(x: Tensor, *weights: Tensor) -> bool:
    return x.shape[-1] <= MOST_WIDTH and x.numel() >= LEAST_VALUES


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
)
