"""Stamps with an offset, where they stand for local days or are summed into them."""

import pandas as pd
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import assert_refused, listed, series

SUMMED = {"duplicates": "sum", "partial_steps": "keep"}


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Asia/Kolkata", "America/Santiago"])
@pytest.mark.parametrize("step, period", [("day", "D"), ("week", "W"), ("month", "M")])
def test_sums_are_cut_at_local_midnight(tmp_path, zone, step, period):
    stamps = pd.date_range("2024-08-25", "2024-11-10", freq="5h", tz=zone)
    frame = pd.DataFrame({"t": stamps, "y": range(len(stamps))})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    form = "%H:%M %z on %d-%m-%Y"
    frame.to_csv(tmp_path / "b.csv", index=False, date_format=form)
    expected = frame.groupby(stamps.tz_localize(None).to_period(period))["y"].sum()
    for path, date_format in (
        (frame, None),
        *((p, None) for p in tmp_path.glob("a.*")),
        (tmp_path / "b.csv", form),
    ):
        source = TableSource(path, time="t", step=step, date_format=date_format, **SUMMED)
        assert listed(source[:]) == list(expected)
        stamps = source.info.timeline.columns(range(len(source)))["t"]
        assert list(stamps) == list(expected.index.start_time)


def test_each_row_goes_by_its_own_offset_and_utc_is_reported(tmp_path):
    times = ["2024-06-07T23:30-07:00", "2024-06-07T00:30+09:00", "2024-06-10T01:00+02:00"]
    assert listed(series(tmp_path, times, step="business day", **SUMMED)[:]) == [1, 2]
    source = series(tmp_path, [time[:16] + "Z" for time in times], step="day", **SUMMED)
    assert "in UTC, so steps are cut at its midnight" in source.info.notes[0]


def test_finer_steps_and_stamps_that_are_regular_in_utc_stay_in_utc(tmp_path):
    hours = pd.date_range("2024-10-26 22:00", periods=6, freq="30min", tz="UTC")
    source = series(tmp_path, hours.tz_convert("Europe/Berlin"), step="hour", **SUMMED)
    assert (listed(source[:]), source.info.timeline.label(1)) == (
        [1, 5, 9],
        "2024-10-27 01:00:00+02:00",
    )
    days = pd.date_range(end="2024-03-11", periods=20, tz="UTC").tz_convert("America/New_York")
    for step in (None, "day"):
        assert (
            series(tmp_path, days, step=step).info.timeline.label(19) == "2024-03-10 20:00:00-04:00"
        )


@pytest.mark.parametrize(
    "zone, first, last, freq",
    [
        ("America/Santiago", "2024-08-23", "2024-10-01", "D"),
        ("America/Santiago", "2024-09-08", "2024-09-12", "D"),
        ("America/Santiago", "2024-09-01", "2024-09-08", "D"),
        ("America/Asuncion", "2023-01-01", "2024-06-01", "MS"),
        ("Europe/Berlin", "2024-03-20 02:00", "2024-04-10 02:00", "D"),
    ],
)
def test_a_day_whose_time_a_clock_change_removed(zone, first, last, freq):
    days = pd.date_range(first, last, freq=freq)
    stamps = days.tz_localize(zone, nonexistent="shift_forward")
    assert (stamps.hour != days.hour).sum() == 1
    source = TableSource(pd.DataFrame({"t": stamps, "y": 1}), time="t")
    assert list(source.info.timeline.columns(range(len(source)))["t"]) == list(stamps)


def test_a_late_stamp_at_no_clock_change_is_the_one_refused(tmp_path):
    stamps = list(pd.date_range("2024-03-20", periods=40, tz="Europe/Berlin"))
    stamps[20] += pd.Timedelta("1h")
    assert_refused(series(tmp_path, stamps), "row 22", "2024-04-09 01:00:00 is off")


@pytest.mark.parametrize("order", [1, -1])
def test_time_zone_tells_the_two_passes_of_a_repeated_hour_apart(order):
    stamps = pd.date_range("2024-10-26 22:00", periods=12, freq="30min", tz="Europe/Berlin")
    frame = pd.DataFrame({"t": stamps.tz_localize(None), "y": range(12)})
    both = pd.concat([frame.assign(shop=shop) for shop in "ab"])[::order]
    assert_refused(TableSource(both, "shop", "t"), "duplicate", "`time_zone`")
    source = TableSource(both, "shop", "t", time_zone="Europe/Berlin")
    assert listed(source[:][:, 1]) == list(range(12))
    assert list(source.info.timeline.columns(range(12))["t"]) == list(frame["t"])


def test_a_time_that_its_zone_lacks_and_an_unknown_zone_are_refused(tmp_path):
    hours = pd.date_range("2024-03-31", periods=6, freq="h")
    assert_refused(series(tmp_path, hours, time_zone="Europe/Berlin"), "row 4", "removed this time")
    assert (
        series(tmp_path, hours, time_zone="+01:00").info.timeline.label(2)
        == "2024-03-31 02:00:00+01:00"
    )
    with pytest.raises(ValueError, match="Unknown time_zone"):
        TableSource("a.csv", time="t", time_zone="Mars/Olympus")
