"""Whole made-up series: how their parts are counted, cut short and left unrecorded."""

from collections.abc import Sequence

import numpy as np
import torch

from data_modules.sources.info import SourceInfo
from data_modules.sources.synthetic import signals
from data_modules.sources.synthetic.sampler import Array, Sampler
from td_core.data import TensorSource
from td_core.lattice import Lattice


class SyntheticSource(TensorSource):
    """Made-up series on a dense lattice, the same for the same arguments.

    Along the first axis, ``copy``, lie lattices that have nothing in common. Within each, series
    share factors along the other axes. The features are the target, then the past covariates, then
    the known ones.

    Args:
        seed: Any whole numbers.
        shape: The copies, and then the sizes of each one's axes.
        steps: The length of time.
        seasons: None, one or two lengths in steps, the shorter first.
        past: The number of covariates that are known only up to the present.
        known: The number that are known ahead.
        clear: About which share of the series get a trend or a long season far above their noise.
    """

    def __init__(
        self,
        seed: Sequence[int],
        shape: Sequence[int],
        steps: int,
        seasons: Sequence[int] = (),
        past: int = 0,
        known: int = 0,
        clear: float = 0.0,
    ) -> None:
        draw = Sampler(seed, shape[0], shape[1:], steps)
        covariates = [signals.past_covariate(draw) for _ in range(past)]
        covariates += [signals.known_covariate(draw, seasons) for _ in range(known)]
        effect = sum((part for _, part in covariates), np.zeros(1))
        if clear:
            effect = effect + signals.clear_signal(draw, seasons, clear)
        values = _recorded(draw, _measured(draw, seasons, effect))
        columns = np.stack(np.broadcast_arrays(values, *(x for x, _ in covariates)), -1)
        names = ["copy", *(f"axis_{i}" for i in range(1, len(shape)))]
        rows = torch.from_numpy(np.moveaxis(columns, -2, 0).astype(np.float32, order="C"))
        super().__init__(rows, Lattice(shape, names, time=True))
        self.info = SourceInfo(
            targets=("value",),
            past=tuple(f"past_{i}" for i in range(past)),
            known=tuple(f"known_{i}" for i in range(known)),
        )


def _measured(draw: Sampler, seasons: Sequence[int], effect: Array) -> Array:
    """The parts put together: as a sum, a product, a count, or a timetable."""
    season = seasons[0] if seasons else 1
    # Some series are nearly a formula: a pattern, a straight line and an effect, with no noise.
    rough = np.where(draw.chance(0.07), draw.scale(0.001, 0.5), 1)
    line = draw.time * draw.noise(1) * draw.scale(0.002, 0.3) * (1 - rough) * draw.chance(0.5)
    level, noise = (
        rough * signals.level(draw, season) + line,
        rough * signals.noise(draw, season),
    )
    patterns = signals.seasons(draw, seasons, rough)
    signal = level - level.mean(-1, keepdims=True) + patterns + effect
    total = signal + noise
    spread = total.std(-1, keepdims=True) + 1e-9
    plain = total + spread * np.where(draw.chance(0.6), draw.scale(1, 30), draw.own(1))
    plain = np.where(draw.chance(0.12), (total + spread * draw.uniform(-0.5, 1.5)).clip(0), plain)
    product = np.exp((total / spread * draw.scale(0.08, 1.1)).clip(-6, 6))
    product = (product - draw.uniform(0, 0.5) * draw.chance(0.15)).clip(0)

    calm = signal + noise * draw.uniform(0, 0.7)
    swing = np.minimum(draw.scale(0.04, 0.5), 1.1 / (calm.std(-1, keepdims=True) + 1e-9))
    rate = draw.scale(0.04, 60) * np.exp(0.7 * draw.own(1) + (calm * swing).clip(-7, 4))
    lumpiness = draw.scale(0.3, 100) + np.sqrt(rate.mean(-1, keepdims=True)) / 2
    count = draw.random.poisson(draw.random.gamma(lumpiness, rate / lumpiness)) * 1.0
    amounts = np.ceil(np.exp(draw.own() * draw.uniform(0, 0.8)) * count)
    count = np.where(draw.chance(0.2), amounts, count)

    kind = draw.per_lattice() + 0.3 * (draw.uniform() - 0.5)
    counts = 0.5 if season == 7 else 0.22
    values = np.where(kind < counts, count, np.where(kind < 0.55 + counts / 3, product, plain))
    return np.where(draw.chance(0.1 if season == 7 else 0.03), _timetable(draw, season), values)


def _timetable(draw: Sampler, season: int) -> Array:
    """Counts that repeat exactly, but for a new plan now and then, and for cancellations."""
    changes = np.cumsum(draw.events(draw.scale(0.003, 0.04)) * draw.noise(), -1)
    plan = draw.noise(season, shared=2)[..., draw.time % season] * draw.scale(0.05, 0.6)
    size = draw.scale(0.4, 15)
    planned = np.round(size * (1 + plan) + changes * np.sqrt(size) * 0.5).clip(0, 1e4)
    lost = draw.events(draw.scale(0.005, 0.1)) * draw.uniform(0.1, 0.9) + draw.scale(1e-3, 0.04)
    return draw.random.binomial(planned.astype(int), 1 - lost) * 1.0


def _recorded(draw: Sampler, values: Array) -> Array:
    """``values`` with launches, ends, closures and gaps."""
    launch = draw.random.random((*draw.series, 1)) ** 0.7 * draw.steps * draw.chance(0.15)
    growth = 1 - np.exp(-(draw.time - launch + 1).clip(0) / draw.scale(0.3, 20))
    whole = (values % 1 == 0).all(-1, keepdims=True)
    grown = np.floor(values * growth + draw.random.random(values.shape))
    values = np.where(
        (launch > 0) & draw.chance(0.4), np.where(whole, grown, values * growth), values
    )
    ended = (draw.time > draw.random.random((*draw.series, 1)) * draw.steps) & draw.chance(0.03)
    closed = draw.spells(np.round(draw.scale(1, 30)), draw.scale(0.005, 0.15)) & draw.chance(0.15)
    never_negative = values.min(-1, keepdims=True) >= 0
    values = np.where((ended | closed) & never_negative, 0, values)
    values = np.where(
        draw.time < launch, np.where(draw.chance(0.35) & never_negative, 0, np.nan), values
    )
    gaps = draw.spells(np.round(draw.scale(1, 20)), draw.scale(0.01, 0.4)) & draw.chance(0.15)
    stop = draw.steps * draw.random.random((*draw.series, 1)) ** 0.4
    # A series that has gone unrecorded for long is found again near the end, to be scored.
    silent = (draw.time > stop) & (draw.time < draw.steps - 4) & draw.chance(0.06)
    return np.where(gaps | silent, np.nan, values)
