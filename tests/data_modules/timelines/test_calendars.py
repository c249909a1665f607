"""Climate calendars, and times counted in months or years."""

import cftime
import numpy as np
import pytest
import torch
import xarray as xr

from data_modules import ArraySource, SeriesDataModule, Timeline
from td_core.transforms.features import CYCLES
from td_lightning import Forecaster
from td_lightning.outputs.spreadsheet import write_table
from tests.td_lightning.tasks.small import GRU, fitted, table

DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}


def series(counts, units, calendar=None, dim="time"):
    attributes = {"units": units} | ({"calendar": calendar} if calendar else {})
    values = np.sin(np.arange(2.0 * len(counts))).reshape(-1, 2)
    return xr.Dataset({"heat": ((dim, "x"), values)}, {dim: (dim, counts, attributes)})


def timeline(*arguments, **options):
    return ArraySource(series(*arguments), **options).info.timeline


def labels(line, steps):
    return [line.label(step) for step in steps]


@pytest.mark.parametrize("calendar", [*DAYS, "standard"])
@pytest.mark.parametrize(("hours", "step"), [(24, "day"), (6, "6 hours"), (120, "5 days")])
def test_steps_are_regular_and_have_the_calendars_own_stamps(calendar, hours, step):
    counts, units = 3 + hours * np.arange(600), "hours since 1500-01-01"
    source = ArraySource(series(counts[:300], units, calendar))
    line = source.info.timeline
    assert (len(source), line.step, source.info.notes) == (300, step, ())
    want = cftime.num2date(counts, units, calendar)
    assert line.stamps(np.arange(600)).tolist() == want.tolist()
    assert line.label(599) == str(want[599]) and line.index(str(want[59])) == 59
    assert Timeline.from_dict(line.to_dict()) == line != timeline(counts, "hours since 2000-01-01")


@pytest.mark.parametrize("calendar", DAYS)
def test_a_year_and_a_day_are_each_one_turn_of_the_models_cycles(calendar):
    line = timeline(6 * np.arange(8), "hours since 1850-01-01", calendar)
    steps = torch.arange(int(4 * 30 * DAYS[calendar]))
    times = line.seconds(0, len(steps))
    assert (times % 86_400).equal(steps % 4 * 21_600)
    turns = (times - times[0]).double() / CYCLES["year"][0]
    assert (turns - steps / 4 / DAYS[calendar]).abs().max() < 2.5 / 365
    assert calendar in ("all_leap", "julian") or (times.diff() > 0).all()


def test_a_date_that_the_standard_calendar_has_keeps_its_times():
    line = timeline(np.arange(9), "days since 2004-02-26", "noleap")
    want = np.array(["2004-02-28", "2004-03-01"], "datetime64[s]").astype(int)
    assert line.seconds(2, 4).tolist() == want.tolist()


@pytest.mark.parametrize(
    ("counts", "calendar", "step", "later", "times"),
    [
        (15 + 30 * np.arange(12), "360_day", "month", "2004-02-16", "2004-02-16"),
        (29 + 30 * np.arange(12), "360_day", "month", "2004-02-30", "2004-02-29"),
        (180 + 360 * np.arange(5), "360_day", "year", "2016-07-01", "2016-07-01"),
        ([30, 58, 89, 119, 150], "noleap", "month", "2004-02-28", "2004-02-29"),
        ([15.5, 45, 74.5, 105, 135.5], "noleap", "month", "2004-02-15", "2004-02-15T12"),
    ],
)
def test_months_and_years_keep_the_times_of_the_standard_calendar(
    counts, calendar, step, later, times
):
    line = timeline(counts, "days since 2003-01-01", calendar)
    assert (line.step, line.label(13)) == (step, later)
    assert line.seconds(13, 14).item() == np.datetime64(times, "s").astype(int)
    assert line.index(later) == 13 and line.index(f"{later} 00:01") == 14


@pytest.mark.parametrize(
    ("counts", "units", "calendar", "want"),
    [
        ([0, 1, 2], "months since 1990-01-01", None, ["1990-01-01", "1991-02-01"]),
        ([0.5, 1.5, 2.5], "months since 1990-1-1", None, ["1990-01-16 12:00:00", "1991-02-15"]),
        ([0.5, 1.5, 2.5], "months since 1960-01-01", "360", ["1960-01-16", "1961-02-16"]),
        ([-1, 0, 1, 2], "Months since 1990-01-31", "noleap", ["1989-12-31", "1991-01-31"]),
        ([0, 3, 6], "month since 1990-01", "gregorian", ["1990-01-01", "1993-04-01"]),
        ([1, 2, 3], "years since 1849-07-01 06:00", None, ["1850-07-01 06:00:00"]),
        ([1990.04, 1990.125, 1990.21], "years since 0000-01-01", None, ["1990-01-16 12:00:00"]),
    ],
)
def test_months_and_years_since_a_date(tmp_path, counts, units, calendar, want):
    series(counts, units, calendar, dim="T").to_netcdf(tmp_path / "d.nc")
    source = ArraySource(tmp_path / "d.nc")
    assert len(source) == len(counts) and source.info.timeline.names == ("T",)
    assert labels(source.info.timeline, [0, 13])[: len(want)] == want


def test_skipped_and_shuffled_days_land_at_their_own_step():
    source = ArraySource(series([61, 57, 58, 60], "days since 2001-01-01", "360_day"))
    assert len(source) == 5 and source[2:3].isnan().all() and "2001-02-30" in source.info.notes[0]


def test_the_forecast_its_picture_and_the_split_are_in_the_calendar(tmp_path):
    source = ArraySource(series(np.arange(418), "days since 0001-01-01", "360_day"))
    data = SeriesDataModule(source, 7, 3, split=["0001-02-30", "0001-12-01"], batch_size=64)
    assert data.bounds["val"] == (59, 330)
    task = Forecaster(GRU)
    fitted(task, data, limit_val_batches=0)
    write_table(table(task, data), tmp_path / "f.csv")
    written = [row.split(",")[1] for row in (tmp_path / "f.csv").read_text().split()[:4]]
    assert written == ["time", "0002-02-29", "0002-02-30", "0002-03-01"]
    axes = task.picture(data).axes[0]
    assert axes.xaxis.get_major_formatter()(axes.lines[0].get_xdata()[-1], 0) == "0002-02-28"


def test_stamps_are_written_as_dates_unless_the_calendar_has_dates_of_its_own():
    def column(calendar, counts):
        return timeline(counts, "days since 2100-02-26", calendar).columns([0, 3, 0])["time"]

    assert column("noleap", [0, 1])[1] == np.datetime64("2100-03-01")
    assert column("360_day", [0, 30, 60])[1] == np.datetime64("2100-05-26")
    assert column("julian", [0, 1]).tolist() == ["2100-02-26", "2100-02-29", "2100-02-26"]
    assert column("all_leap", [0, 0.5])[0] == "2100-02-26 00:00:00"


def test_a_model_that_saw_such_dates_as_plain_rows_still_takes_them():
    dated = series(30 * np.arange(40), "days since 2001-01-01", "360_day", dim="time_counter")
    data = SeriesDataModule(ArraySource(dated), 3, 1)
    undated = SeriesDataModule(ArraySource(dated.drop_vars("time_counter")), 3, 1)
    with pytest.warns(UserWarning, match="undated steps.*one month"):
        data.align_to(undated.signature())


@pytest.mark.parametrize(
    ("counts", "units", "options", "message"),
    [
        ([*range(55, 80), 59.3], "days since 2001-01-01", {}, "02-30 07:12:00 does not fit"),
        (range(60), "days since 2001-01-01", {"step": "month"}, "30 rows fall in"),
        (range(9), "days since 2001-01-01", {"step": "business day"}, "calendar lacks"),
        ([0, 1, np.nan], "days since 2001-01-01", {}, "1 of the 3 are missing"),
        (range(9), "moons since 2001-01-01", {}, "'moons since 2001-01-01'.*are no dates"),
    ],
)
def test_mistakes_are_refused(counts, units, options, message):
    with pytest.raises(ValueError, match=message):
        timeline(list(counts), units, "360_day", **options)


def test_a_split_date_must_be_in_the_calendar():
    with pytest.raises(ValueError, match="'2001-01-31' is no date of the data's 360_day"):
        timeline([0, 1], "days since 2001-01-01", "360_day").index("2001-01-31")
