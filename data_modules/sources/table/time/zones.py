"""Stamps with an offset lie on one axis in UTC, unless they stand for local days."""

from dataclasses import replace

import numpy as np

from data_modules.sources.table.options import Options
from data_modules.sources.table.time.dates import Parsed
from data_modules.timelines.timeline import StampError, Timeline
from data_modules.timelines.units import DAY, HOUR, parse_step, ticks_of


def on_timeline(parsed: Parsed, options: Options) -> tuple[Timeline, np.ndarray, tuple[str, ...]]:
    """The timeline, the stamps as it counts them, and what was decided."""

    def infer(stamps: np.ndarray) -> Timeline:
        return Timeline.infer(stamps, options.step, options.weeks or "iso")

    unit, every = parse_step(options.step) if options.step else ("", 0)
    whole_days = bool(unit) and (unit != "microsecond" or every % DAY == 0)
    local, offsets = parsed.stamps, parsed.offsets
    if local.dtype.kind != "M" and unit not in ("", "count"):
        raise StampError(
            f"step is {options.step!r}, but the times are numbers. Give a number as the step or, "
            "if they are dates, set `date_format` to excel, unix or unix_ms."
        )
    if offsets is None or not offsets.any():
        timeline = replace(infer(local), utc=parsed.zoned)
        cut = parsed.zoned and whole_days and _moves(timeline, local)
        return timeline, local, ("The times are in UTC, so steps are cut at its midnight.",) * cut

    if whole_days or not unit:
        local = local - _skipped(ticks_of(local), offsets).astype("timedelta64[us]")
    clocks = ticks_of(local) % DAY
    # Daily data is stamped by the local calendar: in UTC it would change its date or its step.
    if not np.ptp(clocks) and (not clocks[0] or np.ptp(offsets)):
        note = "All stamps have one local time of day, so they keep their local dates."
        return infer(local), local, (note,)
    local, utc = parsed.stamps, parsed.stamps - offsets.astype("timedelta64[us]")
    try:
        timeline = infer(utc)
    except StampError:
        if _commonest(clocks)[1] >= 0.9:
            infer(local)  # in UTC, a clock change would put the blame on a sound stamp
        raise
    if whole_days and _moves(timeline, utc):
        return infer(local), local, ("Steps are cut at local midnight, by each stamp's offset.",)
    return replace(timeline, utc=True), utc, ("Stamps with a time zone were converted to UTC.",)


def _moves(timeline: Timeline, stamps: np.ndarray) -> bool:
    return bool((timeline.stamps(timeline.locate(stamps)) != stamps).any())


def _commonest(values: np.ndarray) -> tuple[int, float]:
    """The commonest value, and its share."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), counts.max() / len(values)


def _skipped(local: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """How late each daily stamp is because a clock change removed its usual time of day.

    Santiago has a day with no midnight each year, which pandas stamps 01:00.
    """
    usual, share = _commonest(local % DAY)
    late = local % DAY - usual
    if share < 0.5 or not np.isin(late, (0, HOUR // 2, HOUR)).all():
        return np.zeros_like(late)
    order = np.argsort(local - offsets)
    changed = np.empty(len(local), bool)
    changed[order] = np.r_[True, np.diff(offsets[order]) != 0]
    regular_in_utc = usual and not np.ptp((local - offsets) % DAY)
    return late * (changed[late > 0].all() and not regular_in_utc)
