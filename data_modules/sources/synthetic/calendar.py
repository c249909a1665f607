"""The days, weeks and years of a made-up lattice."""

from collections.abc import Sequence

import numpy as np

from data_modules.sources.synthetic.sampler import Array, Sampler

_DAYS_IN_A_YEAR = 365.25


class Calendar:
    """What the seasons say of the step: a day and a week, a week and a year, or a year alone.

    Attributes:
        per_day: The steps in a day, or 0 if they are longer than that.
        per_week: The days in a week that have steps.
        per_year: The steps in a year.
        day: Each step's day, or its own number if it is longer.
        turn: How far through the year each step is, from 0 to 1.
        holiday: Whether a step is in a public holiday.
    """

    def __init__(self, draw: Sampler, seasons: Sequence[int]) -> None:
        self.seasons = tuple(seasons)
        self.season, longest = (seasons[0], seasons[-1]) if seasons else (1, 1)
        self.per_day, self.per_week = 0, 7
        self.per_year = _DAYS_IN_A_YEAR / 7 if longest == 52 else float(longest)
        if longest / self.season in (5, 6, 7):
            self.per_day, self.per_week = self.season, longest // self.season
        elif longest == 52 * self.season > 52:
            self.per_day, self.per_week = 1, self.season
        if self.per_day:
            self.per_year = self.per_day * self.per_week * _DAYS_IN_A_YEAR / 7
        self.time = draw.time + (draw.per_lattice() * 28 * self.per_year).astype(int)
        self.day = self.time // max(self.per_day, 1)
        self.turn = self.time / self.per_year % 1
        self._slots = round(self.per_year / max(self.per_day, 1))
        self.holiday = self._holidays(draw)

    @property
    def weekday(self) -> Array:
        """From 0 for Monday."""
        return self.day % self.per_week

    def by_date(self, table: Array) -> Array:
        """Each step's entry in a ``table`` with one for each day of the year, or longer step."""
        return self._entries(table, self.day)

    def by_weekday(self, table: Array) -> Array:
        """The same, for entries that keep their weekday and not their date."""
        weekday = self.weekday * bool(self.per_day)
        return self._entries(
            table, self.day - weekday, self.per_week if self.per_day else 1, weekday
        )

    def table(self, draw: Sampler, events: Array | float) -> Array:
        """A table for ``by_date`` that is true at about so many ``events`` a year."""
        return draw.events(np.minimum(events / self._slots, 0.3), self._slots)

    def _entries(self, table: Array, day: Array, grain: int = 1, within: Array | int = 0) -> Array:
        slot = (day * max(self.per_day, 1) / self.per_year % 1 * self._slots).astype(int)
        return np.take_along_axis(table, (slot // grain * grain + within) % self._slots, -1)

    def _holidays(self, draw: Sampler) -> Array:
        rate = min(4 / self._slots, 0.05) * (0.5 + draw.per_lattice()) * (1 + (self.per_day > 1))
        fixed, weekly = (draw.random.random((*rate.shape[:-1], self._slots)) < rate for _ in "ab")
        days = self.day - self.day[..., :1]
        chance = draw.random.random((*rate.shape[:-1], days.max() + 1))
        moving = np.take_along_axis(chance, days, -1) < rate / 3
        return self.by_date(fixed) | self.by_weekday(weekly) | moving
