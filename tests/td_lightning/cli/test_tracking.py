"""W&B, as real offline runs read back from disk. Uploads go to a stand-in for wandb.init."""

import json
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
import wandb
import yaml
from lightning.pytorch.loggers import CSVLogger
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from td_lightning.cli.options import none_as_null
from tests.td_lightning.cli.support import (
    BRIEF,
    CELLS,
    FIRST,
    SECOND,
    THIRD,
    checkpoint,
    logged,
    read_wandb,
    sabotage,
    scores,
    stored_config,
    td,
    td_process,
    write_sales,
)

FIT = "fit --config sales.yaml --config wandb"
AFTER = "--test_after_fit true --predict_after_fit true"


@pytest.fixture(autouse=True)
def fresh_wandb():
    """W&B reads the environment once for each process."""
    yield
    wandb.teardown()


def test_with_no_key_a_run_is_offline_says_so_and_holds_everything():
    modes = []
    with mock.patch("td_lightning.training.loggers.wandb.Tracker.add_model") as add_model:
        # Seen from inside the run: offline must not have become the whole process's mode.
        add_model.side_effect = lambda path: modes.append(os.environ.get("WANDB_MODE"))
        outcome = td(f"{FIT} {AFTER} --seed_everything 7 --wandb.project shop").ok()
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

    def table(key):
        (path,) = FIRST.glob(f"wandb/offline-run-*/files/{run.values(f'{key}.path')[0]}")
        stored = json.loads(path.read_text())
        return pd.DataFrame(stored["data"], columns=stored["columns"])

    maes = table("test/scores").set_index("of")["mae"]
    assert list(maes.index) == ["model", "last_value", "seasonal", "ridge"]
    assert maes["seasonal"] == scores(FIRST)["test/seasonal/mae"]
    pd.testing.assert_frame_equal(table("forecast"), pd.read_csv(FIRST / "forecast.csv"))
    signature = run.config["data_signature"]
    assert (signature["axes"], signature["cells"]) == ({"store": 3, "product": 2}, 4)
    assert signature["items"] == {"train": 17, "val": 7, "test": 7}


def test_a_resumed_run_keeps_its_id_and_two_runs_never_collide():
    assert td(FIT, sabotage("terminate", 2)).status
    td(f"{FIT} --ckpt_path last").ok()
    write_sales("sales.csv", CELLS[:3])
    td(f"{FIT} --trainer.max_steps 1 --predict_after_fit true --wandb.log_predictions false").ok()
    stopped, resumed, other = map(read_wandb, (FIRST, SECOND, THIRD))
    assert stopped.id == resumed.id != other.id
    assert (stopped.exit_code, resumed.exit_code) == (143, 0)
    assert len(resumed.values("val/loss")) == 2 and not other.values("val/loss")
    assert not resumed.artifacts and not other.artifacts
    digests = [run.config["data_signature"]["digest"] for run in (stopped, resumed, other)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.skipif(sys.platform != "linux", reason="finds its children in /proc")
def test_a_scheduler_that_also_ends_the_wandb_service_costs_no_checkpoint():
    # In an epoch's last batch, logging comes before the save.
    outcome = td_process(f"{FIT} --trainer.log_every_n_steps 1", sabotage("terminate_job", 4))
    assert outcome.status == 143 and "Traceback" not in outcome.err, outcome.err
    assert checkpoint(FIRST)["global_step"] == 5


class Broken(CSVLogger):
    def log_metrics(self, metrics, step=None):
        raise ConnectionResetError("gone")

    def finalize(self, status):
        raise ConnectionResetError("gone")


def test_a_logger_that_fails_is_named_once_and_ends_nothing():
    logger = {"class_path": f"{__name__}.Broken", "init_args": {"save_dir": "own"}}
    outcome = td(f"fit --config sales.yaml {AFTER} --trainer.logger", json.dumps(logger)).ok()
    assert outcome.err.count("Broken failed") == 1 and "gone" in outcome.err
    assert len(logged(FIRST, "val/loss")) == 2 and scores(FIRST)


def test_a_fit_on_a_table_imports_neither_wandb_nor_datasets():
    Path("spy.py").write_text("import atexit, sys\natexit.register(lambda: print(*sys.modules))")
    printed = td_process(f"fit --config sales.yaml {BRIEF} {AFTER} --import=spy.py").ok().out
    imported = set(printed.splitlines()[-1].split())
    assert "duckdb" in imported and not imported & {"wandb", "datasets"}


def test_online_uploads_the_model_and_resumes_the_same_run(monkeypatch):
    init = mock.MagicMock()
    init.return_value.id, init.return_value.settings.mode = "abc123", "online"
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
    trial |= {"patience": None, "model.backbone.memory": None, "model.features": {"minimum": None}}
    flags = create_sweep_command_args({"args": {k: {"value": v} for k, v in trial.items()}})
    td(f"{shlex.join(command)} {BRIEF}", *flags["args"]).ok()
    run = read_wandb(FIRST)
    assert run.config["patience"] is run.config["model"]["init_args"]["features"]["minimum"] is None
    assert run.values(sweep["metric"]["name"])
    assert run.config["model"]["init_args"]["lr"] == trial["model.lr"]
    backbone = run.config["model"]["init_args"]["backbone"]
    assert (backbone["kind"], backbone["d_model"]) == ("mamba_nd", trial["model.backbone.d_model"])
    assert not run.values("test/mae")


@pytest.mark.parametrize("word", ["None", "--a=Nones", "--a=[None, b]", "--a='None'", "a=None"])
def test_only_pythons_own_none_is_null(word):
    assert none_as_null(word) == word
