"""One ``nn.Linear`` that stands for several projections."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def project(u: Tensor, linear: nn.Linear, sizes: Sequence[int]) -> list[Tensor]:
    """``linear(u).split(sizes)``, with each part contiguous and nothing to join in backward."""
    if is_plain(linear):
        return [F.linear(u, weight) for weight in linear.weight.split(list(sizes))]
    return [part.contiguous() for part in linear(u).split(list(sizes), -1)]


def is_plain(linear: nn.Linear) -> bool:
    """Whether its weight is all there is to it: an adapter or a pruning hook needs the call."""
    hooked = linear._forward_hooks or linear._forward_pre_hooks
    return type(linear) is nn.Linear and linear.bias is None and not hooked
