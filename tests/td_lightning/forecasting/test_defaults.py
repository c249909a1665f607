"""Forecasts of awkward tables are right with no option set."""

import numpy as np
import pandas as pd
import pytest

from td_lightning import TableForecaster
from tests.data_modules.gaps.panels import COLUMNS, panel, transactions
from tests.td_lightning.forecasting.support import sales


def builtin(**options):
    usual = {"horizon": 7, "weights": "builtin", "progress": False}
    return TableForecaster(**COLUMNS | usual | options)


def total(forecast):
    return forecast.loc[forecast["item"].isna(), "units_mean"].mean()


def stopped():
    """Four items that sell 20 a day, of which s2 and s3 end in April."""
    frame = panel([20] * 4)
    return frame[(frame["item"] < "s2") | (frame["date"] < "2024-05")]


def with_days_ahead(frame, **values):
    last = frame[frame["date"] > frame["date"].max() - pd.Timedelta(days=7)]
    ahead = last.assign(date=last["date"] + pd.Timedelta(days=7), units=np.nan, **values)
    return pd.concat([frame, ahead], ignore_index=True)


def test_series_that_the_table_lacks_get_no_forecast(fitted, capsys):
    forecast = fitted.predict(sales().query("item == 'tea'"))
    cells, overall = forecast.dropna(subset="item"), forecast[forecast["store"].isna()]
    assert set(cells["item"]) == {"tea"} and "4 cell(s)" in capsys.readouterr().err
    assert overall["units_mean"].sum() == pytest.approx(cells["units_mean"].sum())


def test_series_that_have_ended_are_counted_and_left_out(capsys):
    forecast = builtin(totals=[[]]).predict(stopped())
    assert set(forecast["item"].dropna()) == {"s0", "s1"}
    assert total(forecast) == pytest.approx(40, rel=0.1)
    assert "Left out of the forecast and of any total: 2 cell(s)" in capsys.readouterr().err
    assert builtin(stopped_series="forecast").predict(stopped())["item"].nunique() == 4


def test_nor_does_a_late_return_or_a_single_old_row_keep_a_series_alive():
    frame = stopped().query("item < 's3' or date == '2024-02-01'")
    late = pd.DataFrame({"item": "s2", "date": [pd.Timestamp("2024-06-20")], "units": -1.0})
    assert set(builtin().predict(pd.concat([frame, late]))["item"]) == {"s0", "s1"}


@pytest.mark.parametrize("kept", [[], ["item"]])
def test_a_grand_total_or_one_that_begins_late_is_not_added_again(kept):
    frame = pd.concat([panel([20] * 3, seed=i).assign(store=f"p{i}") for i in range(3)])
    sums = frame.groupby([*kept, "date"], as_index=False)["units"].sum().assign(store="All")
    sums = sums[sums["date"] > "2024-06"] if kept else sums.assign(item="All")
    forecast = builtin(axes=["store", "item"], totals=[[]]).predict(pd.concat([frame, sums]))
    assert total(forecast) == pytest.approx(180, rel=0.1)


def test_the_scores_of_a_total_are_those_of_its_rows():
    frame = stopped().drop(index=[195, 190])  # Two days on which the total is unknown.
    result = builtin(totals=[[]]).backtest(frame)
    rows = result.forecasts[result.forecasts["item"].isna()].dropna(subset="units_actual")
    assert len(rows) == 19 and rows["units_actual"].mean() == pytest.approx(40, rel=0.1)
    error = (rows["units_mean"] - rows["units_actual"]).abs().sum() / rows["units_actual"].sum()
    assert result.scores["total_wape"] == pytest.approx(error, rel=1e-5)


def test_a_label_that_is_a_total_is_forecast_and_not_added_again():
    frame = panel([20] * 3)
    sums = frame.groupby("date", as_index=False)["units"].sum().assign(item="All")
    forecast = builtin(totals=[[]]).predict(pd.concat([frame, sums]))
    assert total(forecast) == pytest.approx(60, rel=0.1) and "All" in set(forecast["item"])


def test_the_columns_of_a_wide_table_are_said_never_to_be_added():
    wide = panel([20] * 3).pivot(index="date", columns="item", values="units").reset_index()
    with pytest.raises(ValueError, match="give a long table with 'item' among its `axes`"):
        builtin(axes=[], targets=[], targets_axis="item", totals=[[]]).predict(wide)


def test_summed_transactions_of_slow_sellers_are_forecast_at_their_rate():
    forecaster = builtin(step="day", duplicates="sum", mean=True)
    forecast = forecaster.predict(transactions(panel([0.2] * 20)))
    assert forecast["units_mean"].mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("word", ["promo", 1.0])
def test_a_flag_that_is_blank_on_ordinary_days_has_its_effect(word):
    frame = with_days_ahead(panel([20] * 3))
    on = np.random.default_rng(0).random(len(frame)) < 0.15
    frame = frame.assign(units=frame["units"] * (1 + 2 * on), flag=pd.Series(word, frame.index)[on])
    forecast = builtin(known_covariates=["flag"]).predict(frame).merge(frame, on=["item", "date"])
    means = forecast.groupby(forecast["flag"].notna())["units_x"].mean()
    assert means.tolist() == pytest.approx([20, 60], rel=0.15)


def test_a_known_covariate_needs_rows_ahead_for_every_series_and_step():
    frame = panel([20] * 2).assign(price=np.random.default_rng(0).normal(5, 1, 400))
    forecaster, ahead = builtin(known_covariates=["price"]), with_days_ahead(frame)
    assert len(forecaster.predict(ahead)) == 14
    for table, horizon in ((frame, None), (ahead.iloc[:-1], None), (ahead, 8)):
        with pytest.raises(ValueError, match="'price' has no value for"):
            forecaster.predict(table, horizon)


def test_an_old_return_leaves_the_floor_and_a_series_of_balances_has_none():
    frame = panel([0.5] * 6)
    frame.loc[frame["date"] == "2024-01-05", "units"] = -1
    frame.loc[frame["item"] == "s5", "units"] = np.random.default_rng(0).normal(size=200)
    lowest = builtin(quantiles=[0.1]).predict(frame).groupby("item")["units_q0.1"].min()
    assert (lowest[:5] == 0).all() and lowest["s5"] < -0.5


def test_marks_at_the_end_are_missing_and_predict_says_so(capsys):
    frame = panel([20])
    frame.loc[[196, 197, 198], "units"] = -999
    assert builtin(progress=True).predict(frame)["units"].between(15, 25).all()
    assert "Note: Column 'units' has 3 value(s) of -999" in capsys.readouterr().out


def test_a_backtest_of_weights_that_need_no_fit_scores_what_predict_gives():
    frame, forecaster = panel([20, 3]), builtin(quantiles=[0.1, 0.9])
    rows = forecaster.backtest(frame, origins=1).forecasts
    served = forecaster.predict(frame[frame["date"] < rows["origin"].min()])
    pd.testing.assert_frame_equal(rows[list(served)], served, check_exact=True)


def test_computed_levels_get_clean_names():
    forecast = builtin(quantiles=[(1 - 0.8) / 2, np.float32(0.9)]).predict(panel([20]))
    assert list(forecast)[2:] == ["units", "units_q0.1", "units_q0.9"]


@pytest.mark.parametrize("name", ["horizon", "season", "input_len"])
def test_an_absurd_size_is_refused_before_anything_is_allocated(name):
    with pytest.raises(ValueError, match=f"1,000,000,000.*Lower|data.{name} is 1,000,000,000"):
        builtin(**{name: 10**9}).predict(panel([20]))
