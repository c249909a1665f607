"""A mixer for axes whose order means nothing, such as stores or products."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import head_count
from td_core.ops.common.precision import widen
from td_core.registry import register


@register("mixer", "set")
@dataclass(eq=False, repr=False)
class SetMixer(nn.Module):
    """Each position reads a weighted mean of the others, so their order does not matter.

    The weights are learned, one per head. The mean is shrunk towards zero while the others are
    few, and the time that it takes grows only linearly with the line's length.
    """

    d_model: int
    n_heads: int | None = None

    takes_mask = True
    mask_optional = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.n_heads = self.heads = head_count(self.d_model, self.n_heads)
        self.in_proj = nn.Linear(self.d_model, 2 * self.d_model + self.heads)
        self.out_proj = nn.Linear(self.d_model, self.d_model)

    def forward(self, x: Tensor, *, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)
        value, gate, weight = self.in_proj(x).split([self.d_model, self.d_model, self.heads], -1)
        weight = F.softplus(widen(weight))[..., None]
        if mask is not None:
            weight = weight * mask[..., None, None]
        shares = weight * value.unflatten(-1, (self.heads, -1))

        def others(own: Tensor) -> Tensor:
            return (own.cumsum(1) if causal else own.sum(1, keepdim=True)) - own

        mean = (others(shares) / (1 + others(weight))).flatten(-2).to(gate.dtype)
        return self.out_proj(mean * F.silu(gate + 1))
