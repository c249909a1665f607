import torch
from torch import Tensor


def run(x: Tensor, kernel: Tensor) -> Tensor:
    """``y_t = Σ_s k_{t-s} x_s`` for each channel.

    Shapes: ``x`` and ``y`` (M, L, E). ``kernel`` is (E, L) for the lags 0 to L - 1, which is
    causal, or (E, 2L - 1) for the lags 1 - L to L - 1.
    """
    L = x.shape[1]
    zero = kernel.shape[1] - L  # where lag 0 stands
    steps = []
    for t in range(L):
        terms = [kernel[:, zero + t - s] * x[:, s] for s in range(L) if zero + t - s >= 0]
        steps.append(torch.stack(terms).sum(0))
    return torch.stack(steps, 1)
