"""Made-up covariates, and what they do to a series, in units of its noise."""

from typing import NamedTuple

import numpy as np

from data_modules.sources.synthetic.calendar import Calendar
from data_modules.sources.synthetic.sampler import Array, Sampler
from data_modules.sources.synthetic.signals import pattern

_LONGEST_LEAD = 16


class Driver(NamedTuple):
    """A covariate's values, its effect, and a factor on the finished series, as of a closure."""

    value: Array
    effect: Array
    factor: Array | float = 1.0


def known_covariate(draw: Sampler, calendar: Calendar) -> Driver:
    """A promotion, a price, the weather, a holiday or a closure. It may have no effect."""
    kinds = (_promotion, _price, _weather, _days_off, _closure)
    shares = (0.1, 0.07, 0.48, 0.28, 0.07) if calendar.per_day > 1 else (0.27, 0.2, 0.26, 0.17, 0.1)
    value, effect, factor = kinds[draw.random.choice(len(kinds), p=shares)](draw, calendar)
    return Driver(value, effect * draw.chance(0.7), factor)


def past_covariate(draw: Sampler, calendar: Calendar) -> Driver:
    """A series that moves with the target or ahead of it. It may have no effect."""
    sudden = draw.per_lattice() < 0.3  # new at each step and felt at once, as a shower is
    value = np.where(sudden, draw.own(), draw.wander(draw.scale(0.3, 60)))
    lead = (_LONGEST_LEAD * draw.per_lattice() ** 2 * 1.06).astype(int) * ~sudden
    effect = draw.lingering(_delayed(value, lead), draw.uniform(0, 0.7) * draw.chance(0.5))
    effect = effect * draw.noise(1, shared=3) * draw.scale(0.3, 12) * draw.chance(0.55)
    return Driver(value + draw.own() * draw.scale(0.01, 0.5), effect)


def followed(draw: Sampler) -> Array:
    """An effect that reaches each series of a lattice after a delay of its own."""
    kept = np.exp(-1 / (0.3 * 200 ** draw.per_lattice()))
    shared = draw.lingering(draw.common(), kept) * np.sqrt(1 - kept**2)
    delay = draw.random.random((*draw.series, 1)) * (1 + _LONGEST_LEAD * draw.per_lattice())
    return _delayed(shared, delay.astype(int)) * draw.scale(1, 20)


def _delayed(x: Array, steps: Array) -> Array:
    return np.take_along_axis(x, (np.arange(x.shape[-1]) - steps).clip(0), -1)


def _on(draw: Sampler, calendar: Calendar) -> Array:
    length = np.round(draw.scale(0.6, 16)) * max(1, calendar.per_day // 2)
    return draw.spells(length, draw.scale(0.02, 0.55)) * 1.0


def _promotion(draw: Sampler, calendar: Calendar) -> Driver:
    on = _on(draw, calendar)
    strength = np.exp(draw.wander(draw.scale(1, 60)) * draw.uniform(0, 0.6))
    fading = draw.lingering(np.diff(on, prepend=0), draw.uniform(0.1, 0.9)) * draw.uniform(0, 0.5)
    lift = (on * strength + fading * draw.chance(0.4)) * draw.scale(0.5, 15)
    return Driver(on, lift * np.where(draw.chance(0.85), 1, -1))


def _price(draw: Sampler, calendar: Calendar) -> Driver:
    depth = draw.wander(draw.scale(1, 50)).clip(-1.5, 3) * 0.4 + 1
    usual = np.cumsum(draw.events(draw.scale(0.005, 0.2)) * draw.own(), -1) * draw.scale(0.05, 0.4)
    cut = _on(draw, calendar) * depth * draw.chance(0.85)
    return Driver(usual - cut, (cut - usual * draw.uniform(0.3, 1.2)) * draw.scale(0.5, 8))


def _weather(draw: Sampler, calendar: Calendar) -> Driver:
    day = max(calendar.per_day, 1)
    x = draw.smooth(day * draw.scale(0.15, 8)) + draw.wander(draw.scale(0.5, 10)) * draw.scale(
        0.03, 0.8
    )
    x = x + draw.sometimes(0.15, lambda: 4 * draw.own())  # a setting that is chosen at each step
    if calendar.per_year > 1:
        x = x + np.sin(2 * np.pi * calendar.turn) * draw.uniform(0, 3) * draw.chance(0.7)
    if day > 2:
        x = x + pattern(draw, day, 0.1, 0.7) * draw.uniform(0, 1.3)
    x = (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-9)
    x = np.where(draw.per_lattice() < 0.2, (x - draw.uniform(0, 1.3)).clip(0) ** 1.5 * 2, x)  # rain
    comfort, bend = 0.7 * draw.noise(1), draw.noise(1) * draw.chance(0.6)
    felt = x * draw.noise(1, shared=3) + np.abs(x - comfort) ** draw.uniform(1, 1.8) * bend
    kept = np.exp(-1 / (day * draw.scale(0.01, 0.3 if day > 1 else 2)))
    felt = draw.lingering(felt, kept) * (1 - kept)
    return Driver(x, felt * draw.scale(0.3, 8))


def _days_off(draw: Sampler, calendar: Calendar) -> Driver:
    """Holidays, or all days off. The series' own kind decides what they do, or else this does."""
    weekend = (calendar.weekday >= 5) & bool(calendar.per_day) & (draw.per_lattice() < 0.35)
    off = (calendar.holiday | weekend) * 1.0
    effect = off * draw.noise(1, shared=3) * draw.scale(1, 10) * draw.chance(0.4)
    return Driver(np.where(draw.per_lattice() < 0.3, 1 - off, off), effect)


def _closure(draw: Sampler, calendar: Calendar) -> Driver:
    length = np.round(draw.scale(0.6, 6)) * max(calendar.per_day, 1)
    closed = np.where(
        draw.chance(0.5), calendar.holiday, draw.spells(length, draw.scale(0.005, 0.1))
    )
    return Driver(closed * 1.0, np.zeros(1), 1 - closed * np.minimum(draw.uniform(0.5, 2.5), 1))
