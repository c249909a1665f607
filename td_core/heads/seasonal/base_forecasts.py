"""Simple forecasts of every step from the steps before it, which the network then weighs.

They carry a long window, any number of covariates and the other series to the network in a fixed
number of channels. The weights were trained on exactly these, so they must never change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.heads.seasonal.filters import (
    count_before,
    fading_means,
    mean_around,
    mean_over,
    regress,
)
from td_core.transforms.scalers import nonzero

N_BASE_FORECASTS, N_CORRECTIONS = 14, 8


class BaseForecasts(NamedTuple):
    """Forecasts of each step.

    Attributes:
        base: ``(steps, series)``, a level and a seasonal pattern.
        others: ``(steps, series, N_BASE_FORECASTS)``, whole forecasts less ``base``.
        corrections: ``(steps, series, N_CORRECTIONS)``, changes that may be added to any of them.
        evidence: ``(series,)``, for the correction that a regression combines.
    """

    base: Tensor
    others: Tensor
    corrections: Tensor
    evidence: Tensor


def mean_of_peers(x: Tensor, seen: Tensor, line: Tensor) -> Tensor:
    """At each step, the mean of the other series in the same line that are ``seen`` there."""

    def others(y: Tensor) -> Tensor:
        return torch.zeros_like(y).index_add(1, line, y).index_select(1, line) - y

    return others(x * seen) / others(seen).clamp(min=1)


def base_forecasts(
    z: Tensor,
    seen: Tensor,
    zero: Tensor,
    effects: Sequence[Tensor],
    seasons: Sequence[int],
    lines: Sequence[Tensor],
) -> BaseForecasts:
    """The forecasts for ``z``, which is ``(steps, series)`` and runs through the horizon.

    Args:
        z: Standardised values.
        seen: 1 where they were observed.
        zero: Where each series' zero lies, or NaN if the series goes below it.
        effects: Of the known and of the past covariates.
        seasons: The season, 1 for none, and then a longer one if there is any.
        lines: For each axis that has peers, a number for the line of each series.
    """
    season, effect = seasons[0], effects[0] + effects[1]
    plain = z - effect
    swing = plain - mean_around(plain, seen, season)
    quick, pattern = fading_means(swing, seen, (0.4, 0.08), season)
    has_pattern = (count_before(seen, season) > 0).to(z.dtype)
    smooth = mean_around(pattern, has_pattern, 3 + 2 * (season // 48))
    # In a series' first cycle there is no pattern yet, so the swing itself is taken out.
    steady = plain - torch.where(has_pattern > 0, pattern, swing)
    last, fast, middle, slow = fading_means(steady, seen, (1, 0.3, 0.08, 0.015))
    raw_last, raw_level, raw_mean = fading_means(z, seen, (1, 0.12, 0.01))
    repeated = torch.where(has_pattern > 0, fading_means(z, seen, (1,), season)[0], raw_last)
    usual = pattern + effect
    base = fast + usual
    others = [
        last + usual,
        middle + usual,
        slow + usual,
        fast + quick + effect,
        middle + smooth + effect,
        raw_last,
        raw_level,
        raw_mean,
        repeated,
        _median_of_cycles(z, seen, repeated, season),
        torch.where(has_pattern > 0, fading_means(z, seen, (0.2,), season)[0], raw_level),
        _at_like_effect(z - pattern, seen, effects[0], middle + effect) + pattern,
        torch.where(zero.isnan(), base, zero),
        base,
    ]

    sharp, broad, has_long = _long_season(steady, seen, seasons)
    unit = nonzero(mean_over((plain - raw_level).square(), seen).sqrt())
    swings = nonzero(mean_over(swing.square(), seen).sqrt())
    shapes = [swings * mean_of_peers(pattern / swings, has_pattern, line) for line in lines]
    events = [unit * mean_of_peers(sharp / unit, has_long, line) for line in lines]
    hints = [sharp, broad, pattern, *shapes, *events]
    columns = torch.stack(hints, -1)
    weights, evidence = regress(steady - middle, columns, seen * has_pattern)
    none = torch.zeros_like(z)
    corrections = [
        (columns * weights).sum(-1),
        broad,
        pattern / 2,
        sum(shapes, none) / len(lines) - pattern if lines else none,
        sum(events, none) / len(lines) if lines else sharp,
        _trend(steady, seen, season),
        *effects,
    ]
    return BaseForecasts(
        base, torch.stack(others, -1) - base[..., None], torch.stack(corrections, -1), evidence
    )


def _median_of_cycles(z: Tensor, seen: Tensor, latest: Tensor, season: int) -> Tensor:
    """The median of the last three observations at the same phase."""
    count, found = count_before(seen, season), [latest]
    for needed in (2, 3):
        earlier = fading_means(found[-1], seen, (1,), season)[0]
        found.append(torch.where(count >= needed, earlier, latest))
    low, high = torch.minimum(*found[:2]), torch.maximum(*found[:2])
    return torch.maximum(low, torch.minimum(high, found[2]))


def _at_like_effect(z: Tensor, seen: Tensor, effect: Tensor, fallback: Tensor) -> Tensor:
    """The recent level of the steps with, or without, a raised effect, such as promotions."""
    raised = (effect > 0).to(z.dtype)
    states = torch.stack([raised, 1 - raised], -1)
    weights = states * seen[..., None]
    levels = fading_means(z[..., None], weights, (0.05,))[0]
    return torch.where(
        (count_before(weights) * states).sum(-1) > 0, (levels * states).sum(-1), fallback
    )


def _long_season(x: Tensor, seen: Tensor, seasons: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """How the series moved one long season ago: step by step, smoothed, and whether it is known."""
    if len(seasons) < 2 or seasons[1] >= len(x):
        return (torch.zeros_like(x),) * 3  # type: ignore[return-value]
    season, long = seasons
    known = (count_before(seen, long) > 0).to(x.dtype)
    then = fading_means(x - mean_around(x, seen, long), seen, (0.25,), long)[0]
    around = mean_around(then, known, max(season, long // 24))
    level = fading_means(then, seen * known, (0.08,))[0]
    started = count_before(seen * known) > 0
    return (then - around) * known, (around - level) * known * started, known


def _trend(steady: Tensor, seen: Tensor, season: int) -> Tensor:
    """The usual change per step, times the steps that the level lags behind."""
    steps = torch.arange(len(seen), device=seen.device, dtype=seen.dtype)[:, None].expand_as(seen)
    rate = 0.5 / max(season, 12)
    both = torch.stack([steady, steps], -1)
    recent, older = fading_means(both, seen[..., None], (4 * rate, rate))
    rise, run = (recent - older).unbind(-1)
    return (
        rise / (run + 2) * (steps - fading_means(steps, seen, (0.3,))[0]) * (count_before(seen) > 0)
    )
