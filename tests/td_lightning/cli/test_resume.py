"""Nothing lost: whatever stops a run, continuing it ends where an unbroken run does."""

import resource
import shutil
import signal
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.td_lightning.cli.support import (
    CELLS,
    FIRST,
    SECOND,
    assert_same_weights,
    checkpoint,
    contents,
    logged,
    sabotage,
    td,
    td_process,
    write_project,
    write_sales,
)

FIT = "fit --config sales.yaml"
NOISY = f"{FIT} --model.backbone.dropout 0.3"
full = pytest.mark.full


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The unbroken run with dropout, for given further flags."""
    runs = {}

    def run(flags=""):
        if flags not in runs:
            folder = tmp_path_factory.mktemp("unbroken")
            write_project(folder)
            with chdir(folder):
                td(f"{NOISY} {flags}").ok()
            runs[flags] = folder / FIRST
        return runs[flags]

    return run


BATCH, VALIDATION = "on_train_batch_start", "on_validation_batch_start"


@pytest.mark.parametrize(
    ("flags", "hook", "step", "saved_at"),
    [
        ("", BATCH, 6, 7),  # In the second epoch, whose order is not the first's.
        ("", VALIDATION, 5, 5),
        ("", "on_train_epoch_end", 5, 5),
        ("--trainer.max_steps 9 --trainer.accumulate_grad_batches 2", BATCH, 3, 4),
        pytest.param("", BATCH, 0, 1, marks=full),
        pytest.param("", BATCH, 4, 5, marks=full),
        pytest.param("", BATCH, 9, 10, marks=full),
        pytest.param("", "on_train_epoch_end", 10, 10, marks=full),
        pytest.param("--trainer.max_steps 9", "on_train_epoch_end", 5, 5, marks=full),
        pytest.param("--trainer.max_steps 9", VALIDATION, 5, 5, marks=full),
        pytest.param("--trainer.val_check_interval 2", BATCH, 1, 2, marks=full),
        pytest.param("--trainer.val_check_interval 2", VALIDATION, 7, 7, marks=full),
        pytest.param("--trainer.check_val_every_n_epoch 2", BATCH, 4, 5, marks=full),
        pytest.param("--trainer.limit_train_batches 3", BATCH, 3, 4, marks=full),
        pytest.param("--trainer.limit_val_batches 0", BATCH, 4, 5, marks=full),
        pytest.param("--data.num_workers 1", BATCH, 6, 7, marks=full),
    ],
)
def test_sigterm_saves_and_the_resumed_run_equals_an_unbroken_one(
    unbroken, flags, hook, step, saved_at
):
    handler = signal.getsignal(signal.SIGTERM)
    stopped = td(f"{NOISY} {flags}", sabotage("terminate", step, hook=hook))
    assert stopped.status == 128 + signal.SIGTERM
    assert f"SIGTERM after step {saved_at}." in stopped.err
    assert checkpoint(FIRST)["global_step"] == saved_at
    assert signal.getsignal(signal.SIGTERM) == handler

    before = contents(FIRST)
    td(f"{NOISY} {flags} --ckpt_path last").ok()
    assert contents(FIRST) == before
    assert_same_weights(SECOND, unbroken(flags))
    assert_same_weights(SECOND, unbroken(flags), "best")
    validated = [logged(run, "val/loss") for run in (FIRST, SECOND)]
    assert validated[0] | validated[1] == logged(unbroken(flags), "val/loss")
    assert not validated[0].keys() & validated[1].keys()


def test_a_run_survives_ctrl_c_then_a_crash_with_periodic_saves(unbroken):
    assert td(NOISY, sabotage("interrupt", 1)).status == 128 + signal.SIGINT
    assert td(f"{NOISY} --ckpt_path last --save_every_steps 4", sabotage("crash", 9)).status
    assert checkpoint(SECOND)["global_step"] == 8
    td(f"{NOISY} --ckpt_path last").ok()
    assert_same_weights("runs/version_2", unbroken())


@full
def test_ctrl_c_in_a_terminal_spares_the_workers_until_the_run_is_saved():
    # The step under way still needs more batches than the workers have read ahead.
    slow = f"{FIT} --data.num_workers 1 --data.batch_size 1 --trainer.accumulate_grad_batches 8"
    outcome = td_process(slow, sabotage("interrupt_group", 0))
    assert outcome.status == 128 + signal.SIGINT, outcome.err
    assert checkpoint(FIRST)["global_step"] == 1


def test_the_clock_saves_within_an_epoch():
    assert td(f"{FIT} --save_every_seconds 1e-9", sabotage("crash", 3)).status
    assert checkpoint(FIRST)["global_step"] == 3


def test_kill_9_in_the_middle_of_a_save_leaves_the_previous_checkpoint(unbroken):
    killed = td_process(f"{NOISY} --save_every_steps 1", sabotage("kill_while_saving", 2))
    assert killed.status == -signal.SIGKILL
    assert checkpoint(FIRST)["global_step"] == 2
    td(f"{NOISY} --ckpt_path last").ok()
    assert_same_weights(SECOND, unbroken())


@full
def test_a_crash_before_the_first_step_leaves_a_checkpoint_to_resume(unbroken):
    assert td(NOISY, sabotage("crash", 0)).status
    assert checkpoint(FIRST)["global_step"] == 0
    td(f"{NOISY} --ckpt_path last").ok()
    assert_same_weights(SECOND, unbroken())


def test_a_full_disk_keeps_the_previous_checkpoint():
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        outcome = td(f"{FIT} --save_every_steps 1", sabotage("fill_disk", 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert outcome.status == 1
    assert "Could not write" in outcome.err and "at step 3" in outcome.err
    assert checkpoint(FIRST)["global_step"] == 2
    assert [path.name for path in (FIRST / "checkpoints").iterdir()] == ["last.ckpt"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("poison_loss", "The training loss is not finite at step 3"),
        ("poison_gradient", "A weight is not finite at step 3"),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_before_it_is_saved(harm, message):
    outcome = td(f"{FIT} --save_every_steps 1", sabotage(harm, 2))
    assert outcome.status == 1
    assert message in outcome.err
    saved = checkpoint(FIRST)
    assert saved["global_step"] == 2
    assert all(value.isfinite().all() for value in saved["state_dict"].values())
    assert not (FIRST / "model.safetensors").exists()


def test_max_steps_ends_mid_epoch_with_last_as_best_and_more_steps_finish_that_epoch():
    # SGD has no schedule, whose length would differ between these runs.
    fit = f"{FIT} --optimizer SGD --optimizer.lr 0.05 --trainer.max_steps"
    assert "before any validation" in td(fit, 3).ok().out
    assert checkpoint(FIRST, "best")["global_step"] == checkpoint(FIRST)["global_step"] == 3
    assert checkpoint(FIRST)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.05
    td(fit, 7, "--ckpt_path=last").ok()
    td(fit, 7).ok()
    assert "would override" in td(fit, 9, "--ckpt_path=last", "--optimizer.lr=0.5").err
    assert_same_weights(SECOND, "runs/version_2")


def test_last_follows_training_and_best_the_validation_loss_until_patience_runs_out():
    # With no learning, only the first validation is an improvement.
    still = f"{FIT} --optimizer SGD --optimizer.lr 0 --trainer.max_epochs 9 --ckpt_path last"
    outcome = td(f"{still} --patience 1").ok()
    assert "starts afresh" in outcome.out and "Stopped early" in outcome.out
    assert checkpoint(FIRST, "best")["global_step"] == 5
    assert checkpoint(FIRST)["global_step"] == 10

    assert "already ended" in td(f"{still} --patience 1").ok().out
    assert checkpoint(SECOND)["global_step"] == 10
    td(f"{still} --patience 2").ok()
    assert checkpoint("runs/version_2")["global_step"] == 15
    assert checkpoint("runs/version_2", "best")["global_step"] == 5


def test_a_flag_wins_over_the_checkpoint_and_is_reported(trained):
    shutil.copytree(trained[0], FIRST)
    outcome = td("fit --ckpt_path last --trainer.max_epochs 3 --model.lr 1e-12").ok()
    assert "trainer.max_epochs was 2, and is now 3" in outcome.out
    assert "and is now 1e-12" in outcome.out
    before, after = checkpoint(FIRST), checkpoint(SECOND)
    assert after["global_step"] == 15
    torch.testing.assert_close(after["state_dict"], before["state_dict"], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "flag",
    [
        "--model.backbone.d_model 16",
        "--trainer.max_epochs 1",
        "--data.scaling none",
        "--data.season 2",
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused_by_name(trained, flag):
    outcome = td(f"{FIT} {flag} --ckpt_path", trained[0] / "checkpoints/last.ckpt")
    assert outcome.status == 2 and flag.split()[0].rpartition(".")[2] in outcome.err
    assert not Path("runs").exists()


@pytest.mark.parametrize("change", ["rows", pytest.param("--model.loss.kind mse", marks=full)])
def test_a_best_score_that_no_longer_compares_is_not_inherited(trained, change):
    if change == "rows":
        table = pd.read_csv("sales.csv")
        table.assign(units=table["units"] ** 2).to_csv("sales.csv", index=False)
    # At this rate the new loss is far above the earlier best.
    worse = f"{FIT} --trainer.max_epochs 3 --model.lr 5 {change.removeprefix('rows')} --ckpt_path"
    assert "chosen afresh" in td(worse, trained[0] / "checkpoints/last.ckpt").ok().out
    assert checkpoint(FIRST, "best")["global_step"] == 15


def test_new_data_is_aligned_by_label_or_refused_by_name(trained):
    predict = ("predict --config sales.yaml --ckpt_path", trained[0] / "checkpoints/best.ckpt")
    write_sales("sales.csv", CELLS[::-1])
    td(*predict).ok()
    expected = pd.read_csv(trained[0] / "forecast.csv")
    pd.testing.assert_frame_equal(pd.read_csv(FIRST / "forecast.csv"), expected)

    write_sales("sales.csv", [*CELLS, ("east", "tea")])
    outcome = td(*predict, "--data.new_cells", "error")
    assert outcome.status == 2 and "east" in outcome.err
    outcome = td(*predict, "--output", "kept.csv").ok()
    assert (outcome.out + outcome.err).count("'east'") == 1
    kept = pd.read_csv("kept.csv")
    assert set(zip(kept["store"], kept["product"], strict=True)) == {*CELLS, ("east", "tea")}
    assert kept.query("store == 'east'")["units"].between(20, 32).all()


def test_best_never_means_a_stopped_run_unless_its_path_is_given():
    td("fit --config sales.yaml --trainer.max_epochs 1").ok()
    stop = sabotage("terminate", 1, hook="on_train_epoch_start")
    assert td("fit --config sales.yaml", stop).status == 143
    for line in ("predict --ckpt_path best", "test --config runs/version_1/config.yaml"):
        outcome = td(line)
        assert outcome.status == 2 and "version_1 was stopped or is still running" in outcome.err
    td("predict --ckpt_path runs/version_1/checkpoints/best.ckpt").ok()
    td("fit --config sales.yaml --ckpt_path runs/version_1/checkpoints/last.ckpt").ok()
    td("predict --ckpt_path best").ok()
