"""A column per month or quarter of the year, and a column that stacks kinds of period."""

import calendar

import pandas as pd
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import (
    advised,
    assert_refused,
    csv_source,
    listed,
    series,
)

SHORT = list(calendar.month_abbr)[1:]
YEARS = {"axes": [], "time": ["Year", "month"]}


def by_year(names):
    """Two years, whose periods hold 0, 1, 2, ..., and their means."""
    n = len(names)
    frame = pd.DataFrame([range(n), range(n, 2 * n)], pd.Index([2020, 2021], name="Year"), names)
    return frame.assign(Annual=frame.mean(axis=1))


@pytest.mark.parametrize(
    "names, step",
    [
        (SHORT, "month"),
        ([name.upper() for name in calendar.month_name[1:]], "month"),
        ([name.lower().replace("sep", "sept") + "." for name in SHORT], "month"),
        ([f"M{n:02}" for n in range(1, 13)], "month"),
        (list(range(1, 13)), "month"),
        (["Q1", "Q2", "Q3", "Q4"], "quarter"),
        (["Qtr 1", "Qtr 2", "Qtr 3", "Qtr 4"], "quarter"),
    ],
)
def test_a_row_per_year(tmp_path, names, step):
    frame = by_year(names)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx")
    (tmp_path / "a.txt").write_text(
        "y by Year and month\n" + frame.reset_index().to_string(index=False)
    )
    files = [tmp_path / name for name in ("a.csv", "a.xlsx", "a.txt")]
    for table in (frame.sort_index(axis=1, key=lambda c: c.astype(str)), *files):
        source = TableSource(table, time=["Year", step], targets="y")
        assert listed(source[:]) == list(range(2 * len(names)))
        assert (source.info.timeline.label(0), source.info.timeline.step) == ("2020-01-01", step)
        assert source.describe()["columns not used"] == "Annual"


def test_a_row_per_month_and_a_column_per_year():
    frame = by_year(SHORT)[SHORT].T.rename_axis("month")
    assert listed(TableSource(frame, targets="y", **YEARS)[:]) == list(range(24))
    assert_refused(
        TableSource(frame.rename(columns={2021: "2021*"}), targets="y", **YEARS), "2021*"
    )


def test_months_are_not_taken_for_weeks():
    assert_refused(TableSource(by_year(SHORT), [], ["Year", "week"], "y"), "a column per month")


def test_labels_and_an_unfinished_year(tmp_path):
    text = "s,Year,Q1,Q2,Q3,Q4\na,2020,1,2,3,4\nb,2020,,,7,8\na,2021,5\nTotal,2020,1,2,10,12\n"
    source = csv_source(tmp_path, text, time=["Year", "qtr"], exclude={"s": ["Total"]})
    assert listed(source[:]) == [1, None, 2, None, 3, 7, 4, 8, 5, None]


@pytest.mark.parametrize("names", [SHORT, ["Q1", "Q2", "Q3", "Q4"]])
@pytest.mark.parametrize("time", ["Year", ["Year", "period name"]])
def test_the_message_for_other_settings_gives_the_right_ones(names, time):
    with pytest.raises(ValueError) as caught:
        len(TableSource(by_year(names), time=time, targets=["y", "z"]))
    source = TableSource(by_year(names), targets="y", **advised(caught.value, "time"))
    assert len(source) == 2 * len(names)


@pytest.mark.parametrize(
    "names, phrases",
    [
        ([*SHORT[:4], "Mai", *SHORT[5:]], ["none for month 5", '"Mai"']),
        (SHORT[6:] + SHORT[:6], ["from 'Jul' to 'Jun'", "two years"]),
        (["Q1", "Q2", "Q3", "Q4"], ['`time: ["Year", "quarter"]`']),
    ],
)
def test_unclear_months_are_refused(names, phrases):
    assert_refused(TableSource(by_year(names), targets="y", **YEARS), *phrases)


def stack(quarter="{y} Q{q}", month="%Y %b"):
    """Two years, then their quarters, then their months."""
    quarters = [quarter.format(y=y, q=q) for y in (2021, 2022) for q in range(1, 5)]
    return [
        "2021",
        "2022",
        *quarters,
        *pd.date_range("2021", periods=24, freq="MS").strftime(month),
    ]


@pytest.mark.parametrize(
    "times",
    [
        [time.upper() for time in stack()],
        stack("{y}Q{q}", "%YM%m"),
        stack("{y}-Q{q}", "%Y-%m"),
        stack("Q{q} {y}", "%B %Y"),
        stack(month="%b-%y"),
        stack(month="%m/%Y"),
        stack(month="%Y-%m-%d"),
    ],
    ids=lambda times: times[-1],
)
def test_step_picks_one_kind_of_period(tmp_path, times):
    for step, values in (("year", range(2)), ("quarter", range(2, 10)), ("month", range(10, 34))):
        source = series(tmp_path, times, step=step, duplicates="sum")
        assert listed(source[:]) == list(values)
        assert (source.info.timeline.label(0), source.info.timeline.step) == ("2021-01-01", step)
        assert f"{34 - len(values)} row(s)" in source.info.notes[0]
    for step in (None, "year"):
        source = series(tmp_path, times[2:], step=step, duplicates="mean")
        assert_refused(source, repr(times[2]), repr(times[10]), "`step: quarter` or `step: month`")


def test_periods_stacked_across_columns_or_files_or_as_numbers(tmp_path):
    wide = pd.DataFrame([range(34)], columns=stack())
    assert listed(TableSource(wide, [], "t", "y", step="quarter")[:]) == list(range(2, 10))
    long = pd.DataFrame({"t": [2021.0, 2022, *stack()[2:]], "y": range(34)})
    assert listed(TableSource(long, time="t", step="year")[:]) == [0, 1]
    long[2:10].to_csv(tmp_path / "a.csv", index=False)
    long[10:].to_csv(tmp_path / "b.csv", index=False)
    assert listed(TableSource(tmp_path, time="t", step="month")[:]) == list(range(10, 34))


def test_a_kept_row_is_quoted_under_its_own_number(tmp_path):
    text = "t,y\n2021,x\n2021-S1,x\n2021 JAN,1\n2021 FEB,x\n"
    assert_refused(csv_source(tmp_path, text, axes=[], step="month"), "row 5", "'2021 FEB,x'")


def test_quarters_and_months_that_count_no_time_twice_are_all_read(tmp_path):
    text = "s,t,y\na,2021 Q1,9\nb,2021 JAN,1\nb,2021 FEB,2\nb,2021 MAR,3\n"
    text += "a,2021 APR,1\na,2021 MAY,2\na,2021 JUN,4\n"
    source = csv_source(tmp_path, text, step="quarter", duplicates="sum", partial_steps="keep")
    assert listed(source[:]) == [9, 6, 7, 0]
