"""Real gloo processes on loopback. Each launch is slow, so each proves several things."""

import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

import td_core
from td_lightning.training.distributed import ranks
from tests.td_lightning.cli.support import (
    assert_same_weights,
    checkpoint,
    finished,
    free_port,
    logged,
    read_wandb,
    sabotage,
    scores,
    started,
    stored_config,
    td,
    td_process,
    write_samples,
)

FIT = "fit --config sales.yaml"
# Two ranks of 2 make the batches of `trained`. Of 17 windows, the last batch leaves rank 1 none.
HALVED = f"{FIT} --data.batch_size 2"
TWO = f"{HALVED} --trainer.devices 2 --trainer.strategy ddp"
AFTER = "--test_after_fit true --predict_after_fit true"
RUN = Path("runs/version_0")
ROUNDING = 2e-5
full = pytest.mark.full


def assert_same_run(reference):
    assert [path.name for path in Path("runs").iterdir()] == ["version_0"]
    assert_same_weights(RUN, reference, tolerance=ROUNDING)
    assert logged(RUN, "val/loss") == pytest.approx(logged(reference, "val/loss"), rel=ROUNDING)
    assert scores(RUN) == pytest.approx(scores(reference), rel=ROUNDING)
    assert scores(RUN)["test/windows"] == 7
    # There is one window to forecast from, so fewer than ranks.
    ours, theirs = (pd.read_csv(run / "forecast.csv") for run in (RUN, reference))
    pd.testing.assert_frame_equal(ours, theirs, rtol=ROUNDING)


COUNT_PARSES = """
import os, tempfile
from data_modules.sources.table import source

def counted(*arguments, read=source.read_files):
    tempfile.mkdtemp(prefix="parsed-", dir=".")
    return read(*arguments)

source.read_files = counted
os.mkdir(f"counting-{os.getpid()}")
"""


def test_two_ranks_equal_one_process_parse_once_and_only_rank_0_speaks_and_logs(trained):
    Path("count_parses.py").write_text(COUNT_PARSES)
    outcome = td_process(f"{TWO} {AFTER} --config wandb --import=count_parses.py").ok()
    assert_same_run(trained[0])
    assert [len(list(Path().glob(f"{name}-*"))) for name in ("counting", "parsed")] == [2, 1]
    assert "on 2 x cpu" in outcome.out
    assert outcome.out.count("test/mae") == outcome.out.count("Run folder") == 1
    assert outcome.err == ""
    assert read_wandb(RUN).values("val/loss") == list(logged(RUN, "val/loss").values())


@full
def test_two_torchrun_nodes_equal_one_process(trained):
    port = free_port()

    def node(rank):
        launcher = (
            f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank {rank} "
            f"--master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
        )
        return started(f"{HALVED} {AFTER} --config ddp", launcher=launcher.split())

    with node(0) as first, node(1) as second:
        assert "on 2 x cpu" in finished(first).ok().out
        assert finished(second).ok().out == ""
    assert_same_run(trained[0])
    # The stored config does not wait for a second machine.
    td("test --config", RUN / "config.yaml").ok()
    assert scores("runs/version_1") == pytest.approx(scores(RUN), rel=ROUNDING)


@full
def test_two_slurm_tasks_equal_one_process(trained):
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "1"}
    job |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def task(rank):
        env = {**job, "SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank)}
        return started(f"{HALVED} {AFTER} --config ddp", env=env)

    with task(0) as first, task(1) as second:
        finished(first).ok(), finished(second).ok()
    assert_same_run(trained[0])


@full  # The quick tests stop and resume two ranks in test_sharding.py.
@pytest.mark.parametrize(
    ("harm", "rank", "hook", "flags"),
    [
        ("terminate", 1, "on_train_batch_start", ""),
        ("terminate_group", 0, "on_train_batch_start", "--data.num_workers 1"),
        ("terminate", 0, "on_train_batch_start", ""),
        ("terminate", 1, "on_validation_batch_start", ""),
    ],
)
def test_sigterm_to_any_rank_saves_and_one_process_can_finish_the_run(
    trained, harm, rank, hook, flags
):
    stopped = td_process(f"{TWO} {flags}", sabotage(harm, 1, hook=hook, rank=rank))
    assert stopped.status == 128 + signal.SIGTERM, stopped.err
    assert stopped.err.count("\n") == 1 and "Stopped by SIGTERM" in stopped.err
    assert checkpoint(RUN)["global_step"] == (2 if "train" in hook else 5)
    td(f"{FIT} --ckpt_path last").ok()
    assert_same_weights("runs/version_1", trained[0], tolerance=ROUNDING)


@full
def test_two_ranks_resume_with_dropout_to_the_bit():
    noisy = f"{TWO} --model.backbone.dropout 0.3"
    td_process(noisy).ok()
    assert td_process(noisy, sabotage("terminate", 6, rank=1)).status
    td_process(f"{noisy} --ckpt_path last").ok()
    assert_same_weights("runs/version_2", RUN)


@full
@pytest.mark.parametrize(
    ("harm", "rank", "message"),
    [("poison_loss", 1, "not finite at step 3"), ("fill_disk", 0, "Could not write")],
)
def test_trouble_on_one_rank_stops_all_with_one_message(harm, rank, message):
    outcome = td_process(f"{TWO} --save_every_steps 1", sabotage(harm, 2, rank=rank))
    assert outcome.status == 1
    assert outcome.err.count("\n") == 1 and message in outcome.err
    assert checkpoint(RUN)["global_step"] == 2


KILLED_AT_LAUNCH = """
import os, signal
from lightning.pytorch.strategies import DDPStrategy

if "LOCAL_RANK" not in os.environ:
    DDPStrategy.setup_distributed = lambda self: signal.raise_signal(signal.SIGKILL)
"""


@full
def test_a_rank_does_not_wait_for_a_first_rank_that_was_killed():
    Path("die.py").write_text(KILLED_AT_LAUNCH)
    with started(TWO, "--import=die.py") as process:
        # The pipes close only once rank 1, which holds them too, has ended.
        outcome = finished(process)
    assert outcome.status == -signal.SIGKILL and "Rank 0 has died" in outcome.err


@full
def test_the_first_rank_does_not_wait_for_one_that_died_at_its_start():
    Path("die.py").write_text("import os\nif 'LOCAL_RANK' in os.environ: os._exit(3)")
    outcome = td_process(TWO, "--import=die.py")
    assert outcome.status and "[rank: 1]" in outcome.err and "code 3" in outcome.err


@full
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_others_give_up_on_a_rank_that_hangs(strategy):
    flags = f"--trainer.strategy {strategy} --save_every_steps 1 --rank_timeout 40"
    outcome = td_process(f"{TWO} {flags}", sabotage("hang", 2, rank=1))
    assert outcome.status == 1
    assert "did not answer within 40 s" in outcome.err and "Traceback" not in outcome.err
    assert checkpoint(RUN)["global_step"] == 2


@full
def test_a_batch_script_with_no_srun_trains_on_this_machines_devices(trained):
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "2"}
    job |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    assert "on 2 x cpu" in td_process(f"{TWO} {AFTER}", env=job).ok().out
    assert_same_run(trained[0])


@full
def test_a_classifier_on_two_ranks_equals_one_process():
    write_samples()
    fit = f"fit --config samples.yaml {AFTER} --data.batch_size"
    td(fit, 4).ok()
    td_process(fit, 2, "--trainer.devices=2").ok()
    other = Path("runs/version_1")
    assert_same_weights(other, RUN, tolerance=ROUNDING)
    assert scores(other) == pytest.approx(scores(RUN), rel=ROUNDING)
    ours, theirs = (pd.read_csv(run / "predictions.csv") for run in (other, RUN))
    pd.testing.assert_frame_equal(ours, theirs, rtol=ROUNDING)


@full
def test_a_mistake_is_reported_once():
    outcome = td_process(f"{TWO} --data.source.targets [unit]")
    assert outcome.status == 2
    assert outcome.err.count("error:") == 1 and "Traceback" not in outcome.err


@pytest.mark.full
def test_fewer_test_windows_than_ranks_score_as_in_one_process(trained):
    best = trained[0] / "checkpoints/best.ckpt"
    test = "test --config sales.yaml --data.split [32,14,2] --ckpt_path"
    td(test, best).ok()
    td_process(test, best, "--trainer.devices=2").ok()
    assert scores(RUN)["test/windows"] == 1
    assert scores("runs/version_1") == pytest.approx(scores(RUN), rel=ROUNDING)


@full
def test_a_table_of_many_batches_is_complete_and_in_order():
    impute = ["--model=td_lightning.Imputer", "--data.horizon=0"]
    windows = "--data.input_len 4 --predict_after_fit true --trainer.max_epochs 1"
    td(f"{FIT} {windows}", *impute).ok()
    td_process("predict --ckpt_path best --trainer.devices 2 --data.batch_size 5").ok()
    (table,) = (path for path in RUN.glob("*.csv") if path.name != "metrics.csv")
    gathered = pd.read_csv(Path("runs/version_1") / table.name)
    pd.testing.assert_frame_equal(gathered, pd.read_csv(table), rtol=ROUNDING)


def test_gathering_sorts_by_index_and_drops_fillers():
    class Alone:
        world_size, is_global_zero = 1, True

    batches = [
        {"index": torch.tensor(i), "y": torch.tensor(i) * 10} for i in ([2, 3], [-1], [0, 1])
    ]
    assert ranks.gather_predictions(Alone, batches)["y"].tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "mamba_nd" else pytest.param(kind, marks=full)
        for kind in td_core.registry.kinds()
    ],
)
def test_no_backbone_needs_find_unused_parameters(kind):
    # DDP refuses a parameter with no gradient at its second step, even with one rank.
    mixer = "--model.backbone.mixer gru" if kind.startswith("axial") else ""
    td(f"{FIT} --config ddp --trainer.max_steps 2 --model.backbone.kind {kind} {mixer}").ok()
    assert stored_config(RUN)["trainer"]["strategy"] == "ddp"
