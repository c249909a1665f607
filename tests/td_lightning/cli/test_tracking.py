"""W&B, as real offline runs read back from disk. Online is against a stand-in for wandb.init."""

import os
import shlex
from unittest import mock

import pytest
import torch
import wandb
import yaml

from tests.td_lightning.cli.support import (
    FIRST,
    SECOND,
    THIRD,
    logged,
    read_wandb,
    sabotage,
    scores,
    stored_config,
    td,
)

FIT = "fit --config sales.yaml --config wandb"


@pytest.fixture(autouse=True)
def fresh_wandb():
    """W&B reads the environment once for each process."""
    yield
    wandb.teardown()


def test_with_no_key_a_run_is_offline_says_so_and_holds_everything():
    modes = []
    with mock.patch("td_lightning.training.tracking.Tracker.add_model") as add_model:
        # Seen from inside the run: offline must not have become the whole process's mode.
        add_model.side_effect = lambda path: modes.append(os.environ.get("WANDB_MODE"))
        outcome = td(f"{FIT} --test_after_fit true --seed_everything 7 --wandb.project shop").ok()
    assert "no key" in outcome.out and "offline" in outcome.out
    assert modes == [None]

    run = read_wandb(FIRST)
    assert (run.project, run.exit_code) == ("shop", 0)
    assert run.config["seed_everything"] == 7
    assert run.config["versions"]["torch"] == torch.__version__
    assert {key: run.config[key] for key in stored_config(FIRST)} == stored_config(FIRST)
    assert run.values("val/loss") == list(logged(FIRST, "val/loss").values())
    assert run.values("train/loss") and min(run.values("train/samples_per_second")) > 0
    assert "test/seasonal/mae" in scores(FIRST)
    for key, value in scores(FIRST).items():
        assert run.values(key) == [value]
    (picture,) = run.values("test/picture.path")
    assert len(list(FIRST.glob(f"wandb/offline-run-*/files/{picture}"))) == 1


def test_a_resumed_run_keeps_its_id_and_two_runs_never_collide():
    assert td(FIT, sabotage("terminate", 2)).status
    td(f"{FIT} --ckpt_path last").ok()
    td(f"{FIT} --trainer.max_steps 1").ok()
    stopped, resumed, other = map(read_wandb, (FIRST, SECOND, THIRD))
    assert stopped.id == resumed.id != other.id
    assert (stopped.exit_code, resumed.exit_code) == (143, 0)
    assert len(resumed.values("val/loss")) == 2 and not other.values("val/loss")
    assert not resumed.artifacts


def test_online_uploads_the_model_and_resumes_the_same_run(monkeypatch):
    init = mock.MagicMock()
    init.return_value.id = "abc123"
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: True)
    td(f"{FIT} --trainer.max_steps 1").ok()
    assert init.call_args.kwargs["mode"] == "online"
    init.return_value.log_artifact.assert_called_once_with(
        str(FIRST / "model.safetensors"), name="model-abc123", type="model"
    )
    td(f"{FIT} --trainer.max_steps 2 --ckpt_path last --wandb.log_model false").ok()
    assert (init.call_args.kwargs["id"], init.call_args.kwargs["resume"]) == ("abc123", "allow")
    assert init.return_value.log_artifact.call_count == 1
    assert init.return_value.finish.call_count == 2


def test_asking_for_online_with_no_key_is_refused():
    outcome = td(f"{FIT} --wandb.mode online")
    assert outcome.status == 2 and "wandb login" in outcome.err


def test_the_sweep_file_runs_as_an_agent_would_run_it():
    sweep = yaml.safe_load(td("configs sweep").ok().out)
    trial = {
        name: choice["min"] if "min" in choice else choice["values"][0]
        for name, choice in sweep["parameters"].items()
    }
    program, *command, placeholder = sweep["command"]
    assert (program, placeholder) == ("td", "${args}")
    brief = "--trainer.max_epochs 1 --trainer.limit_train_batches 1 --trainer.limit_val_batches 1"
    td(f"{shlex.join(command)} {brief}", *(f"--{k}={v}" for k, v in trial.items())).ok()
    run = read_wandb(FIRST)
    assert run.values(sweep["metric"]["name"])
    assert run.config["model"]["init_args"]["lr"] == trial["model.lr"]
    backbone = run.config["model"]["init_args"]["backbone"]
    assert (backbone["kind"], backbone["d_model"]) == ("mamba_nd", trial["model.backbone.d_model"])
    assert not run.values("test/mae")
