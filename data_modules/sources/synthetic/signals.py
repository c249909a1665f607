"""The parts of a made-up series, in units of its noise."""

from collections.abc import Sequence

import numpy as np

from data_modules.sources.synthetic.dice import Array, Dice


def level(dice: Dice, season: int) -> Array:
    """A drifting level, with trends, slow cycles and sudden shifts."""
    pace = (12 / max(season, 12)) ** 0.5  # Fine steps drift less.
    walk = dice.lingering(dice.heavy(), np.exp(-1 / dice.scale(15, 8000)))
    walk = walk * dice.scale(0.015, 1.5) * pace * dice.chance(0.85)
    swell = (
        dice.wander(dice.scale(2, 60))
        * dice.scale(0.2, 4)
        * dice.chance(0.3 if season < 20 else 0.7)
    )
    slope = dice.wander(dice.scale(4, 150)) * dice.scale(0.005, 0.4) * dice.chance(0.3)
    slope = slope + (dice.noise(1) + 0.4) * dice.scale(0.003, 0.5) * dice.chance(0.45)
    shifts = dice.events(dice.scale(0.002, 0.025) * pace) * dice.noise() * dice.scale(1, 10)
    shifts = dice.lingering(shifts, np.exp(-1 / dice.scale(4, 3000))) * dice.chance(0.5)
    period = dice.scale(5, 80)
    turns = dice.time / period + np.cumsum(dice.noise(), -1) * dice.scale(0.003, 0.08)
    cycle = (
        np.sin(2 * np.pi * turns) * dice.scale(0.5, 6) * dice.chance(0.2 if season == 1 else 0.04)
    )
    return (
        walk + swell + np.cumsum(slope, -1) * pace**3 * (0.3 if season == 7 else 1) + shifts + cycle
    )


def _shapes(dice: Dice, period: int, count: int, roughness: Array) -> Array:
    """``(..., count, period)``: patterns of variance about 1, smooth at low ``roughness``."""
    harmonics = np.arange(1, period // 2 + 1)
    weights = (harmonics ** -(2.5 * (1 - roughness)))[..., None, :]
    weights = weights / np.sqrt((weights**2).sum(-1, keepdims=True))
    parts = dice.noise(2 * count * len(harmonics), shared=2).reshape(*dice.series, 2, count, -1)
    spectrum = (parts[..., 0, :, :] + 1j * parts[..., 1, :, :]) * weights
    padding = np.zeros((*spectrum.shape[:-1], 1))
    return np.fft.irfft(np.concatenate([padding, spectrum], -1), period) * period / 2


def pattern(dice: Dice, period: int, roughest: float = 1, change: Array | float = 1) -> Array:
    """A seasonal pattern of variance about 1, whose shape and size change from cycle to cycle."""
    cycles, roughness = -(-dice.steps // period), dice.uniform(0, roughest)
    shapes = _shapes(dice, period, cycles + 1, roughness)
    shape, changes = shapes[..., :1, :], shapes[..., 1:, :]
    peaked = np.sinh(shape) * 0.4 + np.exp(shape.clip(max=3)) * 0.25
    shape = np.where(dice.chance(0.4)[..., None], peaked, shape)
    kept = np.exp(-1 / dice.scale(1, 200))[..., None]
    drift = dice.lingering(changes.swapaxes(-1, -2), kept).swapaxes(-1, -2)
    shape = shape + drift * (change * dice.scale(0.015, 0.4) * dice.chance(0.75))[..., None]
    size = np.exp(dice.wander(period * dice.scale(0.3, 30)) * dice.scale(0.03, 0.5) * change)
    return shape.reshape(*dice.series, -1)[..., : dice.steps] * size


def seasons(dice: Dice, periods: Sequence[int], rough: Array) -> Array:
    """The patterns of all the seasons, and holidays that come back with the longest."""
    if not periods:
        return np.zeros(1)
    short, longest = periods[0], periods[-1]
    size = dice.scale(0.15, 12 if short != 7 else 5)
    total = pattern(dice, short, 1 if short < 20 else 0.75, rough) * size * dice.chance(0.87)
    if longest == 7 * short:
        weekend = (dice.time // short + (7 * dice.per_lattice()).astype(int)) % 7 < 2
        change = (pattern(dice, short, 0.6, rough) - 0.7) * size * dice.scale(0.1, 1.2)
        total = total + weekend * change * dice.chance(0.55)
        week = pattern(dice, longest, 0.8, rough) * size
        total = total + week * dice.scale(0.05, 0.5) * dice.chance(0.25)
    elif longest > short:
        year = pattern(dice, longest + 1, 0.5) * rough
        total = total + year * dice.scale(0.15, 5) * dice.chance(0.5)
    if longest > 7 * short or short == 52:
        days = dice.events(dice.scale(1, 10) / longest, longest) * dice.noise(longest, shared=3)
        holidays = days[..., dice.time % longest] * (1 + 0.3 * dice.noise())
        holidays = dice.lingering(holidays[..., ::-1], dice.uniform(0, 0.8))[..., ::-1]
        total = total + holidays * rough * dice.scale(1, 8) * dice.chance(0.5)
    return total


def noise(dice: Dice, season: int) -> Array:
    """Errors that may linger, come in calm and wild spells, follow the season, and spike."""
    kept = dice.uniform(-0.25, 0.9) * dice.chance(0.55)
    size = dice.wander(dice.scale(5, 100)) * dice.uniform(0, 0.6) * dice.chance(0.4)
    if season > 1:
        by_phase = _shapes(dice, season, 1, dice.uniform(0, 0.6))[..., 0, dice.time % season]
        size = size + by_phase * dice.uniform(0, 0.6) * dice.chance(0.3)
    spikes = dice.events(dice.scale(0.003, 0.04)) * (dice.noise() + dice.uniform(-1.5, 1.5))
    spikes = spikes * dice.scale(2, 10) * dice.chance(0.3)
    return dice.lingering(dice.heavy(shared=0.5) * np.exp(size) + spikes, kept)


def known_covariate(dice: Dice, periods: Sequence[int]) -> tuple[Array, Array]:
    """A promotion, a price or a kind of weather, and its effect, which may be none."""
    on = dice.spells(np.round(dice.scale(1, 16)), dice.scale(0.03, 0.55)) * 1.0
    strength = np.exp(dice.wander(dice.scale(4, 60)) * dice.uniform(0, 0.6))
    fading = dice.lingering(np.diff(on, prepend=0), dice.uniform(0.3, 0.9)) * dice.uniform(0, 0.5)
    lift = (on * strength + fading * dice.chance(0.4)) * dice.scale(0.5, 10)
    lift = lift * np.where(dice.chance(0.85), 1, -1)
    kind = dice.per_lattice()
    depth = dice.wander(dice.scale(5, 50)).clip(-1.5, 3) * 0.4 + 1
    price = np.cumsum(dice.events(0.02) * dice.own(), -1) * 0.3 - on * depth
    weather = dice.wander(dice.scale(1, 60))
    if periods:
        period = periods[int(dice.random.integers(len(periods)))]
        weather = weather + pattern(dice, period, 0.2) * dice.uniform(0, 2)
    bent = weather + np.abs(weather - dice.noise(1)) * dice.noise(1) * dice.chance(0.4)
    response = (
        dice.lingering(bent, dice.uniform(0, 0.5)) * dice.noise(1, shared=3) * dice.scale(0.3, 4)
    )
    value = np.where(kind < 0.5, on, np.where(kind < 0.7, price, weather))
    effect = np.where(kind < 0.5, lift, np.where(kind < 0.7, -price * dice.scale(0.4, 5), response))
    return value, effect * dice.chance(0.75)


def past_covariate(dice: Dice) -> tuple[Array, Array]:
    """A series that moves with the target or ahead of it, and its effect, which may be none."""
    value, lag = dice.wander(dice.scale(0.5, 40)), int(dice.random.integers(8))
    effect = dice.lingering(np.roll(value, lag, -1), dice.uniform(0, 0.7))
    return value, effect * dice.noise(1, shared=3) * dice.scale(0.3, 4) * dice.chance(0.6)


def clear_signal(dice: Dice, periods: Sequence[int], share: float) -> Array:
    """In this ``share`` of the series, a trend or a long season that towers over the noise."""
    short, longest = (periods[0], periods[-1]) if periods else (1, 1)
    if longest == 7 * short:
        weekend = (dice.time // short + (7 * dice.per_lattice()).astype(int)) % 7 < 2
        days, quiet_days = (pattern(dice, short, 0.6, 0.1) for _ in range(2))
        days = days * dice.uniform(0, 1.5)
        signal = np.where(weekend, days * dice.uniform() + 0.5 * quiet_days - dice.uniform(), days)
        return signal * dice.scale(2, 30) * dice.chance(2 * share)
    slope = dice.noise(1) + 0.5 + dice.wander(dice.scale(10, 500)) * dice.scale(0.01, 0.7)
    signal = np.cumsum(slope, -1) * dice.scale(0.3, 100)
    if longest > short:
        year = pattern(dice, longest + 1, 0.45, 0.2) * dice.scale(2, 20)
        return np.where(dice.chance(0.7), year, signal) * dice.chance(share / 2)
    return signal * dice.chance(share * (1 if periods else 2))
