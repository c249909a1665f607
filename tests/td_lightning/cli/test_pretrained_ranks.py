"""The built-in forecaster, and its pretraining, on two real ranks."""

import signal
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.td_lightning.cli.support import (
    assert_same_weights,
    checkpoint,
    logged,
    sabotage,
    scores,
    td,
    td_in_turn,
)

TWO = "--trainer.accelerator cpu --trainer.devices 2"
BUILTIN = "fit --config builtin.yaml --test_after_fit true --predict_after_fit true"
PRETRAIN = (
    "fit --config pretrain --model.backbone.d_model 8 --model.backbone.n_layers 3 "
    "--data.batch_size 2 --data.epoch_batches 4 --data.val_batches 3 --trainer.max_epochs 2"
)
STOP = sabotage("terminate", 0, rank=1)


@pytest.fixture(autouse=True)
def builtin_config(project):
    config = yaml.safe_load(Path("sales.yaml").read_text())
    config["model"] = {"class_path": "td_lightning.Forecaster"}
    config["trainer"]["limit_train_batches"] = 2
    Path("builtin.yaml").write_text(yaml.safe_dump(config))


def whole_and_resumed(command, strategy):
    start = f"{command} --config {strategy} {TWO} --trainer.default_root_dir {strategy}"
    return {
        f"{strategy}, whole": [start],
        f"{strategy}, stopped": [start, STOP],
        f"{strategy}, resumed": [f"{start} --ckpt_path last"],
    }


def run_both_ways(command):
    """The folders of the whole runs under ddp and fsdp, once resumed ones have equalled them."""
    outcomes = td_in_turn(whole_and_resumed(command, "ddp") | whole_and_resumed(command, "fsdp"))
    for name, outcome in outcomes.items():
        assert outcome.status == (128 + signal.SIGTERM) * ("stopped" in name), (name, outcome)
    for strategy in ("ddp", "fsdp"):
        whole, stopped, resumed = (Path(strategy, f"version_{n}") for n in range(3))
        assert [checkpoint(run)["global_step"] for run in (stopped, resumed)] == [1, 4]
        assert_same_weights(resumed, whole)
        exported = (load_file(run / "model.safetensors") for run in (resumed, whole))
        torch.testing.assert_close(*exported, rtol=0, atol=0)
    return Path("ddp/version_0"), Path("fsdp/version_0")


@pytest.mark.full
def test_the_builtin_forecaster_trains_and_resumes_as_in_one_process():
    ddp, fsdp = run_both_ways(f"{BUILTIN} --data.batch_size 2")
    assert "Starting from builtin" in td(BUILTIN).ok().out
    alone = Path("runs/version_0")
    for run in (ddp, fsdp):
        assert_same_weights(run, alone, tolerance=1e-4)
        assert logged(run, "val/loss") == pytest.approx(logged(alone, "val/loss"), rel=1e-4)
        assert scores(run) == pytest.approx(scores(alone), rel=1e-3)


@pytest.mark.full
def test_so_does_pretraining():
    ddp, fsdp = run_both_ways(PRETRAIN)
    assert_same_weights(fsdp, ddp, tolerance=1e-4)
    td(f"{PRETRAIN} --trainer.accumulate_grad_batches 2").ok()
    alone = Path("runs/version_0")
    assert logged(ddp, "val/loss") == pytest.approx(logged(alone, "val/loss"), rel=0.05)
