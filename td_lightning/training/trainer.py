"""Building a Lightning trainer with our defaults and callbacks."""

import copy
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from lightning.pytorch.plugins.io import CheckpointIO

from td_lightning import internals
from td_lightning.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpoints
from td_lightning.training.callbacks.progress import EpochLines
from td_lightning.training.callbacks.resume import Patience
from td_lightning.training.distributed import launchers, ranks
from td_lightning.training.distributed.fsdp import in_place_of_lightnings
from td_lightning.training.distributed.lattice_parallel import RanksPerLattice, splitting
from td_lightning.training.optim.lightning_callbacks import check_for_run
from td_lightning.training.resources import quota

MAX_EPOCHS = 20
TRAINER_DEFAULTS: dict[str, Any] = {
    "default_root_dir": "runs",
    "devices": 1,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
    # The data modules shard by themselves, without the padding that would skew scores.
    "use_distributed_sampler": False,
}


def build_trainer(
    arguments: Mapping[str, Any],
    first: Sequence[Callback],
    last: Sequence[Callback],
    patience: int | None,
    rank_timeout: float | None = None,
    ranks_per_lattice: RanksPerLattice | None = None,
) -> Trainer:
    """A trainer whose ranks each run the whole program, and which leaves signals to us.

    Args:
        arguments: The user's arguments of ``Trainer``, laid over ``TRAINER_DEFAULTS``.
        first: Our callbacks that run before the user's.
        last: Our callbacks that run after them.
        patience: For early stopping, unless the user has a callback for that.
        rank_timeout: The seconds for which ranks wait for each other, if not the strategy's own.
        ranks_per_lattice: How many ranks share each sample, if more than one does.
    """
    settings: dict[str, Any] = TRAINER_DEFAULTS | dict(arguments)
    own = launchers.listed(settings.get("callbacks"))
    check_for_run(own)
    callbacks = [*first, *own, *last]
    if patience and not any(isinstance(callback, EarlyStopping) for callback in own):
        callbacks.append(Patience(int(patience)))
    shows_progress = settings.get("enable_progress_bar") is not False
    if shows_progress and not any(isinstance(callback, ProgressBar) for callback in own):
        callbacks.append(EpochLines())
    plugins = launchers.listed(settings.get("plugins"))
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    if any(isinstance(callback, Checkpoints) for callback in callbacks):
        settings["enable_checkpointing"] = True
    if settings.get("logger") in (None, True):
        settings["logger"] = False  # The run adds its own, once there is a folder for them.
    if not has_length(settings):
        settings["max_epochs"] = MAX_EPOCHS
    # A copy, as a strategy object serves one trainer only.
    strategy = in_place_of_lightnings(copy.copy(settings.get("strategy", "auto")))
    if ranks_per_lattice not in (None, 1):
        strategy = splitting(strategy, ranks_per_lattice)
    settings["accelerator"] = accelerator_of(settings)
    settings.update(callbacks=callbacks, plugins=plugins, strategy=strategy)
    settings |= launchers.layout(settings)
    trainer = Trainer(**settings)
    if internals.spawns_ranks(trainer):
        raise ValueError(
            "td cannot use a strategy that spawns or forks its ranks for each stage. "
            "Set trainer.strategy to ddp."
        )
    if rank_timeout is not None:
        internals.set_timeout(trainer.strategy, timedelta(seconds=rank_timeout))
    internals.leave_signals_alone(trainer)
    quota.share_among(trainer.num_devices)
    ranks.remember(trainer)
    return trainer


def device_of(arguments: Mapping[str, Any]) -> torch.device:
    """The first device of the accelerator that the trainer's ``arguments`` name."""
    return Fabric(accelerator=accelerator_of(arguments), devices=1).device


def accelerator_of(arguments: Mapping[str, Any]) -> Any:
    """``auto`` is CUDA or the CPU. Apple's MPS has open reports of wrong gradients."""
    asked = arguments.get("accelerator") or "auto"
    return asked if asked != "auto" else "cuda" if CUDAAccelerator.is_available() else "cpu"


def has_length(arguments: Mapping[str, Any]) -> bool:
    """Whether the trainer's ``arguments`` say how long to train."""
    return arguments.get("max_epochs") is not None or arguments.get("max_steps", -1) != -1
