"""From a table, through a data module and a model, to a forecast in the user's terms."""

import numpy as np
import pandas as pd
import pytest
import torch

from data_modules import SeriesDataModule, TableSource
from td_lightning import Forecaster
from tests.data_modules.sources.table.samples import listed
from tests.td_lightning.tasks.small import GRU, fitted, table


def shops(labels=("a", "b", "c"), times=range(40)):
    """Each shop sells at a level of its own: about 100, 200, 300 and so on."""
    frame = pd.MultiIndex.from_product([labels, times], names=["s", "t"]).to_frame(index=False)
    level = 100 * (1 + frame["s"].map(list(labels).index))
    return frame.assign(y=level + np.random.default_rng(0).normal(size=len(frame)))


def module(path, new_cells="error", **options):
    source = TableSource(path, "s", "t", "y", **options)
    return SeriesDataModule(source, 6, 2, split=(0.6, 0.2, 0.2), batch_size=8, new_cells=new_cells)


def trained(data):
    task = Forecaster(GRU)
    fitted(task, data, max_steps=3)
    return task


def test_labels_come_back_as_typed_beside_their_own_series(tmp_path):
    shops(["None", "10", "007", "NA", "7"]).sample(frac=1).to_csv(tmp_path / "a.csv", index=False)
    data = module(tmp_path / "a.csv")
    means = table(trained(data), data).groupby("s", sort=False)["y"].mean().round(-2)
    assert list(means.items()) == [
        ("007", 300),
        ("7", 500),
        ("10", 200),
        ("NA", 400),
        ("None", 100),
    ]


@pytest.mark.parametrize(
    "times",
    [
        *(pd.date_range("2023-01-06", periods=42, freq=f) for f in ("B", "W", "MS", "ME", "QE")),
        pd.date_range("2023", periods=42, freq="SME"),
        pd.Index([f"d_{i}" for i in range(1, 43)]),
        pd.date_range("1980", periods=42, freq="YS"),
        pd.date_range("2020", periods=42, freq="MS") + pd.Timedelta(days=14),
        pd.date_range("2024-03-30", periods=42, freq="h", tz="Europe/Berlin"),
        pd.Index(range(100, 520, 10)),
    ],
    ids=lambda times: f"{times[0]} to {times[1]}",
)
def test_forecasts_carry_the_future_stamps(tmp_path, times):
    shops(["a"], times[:40].delete(2)).to_csv(tmp_path / "a.csv", index=False)
    data = module(tmp_path / "a.csv")
    forecast = table(trained(data), data)
    assert list(forecast["t"]) == list(times[40:]) and forecast["y"].between(90, 110).all()
    assert "1 of 40 steps is unobserved" in data.info.notes[-1]


def test_awkward_series_get_finite_scaling_and_a_forecast():
    frame = shops(["late", "stops", "constant", "untrained", "empty", "usual"])
    s, t = frame["s"], frame["t"]
    frame.loc[s == "constant", "y"] = 5
    frame.loc[s == "empty", "y"] = np.nan
    gone = (s == "late") & (t < 20) | (s == "stops") & (t > 10) | (s == "untrained") & (t < 33)
    data = module(frame[~gone])
    data.stopped_series = "forecast"
    forecast = table(trained(data), data)
    assert data.scaling.mean.isfinite().all() and data.scaling.std.isfinite().all()
    assert (data.scaling.std > 0).all()
    assert len(forecast) == 12 and np.isfinite(forecast["y"]).all()
    means = forecast.groupby("s")["y"].mean()
    assert means[["late", "stops", "untrained"]].round(-2).tolist() == [100, 200, 400]


def test_test_rows_change_no_training_batch_scale_or_weight(tmp_path):
    results = []
    for factor in (1, 1000):
        frame = shops().assign(p=lambda f: f["t"] % 5, k=lambda f: f["t"] % 3)
        frame.loc[frame["t"] >= 32, ["y", "p", "k"]] *= factor
        frame.to_csv(tmp_path / "a.csv", index=False)
        data = module(tmp_path / "a.csv", covariates="p", known_covariates="k")
        torch.manual_seed(0)
        weights, batches = trained(data).state_dict(), data.batch("train", range(17))
        results.append((weights, batches, data.scaling.mean, data.scaling.std))
        assert data.windows("train") == 17 and data.rows[39:][..., 0].min() > 90 * factor
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def task():
    return trained(module(shops()))


def test_a_new_label_is_refused_or_dropped_and_shifts_nothing(task):
    frame = pd.concat([shops(["aa"]), shops()])
    with pytest.raises(ValueError, match=r"'aa'.*new_cells"):
        table(task, module(frame))
    with pytest.warns(UserWarning, match="'aa'"):
        forecast = table(task, module(frame, new_cells="drop"))
    pd.testing.assert_frame_equal(forecast, table(task, module(shops())))


def test_a_missing_label_is_unobserved_and_shifts_nothing(task):
    frame = shops()
    with pytest.warns(UserWarning, match="'a'"):
        forecast = table(task, module(frame[frame["s"] != "a"], order={"s": ["c", "b"]}))
    emptied = frame.assign(y=frame["y"].where(frame["s"] != "a"))
    pd.testing.assert_frame_equal(forecast, table(task, module(emptied)))


def test_covariates_reach_the_model_and_past_only_ones_never_leak():
    frame = shops(times=range(42))
    frame.loc[frame["t"] >= 40, "y"] = np.nan
    numbers, words = 1.0 * (frame["t"] % 2), (frame["t"] % 2).map({0: "no", 1: "yes"})
    frame = frame.assign(visits=numbers, rain=words, price=numbers, holiday=words)
    roles = {"covariates": ["visits", "rain"], "known_covariates": ["price", "holiday"]}
    task = trained(module(frame, **roles))

    def forecast(column=None, step=None):
        changed = frame.copy()
        if column:
            changed.loc[frame["t"] == step, column] = frame[column][step + 1]
        data = module(changed, **roles)
        # Both look ahead to the steps 40 and 41, or to the data's last two.
        with torch.no_grad():
            tested = task.eval().answer(data.batch("test", [-1]))
            return listed(task.answer(data.batch("predict", [0]))), listed(tested)

    predicted, tested = forecast()
    for column in ("visits", "rain", "price", "holiday"):
        known = column in roles["known_covariates"]
        assert forecast(column, 36)[1] != tested
        assert (forecast(column, 38)[1] != tested) == known
        assert (forecast(column, 40)[0] != predicted) == known


def test_a_vast_lattice_with_few_valid_cells_trains():
    i = np.arange(50_000)
    cells = pd.DataFrame({"a": i % 5000, "b": (7 * i + i // 5000) % 5000, "c": i // 500})
    frame = cells.merge(pd.DataFrame({"t": range(5)}), how="cross")
    source = TableSource(frame.assign(y=frame["t"] % 2), ["a", "b", "c"], "t")
    assert (source.lattice.shape, source.lattice.n_valid) == ((5000, 5000, 100), 50_000)
    data = SeriesDataModule(source, 2, 1, split=(4, 0, 1), batch_size=1)
    task = Forecaster({**GRU, "d_model": 4, "n_layers": 4}, features={"block_cells": None})
    assert fitted(task, data).global_step == 2
    forecast = table(task, data)
    assert len(forecast) == 50_000 and np.isfinite(forecast["y"]).all()
