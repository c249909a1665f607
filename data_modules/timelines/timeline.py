"""A time axis: which stamp each step has, on which clock, and how the user spells it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules.timelines.fiscal import Fiscal
from data_modules.timelines.inference import Hints, rule_of
from data_modules.timelines.opening import WEEKDAYS, describe_open
from data_modules.timelines.rule import Rule
from data_modules.timelines.units import DAY, SECOND, UNIX, iso_text, ticks_of, week_numbers
from data_modules.timelines.zones import localised, wall_clock


class Trained(NamedTuple):
    """The calendar of the data that a model was trained on. New data is read on it too.

    Attributes:
        local: Whether the seasons of zoned data follow the local clock. Not before version 3.
    """

    step: str
    open: tuple[int, ...]
    local: bool

    @classmethod
    def of(cls, signature: Mapping[str, Any]) -> Trained | None:
        """From a data module's ``signature()``, if that is of a series."""
        if (step := signature["step"]) is None:
            return None
        usual = WEEKDAYS if "business day" in step else ()
        return cls(step, tuple(signature.get("open", usual)), "open" in signature)


@dataclass(frozen=True, kw_only=True)
class Timeline(Rule):
    """The steps of a calendar. Make one with ``infer`` or ``steps``.

    Attributes:
        zone: Where the stamps are from, such as ``Europe/Berlin``, if they say.
        utc: Whether the rule counts in UTC. Otherwise it counts on the local clock.
        utc_seasons: Whether the seasons do.
        names: The user's time columns.
        parts: With several columns, what each holds: year, month, ...
        weeks: How the part ``week`` is numbered.
        period: The microseconds in each of a day's numbered periods, and the first one's number.
        bare: Whether the times are written without their zone.
        ending: Whether midnight is 24:00 of the day before.
        epoch: The format of times that are counted from 1970, such as ``unix_ms``.
        prefix: What stands before the number of a step with no date, as in d_12.
        digits: To how many that number is padded with zeros.
        span: For years such as 2011-12: the mark between the two, and the digits of the second.
    """

    zone: str = ""
    utc: bool = False
    utc_seasons: bool = False
    names: tuple[str, ...] = ("time",)
    parts: tuple[str, ...] = ()
    weeks: str = "iso"
    period: tuple[int, ...] = ()
    bare: bool = False
    ending: bool = False
    epoch: str = ""
    prefix: str = ""
    digits: int = 0
    span: str = ""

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
        return cls.following(stamps, Hints(step=step, weeks=weeks))

    @classmethod
    def following(cls, stamps: Any, hints: Hints) -> Timeline:
        """``infer``, with any ``hints``."""
        stamps = np.asarray(stamps).ravel()
        if not len(stamps) or stamps.dtype.kind not in "Miu" or pd.isna(stamps).any():
            raise ValueError("Time stamps must be dates or whole numbers, with none missing.")
        return cls(**vars(rule_of(ticks_of(stamps), stamps.dtype.kind == "M", hints)))

    def is_as(self, trained: Trained) -> bool:
        """Whether a model of that calendar can take these steps as they are."""
        same_clock = trained.local or self.zone in ("", "UTC")
        return (self.step, self.open) == trained[:2] and same_clock

    @property
    def clock_step(self) -> int | None:
        """A step's seconds, if a clock change moves the seasons against the steps."""
        moves = self.utc and not self.utc_seasons and self.zone != "UTC" and self.zone[0].isalpha()
        return self.length // SECOND if moves and not self.open and self.length < DAY else None

    @property
    def notes(self) -> tuple[str, ...]:
        """What a user might not expect of this calendar."""
        if self.fiscal:
            return (
                f"The times follow {self.fiscal.describe()}. If not, give any year's last day as "
                "`fiscal_year_end`.",
            )
        if not self.open or "business day" in self.step:
            return ()
        closed = describe_open(self.open, self.slot, self.clock)
        return (f"These never have a row, so they are closed, and get no forecast: {closed}.",)

    def seconds(self, start: int, stop: int) -> Tensor:
        """``(stop - start,)`` int64 seconds since 1970, or the step numbers when not dated.

        They are on the clock that the seasons follow.
        """
        steps = np.arange(start, stop, dtype=np.int64)
        if not self.dated:
            return torch.from_numpy(steps)
        if not self.zone:
            return torch.from_numpy(self.ticks_at(steps) // SECOND)
        stamps = self._zoned(steps).tz_convert(None) if self.utc_seasons else self.local(steps)
        return torch.from_numpy(ticks_of(np.asarray(stamps)) // SECOND)

    def stamps(self, steps: Any) -> np.ndarray:
        """The stamp of each of ``steps``: datetime64, or the user's numbers when not dated."""
        ticks = self.ticks_at(np.asarray(steps, dtype=np.int64))
        return ticks.astype("datetime64[us]") if self.dated else ticks

    def local(self, steps: Any) -> np.ndarray:
        """The same, on the local clock where the rule counts in UTC."""
        stamps = self.stamps(steps)
        return wall_clock(stamps, self.zone) if self.utc and self.zone else stamps

    def label(self, step: int) -> str:
        """One step's stamp as text, in ISO form."""
        if not self.dated:
            return self._numbered(self.stamps([step])).iloc[0]
        if self.utc and self.zone != "UTC":
            return str(self._zoned([step])[0])
        return iso_text(self.ticks_at(np.array([step]))[0], True) + " UTC" * self.utc

    def locate(self, stamps: Any) -> np.ndarray:
        """The step that holds each of ``stamps``."""
        return self.steps_at(ticks_of(np.asarray(stamps)))

    def index(self, when: Any) -> int:
        """The first step at or after ``when``: an ISO date, or a number when not dated."""
        try:
            if self.dated and not (isinstance(when, str) and re.match(r"(?!\d{4})", when)):
                tick = ticks_of(self._as_counted(pd.Timestamp(str(when))))
            else:
                text = str(when).removeprefix(self.prefix)
                tick = np.array([int(text.partition(self.span[0])[0] if self.span else text)])
        except (TypeError, ValueError):
            wanted = "a date such as 2024-01-31" if self.dated else "a number: it has no dates"
            raise ValueError(f"{when!r} is no point on the time axis. Give {wanted}.") from None
        step = self.steps_at(tick)
        return max(0, int(step[0] + (self.ticks_at(step)[0] < tick[0])))

    def columns(self, steps: Any) -> dict[str, Any]:
        """The stamps of ``steps`` under the user's time column, or split over their several."""
        if self.parts:
            return dict(zip(self.names, self._parts(steps), strict=True))
        stamps: Any = self.stamps(steps)
        if self.epoch:
            stamps = self._zoned(steps).as_unit("ns").asi8 // UNIX[self.epoch]
        elif self.zone:
            zoned = self._zoned(steps)
            stamps = zoned.tz_localize(None).to_numpy() if self.bare else zoned.array
        elif self.prefix or self.span:
            stamps = self._numbered(stamps).array
        return {self.names[0]: stamps}

    def to_dict(self) -> dict[str, Any]:
        """Plain values for ``from_dict``."""
        return asdict(self)

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Timeline:
        """The timeline that ``to_dict`` described."""

        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

        kinds = (cls, *cls.__subclasses__())  # A climate calendar's has more fields.
        kind = next(kind for kind in kinds if plain.keys() <= kind.__dataclass_fields__.keys())
        timeline = kind(**{name: frozen(value) for name, value in plain.items()})
        return replace(timeline, fiscal=timeline.fiscal and Fiscal(*timeline.fiscal))

    def _zoned(self, steps: Any) -> pd.DatetimeIndex:
        stamps = self.stamps(steps)
        if self.utc or not self.zone:
            return pd.DatetimeIndex(stamps, tz="UTC").tz_convert(self.zone or "UTC")
        return localised(stamps, self.zone)

    def _as_counted(self, stamp: pd.Timestamp) -> np.ndarray:
        """``stamp`` on the rule's clock. With no zone of its own, it is on that of the seasons."""
        index = pd.DatetimeIndex([stamp])
        if stamp.tz is None and self.utc and not self.utc_seasons:
            index = localised(index.to_numpy(), self.zone)
        if index.tz is not None:
            index = index.tz_convert("UTC" if self.utc else self.zone or "UTC").tz_localize(None)
        return index.to_numpy()

    def _numbered(self, numbers: np.ndarray) -> pd.Series:
        texts = self.prefix + pd.Series(numbers).astype(str).str.zfill(self.digits)
        if not self.span:
            return texts
        return texts + self.span[0] + pd.Series(numbers + 1).astype(str).str[-len(self.span[1:]) :]

    def _parts(self, steps: Any) -> list[Any]:
        local = self.local(steps)
        days = (local - np.timedelta64(int(self.ending), "us")).astype("datetime64[D]")
        days, index = days.astype(local.dtype), pd.DatetimeIndex(local)
        hours = (local - days) // np.timedelta64(1, "h")

        def part(name: str) -> Any:
            if name == "period":  # Periods are counted, so a clock change makes a day have more.
                since = self._zoned(steps) - localised(days, self.zone or "UTC")
                return (
                    ticks_of(since.to_numpy("timedelta64[us]")) // self.period[0] + self.period[1]
                )
            if name == "time":
                form = ":%M:%S" + ("Z" if self.zone == "UTC" else "%z" * self.utc) * (not self.bare)
                rest = (self._zoned(steps) if self.utc else index).strftime(form)
                return np.asarray(pd.Index(hours).astype(str).str.zfill(2) + rest)
            if name in ("year", "week") and "week" in self.parts:
                return week_numbers(local, self.weeks)[name == "week"]
            if name in ("date", "hour"):
                return days if name == "date" else hours
            return getattr(
                index if name in ("minute", "second") else pd.DatetimeIndex(days), name
            ).to_numpy(np.int64)

        return list(map(part, self.parts))
