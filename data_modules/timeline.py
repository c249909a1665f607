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

# Stamps are held as microseconds since 1970.
SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
_MONDAY = 4 * DAY
_EPOCH = np.datetime64("1970-01-01")

# Each step's name, its unit and length (longest first), and its short spellings, after pandas.
_STEPS = {
    "year": ("month", 12, "y a ys ye"),
    "quarter": ("month", 3, "q qs qe"),
    "month": ("month", 1, "mo ms me"),
    "business day": ("business day", 1, "b"),
    "week": ("microsecond", 7 * DAY, "w"),
    "day": ("microsecond", DAY, "d"),
    "hour": ("microsecond", HOUR, "h"),
    "minute": ("microsecond", 60 * SECOND, "min"),
    "second": ("microsecond", SECOND, "s sec"),
    "millisecond": ("microsecond", 1000, ""),
    "microsecond": ("microsecond", 1, "us"),
}
_SEASONS = {"hour": 24, "day": 7, "business day": 5, "week": 52, "month": 12, "quarter": 4}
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

    unit: str = "count"  # or microsecond, business day, month
    origin: int = 0
    every: int = 1
    day: int | str = 1  # of the month: 1 to 31 (the end), middle, first weekday or last weekday
    clock: int = 0  # microseconds past midnight, for business days and months
    utc: bool = False  # the stamps had time zones
    names: tuple[str, ...] = ("time",)  # the user's time columns
    parts: tuple[str, ...] = ()  # with several columns, what each holds: year, month, ...

    @classmethod
    def steps(cls) -> Timeline:
        """The plain steps 0, 1, 2, ..."""
        return cls()

    @classmethod
    def infer(cls, stamps: Any, step: str | int | None = None) -> Timeline:
        """The timeline that starts at the first of ``stamps``, datetime64 or integers in any order.

        Stamps may repeat and leave gaps. ``step`` overrides the inferred step, and then need not
        divide them: each belongs to the step that holds it.
        """
        stamps = np.asarray(stamps).ravel()
        if not len(stamps) or stamps.dtype.kind not in "Miu" or pd.isna(stamps).any():
            raise ValueError("Time stamps must be dates or whole numbers, with none missing.")
        dated, given = stamps.dtype.kind == "M", _ticks(stamps)
        ticks = np.sort(given)
        ticks = ticks[np.r_[True, ticks[1:] != ticks[:-1]]]
        timeline, misfit = (_imposed(ticks, dated, step), None) if step else _fitted(ticks, dated)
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
            f"The time {_iso(ticks[culprit], dated)} {problem}.",
            int(np.argmax(given == ticks[culprit])),
        )

    @property
    def dated(self) -> bool:
        """Whether the stamps are dates, and not bare numbers."""
        return self.unit != "count"

    @property
    def step(self) -> str:
        """The step in words, such as ``day`` or ``15 minutes``; a number when not dated."""
        for name, (unit, length, _) in _STEPS.items():
            if unit == self.unit and self.every % length == 0:
                return name if self.every == length else f"{self.every // length} {name}s"
        return str(self.every)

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
        return _iso(self._at(np.array([step]))[0], self.dated) + " UTC" * self.utc

    def locate(self, stamps: Any) -> np.ndarray:
        """The step that holds each of ``stamps``."""
        return self._locate(_ticks(np.asarray(stamps)))

    def index(self, when: Any) -> int:
        """The first step at or after ``when``: an ISO date, or a number when not dated."""
        try:
            if self.dated and not (isinstance(when, str) and re.match(r"(?!\d{4})", when)):
                stamp = pd.Timestamp(str(when))
                tick = _ticks(np.array([stamp.to_datetime64()]))
            else:
                tick = np.array([int(when)])
        except (TypeError, ValueError):
            wanted = "a date such as 2024-01-31" if self.dated else "a number: it has no dates"
            raise ValueError(f"{when!r} is no point on the time axis. Give {wanted}.") from None
        step = self._locate(tick)
        return max(0, int(step[0] + (self._at(step)[0] < tick[0])))

    def columns(self, steps: Any) -> dict[str, Any]:
        """The stamps of ``steps`` under the user's time column, or split over their several."""
        stamps = self.stamps(steps)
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
                columns[name] = index.isocalendar()[part].to_numpy(np.int64)
            else:
                columns[name] = getattr(index, part).to_numpy(np.int64)
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Plain values for ``from_dict``."""
        return asdict(self) | {"names": list(self.names), "parts": list(self.parts)}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Timeline:
        """The timeline that ``to_dict`` described."""
        if "calendar" in plain:
            from data_modules.calendars import CalendarTimeline

            cls = CalendarTimeline
        return replace(cls(**plain), names=tuple(plain["names"]), parts=tuple(plain["parts"]))

    def _at(self, steps: np.ndarray) -> np.ndarray:
        units = self.origin + steps * self.every
        if self.unit == "month":
            return _in_month(units, self.day) + self.clock
        if self.unit == "business day":
            return _ticks(np.busday_offset(_EPOCH, units)) + self.clock
        return units

    def _locate(self, ticks: np.ndarray) -> np.ndarray:
        return (_units(ticks, self.unit) - self.origin) // self.every


def _ticks(stamps: np.ndarray) -> np.ndarray:
    return (stamps.astype("datetime64[us]") if stamps.dtype.kind == "M" else stamps).astype("int64")


def _iso(tick: int, dated: bool) -> str:
    if not dated:
        return str(tick)
    text = str(np.datetime64(int(tick), "us")).replace("T", " ")
    return text.removesuffix(".000000").removesuffix(" 00:00:00")


def _units(ticks: np.ndarray, unit: str) -> np.ndarray:
    """The number of the unit that holds each tick. A weekend belongs to its Friday."""
    if unit == "month":
        return ticks.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
    if unit == "business day":
        weeks, weekday = np.divmod(ticks // DAY + 3, 7)  # 1970 began on a Thursday
        return 5 * weeks + np.minimum(weekday, 4) - 3
    return ticks


def _in_month(months: np.ndarray, day: int | str) -> np.ndarray:
    first, after = ((months + i).astype("datetime64[M]").astype("datetime64[D]") for i in (0, 1))
    if day == "middle":
        return (_ticks(first) + _ticks(after)) // 2
    if day == "first weekday":
        return _ticks(np.busday_offset(first, 0, roll="forward"))
    if day == "last weekday":
        return _ticks(np.busday_offset(after - 1, 0, roll="backward"))
    return _ticks(np.minimum(first + (int(day) - 1), after - 1))


def _mode(values: np.ndarray) -> int:
    """The commonest value, and the smallest among equals."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _monthly(ticks: np.ndarray) -> tuple[Timeline, np.ndarray]:
    """Months on the day that suits most ticks, and each tick's distance from that day."""
    months = _units(ticks, "month")
    usual = _mode((ticks - _in_month(months, 1)) // DAY) + 1
    fits = []
    for day in (31, usual, "middle", "first weekday", "last weekday"):
        clock = 0 if day == "middle" else _mode(ticks % DAY)
        timeline = Timeline(unit="month", origin=int(months[0]), day=day, clock=clock)
        fits.append((timeline, np.abs(ticks - _in_month(months, day) - clock)))
    return min(fits, key=lambda fit: np.count_nonzero(fit[1]))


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
            off = (distance > 4 * DAY) | np.r_[False, np.diff(_units(ticks, "month")) == 0]
            if off.sum() <= max(1, len(ticks) // 10):
                timeline = monthly
                if off.any():
                    near = np.flatnonzero(off | np.r_[off[1:], False])
                    return timeline, int(near[distance[near].argmax()])
    every, misfit = _stride(_units(ticks, timeline.unit))
    if timeline.unit == "microsecond" and every == DAY and misfit is None:
        weeks, weekday = np.divmod(ticks // DAY + 3, 7)
        if weekday.max() < 5 and weeks[-1] > weeks[0]:
            origin = int(_units(ticks[0], "business day"))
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


def parse_step(step: str | int) -> tuple[str, int]:
    """The unit and length of a step as a user gives it: ``day``, ``15 minutes``, ``2h``, 5."""
    found = re.fullmatch(r"([1-9]\d{0,11})?\s*([a-z _]*)", str(step).strip().lower())
    if found and found[1] and not found[2]:
        return "count", int(found[1])
    # In pandas, MS is a month's start and ms a millisecond.
    word = "millisecond" if str(step).endswith("ms") else found and found[2].replace("_", " ")
    for name, (unit, length, short) in _STEPS.items():
        if found and word in (name, name + "s", *short.split()):
            return unit, int(found[1] or 1) * length
    raise ValueError(
        f"Unknown step {step!r}. Give a number for a time column of whole numbers, or else one of "
        f"{', '.join(_STEPS)}, with a count if need be, as in `15 minutes`."
    )


def _imposed(ticks: np.ndarray, dated: bool, step: str | int) -> Timeline:
    """Steps of the given length. They keep the stamps' own phase where all share one."""
    unit, every = parse_step(step)
    if dated == (unit == "count"):
        held, wanted = ("dates", "`day` or `6 hours`") if dated else ("numbers", "a number")
        raise ValueError(f"step is {step!r}, but the times are {held}. Give {wanted} as the step.")
    units = _units(ticks, unit)
    timeline = Timeline(unit=unit, origin=int(units[0]), every=every)
    if ((units - units[0]) % every).any():
        boundary = _MONDAY if unit == "microsecond" and every % (7 * DAY) == 0 else 0
        origin = units[0] - (units[0] - boundary) % every if dated else units[0]
        return replace(timeline, origin=int(origin))
    if unit == "month" and np.diff(units).all():
        return replace(_monthly(ticks)[0], every=every)
    if unit == "business day" and not np.diff(ticks % DAY).any():
        return replace(timeline, clock=int(ticks[0] % DAY))
    return timeline
