"""States, decays and FFTs stay in at least float32, whatever the model runs in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """``x`` in float32, or as it is if it is wider."""
    return x if x.dtype == torch.float64 or not x.is_floating_point() else x.float()


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would take ``x``."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    return torch.get_autocast_dtype(x.device.type)


def no_autocast(like: Tensor) -> AbstractContextManager[object]:
    """A context that keeps autocast from narrowing the work on ``like``'s device."""
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def advance_widened(
    advance: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], h: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A portable scan from the state ``h``, at the precision that its op would use."""
    with no_autocast(inputs[0]):
        y, h = advance(*[widen(x) for x in inputs], h)
    return y.to(inputs[0].dtype), h
