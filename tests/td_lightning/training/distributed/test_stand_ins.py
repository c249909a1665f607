"""What needs NCCL, a second machine, a Mac or Windows, against stand-ins for those."""

import atexit
import os
import sys
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy

from td_lightning import internals
from td_lightning.training.distributed import ranks
from td_lightning.training.trainer import build_trainer, device_of


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_rank_that_fails_under_nccl_leaves_before_any_other_exit_handler(backend):
    group = {"is_initialized": lambda: True, "get_backend": lambda: backend}
    with (
        mock.patch.multiple(torch.distributed, **group),
        mock.patch.object(atexit, "register", side_effect=lambda last: last()),
        mock.patch.object(os, "_exit") as leave,
    ):
        ranks.abandon()
    assert leave.call_args_list == [mock.call(1)] * (backend == "nccl")


def test_ddp_on_a_gpu_is_not_asked_to_move_the_batch():
    strategy, model = (
        DDPStrategy(parallel_devices=[torch.device("cuda", 0)], bucket_cap_mb=5),
        object(),
    )
    with mock.patch.object(internals, "DistributedDataParallel") as ddp:
        internals.leave_batches_in_place(strategy)
    strategy._setup_model(model)
    ddp.assert_called_once_with(model, bucket_cap_mb=5)


def test_a_run_folder_that_another_machine_does_not_see_is_refused():
    strategy = mock.Mock(broadcast=str, reduce_boolean_decision=bool, _timeout=timedelta(0, 0.01))
    ranks.require_shared(mock.Mock(strategy=strategy, is_global_zero=True), Path())
    assert not list(Path().iterdir())
    with pytest.raises(ValueError, match="do not see the run folder"):
        ranks.require_shared(mock.Mock(strategy=strategy, is_global_zero=False), Path())


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA comes first")
def test_on_a_mac_the_default_is_the_cpu():
    with mock.patch.object(MPSAccelerator, "is_available", return_value=True):
        assert build_trainer({}, [], [], None).strategy.root_device == device_of({})
        assert device_of({"accelerator": "auto"}).type == "cpu"


def test_on_windows_ranks_start_by_our_name_and_wait_on_the_first_ones_handle(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", ModuleSpec("__main__", None))
    winapi = mock.Mock()
    with mock.patch.dict(os.environ), mock.patch.object(os, "_exit") as leave:
        os.environ.pop("LOCAL_RANK", None)
        ranks.tie_to_first_rank()
        assert sys.modules["__main__"].__spec__.name == "td_lightning"
        os.environ["LOCAL_RANK"] = "1"
        with (
            mock.patch.object(sys, "platform", "win32"),
            mock.patch.dict(sys.modules, _winapi=winapi),
        ):
            ranks._end_with(123)
    winapi.OpenProcess.assert_called_once_with(winapi.SYNCHRONIZE, False, 123)
    assert winapi.WaitForSingleObject.called and leave.called
