"""A frame in a published layout is forecast, and saved, as the long one is."""

import calendar

import numpy as np
import pandas as pd
import pytest

from data_modules import TableSource
from td_lightning import TableForecaster
from td_lightning.frames.saving import write_frame

MONTHS = pd.date_range("2020", periods=48, freq="MS")
LONG = pd.DataFrame(
    {"date": MONTHS.repeat(2), "shop": ["a", "b"] * 48, "y": np.arange(96) % 24 + 5.5}
)
SPLIT = (
    LONG.assign(year=LONG["date"].dt.year, month=LONG["date"].dt.month)
    .drop(columns="date")
    .astype({"month": "int64"})
)
SPELT = LONG.assign(date=LONG["date"].dt.strftime("%Y %b").str.upper())
LAYOUTS = {
    "levels": (LONG, LONG.pivot(index="date", columns="shop"), {}),
    "months": (
        SPLIT,
        SPLIT.pivot(index=["shop", "year"], columns="month", values="y").rename(
            columns=lambda month: calendar.month_abbr[month]
        ),
        {"time": ["year", "month"]},
    ),
    "periods": (
        SPELT,
        pd.concat([SPELT[:2].assign(date="2020"), SPELT[:2].assign(date="2020 Q1"), SPELT]),
        {"step": "month"},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_forecasts_and_the_saved_table(tmp_path, name):
    long, published, options = LAYOUTS[name]
    options = {"axes": "shop", "time": "date", "targets": "y"} | options
    forecaster = TableForecaster(horizon=3, weights="builtin", progress=False, **options)
    expected = forecaster.predict(long)
    pd.testing.assert_frame_equal(forecaster.predict(published), expected)
    write_frame(published, TableSource(published, **options).options, tmp_path / "table.parquet")
    saved = pd.read_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(forecaster.predict(saved), expected)
