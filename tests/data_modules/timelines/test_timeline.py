import json

import numpy as np
import pandas as pd
import pytest

from data_modules.timelines.inference import Hints, StampError
from data_modules.timelines.timeline import Timeline


def dates(frequency, start="2023-01-01", shift="0h"):
    return (pd.date_range(start, periods=40, freq=frequency) + pd.Timedelta(shift)).to_numpy()


MONTHS = dates("MS")
AXES = {
    "days": (dates("D"), "day", 7),
    "days before 1970": (dates("D", "1969-12-10", "9h"), "day", 7),
    "hours": (dates("h", shift="30min"), "hour", 24),
    "quarter hours": (dates("15min"), "15 minutes", 96),
    "tenths of a second": (dates("100ms"), "100 milliseconds", 864_000),
    "business days": (dates("B", shift="16h"), "business day", 5),
    "business days before 1970": (dates("B", "1969-12-01"), "business day", 5),
    "weeks": (dates("W-WED"), "week", 52),
    "four weeks": (dates("28D"), "4 weeks", 13),
    "thirty days": (dates("30D"), "30 days", 1),
    "the 1st and 15th": (dates("SMS"), "half month", 24),
    "the 1st and 16th": (dates("SMS-16", "2023-01-16", "9h"), "half month", 24),
    "the 15th and the end": (dates("SME"), "half month", 24),
    "the 5th and 20th": (dates("SMS-16", shift="4D"), "half month", 24),
    "two weeks": (dates("14D", "2023-02-01"), "2 weeks", 26),
    "month starts": (MONTHS, "month", 12),
    "month ends": (dates("ME"), "month", 12),
    "the 15th": (dates("MS", shift="14D"), "month", 12),
    "exact mid-months": (MONTHS[:-1] + np.diff(MONTHS) // 2, "month", 12),
    "first weekdays": (dates("BMS"), "month", 12),
    "last weekdays": (dates("BME"), "month", 12),
    "quarter starts": (dates("QS-FEB"), "quarter", 4),
    "quarter ends": (dates("QE"), "quarter", 4),
    "years": (dates("YS"), "year", 1),
    "fiscal year ends": (dates("YE-FEB"), "year", 1),
    "integers": (np.arange(-10, 190, 5), "5", 1),
}


@pytest.mark.parametrize("name", AXES)
def test_the_step_and_the_future_are_inferred_despite_gaps_and_disorder(name):
    stamps, step, season = AXES[name]
    for seed in range(5):
        seen = np.r_[0, np.random.default_rng(seed).choice(30, 45)]
        timeline = Timeline.infer(stamps[seen[::-1]])
        assert (timeline.step, timeline.season) == (step, season)
        assert np.array_equal(timeline.columns(range(len(stamps)))["time"], stamps)
        assert np.array_equal(timeline.locate(stamps[seen]), seen)
    assert Timeline.from_dict(json.loads(json.dumps(timeline.to_dict()))) == timeline
    assert Timeline.infer(stamps, step) == timeline


def test_monthly_stamps_may_wander_by_a_few_days():
    stamps = np.array(["2024-01-16", "2024-02-15", "2024-03-16", "2024-04-16"], "datetime64[D]")
    timeline = Timeline.infer(stamps)
    assert (timeline.locate(stamps).tolist(), timeline.label(4)) == ([0, 1, 2, 3], "2024-05-16")


def test_seconds():
    assert Timeline.infer(dates("D", "1970-01-02")).seconds(-1, 2).tolist() == [0, 86400, 172800]
    assert Timeline.infer([2020, 2025]).seconds(3, 5).tolist() == [3, 4]
    assert not Timeline.steps().dated and Timeline.steps().seconds(0, 2).tolist() == [0, 1]


def test_index_is_the_first_step_at_or_after():
    ends, weekdays = Timeline.infer(dates("ME")), Timeline.infer(dates("B", "2024-01-01"))
    assert [ends.index(d) for d in ("2020", "2023-02-01", "2023-02-28", "2023-03")] == [0, 1, 1, 2]
    assert [weekdays.index(f"2024-01-0{day}") for day in (5, 6, 7, 8)] == [4, 5, 5, 5]
    assert Timeline.infer(dates("h")).index("2023-01-01T03:30+01:00") == 3
    assert Timeline.infer([10, 15, 20]).index(16) == 2
    for timeline, when in ((ends, "01/02/2023"), (ends, "soon"), (Timeline.steps(), "2023-01-01")):
        with pytest.raises(ValueError, match="no point on the time axis"):
            timeline.index(when)


@pytest.mark.parametrize(
    "step, first, located",
    [
        ("6h", "2024-01-31 06:00:00", [0, 2, 22]),
        ("D", "2024-01-31", [0, 0, 5]),
        ("1 week", "2024-01-29", [0, 0, 1]),
        ("MS", "2024-01-01", [0, 0, 1]),
        ("half-month", "2024-01-16", [0, 0, 1]),
        ("quarters", "2024-01-01", [0, 0, 0]),
    ],
)
def test_a_given_step_holds_irregular_stamps(step, first, located):
    stamps = np.array(["2024-01-31T09:13", "2024-01-31T23:59", "2024-02-05T18:00"], "datetime64[m]")
    timeline = Timeline.infer(stamps, step)
    assert (timeline.label(0), timeline.locate(stamps).tolist()) == (first, located)


@pytest.mark.parametrize(
    "name, stray, phrase",
    [
        ("days", "2023-01-10T12:00", "off the others' step"),
        ("weeks", "2023-01-12", "off the others' step"),
        ("month ends", "2023-06-14", "off the others' step"),
        ("month starts", "2023-06-15", "off the others' step .month"),
        ("the 1st and 15th", "2023-06-08", "off the others' step .half month"),
        ("month starts", "1900-01-01", "stretch"),
        ("hours", "2032-01-01T00:30", "stretch"),
        ("integers", 10**15, "stretch"),
    ],
)
def test_a_stray_stamp_is_pointed_at(name, stray, phrase):
    with pytest.raises(StampError, match=phrase) as caught:
        Timeline.infer(np.insert(AXES[name][0], 3, stray))
    assert caught.value.position == 3


def test_irregular_events_need_a_step():
    seconds = np.r_[0, 1, np.random.default_rng(0).integers(0, 30 * 86400, 200)]
    with pytest.raises(StampError, match="set `step`"):
        Timeline.infer(seconds.astype("datetime64[s]"))
    assert Timeline.infer(seconds.astype("datetime64[s]"), "day").label(0) == "1970-01-01"


def test_a_long_outage_is_no_stray():
    assert Timeline.infer(np.r_[0:50, 5000:5050]).step == "1"


@pytest.mark.parametrize(
    "stamps, step", [([], None), ([0.5], None), ([1, 2], "day"), (MONTHS, 2), (MONTHS, "0 days")]
)
def test_wrong_input_is_refused(stamps, step):
    with pytest.raises(ValueError, match=r"[Ss]tep|stamps must"):
        Timeline.infer(stamps, step)


@pytest.mark.parametrize(
    "frequency, seasons",
    [
        ("6h", (4, 28)),
        ("12h", (2, 14)),
        ("D", (7, 364)),
        ("84h", (2, 104)),
        ("5D", (73,)),
        ("2MS", (6,)),
        ("6MS", (2,)),
        ("7min", (1440, 74_880)),
        ("11min", ()),
    ],
)
def test_a_step_has_the_seasons_that_it_divides(frequency, seasons):
    assert Timeline.infer(dates(frequency)).seasons == seasons


def test_seasons_count_open_steps():
    hours = pd.date_range("2025-01-06", periods=24 * 21, freq="h")
    office = (hours.weekday < 5) & (hours.hour >= 9) & (hours.hour < 17)
    assert Timeline.infer(hours[office]).seasons == (8, 40)
    saturdays = Timeline.infer(hours[office | (hours.weekday == 5) & (hours.hour == 9)])
    assert (
        saturdays.seasons == (41,) and "Sunday, times outside 09:00 to 16:00" in saturdays.notes[0]
    )
    days = hours[(hours.hour == 0) & (hours.weekday < 6)]
    assert Timeline.infer(days).seasons == (6, 312)
    assert Timeline.from_dict(json.loads(json.dumps(saturdays.to_dict()))) == saturdays


@pytest.mark.parametrize("frequency, count", [("D", 21), ("D", 70), ("h", 100), ("h", 1000)])
@pytest.mark.parametrize("share", [0.15, 0.5, 0.9])
def test_gaps_that_fall_by_chance_close_nothing(frequency, count, share):
    stamps, random = (
        pd.date_range("2025-01-06", periods=count, freq=frequency),
        np.random.default_rng(0),
    )
    for _ in range(40):
        kept = stamps[(random.random(count) < share) | (np.arange(count) == 0)]
        assert not Timeline.infer(kept, f"1{frequency}").open


def test_a_fiscal_years_last_day_settles_where_the_53rd_week_falls():
    starts = pd.Timestamp("2021-01-03") + pd.to_timedelta(7 * np.cumsum([0, *[4, 4, 5] * 12]), "D")
    retail = Hints(year_end=int(np.datetime64("2024-02-03", "us").astype(int)))
    usual, told = (Timeline.following(starts, hints) for hints in (Hints(), retail))
    assert (usual.label(37), told.label(37)) == ("2024-01-28", "2024-02-04")
    assert "4-5-4 fiscal years that end on the Saturday nearest the end of January" in told.notes[0]
    assert Timeline.from_dict(json.loads(json.dumps(told.to_dict()))) == told
    with pytest.raises(ValueError, match="fiscal_year_end"):
        Timeline.following(starts, Hints(year_end=0))
