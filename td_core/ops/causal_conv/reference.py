import torch
import torch.nn.functional as F
from torch import Tensor


def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``y_t = silu(bias + Σ_k weight_k x_{t-K+1+k})``, with zeros before the line's start.

    Shapes: ``x`` and ``y`` (M, L, E); ``weight`` (E, K); ``bias`` (E,).
    """
    taps = weight.shape[1]
    padded = F.pad(x, (0, 0, taps - 1, 0))
    steps = [(padded[:, t : t + taps] * weight.T).sum(1) + bias for t in range(x.shape[1])]
    return F.silu(torch.stack(steps, 1))
