"""All that the network is told of a window, and all that it may copy from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.heads.analog import covariates as regression
from td_core.heads.analog.averages import delayed, mean, moving_mean, profile
from td_core.heads.analog.lags import lag_features, recent_levels, shifts_since, spans_of
from td_core.heads.analog.related import Groups, Signal, leader, neighbours
from td_core.heads.analog.scaling import Scaling, scaled
from td_core.transforms.imputation import last_observed

N_STEP_FEATURES, N_SERIES_FEATURES = 32, 23
N_PARTS = 4  # the series, two effects of its covariates, and its distance from its neighbours
_LEAST_UNIT = 2e-3


class Columns(NamedTuple):
    """The covariates of each series, ``(series, columns, steps + horizon)``, NaN where unknown.

    Attributes:
        n_past: How many of them, the first ones, are not read in the horizon.
        n_words: For each, the number of its words, or 0 if it is a number.
    """

    values: Tensor
    n_past: int
    n_words: Sequence[int]


class Context(NamedTuple):
    """A window and its horizon, ``length`` steps in all. The views are linear, then logarithmic.

    Attributes:
        unit: ``(series, views)``, the size of a usual error.
        n_seen: ``(series, 1)``, the observations.
        usable: ``(series, steps)``: where it, or a neighbour in its place, has a value.
        parts: ``(series, views, N_PARTS, length)``: the series, and what may be taken out of it
            before it is copied and be put back after.
        shifts: ``(series, views, N_PARTS, spans, length)``, their change of level since each lag.
        trends: ``(series, views, slopes, horizon)``, where its recent slopes lead.
        places: As in ``Effects``, if there are any.
        of_series: ``(series, N_SERIES_FEATURES)``.
        of_steps: ``(series, length, N_STEP_FEATURES)``.
        of_lags: ``(series, length, N_LAG_FEATURES)``.
    """

    scaling: Scaling
    unit: Tensor
    n_seen: Tensor
    usable: Tensor
    parts: Tensor
    shifts: Tensor
    trends: Tensor
    places: Tensor | None
    of_series: Tensor
    of_steps: Tensor
    of_lags: Tensor


def read_context(
    values: Tensor,
    columns: Columns | None,
    groups: Groups | None,
    seasons: Sequence[int],
    horizon: int,
) -> Context:
    """The context of ``(series, steps)`` values, which are NaN where unobserved."""
    seasons, steps = tuple(seasons) or (1,), values.shape[-1]
    length, spans = steps + horizon, spans_of(seasons)
    seen = (~values.isnan()).to(values)
    z, scaling = scaled(values)
    u = scaling.logarithmic(z)

    others, usable, likeness = u, seen, 0 * seen[:, :1]
    if groups is not None:
        others, present, likeness = neighbours(u * scaling.relative, seen, groups)
        others = torch.where(present > 0, scaling.within_reach(others / scaling.relative), u)
        usable = torch.maximum(seen, present * seen.amax(-1, keepdim=True))
    own = torch.where(seen > 0, u, others) * usable
    weight = 0.7 * seen + 0.3 * usable
    level, short, long = _decomposed(own, weight, seasons, length)
    u = torch.where(usable > 0, own, scaling.within_reach(level + short[:, :steps]))
    others = torch.where(usable > 0, others, u)
    views = torch.stack([torch.where(seen > 0, z, scaling.linear(u)), u], 1)
    unit, roughness = _unit(views, usable[:, None], seasons[0], spans[-1])

    x, sure = _drivers(u, seen, columns, groups, seasons, length)
    fits, evidence, places = u.new_zeros(u.shape[0], 2, 2, length), u.new_zeros(u.shape[0], 4), None
    if x is not None:
        fits, evidence, places = regression.effects(views, seen, x, short, seasons)
    apart = views - torch.stack([scaling.linear(others), others], 1)
    apart = apart * (groups is not None)
    past = torch.cat([views[:, :, None], fits[..., :steps], apart[:, :, None]], 2)
    levels = recent_levels(past, spans)
    now = levels[..., 2, -1:].expand(-1, -1, -1, horizon)
    parts = torch.cat([past, torch.cat([now[:, :, :1], fits[..., steps:], now[:, :, 3:]], 2)], -1)
    shifts = shifts_since(levels, length)

    size = unit[:, 1]
    plain = u - short[:, :steps] - fits[:, 1, 1, :steps]
    sizes = _step_sizes(u, usable, plain, level, others, levels[:, 1, 0, 2], seasons, length)
    sizes += [short, long, *(fits[:, 1] - levels[:, 1, 1:3, 2, -1:]).unbind(1)]
    changes = (views - delayed(views, 1))[:, 0] * usable * delayed(usable, 1) / unit[:, 0]
    # A step was either filled in from neighbours, or cut back as wild, or neither.
    cut = ((values - scaling.centre) / scaling.scale - z).abs().nan_to_num(0).clamp(max=400)
    marks = [seen, usable - seen - cut.log1p() / 3, seen * (values == 0), changes.asinh()]
    marks += [*(views * usable[:, None]).asinh().unbind(1)]
    oddness = 0 * short if places is None else places.square().sum(1).log1p()
    of_steps = [
        F.pad(torch.stack(marks, 1), (0, horizon)),
        (torch.stack(sizes, 1) / size[:, None]).asinh() / 1.5,
        torch.stack([oddness, _cycle_before(usable, seasons[-1], length)], 1),
        _clock(u, seasons, length).expand(u.shape[0], -1, -1),
    ]
    of_series = [_summary(values, seen, z, scaling, unit, seasons), roughness, likeness, sure]
    return Context(
        scaling,
        unit[..., 0],
        seen.sum(-1, keepdim=True),
        usable > 0,
        parts,
        shifts,
        _trends(
            torch.stack([scaling.linear(scaling.within_reach(plain)), plain], 1),
            shifts[:, :, 0],
            spans,
            horizon,
        ),
        places,
        torch.cat([*of_series, evidence], -1),
        torch.cat(of_steps, 1).mT,
        lag_features(u / size, usable, shifts[:, 1, 0] / size[:, None], seasons, length),
    )


def _decomposed(
    u: Tensor, weight: Tensor, seasons: Sequence[int], length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The level, and the patterns of the short and the long season through the horizon."""
    short, long, steps = seasons[0], seasons[-1], u.shape[-1]
    age = torch.arange(steps - 1, -1, -1, device=u.device).to(u)

    def around(span: int) -> tuple[Tensor, Tensor]:
        """The mean around each step, and a weight that is small where that is one-sided."""
        reach = span // 2, (span - 1) // 2
        whole = (age >= reach[1]) & (age < steps - reach[0])
        return moving_mean(u, weight, *reach), weight * (0.05 + 0.95 * whole)

    level, trust = around(short * math.ceil(5 / short))
    first = second = u.new_zeros(u.shape[0], length)
    if short > 1:
        first = profile(u - level, trust / (1 + (age / (8 * short)).square()), short, length)
    if long > short:
        slow, trust = around(long)
        second = profile(u - slow - first[:, :steps], trust, long, length)
    carried, latest = last_observed(level, weight > 0)
    start = mean(level, weight * (weight.cumsum(-1) <= 1))
    return torch.where(latest < 0, start, carried), first, second


def _unit(views: Tensor, usable: Tensor, season: int, span: int) -> tuple[Tensor, Tensor]:
    """``(series, views, 1)``: the size of a change; and how it differs by step, season and time."""
    age = torch.arange(views.shape[-1] - 1, -1, -1, device=views.device).to(views)
    lately, sizes = 1 / (1 + (age / (2 * span)).square()), []
    for lag in (1, max(season, 2)):
        both, change = usable * delayed(usable, lag), (views - delayed(views, lag)).abs()
        doubt = 0.5 / (1 + both.sum(-1, keepdim=True)).square() + _LEAST_UNIT
        sizes += [mean(change, both * lately) + doubt, mean(change, both) + doubt]
    step, all_steps, seasonal, all_seasons = sizes
    unit = ((0.8 * step + 0.2 * all_steps) * (0.8 * seasonal + 0.2 * all_seasons)).sqrt()
    return unit, torch.cat([step / seasonal, step / all_steps], -1)[:, 1].log()


def _drivers(
    u: Tensor,
    seen: Tensor,
    columns: Columns | None,
    groups: Groups | None,
    seasons: Sequence[int],
    length: int,
) -> tuple[Tensor | None, Tensor]:
    """Any known covariates, leaders and news of past covariates, and how sure the leaders are."""
    steps, found = u.shape[-1], []
    by_covariate = by_series = 0 * u[:, :1]
    n_past = 0 if columns is None else columns.n_past
    own = Signal.of(u, seen, seasons[0]) if n_past or groups is not None else None
    if columns is not None:
        x = columns.values
        if any(columns.n_words):
            surprise = regression.unexpected(u, seen, seasons)
            numbers = [
                regression.word_means(column, count, surprise, seen) if count else column
                for column, count in zip(x.unbind(1), columns.n_words, strict=True)
            ]
            x = torch.stack(numbers, 1)
        known, x = ~x[:, :n_past, :steps].isnan(), regression.covariate_scores(x, steps)
        found.append(x[:, n_past:])
        if own is not None and n_past:
            past = last_observed(x[:, :n_past, :steps].flatten(0, 1), known.flatten(0, 1))[0]
            signals = Signal.of(past.view(known.shape), known.to(u), seasons[0])
            first, sure = leader(own.news[:, None], signals, known.any(-1)[:, None], length)
            # What was new in a past covariate explains the same step, and none is expected ahead.
            news = F.pad(signals.news, (steps - signals.news.shape[-1], length - steps))
            found, by_covariate = [*found, first, news], sure[:, 0]
    if own is not None and groups is not None:
        signals = Signal(*map(groups.gathered, own))
        first, by_series = map(
            groups.scattered, leader(signals.news, signals, groups.affinity > 0, length)
        )
        found.append(first[:, None])
    return torch.cat(found, 1) if found else None, torch.cat([by_covariate, by_series], -1)


def _cycle_before(x: Tensor, period: int, length: int) -> Tensor:
    """At each step the value a period before, and in the horizon the last period's again."""
    steps = x.shape[-1]
    time = torch.arange(length, device=x.device)
    source = torch.where(time < steps, time, steps + (time - steps) % period) - period
    return x[..., source.clamp(min=0)] * (source >= 0)


def _step_sizes(
    u: Tensor,
    usable: Tensor,
    plain: Tensor,
    level: Tensor,
    others: Tensor,
    recent: Tensor,
    seasons: Sequence[int],
    length: int,
) -> list[Tensor]:
    """Differences in the logarithmic view. ``plain`` has no season, and no covariate's effect."""

    def change(x: Tensor, lag: int) -> Tensor:
        return (x - delayed(x, lag)) * delayed(usable, lag)

    short, long, now = max(seasons[0], 2), max(seasons[-1], 4), recent[:, -1:]
    past = [u - now, plain - plain[:, -3:].mean(-1, keepdim=True), plain - level, others - now]
    past += [change(u, 1), change(u, short), change(u, long), change(plain, 1), change(others, 1)]
    past.append(change(change(u, short), 1) * delayed(usable, short + 1))
    padded = F.pad(torch.stack(past) * usable, (0, length - u.shape[-1]))
    then = delayed(recent, seasons[-1])[:, -1:]
    cycles = zip((now, then), (seasons[0], seasons[-1]), strict=True)
    return [*padded, *(_cycle_before((u - at) * usable, n, length) for at, n in cycles)]


def _clock(u: Tensor, seasons: Sequence[int], length: int) -> Tensor:
    """``(8, length)``: where each step lies, from the origin."""
    time = torch.arange(length, device=u.device) - u.shape[-1]
    turns = [2 * math.pi / n * (time % n) for n in (seasons[0], seasons[-1])]
    waves = [wave(turn) for turn in turns for wave in (torch.sin, torch.cos)]
    middle = time + 0.5
    far = [middle.asinh() / 3, (middle / seasons[0]).asinh() / 2, middle.abs().rsqrt()]
    return torch.stack([*waves, *far, (time >= 0) * 1.0]).to(u)


def _trends(plain: Tensor, shifts: Tensor, spans: Sequence[int], horizon: int) -> Tensor:
    """The slopes over a few steps, a season and several, each followed for a limited time."""
    lead, steps = torch.arange(1, horizon + 1, device=plain.device), plain.shape[-1]
    few, season, several = (min(span, shifts.shape[-1] - 1) for span in spans[1:])
    rises = [
        plain[..., -1] - plain[..., -min(few + 1, steps)],
        shifts[..., 1, -1 - season],
        shifts[..., 2, -1 - several],
    ]
    reach = torch.stack([lead / (span + lead / 3) for span in spans[1:]]).to(plain)
    return torch.stack(rises, -1)[..., None] * reach


def _summary(
    values: Tensor, seen: Tensor, z: Tensor, scaling: Scaling, unit: Tensor, seasons: Sequence[int]
) -> Tensor:
    """What kind of series it is: how long, smooth, spiky, coarse, and near zero."""
    both = seen * delayed(seen, 1)
    change = (z - delayed(z, 1)).abs() * both
    grain = change.where(change > 1e-4, 10).amin(-1, keepdim=True)
    spikiness = mean(change.square(), both).sqrt() / (mean(change, both) + _LEAST_UNIT)
    count, one = seen.sum(-1, keepdim=True), torch.ones_like(grain)
    logs = [*unit.unbind(1), scaling.relative, count + 1, count / seasons[0] + 0.1, spikiness + 0.1]
    logs += [grain / unit[:, 0] + 0.01, seasons[0] * one, seasons[-1] / seasons[0] * one]
    flags = [scaling.floor.isfinite(), scaling.varies, scaling.relative == scaling.curvature]
    shares = [mean((values == 0).to(z), seen), mean(z.clamp(-5, 5) ** 3, seen).asinh()]
    return torch.cat([torch.cat(logs, -1).log() / 2.5, torch.cat(flags, -1).to(z), *shares], -1)
