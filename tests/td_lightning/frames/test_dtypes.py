import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from data_modules import SeriesDataModule, TableSource
from td_lightning.frames.dtypes import CallersTypes
from td_lightning.outputs.tables import series_table

DAYS, MONTHS, QUARTERS, HOURS = (
    pd.Series(pd.date_range("2023-03-01", periods=40, freq=step)) for step in ("D", "MS", "QS", "h")
)
ARROW_DATE = pd.ArrowDtype(pa.date32())


def next_steps(frame, head, **options):
    """The last four steps of ``frame``, as a forecast from its ``head`` would have them."""
    source = TableSource(head, **{"axes": ["k"], "time": "t", "targets": ["y"]} | options)
    data = SeriesDataModule(source, 2, 4)
    parts = {"": torch.zeros(4, data.lattice.n_valid, 1)}
    return CallersTypes(head, source).restore(series_table(data, 36 + torch.arange(4), parts))


def assert_merges(frame, keys=("k", "t"), **options):
    frame = frame.assign(y=1.0)
    got = next_steps(frame, frame.head(36), **options)
    pd.testing.assert_frame_equal(got[list(keys)], frame.tail(4)[list(keys)].reset_index(drop=True))


@pytest.mark.parametrize(
    "times",
    [
        DAYS.astype("datetime64[s]"),
        DAYS.astype("datetime64[ns]"),
        DAYS.dt.date,
        DAYS.astype(ARROW_DATE),
        DAYS.dt.tz_localize("Europe/Paris"),
        HOURS.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"),
        MONTHS.dt.to_period("M"),
        DAYS.dt.strftime("%Y-%m-%d"),
        DAYS.dt.strftime("%d/%m/%Y"),
        DAYS.map(lambda day: f"{day.month}/{day.day}/{day.year}").astype(object),
        HOURS.dt.strftime("%Y-%m-%dT%H:%M:%S"),
        MONTHS.dt.strftime("%Y-%m"),
        QUARTERS.dt.to_period("Q").astype(str),
        DAYS.dt.strftime("%Y%m%d").astype("int32"),
        pd.Series(range(1980, 2020), dtype="int16"),
        pd.Series(range(40)).map("d_{}".format),
    ],
    ids=lambda times: f"{times.dtype} {times[0]}",
)
def test_future_times_are_written_as_the_caller_writes_them(times):
    assert_merges(pd.DataFrame({"k": "a", "t": times}))


@pytest.mark.parametrize(
    ("label", "dtype"),
    [(7, "uint8"), (7, "Int64"), (7, object), (7.0, float), (True, bool), (" 007", "category")],
)
def test_labels_are_the_callers_own_values(label, dtype):
    assert_merges(pd.DataFrame({"k": pd.Series([label] * 40, dtype=dtype), "t": DAYS}))


def test_several_time_columns_and_a_blank_label():
    frame = pd.DataFrame({"k": None, "year": MONTHS.dt.year, "month": MONTHS.dt.strftime("%b")})
    assert_merges(frame, list(frame), time=["year", "month"], blank_label="none")


@pytest.mark.parametrize("kind", [pl.from_pandas, pa.table])
def test_other_frames_keep_their_kind_and_types(kind):
    frame = pd.DataFrame({"k": pd.Categorical(["a"] * 40), "t": DAYS.dt.date})
    frame = frame.assign(y=pd.Series(0.0, frame.index, "float32"))
    got, expected = next_steps(frame, kind(frame.head(36))), kind(frame.tail(4))
    assert type(got) is type(expected) and got.equals(expected)


def test_a_spelling_that_cannot_be_matched_is_reported():
    frame = pd.DataFrame({"k": "a", "t": HOURS.dt.strftime("%Y年%m月%d日 %H:%M  UTC+1"), "y": 1.0})
    with pytest.warns(UserWarning, match="could not be spelt"):
        assert next_steps(frame, frame.head(36))["t"].dtype.kind == "M"
