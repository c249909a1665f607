"""What a series learns from others: a mean of those that are like it, and one that leads it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.heads.analog.averages import (
    held,
    mean,
    moving_mean,
    profile,
    standardised,
    whitened,
)

LONGEST_LEAD = 16  # steps
_COMPARED_STEPS = 400
_LIKENESS = 4.0  # A correlation of 1 weighs this many e-folds more than one of 0.
_DOUBT = 4.0  # in log odds, of there being a leader at all


class Groups(NamedTuple):
    """Which series of a sample may be compared.

    Attributes:
        members: ``(groups, size)``, their numbers. A smaller group repeats one.
        place: ``(series,)``, where each is in ``members``, flattened.
        affinity: ``(groups, size, size)``, how related two members are taken to be. It is 0
            between a series and itself, and for a repeat.
    """

    members: Tensor
    place: Tensor
    affinity: Tensor

    def gathered(self, x: Tensor) -> Tensor:
        """``(B * series, steps)`` to ``(B, groups, size, steps)``."""
        return x.unflatten(0, (-1, len(self.place)))[:, self.members]

    def scattered(self, x: Tensor) -> Tensor:
        """The inverse of ``gathered``."""
        return x.flatten(1, 2)[:, self.place].flatten(0, 1)


def neighbours(x: Tensor, seen: Tensor, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    """A mean of each series' neighbours, at its own level and amplitude. ``x`` is in log ratios.

    Also the steps at which any of them was observed, and how well it has followed their mean.
    """
    values, weight = groups.gathered(x * seen), groups.gathered(seen)
    count = weight @ weight.mT
    sums, squares = values @ weight.mT, values.square() @ weight.mT
    means = sums / count.clamp(min=1)
    variation = (squares - sums * means).clamp(min=0) + 1e-4 * squares + 1e-12
    correlation = (values @ values.mT - sums * means.mT) * variation.rsqrt() * variation.mT.rsqrt()
    trust = groups.affinity * (_LIKENESS * correlation.clamp(-1, 1) * count / (count + 8)).exp()
    total = groups.scattered(trust @ weight)
    pooled = groups.scattered(trust @ values) / total.clamp(min=1e-6)
    present = (total > 0).to(x)
    both = seen * present
    level = mean(x, both)
    own, pooled = (x - level) * both, (pooled - mean(pooled, both)) * present
    product, square = ((a * pooled * both).sum(-1, keepdim=True) for a in (own, pooled))
    # Until a series has shown its own amplitude, it is taken to have theirs.
    prior = 2 * mean(pooled.square(), present) + 1e-12
    amplitude = ((product + prior) / (square + prior)).clamp(0, 3)
    likeness = product * ((own.square().sum(-1, keepdim=True) + 1e-12) * (square + prior)).rsqrt()
    # Of a new series, its neighbours' likeness among themselves says more.
    known = both.sum(-1, keepdim=True)
    known = known / (known + 8)
    shown = groups.scattered(trust @ groups.gathered(torch.cat([likeness * known, known], -1)))
    theirs = shown[:, :1] / shown[:, 1:].clamp(min=1e-6)
    return level + amplitude * pooled, present, torch.lerp(theirs, likeness, known)


class Signal(NamedTuple):
    """A series without its season, and what in each step the earlier ones did not foretell."""

    level: Tensor
    news: Tensor

    @classmethod
    def of(cls, x: Tensor, seen: Tensor, season: int) -> "Signal":
        """For ``x`` that has a stand-in wherever it was not ``seen``."""
        span = season * math.ceil(12 / season)
        if season > 1:
            x = x - profile(x - moving_mean(x, seen, span - 1), seen, season)
        recent = slice(-_COMPARED_STEPS, None)
        news, weight = (x - moving_mean(x, seen, span - 1))[..., recent], seen[..., recent]
        news = standardised(whitened(news - mean(news, weight), weight)[0], weight)
        return cls(standardised(x, seen), news.clamp(-4, 4) * weight)


def leader(news: Tensor, others: Signal, allowed: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each series, the one of ``others`` whose news it repeats, delayed so that they line up.

    The choice is soft, and with no clear leader the answer is near 0. Also how sure it is.

    Args:
        news: ``(..., series, steps)``.
        others: ``(..., others, steps)``.
        allowed: Booleans that broadcast to ``(..., series, others)``.
        length: The steps of the answer. Past its known values, the leader stays at its last.
    """

    def at_each_delay(x: Tensor) -> Tensor:
        steps = x.shape[-1]
        return F.pad(x, (LONGEST_LEAD, 0))[..., :-1].unfold(-1, steps, 1).flatten(-3, -2)

    earlier = at_each_delay(others.news).mT
    score = news @ earlier * (news.square() @ earlier.square() + 2).rsqrt()
    allowed = allowed.repeat_interleave(LONGEST_LEAD, -1)
    odds = 0.7 * score.square() - allowed.sum(-1, keepdim=True).clamp(min=1).to(score).log()
    chance = F.pad((odds - _DOUBT).masked_fill(~allowed, -math.inf), (0, 1)).softmax(-1)[..., :-1]
    found = (chance * score.sign()) @ at_each_delay(held(others.level, length))
    return found, chance.sum(-1, keepdim=True)
