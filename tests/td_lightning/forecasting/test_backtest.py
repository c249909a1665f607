import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from utilsforecast import losses

from tests.td_lightning.forecasting.support import KEYS, forecaster, sales

ORIGINS = list(pd.date_range("2024-03-09", periods=3, freq="4D"))
ALL = {"quantiles": [0.1, 0.9], "covariates": ["visits", "weather"], "known_covariates": ["price"]}
VALUES = ["units", "units_q0.1", "units_q0.9"]


def launched():
    """The sales, with an item that begins between the first two origins."""
    frame = sales()
    late = (frame["item"] == "rye") & (frame["date"] >= "2024-03-11")
    return pd.concat([frame, frame[late].assign(item="oat")], ignore_index=True)


def made_by(result, origin):
    rows = result.forecasts
    return rows[rows["origin"] <= origin].drop(columns="units_actual")


@pytest.fixture(scope="module")
def result():
    return forecaster(**ALL, totals=[["store"]]).backtest(launched())


def changed_from(origin):
    """Other targets and past-only covariates: negative, huge, missing, new words and series."""
    frame = launched()
    later = frame["date"] >= origin
    frame.loc[later, "units"] = np.random.default_rng(1).normal(0, 1e4, later.sum())
    frame.loc[later & (frame["item"] == "jam"), "units"] = np.nan
    frame.loc[later, ["visits", "weather"]] = 1e6, "hail"
    return pd.concat([frame, frame[later & (frame["store"] == 7)].assign(store=1)])


@pytest.mark.parametrize("origin", ORIGINS[:2], ids=["first", "second"])
def test_nothing_at_or_after_an_origin_changes_its_forecast(result, origin):
    other = forecaster(**ALL, totals=[["store"]]).backtest(changed_from(origin))
    pd.testing.assert_frame_equal(made_by(other, origin), made_by(result, origin), check_exact=True)
    assert not made_by(other, ORIGINS[2]).equals(made_by(result, ORIGINS[2]))


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [{"scaling": "cell"}, {"missing_rows": "zero"}, {"targets_axis": "what"}, {"refit": False}],
    ids=str,
)
@pytest.mark.parametrize("anew", [False, True])
def test_nor_does_it_with_other_settings(options, anew):
    tables = launched(), changed_from(ORIGINS[1])
    both = [forecaster(**ALL | options).backtest(t, refit_each_origin=anew) for t in tables]
    pd.testing.assert_frame_equal(*(made_by(each, ORIGINS[1]) for each in both), check_exact=True)


@pytest.mark.full
def test_a_forecast_is_the_one_that_the_table_cut_at_its_origin_gives(result):
    frame = launched()
    cut = frame[(frame["item"] != "oat") & (frame["date"] < ORIGINS[1])].copy()
    cut.loc[cut["date"] >= ORIGINS[0], ["units", "visits", "weather"]] = None
    expected = forecaster(**ALL, totals=[["store"]]).fit(cut).predict()
    got = made_by(result, ORIGINS[0]).drop(columns=["origin", "lead"])
    pd.testing.assert_frame_equal(got, expected, check_exact=True)


def test_the_table_has_each_origin_lead_and_truth(result):
    rows = result.forecasts
    assert list(rows) == [*KEYS, *VALUES, "units_mean", "origin", "lead", "units_actual"]
    assert rows["origin"].unique().tolist() == ORIGINS
    assert ((rows["date"] - rows["origin"]).dt.days + 1).equals(rows["lead"])
    assert rows.dropna(subset="item").groupby("origin").size().tolist() == [24, 32, 32]
    truth = rows.merge(launched(), on=KEYS)
    assert len(truth) == 88 and truth["units_actual"].equals(truth["units_y"])


def test_the_scores_are_those_of_utilsforecast(result):
    def named(frame, target):
        series = frame["store"].astype(str) + frame["item"]
        return frame.assign(unique_id=series, ds=frame["date"], y=frame[target])

    rows = named(result.forecasts.dropna(subset="item"), "units_actual")
    history = named(launched(), "units").sort_values(["unique_id", "ds"])[["unique_id", "ds", "y"]]
    rows["cutoff"] = rows["origin"] - pd.Timedelta(days=1)
    scaled = {
        name: loss(rows, ["units"], 7, history).groupby("unique_id")["units"].mean().dropna()
        for name, loss in (("mase", losses.mase), ("rmsse", losses.msse))
    }
    scaled["rmsse"] **= 0.5
    assert len(scaled["mase"]) == 6  # The new item has no change over a season yet.

    def pooled(rows, by):
        rows = rows.drop(columns="cutoff").assign(unique_id=by)
        rows = rows.rename(columns={"units_q0.1": "units-lo-80", "units_q0.9": "units-hi-80"})
        quantiles = {"units": ["units-lo-80", "units", "units-hi-80"]}
        found = {
            "wape": losses.wape(rows, ["units"]),
            "bias": losses.bias(rows, ["units"]),
            "wql": losses.scaled_crps(rows, quantiles, np.array([0.1, 0.5, 0.9])),
            "coverage_80": losses.coverage(rows, ["units"], 80),
        }
        found = pd.DataFrame({k: v.set_index("unique_id")["units"] for k, v in found.items()})
        return found.assign(bias=found["bias"] / rows.groupby("unique_id")["y"].mean())

    def assert_close(got, expected):
        got = got.loc[expected.index, expected.columns]
        np.testing.assert_allclose(got.astype(float), expected, rtol=1e-4, atol=1e-6)

    overall = pooled(rows, 0).assign(**{name: each.mean() for name, each in scaled.items()})
    assert_close(pd.DataFrame([result.scores]), overall)
    assert_close(result.by_lead.set_index("lead"), pooled(rows, rows["lead"]))
    by_series = result.by_series.set_index(result.by_series["store"].astype(str).rename("id"))
    by_series.index += result.by_series["item"]
    assert_close(by_series, pooled(rows, rows["unique_id"]).join(pd.DataFrame(scaled)))
    by_item = pd.DataFrame(scaled).groupby(lambda name: name[-3:]).mean()
    assert_close(result.by_label.set_index("label"), pooled(rows, rows["item"]).join(by_item))
    assert by_series["mase"].dropna().is_monotonic_decreasing
    worst = result.by_series.iloc[0]
    title = f"store {worst['store']}, item {worst['item']}: MASE {worst['mase']:.2f}"
    assert result.plot().axes[0].get_title("left") == title

    sums = result.forecasts[result.forecasts["item"].isna()]
    error, actual = sums["units_mean"] - sums["units_actual"], sums["units_actual"].sum()
    expected = {
        "store_total_wape": error.abs().sum() / actual,
        "store_total_bias": error.sum() / actual,
    }
    assert {name: result.scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_long_labels_and_their_scores_stay_whole_and_over_their_own_panels():
    table = sales()
    table["item"] = "FROZEN MEAT AND SEAFOOD, PACKAGED FOR WAREHOUSE STORES " + table["item"]
    result = forecaster().backtest(table, origins=1)
    figure = result.plot()
    figure.draw_without_rendering()
    titles = figure.findobj(lambda x: isinstance(x, Text) and x.get_text().startswith("store "))
    assert len(titles) > 1
    for title, (_, row) in zip(titles, result.by_series.iterrows(), strict=False):
        whole = f"store {row['store']}, item {row['item']}: MASE {row['mase']:.2f}"
        assert title.get_text().replace("\n", " ") == whole
        assert title.get_window_extent().x1 <= title.axes.get_window_extent().x1
