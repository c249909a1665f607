"""The time column, or columns, to a timeline and each row's step on it."""

import calendar
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from data_modules.sources.table.labels import distinct
from data_modules.sources.table.options import Options
from data_modules.sources.table.raw_columns import Part, fold, refuse
from data_modules.sources.table.time.dates import parse_times
from data_modules.sources.table.time.zones import on_timeline
from data_modules.timelines.timeline import StampError, Timeline

_CLOCK = ("hour", "minute", "second")
_CALENDAR = ("year", "month", "day", *_CLOCK)
_NAMED = {part: part for part in (*_CALENDAR, "quarter", "week", "date", "time")}
_NAMED |= {"yr": "year", "qtr": "quarter", "wk": "week", "hr": "hour", "min": "minute"}
_MONTH_NUMBERS = {
    name.lower(): str(number)
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
}


class Times(NamedTuple):
    """The time of a table's rows.

    Attributes:
        steps: Each row's step.
        stamps: The stamps that occur, as the timeline counts them.
        codes: Each row's position among those.
    """

    timeline: Timeline
    steps: np.ndarray
    stamps: np.ndarray
    codes: np.ndarray
    notes: tuple[str, ...]


def read_time(parts: Sequence[Part], options: Options) -> Times:
    """Read the time column, or columns."""
    columns = [distinct(parts, column) for column in options.time]
    for column, (texts, codes) in zip(options.time, columns, strict=True):
        if (empty := pc.index(texts, "").as_py()) >= 0:
            problem = "the time is empty. Fill it in, or remove the row."
            raise refuse(parts, int(np.argmax(codes == empty)), column, problem)
    roles = _roles(options.time, [texts for texts, _ in columns]) if len(columns) > 1 else ()
    texts, codes = _joined(roles, columns) if roles else columns[0]
    try:
        date_format = options.date_format if "year" not in roles else None
        parsed = parse_times(texts, date_format, options.weeks)
        timeline, stamps, notes = on_timeline(parsed, options)
    except StampError as error:
        row = int(np.argmax(codes == error.position))
        raise refuse(parts, row, ", ".join(options.time), str(error)) from None
    notes = parsed.notes + notes
    if roles and roles != tuple(map(fold, options.time)):
        notes += (f"The time columns were read as {', '.join(roles)}.",)
    timeline = replace(
        timeline,
        names=options.time,
        parts=roles,
        weeks=options.weeks or "iso",
        prefix=parsed.prefix,
        digits=parsed.digits,
    )
    steps = timeline.locate(stamps)
    if timeline.unit == "business day":
        weekend = ~np.is_busday(stamps.astype("datetime64[D]"))[codes]
        if weekend.any():
            problem = "it falls on a weekend. Remove the row, or set `step: day`."
            raise refuse(parts, int(weekend.argmax()), ", ".join(options.time), problem)
    if moved := np.count_nonzero(timeline.stamps(steps) != stamps):
        notes += (f"{moved:,} stamps lie inside a step ({timeline.step}), and were moved onto it.",)
    return Times(timeline, steps[codes], stamps, codes, notes)


def _roles(names: Sequence[str], texts: Sequence[pa.Array]) -> tuple[str, ...]:
    """What each time column holds: by its name, or else by its place in the list."""
    dated = not pc.all(pc.match_substring_regex(texts[0], r"^\d{1,4}$")).as_py()
    by_place = ("date", *_CLOCK) if dated else _CALENDAR
    roles = []
    for i, name in enumerate(names[: len(by_place)]):
        words = re.split(r"[\W_]+", fold(name))
        role = next((_NAMED[word] for word in words if word in _NAMED), by_place[i])
        if role in ("time", "hour"):
            role = "time" if ":" in texts[i][0].as_py() else "hour"
        roles.append("date" if role == "day" and dated and i == 0 else role)
    prefixes = [set(order[:n]) for order in (_CALENDAR, ("date", *_CLOCK)) for n in range(2, 7)]
    others = [{"date", "time"}, {"year", "quarter"}, {"year", "week"}, {*_CALENDAR[:3], "time"}]
    if set(roles) not in prefixes + others or len(set(roles)) < len(names):
        raise ValueError(
            f"Cannot make one stamp of the time columns {list(names)}. Give [year, month, day, "
            "hour, minute, second] or a start of it, [year, quarter], [year, week], "
            "[date, time] or [date, hour]."
        )
    return tuple(roles)


def _joined(
    roles: Sequence[str], columns: Sequence[tuple[pa.Array, np.ndarray]]
) -> tuple[pa.Array, np.ndarray]:
    """The distinct combinations of several time columns, each spelt as one stamp."""
    codes = np.zeros(len(columns[0][1]), np.int64)
    for texts, own in columns:
        codes, combinations = pd.factorize(codes * len(texts) + own)
    rows = np.empty(len(combinations), np.int64)
    rows[codes] = np.arange(len(codes))
    held = {}
    for role, (texts, own) in zip(roles, columns, strict=True):
        words = texts.to_pandas()
        if role not in ("date", "time"):
            words = words.str.lower().replace(_MONTH_NUMBERS if role == "month" else {})
            words = words.str.replace(r"^[qw]|\.0$", "", regex=True)
            words = words.str.zfill(1 if role == "quarter" else 2)
        held[role] = words.take(own[rows]).reset_index(drop=True)
    if "date" in held:
        stamp = held["date"].str.replace(r"[ T]00:00:00(\.0+)?$", "", regex=True)
    elif "quarter" in held:
        stamp = held["year"] + "-Q" + held["quarter"]
    elif "week" in held:
        stamp = held["year"] + "-W" + held["week"]
    else:
        stamp = held["year"] + "-" + held["month"] + "-" + held.get("day", "01")
    if "time" in held:
        stamp += " " + held["time"]
    elif "hour" in held:
        stamp += " " + held["hour"] + ":" + held.get("minute", "00")
        stamp += ":" + held.get("second", "00")
    return pa.array(stamp.to_numpy(object), pa.large_string()), codes
