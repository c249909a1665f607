import torch
from torch import Tensor


def run(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    """``x silu(z)``, RMS-normalised within each group, times ``weight``.

    Shapes: ``x``, ``z`` and the output (M, L, G, E / G); ``weight`` (G, E / G).
    """
    gated = x * z * torch.sigmoid(z)
    return gated / torch.sqrt(gated.square().mean(-1, keepdim=True) + 1e-5) * weight
