"""Calling an ``nn.Linear`` through the ``linear`` op, where nothing else needs the layer's call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.ops.glu import glu as fused_glu
from td_core.ops.linear import linear
from td_core.ops.stand_in import is_bare

# Below this many values, torch's GLU is as quick as our own, and needs no compiling.
LEAST_GATED = 2**15


def dense(x: Tensor, layer: nn.Linear, gelu: bool = False, glu: bool = False) -> Tensor:
    """``layer(x)``, with a GELU before it and a GLU after it if they are asked for."""
    if linear.may_replace(layer, nn.Linear):
        weights = (layer.weight,) if layer.bias is None else (layer.weight, layer.bias)
        if (backend := linear.select(x, *weights)) != "torch":
            return linear.run(backend, x, *weights, gelu=gelu, glu=glu)
    y = layer(F.gelu(x) if gelu else x)
    if not glu:
        return y
    return F.glu(y) if torch.compiler.is_compiling() or y.numel() < LEAST_GATED else fused_glu(y)


def project(u: Tensor, layer: nn.Linear, sizes: Sequence[int]) -> list[Tensor]:
    """``layer(u).split(sizes)``, with each part contiguous and nothing to join in backward."""
    if not is_plain(layer):
        return [part.contiguous() for part in layer(u).split(list(sizes), -1)]
    product = linear if linear.may_replace(layer, nn.Linear) else F.linear
    return [product(u, weight) for weight in layer.weight.split(list(sizes))]


def is_plain(layer: nn.Linear) -> bool:
    """Whether its weight is all there is to it."""
    return is_bare(layer, nn.Linear) and layer.bias is None


class MLP(nn.Sequential):
    """A linear layer, a GELU and another linear layer."""

    def forward(self, x: Tensor) -> Tensor:
        if len(self) == 3:
            layers: Any = self
            first, activation, second = layers
            if linear.may_replace(activation, nn.GELU) and activation.approximate == "none":
                return dense(dense(x, first), second, gelu=True)
        return super().forward(x)
