"""A regular time axis: which stamp each step has, in the past and in the future."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules.timelines.units import (
    DAY,
    EPOCH,
    SECOND,
    WEEK,
    a_week_start,
    in_month,
    iso_text,
    parse_step,
    step_name,
    ticks_of,
    units_of,
    week_numbers,
)

_SEASONS = {
    "hour": 24,
    "day": 7,
    "business day": 5,
    "week": 52,
    "half month": 24,
    "month": 12,
    "quarter": 4,
}
_SET_STEP = "set `step`, such as `step: day`, to put each stamp in the step that holds it"


class StampError(ValueError):
    """One stamp does not fit the others. ``position`` says which, so a reader can quote its row."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Regular steps from a start. Make one with ``infer`` or ``steps``.

    Step ``i`` is unit number ``origin + i * every``, counted from 1970 when dated.
    """

    unit: str = "count"  # or microsecond, business day, half month, month
    origin: int = 0
    every: int = 1
    day: int | str = 1  # of the month: 1 to 31 (the end), middle, first weekday or last weekday
    clock: int = 0  # microseconds past midnight, for business days, months and their halves
    utc: bool = False  # the stamps had time zones
    names: tuple[str, ...] = ("time",)  # the user's time columns
    parts: tuple[str, ...] = ()  # with several columns, what each holds: year, month, ...
    second_day: int = 16  # for half months, whose first is on `day`
    weeks: str = "iso"  # how the part `week` is numbered
    prefix: str = ""  # before the number of a step with no date, as in d_12
    digits: int = 0  # to which that number is padded with zeros

    @classmethod
    def steps(cls) -> Timeline:
        """The plain steps 0, 1, 2, ..."""
        return cls()

    @classmethod
    def infer(cls, stamps: Any, step: str | int | None = None, weeks: str = "iso") -> Timeline:
        """The timeline that starts at the first of ``stamps``, datetime64 or integers in any order.

        Stamps may repeat and leave gaps. ``step`` overrides the inferred step, and then need not
        divide them: each belongs to the step that holds it. ``weeks`` then says on which day a
        week starts.
        """
        stamps = np.asarray(stamps).ravel()
        if not len(stamps) or stamps.dtype.kind not in "Miu" or pd.isna(stamps).any():
            raise ValueError("Time stamps must be dates or whole numbers, with none missing.")
        dated, given = stamps.dtype.kind == "M", ticks_of(stamps)
        ticks = np.sort(given)
        ticks = ticks[np.r_[True, ticks[1:] != ticks[:-1]]]
        if step:
            timeline, misfit = _imposed(ticks, dated, step, weeks), None
        else:
            timeline, misfit = _fitted(ticks, dated)
        steps = timeline._locate(ticks)
        size = f"{steps[-1] + 1:,} steps ({timeline.step}), of which {len(ticks):,} have data"
        if (culprit := _stray(steps)) is not None:
            problem = f"would stretch the time axis to {size}. Correct or remove it"
        elif (culprit := misfit) is not None:
            problem = f"is off the others' step ({timeline.step}). Correct it, or {_SET_STEP}"
        elif not step and steps[-1] > 100 * len(ticks):
            culprit = int(np.diff(ticks).argmax())
            problem = f"starts a long gap in an axis of {size}. Check the times, or {_SET_STEP}"
        else:
            return timeline
        raise StampError(
            f"The time {iso_text(ticks[culprit], dated)} {problem}.",
            int(np.argmax(given == ticks[culprit])),
        )

    @property
    def dated(self) -> bool:
        """Whether the stamps are dates, and not bare numbers."""
        return self.unit != "count"

    @property
    def step(self) -> str:
        """The step in words, such as ``day`` or ``15 minutes``; a number when not dated."""
        return step_name(self.unit, self.every)

    @property
    def season(self) -> int:
        """The steps in the usual cycle: 24 hours, 7 days, 12 months and so on, else 1."""
        return _SEASONS.get(self.step, 1)

    def seconds(self, start: int, stop: int) -> Tensor:
        """``(stop - start,)`` int64 seconds since 1970, or the step numbers when not dated."""
        steps = np.arange(start, stop, dtype=np.int64)
        return torch.from_numpy(self._at(steps) // SECOND if self.dated else steps)

    def stamps(self, steps: Any) -> np.ndarray:
        """The stamp of each of ``steps``: datetime64, or the user's numbers when not dated."""
        ticks = self._at(np.asarray(steps, dtype=np.int64))
        return ticks.astype("datetime64[us]") if self.dated else ticks

    def label(self, step: int) -> str:
        """One step's stamp as text, in ISO form."""
        text = iso_text(self._at(np.array([step]))[0], self.dated)
        return self.prefix + text.zfill(self.digits) + " UTC" * self.utc

    def locate(self, stamps: Any) -> np.ndarray:
        """The step that holds each of ``stamps``."""
        return self._locate(ticks_of(np.asarray(stamps)))

    def index(self, when: Any) -> int:
        """The first step at or after ``when``: an ISO date, or a number when not dated."""
        try:
            if self.dated and not (isinstance(when, str) and re.match(r"(?!\d{4})", when)):
                stamp = pd.Timestamp(str(when))
                tick = ticks_of(np.array([stamp.to_datetime64()]))
            else:
                number = when.removeprefix(self.prefix) if isinstance(when, str) else when
                tick = np.array([int(number)])
        except (TypeError, ValueError):
            wanted = "a date such as 2024-01-31" if self.dated else "a number: it has no dates"
            raise ValueError(f"{when!r} is no point on the time axis. Give {wanted}.") from None
        step = self._locate(tick)
        return max(0, int(step[0] + (self._at(step)[0] < tick[0])))

    def columns(self, steps: Any) -> dict[str, Any]:
        """The stamps of ``steps`` under the user's time column, or split over their several."""
        stamps = self.stamps(steps)
        if self.prefix:
            numbers = pd.Series(stamps).astype(str).str.zfill(self.digits)
            return {self.names[0]: (self.prefix + numbers).array}
        if not self.dated:
            return {self.names[0]: stamps}
        index = pd.DatetimeIndex(stamps, tz="UTC" if self.utc else None)
        if not self.parts:
            return {self.names[0]: index.array if self.utc else stamps}
        columns = {}
        for name, part in zip(self.names, self.parts, strict=True):
            if part == "date":
                columns[name] = stamps.astype("datetime64[D]").astype(stamps.dtype)
            elif part == "time":
                columns[name] = np.asarray(index.strftime("%H:%M:%S" + "Z" * self.utc))
            elif part in ("year", "week") and "week" in self.parts:
                columns[name] = week_numbers(stamps, self.weeks)[part == "week"]
            else:
                columns[name] = getattr(index, part).to_numpy(np.int64)
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Plain values for ``from_dict``."""
        return asdict(self) | {"names": list(self.names), "parts": list(self.parts)}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Timeline:
        """The timeline that ``to_dict`` described."""
        kinds = (cls, *cls.__subclasses__())  # A climate calendar's has more fields.
        kind = next(kind for kind in kinds if plain.keys() <= kind.__dataclass_fields__.keys())
        return replace(kind(**plain), names=tuple(plain["names"]), parts=tuple(plain["parts"]))

    def _at(self, steps: np.ndarray) -> np.ndarray:
        units = self.origin + steps * self.every
        if self.unit == "month":
            return in_month(units, self.day) + self.clock
        if self.unit == "half month":
            first, second = (in_month(units // 2, day) for day in (self.day, self.second_day))
            return np.where(units % 2, second, first) + self.clock
        if self.unit == "business day":
            return ticks_of(np.busday_offset(EPOCH, units)) + self.clock
        return units

    def _locate(self, ticks: np.ndarray) -> np.ndarray:
        return (units_of(ticks, self.unit, self.second_day) - self.origin) // self.every


def _mode(values: np.ndarray) -> int:
    """The commonest value, and the smallest among equals."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _monthly(ticks: np.ndarray) -> tuple[Timeline, np.ndarray]:
    """Months on the day that suits most ticks, and each tick's distance from that day."""
    months = units_of(ticks, "month")
    usual = _mode((ticks - in_month(months, 1)) // DAY) + 1
    fits = []
    for day in (31, usual, "middle", "first weekday", "last weekday"):
        clock = 0 if day == "middle" else _mode(ticks % DAY)
        timeline = Timeline(unit="month", origin=int(months[0]), day=day, clock=clock)
        fits.append((timeline, np.abs(ticks - in_month(months, day) - clock)))
    return min(fits, key=lambda fit: np.count_nonzero(fit[1]))


def _half_monthly(ticks: np.ndarray) -> tuple[Timeline, np.ndarray]:
    """Half months on the two days that suit most ticks, and which ticks are on neither."""
    months, clock = units_of(ticks, "month"), _mode(ticks % DAY)
    days = np.where(ticks >= in_month(months, 31), 31, (ticks - in_month(months, 1)) // DAY + 1)
    counts = np.bincount(days, minlength=32)
    pairs = [(a, b) for a in range(1, 16) for b in range(max(15, a + 14), a + 17)]
    fits = []
    for day, second in sorted(pairs, key=lambda pair: -counts[list(pair)].sum())[:3]:
        origin = int(units_of(ticks[:1], "half month", second)[0])
        timeline = Timeline(
            unit="half month", origin=origin, day=day, second_day=second, clock=clock
        )
        fits.append((timeline, timeline._at(timeline._locate(ticks)) != ticks))
    return min(fits, key=lambda fit: fit[1].sum())


def _fitted(ticks: np.ndarray, dated: bool) -> tuple[Timeline, int | None]:
    """The timeline that the sorted, distinct ticks suggest, and one that is off it, if any."""
    timeline = Timeline(unit="microsecond" if dated else "count", origin=int(ticks[0]))
    if len(ticks) == 1:
        return replace(timeline, every=DAY if dated else 1), None
    gaps = np.diff(ticks)
    if dated and np.median(gaps) >= 28 * DAY:
        monthly, distance = _monthly(ticks)
        # Stamps every four weeks, or every 30 days, drift through the months and are not monthly.
        if not distance.any() or (gaps % gaps.min()).any():
            # Holidays and rounding move a monthly stamp by a few days.
            off = (distance > 4 * DAY) | np.r_[False, np.diff(units_of(ticks, "month")) == 0]
            if off.sum() <= max(1, len(ticks) // 10):
                timeline = monthly
                if off.any():
                    near = np.flatnonzero(off | np.r_[off[1:], False])
                    return timeline, int(near[distance[near].argmax()])
    if timeline.unit == "microsecond" and np.median(gaps) >= 13 * DAY and (gaps % gaps.min()).any():
        halves, off = _half_monthly(ticks)
        on_both_days = 0.2 < (halves._locate(ticks) % 2).mean() < 0.8
        if on_both_days and off.sum() <= len(ticks) // 10:
            return halves, int(off.argmax()) if off.any() else None
    every, misfit = _stride(units_of(ticks, timeline.unit))
    if timeline.unit == "microsecond" and every == DAY and misfit is None:
        weeks, weekday = np.divmod(ticks // DAY + 3, 7)
        if weekday.max() < 5 and weeks[-1] > weeks[0]:
            origin = int(units_of(ticks[0], "business day"))
            return Timeline(unit="business day", origin=origin, clock=int(ticks[0] % DAY)), None
    return replace(timeline, every=every), misfit


def _stride(units: np.ndarray) -> tuple[int, int | None]:
    """The step between sorted, distinct units, and the position of one that is off it, if any."""
    gaps = np.diff(units)
    usual, finest = _mode(gaps), int(np.gcd.reduce(gaps))
    if usual == finest:
        return usual, None
    # A finer step is believed when many stamps need it and it leaves the axis fairly full.
    off = units % usual != _mode(units % usual)
    if off.mean() > 0.1 and (off.sum() > 1 or len(units) < 6) and usual <= 10 * finest:
        return finest, None
    return usual, int(off.argmax())


def _stray(steps: np.ndarray) -> int | None:
    """The position of an outer step cut off by a gap of several times the others' whole span."""
    outer = max(1, len(steps) // 10)
    if len(steps) < 3:
        return None
    far = np.diff(steps) > max(100, 3 * (steps[-1 - outer] - steps[outer]))
    return 0 if far[:outer].any() else len(steps) - 1 if far[-outer:].any() else None


def _imposed(ticks: np.ndarray, dated: bool, step: str | int, weeks: str) -> Timeline:
    """Steps of the given length. They keep the stamps' own phase where all share one."""
    unit, every = parse_step(step)
    if dated == (unit == "count"):
        held, wanted = ("dates", "`day` or `6 hours`") if dated else ("numbers", "a number")
        raise ValueError(f"step is {step!r}, but the times are {held}. Give {wanted} as the step.")
    if unit == "half month" and every == 1:
        halves, off = _half_monthly(ticks)
        if not off.any():
            return halves
    units = units_of(ticks, unit)
    timeline = Timeline(unit=unit, origin=int(units[0]), every=every)
    if ((units - units[0]) % every).any():
        boundary = a_week_start(weeks) if unit == "microsecond" and every % WEEK == 0 else 0
        origin = units[0] - (units[0] - boundary) % every if dated else units[0]
        return replace(timeline, origin=int(origin))
    if unit == "month" and np.diff(units).all():
        return replace(_monthly(ticks)[0], every=every)
    if unit == "business day" and not np.diff(ticks % DAY).any():
        return replace(timeline, clock=int(ticks[0] % DAY))
    return timeline
