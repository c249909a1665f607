import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from data_modules import SampleDataModule, SeriesDataModule
from data_modules.batching.loaders import Shards
from tests.data_modules.support import assert_same, joined, source_of, steps

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def series(batch_size=3, **options):
    """It has 13 training, 1 validation and 7 test windows."""
    return SeriesDataModule(
        source_of(steps(28)), 4, 2, (18, 2, 8), batch_size=batch_size, **options
    )


def order(loader):
    return [batch["index"].tolist() for batch in loader]


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = {"train": [], "val": [], "test": [], "predict": []}

    def training_step(self, batch):
        self.seen["train"].append(batch["index"].tolist())
        return self.weight**2

    def validation_step(self, batch):
        self.seen["val"].append(batch["index"].tolist())

    def test_step(self, batch):
        self.seen["test"].append(batch["index"].tolist())

    def predict_step(self, batch):
        self.seen["predict"].append(batch["index"].tolist())
        return batch["index"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(ckpt_path=None, callbacks=(), **options):
    model = Recorder()
    trainer = Trainer(
        callbacks=[*callbacks], enable_checkpointing=bool(callbacks), **QUIET, **options
    )
    trainer.fit(model, series(), ckpt_path=ckpt_path)
    return trainer, model.seen["train"]


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_ranks_share_out_each_global_batch(world_size):
    for n in range(1, 20):
        shuffled = torch.randperm(n)
        ranks = [Shards(n, 2, rank, world_size) for rank in range(world_size)]
        together = [torch.cat([r.part(shuffled, i) for r in ranks]) for i in range(len(ranks[-1]))]
        assert_same(together, shuffled.split(2 * world_size))


def test_the_order_follows_the_seed_and_the_epoch_and_draws_no_global_randomness(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    before, loader = torch.get_rng_state(), series().train_dataloader()
    first, second = order(loader), order(loader)
    assert first != second and first == order(series().train_dataloader())
    assert sorted(i for batch in second for i in batch) == list(range(13))
    assert torch.get_rng_state().equal(before)
    monkeypatch.setenv("PL_GLOBAL_SEED", "2")
    assert order(series().train_dataloader()) != first


@pytest.mark.parametrize("served", [0, 2, 5])
def test_state_dict_resumes_without_a_trainer(served):
    data, unbroken = series(), series().train_dataloader()
    want = [batch for _ in range(4) for batch in order(unbroken)][5 + served :]
    loader = data.train_dataloader()
    order(loader)
    list(zip(range(served), loader, strict=False))
    resumed = series()
    resumed.load_state_dict(data.state_dict())
    loader = resumed.train_dataloader()
    got = order(loader) + order(loader)
    assert len(got) > 5 and got == want[: len(got)]


def test_a_trainer_resumes_from_every_step_and_epoch_end(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    savers = [
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    ]
    _, unbroken = fit(callbacks=savers, max_epochs=3)
    assert unbroken[:5] != unbroken[5:10]
    monkeypatch.setenv("PL_GLOBAL_SEED", "4")
    for name, done in {
        "epoch=0": 5,
        "epoch=1": 10,
        **{f"step={n}": n for n in (1, 4, 5, 7)},
    }.items():
        assert fit(tmp_path / f"{name}.ckpt", max_epochs=3)[1] == unbroken[done:], name
    assert not [warning for warning in recwarn if "not resumable" in str(warning.message)]


def test_a_run_cut_short_by_max_steps_continues_its_epoch(tmp_path):
    trainer, start = fit(max_steps=7)
    trainer.save_checkpoint(tmp_path / "cut.ckpt")
    assert start + fit(tmp_path / "cut.ckpt", max_steps=14)[1] == fit(max_steps=14)[1]


def test_a_reused_data_module_follows_each_new_runs_seed(tmp_path, monkeypatch):
    data, seen = series(), []
    for seed in "1", "2":
        monkeypatch.setenv("PL_GLOBAL_SEED", seed)
        model, trainer = Recorder(), Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
        trainer.fit(model, data)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        trainer.test(model, data, ckpt_path=tmp_path / "last.ckpt")
        seen.append(model.seen["train"])
    assert seen[0] != seen[1] == fit(max_epochs=1)[1]


def test_overfit_batches_repeats_the_same_batches():
    _, seen = fit(overfit_batches=2, max_epochs=2)
    assert len(seen) == 4 and seen[:2] == seen[2:]


def test_a_filler_has_nothing_to_score():
    x = source_of(torch.randn(10, 2, 1))
    for data, key in [
        (series(), "targets"),
        (SeriesDataModule(x, 2, 0, (6, 2, 2)), "values"),
        (SampleDataModule(x, torch.arange(10) % 2), "targets"),
        (SampleDataModule(x, torch.randn(10, 2)), "targets"),
    ]:
        strategy = SimpleNamespace(distributed_sampler_kwargs={"rank": 1, "num_replicas": 2})
        data.trainer = SimpleNamespace(strategy=strategy, state=SimpleNamespace(fn=None))
        [filler] = data.val_dataloader()
        assert filler["index"].tolist() == [-1]
        assert filler[key].numel() and (filler[key].isnan() | (filler[key] == -1)).all()
        assert filler.keys() == data.batch("val", [0]).keys()


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs sigwaitinfo")
def test_a_worker_serves_the_same_batches_and_outlives_anothers_sigterm():
    before, others = torch.get_rng_state(), set(multiprocessing.active_children())
    batches = iter(series(1, num_workers=1).train_dataloader())
    first = next(batches)
    [worker] = set(multiprocessing.active_children()) - others
    subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)
    assert_same(joined([first, *batches]), joined(series(1).train_dataloader()))
    worker.join(60)
    assert worker.exitcode == 0 and torch.get_rng_state().equal(before)


class RankRecorder(Recorder):
    def teardown(self, stage):
        path = Path(self.trainer.default_root_dir, f"{stage.value}{self.global_rank}.json")
        path.write_text(json.dumps(self.seen))


def run_on_two_ranks(folder):
    options = {"devices": 2, "strategy": "ddp_fork", "max_epochs": 1, "default_root_dir": folder}
    for command in "fit", "test":
        trainer = Trainer(enable_checkpointing=False, **options, **QUIET)
        getattr(trainer, command)(RankRecorder(), datamodule=series())


@pytest.mark.full
def test_two_ranks_under_a_plain_trainer_pad_and_repeat_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    script = f"from {__name__} import *; run_on_two_ranks({str(tmp_path)!r})"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=600)

    def together(stage, split):
        ranks = [json.loads((tmp_path / f"{stage}{r}.json").read_text())[split] for r in (0, 1)]
        return [one + other for one, other in zip(*ranks, strict=True)]

    *full, last = order(series(6).train_dataloader())
    assert together("fit", "train") == [*full, [*last, -1]]
    assert together("fit", "val") == [[0, -1]]
    assert together("test", "test") == [[0, 1, 2, 3, 4, 5], [6, -1]]


def test_a_plain_trainer_predicts():
    trainer = Trainer(enable_checkpointing=False, **QUIET)
    assert_same(trainer.predict(Recorder(), series()), [torch.tensor([0])])
