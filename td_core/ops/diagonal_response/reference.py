import torch
from torch import Tensor


def run(weights: Tensor, log_d: Tensor, length: int) -> Tensor:
    """``2 Re Σ_n weights_n exp(l log_d_n)`` for ``l < length``.

    Shapes, with complex numbers as pairs: ``weights`` (K, E, N, 2); ``log_d`` (E, N, 2); the output
    (K, E, length).
    """
    w, log = (torch.complex(*pairs.unbind(-1)) for pairs in (weights, log_d))
    return torch.stack([2 * (w * (step * log).exp()).real.sum(-1) for step in range(length)], -1)
