import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from td_lightning import Forecaster
from tests.td_lightning.tasks.small import GRU, SHOPS, fitted, sales, scores, series, table

COVARIATES = {"covariates": ["visits"], "known_covariates": ["price", "holiday"]}


def built(data, **options):
    task = Forecaster(GRU, **options)
    task.build(data)
    return task.eval()


def test_scores_are_plain_means_over_the_observed_targets():
    frame = sales()
    frame.loc[frame.index % 5 == 1, "units"] = np.nan
    data = series(frame, batch_size=5)
    task = built(data, quantiles=[0.8, 0.1])
    got = scores(task, data)

    batch = data.batch("test", range(12))
    truth, forecast = batch["targets"].numpy(), task.answer(batch).detach().numpy()
    training = frame[frame["date"] < frame["date"][42]].groupby("shop")["units"].std(ddof=0)
    std = training[list(data.lattice.labels["shop"])].to_numpy()[:, None]
    expected = {"windows": 12}
    guesses = {"": forecast[..., 1], "seasonal/": batch["seasonal"].numpy()}
    for name, guess in (guesses | {"last_value/": batch["last_value"].numpy()}).items():
        for scaled, error in (("", guess - truth), ("scaled_", (guess - truth) / std)):
            expected[f"{name}{scaled}mae"] = np.nanmean(abs(error))
            expected[f"{name}{scaled}mse"] = np.nanmean(error**2)
    under, q = truth[..., None] - forecast, np.array([0.1, 0.5, 0.8])
    pinball = np.where(under > 0, q * under, (q - 1) * under).mean(-1)
    expected["pinball"] = np.nanmean(pinball)
    expected["scaled_pinball"] = np.nanmean(pinball / std)
    so_far = [np.nanstd(data.rows[: start + 14].numpy(), 0) for start in batch["start"].tolist()]
    expected["loss"] = np.nanmean(pinball / np.stack(so_far)[:, None])
    expected["coverage"] = ((under[..., 0] >= 0) & (under[..., 2] <= 0))[truth == truth].mean()
    assert {key: got[f"test/{key}"] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_it_learns_from_numeric_and_text_covariates_known_ahead():
    data = series(sales(160), batch_size=16, **COVARIATES)
    task = Forecaster(GRU, lr=0.02)
    fitted(task, data, max_epochs=20, limit_val_batches=0)
    # The price alone adds a variance of 9, and the holiday one of 4.
    assert scores(task, data)["test/mse"] < 2


def test_quantiles_learn_their_levels():
    frame = sales(1600).assign(units=lambda f: np.random.default_rng(1).normal(size=len(f)))
    task, data = Forecaster(GRU, quantiles=[0.25, 0.75], lr=0.02), series(frame, batch_size=32)
    fitted(task, data, max_epochs=2, limit_val_batches=0)
    assert scores(task, data)["test/coverage"] == pytest.approx(0.5, abs=0.08)


def test_training_does_not_depend_on_the_units_and_takes_awkward_series():
    frame = sales()
    frame.loc[frame["shop"] == "007", "units"] = 5.0
    frame = frame[(frame["shop"] != "NA") | (frame["date"] > "2024-03-01")]
    forecasts = []
    for unit in (2.0**-40, 2.0**60):
        torch.manual_seed(0)
        task, data = Forecaster(GRU), series(frame.assign(units=frame["units"] * unit))
        fitted(task, data)
        forecasts.append(table(task, data).set_index("shop")["units"] / unit)
        assert np.isfinite(list(scores(task, data).values())).all()
    np.testing.assert_allclose(*forecasts, rtol=1e-4, equal_nan=False)
    np.testing.assert_allclose(forecasts[0]["007"], 5, atol=0.1)


def test_a_batch_with_no_observed_target_has_no_loss_and_no_gradient():
    task, data = Forecaster(GRU), series()
    fitted(task, data, max_steps=1, limit_val_batches=0)
    batch = data.batch("train", [0])
    batch["targets"] *= torch.nan
    task.log = lambda *arguments, **options: None
    loss = task.training_step(batch, 0)
    assert loss == 0 and not any(g.any() for g in torch.autograd.grad(loss, task.parameters()))


def test_the_forecast_follows_the_data_in_the_users_labels_and_dates():
    frame = sales()
    got = table(built(series(), quantiles=[0.1, 0.9]), series())
    assert list(got) == ["shop", "date", "units", "units_q0.1", "units_q0.9"]
    assert (got["units_q0.1"] < got["units"]).all() and (got["units"] < got["units_q0.9"]).all()
    assert sorted(set(got["date"])) == list(pd.date_range("2024-03-11", periods=3))
    # An untrained model repeats the last week.
    week_ago = frame.assign(date=frame["date"] + pd.Timedelta(days=7))
    both = got.merge(week_ago, on=["shop", "date"])
    assert len(both) == len(got) == 3 * len(SHOPS)
    np.testing.assert_allclose(both["units_x"], both["units_y"], atol=0.1)


@pytest.mark.parametrize("axes", [["shop"], []])
def test_an_axis_of_targets_becomes_columns_again(axes):
    frame = sales(shops=SHOPS if axes else SHOPS[:1])
    options = {"axes": axes, "targets": ["visits", "units"]}
    wide, plain = series(frame, targets_axis="what", **options), series(frame, **options)
    got, expected = table(built(wide), wide), table(built(plain), plain)
    pd.testing.assert_frame_equal(got, expected, atol=0.1)


def test_predict_rolls_out_with_the_covariates_past_the_end():
    frame = sales(78)
    frame.loc[frame["date"] > "2024-03-10", "units"] = np.nan
    data = series(frame, **COVARIATES)
    task = Forecaster(GRU, features={"floor_at_zero": False}, lr=0.1)  # It would hide changes.
    fitted(task, data).save_checkpoint("last.ckpt")
    longer = Forecaster.load_from_checkpoint("last.ckpt", predict_horizon=8)
    assert "predict_horizon" not in longer.hparams

    short, rolled = table(task, data), table(longer, data)
    assert rolled["date"].max() == pd.Timestamp("2024-03-18") and len(rolled) == 8 * len(SHOPS)
    assert_close(rolled.groupby("shop").head(3)["units"].values, short["units"].values)
    ahead = frame["date"] > "2024-03-10"
    leaked = frame.assign(visits=frame["visits"].mask(ahead, 1e3))
    pd.testing.assert_frame_equal(table(longer, series(leaked, **COVARIATES)), rolled)
    dearer = frame.assign(price=frame["price"].mask(frame["date"] == "2024-03-18", 5))
    moved = table(longer, series(dearer, **COVARIATES))["units"] != rolled["units"]
    assert moved.equals(rolled["date"] == "2024-03-18")


@pytest.mark.parametrize(
    ("step", "steps", "input_len", "calendar", "patch", "season"),
    [
        ("D", 70, 28, ("week",), 7, 7),
        ("D", 1300, 5, ("week", "year"), 1, 1),
        ("h", 400, 96, ("day",), 12, 24),
        ("MS", 70, 24, ("year",), 6, 12),
    ],
)
def test_defaults_follow_the_time_step(step, steps, input_len, calendar, patch, season):
    frame = sales(steps, SHOPS[:1]).assign(date=pd.date_range("2020", periods=steps, freq=step))
    model = built(series(frame, input_len)).model
    assert model.features.calendar == calendar
    assert (model.encoder.size["time"], model.readout.season) == (patch, season)


def test_series_that_lack_a_known_covariate_ahead_are_named():
    frame = sales()
    ahead = frame["date"] > frame["date"].max() - pd.Timedelta(days=3)
    frame.loc[ahead, "units"] = np.nan
    data = series(frame[~(ahead & (frame["shop"] == "007"))], known_covariates=["price"])
    assert "for 3 of the 3 steps" in data.lacks_known(3) and "'007'" in data.lacks_known(3)
    assert series(frame, known_covariates=["price"]).lacks_known(3) is None
