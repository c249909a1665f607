"""Encoders: from ``(B, [T], N, in_features)`` channels to a backbone's stream.

A config gives an encoder its options, and ``build`` adds ``in_features``, ``d_model`` and
``lattice``. One that regroups the cells says how in its ``patches``.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from td_core.heads.patches import Patches
from td_core.lattice import Lattice
from td_core.registry import register


@register("encoder", "linear")
@dataclass(eq=False, repr=False, kw_only=True)
class LinearEncoder(nn.Module):
    """One linear map, the same for every cell and step.

    Args:
        embed: Add a learned vector per position of each lattice axis, by which the backbone can
            tell one label from another.
    """

    in_features: int
    d_model: int
    lattice: Lattice
    embed: bool = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.patches = Patches(self.lattice, self._size())
        tokens = self.patches.tokens
        width = self.patches.steps * self.patches.cells * self.in_features
        self.project = nn.Linear(width, self.d_model)
        self.positions = None
        if self.embed and tokens.rank:
            sizes = torch.tensor(tokens.shape, device="cpu")
            self.register_buffer("rows", tokens.coords + sizes.cumsum(0) - sizes, persistent=False)
            self.positions = nn.Embedding(sum(tokens.shape), self.d_model)
            nn.init.normal_(self.positions.weight, std=0.05)

    def _size(self) -> Mapping[str, int]:
        return {}

    def forward(self, x: Tensor) -> Tensor:
        """``(B, [T], N, in_features)`` to ``(B, [T'], tokens, d_model)``."""
        hidden = self.project(self.patches.join(x))
        return hidden if self.positions is None else hidden + self.positions(self.rows).sum(1)


@register("encoder", "patch")
@dataclass(eq=False, repr=False, kw_only=True)
class PatchEncoder(LinearEncoder):
    """One token per block of cells and steps, so the backbone has fewer to mix.

    Args:
        size: The length of a patch along each axis that it spans, as in ``{"time": 7}``.
    """

    size: Mapping[str, int]

    def _size(self) -> Mapping[str, int]:
        return self.size
