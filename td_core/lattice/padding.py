"""Samples of unequal size, each padded at the ends of its axes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def sizes_of(observed: Tensor) -> Tensor:
    """``(B, rank)``: how far along each axis the samples of ``(B, *shape)`` have a value."""
    sizes = []
    for axis, length in enumerate(observed.shape[1:], 1):
        seen = observed.movedim(axis, 1).reshape(observed.shape[0], length, -1).any(-1)
        sizes.append((seen * torch.arange(1, length + 1, device=seen.device)).amax(1))
    return torch.stack(sizes, 1).clamp(min=1)


def inside(sizes: Tensor, shape: Sequence[int]) -> Tensor:
    """``(B, *shape)``: true within each sample's ``sizes``."""
    found = sizes.new_ones(sizes.shape[0], dtype=torch.bool)
    for axis, length in enumerate(shape):
        within = torch.arange(length, device=sizes.device) < sizes[:, axis, None]
        found = found[..., None] & within.view(-1, *[1] * axis, length)
    return found


def resized(x: Tensor, shape: Sequence[int], fill: float) -> Tensor:
    """``(B, *sizes, ...)``, cut or padded at the ends to ``(B, *shape, ...)``."""
    x = x[(slice(None), *map(slice, shape))]
    short = [n - own for n, own in zip(shape, x.shape[1:], strict=False)]
    padding = [0, 0] * (x.ndim - 1 - len(shape)) + [n for each in short[::-1] for n in (0, each)]
    return F.pad(x, padding, value=fill) if any(short) else x
