"""A backbone that does nothing, to show what an encoder and a readout achieve alone."""

from dataclasses import dataclass

from torch import Tensor, nn

import td_core as td


@td.register("model", "no_backbone")
@dataclass(eq=False, repr=False, kw_only=True)
class NoBackbone(nn.Module):
    """Hands the encoder's tokens straight to the readout."""

    d_model: int
    lattice: td.Lattice

    def __post_init__(self) -> None:
        nn.Module.__init__(self)

    def forward(self, x: Tensor) -> Tensor:
        return x
