"""The parts of a made-up series, in units of its noise."""

from collections.abc import Sequence

import numpy as np

from data_modules.sources.synthetic.sampler import Array, Sampler


def level(sampler: Sampler, season: int) -> Array:
    """A drifting level, with trends, slow cycles and sudden shifts."""
    pace = (12 / max(season, 12)) ** 0.5  # Fine steps drift less.
    walk = sampler.lingering(sampler.heavy(), np.exp(-1 / sampler.scale(15, 8000)))
    walk = walk * sampler.scale(0.015, 1.5) * pace * sampler.chance(0.85)
    swell = (
        sampler.wander(sampler.scale(2, 60))
        * sampler.scale(0.2, 4)
        * sampler.chance(0.3 if season < 20 else 0.7)
    )
    slope = sampler.wander(sampler.scale(4, 150)) * sampler.scale(0.005, 0.4) * sampler.chance(0.3)
    slope = slope + (sampler.noise(1) + 0.4) * sampler.scale(0.003, 0.5) * sampler.chance(0.45)
    shifts = (
        sampler.events(sampler.scale(0.002, 0.025) * pace) * sampler.noise() * sampler.scale(1, 10)
    )
    shifts = sampler.lingering(shifts, np.exp(-1 / sampler.scale(4, 3000))) * sampler.chance(0.5)
    period = sampler.scale(5, 80)
    turns = sampler.time / period + np.cumsum(sampler.noise(), -1) * sampler.scale(0.003, 0.08)
    cycle = (
        np.sin(2 * np.pi * turns)
        * sampler.scale(0.5, 6)
        * sampler.chance(0.2 if season == 1 else 0.04)
    )
    return (
        walk + swell + np.cumsum(slope, -1) * pace**3 * (0.3 if season == 7 else 1) + shifts + cycle
    )


def _shapes(sampler: Sampler, period: int, count: int, roughness: Array) -> Array:
    """``(..., count, period)``: patterns of variance about 1, smooth at low ``roughness``."""
    harmonics = np.arange(1, period // 2 + 1)
    weights = (harmonics ** -(2.5 * (1 - roughness)))[..., None, :]
    weights = weights / np.sqrt((weights**2).sum(-1, keepdims=True))
    parts = sampler.noise(2 * count * len(harmonics), shared=2).reshape(
        *sampler.series, 2, count, -1
    )
    spectrum = (parts[..., 0, :, :] + 1j * parts[..., 1, :, :]) * weights
    padding = np.zeros((*spectrum.shape[:-1], 1))
    return np.fft.irfft(np.concatenate([padding, spectrum], -1), period) * period / 2


def pattern(sampler: Sampler, period: int, roughest: float = 1, change: Array | float = 1) -> Array:
    """A seasonal pattern of variance about 1, whose shape and size change from cycle to cycle."""
    cycles, roughness = -(-sampler.steps // period), sampler.uniform(0, roughest)
    shapes = _shapes(sampler, period, cycles + 1, roughness)
    shape, changes = shapes[..., :1, :], shapes[..., 1:, :]
    peaked = np.sinh(shape) * 0.4 + np.exp(shape.clip(max=3)) * 0.25
    shape = np.where(sampler.chance(0.4)[..., None], peaked, shape)
    kept = np.exp(-1 / sampler.scale(1, 200))[..., None]
    drift = sampler.lingering(changes.swapaxes(-1, -2), kept).swapaxes(-1, -2)
    shape = shape + drift * (change * sampler.scale(0.015, 0.4) * sampler.chance(0.75))[..., None]
    size = np.exp(
        sampler.wander(period * sampler.scale(0.3, 30)) * sampler.scale(0.03, 0.5) * change
    )
    return shape.reshape(*sampler.series, -1)[..., : sampler.steps] * size


def seasons(sampler: Sampler, periods: Sequence[int], rough: Array) -> Array:
    """The patterns of all the seasons, and holidays that come back with the longest."""
    if not periods:
        return np.zeros(1)
    short, longest = periods[0], periods[-1]
    size = sampler.scale(0.15, 12 if short != 7 else 5)
    total = pattern(sampler, short, 1 if short < 20 else 0.75, rough) * size * sampler.chance(0.87)
    if longest == 7 * short:
        weekend = (sampler.time // short + (7 * sampler.per_lattice()).astype(int)) % 7 < 2
        change = (pattern(sampler, short, 0.6, rough) - 0.7) * size * sampler.scale(0.1, 1.2)
        total = total + weekend * change * sampler.chance(0.55)
        week = pattern(sampler, longest, 0.8, rough) * size
        total = total + week * sampler.scale(0.05, 0.5) * sampler.chance(0.25)
    elif longest > short:
        year = pattern(sampler, longest + 1, 0.5) * rough
        total = total + year * sampler.scale(0.15, 5) * sampler.chance(0.5)
    if longest > 7 * short or short == 52:
        days = sampler.events(sampler.scale(1, 10) / longest, longest) * sampler.noise(
            longest, shared=3
        )
        holidays = days[..., sampler.time % longest] * (1 + 0.3 * sampler.noise())
        holidays = sampler.lingering(holidays[..., ::-1], sampler.uniform(0, 0.8))[..., ::-1]
        total = total + holidays * rough * sampler.scale(1, 8) * sampler.chance(0.5)
    return total


def noise(sampler: Sampler, season: int) -> Array:
    """Errors that may linger, come in calm and wild spells, follow the season, and spike."""
    kept = sampler.uniform(-0.25, 0.9) * sampler.chance(0.55)
    size = sampler.wander(sampler.scale(5, 100)) * sampler.uniform(0, 0.6) * sampler.chance(0.4)
    if season > 1:
        by_phase = _shapes(sampler, season, 1, sampler.uniform(0, 0.6))[
            ..., 0, sampler.time % season
        ]
        size = size + by_phase * sampler.uniform(0, 0.6) * sampler.chance(0.3)
    spikes = sampler.events(sampler.scale(0.003, 0.04)) * (
        sampler.noise() + sampler.uniform(-1.5, 1.5)
    )
    spikes = spikes * sampler.scale(2, 10) * sampler.chance(0.3)
    return sampler.lingering(sampler.heavy(shared=0.5) * np.exp(size) + spikes, kept)


def known_covariate(sampler: Sampler, periods: Sequence[int]) -> tuple[Array, Array]:
    """A promotion, a price or a kind of weather, and its effect, which may be none."""
    on = sampler.spells(np.round(sampler.scale(1, 16)), sampler.scale(0.03, 0.55)) * 1.0
    strength = np.exp(sampler.wander(sampler.scale(4, 60)) * sampler.uniform(0, 0.6))
    fading = sampler.lingering(np.diff(on, prepend=0), sampler.uniform(0.3, 0.9)) * sampler.uniform(
        0, 0.5
    )
    lift = (on * strength + fading * sampler.chance(0.4)) * sampler.scale(0.5, 10)
    lift = lift * np.where(sampler.chance(0.85), 1, -1)
    kind = sampler.per_lattice()
    depth = sampler.wander(sampler.scale(5, 50)).clip(-1.5, 3) * 0.4 + 1
    price = np.cumsum(sampler.events(0.02) * sampler.own(), -1) * 0.3 - on * depth
    weather = sampler.wander(sampler.scale(1, 60))
    if periods:
        period = periods[int(sampler.random.integers(len(periods)))]
        weather = weather + pattern(sampler, period, 0.2) * sampler.uniform(0, 2)
    bent = weather + np.abs(weather - sampler.noise(1)) * sampler.noise(1) * sampler.chance(0.4)
    response = (
        sampler.lingering(bent, sampler.uniform(0, 0.5))
        * sampler.noise(1, shared=3)
        * sampler.scale(0.3, 4)
    )
    value = np.where(kind < 0.5, on, np.where(kind < 0.7, price, weather))
    effect = np.where(
        kind < 0.5, lift, np.where(kind < 0.7, -price * sampler.scale(0.4, 5), response)
    )
    return value, effect * sampler.chance(0.75)


def past_covariate(sampler: Sampler) -> tuple[Array, Array]:
    """A series that moves with the target or ahead of it, and its effect, which may be none."""
    value, lag = sampler.wander(sampler.scale(0.5, 40)), int(sampler.random.integers(8))
    effect = sampler.lingering(np.roll(value, lag, -1), sampler.uniform(0, 0.7))
    return value, effect * sampler.noise(1, shared=3) * sampler.scale(0.3, 4) * sampler.chance(0.6)


def clear_signal(sampler: Sampler, periods: Sequence[int], share: float) -> Array:
    """In this ``share`` of the series, a trend or a long season that towers over the noise."""
    short, longest = (periods[0], periods[-1]) if periods else (1, 1)
    if longest == 7 * short:
        weekend = (sampler.time // short + (7 * sampler.per_lattice()).astype(int)) % 7 < 2
        days, quiet_days = (pattern(sampler, short, 0.6, 0.1) for _ in range(2))
        days = days * sampler.uniform(0, 1.5)
        signal = np.where(
            weekend, days * sampler.uniform() + 0.5 * quiet_days - sampler.uniform(), days
        )
        return signal * sampler.scale(2, 30) * sampler.chance(2 * share)
    slope = (
        sampler.noise(1) + 0.5 + sampler.wander(sampler.scale(10, 500)) * sampler.scale(0.01, 0.7)
    )
    signal = np.cumsum(slope, -1) * sampler.scale(0.3, 100)
    if longest > short:
        year = pattern(sampler, longest + 1, 0.45, 0.2) * sampler.scale(2, 20)
        return np.where(sampler.chance(0.7), year, signal) * sampler.chance(share / 2)
    return signal * sampler.chance(share * (1 if periods else 2))
