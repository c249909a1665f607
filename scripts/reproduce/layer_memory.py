"""A cheaper depth memory, which is read and written once per layer, around its mixer and MLP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

import td_core as td
from td_core.ops.depth_window.reference import Sublayer


@td.register("model", "layer_memory")
@dataclass(eq=False, repr=False, kw_only=True)
class LayerMemory(td.Transformer):
    """A ``Transformer`` whose ``memory`` takes each layer as one sublayer."""

    def __post_init__(self, layers: int | None) -> None:
        super().__post_init__(layers)
        stack: Any = self.stack
        stack.memory = _Pairs((self.memory or td.DepthMemory()).build(self.d_model, self.n_layers))


class _Pairs(nn.Module):
    def __init__(self, memory: nn.Module) -> None:
        super().__init__()
        self.memory = memory

    def forward(self, x: Tensor, sublayers: Sequence[Sublayer]) -> Tensor:
        pairs = zip(sublayers[::2], sublayers[1::2], strict=True)
        return self.memory(x, [partial(_added_by, *pair) for pair in pairs])


def _added_by(mixer: Sublayer, mlp: Sublayer, x: Tensor) -> Tensor:
    mixed = mixer(x)
    return mixed + mlp(x + mixed)
