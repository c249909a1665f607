"""The plane rotations behind rotary positions and Mamba-3's complex state."""

import torch
from torch import Tensor


def rotate_pairs(x: Tensor, angle: Tensor) -> Tensor:
    """Turn channels ``(2i, 2i + 1)`` of ``x`` by ``angle[..., i]``; any further channels stay."""
    turned = 2 * angle.shape[-1]
    if not turned:
        return x
    if turned < x.shape[-1]:
        head, tail = x.split([turned, x.shape[-1] - turned], -1)
        return torch.cat([rotate_pairs(head, angle), tail], -1)
    cos, sin = angle.cos(), angle.sin()
    pairs = x.to(angle.dtype).unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor fuses real arithmetic only.
        even, odd = pairs.unbind(-1)
        pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    else:
        product = torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin)
        pairs = torch.view_as_real(product)
    return pairs.flatten(-2).to(x.dtype)
