"""Random numbers for a lattice of series, in which neighbours are alike."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@cache
def _recurrence() -> Callable[[Array, Array], None]:
    """Adds to each step of ``(series, steps)``, in place, a share of the one before."""
    import numba

    def run(x: Array, kept: Array) -> None:
        for row in range(len(x)):
            for step in range(1, x.shape[1]):
                x[row, step] += kept[row] * x[row, step - 1]

    return numba.njit(run)


class Sampler:
    """Draws for ``count`` independent lattices. Arrays broadcast to ``(count, *shape, steps)``."""

    def __init__(self, seed: Sequence[int], count: int, shape: Sequence[int], steps: int) -> None:
        self.random = np.random.default_rng(seed)
        self.series, self.steps = (count, *shape), steps
        self.time = np.arange(steps)
        self._lattices = (count, *[1] * len(shape), 1)
        self._likeness = self.random.random(self._lattices) ** 0.7
        self._coupling = self.random.uniform(-0.2, 1.5, self._lattices).clip(0, 1)

    def per_lattice(self) -> Array:
        """Uniform from 0 to 1, the same for all the series of a lattice."""
        return self.random.random(self._lattices)

    def uniform(self, low: float = 0, high: float = 1) -> Array:
        """A setting for each series, which is often near its lattice's."""
        size, common = (*self.series, 1), self.per_lattice()
        near = 1 - np.abs(1 - np.abs(common + self.random.normal(0, 0.08, size)))
        alike = self.random.random(size) < self._likeness
        return low + (high - low) * np.where(alike, near, self.random.random(size))

    def scale(self, low: float, high: float) -> Array:
        """The same, uniform in its logarithm."""
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def chance(self, share: Array | float) -> NDArray[np.bool_]:
        """True for about this share of the series."""
        return self.uniform() < share

    def own(self, steps: int | None = None) -> Array:
        """Standard normal values that no two series share."""
        return self.random.standard_normal((*self.series, steps or self.steps))

    def common(self, steps: int | None = None) -> Array:
        """Standard normal values that all the series of a lattice share."""
        return self.random.standard_normal((*self._lattices[:-1], steps or self.steps))

    def noise(self, steps: int | None = None, shared: float = 1) -> Array:
        """Values of variance about 1, with factors that are common along each axis and to all."""
        if math.prod(self.series[1:]) == 1:
            return self.own(steps)
        steps, rank = steps or self.steps, len(self.series) - 1
        sizes = [self._lattices[:-1]]
        sizes += [(*self.series[: i + 1], 1, *self.series[i + 2 :]) for i in range(rank)] * (
            rank > 1
        )
        weights = [self.per_lattice() ** 3 + 1e-6 for _ in sizes]
        common = sum(
            np.sqrt(weight / sum(weights)) * self.random.standard_normal((*size, steps))
            for weight, size in zip(weights, sizes, strict=True)
        )
        share = self._coupling * self.per_lattice() ** (0.5 / shared) * self.uniform(0.85, 1)
        against = self.random.random((*self.series, 1)) < 0.3 * (self.per_lattice() < 0.15)
        common = np.sqrt(share) * np.where(against, -1, 1) * common
        return common + np.sqrt(1 - share) * self.own(steps)

    def heavy(self, shared: float = 1) -> Array:
        """``noise``, with heavy tails in half of the series."""
        x = self.noise(shared=shared)
        return np.where(self.chance(0.5), np.sinh(0.9 * x) / 1.4, x)

    def events(self, rate: Array | float, steps: int | None = None) -> NDArray[np.bool_]:
        """True at about this share of the steps, often in several series at once."""
        odds = np.log(1 / np.clip(rate, 1e-9, 1 - 1e-9) - 1)
        # This is close enough to the normal distribution's quantile.
        return self.noise(steps, shared=2) > odds / (1.6 + 0.075 * np.abs(odds))

    def lingering(self, shocks: Array, kept: Array) -> Array:
        """Each step keeps the share ``kept`` of the one before, and adds its shock."""
        x = np.array(
            np.broadcast_to(shocks, np.broadcast_shapes(shocks.shape, kept.shape)), float, order="C"
        )
        x[..., :1] *= np.minimum((1.0001 - kept**2) ** -0.5, 8)
        _recurrence()(x.reshape(-1, x.shape[-1]), np.broadcast_to(kept, x[..., :1].shape).flatten())
        return x

    def wander(self, memory: Array, steps: int | None = None) -> Array:
        """A series of variance 1 that forgets over ``memory`` steps."""
        kept = np.exp(-1 / memory)
        return self.lingering(self.noise(steps), kept) * np.sqrt(1 - kept**2)

    def smooth(self, memory: Array) -> Array:
        """``wander``, with a slope that changes only gradually."""
        kept = np.exp(-1 / memory)
        x = self.wander(memory) * (1 - kept)
        x[..., :1] /= (1 - kept) * np.minimum((1.0001 - kept**2) ** -0.5, 8)
        return self.lingering(x, kept) * 1.3

    def regimes(self, rate: Array | float) -> Array:
        """Standard normal values, each kept until an event at this ``rate`` brings the next."""
        turn = np.cumsum(self.events(rate), -1) % 64
        return np.take_along_axis(self.noise(64), turn, -1)

    def sometimes(self, share: float, part: Callable[[], Array]) -> Array:
        """``part`` in about this share of the series, and 0 in the others."""
        # Most draws then skip the work.
        often = min(1.0, 2.5 * share)
        return part() * self.chance(share / often) if self.random.random() < often else np.zeros(1)

    def spells(self, length: Array, share: Array) -> NDArray[np.bool_]:
        """True in runs of about ``length`` steps, which cover about ``share`` of the time."""
        spell = np.broadcast_to(
            ((self.time + self.uniform(0, 30)) / length).astype(int), (*self.series, self.steps)
        )
        return np.take_along_axis(self.events(share, self.steps + 32), spell, -1)
