"""The channels that the ``fold`` encoder reads: a series, its guesses, and how those have done."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.heads.folding.filters import count_before, delayed, fading_means, mean_over
from td_core.heads.folding.guesses import N_GUESSES, N_NUDGES, Guesses, mean_of_peers

N_CLUES = 2 * N_GUESSES + N_NUDGES + 21


class Clues(NamedTuple):
    """What the network is told of the latest steps.

    Attributes:
        channels: ``(steps, series, N_CLUES)``, free of the series' unit.
        unit: ``(series,)``, about the size of the base guess's recent errors.
    """

    channels: Tensor
    unit: Tensor


def clues(
    z: Tensor,
    seen: Tensor,
    zero: Tensor,
    guesses: Guesses,
    evidence: Sequence[Tensor],
    lines: Sequence[Tensor],
    season: int,
    horizon: int,
    kept: int,
) -> Clues:
    """The channels of the last ``kept`` steps. The other arguments are those of ``guess``."""
    base, others = guesses.base, guesses.others
    count = count_before(seen)
    judged = seen * (count > 0)
    error = (z - base) * judged
    recent, usual = fading_means(error.abs(), judged, (0.15, 0.03))
    spread = mean_over((z - mean_over(z, seen)).square(), seen).sqrt()
    unit = usual[-1] + 0.1 * mean_over(error.abs(), judged) + 0.003 * spread + 1e-6
    # Errors of the first cycle say little, as no guess has a pattern there.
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
        *(strength / 3 for strength in (guesses.evidence, *evidence)),
    ]
    records = (records[-kept:] / unit[:, None] + 0.05).log()
    channels = [
        torch.stack([x.to(z.dtype).expand_as(shock) for x in singles], -1),
        (torch.cat([others[-kept:], guesses.nudges[-kept:]], -1) / unit[:, None]).asinh(),
        (3 * (records - records[..., -1:])).asinh(),
    ]
    return Clues(torch.cat(channels, -1), unit)
