"""Writing ``l = i side + j`` makes it a product of two tables of about √length powers each."""

import torch
from torch import Tensor


def run(weights: Tensor, log_d: Tensor, length: int) -> Tensor:
    weights, log_d = (torch.complex(*pairs.unbind(-1)) for pairs in (weights, log_d))
    side = 1
    while side * side < length:
        side *= 2
    steps = torch.arange(side, device=log_d.device)
    rows = -(-length // side)
    coarse, fine = complex_powers(log_d, torch.cat([side * steps[:rows], steps])).split(
        [rows, side], -1
    )
    # One product per channel: (K rows, modes) @ (modes, side).
    left = (weights.transpose(0, 1)[:, :, None] * coarse.mT[:, None]).flatten(1, 2)
    product = (left @ fine).real.unflatten(1, (len(weights), rows)).transpose(0, 1)
    return 2 * product.flatten(-2)[..., :length]


def complex_powers(log_d: Tensor, exponents: Tensor) -> Tensor:
    """The complex ``d`` to each of ``exponents``, along a new last dimension."""
    size, angle = (log_d.real[..., None] * exponents).exp(), log_d.imag[..., None] * exponents
    return torch.complex(size * angle.cos(), size * angle.sin())
