"""Weighted scores, rollouts and their baselines, against xarray and NumPy."""

import numpy as np
import pytest
import torch

from td_lightning import CellRegressor, Forecaster, Imputer, Run, Segmenter
from td_lightning.forecasting.backtest import backtest
from tests.td_lightning.fields import (
    TINY,
    briefly,
    flows,
    full,
    predicted,
    samples,
    sea,
    series,
)
from tests.td_lightning.tasks.small import fitted, scores, trainer


def plain_scores(guess, truth, usual, weights):
    """All are ``(windows, leads, cells)``, but for the weights."""

    def total(x):
        return np.nansum(np.where(np.isnan(truth), np.nan, x) * weights, -1)

    squares, ours, true = total((guess - truth) ** 2), guess - usual, truth - usual
    return {
        "mae": total(abs(guess - truth)).sum() / total(1).sum(),
        "rmse": np.sqrt(squares.sum() / total(1).sum()),
        "relative_l2": np.sqrt(squares / total(truth**2)).mean(),
        "acc": (total(ours * true) / np.sqrt(total(ours**2) * total(true**2) + 1e-30)).mean(),
    }, np.sqrt(squares.sum(0) / total(1).sum(0))


@pytest.mark.parametrize("name", ["latitude", full("area"), full(None)])
def test_the_scores_of_a_rollout_and_its_baselines(name):
    field = sea().assign(area=("lon", np.arange(6.0)))
    field.sst[40, 2] = np.nan
    data = series(field, batch_size=4)
    task = briefly(Forecaster(TINY, unroll=3, cell_weights=name), data)
    found = scores(task, data)

    weights = {
        "latitude": np.cos(np.radians(field.lat)),
        "area": field.area,
        None: 0 * field.lat + 1,
    }
    cells = data.lattice.cells.numpy()
    weights = weights[name].broadcast_like(field.sst[0]).values.ravel()[cells]
    values = field.sst.values.reshape(48, -1)[:, cells].astype("f8")
    steps = np.arange(36, 43)[:, None] + np.arange(6)
    truth, usual = values[steps], values[:24].reshape(6, 4, -1).mean(0)[steps % 4]
    batch = data.batch("test", range(7))
    history = torch.from_numpy(values).float()[None, ..., None]
    with torch.no_grad():
        rollouts = [
            task.model.eval().rollout(
                history[:, at - 4 : at], 6, times, history=history[:, : at - 4]
            )
            for at, times in zip(steps[:, 0], batch["times"], strict=True)
        ]
    last = np.where(np.isnan(values), np.roll(values, 1, 0), values)[steps[:, :1] - 1]
    guesses = {"": torch.cat(rollouts)[..., 0].numpy(), "last_value/": last, "climatology/": usual}
    for of, guess in guesses.items():
        expected, by_lead = plain_scores(guess, truth, usual, weights)
        if of == "climatology/":
            del expected["acc"]
        assert {k: found[f"test/{of}{k}"] for k in expected} == pytest.approx(expected, rel=1e-4)
        column = task.breakdown.by_lead[f"{of}rmse".replace("/", "_")]
        np.testing.assert_allclose(column, by_lead, rtol=1e-4)
    naive = abs(values[data.season : 36] - values[: 36 - data.season]).mean(0)
    each = np.nanmean(abs(guesses[""] - truth), (0, 1)) / naive
    assert found["test/mase"] == pytest.approx(np.average(each, weights=weights), rel=1e-4)
    assert predicted(task, data).sizes["time"] == 6


def test_a_field_that_is_forecast_in_blocks_is_scored_whole():
    found = []
    for block_cells in (None, 5):
        data = series(sea(), batch_size=4)
        task = Forecaster(TINY, features={"block_cells": block_cells}, cell_weights="latitude")
        found.append(scores(briefly(task, data), data))
    assert len(task.model.blocks) > 1 and found[0].keys() == found[1].keys()
    for key in ("test/last_value/acc", "test/last_value/relative_l2"):
        assert found[1][key] == pytest.approx(found[0][key], rel=1e-5)


def test_unroll_is_the_checkpoints_unless_it_is_given(tmp_path):
    fitting = trainer(limit_train_batches=1, limit_val_batches=0)
    fitting.fit(Forecaster(TINY, unroll=2), series(sea()))
    fitting.save_checkpoint(tmp_path / "a.ckpt")
    for unroll, leads in ((None, 4), (3, 6), (1, 2)):
        task = Forecaster(unroll=unroll)
        trainer().test(task, series(sea()), tmp_path / "a.ckpt", verbose=False)
        assert len(task.breakdown.by_lead) == leads
    with pytest.raises(ValueError, match="horizon=20 with unroll=10"):
        trainer().test(Forecaster(unroll=10), series(sea()), tmp_path / "a.ckpt")


def test_a_pretrained_forecaster_refuses_to_unroll():
    with pytest.raises(ValueError, match="not trained on rollouts"):
        Forecaster(weights="builtin", unroll=2).build(series(sea()))


@pytest.mark.parametrize("loss", ["mse", full("relative_l2")])
@pytest.mark.parametrize("crop", [None, full({"x": 4})])
def test_a_cell_of_no_weight_teaches_nothing(loss, crop):
    def trained(spoilt, weights):
        data = flows().assign(area=("x", [1.0] * 7 + [0.0]))
        if spoilt:  # The same values, so that the targets' scale stays.
            data.p[:, 7] = data.p.values[:, 7, ::-1].copy()
        task = CellRegressor(TINY, features={"crop": crop}, loss=loss, cell_weights=weights)
        return torch.nn.utils.parameters_to_vector(briefly(task, samples(data)).parameters())

    clean = trained(False, "area")
    torch.testing.assert_close(trained(True, "area"), clean)
    assert (trained(True, None) - trained(False, None)).abs().max() > 1e-4


def test_relative_l2_is_the_mean_over_samples_as_a_loss_and_a_score():
    field = flows().assign(area=("x", np.arange(8.0)))
    field["p"] = field.p * np.arange(1, 21)[:, None, None]
    data = samples(field, field, batch_size=7)
    task = CellRegressor(TINY, loss="relative_l2", cell_weights="area")
    scores(task, data)  # The weights that an evaluation reads must serve a fit too.
    briefly(task, data)
    norms = [
        (x**2 * field.area).sum(["x", "y"]) ** 0.5
        for x in (predicted(task, data).p - field.p, field.p)
    ]
    found, expected = scores(task, data), float((norms[0] / norms[1]).mean())
    assert [found["test/relative_l2"], found["test/loss"]] == pytest.approx(
        [expected] * 2, rel=1e-5
    )


@pytest.mark.full
def test_an_imputer_is_weighted_too():
    field = sea().assign(north=("lat", [1.0, 0, 0, 0]), south=("lat", [0, 0, 0, 1.0]))
    data = series(field, 0)
    north, south = (scores(Imputer(TINY, cell_weights=name), data) for name in ("north", "south"))
    assert south["test/forward_fill/rmse"] > 1.5 * north["test/forward_fill/rmse"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("depth", "no such coordinate.*lat"), ("signed", "negative"), ("nil", "0 in every cell")],
)
def test_bad_weights_are_named(name, message):
    field = sea().assign(signed=("lat", [1, 1, -1, 1]), nil=("lat", [0] * 4))
    with pytest.raises(ValueError, match=message):
        briefly(Forecaster(TINY, cell_weights=name), series(field))


@pytest.mark.full
def test_a_backtest_is_weighted_and_unrolled_as_a_test_is():
    field = sea()

    def new_run(root):
        task = Forecaster(TINY, unroll=2, cell_weights="latitude")
        return Run(task, series(field), trainer={"max_steps": 1, "default_root_dir": root})

    result = backtest(new_run, origins=1)
    squares = (field.sst[44:] - field.sst[43].drop_vars("time")) ** 2
    expected = float(squares.weighted(np.cos(np.radians(field.lat))).mean())
    assert result.scores["last_value/mse"] == pytest.approx(expected, rel=1e-5)
    assert result.scores["last_value/rmse"] == pytest.approx(expected**0.5, rel=1e-5)
    assert len(result.by_lead) == 4 and "acc" in result.scores


def test_relative_l2_of_crops_is_that_of_the_whole_fields():
    found = [
        fitted(CellRegressor(TINY, features=features), samples(flows()), limit_train_batches=1)
        .callback_metrics["val/mean/relative_l2"]
        .item()
        for features in ({"crop": {"x": 6, "y": 4}}, None)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-5) and found[0] > 0


def test_a_segmenter_weighs_its_accuracy_and_dice_by_the_cells():
    grids = flows().assign(area=("x", np.arange(8.0)))
    data = samples(grids, grids, "soil")
    task = briefly(Segmenter(TINY, loss="dice_ce", cell_weights="area"), data)
    ours, true, found = predicted(task, data).soil == 7, grids.soil == 7, scores(task, data)
    shared, sizes = ((x * grids.area).sum(["x", "y"]) for x in (ours & true, 1 * ours + true))
    assert found["test/dice"] == pytest.approx(float((2 * shared / sizes).mean()))
    assert found["test/accuracy"] == pytest.approx(
        float((ours == true).weighted(grids.area).mean())
    )
