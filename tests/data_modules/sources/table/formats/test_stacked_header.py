"""Headers of several rows, and frames with several levels of columns."""

import pandas as pd
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import (
    SALES,
    assert_is_sales,
    assert_refused,
    csv_source,
    listed,
    sales,
)


def prices(*tickers):
    """Ticker ``k`` closes at ``10 k + day``, with a volume of 100 more."""
    columns = {
        (field, ticker): [base + 10 * k + day for day in range(3)]
        for field, base in (("Close", 0), ("Volume", 100))
        for k, ticker in enumerate(tickers)
    }
    days = pd.date_range("2024-01-01", periods=3, name="Date")
    return pd.DataFrame(columns, days).rename_axis(columns=["Price", "Ticker"])


@pytest.fixture(params=["frame", "to_csv", "to_excel", "to_parquet", "tabs", "read_csv"])
def saved(request, tmp_path):
    def save(frame):
        how = request.param
        path = tmp_path / {"to_excel": "a.xlsx", "to_parquet": "a.parquet"}.get(how, "a.csv")
        if how == "frame":
            return frame
        if how.startswith("to_"):
            getattr(frame, how)(path)
            return path
        frame.to_csv(path, sep="\t")
        if how == "tabs":
            return path
        levels, index = (list(range(axis.nlevels)) for axis in (frame.columns, frame.index))
        return pd.read_csv(path, sep="\t", header=levels, index_col=index, dtype=str)

    return save


def test_one_ticker_needs_no_option(saved):
    table = saved(prices("A"))
    assert listed(TableSource(table, time="date", targets="close")[:]) == [0, 1, 2]
    assert listed(TableSource(table, time="Date")[:1]) == [0, 100]


def test_with_no_targets_columns_get_the_names_that_tell_them_apart():
    def targets(frame):
        return TableSource(frame, time="Date").info.targets

    assert targets(prices("A")) == targets(prices("A").swaplevel(axis=1)) == ("Close", "Volume")
    assert targets(prices("A", "B")[["Close"]]) == ("A", "B")
    assert targets(prices("A", "B")) == ("Close A", "Close B", "Volume A", "Volume B")


@pytest.mark.parametrize("swapped", [False, True])
def test_a_level_is_an_axis(saved, swapped):
    frame = prices("A", "B", "C")
    table = saved(frame.swaplevel(axis=1).sort_index(axis=1) if swapped else frame)
    for columns in ({}, {"targets": "Close", "covariates": "Volume"}):
        source = TableSource(table, "Ticker", "Date", exclude={"Ticker": ["B"]}, **columns)
        assert (source.lattice.labels, source.info.features) == (
            {"Ticker": ("A", "C")},
            ("Close", "Volume"),
        )
        assert listed(source[1:2]) == [1, 101, 21, 121]


def test_several_tickers_without_an_axis_are_refused_with_both_remedies(saved):
    table = saved(prices("A", "B"))
    source = TableSource(table, time="Date", targets="Close")
    assert_refused(source, "stacked header", "'A', 'B'", '`axes: ["Ticker"]`', "'Close A'")
    assert listed(TableSource(table, time="Date", targets="Close B")[:]) == [10, 11, 12]


@pytest.mark.parametrize("level", ["product", "date"])
def test_a_pivot_table_equals_the_long_one(saved, level):
    frame = sales().replace("007", "West")
    others = [name for name in ("store", "product", "date") if name != level]
    source = TableSource(saved(frame.pivot(index=others, columns=level, values=["units"])), **SALES)
    long = TableSource(frame, **SALES)
    assert (source.lattice.labels, listed(source[:])) == (long.lattice.labels, listed(long[:]))


def test_levels_of_labels_alone():
    assert_is_sales(
        TableSource(
            sales().pivot(index="date", columns=["store", "product"], values="units"), **SALES
        )
    )


@pytest.mark.parametrize(
    "header",
    [
        "t,y,y,z\n,a,b,",
        "t,y,,z\n,a,b,",
        "Report\n,a,b,\nt,y,y,",
        "s,a,b,\nt,y,y,z",
    ],
)
def test_a_row_of_labels_takes_the_absent_axis(tmp_path, header):
    source = csv_source(tmp_path, header + "\n0,1,2,9\n1,3,,9\n2,5,6,9\n")
    assert (source.lattice.labels, listed(source[:])) == ({"s": ("a", "b")}, [1, 2, 3, None, 5, 6])


def test_a_column_with_no_label_is_shared_also_in_the_steps_ahead():
    frame = prices("A", "B").astype(float).assign(holiday=[0, 0, 1])
    frame.iloc[2, :4] = None
    source = TableSource(frame, "Ticker", "Date", "Close", known_covariates="holiday")
    assert listed(source.ahead(1)) == [None, 1, None, 1]


@pytest.mark.parametrize(
    "header, options",
    [
        ("t,y,z\n,degC,y", {}),
        ("t,y,z\nyyyy,m3/s,10 m\n\n,mean,max", {}),
        ("Title,Index,Rate\nt,y,z\nUnit,2015=100,%\nReleased,22-04-2026,1 May\nNotes,", {}),
        ("Title,Index,Rate\nID,y,z\nNotes,,", {"time": "Title"}),
        ("Title,Index,Rate\nt,y,z\nNotes,,", {"targets": "Index"}),
    ],
)
def test_rows_of_units_and_descriptions(tmp_path, header, options):
    source = csv_source(tmp_path, header + "\n2020,1,7\n2021,2,8\n", axes=[], **options)
    assert listed(source[:]) == [1, 2]


@pytest.mark.parametrize(
    "header", [",2023,,,,2024\ns,Q1,Q2,Q3,Q4,Q1", "s,2023,,,,2024\n,Q1,Q2,Q3,Q4,Q1"]
)
def test_years_over_their_quarters(tmp_path, header):
    source = csv_source(tmp_path, header + "\na,1,2,3,4,5\n")
    assert (listed(source[:]), source.info.timeline.label(4)) == ([1, 2, 3, 4, 5], "2024-01-01")


@pytest.mark.parametrize(
    "text, phrases",
    [
        ("t,y\nJan,5%\nFeb,6%\n", ["row 2", "'Jan'"]),
        ("t,y\n,5\n1,6\n", ["row 2", "the time is empty"]),
        ("t,y\n,kg\n1,6\n2,x\n", ["row 4", "'x'"]),
        ("y\nid,t,value\n7,1,6\n", ["no column 'y'"]),
        ("Price,y\nTicker,A\nDatetime,\n1,6\n", ["no column 't'", "Datetime"]),
        ("t,y,y\n,kg,kg\n1,2,3\n", ["2 columns 'y'"]),
        ("t,y,\n,A,B\n1,2,3\n", ["2 columns 'y'", "'y A'"]),
    ],
)
def test_data_and_titles_are_not_taken_for_the_header(tmp_path, text, phrases):
    assert_refused(csv_source(tmp_path, text, axes=[]), *phrases)


def test_a_first_row_with_a_blank_label_and_flags_is_data(tmp_path):
    source = csv_source(
        tmp_path, "s,2023,2024\n,1 p,2 p\nz,3,4\n", blank_label="a", number_flags="p"
    )
    assert listed(source[:]) == [1, 3, 2, 4]
