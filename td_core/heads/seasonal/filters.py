"""Averages and regressions over time. Each takes ``(steps, series, ...)``, and has no weights.

``seen`` is 1 where a step was observed and 0 elsewhere, and ``x`` is finite everywhere.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from td_core.ops.common.recurrence import linear_recurrence

_RIDGE = 0.02  # per observation, for columns with a mean square of about 1


def delayed(x: Tensor, steps: int) -> Tensor:
    """``x`` as it was ``steps`` earlier, and 0 before it began."""
    steps = min(steps, len(x))
    return torch.cat([x.new_zeros(steps, *x.shape[1:]), x[: len(x) - steps]])


def _by_cycle(x: Tensor, period: int) -> Tensor:
    padding = x.new_zeros(-len(x) % period, *x.shape[1:])
    return torch.cat([x, padding]).unflatten(0, (-1, period))


def count_before(seen: Tensor, period: int = 1) -> Tensor:
    """How many earlier steps of the same phase were observed."""
    return _by_cycle(seen, period).cumsum(0).flatten(0, 1)[: len(seen)] - seen


def fading_means(x: Tensor, seen: Tensor, rates: Sequence[float], period: int = 1) -> list[Tensor]:
    """For each rate, a mean of the earlier observations at the same phase, or 0 with none.

    Each observation takes ``rate`` of the weight from those before it, or an equal share while
    that is more. So a gap fades nothing, and a rate of 1 gives the last observation.
    """
    values, weights = _by_cycle(x, period), _by_cycle(seen, period)
    equal = 1 / weights.cumsum(0).clamp(min=1e-6)
    shares = torch.stack([weights * equal.clamp(min=rate) for rate in rates])
    means = linear_recurrence(1 - shares, shares * values)
    return [delayed(mean.flatten(0, 1)[: len(x)], period) for mean in means]


def mean_around(x: Tensor, seen: Tensor, width: int) -> Tensor:
    """The mean of the observations in ``width`` steps around each, kept within the series' span."""
    steps = torch.arange(len(x), device=x.device).view(-1, *[1] * (x.ndim - 1))
    first = torch.where(seen > 0, steps, len(x)).amin(0)
    end = torch.where(seen > 0, steps + 1, 0).amax(0)
    start = torch.minimum(torch.maximum(steps - width // 2, first), end - width).clamp(min=0)
    stop = (start + width).clamp(max=len(x))

    def total(y: Tensor) -> Tensor:
        sums = torch.cat([torch.zeros_like(y[:1]), y.cumsum(0)])
        return sums.gather(0, stop.expand_as(y)) - sums.gather(0, start.expand_as(y))

    return total(x * seen) / total(seen).clamp(min=1)


def mean_over(x: Tensor, seen: Tensor) -> Tensor:
    """The mean of the observed steps, or 0 with none."""
    return (x * seen).sum(0) / seen.sum(0).clamp(min=1)


def phase_means(x: Tensor, seen: Tensor, period: int) -> Tensor:
    """At each step, the mean of all the observations at its phase."""
    values, weights = _by_cycle(x, period), _by_cycle(seen, period)
    return mean_over(values, weights).expand_as(values).flatten(0, 1)[: len(x)]


def autocorrelation(x: Tensor, seen: Tensor) -> Tensor:
    """How much of a centred series carries over to its next step, from 0 to 1."""
    x = x * seen
    return ((x * delayed(x, 1)).sum(0) / x.square().sum(0).clamp(min=1e-12)).clamp(0, 1)


def regress(y: Tensor, columns: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Each series' ``(series, C)`` ridge coefficients, and the strength of the evidence for them.

    Coefficients that explain no more than chance would are shrunk to zero.
    """
    x, y, n = (columns * seen[..., None]).transpose(0, 1), (y * seen).T[..., None], seen.sum(0)
    gram = x.mT @ x
    size = gram.diagonal(dim1=1, dim2=2).amax(1) * (_RIDGE + 2 / n.clamp(min=1)) + 1e-9
    identity = torch.eye(x.shape[-1], device=x.device, dtype=x.dtype)
    inverse = torch.linalg.inv_ex(gram + size[:, None, None] * identity).inverse
    coefficients = inverse @ (x.mT @ y)
    freedom = (inverse * gram).sum((1, 2))
    left = (y - x @ coefficients).square().sum((1, 2))
    explained = y.square().sum((1, 2)) - left
    ratio = explained * (n - freedom).clamp(min=0) / (left * freedom + 1e-4 * explained + 1e-12)
    return coefficients[..., 0] * (1 - 1 / ratio.clamp(min=1))[:, None], ratio.clamp(min=0).log1p()
