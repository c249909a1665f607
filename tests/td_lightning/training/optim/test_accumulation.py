"""Precision, accumulation and the schedule change how a model is trained, never on what."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from data_modules import SampleDataModule, SeriesDataModule
from td_core.data import TensorSource
from td_lightning import CellRegressor, Forecaster, Imputer
from tests.td_lightning.tasks.small import DATA, GRU, fitted, scores, trainer


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_half_precision_weights_leave_the_data_and_its_scores_exact(precision):
    values = 300 + torch.rand(60, 3, 1) / 4

    def data():
        return SeriesDataModule(TensorSource(values), input_len=8, horizon=2)

    task = Forecaster(GRU)
    (half,) = fitted(task, data(), precision=precision).test(task, data(), verbose=False)
    full = scores(Forecaster(GRU), data())
    assert next(task.parameters()).dtype.itemsize == 2
    assert half["test/last_value/mae"] == full["test/last_value/mae"]
    assert half["test/last_value/scaled_mse"] == full["test/last_value/scaled_mse"]
    assert half["test/mae"] == pytest.approx(full["test/mae"], rel=0.2)
    (outputs,) = trainer(precision=precision).predict(task, data())
    assert outputs["prediction"].dtype == torch.float32
    assert (outputs["prediction"] - 300.125).abs().max() < 0.2 and outputs["prediction"].std() > 0


@pytest.mark.parametrize("kind", [Forecaster, Imputer, CellRegressor])
def test_accumulated_batches_reach_the_weights_of_one_large_batch(kind):
    weights = []
    for size, batches in ((12, 1), (4, 3)):  # No epoch ends on a full step.
        torch.manual_seed(0)
        task = kind(GRU, loss="mse")
        # Plain descent, as Adam would hide a gradient of the wrong size.
        task.configure_optimizers = lambda task=task: torch.optim.SGD(task.parameters(), 0.1)
        fitted(task, DATA[kind](size), accumulate_grad_batches=batches, gradient_clip_val=0.5)
        weights.append(task.state_dict())
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)


def test_a_batch_with_few_targets_counts_for_little():
    targets = np.full((8, 2), np.nan, np.float32)
    targets[:4], targets[4:, 0] = 0, 11
    source = TensorSource(torch.ones(8, 2, 1))
    data = SampleDataModule(source, targets, split=[8, 0, 0], batch_size=1)
    task = CellRegressor({"kind": "gru", "d_model": 8, "n_layers": 2}, loss="mse", lr=0.02)
    fitted(task, data, accumulate_grad_batches=8, max_epochs=40)
    assert task(torch.ones(1, 2, 1))[0, 0, 0].item() == pytest.approx(5.5, abs=0.3)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.seen.append(max(group["lr"] for group in optimizer.param_groups))


@pytest.mark.parametrize(("before", "after"), [(2, 13), (13, 2)])
def test_a_run_resumed_at_another_batch_size_decays_over_what_is_left(before, after, tmp_path):
    first = fitted(Forecaster(GRU), DATA[Forecaster](before), max_epochs=2)
    first.save_checkpoint(tmp_path / "first.ckpt")
    rates = Rates()
    trainer(max_epochs=4, callbacks=[rates]).fit(
        Forecaster(GRU, lr=0.01, warmup_steps=0),
        DATA[Forecaster](after),
        ckpt_path=tmp_path / "first.ckpt",
    )
    assert rates.seen[0] == pytest.approx(0.005)  # half the epochs are done
    assert rates.seen == sorted(set(rates.seen), reverse=True) and 0 < rates.seen[-1] < 0.0005


def test_the_limit_that_comes_first_ends_the_decay():
    for limits in ({"max_epochs": 9, "max_steps": 8}, {"max_epochs": 2, "max_steps": 99}):
        rates = Rates()
        task = Forecaster(GRU, lr=1e-3, warmup_steps=0)
        fitted(task, DATA[Forecaster](7), callbacks=[rates], **limits)
        cosine = [(1 + np.cos(np.pi * step / 8)) / 2000 for step in range(8)]
        assert rates.seen == pytest.approx(cosine)


def test_a_scheduler_that_has_run_out_is_reported():
    task = Forecaster(GRU)

    def configure():
        optimiser = torch.optim.SGD(task.parameters(), 0.1)
        return [optimiser], [torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, total_iters=1)]

    task.configure_optimizers = configure
    with pytest.warns(UserWarning, match="learning rate is 0 at step 5"):
        fitted(task, DATA[Forecaster](7), max_epochs=2)
