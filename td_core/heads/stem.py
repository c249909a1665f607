"""The ``conv`` encoder: overlapping patches, made by a few small convolutions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import positive
from td_core.compose.convolution import GridConv
from td_core.compose.grid import Grid
from td_core.heads.encoders import PatchEncoder
from td_core.registry import register


@register("encoder", "conv")
@dataclass(eq=False, repr=False, kw_only=True)
class ConvEncoder(PatchEncoder):
    """The tokens of the ``patch`` encoder, each of which also sees the cells around its patch.

    Each convolution has three taps along every axis of the lattice, or enough to cover its stride.

    Args:
        channels: The widths between the convolutions, each with a norm and a GELU. With none, one
            convolution makes overlapping patches.
        strides: By how much each convolution divides the resolution, as far as an axis's ``size``
            allows. By default the first ones take its prime factors.
    """

    channels: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None

    def _make_weights(self) -> None:
        lattice = self.lattice
        if self.patches.steps > 1 or not lattice.rank:
            raise ValueError("The conv encoder works across a lattice. For time, use kind: patch.")
        positive(**{f"channels[{i}]": width for i, width in enumerate(self.channels)})
        widths = (self.in_features, *self.channels, self.d_model)
        wanted = self.strides or (0,) * (len(widths) - 1)
        largest = max(self.size.values(), default=1)
        if len(wanted) != len(widths) - 1 or (self.strides and math.prod(wanted) != largest):
            raise ValueError(f"strides needs {len(widths) - 1} numbers whose product is {largest}.")
        strides = {name: _factors(self.size.get(name, 1), wanted) for name in lattice.names}
        self.cells = Grid.checked(lattice, max(widths), "The conv encoder")
        self.tokens = Grid(self.patches.tokens)
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList(map(nn.LayerNorm, self.channels))
        for i in range(len(widths) - 1):
            own = {name: factors[i] for name, factors in strides.items()}
            taps = {name: max(3, 2 * stride - 1) for name, stride in own.items()}
            self.convs.append(GridConv(lattice, widths[i], widths[i + 1], taps, own))

    def reach(self, axis: str) -> int:
        """How many cells beyond its patch's first a token sees along ``axis``, on either side."""
        convs: Any = self.convs
        reach, step = 0, 1
        for conv in convs:
            reach += step * (conv.weight.shape[2 + conv.axes.index(axis)] // 2)
            step *= conv.strides[self.lattice.names.index(axis)]
        return reach

    def _embedded(self, x: Tensor, inside: Tensor | None) -> Tensor:
        x = self.cells.scatter(x)
        convs: Any = self.convs
        for conv, norm in zip(convs, self.norms, strict=False):
            x = F.gelu(norm(conv(x)))
            if inside is not None:  # Beyond a sample's edge lie zeros, padded or not.
                every: Any = [slice(None, None, stride) for stride in (1, *conv.strides)]
                inside = inside[tuple(every)]
                x = torch.where(inside[..., None], x, 0)
        return self.tokens.gather(self.convs[-1](x))


def _factors(size: int, wanted: Sequence[int]) -> list[int]:
    """Numbers whose product is ``size``: those ``wanted``, or for a 0 the least prime left."""
    factors: list[int] = []
    for stride in wanted[:-1]:
        rest = size // math.prod(factors)
        prime = next((n for n in range(2, rest + 1) if rest % n == 0), 1)
        factors.append(math.gcd(stride, rest) if stride else prime)
    return [*factors, size // math.prod(factors)]
