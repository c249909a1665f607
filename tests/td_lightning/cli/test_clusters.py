"""SLURM's and torchrun's environments, as their launchers set them."""

import os
import signal
from unittest import mock

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from td_lightning.training.distributed.launchers import layout
from td_lightning.training.resources import quota
from td_lightning.training.trainer import build_trainer
from tests.td_lightning.cli.support import BRIEF, FIRST, checkpoint, free_port, sabotage, td

FIT = f"fit --config sales.yaml {BRIEF}"


def sbatch(tasks, nodes):
    """What the batch script itself sees."""
    first = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), 0)
    return first | {"SLURM_JOB_NAME": "job", "SLURM_NTASKS": tasks, "SLURM_NNODES": nodes}


def srun(tasks, nodes, spread=None):
    spread = spread or f"{tasks // nodes}(x{nodes})"
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": spread}
    return sbatch(tasks, nodes) | step


@pytest.fixture
def enter():
    with mock.patch.dict(os.environ):
        yield lambda variables: os.environ.update({k: str(v) for k, v in variables.items()})


@pytest.mark.parametrize(
    ("environment", "devices", "expected"),
    [
        ({}, 2, (2, 1, [])),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}, "auto", (8, 2, [])),
        (srun(12, 3), 1, (4, 3, ["SLURMEnvironment"])),
        (srun(4, 2), [2, 3], ([2, 3], 2, ["SLURMEnvironment"])),
        (srun(1, 1), 4, (4, 1, ["LightningEnvironment"])),
        (sbatch(4, 1), "auto", ("auto", 1, ["LightningEnvironment"])),
        (sbatch(8, 2), 4, (4, 1, ["LightningEnvironment"])),
    ],
)
def test_the_layout_follows_the_launcher(enter, environment, devices, expected):
    enter(environment)
    given = {"devices": devices, "num_nodes": 1, "plugins": [], "accelerator": "cpu"}
    settings = given | layout(given)
    plugins = [type(plugin).__name__ for plugin in settings["plugins"]]
    assert (settings["devices"], settings["num_nodes"], plugins) == expected


def test_a_batch_script_with_no_srun_trains_and_says_what_it_leaves_idle(enter):
    enter(sbatch(4, 1))
    printed = td(FIT).ok().out
    assert "on 1 x cpu" in printed and "4 tasks, but srun did not start td" in printed


@pytest.mark.parametrize(
    ("environment", "flags", "advice"),
    [
        (sbatch(8, 2), "--config ddp", "srun td fit"),
        (sbatch(2, 2), "--trainer.num_nodes 2", "srun td fit"),
        (sbatch(8, 2), "--trainer.accelerator cuda --trainer.devices 8", "4 GPU(s)"),
        (srun(8, 2, "5,3"), "", "--ntasks-per-node=4"),
    ],
)
def test_ranks_that_nobody_would_start_are_refused(enter, monkeypatch, environment, flags, advice):
    enter(environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    outcome = td(f"{FIT} {flags} --rank_timeout 1")
    assert outcome.status == 2 and advice in outcome.err and "srun" in outcome.err
    assert not FIRST.exists()


def test_a_rank_that_never_arrives_is_given_up_after_the_timeout(enter):
    enter(srun(2, 1) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()})
    outcome = td(f"{FIT} --rank_timeout 1")
    assert outcome.status == 1
    assert "Rank 0 of 2 ends" in outcome.err and "within 1 s" in outcome.err


@pytest.mark.parametrize("job", ["job.sh", "interactive", "bash"])
def test_sruns_tasks_join_whatever_the_job_is_called(enter, job):
    enter(srun(4, 1) | {"SLURM_JOB_NAME": job, "SLURM_PROCID": 3, "SLURM_LOCALID": 3})
    with mock.patch.object(rank_zero_only, "rank"), mock.patch.object(quota, "share_among"):
        trainer = build_trainer({"accelerator": "cpu"}, [], [], None)
        trainer.strategy.set_world_ranks()
        assert (trainer.world_size, trainer.global_rank) == (4, 3)
        enter({"SLURM_PROCID": 0})
        trainer.strategy.set_world_ranks()


@pytest.mark.parametrize(("terminal", "devices"), [(os.devnull, None), ("none", 4)])
def test_the_one_shell_of_srun_pty_waits_for_no_other_task(enter, monkeypatch, terminal, devices):
    enter(srun(4, 1) | {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": 1})
    monkeypatch.setattr(os, "ctermid", lambda: terminal)
    assert layout({"devices": 1, "accelerator": "cpu"}).get("devices") == devices


def test_a_task_that_sees_only_its_own_gpu_is_told_what_to_ask_for(enter, monkeypatch):
    enter(srun(8, 1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="--gpus-per-node=8"):
        layout({"devices": "auto", "accelerator": "cuda"})


def test_sigusr1_saves_before_the_time_is_up():
    outcome = td(f"{FIT} --trainer.limit_train_batches 3", sabotage("warn_of_the_limit", 1))
    assert outcome.status == 128 + signal.SIGUSR1 and checkpoint(FIRST)["global_step"] == 2
