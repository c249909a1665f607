"""Runs that an earlier release stored still test, predict and resume as they did then.

Each folder of ``stored/v1`` is a run of the config beside it, made by commit 01e56d9.
``after_a_third_epoch.safetensors`` holds the weights that this commit reached on resuming it.
"""

import pkgutil
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import td_core
from data_modules.reading.scaling import per_cell
from td_lightning.training.callbacks.progress import EpochLines
from tests.td_lightning.cli.support import checkpoint, scores, stored_config, td, write_project

STORED = Path(__file__).parents[1] / "stored" / "v1"
TASKS = ["forecaster", "imputer", "classifier"]


@pytest.fixture(autouse=True)
def copied(project):
    shutil.copytree(STORED, project, dirs_exist_ok=True)


def settings(task, config):
    """The flags for the user's own config, or for the run's, whose data has moved since."""
    if config == "the user's":
        return f"--config {task}.yaml"
    data = "--data.source.path sales.csv"
    if task == "classifier":
        data = "--data.source.path grids.npy --data.targets labels.npy"
    return f"--config {task}/version_0/config.yaml --trainer.default_root_dir {task} {data}"


@pytest.mark.parametrize("config", ["the user's", "the run's"])
@pytest.mark.parametrize("task", TASKS)
def test_it_scores_and_resumes_as_it_did(task, config):
    td(f"test {settings(task, config)} --ckpt_path best").ok()
    then, now = scores(f"{task}/version_0"), scores(f"{task}/version_1")
    assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-5)

    resumed = td(f"fit {settings(task, config)} --ckpt_path last --trainer.max_epochs 3").ok()
    torch.testing.assert_close(
        checkpoint(f"{task}/version_2")["state_dict"],
        load_file(f"{task}/version_0/after_a_third_epoch.safetensors"),
    )
    if task != "classifier":  # whose targets have moved, and so may be others
        assert "chosen afresh" not in resumed.out


@pytest.mark.parametrize("config", ["the user's", "the run's"])
@pytest.mark.parametrize(
    ("task", "table"), [("forecaster", "forecast.csv"), ("classifier", "predictions.csv")]
)
def test_it_predicts_as_it_did(task, table, config):
    td(f"predict {settings(task, config)} --ckpt_path best").ok()
    then, now = (pd.read_csv(f"{task}/version_{n}/{table}") for n in (0, 1))
    pd.testing.assert_frame_equal(now, then, rtol=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_its_model_file_holds_the_best_weights(task):
    model = td_core.load(f"{task}/version_0/model.safetensors")
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(checkpoint(f"{task}/version_0", "best")["state_dict"]))


def test_a_config_may_name_our_classes_and_functions_where_they_were():
    write_project(Path())
    td("fit --config sales.yaml --config", STORED.parent / "v2/moved_paths.yaml").ok()
    config = stored_config("runs/version_0")
    assert pkgutil.resolve_name(config["data"]["init_args"]["scaling"]) is per_cell
    assert pkgutil.resolve_name(config["trainer"]["callbacks"][0]["class_path"]) is EpochLines
