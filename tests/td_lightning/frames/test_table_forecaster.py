import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import td_core
from td_lightning import TableForecaster
from tests.td_lightning.cli.support import td
from tests.td_lightning.forecasting.support import KEYS, forecaster, sales

VALUES = ["units", "units_q0.1", "units_q0.9", "units_mean"]


def test_the_forecast_merges_with_the_callers_next_days_and_is_never_negative(fitted):
    forecast = fitted.predict()
    assert list(forecast) == KEYS + VALUES
    assert len(forecast.merge(sales(84), on=KEYS)) == 6 * 4
    assert forecast[VALUES].min().min() == 0
    assert fitted.scores["windows"] == 13 and fitted.scores["seasonal/mase"] > 0


def test_totals_add_up_exactly_and_have_null_labels_and_no_quantiles(fitted):
    forecast = fitted.predict(horizon=6)
    cells, sums = forecast.dropna(subset="item"), forecast[forecast["item"].isna()]
    assert len(cells) == 6 * 6 and sums[VALUES[:3]].isna().all().all()
    by_store, overall = sums.dropna(subset="store"), sums[sums["store"].isna()]
    for keys, rows in ((["store", "date"], by_store), (["date"], overall)):
        expected = cells.groupby(keys)["units_mean"].sum()
        assert rows.set_index(keys)["units_mean"].equals(expected)


def test_newer_data_with_a_new_item_gets_a_frame_of_its_own_kind(fitted):
    newer = sales(90)
    newer = pd.concat([newer, newer[newer["item"] == "rye"].tail(9).assign(item="oat")])
    expected = fitted.predict(newer)
    assert expected["date"].min() == pd.Timestamp("2024-03-31")
    assert (expected[expected["item"] == "oat"]["units"] > 1).sum() == 4
    types = {"store": pl.Int8, "item": pl.Categorical, "date": pl.Date}
    got = fitted.predict(pl.from_pandas(newer).cast(types))
    assert {name: got.schema[name] for name in types} == types
    np.testing.assert_array_equal(got[VALUES].to_numpy(), expected[VALUES])


def test_a_saved_one_loads_anywhere_and_serves_the_command(fitted):
    fitted.save("saved")
    assert list(pd.read_parquet("saved/table.parquet")) == [*KEYS, "units"]
    td("predict --config saved/config.yaml --output out.csv").ok()
    expected = fitted.predict()
    np.testing.assert_allclose(pd.read_csv("out.csv")[VALUES], expected[VALUES], rtol=1e-6)
    assert td_core.load("saved/model.safetensors").calibration == fitted.model.calibration
    os.rename("saved", "moved")
    for copy in (TableForecaster.load("moved"), pickle.loads(pickle.dumps(fitted))):
        pd.testing.assert_frame_equal(copy.predict(), expected)
        assert copy.scores == fitted.scores
    with pytest.raises(ValueError, match="holds other files"):
        fitted.save(".")


@pytest.mark.full
def test_its_config_trains_the_same_model_and_that_run_loads_as_one(fitted):
    sales().to_parquet("table.parquet")
    Path("config.yaml").write_text(fitted.to_yaml())
    td("fit --config config.yaml").ok()
    loaded = TableForecaster.load("runs/version_1")
    np.testing.assert_array_equal(loaded.predict()[VALUES], fitted.predict()[VALUES])


def test_a_fit_leaves_no_folder_no_output_and_the_random_state_as_it_was(capsys):
    before, variables = torch.get_rng_state(), dict(os.environ)
    # Too short for a test split, which it goes without.
    model = forecaster(horizon=7).fit(sales(26))
    assert len(model.predict()) == 6 * 7 and not model.scores
    assert not os.listdir() and not capsys.readouterr().out
    assert torch.get_rng_state().equal(before)
    assert os.environ.get("PL_GLOBAL_SEED") == variables.get("PL_GLOBAL_SEED")


def test_the_plot_shows_the_chosen_series_and_the_forecast_itself(fitted):
    figure = fitted.plot(series={"store": 12, "item": ["jam", "tea"]})
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["store 12, item tea", "store 12, item jam"]
    expected = fitted.predict().query("store == 12 and item == 'tea'")["units"]
    np.testing.assert_allclose(figure.axes[0].lines[1].get_ydata(), expected)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: forecaster(quantile=[0.1]), "Did you mean 'quantiles'"),
        (lambda: forecaster(max_epochs=3), "Pass trainer="),
        (lambda: forecaster(trainer={"max_epoch": 3}), "Did you mean 'max_epochs'"),
        (lambda: forecaster(trainer={"devices": 2}), "one device"),
        (lambda: forecaster(horizon=None), "Give horizon"),
        (lambda: forecaster(totals=["store"]), r"\[\[store\], \[\]\]"),
        (lambda: forecaster(totals=[["stor"]]).fit(sales()), "Did you mean 'store'"),
        (lambda: forecaster(totals=[["store", "item"]]).fit(sales()), "sums nothing"),
        (lambda: forecaster(horizon=28).fit(sales(20)), "Lower horizon to about 5"),
        (lambda: forecaster().fit([1, 2]), "path must be"),
        (lambda: forecaster().predict(sales()), "Call fit"),
        (lambda: forecaster().backtest(sales(), 30), "Lower origins to 10"),
        (lambda: forecaster(loss=lambda a, b: a - b).to_yaml(), "import path"),
    ],
)
def test_a_mistake_gets_one_message(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
