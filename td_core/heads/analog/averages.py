"""Averages over time, the last axis. A ``weight`` is 0 at a step that has no value."""

import torch
from torch import Tensor
from torch.nn import functional as F

_TINY = 1e-6


def delayed(x: Tensor, steps: int) -> Tensor:
    """``x`` as it was ``steps`` earlier, and 0 before it began."""
    return F.pad(x, (min(steps, x.shape[-1]), 0))[..., : x.shape[-1]]


def held(x: Tensor, length: int) -> Tensor:
    """``x``, and then its last value, up to ``length`` steps."""
    return torch.cat([x, x[..., -1:].expand(*x.shape[:-1], length - x.shape[-1])], -1)


def mean(x: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean, as one step. It is 0 with no weight."""
    return (x * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True).clamp(min=_TINY)


def standardised(x: Tensor, weight: Tensor) -> Tensor:
    """``x`` with a weighted mean of 0 and a variance of 1, or all 0 if it hardly varies."""
    x = x - mean(x, weight)
    return x * (mean(x.square(), weight) + _TINY).rsqrt()


def moving_mean(x: Tensor, weight: Tensor, before: int, after: int = 0) -> Tensor:
    """The weighted mean from ``before`` steps before each step to ``after`` steps after it."""
    before, after = min(before, x.shape[-1]), min(after, x.shape[-1])

    def total(y: Tensor) -> Tensor:
        sums = F.pad(y, (before + 1, after)).cumsum(-1)
        return sums[..., before + after + 1 :] - sums[..., : y.shape[-1]]

    # A difference of long sums is not exactly 0 where no step has weight.
    count = total(weight)
    return total(x * weight) / count.clamp(min=0.01) * (count > 0.01)


def profile(x: Tensor, weight: Tensor, period: int, length: int = 0, own: bool = False) -> Tensor:
    """At each step, the mean at its phase in the other cycles, shrunk a little towards 0.

    Args:
        length: Go on past the end of ``x``, to this many steps.
        own: Count the step's own cycle too.
    """
    length = length or x.shape[-1]
    period = min(period, length)
    padding = (0, length - x.shape[-1] + -length % period)
    parts = (F.pad(part, padding).unflatten(-1, (-1, period)) for part in (x * weight, weight))
    total, count = (p.sum(-2, keepdim=True) - (0 * p if own else p) for p in parts)
    return (total / (count + 0.02)).flatten(-2)[..., :length]


def whitened(x: Tensor, weight: Tensor, strength: float = 1.0) -> tuple[Tensor, Tensor]:
    """A centred series less what carries over from each step to the next, and that share."""
    x = x * (weight > 0)
    before = delayed(x, 1)
    share = (x * before).sum(-1, keepdim=True) / (x.square().sum(-1, keepdim=True) + _TINY)
    share = strength * share.clamp(min=0)
    return x - share * before, share
