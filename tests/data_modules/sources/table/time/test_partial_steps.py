"""First and last steps that sum only a part of their usual rows."""

import numpy as np
import pandas as pd
import pytest

from data_modules import SeriesDataModule, TableSource
from td_lightning import Forecaster
from tests.data_modules.sources.table.samples import assert_refused, listed
from tests.td_lightning.tasks.small import GRU, fitted, table


def summed(stamps, step, **options):
    frame = stamps if isinstance(stamps, pd.DataFrame) else pd.DataFrame({"t": stamps, "y": 1})
    return TableSource(frame, time="t", targets="y", step=step, **{"duplicates": "sum"} | options)


def incomplete(source):
    return [note.split()[1] for note in source.info.notes if "is incomplete" in note]


@pytest.mark.parametrize(
    "start, end, freq, step, expected",
    [
        ("2024-01-01", "2024-03-31", "D", "month", []),
        ("2024-01-02", "2024-03-30", "D", "month", ["first", "last"]),
        ("2024-01-01", "2024-02-03", "D", "month", ["last"]),
        ("2024-01-03", "2024-01-21", "D", "week", ["first"]),
        ("2024-01-01", "2024-03-20", "D", "half month", ["last"]),
        ("2023-04-03", "2024-03-29", "B", "month", []),  # a Monday and a Friday
        ("2023-04-04", "2024-03-28", "B", "month", ["first", "last"]),
        ("2024-01-01", "2024-01-12", "B", "week", []),
        ("2024-01-01", "2024-01-11", "B", "week", ["last"]),
        ("2024-01-07", "2024-05-26", "W", "month", []),
        ("2024-01-14", "2024-06-23", "W", "month", ["first", "last"]),
        ("2024-01-05", "2024-06-21", "14D", "month", []),
        ("2024-01-05", "2024-06-07", "14D", "month", ["last"]),
        ("2024-01-15", "2024-06-30", "SME", "month", []),
        ("2024-01-31", "2024-06-15", "SME", "month", ["first", "last"]),
        ("2022-01-31", "2023-12-31", "ME", "quarter", []),
        ("2022-02-01", "2023-11-01", "BMS", "quarter", ["first", "last"]),
        ("2020-01-01", "2023-07-01", "QS", "year", ["last"]),
        ("2024-01-01", "2024-01-03 23:00", "h", "day", []),
        ("2024-01-01 01:00", "2024-01-03 22:00", "h", "day", ["first", "last"]),
        ("2024-01-02 09:00", "2024-01-05 16:00", "bh", "business day", []),
        ("2024-01-02 09:00", "2024-01-05 12:00", "bh", "business day", ["last"]),
        ("2024-01-01", "2024-01-01 05:30", "15min", "hour", ["last"]),
        ("2024-01-10", "2024-01-20", "D", "month", []),  # no other step shows what is usual
    ],
)
def test_regular_stamps(start, end, freq, step, expected):
    assert incomplete(summed(pd.date_range(start, end, freq=freq), step)) == expected


def test_numbered_steps():
    assert listed(summed(range(30), 10)[:]) == [10, 10, 10]
    assert listed(summed(range(29), 10)[:]) == [10, 10]


@pytest.mark.parametrize("resolution", ["s", "min", "h"])
@pytest.mark.parametrize("seed", range(4))
def test_a_shop_s_day_is_complete_at_closing_time(seed, resolution):
    rng = np.random.default_rng(seed)
    days = np.repeat(pd.date_range("2024-01-01", "2024-02-25"), 80)  # to a Sunday, which is short
    hours = 9 + rng.random(len(days)) * np.where(days.day_of_week == 6, 5, 11)
    sales = (days + pd.to_timedelta(hours, "h")).floor(resolution)
    for step in ("day", "week"):
        assert incomplete(summed(sales, step)) == []
        assert incomplete(summed(sales[sales < "2024-02-24 14:00"], step)) == ["last"]


def test_a_quiet_shop_s_last_hours_are_seldom_taken_for_missing():
    alarms = 0
    for seed in range(20):
        hours = 8 + 12 * np.random.default_rng(seed).beta(2, 2, 80)
        days = np.repeat(pd.date_range("2024-01-01", periods=4), 20)
        alarms += len(incomplete(summed((days + pd.to_timedelta(hours, "h")).floor("h"), "day")))
    assert alarms <= 1


TWO = pd.concat(
    [
        pd.DataFrame({"s": "a", "t": pd.date_range("2024-01-20", "2024-04-03"), "y": 1}),
        pd.DataFrame({"s": "b", "t": pd.date_range("2024-02-20", "2024-03-10"), "y": 1}),
    ]
)


@pytest.mark.parametrize("missing_rows, absent", [("unobserved", None), ("zero", 0)])
def test_the_table_s_span_decides_for_every_series(tmp_path, missing_rows, absent):
    TWO.to_csv(tmp_path / "a.csv", index=False)
    options = {"step": "month", "duplicates": "sum", "missing_rows": missing_rows}
    source = TableSource(tmp_path / "a.csv", "s", "t", **options)
    assert listed(source[:]) == [None, None, 29, 10, 31, 10]
    assert (source.n_ahead, listed(source.ahead(1))) == (1, [None, None])
    assert "2024-04-01, is incomplete: the rows end at 2024-04-03" in str(source.info.notes)
    kept = TableSource(tmp_path / "a.csv", "s", "t", partial_steps="keep", **options)
    assert listed(kept[:]) == [12, absent, 29, 10, 31, 10, 3, absent]


def test_an_empty_step_before_the_incomplete_one_stays_on_the_axis():
    days = pd.date_range("2024-01-01", "2024-04-03")
    assert listed(summed(days[days.month != 3], "month", missing_rows="zero")[:]) == [31, 29, 0]


def test_means_are_kept_and_no_full_step_is_refused():
    days = pd.date_range("2024-01-10", "2024-02-20")
    assert listed(summed(days, "month", duplicates="mean")[:]) == [1, 1]
    assert_refused(summed(days, "month"), "covers no month in full", "`partial_steps: keep`")


def test_the_incomplete_step_is_forecast_first_with_its_known_covariates():
    frame = pd.DataFrame({"t": pd.date_range("2022-01-01", "2024-07-31"), "y": 100.0, "p": 2})
    frame.loc[frame["t"] > "2024-06-03", "y"] = np.nan
    source = summed(frame, "month", known_covariates="p")
    assert listed(source.ahead(2)) == [None, 2, None, 2]
    data, task = SeriesDataModule(source, 4, 2, split=(0.6, 0.2, 0.2), season=1), Forecaster(GRU)
    fitted(task, data, max_steps=1)
    forecast = table(task, data)
    assert list(forecast["t"].dt.month) == [6, 7] and forecast["y"].between(2800, 3300).all()
