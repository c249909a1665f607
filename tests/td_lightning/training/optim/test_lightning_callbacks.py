"""Each of Lightning's callbacks, tuners, loggers and profilers works, or is refused."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as theirs
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.tuner import Tuner
from torch.testing import assert_close

from td_lightning import Classifier, Run
from tests.td_lightning.tasks.small import DATA, GRU, fitted, trainer

REFUSED = [
    (lambda: theirs.StochasticWeightAveraging(0.01), "never validated"),
    (theirs.BackboneFinetuning, "model.freeze"),
    (lambda: theirs.ModelPruning("l1_unstructured"), "Prune the trained model"),
    (theirs.LearningRateFinder, "Tuner with a plain Trainer"),
    (theirs.SpikeDetection, "cannot load a checkpoint"),
    (theirs.BatchSizeFinder, "Tuner with a plain Trainer"),
]


class Rates(Callback):
    """The rates that each step used, by group."""

    def __init__(self):
        self.used = []

    def on_before_optimizer_step(self, trainer, task, optimiser):
        self.used.append([group["lr"] for group in optimiser.param_groups])


class Writer(theirs.BasePredictionWriter):
    def write_on_batch_end(self, trainer, task, prediction, *_):
        self.index = prediction["index"]


def new_task(**options):
    torch.manual_seed(0)
    return Classifier(GRU, **options)


def run_of(**options):
    settings = {"max_epochs": 2, "accelerator": "cpu", "log_every_n_steps": 1}
    return Run(new_task(), DATA[Classifier](24), trainer=settings | options)


def test_every_callback_of_this_release_has_been_looked_at():
    tested = Path(__file__).read_text() + Path(__file__).with_name("test_averaging.py").read_text()
    bases = {"BaseFinetuning", "Callback", "Checkpoint", "ProgressBar"}
    assert not [name for name in set(theirs.__all__) - bases if name not in tested]


@pytest.mark.parametrize(("make", "reason"), REFUSED)
def test_a_refusal_gives_its_reason_and_leaves_no_run(make, reason):
    with pytest.raises(ValueError, match=reason):
        run_of(callbacks=[make()]).fit()
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("bar", "summary"),
    [
        (theirs.TQDMProgressBar, theirs.ModelSummary),
        pytest.param(theirs.RichProgressBar, theirs.RichModelSummary, marks=pytest.mark.full),
    ],
)
def test_those_that_watch_do_their_job_and_change_no_weight(bar, summary, capsys):
    timer, writer, epochs = theirs.Timer(), Writer(), []
    callbacks = [
        *(bar(), summary(), timer, writer),
        theirs.DeviceStatsMonitor(cpu_stats=False),  # Those of a CPU need psutil.
        theirs.EarlyStopping("val/loss"),
        theirs.LambdaCallback(on_train_epoch_end=lambda *_: epochs.append(1)),
        theirs.ModelCheckpoint(monitor="val/accuracy", mode="max"),
        theirs.ThroughputMonitor(lambda batch: len(batch["index"]), window_size=2),
    ]
    with run_of() as plain:
        plain.fit()
    with run_of(callbacks=callbacks, logger=CSVLogger("own")) as run:
        table = run.fit().predict()
    assert_close(run.final_task.state_dict(), plain.final_task.state_dict(), rtol=0, atol=0)
    assert len(epochs) == 2 and timer.time_elapsed() > 0
    assert writer.index.tolist() == list(table["sample"])
    assert len(list(run.folder.glob("checkpoints/extra/*.ckpt"))) == 1
    logged = pd.read_csv("own/lightning_logs/version_0/metrics.csv")
    assert {"train/loss", "val/loss", "train/samples"} < set(logged)
    assert "Epoch" in capsys.readouterr().out


def test_a_checkpoint_from_an_exception_opens():
    def fail(trainer, *_):
        raise KeyError

    callbacks = [theirs.OnExceptionCheckpoint("."), theirs.LambdaCallback(on_train_batch_end=fail)]
    with pytest.raises(KeyError):
        fitted(
            task := new_task(), DATA[Classifier](), callbacks=callbacks, enable_checkpointing=True
        )
    saved = Classifier.load_from_checkpoint("on_exception.ckpt")
    assert_close(saved.state_dict(), task.state_dict())


@pytest.mark.parametrize(
    ("interval", "every"), [("step", 1), pytest.param("epoch", 4, marks=pytest.mark.full)]
)
def test_the_monitor_logs_the_rate_of_each_step_under_that_step(interval, every):
    rates = Rates()
    with run_of(callbacks=[theirs.LearningRateMonitor(interval), rates]) as run:
        run.fit()
    logged = pd.read_csv(run.folder / "metrics.csv", index_col="step")["lr-AdamW/pg1"].dropna()
    used = dict(list(enumerate(first for first, *_ in rates.used))[::every])
    assert len(set(used.values())) > 1 and logged.to_dict() == pytest.approx(used)


@pytest.mark.full
def test_scheduled_accumulation_holds_in_a_resumed_epoch():
    def run(*callbacks):
        return run_of(callbacks=[theirs.GradientAccumulationScheduler({1: 2}), *callbacks])

    def save(trainer, task, outputs, batch, number):
        if (trainer.current_epoch, number) == (1, 1):
            trainer.checkpoint_callback.save(trainer, Path("a.ckpt"), validation_pending=True)

    with run(theirs.LambdaCallback(on_train_batch_end=save)) as whole:
        whole.fit()
    with run() as resumed:
        resumed.fit("a.ckpt")
    assert whole.trainer.global_step == resumed.trainer.global_step == 6
    assert_close(resumed.task.state_dict(), whole.task.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("as_callback", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_rate_that_is_found_trains_as_if_it_had_been_given(as_callback):
    task, data = new_task(), DATA[Classifier](32)
    finder = theirs.LearningRateFinder(num_training_steps=14)
    fitting = trainer(callbacks=[finder] * as_callback, limit_val_batches=0, max_epochs=5)
    if not as_callback:
        finder.optimal_lr = Tuner(fitting).lr_find(task, datamodule=data, num_training=14)
    fitting.fit(task, data)
    fitting.save_checkpoint("a.ckpt")
    found = finder.optimal_lr.suggestion()
    assert found == task.lr == torch.load("a.ckpt")["hyper_parameters"]["lr"] != 3e-3
    fitted(given := new_task(lr=found), DATA[Classifier](32), limit_val_batches=0, max_epochs=5)
    assert_close(task.state_dict(), given.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="Resume without it"):
        trainer(callbacks=[finder]).fit(new_task(), data, ckpt_path="a.ckpt")
    with pytest.raises(ValueError, match="after 3 of its 14 steps"):
        trainer(callbacks=[finder]).fit(new_task(), data)


def test_the_finder_tries_each_rate_with_the_shares_of_a_fit():
    class Recording(Classifier):
        def configure_optimizers(self):
            return self.optimisation.optimiser(self.model, ["readout.head.bias"])

        def on_before_optimizer_step(self, optimizer):
            used.append(sorted(group["lr"] for group in optimizer.param_groups))

    used, task = [], Recording(GRU)
    sweep = {"min_lr": 0.1, "num_training": 2, "early_stop_threshold": None}
    finder = Tuner(trainer(limit_val_batches=0)).lr_find(
        task, datamodule=DATA[Classifier](), **sweep
    )
    assert [rates[-1] for rates in used] == finder.results["lr"]
    assert all(rates[0] < rates[-1] for rates in used)


def test_a_change_to_hparams_takes_effect():
    task, rates = new_task(), Rates()
    task.hparams.lr, task.hparams.warmup_steps = 0.5, 2
    fitted(task, DATA[Classifier](), callbacks=[rates])
    assert [first for first, *_ in rates.used] == [0.25, 0.5]


def test_the_batch_size_that_is_found_is_used_and_stops_at_the_data(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of the time.
    task, data, fitting = new_task(), DATA[Classifier](8), trainer(limit_val_batches=0)
    found = Tuner(fitting).scale_batch_size(task, datamodule=data, init_val=32, steps_per_trial=1)
    fitting.fit(task, data)
    assert found == data.batch_size == 128 and fitting.global_step == 1
    fitted(given := new_task(), DATA[Classifier](128), limit_val_batches=0)
    assert_close(task.state_dict(), given.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind",
    [
        SimpleProfiler,
        *(pytest.param(k, marks=pytest.mark.full) for k in (AdvancedProfiler, PyTorchProfiler)),
    ],
)
def test_a_profiler_reports_into_the_run_folder(kind):
    with run_of(profiler=kind(filename="profile")) as run:
        run.fit().test()
    assert "Profile" in (run.folder / "fit-profile.txt").read_text()
    assert (run.folder / "test-profile.txt").is_file()
    assert list(Path("runs").iterdir()) == [run.folder]
