"""The parts of a made-up series, in units of its noise."""

from collections.abc import Sequence

import numpy as np

from data_modules.sources.synthetic.sampler import Array, Sampler


def level(draw: Sampler, season: int) -> Array:
    """A drifting level, with trends, slow cycles and sudden shifts."""
    pace = (12 / max(season, 12)) ** 0.5  # Fine steps drift less.
    walk = draw.lingering(draw.heavy(), np.exp(-1 / draw.scale(15, 8000)))
    walk = walk * draw.scale(0.015, 1.5) * pace * draw.chance(0.85)
    swell = (
        draw.wander(draw.scale(2, 60))
        * draw.scale(0.2, 4)
        * draw.chance(0.3 if season < 20 else 0.7)
    )
    slope = draw.wander(draw.scale(4, 150)) * draw.scale(0.005, 0.4) * draw.chance(0.3)
    slope = slope + (draw.noise(1) + 0.4) * draw.scale(0.003, 0.5) * draw.chance(0.45)
    shifts = draw.events(draw.scale(0.002, 0.025) * pace) * draw.noise() * draw.scale(1, 10)
    shifts = draw.lingering(shifts, np.exp(-1 / draw.scale(4, 3000))) * draw.chance(0.5)
    period = draw.scale(5, 80)
    turns = draw.time / period + np.cumsum(draw.noise(), -1) * draw.scale(0.003, 0.08)
    cycle = (
        np.sin(2 * np.pi * turns) * draw.scale(0.5, 6) * draw.chance(0.2 if season == 1 else 0.04)
    )
    return (
        walk + swell + np.cumsum(slope, -1) * pace**3 * (0.3 if season == 7 else 1) + shifts + cycle
    )


def _shapes(draw: Sampler, period: int, count: int, roughness: Array) -> Array:
    """``(..., count, period)``: patterns of variance about 1, smooth at low ``roughness``."""
    harmonics = np.arange(1, period // 2 + 1)
    weights = (harmonics ** -(2.5 * (1 - roughness)))[..., None, :]
    weights = weights / np.sqrt((weights**2).sum(-1, keepdims=True))
    parts = draw.noise(2 * count * len(harmonics), shared=2).reshape(*draw.series, 2, count, -1)
    spectrum = (parts[..., 0, :, :] + 1j * parts[..., 1, :, :]) * weights
    padding = np.zeros((*spectrum.shape[:-1], 1))
    return np.fft.irfft(np.concatenate([padding, spectrum], -1), period) * period / 2


def pattern(draw: Sampler, period: int, roughest: float = 1, change: Array | float = 1) -> Array:
    """A seasonal pattern of variance about 1, whose shape and size change from cycle to cycle."""
    cycles, roughness = -(-draw.steps // period), draw.uniform(0, roughest)
    shapes = _shapes(draw, period, cycles + 1, roughness)
    shape, changes = shapes[..., :1, :], shapes[..., 1:, :]
    peaked = np.sinh(shape) * 0.4 + np.exp(shape.clip(max=3)) * 0.25
    shape = np.where(draw.chance(0.4)[..., None], peaked, shape)
    kept = np.exp(-1 / draw.scale(1, 200))[..., None]
    drift = draw.lingering(changes.swapaxes(-1, -2), kept).swapaxes(-1, -2)
    shape = shape + drift * (change * draw.scale(0.015, 0.4) * draw.chance(0.75))[..., None]
    size = np.exp(draw.wander(period * draw.scale(0.3, 30)) * draw.scale(0.03, 0.5) * change)
    return shape.reshape(*draw.series, -1)[..., : draw.steps] * size


def seasons(draw: Sampler, periods: Sequence[int], rough: Array) -> Array:
    """The patterns of all the seasons, and holidays that come back with the longest."""
    if not periods:
        return np.zeros(1)
    short, longest = periods[0], periods[-1]
    size = draw.scale(0.15, 12 if short != 7 else 5)
    total = pattern(draw, short, 1 if short < 20 else 0.75, rough) * size * draw.chance(0.87)
    if longest == 7 * short:
        weekend = (draw.time // short + (7 * draw.per_lattice()).astype(int)) % 7 < 2
        change = (pattern(draw, short, 0.6, rough) - 0.7) * size * draw.scale(0.1, 1.2)
        total = total + weekend * change * draw.chance(0.55)
        week = pattern(draw, longest, 0.8, rough) * size
        total = total + week * draw.scale(0.05, 0.5) * draw.chance(0.25)
    elif longest > short:
        year = pattern(draw, longest + 1, 0.5) * rough
        total = total + year * draw.scale(0.15, 5) * draw.chance(0.5)
    if longest > 7 * short or short == 52:
        days = draw.events(draw.scale(1, 10) / longest, longest) * draw.noise(longest, shared=3)
        holidays = days[..., draw.time % longest] * (1 + 0.3 * draw.noise())
        holidays = draw.lingering(holidays[..., ::-1], draw.uniform(0, 0.8))[..., ::-1]
        total = total + holidays * rough * draw.scale(1, 8) * draw.chance(0.5)
    return total


def noise(draw: Sampler, season: int) -> Array:
    """Errors that may linger, come in calm and wild spells, follow the season, and spike."""
    kept = draw.uniform(-0.25, 0.9) * draw.chance(0.55)
    size = draw.wander(draw.scale(5, 100)) * draw.uniform(0, 0.6) * draw.chance(0.4)
    if season > 1:
        by_phase = _shapes(draw, season, 1, draw.uniform(0, 0.6))[..., 0, draw.time % season]
        size = size + by_phase * draw.uniform(0, 0.6) * draw.chance(0.3)
    spikes = draw.events(draw.scale(0.003, 0.04)) * (draw.noise() + draw.uniform(-1.5, 1.5))
    spikes = spikes * draw.scale(2, 10) * draw.chance(0.3)
    return draw.lingering(draw.heavy(shared=0.5) * np.exp(size) + spikes, kept)


def known_covariate(draw: Sampler, periods: Sequence[int]) -> tuple[Array, Array]:
    """A promotion, a price or a kind of weather, and its effect, which may be none."""
    on = draw.spells(np.round(draw.scale(1, 16)), draw.scale(0.03, 0.55)) * 1.0
    strength = np.exp(draw.wander(draw.scale(4, 60)) * draw.uniform(0, 0.6))
    fading = draw.lingering(np.diff(on, prepend=0), draw.uniform(0.3, 0.9)) * draw.uniform(0, 0.5)
    lift = (on * strength + fading * draw.chance(0.4)) * draw.scale(0.5, 10)
    lift = lift * np.where(draw.chance(0.85), 1, -1)
    kind = draw.per_lattice()
    depth = draw.wander(draw.scale(5, 50)).clip(-1.5, 3) * 0.4 + 1
    price = np.cumsum(draw.events(0.02) * draw.own(), -1) * 0.3 - on * depth
    weather = draw.wander(draw.scale(1, 60))
    if periods:
        period = periods[int(draw.random.integers(len(periods)))]
        weather = weather + pattern(draw, period, 0.2) * draw.uniform(0, 2)
    bent = weather + np.abs(weather - draw.noise(1)) * draw.noise(1) * draw.chance(0.4)
    response = (
        draw.lingering(bent, draw.uniform(0, 0.5)) * draw.noise(1, shared=3) * draw.scale(0.3, 4)
    )
    value = np.where(kind < 0.5, on, np.where(kind < 0.7, price, weather))
    effect = np.where(kind < 0.5, lift, np.where(kind < 0.7, -price * draw.scale(0.4, 5), response))
    return value, effect * draw.chance(0.75)


def past_covariate(draw: Sampler) -> tuple[Array, Array]:
    """A series that moves with the target or ahead of it, and its effect, which may be none."""
    value, lag = draw.wander(draw.scale(0.5, 40)), int(draw.random.integers(8))
    effect = draw.lingering(np.roll(value, lag, -1), draw.uniform(0, 0.7))
    return value, effect * draw.noise(1, shared=3) * draw.scale(0.3, 4) * draw.chance(0.6)


def clear_signal(draw: Sampler, periods: Sequence[int], share: float) -> Array:
    """In this ``share`` of the series, a trend or a long season that towers over the noise."""
    short, longest = (periods[0], periods[-1]) if periods else (1, 1)
    if longest == 7 * short:
        weekend = (draw.time // short + (7 * draw.per_lattice()).astype(int)) % 7 < 2
        days, quiet_days = (pattern(draw, short, 0.6, 0.1) for _ in range(2))
        days = days * draw.uniform(0, 1.5)
        signal = np.where(weekend, days * draw.uniform() + 0.5 * quiet_days - draw.uniform(), days)
        return signal * draw.scale(2, 30) * draw.chance(2 * share)
    slope = draw.noise(1) + 0.5 + draw.wander(draw.scale(10, 500)) * draw.scale(0.01, 0.7)
    signal = np.cumsum(slope, -1) * draw.scale(0.3, 100)
    if longest > short:
        year = pattern(draw, longest + 1, 0.45, 0.2) * draw.scale(2, 20)
        return np.where(draw.chance(0.7), year, signal) * draw.chance(share / 2)
    return signal * draw.chance(share * (1 if periods else 2))
