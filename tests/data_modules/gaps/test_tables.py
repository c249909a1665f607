"""What a table's missing rows and empty cells are read as."""

import numpy as np
import pandas as pd
import pytest

from data_modules import SeriesDataModule, TableSource
from tests.data_modules.gaps.panels import COLUMNS, panel, transactions
from tests.data_modules.sources.table.samples import advised, assert_refused

SUMMED = {"step": "day", "duplicates": "sum"}


def source_of(frame, **options):
    return TableSource(frame, **COLUMNS | options)


def wide(frame, column="units"):
    return frame.pivot(index="date", columns="item", values=column).to_numpy(np.float32)


def thinned(frame, share=0.4):
    return frame[(np.random.default_rng(1).random(len(frame)) > share) | (frame["item"] == "s0")]


@pytest.mark.parametrize("seed", range(4))
def test_rows_of_sales_alone_and_their_transactions_give_the_full_table(seed):
    frame = panel([30, 0.2, 0.7, 2], seed=seed)
    for source in source_of(frame[frame["units"] > 0]), source_of(transactions(frame), **SUMMED):
        np.testing.assert_array_equal(source[:][..., 0], wide(frame))


def test_a_launch_has_no_zeros_before_it_unless_they_are_asked_for():
    frame = panel([30, 0.5, 2])
    frame = frame[(frame["units"] > 0) & ((frame["item"] != "s2") | (frame["date"] >= "2024-05"))]
    assert source_of(frame)[:121][:, 2].isnan().all()
    assert not source_of(frame)[125:].isnan().any()
    assert (source_of(frame, missing_rows="zero")[:121][:, 2] == 0).all()


@pytest.mark.parametrize(
    "values",
    [
        lambda x: x["units"],  # counts that have zeros of their own
        lambda x: x["units"] + 200 + np.arange(len(x)) // 5,
        lambda x: 15 + np.sin(np.arange(len(x)) / 9),
        lambda x: x["units"] - 2.5,
    ],
)
def test_gaps_in_measurements_stay_unobserved(values):
    frame = thinned(panel([2, 2, 2]).assign(units=values))
    source = source_of(frame)
    np.testing.assert_array_equal(source[:][..., 0], wide(frame))
    assert source.info.doubts == ()


def test_a_few_zeros_among_rows_of_sales_do_not_make_the_gaps_unobserved():
    frame = panel([30, 0.5, 0.7])
    source = source_of(pd.concat([frame[frame["units"] > 0], frame[frame["units"] == 0][:3]]))
    np.testing.assert_array_equal(source[:][..., 0], wide(frame))


def test_the_outages_of_a_sensor_that_often_reads_1_stay_unobserved():
    frame = panel([0.5, 0.5]).assign(units=lambda x: x["units"] + 1)
    frame = frame.drop(index=[*range(230, 245), *range(300, 320)])
    for table in frame, frame.merge(panel([1, 1]).drop(columns="units"), how="right"):
        source = source_of(table)
        assert source[:].isnan().sum() == 35 and source.info.doubts == ()


def test_takings_with_gaps_are_refused_with_rows_and_a_setting_for_each_reading():
    frame = panel([30, 0.5, 0.7]).assign(units=lambda x: x["units"] * 2.49)
    sold = frame[frame["units"] > 0]
    with pytest.raises(ValueError, match=r"s1.* at 2024-01-.*missing_rows: unobserved") as caught:
        SeriesDataModule(source_of(sold), horizon=7).train_dataloader()
    source = source_of(sold, **advised(caught.value, "missing_rows"))
    np.testing.assert_array_equal(source[:][..., 0], wide(frame))
    assert source_of(sold, missing_rows="unobserved").info.doubts == ()


def sold(frame):
    return frame[frame["units"] != 0]


def summers():
    frame = panel([30, 30], 1000)
    return frame[(frame["item"] == "s0") | frame["date"].dt.month.between(5, 8)]


@pytest.mark.parametrize(
    ("table", "because"),
    [
        (lambda x: sold(x).assign(units=24.0), "amounts that are never 0"),
        (lambda x: sold(x).assign(units=panel([30] * 4)["units"]), "amounts that are never 0"),
        (lambda x: x[(x["units"] > 0) | (x["date"] < "2024-01-22")], "too few zeros"),
        (lambda x: summers(), "the same part of each year"),
        (lambda x: x.assign(price=2.5 * (x["units"] > 0)), "'price' is 0 just where the target is"),
    ],
)
def test_gaps_that_could_mean_either_are_refused(table, because):
    frame = table(panel([0.3] * 4))
    (doubt,) = source_of(frame, known_covariates=list({"price"} & set(frame))).info.doubts
    assert because in doubt


def test_closed_days_that_are_known_ahead_and_readings_once_a_week_raise_no_doubt():
    frame = panel([20, 20]).assign(open=lambda x: (x["date"].dt.day % 5 > 0) * 1.0)
    closing = frame.assign(units=frame["units"] * frame["open"])
    assert source_of(closing, known_covariates="open").info.doubts == ()
    weekly = panel([200, 200]).query("item == 's0' or date.dt.day_of_week == 2")
    assert source_of(weekly).info.doubts == ()


def test_returns_and_a_second_count_leave_the_zeros_in_place():
    frame = panel([30, 0.3, 0.3]).assign(gifts=lambda x: (x["units"] > 1) * 1.0)
    frame.loc[frame.index[200::20], ["units", "gifts"]] = -1, 0
    source = source_of(sold(frame), targets=["units", "gifts"])
    np.testing.assert_array_equal(source[:][..., 0], wide(frame))


def test_a_mark_is_judged_by_its_own_series_before_it():
    frame = panel([20, 2000])
    frame.loc[[100, 101, 150, 300, 301], "units"] = 9999, -999, 5000, 9999, -600
    assert source_of(frame)[:][..., 0].isnan().nonzero().tolist() == [[100, 0], [101, 0]]


def test_a_sum_that_lacks_some_values_is_unobserved_unless_blanks_are_usual():
    frame = panel([1, 1], 70).assign(units=1.0)
    frame.loc[[58, 59, *range(70, 140, 7)], "units"] = np.nan
    sums = source_of(frame, step="week", duplicates="sum")[:][..., 0].nan_to_num(-1).T.tolist()
    assert sums == [[7] * 8 + [-1, 7], [6] * 10]


@pytest.mark.parametrize("values", [np.linspace(0.1, 0.5, 40), ["shelf", "flyer"]])
def test_a_discount_or_a_choice_of_words_may_be_blank_for_no_event(values):
    random, frame = np.random.default_rng(0), panel([20] * 3)
    frame["promo"] = pd.Series(random.choice(values, 600)).where(random.random(600) < 0.3)
    assert source_of(frame, known_covariates="promo").info.gaps.flags == ("promo",)


def test_several_rows_of_one_series_or_one_of_few_quarters_with_a_wrong_year_are_refused():
    frame = panel([20] * 3)
    frame.loc[195:199, "date"] += pd.DateOffset(years=1)
    assert_refused(source_of(frame), "2025-07-14")
    quarters = pd.date_range("2024", periods=7, freq="QS").append(pd.DatetimeIndex(["2035-10"]))
    assert_refused(source_of(panel([20], 8).assign(date=quarters)), "2035-10")


def test_a_known_price_is_the_same_whether_or_not_its_row_has_a_sale():
    frame = panel([30, 0.5, 0.7]).assign(price=lambda x: 1.0 + x["item"].str[1].astype(int))
    for table in frame[frame["units"] > 0], frame.assign(price=frame["price"][frame["units"] > 0]):
        source = source_of(table, known_covariates="price")
        np.testing.assert_array_equal(source[:][..., 1], wide(frame, "price"))


def test_a_price_that_changes_too_often_to_fill_in_is_refused():
    frame = panel([0.7] * 4).assign(price=np.random.default_rng(0).choice([2, 3, 4], 800))
    source = source_of(frame[frame["units"] > 0], known_covariates="price")
    with pytest.raises(ValueError, match="'price' has a value only where a target is not 0"):
        SeriesDataModule(source, horizon=7).train_dataloader()


def test_a_holiday_reaches_the_series_that_have_no_row_on_it():
    frame = panel([30, 0.5, 0.7]).assign(holiday=lambda x: (x["date"].dt.day % 10 == 0) * 1.0)
    source = source_of(frame[frame["units"] > 0], known_covariates="holiday")
    np.testing.assert_array_equal(source[:][..., 1], wide(frame, "holiday"))


@pytest.mark.parametrize("seed", range(30))
def test_a_complete_day_of_transactions_is_kept(seed):
    hours = pd.to_timedelta(8 + 12 * np.random.default_rng(seed).beta(2, 2, 2400), "h")
    stamps = (pd.date_range("2024-01-01", periods=30).repeat(80) + hours).floor("h")
    source = TableSource(pd.DataFrame({"t": stamps, "y": 1}), time="t", **SUMMED)
    assert source[:].flatten().tolist() == [80] * 30


def test_a_series_that_begins_or_ends_inside_a_month_has_no_sum_for_it():
    frame = panel([100, 100, 100], 366).assign(units=1.0)
    early, late = frame["date"] < "2024-03-28", frame["date"] > "2024-10-04"
    frame = frame[~(early & (frame["item"] == "s1") | late & (frame["item"] == "s2"))]
    sums = source_of(frame, step="month", duplicates="sum")[:][..., 0].nan_to_num(-1).T.tolist()
    days = pd.date_range("2024", periods=12, freq="MS").days_in_month.tolist()
    assert sums == [days, [-1] * 3 + days[3:], days[:9] + [-1] * 3]


@pytest.mark.parametrize("missing_rows", [None, "zero"])
@pytest.mark.parametrize("typo", ["2026-02-03", "2025-06-01", "2052-02-03"])
def test_a_mistyped_year_past_the_end_is_refused_by_its_row(typo, missing_rows):
    frame = panel([20] * 3, 400)
    frame.loc[frame["date"].eq("2024-06-01").idxmax(), "date"] = pd.Timestamp(typo)
    assert_refused(source_of(frame, missing_rows=missing_rows), typo)


def test_a_label_that_changes_its_case_is_refused_unless_both_are_listed():
    frame = panel([20, 20])
    frame.loc[(frame["item"] == "s1") & (frame["date"] > "2024-07"), "item"] = "S1"
    with pytest.raises(ValueError, match="'S1' and 's1' never have a row at the same step"):
        SeriesDataModule(source_of(frame), horizon=7).train_dataloader()
    assert source_of(frame, order={"item": ["s0", "s1", "S1"]}).info.doubts == ()
    assert source_of(pd.concat([panel([20, 20]), frame[frame["item"] == "S1"]])).info.doubts == ()
