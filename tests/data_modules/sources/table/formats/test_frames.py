"""Frames in memory, whatever their columns' types."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import (
    SALES,
    assert_is_sales,
    assert_refused,
    listed,
    sales,
)

TYPED = sales().assign(date=lambda frame: pd.to_datetime(frame["date"]))
DATES = TYPED.assign(date=TYPED["date"].dt.date)
ZONED = TYPED.assign(date=TYPED["date"].dt.tz_localize("Asia/Tokyo"))
PERIODS = TYPED.assign(date=TYPED["date"].dt.to_period("D"))
CODED = pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))
FRAMES = {
    "datetime.date": lambda: DATES,
    "categorical": lambda: TYPED.astype("category"),
    "categorical dates": lambda: DATES.astype("category"),
    "categorical zoned times": lambda: ZONED.astype("category"),
    "categorical periods": lambda: PERIODS.astype("category"),
    "unused categories": lambda: TYPED.astype(
        {"product": pd.CategoricalDtype(["tea", "jam", "Café"])}
    ),
    "nullable": lambda: TYPED.convert_dtypes(),
    "sparse": lambda: TYPED.astype({"units": "Sparse[float]"}),
    "Arrow-backed": lambda: ZONED.convert_dtypes(dtype_backend="pyarrow"),
    "Arrow-backed dates": lambda: pa.table(DATES).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow-backed categories": lambda: TYPED.astype({"store": CODED}),
    "Arrow": lambda: pa.concat_tables([pa.table(DATES[:9]), pa.table(DATES[9:])]),
    "polars": lambda: pl.from_pandas(DATES),
    "polars text": lambda: pl.from_pandas(sales().astype(str)),
    "polars zoned times": lambda: pl.from_pandas(ZONED),
    "polars categories": lambda: pl.from_pandas(TYPED).cast(
        {"store": pl.Categorical, "product": pl.Enum(["tea", "Café"]), "units": pl.Decimal(8, 2)}
    ),
    "polars wide": lambda: pl.from_pandas(sales()).pivot("date", values="units"),
}


@pytest.mark.parametrize("name", FRAMES)
def test_column_types(name):
    assert_is_sales(TableSource(FRAMES[name](), **SALES))


@pytest.mark.parametrize(
    "dtype",
    ["Int64", "UInt8", "Float32", "boolean", "category", "string", "int64[pyarrow]", object],
)
def test_a_missing_value_of_any_type_is_unobserved(dtype):
    values = pd.Series([1, None, 0], dtype="Int64").astype(dtype)
    frame = pd.DataFrame({"t": pd.array([0, 1, 2], "Int64"), "y": values})
    assert listed(TableSource(frame, time="t")[:]) == [1, None, 0]


def test_polars_nulls_and_nans_are_unobserved_and_a_null_label_is_quoted():
    frame = pl.DataFrame({"s": ["a", "a", "a", None], "t": range(4), "y": [None, np.nan, 1.0, 2.0]})
    assert listed(TableSource(frame[:3], "s", "t")[:]) == [None, None, 1]
    assert_refused(TableSource(frame.cast({"s": pl.Categorical}), "s", "t"), "row 3", "empty")
    with pytest.raises(ValueError, match="not this LazyFrame"):
        TableSource(frame.lazy(), "s", "t")


def test_intervals_are_labels():
    frame = pd.DataFrame({"s": pd.cut([1, 7], [0, 5, 10]), "t": 0, "y": 1})
    assert TableSource(frame, "s", "t").lattice.labels == {"s": ("(0, 5]", "(5, 10]")}
