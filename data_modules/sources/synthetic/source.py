"""Whole made-up series: which kinds a table has, and how they are cut short and recorded."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from data_modules.sources.info import SourceInfo
from data_modules.sources.synthetic import drivers, people, physical, signals
from data_modules.sources.synthetic.calendar import Calendar
from data_modules.sources.synthetic.sampler import Array, Sampler
from td_core.data import TensorSource
from td_core.lattice import Lattice

Kind = Callable[[Sampler, Calendar, Array], Array]
# Each kind's share at steps under a day, of a day, of a week or so, of months, and with no season.
_KINDS: dict[Kind, tuple[float, ...]] = {
    signals.anything: (0.18, 0.21, 0.24, 0.26, 0.29),
    people.timetable: (0.02, 0.08, 0.01, 0.01, 0.01),
    people.daily_life: (0.49, 0, 0, 0, 0),
    people.demand: (0, 0.45, 0.48, 0.17, 0),
    people.economy: (0.02, 0.06, 0.12, 0.43, 0.48),
    physical.weather: (0.21, 0.1, 0.06, 0.03, 0.04),
    physical.machine: (0.06, 0.04, 0.04, 0.04, 0.14),
    physical.steady: (0.02, 0.06, 0.05, 0.06, 0.04),
}
_MOST_DRAWS = 8  # of a kind, for one source
_MIXED = 0.08  # the share of series that are the sum of two kinds
_WRONG_SEASONS = 0.04  # the share of series whose seasons are not those declared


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
        clear: About which share of the series of no particular kind get a trend or a long season
            far above their noise.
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
        parts = np.array_split(range(shape[0]), min(shape[0], _MOST_DRAWS))
        draws = (Sampler([*seed, i], len(part), shape[1:], steps) for i, part in enumerate(parts))
        columns = np.concatenate([_lattices(draw, seasons, past, known, clear) for draw in draws])
        names = ["copy", *(f"axis_{i}" for i in range(1, len(shape)))]
        rows = torch.from_numpy(np.moveaxis(columns, -2, 0).copy())
        super().__init__(rows, Lattice(shape, names, time=True))
        self.info = SourceInfo(
            targets=("value",),
            past=tuple(f"past_{i}" for i in range(past)),
            known=tuple(f"known_{i}" for i in range(known)),
        )


def share_of(kind: Kind, calendar: Calendar) -> float:
    """How often series with such steps are of this ``kind``."""
    year, day = calendar.per_year, calendar.per_day
    return _KINDS[kind][[day > 1, day == 1, year > 20, year > 2, True].index(True)]


def _lattices(draw: Sampler, seasons: Sequence[int], past: int, known: int, clear: float) -> Array:
    """``(copies, *shape, steps, features)``, all of one kind or of one mix."""
    if draw.random.random() < _WRONG_SEASONS:
        seasons = [(), (7, 364), (12,), (int(draw.random.integers(2, 60)),)][
            draw.random.integers(4)
        ]
    calendar = Calendar(draw, seasons)
    shares = [share_of(kind, calendar) for kind in _KINDS]
    kind, second = (list(_KINDS)[i] for i in draw.random.choice(len(shares), 2, p=shares))
    covariates = [drivers.past_covariate(draw, calendar) for _ in range(past)]
    covariates += [drivers.known_covariate(draw, calendar) for _ in range(known)]
    effect = sum((each.effect for each in covariates), np.zeros(1)) / max(past + known, 1) ** 0.3
    if math.prod(draw.series[1:]) > 1:
        effect = effect + draw.sometimes(0.06, lambda: drivers.followed(draw))
    if kind is signals.anything:
        effect = effect + draw.sometimes(
            0.4, lambda: signals.clear_signal(draw, seasons, 2.5 * clear)
        )
    values = kind(draw, calendar, effect)
    if draw.random.random() < _MIXED:
        other = second(draw, calendar, effect)
        spread, others_spread = (each.std(-1, keepdims=True) + 1e-9 for each in (values, other))
        values = values + other * spread / others_spread * draw.scale(0.1, 1)
    values = values * math.prod(each.factor for each in covariates)
    values = values * (np.abs(values) > 1e-9)  # No instrument records the tail of a decay.
    columns = np.broadcast_arrays(_recorded(draw, values), *(each.value for each in covariates))
    return np.stack(columns, -1, dtype=np.float32)


def _recorded(draw: Sampler, values: Array) -> Array:
    """``values`` with launches, ends, closures, limits, wild entries and gaps."""

    def now_and_then(share: float, change: Callable[[], Array]) -> Array:
        changed = draw.sometimes(share, lambda: np.ones(1)) > 0
        return np.where(changed, change(), values) if changed.any() else values

    def moment(lateness: float = 1) -> Array:
        return draw.random.random((*draw.series, 1)) ** (1 / lateness) * draw.steps

    def spells(longest: int, most: float) -> Array:
        return draw.spells(np.round(draw.scale(1, longest)), draw.scale(0.003, most))

    def launched() -> Array:
        growth = 1 - np.exp(-(draw.time - moment(1.4)).clip(0) / draw.scale(0.1, 20))
        whole = (values % 1 == 0).all(-1, keepdims=True)
        grown = np.floor(values * growth + draw.random.random(values.shape))
        grown = np.where(whole, grown, values * growth)
        return np.where((growth == 0) & draw.chance(0.5), np.nan, grown)

    def seldom() -> Array:
        """Sold only now and then, so that a first sale need not be a launch."""
        sold = draw.spells(np.round(draw.scale(1, 40)), draw.scale(0.002, 0.3))
        return np.where(sold & (draw.time > moment(3) * draw.chance(0.5)), values, 0)

    def wild() -> Array:
        entry = values + (spread + 0.3 * np.abs(values)) * draw.scale(3, 3000) * draw.own() ** 2
        entry = np.where(draw.chance(0.15), 2 * values - entry, entry)
        return np.where(draw.events(draw.scale(0.5, 3) / max(draw.steps, 100)), entry, values)

    middle, spread = values.mean(-1, keepdims=True), values.std(-1, keepdims=True) + 1e-12
    rest = np.where(values.min(-1, keepdims=True) >= 0, 0, values)
    grain = spread * draw.scale(0.03, 0.7)
    values = now_and_then(0.05, lambda: np.round(values / grain) * grain)
    values = now_and_then(0.02, lambda: np.minimum(values, middle + spread * draw.uniform(0.3, 2)))
    values = now_and_then(0.07, lambda: np.where(spells(30, 0.1), rest, values))
    values = now_and_then(0.015, lambda: np.where(draw.time > moment(), rest, values))
    if (values == 0).any() and values.min() >= 0:
        values = now_and_then(0.07, seldom)
    values = now_and_then(0.05, wild)
    values = now_and_then(0.06, launched)
    values = now_and_then(0.12, lambda: np.where(spells(30, 0.4), np.nan, values))
    # A series that has gone unrecorded for long is found again near the end, to be scored.
    silent = (draw.time > moment(2.5)) & (draw.time < draw.steps - 8)
    return now_and_then(0.03, lambda: np.where(silent, np.nan, values))
