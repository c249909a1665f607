"""Random numbers for a lattice of series, in which neighbours are alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Sampler:
    """Draws for ``count`` independent lattices. Arrays broadcast to ``(count, *shape, steps)``."""

    def __init__(self, seed: Sequence[int], count: int, shape: Sequence[int], steps: int) -> None:
        self.random = np.random.default_rng(seed)
        self.series, self.steps = (count, *shape), steps
        self.time = np.arange(steps)
        self._lattices = (count, *[1] * len(shape), 1)
        self._likeness = self.random.random(self._lattices) ** 0.7
        self._coupling = self.random.uniform(-0.3, 1.2, self._lattices).clip(0, 1)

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

    def chance(self, share: float) -> NDArray[np.bool_]:
        """True for about this share of the series."""
        return self.uniform() < share

    def own(self, steps: int | None = None) -> Array:
        """Standard normal values that no two series share."""
        return self.random.standard_normal((*self.series, steps or self.steps))

    def noise(self, steps: int | None = None, shared: float = 1) -> Array:
        """Values of variance about 1, with factors that are common along each axis and to all."""
        steps, rank = steps or self.steps, len(self.series) - 1
        sizes = [self._lattices[:-1]]
        sizes += [(*self.series[: i + 1], 1, *self.series[i + 2 :]) for i in range(rank)]
        weights = [self.per_lattice() ** 3 + 1e-6 for _ in sizes]
        common = sum(
            np.sqrt(weight / sum(weights)) * self.random.standard_normal((*size, steps))
            for weight, size in zip(weights, sizes, strict=True)
        )
        share = self._coupling * self.per_lattice() ** (0.5 / shared) * self.uniform(0.75, 1)
        against = self.random.random((*self.series, 1)) < 0.3 * (self.per_lattice() < 0.15)
        return np.sqrt(share) * np.where(against, -1, 1) * common + np.sqrt(1 - share) * self.own(
            steps
        )

    def heavy(self, shared: float = 1) -> Array:
        """``noise``, with heavy tails in half of the series."""
        x = self.noise(shared=shared)
        return np.where(self.chance(0.5), np.sinh(0.9 * x) / 1.4, x)

    def events(self, rate: Array | float, steps: int | None = None) -> NDArray[np.bool_]:
        """True at about this share of the steps, often in several series at once."""
        # The logistic curve is close enough to the normal distribution's.
        x = self.noise(steps, shared=2)
        return 1 / (1 + np.exp(1.6 * x + 0.07 * x**3)) < rate

    def lingering(self, shocks: Array, kept: Array) -> Array:
        """Each step keeps the share ``kept`` of the one before, and adds its shock."""
        n = shocks.shape[-1]
        shocks = shocks * np.where(np.arange(n), 1, np.minimum((1.0001 - kept**2) ** -0.5, 8))
        kernel = np.fft.rfft(
            np.abs(kept) ** np.arange(n) * np.where(kept < 0, 1 - np.arange(n) % 2 * 2, 1),
            2 << n.bit_length(),
        )
        return np.fft.irfft(np.fft.rfft(shocks, 2 << n.bit_length()) * kernel)[..., :n]

    def wander(self, memory: Array, steps: int | None = None) -> Array:
        """A series of variance 1 that forgets over ``memory`` steps."""
        kept = np.exp(-1 / memory)
        return self.lingering(self.noise(steps), kept) * np.sqrt(1 - kept**2)

    def spells(self, length: Array, share: Array) -> NDArray[np.bool_]:
        """True in runs of about ``length`` steps, which cover about ``share`` of the time."""
        spell = np.broadcast_to(
            ((self.time + self.uniform(0, 30)) / length).astype(int), (*self.series, self.steps)
        )
        return np.take_along_axis(self.events(share, self.steps + 32), spell, -1)
