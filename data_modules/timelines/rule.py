"""The rule of a calendar: the tick of each step, the step of each tick, and the seasons."""

from dataclasses import dataclass

import numpy as np

from data_modules.timelines.fiscal import Fiscal
from data_modules.timelines.opening import WEEKDAYS, seasons_of_open
from data_modules.timelines.units import DAY, MONDAY, SECOND, WEEK, in_month, step_name, units_of

_YEAR = 365.25 * DAY


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Step ``i`` is unit number ``origin + i * every``, counted from 1970 when dated.

    Attributes:
        unit: ``count``, ``microsecond``, ``open slot``, ``half month``, ``month`` or ``fiscal``.
        day: Of the month: 1 to 31 (the end), ``middle``, ``first weekday``, ``last weekday``, or
            one such as ``3 Fri`` or ``last Sat``.
        second_day: For half months, whose first is on ``day``.
        clock: The microseconds past the start of a slot, or past midnight in longer units.
        slot: With ``open``: the week is cut into slots of this length, and those are the units.
    """

    unit: str = "count"
    origin: int = 0
    every: int = 1
    day: int | str = 1
    second_day: int = 16
    clock: int = 0
    slot: int = 0
    open: tuple[int, ...] = ()
    fiscal: Fiscal | None = None

    @property
    def dated(self) -> bool:
        """Whether the stamps are dates, and not bare numbers."""
        return self.unit != "count"

    @property
    def step(self) -> str:
        """The step in words, such as ``day`` or ``15 minutes``; a number when not dated."""
        if self.fiscal:
            return self.fiscal.step
        if (self.slot, self.open) == (DAY, WEEKDAYS):
            return step_name("business day", self.every)
        return (
            step_name("microsecond", self.slot) if self.open else step_name(self.unit, self.every)
        )

    @property
    def length(self) -> int:
        """A step's microseconds, if all have the same, or else 0."""
        return self.slot or self.every * (self.unit == "microsecond")

    @property
    def duration(self) -> float:
        """The mean seconds from one dated step to the next, closed times included."""
        per_year = len(self.fiscal.weeks) if self.fiscal else 24 if "half" in self.unit else 12
        unit = WEEK / len(self.open) if self.open else 1 if self.length else _YEAR / per_year
        return self.every * unit / SECOND

    @property
    def seasons(self) -> tuple[int, ...]:
        """The steps in the one or two shortest of a day, a week and a year that they divide."""
        if self.open:
            counts = seasons_of_open(self.open, self.slot) if self.every == 1 else ()
        else:
            cycles = {
                "microsecond": (DAY, WEEK, 52 * WEEK, 365 * DAY * (self.every > DAY)),
                "half month": (24,),
                "month": (12,),
                "fiscal": (len(self.fiscal.weeks) if self.fiscal else 0,),
            }.get(self.unit, ())
            counts = tuple(cycle // self.every for cycle in cycles if cycle % self.every == 0)
        return tuple(count for count in counts if count > 1)[:2]

    @property
    def season(self) -> int:
        """The steps in the usual cycle: 24 hours, 7 days, 12 months and so on, else 1."""
        return (*self.seasons, 1)[0]

    def ticks_at(self, steps: np.ndarray) -> np.ndarray:
        """The microseconds since 1970 of each of ``steps``, or its number."""
        units = self.origin + steps * self.every
        if self.open:
            weeks, rank = np.divmod(units, len(self.open))
            return MONDAY + weeks * WEEK + np.array(self.open)[rank] * self.slot + self.clock
        if self.fiscal:
            return self.fiscal.at(units) + self.clock
        if self.unit == "month":
            return in_month(units, self.day) + self.clock
        if self.unit == "half month":
            first, second = (in_month(units // 2, day) for day in (self.day, self.second_day))
            return np.where(units % 2, second, first) + self.clock
        return units

    def steps_at(self, ticks: np.ndarray) -> np.ndarray:
        """The step that holds each of ``ticks``. A closed time belongs to the step before it."""
        if self.open:
            weeks, within = np.divmod(ticks - MONDAY - self.clock, WEEK)
            rank = np.searchsorted(self.open, within // self.slot, "right") - 1
            units = weeks * len(self.open) + rank
        elif self.fiscal:
            units = self.fiscal.locate(ticks) if len(ticks) else ticks
        else:
            units = units_of(ticks, self.unit, self.second_day)
        return (units - self.origin) // self.every

    def is_closed(self, ticks: np.ndarray) -> np.ndarray:
        """Which of ``ticks`` lie in no open slot."""
        if not self.open:
            return np.zeros(len(ticks), bool)
        return ~np.isin((ticks - MONDAY - self.clock) % WEEK // self.slot, self.open)
