"""A test's scores by the field's measures, its totals, and the forecast of the mean."""

import numpy as np
import pytest
import torch

from data_modules import SeriesDataModule
from td_core.data import TensorSource
from td_lightning import Forecaster, Run
from tests.td_lightning.tasks.small import GRU, fitted, sales, scores, series, table


@pytest.mark.parametrize("block_cells", [None, 2])
def test_a_test_scores_series_and_totals_alike_whatever_the_blocks(block_cells):
    frame = sales()
    frame.loc[frame.index % 5 == 1, "units"] = np.nan
    data = series(frame, batch_size=5, targets=["units", "visits"])
    task = Forecaster(GRU, totals=[[]], features={"block_cells": block_cells})
    task.build(data)
    got = scores(task.eval(), data)

    batch, history = data.batch("test", range(12)), data.rows[:56].numpy()
    truth, answer = batch["targets"].numpy(), task.answer(batch).detach().numpy()
    change = history[7:] - history[:-7]
    expected = {}
    guesses = {"": answer[..., 0], "ridge/": data.ridge()(batch["values"]).numpy()}
    for name, guess in guesses.items():
        error = guess - truth
        mase = np.nanmean(abs(error), (0, 1)) / np.nanmean(abs(change), 0)
        msse = np.nanmean(error**2, (0, 1)) / np.nanmean(change**2, 0)
        expected |= {f"{name}mase": mase.mean(), f"{name}rmsse": np.sqrt(msse).mean()}
        expected[f"{name}wape"] = np.nansum(abs(error)) / np.nansum(abs(truth))
        if not name:
            worst = np.unravel_index(mase.argmax(), mase.shape)
    # The three shops have their gaps on the same days.
    error, total = (answer[..., 1] - truth).sum(2), truth.sum(2)
    expected["total_bias"] = np.nansum(error) / np.nansum(abs(total))
    expected["total_mase"] = (
        np.nanmean(abs(error), (0, 1)) / np.nanmean(abs(change.sum(1)), 0)
    ).mean()
    assert {key: got[f"test/{key}"] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert task.breakdown.worst[0][:2] == worst
    assert task.breakdown.by_label["label"].tolist()[-2:] == ["units", "visits"]


def test_the_means_of_sparse_counts_add_up_to_the_truth_and_the_medians_do_not():
    counts = TensorSource(torch.poisson(torch.full((200, 60, 1), 0.3)))
    data = SeriesDataModule(counts, 14, 3, (0.6, 0, 0.4), batch_size=4)
    task = Forecaster(GRU, quantiles=[0.9], mean=True, lr=0.02)
    fitted(task, data, max_epochs=3)
    got = scores(task, data)
    # The 4,800 true values themselves sum to within 3% or so of their expectation.
    assert got["test/bias"] < -0.7 and abs(got["test/bias_of_mean"]) < 0.1
    assert list(table(task, data))[2:] == ["value", "value_q0.9", "value_mean"]


def test_a_run_calibrates_the_mean_of_a_single_target_on_validation_alone():
    counts = torch.poisson(torch.full((200, 60, 2), 0.3))

    def model_of(values):
        torch.manual_seed(0)
        data = SeriesDataModule(TensorSource(values), 14, 3, (60, 100, 40), batch_size=4)
        task = Forecaster(GRU, mean=True, loss="mae", lr=0.02)
        with Run(task, data, trainer={"max_steps": 10}) as run:
            return run.fit().best_task().to_predictor(), data

    def bias():
        forecast, truth = predictor.at(data, torch.arange(60, 158), 3)
        return abs(forecast[..., 1].sum() / truth.sum() - 1)

    predictor, data = model_of(counts[..., :1])
    model = predictor.model
    other_test = torch.cat([counts[:160, :, :1], 5 * counts[160:, :, :1]])
    assert model.calibration == model_of(other_test)[0].model.calibration
    assert model_of(counts)[0].model.calibration is None
    calibrated, model.calibration = bias(), None
    assert calibrated < bias() / 2


def test_a_run_calibrates_on_validation_alone_and_its_intervals_hold_far_past_the_horizon():
    walks, tasks = torch.randn(200, 100, 1).cumsum(0), []
    for values in (torch.cat([walks[:120], -walks[120:]]), walks):
        torch.manual_seed(0)
        data = SeriesDataModule(TensorSource(values), 14, 3, (60, 60, 80), batch_size=32)
        with Run(Forecaster(GRU, quantiles=[0.1, 0.9]), data, trainer={"max_steps": 1}) as run:
            tasks.append(run.fit().best_task())
    model, predictor = tasks[1].model, tasks[1].to_predictor()
    assert model.calibration == tasks[0].model.calibration

    def coverage():
        forecast, truth = predictor.at(data, torch.arange(120, 180, 4), 21)
        return ((forecast[..., 0] <= truth) & (truth <= forecast[..., 2])).float().mean((0, 2, 3))

    assert (coverage() - 0.8).abs().max() < 0.09
    model.calibration = None
    assert coverage()[-1] < 0.5
