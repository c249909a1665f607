"""Whole fits on the meta device, which stands in for a GPU: each wait for it is counted."""

import math
import signal
import threading
from collections import defaultdict
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from data_modules.batching.loaders import read_ahead
from td_core.compose import indices
from td_lightning import Forecaster, Imputer, Run
from td_lightning.training.callbacks import watchdog
from td_lightning.training.stopping import Stopped, Terminated
from tests.td_lightning.tasks.small import DATA

aten = torch.ops.aten
TCN = {"kind": "tcn", "d_model": 4, "n_layers": 1}


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


class Waits(TorchDispatchMode):
    """Notes each op at which the host would wait. What is read from the device is zero."""

    def __init__(self):
        super().__init__()
        self.step, self.by_step, self.as_read = 0, defaultdict(list), lambda values: values

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        there, target = any(t.is_meta for t in tensors), kwargs.get("device")
        if op is aten._local_scalar_dense.default and there:
            self.by_step[self.step].append(op)
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is aten._to_copy.default and target is not None and there != (target.type == "meta"):
            if there or not kwargs.get("non_blocking"):
                self.by_step[self.step].append(op)
            if there:
                return self.as_read(torch.zeros(args[0].shape, dtype=args[0].dtype))
        elif "barrier" in str(op) or (there and any(t.is_cpu and t.ndim for t in tensors)):
            self.by_step[self.step].append(op)
        return op(*args, **kwargs)


class Steps(Callback):
    """Tells ``waits`` the step. Its batch's transfer counts as the step before."""

    def __init__(self, waits, act):
        self.waits, self.act = waits, act

    def on_train_batch_start(self, trainer, task, *_):
        self.waits.step = trainer.global_step + 1
        self.act(task)

    def on_train_epoch_end(self, *_):
        self.waits.step = math.inf


def waiting_steps(task, data, tmp_path, ranks=1, act=lambda task: None, waits=None, **options):
    """Those of steps 3 to 5 in which the host waits. The first two set things up."""
    waits, strategy = waits or Waits(), SingleDeviceStrategy("meta")
    strategy.world_size = ranks
    trainer = {
        "accelerator": AnyDevice(),
        "strategy": strategy,
        "default_root_dir": tmp_path,
        "callbacks": [Steps(waits, act)],
        "enable_checkpointing": False,
        "max_steps": 5,
        "limit_val_batches": 0,
        "log_every_n_steps": 4,
    }
    with waits:
        Run(task, data, trainer=trainer | options).fit()
    return {step: ops for step, ops in waits.by_step.items() if 3 <= step <= 5}


@pytest.fixture(autouse=True)
def meta_as_a_gpu(monkeypatch):
    monkeypatch.setattr(indices, "_placed", torch.Tensor.to)
    monkeypatch.setattr(torch, "get_device_module", lambda device: mock.Mock())
    monkeypatch.setattr(Run, "_export", lambda self: None)
    monkeypatch.setattr(watchdog, "_SECONDS_APART", 1e5)


@pytest.fixture
def two_ranks(monkeypatch):
    """A group whose collectives do nothing, so that this rank's numbers stand for all."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)

    def largest(trainer, *values):
        torch.empty(1, device="meta").tolist()
        return list(values)

    monkeypatch.setattr(watchdog, "_largest", largest)
    yield 2
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in (Forecaster, Imputer) else pytest.param(kind, marks=pytest.mark.full)
        for kind in DATA
    ],
)
def test_a_task_waits_only_when_it_logs(kind, tmp_path):
    assert list(waiting_steps(kind(TCN), DATA[kind](2), tmp_path)) == [4]


def test_so_does_the_builtin_forecaster(tmp_path, monkeypatch):
    monkeypatch.setattr(Forecaster, "must_beat_its_start", False)  # That takes real scores.
    task = Forecaster(weights="builtin", quantiles=[0.2, 0.5, 0.9])
    assert list(waiting_steps(task, DATA[Forecaster](2), tmp_path)) == [4]


def test_so_do_ranks_that_accumulate_blocks(tmp_path, two_ranks):
    task, data = Forecaster(TCN, features={"block_cells": 2}), DATA[Forecaster](2)
    data.scaling_choice = "cell"  # Each block then takes its rows of the stored scale.
    assert list(waiting_steps(task, data, tmp_path, two_ranks, accumulate_grad_batches=2)) == [4]


def test_slow_ranks_still_notice_a_signal_at_once(tmp_path, two_ranks, monkeypatch):
    def terminate(task):
        if task.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

    for apart, step in ((1e5, 4), (0.0, 3)):
        monkeypatch.setattr(watchdog, "_SECONDS_APART", apart)
        with pytest.raises(Terminated, match=f"after step {step}"):
            waiting_steps(Forecaster(TCN), DATA[Forecaster](2), tmp_path, two_ranks, terminate)


@pytest.mark.parametrize("steps", [3, pytest.param(5, marks=pytest.mark.full)])
def test_a_bad_loss_that_is_read_late_is_named_by_its_own_step(tmp_path, steps):
    waits = Waits()
    # After step 1 the losses of steps 2 to 4 are read together, or those up to the run's end.
    waits.as_read = lambda x: x.index_fill(0, torch.tensor(1), math.nan) if x.shape in late else x
    late = [(min(steps, 4) - 1,)]
    with pytest.raises(Stopped, match="training loss is not finite at step 3"):
        waiting_steps(Forecaster(TCN), DATA[Forecaster](2), tmp_path, waits=waits, max_steps=steps)


@pytest.mark.parametrize(
    "wait",
    [
        lambda weight: float(weight.detach().sum()),
        lambda weight: torch.ones(2).to(weight.device),
        lambda weight: weight[torch.arange(2)],
    ],
)
def test_each_kind_of_wait_is_noticed(wait):
    weight = torch.empty(3, device="meta")
    with Waits() as waits:
        wait(weight)
    assert waits.by_step


def test_reading_ahead_keeps_the_order_and_passes_errors_on():
    threads, third_is_read = set(), threading.Event()

    def read(number):
        threads.add(threading.current_thread())
        if number == 2:
            third_is_read.set()
        return 12 // (4 - number)

    batches = read_ahead(read, range(6))
    assert next(batches) == 3 and third_is_read.wait(60)
    assert [next(batches) for _ in range(3)] == [4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    (thread,) = threads
    assert thread is not threading.current_thread() and not thread.is_alive()
    assert list(read_ahead(abs, range(5))) == list(range(5))
