"""The rows that a table has, series by series: the evidence on what its gaps mean."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_modules.timelines.timeline import Timeline

_WEEK = 7 * 86_400  # seconds
_FEWEST_WEEKS = 3


def usual_times(steps: np.ndarray, timeline: Timeline) -> np.ndarray:
    """A repeating mask over a week's steps: false where none of ``steps`` lies, as on Sundays."""
    seconds = timeline.every // 10**6 if timeline.unit == "microsecond" else 0
    period = _WEEK // seconds if seconds and not _WEEK % seconds else 1
    if not len(steps) or np.ptp(steps) < _FEWEST_WEEKS * period:
        return np.ones(1, bool)
    return np.bincount(steps % period, minlength=period) > 0


@dataclass
class Rows:
    """Some rows, ordered by series and then by step.

    Attributes:
        index: Where each lies in the table.
        usual: For each step of the table, whether rows are to be expected at it.
    """

    index: np.ndarray
    series: np.ndarray
    steps: np.ndarray
    usual: np.ndarray

    @classmethod
    def of(
        cls, index: np.ndarray, series: np.ndarray, steps: np.ndarray, usual: np.ndarray
    ) -> Rows:
        """From rows that are in the order of their steps."""
        order = np.argsort(series, kind="stable")
        return cls(index[order], series[order], steps[order], usual)

    def __len__(self) -> int:
        return len(self.index)

    def where(self, chosen: np.ndarray) -> Rows:
        """Those that a mask marks."""
        return Rows(self.index[chosen], self.series[chosen], self.steps[chosen], self.usual)

    @cached_property
    def is_first(self) -> np.ndarray:
        """Which rows are the first of their series."""
        return np.diff(self.series, prepend=-1) != 0

    @cached_property
    def starts(self) -> np.ndarray:
        """The position of each series' first row."""
        return np.flatnonzero(self.is_first)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each series' number of rows."""
        return np.diff(self.starts, append=len(self))

    @cached_property
    def ranks(self) -> np.ndarray:
        """How many usual steps lie before each row's."""
        return (self.usual.cumsum() - self.usual)[self.steps]

    @cached_property
    def skipped(self) -> np.ndarray:
        """The usual steps that have no row between each row and its series' previous one."""
        return np.where(self.is_first, 0, np.diff(self.ranks, prepend=0) - 1).clip(0)

    def of_series(self, reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
        """For each row, a reduction such as ``np.add`` of all its series' values."""
        if not len(self):
            return values
        return reduction.reduceat(values, self.starts).repeat(self.counts)
