"""What covariates add to a series, learnt from the window alone."""

import torch
from torch import Tensor

from td_core.heads.seasonal.filters import (
    autocorrelation,
    delayed,
    mean_around,
    mean_over,
    phase_means,
    regress,
)
from td_core.transforms.features import Features
from td_core.transforms.imputation import last_observed
from td_core.transforms.scalers import History, nonzero

_LARGEST = 6.0  # standard deviations; an effect is not extrapolated beyond
_PAST_LAGS = (0, 1, 2, 4, 7)
_LEAST_WIDTH = 29  # of the mean that stands for a series' level
_FEW = 5  # observations of a word, at which half of its mean effect is believed


def covariate_effects(
    z: Tensor, seen: Tensor, covariates: Tensor | None, features: Features, season: int, origin: int
) -> list[tuple[Tensor, Tensor]]:
    """For the known and then the past covariates: their effect on ``z``, and the evidence for it.

    Args:
        z: ``(steps, series)``, through the horizon.
        seen: 1 where it was observed.
        covariates: ``(steps, series, C)``, NaN where unknown.
        features: Their names and kinds.
        season: Steps per season.
        origin: The first step of the horizon. No past covariate is read from there on.
    """
    found = []
    for group in (features.known, features.past):
        effect, evidence = torch.zeros_like(z), torch.zeros_like(z[0])
        if covariates is not None and group:
            surprise, columns = _unexpected(z[..., None], seen, season)[..., 0], []
            for name in group:
                x = covariates[..., features.covariates.index(name)]
                if name in features.past:
                    x = torch.cat([x[:origin], torch.full_like(x[origin:], torch.nan)])
                if name in features.categories:
                    x = _by_word(x, len(features.categories[name]), surprise, seen)
                x = _standardised(x, origin)
                columns += _past_columns(x) if name in features.past else _known_columns(x)
            effect, evidence = _effect(surprise, torch.stack(columns, -1), seen, season)
        found.append((effect, evidence))
        z = z - effect
    return found


def _standardised(x: Tensor, origin: int) -> Tensor:
    past = History.of(x[None, :origin, :, None])
    mean, std = past.mean[0, :, 0], past.std[0, :, 0]
    return ((x - mean) / nonzero(std) * (std > 0)).clamp(-_LARGEST, _LARGEST)


def _by_word(words: Tensor, count: int, surprise: Tensor, seen: Tensor) -> Tensor:
    """In place of each word, how far the series was from the expected when that word came up."""
    index = words.nan_to_num(count).long().clamp(0, count)
    empty = surprise.new_zeros(count + 1, surprise.shape[1])
    totals, counts = (empty.scatter_add(0, index, x) for x in (surprise * seen, seen))
    return torch.where(words.isnan(), torch.nan, (totals / (counts + _FEW)).gather(0, index))


def _known_columns(x: Tensor) -> list[Tensor]:
    """The covariate and, with less weight, a curve in it and its step before."""
    x = x.nan_to_num()
    return [x, 0.3 * x.abs(), 0.3 * delayed(x, 1)]


def _past_columns(x: Tensor) -> list[Tensor]:
    """Lags of the covariate. Where it is unknown, it returns to its mean at its usual pace."""
    known, x = ~x.isnan(), x.nan_to_num()
    last, when = (part[0] for part in last_observed(x[None], known[None]))
    since = torch.arange(len(x), device=x.device)[:, None] - when
    filled = last * autocorrelation(x, known) ** since
    return [delayed(filled, lag) for lag in _PAST_LAGS]


def _unexpected(x: Tensor, seen: Tensor, season: int) -> Tensor:
    """``(steps, series, C)`` less its level and its seasonal pattern."""
    seen = seen[..., None]
    x = x - mean_around(x, seen, season * -(-_LEAST_WIDTH // season))
    cycles = seen.sum(0) / season
    return x - phase_means(x, seen, season) * cycles / (cycles + 1)


def _effect(surprise: Tensor, columns: Tensor, seen: Tensor, season: int) -> tuple[Tensor, Tensor]:
    # Errors that linger would pass for evidence, so most of what carries over is taken out.
    carried = 0.7 * autocorrelation(surprise, seen) * delayed(seen, 1)
    changes = _unexpected(columns, seen, season)
    coefficients, evidence = regress(
        surprise - carried * delayed(surprise, 1),
        changes - carried[..., None] * delayed(changes, 1),
        seen,
    )
    effect = (columns * coefficients).sum(-1)
    return effect - mean_over(effect, seen), evidence
