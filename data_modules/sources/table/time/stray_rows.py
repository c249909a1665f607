"""Rows that lie alone at an end of the time axis, as one with a mistyped year does.

Such a row at the end would move the forecast's start, and so is refused.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from data_modules.sources.table.options import Options
from data_modules.sources.table.raw_columns import Part, refuse
from data_modules.sources.table.time.stamps import Times
from data_modules.timelines.timeline import Timeline

_FEWEST_STEPS = 6
_MOST_STEPS, _MOST_SHARE = 3, 0.02  # of the steps with rows, the larger of which can be strays
_MOST_OF_FEW_SERIES = 0.1  # of them, if most series have no such rows
_APART = 5  # times the longest gap among the other steps
_ALMOST_A_YEAR = np.timedelta64(300, "D")


class Strays(NamedTuple):
    """The refusals of a stray row at either end."""

    first: ValueError | None = None
    last: ValueError | None = None


def find_strays(
    parts: Sequence[Part], times: Times, cells: np.ndarray, observed: np.ndarray, options: Options
) -> Strays:
    """Look among the ``observed`` rows, which have a target."""
    steps, counts = _counted(times.steps[observed])
    if len(steps) < _FEWEST_STEPS:
        return Strays()
    timeline, gaps = times.timeline, np.diff(steps)
    n_any = max(_MOST_STEPS, int(_MOST_SHARE * len(steps))) if len(steps) >= 10 else 1
    n_outer = max(n_any, int(_MOST_OF_FEW_SERIES * len(steps)))
    longest = gaps[n_outer:-n_outer].max()

    def refusal(outer: np.ndarray, inner: np.ndarray) -> ValueError | None:
        """``outer`` and ``inner`` index the steps on each side of a gap, from the gap on."""
        stray, nearest = steps[outer[0]], steps[inner[0]]
        if abs(stray - nearest) <= longest:
            return None
        row = int(np.argmax(observed & (times.steps == stray)))
        own = times.steps[observed & (cells == cells[row])]
        misplaced = _fits_another_year(timeline, stray, own, steps[inner])
        if abs(stray - nearest) > _APART * longest:
            distance = abs(np.diff(timeline.stamps([stray, nearest]))[0])
            few = counts[outer].max() <= np.median(counts[inner]) / 2
            far = timeline.dated and distance >= _ALMOST_A_YEAR
            misplaced = misplaced or few or far if len(outer) <= n_any else few and far
        else:  # So close by, the hole counts only in a series that has hardly any others.
            misplaced &= len(np.unique(own)) >= 0.98 * len(steps) and len(outer) == 1
        problem = (
            f"The time {timeline.label(stray)} lies {abs(stray - nearest):,} steps "
            f"({timeline.step}) from the rest of the table, at {timeline.label(nearest)}. If its "
            "year is mistyped, correct it. If not, remove the row."
        )
        return refuse(parts, row, ", ".join(options.time), problem) if misplaced else None

    index = np.arange(len(steps))
    early, late = gaps[:n_outer].argmax() + 1, len(steps) - n_outer + gaps[-n_outer:].argmax()
    return Strays(
        refusal(index[:early][::-1], index[early:]), refusal(index[late:], index[:late][::-1])
    )


def _counted(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = pd.Series(steps).value_counts(sort=False).sort_index()
    return counts.index.to_numpy(), counts.to_numpy()


def _fits_another_year(timeline: Timeline, step: int, own: np.ndarray, rest: np.ndarray) -> bool:
    """Whether the same date, in a year that ``rest`` covers, is missing from its ``own`` series."""
    if not timeline.dated:
        return False
    stamp, *ends = map(pd.Timestamp, timeline.stamps([step, rest.min(), rest.max()]))
    shifts = [
        pd.DateOffset(years=year - stamp.year) for year in range(ends[0].year, ends[1].year + 1)
    ]
    moved = timeline.locate(np.array([(stamp + shift).to_datetime64() for shift in shifts]))
    among = own[(own >= rest.min()) & (own <= rest.max())]
    inside = (moved >= among.min(initial=rest.max())) & (moved <= among.max(initial=-2) + 1)
    return bool((inside & ~np.isin(moved, own)).any())
