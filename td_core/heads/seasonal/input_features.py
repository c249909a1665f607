"""The channels that the ``fold`` encoder reads: a series, its base forecasts and their errors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.heads.seasonal.base_forecasts import (
    N_BASE_FORECASTS,
    N_CORRECTIONS,
    BaseForecasts,
    mean_of_peers,
)
from td_core.heads.seasonal.filters import count_before, delayed, fading_means, mean_over

N_INPUT_FEATURES = 2 * N_BASE_FORECASTS + N_CORRECTIONS + 21


class InputFeatures(NamedTuple):
    """What the network is told of the latest steps.

    Attributes:
        channels: ``(steps, series, N_INPUT_FEATURES)``, free of the series' unit.
        unit: ``(series,)``, about the size of the base forecast's recent errors.
    """

    channels: Tensor
    unit: Tensor


def input_features(
    z: Tensor,
    seen: Tensor,
    zero: Tensor,
    forecasts: BaseForecasts,
    evidence: Sequence[Tensor],
    lines: Sequence[Tensor],
    season: int,
    horizon: int,
    kept: int,
) -> InputFeatures:
    """The channels of the last ``kept`` steps. The rest is as for ``base_forecasts``."""
    base, others = forecasts.base, forecasts.others
    count = count_before(seen)
    judged = seen * (count > 0)
    error = (z - base) * judged
    recent, usual = fading_means(error.abs(), judged, (0.15, 0.03))
    spread = mean_over((z - mean_over(z, seen)).square(), seen).sqrt()
    unit = usual[-1] + 0.1 * mean_over(error.abs(), judged) + 0.003 * spread + 1e-6
    # Errors of the first cycle say little, as no forecast has a pattern there.
    fair = judged * torch.where(count_before(seen, season) > 0, 1, 0.01)
    misses = (error[..., None] - others).abs()
    records = fading_means(misses, fair[..., None], (0.025,))[0]
    is_zero = seen * ((z - zero).abs() < 1e-4 * spread)
    zeros = fading_means(is_zero, seen, (0.05,))[0]
    steps = torch.arange(len(z), device=z.device, dtype=z.dtype)[:, None].expand_as(z)
    since = (steps - fading_means(steps, seen, (1,))[0]) * (count > 0)
    centre = fading_means(z, seen, (0.1,))[0][-1]
    change = (z - delayed(z, 1)) * seen * delayed(seen, 1)

    def scaled(x: Tensor) -> Tensor:
        return (x[-kept:] / unit).asinh()

    shock = scaled(error)
    shared = sum((mean_of_peers(shock, judged[-kept:], line) for line in lines), 0 * shock)
    singles = [
        seen[-kept:],
        (steps[-kept:] >= len(z) - horizon).to(z.dtype),
        is_zero[-kept:],
        zeros[-kept:],
        scaled((z - centre) * seen),
        scaled(base - centre),
        scaled(change),
        shock,
        shock.abs(),
        2 * shared / max(len(lines), 1),
        (recent[-kept:] / unit + 0.05).log(),
        (usual[-kept:] / unit + 0.05).log(),
        scaled(base - zero).nan_to_num() / 2,
        ~zero.isnan(),
        (since[-kept:] - 1).clamp(min=0).log1p() / 2,
        count[-kept:].log1p() / 3,
        (count[-kept:] / season).log1p() / 2,
        unit.new_full((), math.log(season) / 3),
        *(strength / 3 for strength in (forecasts.evidence, *evidence)),
    ]
    records = (records[-kept:] / unit[:, None] + 0.05).log()
    channels = [
        torch.stack([x.to(z.dtype).expand_as(shock) for x in singles], -1),
        (torch.cat([others[-kept:], forecasts.corrections[-kept:]], -1) / unit[:, None]).asinh(),
        (3 * (records - records[..., -1:])).asinh(),
    ]
    return InputFeatures(torch.cat(channels, -1), unit)
