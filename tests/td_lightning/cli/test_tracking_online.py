"""The real W&B client, against a small server of our own."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import wandb

from td_lightning.training.loggers import wandb as tracking
from tests.td_lightning.cli.support import (
    FIRST,
    SECOND,
    THIRD,
    checkpoint,
    logged,
    read_wandb,
    sabotage,
    td,
)
from tests.td_lightning.cli.wandb_server import serving

FIT = "fit --config sales.yaml --config wandb --wandb.log_model false --data.batch_size 32"
AGAIN = f"{FIT} --ckpt_path last --trainer.max_epochs"
# At this rate the loss only rises, so that the last is not the lowest.
WORSE = "--model.lr 1 --model.warmup_steps 0"


def point_at(port, monkeypatch):
    wandb.teardown()  # W&B reads the environment once.
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)


@pytest.fixture
def server(monkeypatch):
    with serving() as server:
        point_at(server.server_port, monkeypatch)
        yield server
        wandb.teardown()


def losses(*runs):
    return [loss for run in runs for loss in logged(run, "val/loss").values()]


def stored_id(run):
    return checkpoint(run)["callbacks"]["Session"]["wandb_id"]


def test_a_resumed_run_goes_on_with_its_lowest_loss_and_a_deleted_one_starts_anew(server):
    td(FIT).ok()
    assert td(f"{AGAIN} 4 {WORSE}").ok().err == ""
    ((name, run),) = server.runs.items()
    assert run.values("val/loss") == losses(FIRST, SECOND)
    # Sweep.best_run() has the server sort by this entry.
    assert run.summary["val/loss"] == min(losses(FIRST)) < min(losses(SECOND))

    server.deleted.add(name)
    del server.runs[name]
    warning = td(f"{AGAIN} 5").ok().err
    ((new, run),) = server.runs.items()
    assert f"could not continue the run {name}, so this one goes on as {new}" in warning
    assert run.values("val/loss") == losses(THIRD) and stored_id(THIRD) == new


def test_with_no_network_a_requeued_job_goes_on_offline_under_its_id(server, monkeypatch):
    td(f"{FIT} --wandb.mode offline").ok()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        init = wandb.init

        def impatient(*, settings, **options):
            if options["mode"] == "online":
                settings.init_timeout = 0.5
            return init(settings=settings, **options)

        monkeypatch.setattr(wandb, "init", impatient)
        outcome = td(f"{AGAIN} 3 --wandb.mode online").ok()
        wandb.teardown()
    assert "goes on offline" in outcome.err and "wandb sync" in outcome.out
    assert read_wandb(SECOND).id == read_wandb(FIRST).id == stored_id(SECOND)
    assert read_wandb(SECOND).values("val/loss") == losses(SECOND)


def test_the_parts_of_an_offline_run_sync_into_one(server):
    offline = f"{FIT} --wandb.mode offline --trainer.max_epochs 3 --ckpt_path last"
    assert td(offline, sabotage("terminate", 1)).status
    printed = td(offline).ok().out
    assert not server.runs and losses(FIRST) and losses(SECOND)
    last = printed.partition("wandb sync ")[2].splitlines()[0].split()
    for words in ([str(*Path(FIRST).glob("wandb/offline-run-*"))], last):
        subprocess.run([sys.executable, "-m", "wandb", "sync", *words], check=True, timeout=300)
    (run,) = server.runs.values()
    assert run.values("val/loss") == losses(FIRST, SECOND)
    assert run.summary["val/loss"] == min(losses(FIRST, SECOND))


def test_a_command_ends_though_the_server_is_lost(server, monkeypatch):
    monkeypatch.setattr(tracking, "_FINISH_SECONDS", 1.0)
    monkeypatch.setattr(tracking.Tracker, "add_data", lambda *_: setattr(server, "is_down", True))
    assert "Upload the rest later with: wandb sync" in td(FIT).ok().err


@pytest.mark.full
def test_in_a_sweep_a_refit_leaves_the_trial_its_loss(server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    td(f"{FIT} --refit true").ok()
    assert len(server.runs) == 2 and server.runs["trial"].values("val/loss") == losses(FIRST)
    assert server.runs["trial"].summary["val/loss"] == min(losses(FIRST))


def test_an_offline_runs_tables_lie_in_its_folder(server, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("home").absolute()))
    td(f"{FIT} --wandb.mode offline --test_after_fit true").ok()
    (table,) = read_wandb(FIRST).artifacts
    (path,) = (Path(entry.local_path) for entry in table.manifest.contents)
    assert path.is_file() and path.is_relative_to(FIRST.absolute())
