"""First and last steps that the rows cover only in part, when ``step`` sums finer stamps.

Stamps are folded onto a cycle, usually the week, which shows how often each position in it is
filled. A step is incomplete if the table's span leaves out positions of it that are normally
filled. So a shop's day is complete at closing time, and a month of weekdays on its last Friday.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from data_modules.sources.table.table import Table
from data_modules.timelines.timeline import Timeline
from data_modules.timelines.units import DAY, WEEK, in_month, iso_text, ticks_of, units_of

_NORMALLY = 0.9  # a position that is filled this often is missed even when it is the only one
_CHANCE = 0.005  # rarer positions are missed when all of them are empty by chance this seldom
_NEGLIGIBLE = 0.02  # the share of a step that may be missing from a table with gaps of its own
_NOTABLE = 0.05  # the same, where only rarer positions are missing
_MONTH = 32 * DAY  # on a scale where all months have one length


def without_partial_steps(
    table: Table, timeline: Timeline, stamps: np.ndarray
) -> tuple[Table, list[str]]:
    """The table with no targets in its incomplete steps, and a note on each.

    Args:
        stamps: Those of the rows that have an observed target.
    """
    n_valid, notes = table.lattice.n_valid, []
    ticks = np.unique(ticks_of(stamps))
    first, last = timeline.locate(ticks[[0, -1]])
    for step in _incomplete_steps(timeline, ticks):
        rows = slice(*np.searchsorted(table.keys, (step * n_valid, (step + 1) * n_valid)))
        table.values[rows, : len(table.info.targets)] = np.nan
        if step == first:
            table, which, fate = replace(table, first=step + 1), "first", ""
            span = f"start at {iso_text(ticks[0], timeline.dated)}"
        else:
            table, which, fate = replace(table, length=step), "last", ", and forecasts start there"
            span = f"end at {iso_text(ticks[-1], timeline.dated)}"
        notes.append(
            f"The {which} step, {timeline.label(step)}, is incomplete: the rows {span}. It counts "
            f"as unobserved{fate}. To keep its sums, set `partial_steps: keep`."
        )
    if len(notes) == 2 and np.isnan(table.values[:, : len(table.info.targets)]).all():
        raise ValueError(
            f"The table covers no {timeline.step} in full, only parts of {timeline.label(first)} "
            f"and {timeline.label(last)}. Set a shorter `step`, or `partial_steps: keep`."
        )
    return table, notes


def _incomplete_steps(timeline: Timeline, ticks: np.ndarray) -> list[int]:
    """Those of their first and last step that the sorted, distinct ticks cover only in part."""
    steps = timeline.locate(ticks)
    if np.diff(steps).all():
        return []
    outer = steps[[0, -1]]
    starts, ends = (ticks_of(timeline.stamps(outer + i)) for i in (0, 1))
    if timeline.step == "business day":
        ends = starts + DAY
    length = int((ends - starts).min())
    if ticks[-1] - ticks[0] < length:
        return []  # there is no other step to go by
    if timeline.unit in ("count", "microsecond", "business day"):
        periods = (WEEK, DAY) if timeline.dated else ()
        cycles = [_Cycle.of(ticks, (*periods, length), lambda ticks: ticks)]
    else:
        once = np.diff(units_of(ticks, "month")).all()
        cycles = [
            _Cycle.of(ticks, (WEEK,), lambda ticks: ticks),
            _Cycle.of(ticks, (_MONTH,), lambda ticks: _by_month(ticks, bool(once))),
        ]
    cycle = max(cycles, key=lambda cycle: cycle.regularity)
    starts, ends = cycle.scale(starts), cycle.scale(ends)
    first, last = cycle.scale(ticks[[0, -1]])
    omitted = ((starts[0], first), (last + 1, ends[1]))
    return [int(outer[i]) for i in (0, 1) if cycle.misses(*omitted[i], (starts[i], ends[i]))]


def _by_month(ticks: np.ndarray, monthly: bool) -> np.ndarray:
    """Ticks on a scale where each month has the same last day, or is one position if monthly."""
    months = units_of(ticks, "month")
    if monthly:
        return months * _MONTH
    last = ticks >= in_month(months, 31)
    return months * _MONTH + np.where(last, 30 * DAY + ticks % DAY, ticks - in_month(months, 1))


@dataclass
class _Cycle:
    """The positions in a period at which there is ever a stamp.

    Attributes:
        scale: Takes ticks to the scale on which the period has a fixed length.
        filled: For each position, how many stamps are at it.
        passed: How many times the table's span passes it.
    """

    scale: Callable[[np.ndarray], np.ndarray]
    period: int
    positions: np.ndarray
    filled: np.ndarray
    passed: np.ndarray

    @classmethod
    def of(
        cls, ticks: np.ndarray, periods: tuple[int, ...], scale: Callable[[np.ndarray], np.ndarray]
    ) -> _Cycle:
        """Fold on the first of ``periods`` that the span holds, with a whole number of gaps."""
        points = scale(ticks)
        gap, span = int(np.gcd.reduce(np.diff(points))), points[-1] - points[0]
        period = next((p for p in (math.lcm(p, gap) for p in periods) if p <= span), gap)
        positions, filled = np.unique(points % period, return_counts=True)
        passed = _passes(positions, period, points[0], points[-1] + 1)
        return cls(scale, period, positions, filled, passed)

    @property
    def regularity(self) -> float:
        """How often a stamp's position is filled in the other periods: 1 on a grid, 0 at random."""
        return (self.filled @ (self.filled - 1)) / max(1, self.filled @ (self.passed - 1))

    def misses(self, start: int, stop: int, step: tuple[int, int]) -> bool:
        """Whether the table would have had stamps from ``start`` to ``stop``, within ``step``."""
        omitted = _passes(self.positions, self.period, start, stop)
        rates, regularity = self.filled / self.passed, self.regularity
        share = omitted @ rates / (_passes(self.positions, self.period, *step) @ rates)
        # The more gaps a table has, the more passes it takes to show that a position has none.
        sure = (self.filled + regularity) / (self.passed + 1 + 10 * (1 - regularity))
        if (sure[omitted > 0] >= _NORMALLY).any():
            return bool(share >= min(_NEGLIGIBLE, 1 - regularity))
        # A position that was passed only a few times is taken to be much like the others.
        likely = (self.filled + 2 * regularity) / (self.passed + 2)
        return bool(share >= _NOTABLE and np.prod((1 - likely) ** omitted) < _CHANCE)


def _passes(positions: np.ndarray, period: int, start: int, stop: int) -> np.ndarray:
    """How many times each position occurs from ``start`` to just before ``stop``."""
    return (stop - 1 - positions) // period - (start - 1 - positions) // period
