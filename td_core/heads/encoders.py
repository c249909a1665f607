"""Encoders: from ``(B, [T], N, in_features)`` channels to a backbone's stream.

A config gives an encoder its options, and ``build`` adds ``in_features``, ``d_model`` and
``lattice``. One that regroups the cells says how in its ``patches``.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from td_core.heads.matching import find_labels
from td_core.heads.patches import Patches
from td_core.lattice import Lattice
from td_core.registry import register


@register("encoder", "linear")
@dataclass(eq=False, repr=False, kw_only=True)
class LinearEncoder(nn.Module):
    """One linear map, the same for every cell and step.

    Args:
        embed: Add a learned vector per position of each lattice axis, by which the backbone can
            tell one label from another. A label with no vector adds nothing.
        vocabulary: The lattice whose labels have the vectors, if that is not this one.

    Attributes:
        hidden_labels: Booleans, true for each vector to leave out. Training sets this, to teach
            the model what to do with a label that it does not know.
    """

    in_features: int
    d_model: int
    lattice: Lattice
    embed: bool = True
    vocabulary: Lattice | None = None

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.patches = Patches(self.lattice, self._size())
        tokens = self.patches.tokens
        self._make_weights()
        self.positions = None
        self.hidden_labels: Tensor | None = None
        self.rows: Tensor
        if self.embed and tokens.rank:
            self.labels = self.vocabulary or Lattice(
                tokens.shape, tokens.names, time=tokens.time, labels=tokens.labels
            )
            found = tokens.coords if self.vocabulary is None else find_labels(self.labels, tokens)
            sizes = torch.tensor(self.labels.shape, device="cpu")
            rows = torch.where(found >= 0, found + sizes.cumsum(0) - sizes, -1)
            self.register_buffer("rows", rows, persistent=False)
            self.positions = nn.Embedding(sum(self.labels.shape), self.d_model)
            nn.init.normal_(self.positions.weight, std=0.05)

    def _size(self) -> Mapping[str, int]:
        return {}

    def _make_weights(self) -> None:
        width = self.patches.steps * self.patches.cells * self.in_features
        self.project = nn.Linear(width, self.d_model)

    def _embedded(self, x: Tensor) -> Tensor:
        return self.project(self.patches.join(x))

    def forward(self, x: Tensor) -> Tensor:
        """``(B, [T], N, in_features)`` to ``(B, [T'], tokens, d_model)``."""
        hidden = self._embedded(x)
        if self.positions is None:
            return hidden
        rows, shown = self.rows.clamp(min=0), self.rows >= 0
        if self.hidden_labels is not None:
            shown = shown & ~self.hidden_labels[rows]
        return hidden + torch.where(shown[..., None], self.positions(rows), 0).sum(1)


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
