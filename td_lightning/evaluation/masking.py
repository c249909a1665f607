"""Which targets count in a loss or score. The rule is here, and nowhere else."""

import torch
from torch import Tensor


def observed(targets: Tensor) -> Tensor:
    """True where a target counts: a number that is not NaN, or a class that is not -1."""
    return ~targets.isnan() if targets.is_floating_point() else targets >= 0


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """The sum of ``values`` where ``mask`` holds, whatever they are elsewhere."""
    return torch.where(mask, values, 0).sum()


def weighted(values: Tensor, weights: Tensor | None) -> Tensor:
    """``values`` times their cells' ``(..., cells, 1)`` weights, if there are any."""
    if weights is None:
        return values
    return values * (weights[..., 0] if values.ndim == 2 else weights)  # A class has no last axis.


def errors(prediction: Tensor, targets: Tensor) -> Tensor:
    """``prediction - targets``, and zero, with a zero gradient, where a target is unobserved."""
    return torch.where(observed(targets), prediction - targets, 0)


def widest_dtype(device: torch.device) -> torch.dtype:
    """What scores are summed in: float64, which Apple's GPUs lack."""
    return torch.float32 if device.type == "mps" else torch.float64
