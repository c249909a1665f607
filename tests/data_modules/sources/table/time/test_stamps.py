"""Date spellings, time zones, several time columns, gaps and stray stamps."""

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

DAYS = pd.date_range("2024-01-05", periods=40)
HOURS = pd.date_range("2024-01-13", periods=30, freq="h")
MONTHS = pd.date_range("2023-01-01", periods=14, freq="MS")


def assert_stamps(source, stamps):
    assert listed(source[:]) == list(range(len(stamps)))
    assert list(source.info.timeline.columns(range(len(stamps)))["t"]) == list(stamps)


@pytest.mark.parametrize(
    "stamps, form",
    [
        *((DAYS, f) for f in ("%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y")),
        *((DAYS, f) for f in ("%d.%m.%Y", "%d/%m/%y", "%m-%d-%y", "%y-%m-%d", "%d-%b-%y")),
        *((DAYS, f) for f in ("%d %B %Y", "%b %d, %Y", "%A, %B %dth, %Y", "%d%b%Y")),
        *((HOURS, f) for f in ("%Y-%m-%dT%H:%M:%S.000", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p")),
        *((HOURS, f) for f in ("%Y%m%d%H", "%Y%m%d%H%M%S")),
        *((MONTHS, f) for f in ("%Y-%m", "%Y%m", "%m/%Y", "%B %Y", "%b-%y", "%YM%m")),
        *((pd.date_range("2020-12-14", periods=6, freq="7D"), f) for f in ("%G-W%V", "%G%V")),
        (pd.date_range("1960", "2021", freq="QS"), "%d %b %y"),
        (pd.date_range("1968-12-20", periods=20), "%m/%d/%y"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_date_spellings(tmp_path, stamps, form):
    assert_stamps(series(tmp_path, stamps.strftime(form)), stamps)


def test_quarters_and_mixed_spellings(tmp_path):
    source = series(tmp_path, ["2023Q3", "2023-Q4", "Q1 2024", "2024-04-01"])
    assert_stamps(source, pd.date_range("2023-07-01", periods=4, freq="QS"))


def test_numbers_that_spell_periods_are_dates_and_other_numbers_are_steps(tmp_path):
    quarters = series(tmp_path, [20233, 20234, 20241, 20242])
    assert_stamps(quarters, pd.date_range("2023-07-01", periods=4, freq="QS"))
    assert_refused(series(tmp_path, [202251, 202252, 202253, 202301]), "row 4", "ISO weeks")
    for counter in (range(202340, 202400), range(20230, 20330, 10)):
        assert_stamps(series(tmp_path, counter), counter)


@pytest.mark.parametrize("clock", ["", " 00:00"])
def test_day_or_month_first_names_the_option(tmp_path, clock):
    times = [f"01/0{i}/2024{clock}" for i in (1, 2, 3)]
    assert_refused(
        series(tmp_path, times), "row 3", "two ways", "`date_format`", '"%d/%m/%Y" for 2024-02-01'
    )
    assert series(tmp_path, times, date_format="%d/%m/%Y").info.timeline.step == "month"
    assert series(tmp_path, times, date_format="%m/%d/%Y").info.timeline.step == "day"


@pytest.mark.parametrize(
    "form, times",
    [
        ("%Hh %j %Y", HOURS.strftime("%Hh %j %Y")),
        ("unix", [1705104000 + 3600 * i for i in range(30)]),
        ("unix_ms", [1705104000000 + 3600000 * i for i in range(30)]),
        ("excel", [round(45304 + i / 24, 8) for i in range(30)]),
    ],
)
def test_date_format(tmp_path, form, times):
    source = series(tmp_path, times, date_format=form)
    assert list(source.info.timeline.stamps(range(len(source)))) == list(HOURS)
    assert_stamps(source, times if "unix" in form else HOURS)
    assert_refused(series(tmp_path, [*times, "now"], date_format=form), "row 32", "does not fit")


def test_numbers_that_may_be_dates_are_steps_with_a_hint(tmp_path):
    source = series(tmp_path, [45304, 45305])
    assert not source.info.timeline.dated and "`date_format: excel`" in source.info.notes[0]
    assert_refused(series(tmp_path, [45304, 45305], step="week"), "`date_format`, such as excel")


@pytest.mark.parametrize(
    "times, row",
    [
        (["2024-02-27", "2024-02-28", "2024-02-30"], 4),
        (["13/01/2024", "14/01/2024", "01/15/2024"], 4),
        (["2024-01-01 00:00", "2024-01-01 25:00"], 3),
        (["2024-01-01 00:00Z", "2024-01-01 01:00", "2024-01-01 02:00Z"], 3),
        (["Jan-01", "Jan-02"], 2),
        (["1", "2", "2.5"], 4),
    ],
)
def test_a_time_that_cannot_be_read_is_quoted(tmp_path, times, row):
    assert_refused(series(tmp_path, times), f"row {row}, column 't'", repr(times[row - 2]))


@pytest.mark.parametrize("start", ["2024-03-30 20:00", "2024-10-26 20:00"])
def test_a_clock_change_gives_one_regular_axis_in_utc(tmp_path, start):
    local = pd.date_range(start, periods=12, freq="h", tz="Europe/Berlin")
    assert_stamps(series(tmp_path, local), local.tz_convert("UTC"))
    frame = pd.DataFrame({"t": local, "y": range(12)})
    frame.to_parquet(tmp_path / "a.parquet")
    for path in (frame, tmp_path / "a.parquet"):
        assert_stamps(TableSource(path, time="t"), local.tz_convert("UTC"))


def test_a_workbook_s_rounding_drift_is_undone(tmp_path):
    drifted = HOURS - pd.to_timedelta(range(30), "ms") // 4
    pd.DataFrame({"t": drifted, "y": range(30)}).to_excel(tmp_path / "a.xlsx", index=False)
    assert_stamps(TableSource(tmp_path / "a.xlsx", time="t"), HOURS)


def test_zones_may_differ_between_rows(tmp_path):
    times = ["2024-01-01T00:00Z", "2024-01-01 06:30:00 +0530", "2023-12-31T21:00:00-05:00"]
    assert_stamps(series(tmp_path, times), pd.date_range("2024", periods=3, freq="h", tz="UTC"))


def test_repeated_local_hours_are_duplicates(tmp_path):
    local = pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin").tz_localize(None)
    assert_refused(series(tmp_path, local), "1 duplicate row", "2024-10-27 02:00", "clock change")


def test_local_midnights_stay_days_across_a_clock_change(tmp_path):
    local = pd.date_range("2024-03-28", periods=8, tz="Europe/Berlin")
    assert_stamps(series(tmp_path, local), local)


@pytest.mark.parametrize(
    "header, rows, following",
    [
        ("year,month,day,hour", ["2023,12,31,22", "2023,12,31,23"], [2024, 1, 1, 0]),
        ("Jahr,Monat", ["2023,11", "2023,12"], [2024, 1]),
        ("month,year", ["Nov,2023", "December,2023"], [1, 2024]),
        ("year,quarter", ["2023,Q3", "2023,4"], [2024, 1]),
        ("year,week", ["2020,52", "2020,53"], [2021, 1]),
        ("date,hour", ["2023-12-31,23", "2023-12-31,24"], [pd.Timestamp("2024"), 1]),
        ("day,time", ["31.12.2023,23:00", "31.12.2023,23:30"], [pd.Timestamp("2024"), "00:00:00"]),
    ],
)
def test_several_time_columns_come_back_as_such(tmp_path, header, rows, following):
    text = f"s,{header},y\n" + "".join(f"a,{row},1\n" for row in rows)
    source = csv_source(tmp_path, text, time=header.split(","))
    future = pd.DataFrame(source.info.timeline.columns([len(source)]))
    assert (len(source), list(future), list(future.iloc[0])) == (2, header.split(","), following)


def test_time_columns_that_make_no_stamp_are_refused(tmp_path):
    text = "s,year,month,day,y\na,2024,2,28,1\na,2024,2,30,1\n"
    assert_refused(csv_source(tmp_path, text, time=["year", "month", "day"]), "row 3", "2024-02-30")
    assert_refused(csv_source(tmp_path, text, time=["year", "day"]), "Cannot make one stamp")


def test_a_missing_day_is_a_step_and_is_reported(tmp_path):
    times = [f"2024-01-0{day}" for day in (1, 2, 4, 5)]
    source = series(tmp_path, times)
    assert listed(source[:]) == [0, 1, None, 2, 3]
    assert source.info.notes == ("1 of 5 steps is unobserved in every cell: 2024-01-03.",)
    source = series(tmp_path, times, missing_rows="zero")
    assert listed(source[:]) == [0, 1, 0, 2, 3]
    assert "zeros: 2024-01-03" in source.info.notes[0]


def test_step_overrides_the_inferred_one(tmp_path):
    weekdays = pd.bdate_range("2024-01-04", periods=4)
    assert listed(series(tmp_path, weekdays)[:]) == [0, 1, 2, 3]
    assert listed(series(tmp_path, weekdays, step="day")[:]) == [0, 1, None, None, 2, 3]
    source = series(tmp_path, weekdays, step="week", duplicates="sum")
    assert (listed(source[:]), source.info.timeline.label(0)) == ([1, 5], "2024-01-01")
    assert_refused(series(tmp_path, DAYS, step="business day"), "row 3", "weekend")


@pytest.mark.parametrize(
    "stray", ["1970-01-01", "2204-01-20", "9999-12-31", "0024-01-20", "2024-01-20 00:00:01"]
)
def test_one_stray_stamp_is_refused_and_quoted(tmp_path, stray):
    times = list(DAYS.strftime("%Y-%m-%d"))
    times.insert(7, stray)
    assert_refused(series(tmp_path, times), "row 9, column 't'", f"The time {stray} ")


@pytest.mark.parametrize(
    "weeks, first, numbers, following",
    [
        ("cdc", "2025-12-14", [(2025, 51), (2025, 52), (2025, 53)], [2026, 1]),
        ("cdc", "2024-12-15", [(2024, 51), (2024, 52), (2025, 1)], [2025, 2]),
        ("retail", "2024-01-14", [(2023, 51), (2023, 52), (2023, 53)], [2024, 1]),
        ("excel", "2024-12-15", [(2024, 51), (2024, 52), (2025, 1)], [2025, 2]),
        ("sunday", "2024-12-15", [(2024, 50), (2024, 51), (2025, 0)], [2025, 1]),
        ("monday", "2024-12-16", [(2024, 51), (2024, 52), (2024, 53)], [2025, 1]),
    ],
)
def test_weeks_that_are_not_iso_weeks(tmp_path, weeks, first, numbers, following):
    text = "s,year,week,y\n" + "".join(f"a,{year},{week},1\n" for year, week in numbers)
    source = csv_source(tmp_path, text, time=["year", "week"], weeks=weeks)
    future = pd.DataFrame(source.info.timeline.columns([len(source)]))
    assert (source.info.timeline.label(0), list(future.iloc[0])) == (first, following)
    for form in ("{}-W{:02}", "{}{:02}", "{}/{}"):
        source = series(tmp_path, [form.format(*week) for week in numbers], weeks=weeks)
        assert_stamps(source, pd.date_range(first, periods=3, freq="7D"))


@pytest.mark.parametrize(
    "weeks, form", [("iso", "%G %V"), ("sunday", "%Y %U"), ("monday", "%Y %W")]
)
def test_week_numbers_are_those_of_strftime(tmp_path, weeks, form):
    starts = pd.date_range("1960", "2040", freq="W-SUN" if weeks == "sunday" else "W-MON")
    text = "s,year,week,y\n" + "".join(starts.strftime(f"a,{form.replace(' ', ',')},1\n"))
    timeline = csv_source(tmp_path, text, time=["year", "week"], weeks=weeks).info.timeline
    written = pd.DataFrame(timeline.columns(range(len(starts))))
    assert [f"{y} {w:02}" for y, w in written.to_numpy()] == list(starts.strftime(form))
    assert_stamps(series(tmp_path, starts[:60].strftime(form), date_format=form), starts[:60])


def test_a_week_that_its_year_lacks_names_the_calendars_that_have_it(tmp_path):
    times = ["2025-W52", "2025-W53", "2026-W01"]
    with pytest.raises(ValueError, match=r"row 3.*2025 has no week 53 in ISO weeks") as caught:
        len(series(tmp_path, times))
    assert len(series(tmp_path, times, **advised(caught.value, "weeks"))) == 3
    assert_refused(series(tmp_path, ["2025-W52", "2025-W60"]), "row 3", "Correct it")


def test_weeks_sets_the_day_on_which_summed_weeks_start(tmp_path):
    days = pd.date_range("2024-01-07", periods=14)
    source = series(tmp_path, days, step="week", duplicates="sum", weeks="cdc")
    assert (source.info.timeline.label(0), listed(source[:])) == ("2024-01-07", [21, 70])


@pytest.mark.parametrize("form", ["d_{}", "V{}", "Week {}", "t{:04}", "März{}"])
@pytest.mark.parametrize("last", [11, 1001])
def test_numbered_headers_are_steps_in_numeric_order(tmp_path, form, last):
    steps = sorted(range(1, last + 1), key=str)
    header, row = ",".join(map(form.format, steps)), ",".join(map(str, steps))
    source = csv_source(tmp_path, f"s,note1,note2,note3,{header}\na,x,x,x,{row}\n")
    timeline = source.info.timeline
    assert listed(source[:]) == list(range(1, last + 1)) and not timeline.dated
    assert list(timeline.columns([0, last])["t"]) == [form.format(1), form.format(last + 1)]
    assert timeline.index(form.format(5)) == timeline.index(5) == 4


def test_the_axis_may_be_the_first_numbered_column(tmp_path):
    source = csv_source(tmp_path, "V1,V2,V3,V4\nD1,1,2,3\nD2,4,5,\n", axes="V1")
    assert (listed(source[:]), source.info.timeline.label(0)) == ([1, 4, 2, 5, 3, None], "V2")


def test_the_target_s_name_chooses_between_two_runs_of_numbered_headers(tmp_path):
    text = "s,units_1,units_2,units_3,price_1,price_2,price_3\na,1,2,3,7,8,9\n"
    assert_refused(csv_source(tmp_path, text), "two runs", "`targets: [")
    assert listed(csv_source(tmp_path, text, targets="units")[:]) == [1, 2, 3]


def test_a_month_and_its_year_are_no_numbered_step(tmp_path):
    source = csv_source(tmp_path, "s,May 2021,May 2022,May 2023\na,1,2,3\n")
    assert source.info.timeline.label(3) == "2024-05-01"
    assert_refused(series(tmp_path, ["d_1", "d_2", "e_3"]), "row 4", "'e_3' is not 'd_'")
