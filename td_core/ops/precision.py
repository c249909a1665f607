"""States, decays and FFTs stay in at least float32, whatever the model runs in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """``x`` in float32, or as it is if it is wider."""
    return x if x.dtype == torch.float64 or not x.is_floating_point() else x.float()


def no_autocast(like: Tensor) -> AbstractContextManager[object]:
    """A context that keeps autocast from narrowing the work on ``like``'s device."""
    if like.is_meta:
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def advance_widened(
    advance: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], h: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A portable scan from the state ``h``, at the precision that its op would use."""
    with no_autocast(inputs[0]):
        y, h = advance(*[widen(x) for x in inputs], h)
    return y.to(inputs[0].dtype), h
