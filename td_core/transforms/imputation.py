"""Stand-ins for unobserved values. Time is dimension 1 throughout."""

from typing import NamedTuple

import torch
from torch import Tensor


class Neighbours(NamedTuple):
    """The nearest observations at or before, and at or after, each step, and the steps to them.

    Where one side has no observation the other stands in; where neither has, the value is 0.
    """

    before: Tensor
    after: Tensor
    since: Tensor
    until: Tensor

    def line(self) -> Tensor:
        """The straight line between the two, which is the observation itself where there is one."""
        return torch.lerp(self.before, self.after, self.since / (self.since + self.until).clamp(1))


def last_observed(x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The latest observation at or before each step and its step; 0 and -1 if there is none."""
    steps = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))
    latest = torch.where(observed, steps, -1).cummax(1).values
    return torch.where(latest >= 0, x.gather(1, latest.clamp(0)), 0), latest


def fill_forward(x: Tensor) -> Tensor:
    """Each NaN takes the latest value before it, if there is one."""
    filled, steps = last_observed(x, ~x.isnan())
    return filled.masked_fill(steps < 0, torch.nan)


def neighbours(x: Tensor, observed: Tensor) -> Neighbours:
    """The observations on either side of each step of ``x``."""
    steps = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))
    before, behind = last_observed(x, observed)
    after, ahead = (part.flip(1) for part in last_observed(x.flip(1), observed.flip(1)))
    return Neighbours(
        before=torch.where(behind >= 0, before, after),
        after=torch.where(ahead >= 0, after, before),
        since=(steps - behind).to(x.dtype),
        until=(steps.flip(0) - ahead).to(x.dtype),
    )
