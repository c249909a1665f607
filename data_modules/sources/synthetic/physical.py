"""Made-up series from instruments: the weather, and machines."""

import numpy as np

from data_modules.sources.synthetic import signals
from data_modules.sources.synthetic.calendar import Calendar
from data_modules.sources.synthetic.sampler import Array, Sampler


def weather(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Temperature, pollution, humidity, wind, rain or sunshine. None knows the day of the week."""
    day = max(calendar.per_day, 1)
    fronts = draw.smooth(day * draw.scale(0.15, 4)) * draw.scale(0.15, 1.5)
    fronts = fronts + draw.wander(day * draw.scale(0.3, 20)) * draw.scale(0.05, 1)
    gusts = signals.noise(draw, 1) * draw.scale(0.004, 0.4)
    gusts = gusts + draw.smooth(day * draw.scale(0.02, 0.2)) * draw.scale(0.02, 0.5)
    turn = 2 * np.pi * (calendar.turn + draw.uniform(0, 0.1))
    year = np.cos(turn) + np.cos(2 * turn + 6 * draw.uniform()) * draw.uniform(0, 0.3)
    year = year * draw.scale(0.2, 4) * draw.chance(0.9) * (calendar.per_year > 1)
    x = (fronts + gusts) * (1 + np.cos(turn) * draw.uniform(-0.4, 0.4)) + year + 0.2 * effect
    clear = 1 / (
        1 + np.exp(-draw.smooth(day * draw.scale(0.1, 2)) * draw.scale(0.4, 3) - draw.uniform(0, 3))
    )
    sun: Array = np.ones(1)
    if day > 2:
        height = np.cos(2 * np.pi * (calendar.time / day + draw.uniform(0, 0.05)))
        sun = (height + draw.uniform(-0.3, 0.4) + 0.2 * np.cos(turn)).clip(0)
        kept = np.exp(-1 / day / draw.scale(0.02, 0.3))
        warmth = draw.lingering((sun - 0.35) * clear, kept) * (1 - kept) * 4
        cycle = np.where(draw.chance(0.6), warmth, signals.pattern(draw, day, 0.45) * clear)
        x = x + cycle * draw.scale(0.15, 5) * draw.chance(0.92)
    z = (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-9)
    forms = {
        0.42: z + draw.noise(1) + draw.scale(0.5, 40),
        0.66: np.exp((z * draw.uniform(0.25, 1.1)).clip(max=6)),
        0.73: 1 / (1 + np.exp(-z * draw.uniform(0.5, 2) - draw.uniform(0, 2))),
        0.81: np.abs(z + draw.uniform(0, 2)),
        0.91: (z + draw.own() * draw.uniform(0, 1) - draw.uniform(-0.3, 1.6)).clip(0) ** 1.6,
    }
    form = draw.uniform()
    sunshine = sun * clear * np.exp(0.1 * (gusts + year))
    return np.select([form < limit for limit in forms], list(forms.values()), sunshine)


def machine(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Waves, pulses, ramps and settings that switch, often with a period that nobody declared."""
    unknown = draw.scale(3, max(6, min(draw.steps / 3, 400)))
    period = np.where(draw.chance(0.5), unknown, np.round(unknown))
    period = np.where(draw.chance(0.4) & (calendar.season > 1), calendar.season, period)
    slip = np.cumsum(draw.noise(), -1) * draw.scale(0.002, 0.1) * draw.chance(0.3) / np.sqrt(period)
    turn = ((draw.time + 0.5) / period + draw.uniform() + slip) % 1
    wave = (
        np.sin(2 * np.pi * turn)
        + np.sin(4 * np.pi * turn + 6 * draw.uniform()) * draw.uniform() ** 2
    )
    form = draw.uniform()
    cycle = np.select(
        [form < 0.5, form < 0.8], [wave, 2.0 * (turn < draw.scale(0.03, 0.6))], 3 * turn
    )
    cycle = cycle * np.exp(draw.wander(period * draw.scale(0.5, 20)) * draw.scale(0.005, 0.4))
    second = draw.sometimes(
        0.25, lambda: np.sin(2 * np.pi * draw.time / draw.scale(3, 300)) * draw.scale(0.1, 2)
    )
    settings = draw.regimes(draw.scale(0.003, 0.15))
    settings = np.where(draw.chance(0.4), settings > draw.uniform(-1, 1), settings)
    kept = np.exp(-1 / draw.scale(0.1, 20))
    settings = (
        draw.lingering(settings * 1.0, kept) * (1 - kept) * draw.scale(0.2, 4) * draw.chance(0.35)
    )
    curve = draw.smooth(draw.scale(3, 300)) * draw.scale(0.05, 4) * draw.chance(0.45)
    line = draw.time / draw.steps * draw.noise(1) * draw.scale(0.3, 30) * draw.chance(0.4)
    size = draw.scale(0.003, 0.6)
    x = cycle * draw.chance(0.6) + second + settings + curve + line
    x = x + (signals.noise(draw, 1) * draw.chance(0.85) + effect) * size
    lowest = x.min(-1, keepdims=True) - x.std(-1, keepdims=True) * draw.scale(
        0.01, 30
    ) * draw.chance(0.8)
    return x - lowest * draw.chance(0.7)


def steady(draw: Sampler, calendar: Calendar, effect: Array) -> Array:
    """Rare sales, at a rate that stays as it is, drifts, or dies away."""
    drift = draw.wander(draw.scale(5, 500)) * draw.scale(0.1, 1.2) * draw.chance(0.6)
    decline = draw.time / draw.steps * draw.uniform(-3, 1) * draw.chance(0.25)
    log = drift + decline + (0.15 * effect).clip(-3, 3) + 0.5 * draw.own(1)
    if calendar.season > 1:
        log = log + draw.sometimes(
            0.35, lambda: signals.pattern(draw, calendar.season).clip(-3, 3) * draw.scale(0.05, 0.6)
        )
    return signals.counts(draw, np.exp(log) * draw.scale(0.03, 4))
