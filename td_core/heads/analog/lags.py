"""How each lag has done lately, and how far the level has moved since that lag.

Lags run backwards along the last axis, from ``length - 1`` steps down to 0.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.heads.analog.averages import mean, moving_mean, profile

N_SPANS, N_SLOPES, N_LAG_FEATURES, N_PRIORS = 4, 3, 28, 4
_MOST_COMPARED = 32  # steps of a span, by which a lag is judged


def spans_of(seasons: Sequence[int]) -> tuple[int, int, int, int]:
    """The steps over which a recent level is measured: one, a few, a season, and several."""
    season = seasons[0] if seasons[0] > 3 else 6
    return 1, max(2 + (season > 4), season // 8), season, (7 if len(seasons) > 1 else 3) * season


def recent_levels(x: Tensor, spans: Sequence[int]) -> Tensor:
    """``(..., spans, steps)``: the mean of the latest steps, at each step."""
    every = torch.ones_like(x.flatten(0, -2)[0])
    return torch.stack([x, *(moving_mean(x, every, span - 1) for span in spans[1:])], -2)


def shifts_since(levels: Tensor, length: int) -> Tensor:
    """For each lag, how far the ``levels`` have moved since then."""
    first = levels[..., :1].expand(*levels.shape[:-1], length - levels.shape[-1])
    return levels[..., -1:] - torch.cat([first, levels], -1)


def lag_features(
    x: Tensor, usable: Tensor, shifts: Tensor, seasons: Sequence[int], length: int
) -> Tensor:
    """``(series, length, N_LAG_FEATURES)``. The first ``N_PRIORS`` speak for a lag by themselves.

    Args:
        x: ``(series, steps)``, in units of a usual error.
        usable: 1 where it has a value.
        shifts: ``(series, spans, length)``, in the same units.
    """
    steps, short, long = x.shape[-1], seasons[0], seasons[-1]
    lag = torch.arange(length - 1, -1, -1, device=x.device)
    judged = [_errors(x, usable, min(span, steps), short) for span in spans_of(seasons)[1:]]
    plain, centred, tried = (
        F.pad(torch.stack(part, 1), (length - steps, 0)) for part in zip(*judged, strict=True)
    )
    tried = tried * (lag > 0)
    known = (tried > 0).to(x)
    plain, centred = ((part + 0.1).log() * known for part in (plain, centred))
    better, steadier = ((mean(part, tried) - part) * known for part in (plain, centred))
    alike = [profile(better[:, 2:], tried[:, 2:], period, own=True) for period in (short, long)]
    by_lag = [
        (lag % short == 0) * float(short > 1),
        (lag % long == 0) * float(long > short),
        -(lag / short).log1p() / 4,
    ]
    priors = torch.cat([torch.stack(by_lag).to(x).expand(x.shape[0], -1, -1), better[:, 2:] / 2], 1)
    rest = [(lag + 1).log() / 4]
    for period in (short, long):
        apart = (lag + period // 2) % period - period // 2
        turn = 2 * math.pi / period * apart
        rest += [turn.cos(), turn.sin(), apart.asinh() / 3, 1 / (1 + apart.square() / 4)]
    own = [better[:, :2], steadier[:, 1:], plain / 2, tried[:, 1:], *alike, shifts.asinh() / 2]
    return torch.cat([priors, torch.stack(rest).to(x).expand(x.shape[0], -1, -1), *own], 1).mT


def _errors(x: Tensor, usable: Tensor, span: int, season: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each lag's mean error in the last ``span`` steps, that less its bias, and the share tried."""
    stride = math.ceil(span / _MOST_COMPARED)
    while math.gcd(stride, season) > 1:  # Or only some phases would be compared.
        stride += 1

    def at_each_lag(y: Tensor) -> Tensor:
        return F.pad(y, (span - 1, 0)).unfold(-1, span, 1)[..., (span - 1) % stride :: stride]

    then, both = at_each_lag(x), at_each_lag(usable)
    both = both * both[:, -1:]
    count = both.sum(-1, keepdim=True)
    share, change = both / count.clamp(min=1), then[:, -1:] - then
    bias = (change * share).sum(-1, keepdim=True)
    plain, centred = ((error.abs() * share).sum(-1) for error in (change, change - bias))
    return plain, centred, count[..., 0] / both.shape[-1]
