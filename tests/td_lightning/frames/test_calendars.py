"""Cut any regular table short, and its forecast has exactly the stamps that were cut."""

import holidays
import numpy as np
import pandas as pd
import pytest
from pandas import offsets

from td_lightning import TableForecaster

ZONES = ["Europe/London", "Europe/Berlin", "America/New_York", "Australia/Sydney", "Asia/Kolkata"]
# A clock change is near each of these in some zone.
ENDS = [
    "2025-03-09 02:00",
    "2025-03-30 01:00",
    "2025-04-06 02:00",
    "2024-10-27 02:00",
    "2024-11-03",
]


def around(random, step, zone=None, count=400):
    """Even steps, of which the last twelve or so hold a clock change."""
    end = pd.Timestamp(random.choice(ENDS), tz="UTC") + pd.Timedelta(step) * random.integers(2, 12)
    return pd.date_range(end=end, periods=count, freq=step).tz_convert(zone)


def local(random, step, keep=lambda _: True, clock="0h", zone=True, count=700):
    """Steps on the local clock, where ``keep`` says that they are open."""
    end = pd.Timestamp(random.choice(ENDS)).normalize() + pd.Timedelta(days=random.integers(1, 6))
    stamps = pd.date_range(end=end, periods=count, freq=step) + pd.Timedelta(clock)
    stamps = stamps[np.broadcast_to(keep(stamps), len(stamps))]
    return stamps.tz_localize(random.choice(ZONES)) if zone else stamps


def by_offset(random, offset, count=60):
    return pd.date_range(f"{random.integers(1990, 2015)}-01-01", periods=count, freq=offset)


def fiscal_months(random):
    rule = offsets.FY5253(
        weekday=5, startingMonth=int(random.choice([1, 8, 12])), variation="nearest"
    )
    ends, pattern = (
        by_offset(random, rule, 10),
        [(4, 4, 5), (4, 5, 4), (5, 4, 4)][random.integers(3)],
    )
    weeks = np.cumsum([0, *pattern * 4][:-1]) * pd.Timedelta(weeks=1)
    return pd.DatetimeIndex([end + week for end in ends for week in weeks]) + pd.Timedelta(
        days=random.integers(2)
    )


def hour_ending(random):
    starts = around(random, "1h")
    return {"date": starts.strftime("%Y-%m-%d"), "hour": starts.hour + 1}


def settlement_periods(random):
    starts = around(random, "30min", "Europe/London")
    period = (starts - starts.normalize()) // pd.Timedelta("30min") + 1
    return {"date": starts.strftime("%Y-%m-%d"), "period": period}


def until_24(random):
    ends = around(random, "30min")
    eve = (ends - pd.Timedelta("30min")).strftime("%Y-%m-%d ")
    return eve + ends.strftime("%H:%M").str.replace("00:00", "24:00")


def office(stamps):
    return (stamps.day_of_week < 5) & (stamps.hour >= 9) & (stamps.hour < 17)


TABLES = {
    "zoned hours": lambda r: around(r, r.choice(["15min", "30min", "1h", "3h"]), r.choice(ZONES)),
    "hours with offsets": lambda r: around(r, "1h", r.choice(ZONES), 6000).astype(str),
    "bare local hours": lambda r: around(r, "30min", "Europe/London").tz_localize(None),
    "zoned days": lambda r: local(r, "D", clock=r.choice(["0h", "9h", "16h"]), count=60),
    "zoned weekdays": lambda r: local(r, "B", clock=r.choice(["0h", "9h"]), count=60),
    "zoned weeks": lambda r: local(r, "W-MON", count=40),
    "zoned months": lambda r: local(r, "MS", count=40),
    "four times a local day": lambda r: local(r, "6h", count=1500),
    "one closed day": lambda r: local(r, "D", lambda s: s.day_of_week != r.integers(7)),
    "Sunday to Thursday": lambda r: local(r, "D", lambda s: ~s.day_of_week.isin([4, 5]), count=60),
    "three days a week": lambda r: local(
        r, "D", lambda s: s.day_of_week.isin([0, 2, 4]), zone=False
    ),
    "office hours": lambda r: local(r, r.choice(["h", "15min"]), office, count=2500),
    "short Saturdays": lambda r: local(
        r, "h", lambda s: office(s) | (s.day_of_week == 5) & s.hour.isin([9, 10])
    ),
    "trading hours": lambda r: local(r, "h", office, "30min", zone=False),
    "fiscal months": fiscal_months,
    "fiscal quarters": lambda r: by_offset(
        r,
        offsets.FY5253Quarter(
            weekday=5, startingMonth=9, variation="last", qtr_with_extra_week=int(r.choice([1, 4]))
        ),
    ),
    "fiscal years": lambda r: by_offset(r, offsets.FY5253(weekday=5, startingMonth=1), 40),
    "a weekday of the month": lambda r: by_offset(
        r, r.choice(["WOM-3FRI", "LWOM-FRI", "WOM-1MON"])
    ),
    "third Fridays of quarters": lambda r: by_offset(r, "WOM-3FRI", 150)[2::3],
    "years that span two": lambda r: [f"{y}-{(y + 1) % 100:02}" for y in range(1990, 2020)],
    "the same in full": lambda r: [f"FY{y}/{y + 1}" for y in range(1990, 2020)],
    "hours from 1 to 24": hour_ending,
    "times up to 24:00": until_24,
    "settlement periods": settlement_periods,
    "unix times": lambda r: around(r, "1h").as_unit(r.choice(["s", "ms", "us", "ns"])).asi8,
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 12))]
)
def test_the_stamps_that_were_cut_come_back(kind, seed):
    random = np.random.default_rng([seed, len(kind)])
    stamps = TABLES[kind](random)
    times = pd.DataFrame(stamps if isinstance(stamps, dict) else {"when": stamps})
    cut = int(random.integers(6, 15))
    table = times[:-cut].assign(amount=10 + random.random(len(times) - cut))
    options = (
        {"time_zone": "Europe/London"} if kind in ("settlement periods", "bare local hours") else {}
    )
    if kind == "fiscal quarters":  # Years that end in September and in December can look alike.
        options = {"fiscal_year_end": stamps[stamps.month == 9][0].date()}
    model = TableForecaster(
        time=list(times), horizon=cut, weights="builtin", input_len=8, progress=False, **options
    )
    found = model.predict(table)[list(times)]
    pd.testing.assert_frame_equal(found, times[-cut:].reset_index(drop=True))


@pytest.mark.parametrize("eve", ["2025-03-29", "2025-03-31", "2024-10-26", "2024-10-28"])
@pytest.mark.parametrize("step", ["1h", "30min"])
def test_a_peak_keeps_its_local_hour_or_with_the_sun_its_hour_in_utc(eve, step):
    end = pd.Timestamp(f"{eve} 23:00", tz="Europe/Berlin") + pd.Timedelta(days=2)
    stamps = pd.date_range(end=end, periods=900, freq=step)
    horizon = pd.Timedelta(days=2) // pd.Timedelta(step)
    for clock, hours in (("local", stamps.hour), ("utc", stamps.tz_convert("UTC").hour)):
        table = pd.DataFrame({"when": stamps, "amount": 10.0 + 50 * (hours == 8)})
        model = TableForecaster(time="when", horizon=horizon, weights="builtin", clock=clock)
        found = model.predict(table[:-horizon])["amount"].to_numpy()
        assert np.abs(found - table["amount"][-horizon:]).max() < 10


def test_holidays_are_a_known_covariate_that_needs_no_rows_ahead():
    days = pd.date_range("2021-01-01", "2024-11-30")
    off = days.isin(pd.to_datetime(list(holidays.US(years=range(2021, 2025)))))
    table = pd.DataFrame({"day": days, "amount": np.random.default_rng(0).poisson(200 - 150 * off)})
    model = TableForecaster(time="day", horizon=7, weights="builtin", holidays="US")
    found = model.predict(table[:-7]).set_index("day")["amount"]
    assert found["2024-11-28"] < 80 and found.drop("2024-11-28").min() > 180


@pytest.mark.parametrize("end", ["2025-04-02", "2024-10-30"])
def test_the_seasonal_baseline_follows_the_local_clock_too(end):
    stamps = pd.date_range(end=end, periods=400, freq="h", tz="Europe/Berlin")
    table = pd.DataFrame({"when": stamps, "amount": 10.0 + 50 * (stamps.hour == 8)})
    model = TableForecaster(time="when", horizon=30, weights="builtin", progress=False)
    assert model.backtest(table, origins=3).scores["seasonal/mae"] == 0
