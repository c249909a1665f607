import torch
from torch import Tensor


def run(x: Tensor, *weights: Tensor) -> Tensor:
    zeros = x.new_zeros(1, len(x), x.shape[-1])
    # Biases, one layer, no dropout, training, one direction, batch first.
    settings = (True, 1, 0.0, True, False, True)
    if len(weights[0]) == 4 * x.shape[-1]:
        return torch.lstm(x, (zeros, zeros), weights, *settings)[0]
    return torch.gru(x, zeros, weights, *settings)[0]
