"""What covariates add to a series, by regression within the window."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.heads.analog.averages import delayed, mean, moving_mean, profile, whitened

_LARGEST = 12.0  # standard deviations; an effect is not extrapolated beyond
_FAR = 3.0  # The same, for how unlike two steps are.
_LEVEL_STEPS = 29  # the least in the mean that stands for a series' level
_FEW = 3  # observations of a word, at which half of its mean effect is believed


class Effects(NamedTuple):
    """The covariates' effects on both views of a series, through the horizon.

    Attributes:
        fits: ``(series, views, 2, steps)``, by straight lines and by curves.
        evidence: ``(series, 4)``, how far each stands out from chance and how much it explains.
        places: ``(series, covariates, steps)``. Steps that lie close together here are alike.
    """

    fits: Tensor
    evidence: Tensor
    places: Tensor


def covariate_scores(x: Tensor, origin: int) -> Tensor:
    """``x`` in standard deviations of its first ``origin`` steps. It is 0 where NaN or constant."""
    seen = ~x.isnan()
    past, weight = x[..., :origin], seen[..., :origin].to(x)
    top = past.where(weight > 0, -math.inf).amax(-1, keepdim=True)
    x = (x - top).where(seen & top.isfinite(), 0)
    span = x[..., :origin].abs().amax(-1, keepdim=True)
    x = (x / span).where(span > 0, 0)
    x = (x - mean(x[..., :origin], weight)) * seen
    return (x * (mean(x[..., :origin].square(), weight) + 1e-12).rsqrt()).clamp(-_LARGEST, _LARGEST)


def word_means(words: Tensor, count: int, surprise: Tensor, seen: Tensor) -> Tensor:
    """In place of each word's number, the series' mean ``surprise`` when that word came up."""
    index = words.nan_to_num(count).long().clamp(0, count)
    empty, past = surprise.new_zeros(words.shape[0], count + 1), index[:, : seen.shape[-1]]
    totals, counts = (empty.scatter_add(1, past, x) for x in (surprise * seen, seen))
    return (totals / (counts + _FEW)).gather(1, index).where(~words.isnan(), torch.nan)


def unexpected(x: Tensor, seen: Tensor, seasons: Sequence[int]) -> Tensor:
    """``x`` less its level, and less the longest season that the window holds often enough."""
    period, span = _period(seasons, x.shape[-1]), seasons[0] * math.ceil(_LEVEL_STEPS / seasons[0])
    span = max(span, period if period <= 7 * seasons[0] else 0)
    x = x - moving_mean(x, seen, span // 2, (span - 1) // 2)
    cycles = seen.sum(-1, keepdim=True) / period
    return (x - profile(x, seen, period, own=True) * cycles / (cycles + 0.5)) * seen


def _period(seasons: Sequence[int], steps: int) -> int:
    return max((season for season in seasons if 4 * season <= steps), default=1)


def effects(
    views: Tensor, seen: Tensor, x: Tensor, shape: Tensor, seasons: Sequence[int]
) -> Effects:
    """What the covariates ``x`` do to ``(series, views, steps)``.

    Args:
        seen: ``(series, steps)``.
        x: ``(series, covariates, steps + horizon)``, from ``covariate_scores``.
        shape: ``(series, steps + horizon)``, the seasonal pattern, by which an effect may vary.
    """
    steps, count, seen = seen.shape[-1], x.shape[1], seen[:, None]
    shape = shape[:, None]
    shape = (shape * (mean(shape[..., :steps].square(), seen) + 1e-6).rsqrt()).clamp(-3, 3)
    lately = moving_mean(x, torch.ones_like(x[:1, :1]), max(2, seasons[0] // 4))
    bends = [(x - 0.5).relu(), (-x - 0.5).relu(), (x - 1.3).relu(), x.abs()]
    others = [*bends, delayed(x, 1), lately, 0.7 * x * shape, 0.7 * x.abs() * shape]
    columns = torch.cat([x, 0.5 * torch.cat(others, 1)], 1)
    both = unexpected(torch.cat([views, columns[..., :steps]], 1), seen, seasons)
    # Errors that linger would pass for evidence, so most of what carries over is taken out.
    carried = whitened(both[:, 1:2], seen, 0.75)[1]
    y, changes = ((both - carried * delayed(both, 1)) * seen).split([2, columns.shape[1]], 1)
    n = seen.sum(-1, keepdim=True)
    straight, evidence = _ridge(y, changes[:, :count], n, select=True)
    curved, more = _ridge(y, changes, n, select=False)
    fits = torch.stack([straight @ x, curved @ columns], 2)
    fits = fits - mean(fits[..., :steps], seen[:, None])
    places = x.clamp(-_FAR, _FAR) * _relevance(views[:, 1:], seen, x[..., :steps], seasons).sqrt()
    return Effects(fits, torch.cat([evidence, more], -1), places)


def _ridge(y: Tensor, x: Tensor, n: Tensor, select: bool) -> tuple[Tensor, Tensor]:
    """``(series, views, columns)`` coefficients, shrunk to 0 where chance could explain them.

    With ``select`` each is judged by itself, and otherwise all together.
    """
    gram, identity = x @ x.mT, torch.eye(x.shape[1], device=x.device, dtype=x.dtype)
    size = (gram * identity).amax((1, 2), keepdim=True) * ((0.5 if select else 3) / (n + 1) + 2e-3)
    inverse = torch.linalg.inv_ex(gram + (size + 1e-3) * identity).inverse
    coefficients = y @ x.mT @ inverse
    freedom = (inverse * gram).sum((1, 2), keepdim=True)
    total = y.square().sum(-1, keepdim=True) + 1e-9
    left = (y - coefficients @ x).square().sum(-1, keepdim=True) + 1e-5 * total
    noise = left / (n - freedom).clamp(min=0.1)
    ratio = ((total - left) / (noise * (freedom + 1e-3))).clamp(min=0)
    evidence = torch.cat([ratio[:, 1].log1p() / 2, (total / left)[:, 1].log()], -1)
    if select:
        ratio = coefficients.square() / (noise * (inverse * identity).sum(1, keepdim=True))
    return coefficients * (1 - 1 / ratio.clamp(min=1)), evidence


def _relevance(y: Tensor, seen: Tensor, x: Tensor, seasons: Sequence[int]) -> Tensor:
    """From 0 to 1: whether ``y`` differs more from a season before when a covariate does."""
    scores = []
    for lag in {seasons[0], _period(seasons, y.shape[-1])}:
        both = seen * delayed(seen, lag)
        a, b = ((part - delayed(part, lag)).abs() for part in (y, x))
        a, b = ((part - mean(part, both)) * both for part in (a, b))
        sizes = a.square().sum(-1, keepdim=True) * b.square().sum(-1, keepdim=True)
        correlation = (a * b).sum(-1, keepdim=True) * (sizes + 1e-9).rsqrt()
        scores.append(correlation - (both.sum(-1, keepdim=True) + 1).rsqrt())
    return torch.stack(scores).amax(0).clamp(min=1e-8)
