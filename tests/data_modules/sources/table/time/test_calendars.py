"""Counted hours and periods, closed times, holidays, and the calendar of a trained model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from data_modules import ArraySource, SeriesDataModule, TableSource
from tests.data_modules.sources.table.samples import assert_refused, listed, series

DAYS = pd.date_range("2025-01-06", periods=28)
NO_SUNDAYS = DAYS[DAYS.weekday < 6]


def numbered(count, days=3, start="2025-02-03"):
    dates = pd.date_range(start, periods=days).strftime("%Y-%m-%d")
    frame = pd.MultiIndex.from_product([dates, range(1, count + 1)], names=["date", "n"])
    return frame.to_frame(index=False).assign(y=range(len(frame)))


@pytest.mark.parametrize("count", [24, 48, 96])
@pytest.mark.parametrize("step, parts", [("day", 1), ("6 hours", 4)])
def test_a_days_last_hour_or_period_is_summed_into_that_day(count, step, parts):
    frame = numbered(count)
    source = TableSource(frame, time=["date", "n"], step=step, duplicates="sum")
    assert listed(source[:]) == list(frame["y"].to_numpy().reshape(3 * parts, -1).sum(1))
    assert source.info.timeline.label(0) == "2025-02-03"


def test_periods_that_a_day_cannot_hold_name_the_cause():
    long_day = pd.concat([numbered(48, 2, "2024-10-25"), numbered(50, 1, "2024-10-27")])
    assert_refused(TableSource(long_day, time=["date", "n"]), "no period 49", "`time_zone`")
    assert len(TableSource(long_day, time=["date", "n"], time_zone="Europe/London")) == 146
    assert_refused(TableSource(numbered(30), time=["date", "n"]), "30 periods", "`step`")


def test_a_closed_day_stays_on_the_axis_only_if_a_missing_row_is_said_to_be_zero(tmp_path):
    source = series(tmp_path, NO_SUNDAYS)
    assert len(source) == 24 and "get no forecast: Sunday." in source.info.notes[0]
    assert listed(series(tmp_path, NO_SUNDAYS, missing_rows="zero")[5:8]) == [5, 0, 6]


def data_of(stamps, kind=TableSource):
    frame = pd.DataFrame({"t": stamps, "y": 1.0})
    source = (
        TableSource(frame, time="t")
        if kind is TableSource
        else ArraySource(xr.Dataset(frame.set_index("t")), time="t")
    )
    return SeriesDataModule(source, 2, 1)


def aligned(stamps, signature, kind=TableSource):
    data = data_of(stamps, kind)
    data.align_to(signature)
    return data.timeline


def before_version_3(stamps, step, kind=TableSource):
    signature = data_of(stamps, kind).signature()
    return {key: signature[key] for key in ("lattice", "features", "categories")} | {
        "version": 1,
        "step": step,
    }


@pytest.mark.parametrize("kind", [TableSource, ArraySource])
def test_new_data_is_read_on_the_calendar_of_the_model(kind):
    trained = data_of(NO_SUNDAYS, kind).signature()
    assert aligned(DAYS[:6], trained, kind).label(6) == "2025-01-13"
    with pytest.raises(ValueError, match="2025-01-12 was closed when the model was trained"):
        aligned(DAYS, trained, kind)
    assert aligned(NO_SUNDAYS, data_of(DAYS, kind).signature(), kind).label(6) == "2025-01-12"


@pytest.mark.parametrize("kind", [TableSource, ArraySource])
def test_an_old_model_keeps_its_steps(kind):
    unix, quarters = (
        1740787200 + 3600 * np.arange(30),
        pd.date_range("2020-03-28", periods=12, freq="91D"),
    )
    for stamps, step in ((NO_SUNDAYS, "day"), (unix, "3600"), (quarters, "13 weeks")):
        timeline = aligned(stamps, before_version_3(stamps, step, kind), kind)
        assert (timeline.step, timeline.open) == (step, ())


@pytest.mark.parametrize("step, name", [("h", "hour"), ("D", "day")])
def test_an_old_model_keeps_its_times_in_utc(step, name):
    stamps = pd.date_range("2025-01-06 09:00", periods=30, freq=step, tz="Asia/Tokyo")
    assert aligned(stamps, before_version_3(stamps, name)).seconds(0, 1) == stamps[0].timestamp()
    assert data_of(stamps).timeline.seconds(0, 1) == stamps[0].timestamp() + 9 * 3600


def test_holidays_mark_days_and_are_counted_on_both_sides_of_a_longer_steps_stamp(tmp_path):
    source = series(tmp_path, pd.date_range("2025-01-01", periods=4), holidays=["us", "DE-BY"])
    assert source.info.known == ("us holidays", "DE-BY holidays")
    assert source[:1][0, 0, 1:].tolist() == [1, 1]
    assert source.ahead(3)[:, 0, 1:].tolist() == [[0, 0], [0, 1], [0, 0]]
    months = series(tmp_path, pd.date_range("2024-10-31", periods=3, freq="ME"), holidays="US")
    assert months[:][:, 0, 2].tolist() == [1, 2, 1]
    assert_refused(series(tmp_path, [1, 2], holidays="US"), "needs dates")
    with pytest.raises(ValueError, match="ISO codes"):
        TableSource("a.csv", time="t", holidays="Atlantis")


def test_an_arrays_numbers_are_dates_as_a_tables_are():
    months = pd.date_range("2023-11-01", periods=14, freq="MS")
    for numbers in (months.strftime("%Y%m%d"), months.strftime("%Y%m"), months.as_unit("s").asi8):
        source = ArraySource(
            xr.Dataset({"y": ("date", np.ones(14))}, {"date": numbers.astype(int)[:]})
        )
        timeline = source.info.timeline
        assert (len(source), timeline.label(14)) == (14, "2025-01-01")
        assert source.layout.times(timeline, np.array([14])).values[0] in (
            20250101,
            202501,
            1735689600,
        )
