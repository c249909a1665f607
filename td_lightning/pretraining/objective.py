"""The loss of pretraining, which is free of each series' unit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_WIDTH = 0.1  # in usual errors. A series with no noise would otherwise be all that counts.
_MEDIAN_WEIGHT = 2.0  # beside the others' 1: it is the forecast that most users read
_MEAN_WEIGHT, _MEAN_DELTA = 0.35, 8.0
# A quantile that is to be zero is trained to lie this many usual errors below. The floor then
# makes it exactly zero.
_MARGIN = 0.3


class Yardsticks(NamedTuple):
    """What a series' window says of its errors. Each is ``(B, 1, N, F)``.

    Attributes:
        unit: The mean size of a change by step or by season, whichever is less. It may be 0.
        spread: The root of the mean square of that change.
        rests: Whether the series has been zero, and never less.
    """

    unit: Tensor
    spread: Tensor
    rests: Tensor

    @classmethod
    def of(cls, values: Tensor, season: int) -> "Yardsticks":
        """Those of ``(B, T, N, F)`` values."""
        sizes = []
        for lag in (1, max(1, min(season, values.shape[1] // 2))):
            change = (values[:, lag:] - values[:, :-lag]).abs()
            both = change, change[:, -max(6 * season, 48) :]
            mean = torch.stack([part.nanmean(1, keepdim=True) for part in both]).nanmean(0)
            sizes.append(torch.stack([mean, change.square().nanmean(1, keepdim=True).sqrt()]))
        step, seasonal = sizes
        unit, spread = (0.9 * step.fmin(seasonal) + 0.1 * step).nan_to_num()
        # A lone value is all that there is to measure by.
        level = 0.1 * values.abs().nanmean(1, keepdim=True).nan_to_num()
        rests = values.nan_to_num(1).amin(1, keepdim=True) == 0
        return cls(unit.where(unit > 0, level), spread, rests)

    def floored(self, forecast: Tensor) -> Tensor:
        """``forecast`` as the model gives it out."""
        return torch.where(self.rests[..., None], forecast.clamp(min=0), forecast)


def losses(forecast: Tensor, targets: Tensor, levels: Sequence[float], by: Yardsticks) -> Tensor:
    """The loss of each target, from the quantiles at ``levels`` and the mean.

    Each series' pinball loss is measured in the width of its own intervals, as a likelihood
    would be. So easy and hard series count alike, and no weight depends on the targets, which
    would bias the quantiles.
    """
    unit = by.unit.where(by.unit > 0, 1)
    forecast, truth = forecast / unit[..., None], targets.nan_to_num() / unit
    quantiles, zero = forecast[..., :-1], (by.rests & (targets == 0))[..., None]
    misses = truth[..., None] - torch.where(zero, (quantiles + _MARGIN).relu(), quantiles)
    at = torch.tensor(levels, dtype=forecast.dtype).to(forecast.device, non_blocking=True)
    weights = 1 + (_MEDIAN_WEIGHT - 1) * (at == 0.5)
    pinball = (2 * torch.maximum(at * misses, (at - 1) * misses) * weights).sum(-1) / weights.sum()

    shown = by.floored(quantiles.detach()).mean(1, keepdim=True)
    inner = shown[..., levels.index(0.9)] - shown[..., levels.index(0.1)]
    outer = shown[..., -1] - shown[..., 0]
    width = 0.25 * inner + 0.02 * outer + _LEAST_WIDTH
    error = (truth - forecast[..., -1]) / (width + outer / 6 + (by.spread / unit).clamp(max=10) / 4)
    squared = F.huber_loss(error, torch.zeros_like(error), "none", _MEAN_DELTA)
    loss = pinball / width + _MEAN_WEIGHT * squared
    # One wild target moves the weights no more than another, but would swamp the logged loss.
    return (loss - loss.detach()) + 4 * (loss.detach() / 4).asinh() + width.log()
