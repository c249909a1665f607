"""The private names that we use still exist, and are used in one file only."""

from datetime import timedelta
from pathlib import Path

import pytest
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch.strategies import DDPStrategy

from td_lightning import Forecaster, internals
from tests.private_names import foreign_private_names
from tests.td_lightning.tasks.small import DATA, GRU, fitted, trainer

ROOT = Path(__file__).parents[2]


def test_each_private_name_still_does_its_job():
    assert callable(trainer().fit_loop.epoch_loop._broadcast_sigterm_tensor)
    task = Forecaster(GRU)
    assert internals.trainer_of(task) is None
    used = fitted(task, DATA[Forecaster](), accumulate_grad_batches=3, limit_train_batches=3)
    assert internals.trainer_of(task) is used and not internals.is_accumulating(used)

    used.fit_loop.epoch_loop._batches_that_stepped = 9
    internals.log_under_global_step(used)
    assert used.fit_loop.epoch_loop.on_save_checkpoint()["_batches_that_stepped"] == 1

    assert callable(type(used._signal_connector).register_signal_handlers)
    assert internals.spawns_ranks(trainer(devices=2, strategy="ddp_spawn"))
    launched = trainer(devices=2, strategy="ddp")
    launched.strategy.launcher.procs.append("a rank")
    assert not internals.spawns_ranks(launched)
    assert internals.take_child_processes(launched.strategy.launcher) == ["a rank"]
    assert not launched.strategy.launcher.procs

    given = DDPStrategy(timeout=timedelta(seconds=7))
    assert internals.timeout_of(given).seconds == 7
    internals.set_timeout(given, timedelta(seconds=9))
    assert internals.timeout_of(given).seconds == 9

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--a.b", required=True)
    assert "a.b" in internals.flag_names(parser)
    assert internals.parse_incomplete(parser, []).a.b is None
    with pytest.raises(ArgumentError):
        parser.parse_args([])


def test_no_other_file_uses_one():
    files = {*ROOT.glob("td_lightning/**/*.py"), *ROOT.glob("data_modules/**/*.py")}
    own = ROOT / "td_lightning/internals.py"
    assert {"_trainer", "_skip_validation", "_MultiProcessingLauncher"} < foreign_private_names(
        [own]
    )
    assert foreign_private_names(files - {own}) <= {
        "_asdict",
        "_base",
        "_exit",
        "_replace",
    }  # torch's and Python's
