"""The loss of pretraining, which is free of each series' unit."""

import torch
from torch import Tensor

from td_core.heads.seasonal.readout import LEVELS
from td_core.transforms.scalers import nonzero

_SOFT_LIMIT = 6  # in usual errors; a loss past it grows only with its logarithm
_MEAN_WEIGHT = 0.1
# The median is the forecast that most users read.
_LEVEL_WEIGHTS = (0.5, 1, 1, 2.5, 1, 1, 0.5)


def usual_error(values: Tensor, season: int) -> Tensor:
    """``(B, 1, N, F)``: how far off the last step or season has been, lately and overall."""
    lately, errors = max(3 * season, 24), []
    for lag in (1, min(season, values.shape[1] - 1)):
        change = (values[:, lag:] - values[:, :-lag]).abs()
        both = torch.stack(
            [part.nanmean(1, keepdim=True) for part in (change, change[:, -lately:])]
        )
        errors.append(both.nanmean(0))
    step, seasonal = errors
    return (0.93 * torch.where(seasonal.isnan(), step, seasonal) + 0.07 * step).nan_to_num()


def losses(forecast: Tensor, targets: Tensor, unit: Tensor) -> Tensor:
    """The loss of each target, from the quantiles at ``LEVELS`` and the mean. ``unit`` may be 0."""
    misses = (targets.nan_to_num()[..., None] - forecast) / nonzero(unit)[..., None]
    levels, weights = forecast.new_tensor([LEVELS, _LEVEL_WEIGHTS])
    pinball = 2 * torch.maximum(levels * misses[..., :-1], (levels - 1) * misses[..., :-1])
    # Softened per series, so that within one the quantiles stay unbiased.
    size = (pinball[..., LEVELS.index(0.5)].detach() * ~targets.isnan()).mean(1, keepdim=True)
    softening = (1 + (size / _SOFT_LIMIT).square()).rsqrt()
    # Any weight that ignores the target keeps the least squared error at the mean.
    width = ((forecast[..., -2] - forecast[..., 0]).detach() / nonzero(unit) / 3).clamp(min=1)
    error = misses[..., -1] / width
    squared = width * torch.nn.functional.huber_loss(error, torch.zeros_like(error), "none", 8.0)
    return softening * ((pinball * weights).sum(-1) / weights.sum() + _MEAN_WEIGHT * squared)
