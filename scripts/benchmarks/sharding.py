"""The bytes that a rank holds under ddp and fsdp, counted during a real fit on CPU ranks."""

import json
import os
import socket
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

import td_core
from data_modules import SeriesDataModule
from scripts.benchmarks.measuring import table
from td_core.data import TensorSource
from td_lightning import Forecaster, Run, ShardedStrategy
from td_lightning.training.distributed.fsdp import local

BACKBONE = {"kind": "mamba_nd", "d_model": 128, "n_layers": 12}
COLUMNS = ("weights", "gradients", "optimiser state", "gathered at most")


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Whole storages count, so padding and views of larger tensors do too."""
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class CountBytes(Callback):
    """Writes this rank's counts, as they are after the last backward pass."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(COLUMNS, 0)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        def look(*_: object) -> None:
            gathered = _bytes(w for w in pl_module.parameters() if not isinstance(w, DTensor))
            self.counts["gathered at most"] = max(self.counts["gathered at most"], gathered)

        if isinstance(trainer.strategy, ShardedStrategy):
            for branch in pl_module.model.backbone.stack.branches:
                branch.register_forward_pre_hook(look)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights, states = list(pl_module.parameters()), trainer.optimizers[0].state.values()
        self.counts["weights"] = _bytes(weights)
        self.counts["gradients"] = _bytes(w.grad for w in weights if w.grad is not None)
        self.counts["optimiser state"] = _bytes(t for state in states for t in state.values())
        file = Path(trainer.default_root_dir, f"{trainer.global_rank}.json")
        file.write_text(json.dumps(self.counts))


def _fit(rank: int, ranks: int, port: int, arguments: dict[str, Any]) -> None:
    """Two steps, as one of the processes that torchrun would start."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    meeting = {"TORCHELASTIC_RUN_ID": "a", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    source = TensorSource(torch.randn(60, 2, 1), td_core.Lattice((2,), time=True))
    data = SeriesDataModule(source, 4, 1, batch_size=1)
    brief = {"max_steps": 2, "limit_val_batches": 0, "enable_checkpointing": False}
    trainer = arguments | brief | {"accelerator": "cpu", "callbacks": [CountBytes()]}
    run = Run(Forecaster(BACKBONE), data, trainer=trainer)
    with redirect_stdout(StringIO()), td_core.use_backend("torch"), run:
        run.fit()


def fullest_rank(strategy: str, ranks: int) -> list[int]:
    """Each count's maximum over the ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as root:
        given = ranks, port, {"strategy": strategy, "default_root_dir": root}
        torch.multiprocessing.start_processes(_fit, given, ranks, start_method="fork")
        counts = [json.loads(file.read_text()) for file in Path(root).glob("*.json")]
    return [max(each[column] for each in counts) for column in COLUMNS]


def rows() -> Iterable[list[str]]:
    """DDP first, as the others' yardstick."""
    whole = 0
    for strategy, ranks in (("ddp", 2), ("fsdp", 2), ("fsdp", 4)):
        counts = fullest_rank(strategy, ranks)
        whole = whole or sum(counts)
        sizes = [f"{count / 1e6:.2f}" for count in counts]
        yield [strategy, str(ranks), *sizes, f"{sum(counts) / whole:.2f}"]


if __name__ == "__main__":
    table("MB on the fullest rank", ["strategy", "ranks", *COLUMNS, "all, of ddp's"], rows())
