"""With averaged weights, what is validated, tested and saved is one model.

As a script, it does that on two ranks.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, WeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import td_core as td
from td_lightning import Classifier, Forecaster, Run, ShardedStrategy
from td_lightning.cli.main import main
from td_lightning.training.optim.averaging import _learned_part
from td_lightning.training.optim.lightning_callbacks import adapt_callbacks
from tests.td_lightning.tasks.small import DATA, GRU, fitted, trainer


class Steps(Callback):
    """The trained weights after each step."""

    def __init__(self):
        self.weights = []

    def on_train_batch_end(self, trainer, task, *_):
        self.weights.append(flat(task))


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def run_of(*callbacks, ema=None, devices=1, **options):
    torch.manual_seed(0)
    settings = {"max_epochs": 2, "accelerator": "cpu", "callbacks": list(callbacks)}
    task, data = Classifier(GRU, lr=0.03), DATA[Classifier](32 // devices)
    return Run(task, data, trainer=settings | {"devices": devices} | options, ema=ema)


def loss_of(model, data, split):
    batch = data.batch(split, range(data.size(split)))
    return F.cross_entropy(model(batch["values"]), batch["targets"]).item()


def assert_one_model(run):
    tested, validated = run.test()["test/loss"], run.validate()["val/loss"]
    model, best = td.load(run.folder), torch.load(run.best)
    assert tested == pytest.approx(loss_of(model, run.data, "test"), rel=1e-5)
    assert validated == pytest.approx(loss_of(model, run.data, "val"), rel=1e-5)
    assert validated == pytest.approx(best["callbacks"]["Checkpoints"]["best_score"], rel=1e-5)
    assert_close({f"model.{k}": v for k, v in model.state_dict().items()}, best["state_dict"])
    with pytest.raises(AssertionError):
        assert_close(best["state_dict"], best["current_model_state"])


@pytest.mark.parametrize("use_buffers", [True, pytest.param(False, marks=pytest.mark.full)])
def test_validation_test_and_both_files_are_one_model(use_buffers):
    with run_of(EMAWeightAveraging(decay=0.9, use_buffers=use_buffers)) as run:
        assert_one_model(run.fit())


def test_ema_weighs_each_step_by_its_age_and_leaves_training_as_it_was():
    steps, plain = Steps(), Steps()
    run_of(plain, enable_checkpointing=False).fit()
    run = run_of(steps, ema=0.9, enable_checkpointing=False).fit()
    assert_close(steps.weights, plain.weights, rtol=0, atol=0)
    shares = 0.9 ** torch.arange(len(steps.weights)).flip(0)
    assert_close(flat(run.task), shares @ torch.stack(steps.weights) / shares.sum())


class SavesInValidation(Callback):
    def on_validation_batch_end(self, trainer, *_):
        if trainer.current_epoch == 0:
            saver = trainer.checkpoint_callback
            saver.save(trainer, Path("within.ckpt"), validation_pending=True)


def test_a_fit_that_was_stopped_during_a_validation_resumes_exactly():
    with run_of(SavesInValidation(), ema=0.9) as whole, run_of(ema=0.9) as resumed:
        whole.fit(), resumed.fit("within.ckpt")
        assert_close(flat(resumed.task), flat(whole.task), rtol=0, atol=0)
        assert_close(*(flat(td.load(run.folder)) for run in (whole, resumed)), rtol=0, atol=0)


def test_only_what_training_changes_is_averaged():
    tasks = []
    for callbacks in ([], [EMAWeightAveraging(decay=0.7)]):
        torch.manual_seed(0)
        tasks.append(Forecaster(GRU, freeze=["backbone"]))
        fitted(tasks[-1], DATA[Forecaster](), callbacks=callbacks, limit_val_batches=1)
    plain, averaged = tasks
    assert any(not buffer.is_floating_point() for buffer in plain.buffers())
    assert_close(list(averaged.buffers()), list(plain.buffers()), rtol=0, atol=0, equal_nan=True)
    assert flat(averaged.model.backbone).equal(flat(plain.model.backbone))
    assert not flat(averaged).equal(flat(plain))
    plain.norm = nn.BatchNorm1d(2)
    assert [*dict(_learned_part(plain).named_buffers())] == [
        "norm/running_mean",
        "norm/running_var",
    ]


def test_until_averaging_starts_the_model_is_the_trained_one():
    steps = Steps()
    callbacks = [EMAWeightAveraging(update_starting_at_step=100), steps]
    fitted(task := Classifier(GRU), DATA[Classifier](), callbacks=callbacks)
    assert flat(task).equal(steps.weights[-1])


def test_a_callback_serves_a_second_fit_and_a_file_of_weights_alone_holds_the_average():
    averaging = WeightAveraging()
    for folder in ("first", "second"):
        steps, saver = Steps(), ModelCheckpoint(folder, save_weights_only=True)
        callbacks = [averaging, steps, saver]
        fitted(Classifier(GRU), DATA[Classifier](), callbacks=callbacks, enable_checkpointing=True)
        saved = Classifier.load_from_checkpoint(saver.best_model_path)
        assert_close(flat(saved), torch.stack(steps.weights).mean(0))


def test_a_task_may_bring_its_own_callback_to_each_stage():
    class Own(Classifier):
        def configure_callbacks(self):
            return WeightAveraging()

    task, data, steps = Own(GRU), DATA[Classifier](), Steps()
    (fitting := trainer(callbacks=[steps])).validate(task, data, verbose=False)
    fitting.fit(task, data)
    assert_close(flat(task), torch.stack(steps.weights).mean(0))


class OwnHook(WeightAveraging):
    def on_train_end(self, trainer, pl_module):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [WeightAveraging(), EMAWeightAveraging()]}, "one average"),
        ({"precision": "bf16-true"}, "bf16-mixed"),
        ({"strategy": ShardedStrategy()}, "whole weights"),
        ({"callbacks": [OwnHook()]}, "overrides on_train_end"),
    ],
)
def test_what_cannot_be_averaged_is_refused(options, message):
    fitting = trainer(**{"callbacks": [WeightAveraging()]} | options)
    fitting.state.fn = "fit"
    with pytest.raises(ValueError, match=message):
        adapt_callbacks(fitting)


def test_ema_is_a_key_of_a_config():
    np.save("x.npy", np.random.default_rng(0).normal(size=(20, 3, 1)).astype("float32"))
    np.save("y.npy", np.arange(20) % 2)
    Path("a.yaml").write_text("""
model: {class_path: td_lightning.Classifier, init_args: {backbone: {kind: gru, d_model: 8}}}
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source: {class_path: td_core.data.MemmapSource, init_args: {path: x.npy}}
    targets: y.npy
trainer: {max_epochs: 2, accelerator: cpu}
ema: 0.9
""")
    assert main(["fit", "--config", "a.yaml"]) == 0
    assert torch.load("runs/version_0/checkpoints/last.ckpt")["averaging_state"]["n_averaged"] == 2
    assert "ema: 0.9" in Path("runs/version_0/config.yaml").read_text()
    with pytest.raises(ValueError, match="between 0 and 1"):
        run_of(ema=1.0)


@pytest.mark.full
def test_two_ranks_have_one_model_after_a_resume_too():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[4])}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)
    with run_of(ema=0.9) as alone:
        assert_close(torch.load("ranks.pt"), flat(alone.fit().task), rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    whole = run_of(SavesInValidation(), ema=0.9, devices=2).fit()
    last = flat(whole.task)
    assert_one_model(whole)
    with run_of(ema=0.9, devices=2) as resumed:
        assert flat(resumed.fit("within.ckpt").task).equal(last)
        assert_one_model(resumed)
        if resumed.trainer.is_global_zero:
            torch.save(last, "ranks.pt")
