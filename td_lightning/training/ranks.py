"""Several processes: how many the launcher started, and how they end together."""

import os
import threading
import time
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from torch import Tensor

from td_lightning.internals import take_child_processes

_FIRST_RANK = "TD_FIRST_RANK_PID"


def tie_to_first_rank() -> None:
    """Make the ranks that Lightning starts from this process end if it is killed.

    They would otherwise wait for it, holding their devices, until a timeout of half an hour.
    """
    if "LOCAL_RANK" not in os.environ:
        os.environ[_FIRST_RANK] = str(os.getpid())
    elif int(os.environ["LOCAL_RANK"]) and _FIRST_RANK in os.environ:
        parent = int(os.environ[_FIRST_RANK])
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def layout(devices: Any, num_nodes: int) -> dict[str, Any]:
    """The trainer's ``devices`` and ``num_nodes``, filled in from torchrun's or SLURM's."""
    if TorchElasticEnvironment.detect():
        total, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        total = int(os.environ["SLURM_NTASKS"])
        local = total // int(os.environ.get("SLURM_NNODES", 1))
    else:
        if num_nodes > 1 and "MASTER_ADDR" not in os.environ:
            raise ValueError(
                f"trainer.num_nodes is {num_nodes}, but nothing says where the other machines "
                "are. Start td on each with torchrun or srun."
            )
        return {"devices": devices, "num_nodes": num_nodes}
    return {
        "devices": local if total > 1 and str(devices) in ("auto", "1") else devices,
        "num_nodes": total // local if num_nodes == 1 else num_nodes,
    }


def gather_predictions(trainer: Trainer, batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """All ranks' predictions in the data's order, without fillers. Empty except on rank 0."""
    if trainer.world_size > 1:
        shards: list[Any] = [None] * trainer.world_size
        torch.distributed.gather_object(batches, shards if trainer.is_global_zero else None)
        batches = [batch for shard in shards if shard for batch in shard]
    if not trainer.is_global_zero:
        return {}
    index = torch.cat([batch["index"] for batch in batches])
    order = index.argsort(stable=True)[int((index < 0).sum()) :]
    return {key: torch.cat([batch[key] for batch in batches])[order] for key in batches[0]}


def leave_together(trainer: Trainer) -> None:
    """Wait for all ranks, so that no launcher kills one that is still closing its files."""
    children = take_child_processes(trainer)
    trainer.strategy.barrier()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for child in children:
        child.wait()


def abandon(trainer: Trainer) -> None:
    """End the ranks that this process started, which may be waiting for it."""
    for child in take_child_processes(trainer):
        child.kill()
        child.wait()
