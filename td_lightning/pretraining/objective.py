"""The loss of pretraining, which is free of each series' unit."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_WIDTH = 0.1  # in usual errors. A series with no noise would otherwise be all that counts.
_MEDIAN_WEIGHT = 2.0  # beside the others' 1: it is the forecast that most users read
_MEAN_WEIGHT, _MEAN_DELTA = 0.15, 8.0


def usual_error(values: Tensor, season: int) -> tuple[Tensor, Tensor]:
    """``(B, 1, N, F)`` twice: the mean size of a change, and the root of its mean square.

    The changes are by step or by season, whichever are smaller. With none, both are 0.
    """
    sizes = []
    for lag in (1, max(1, min(season, values.shape[1] // 2))):
        change = (values[:, lag:] - values[:, :-lag]).abs()
        lately = change[:, -max(6 * season, 48) :]
        mean = torch.stack([part.nanmean(1, keepdim=True) for part in (change, lately)]).nanmean(0)
        sizes.append(torch.stack([mean, change.square().nanmean(1, keepdim=True).sqrt()]))
    step, seasonal = sizes
    unit, spread = (0.9 * step.fmin(seasonal) + 0.1 * step).nan_to_num()
    # A lone value is all that there is to measure by.
    level = 0.1 * values.abs().nanmean(1, keepdim=True).nan_to_num()
    return unit.where(unit > 0, level), spread


def losses(
    forecast: Tensor, targets: Tensor, levels: Sequence[float], unit: Tensor, spread: Tensor
) -> Tensor:
    """The loss of each target, from the quantiles at ``levels`` and the mean.

    Each series' pinball loss is measured in the width of its own intervals, as a likelihood
    would be. So easy and hard series count alike, and no weight depends on the targets, which
    would bias the quantiles. ``unit`` must be positive.
    """
    misses = (targets.nan_to_num()[..., None] - forecast) / unit[..., None]
    at = torch.tensor(levels, dtype=forecast.dtype).to(forecast.device, non_blocking=True)
    weights = 1 + (_MEDIAN_WEIGHT - 1) * (at == 0.5)
    pinball = 2 * torch.maximum(at * misses[..., :-1], (at - 1) * misses[..., :-1])
    fixed = misses.detach()
    inner, outer = (
        fixed[..., levels.index(0.1)] - fixed[..., levels.index(0.9)],
        fixed[..., 0] - fixed[..., -2],
    )
    width = (0.25 * inner + 0.02 * outer).mean(1, keepdim=True) + _LEAST_WIDTH
    deviation = width + outer.mean(1, keepdim=True) / 6 + (spread / unit).clamp(max=10) / 4
    error = misses[..., -1] / deviation
    squared = F.huber_loss(error, torch.zeros_like(error), "none", _MEAN_DELTA)
    loss = (pinball * weights).sum(-1) / weights.sum() / width + _MEAN_WEIGHT * squared
    # One wild target moves the weights no more than another, but would swamp the logged loss.
    return loss + (4 * (loss / 4).asinh() - loss).detach() + width.log()
