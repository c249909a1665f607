"""Every use of a private name of Lightning, jsonargparse or torch. A release may move any."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from importlib import import_module
from subprocess import Popen
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import (
    _MultiProcessingLauncher,
    _SubprocessScriptLauncher,
)
from lightning.pytorch.tuner.lr_finder import _ExponentialLR, _LinearLR
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel

# Without the wrapper that inspects the whole call stack, which takes longer than most loads.
load_from_checkpoint: Any = vars(LightningModule)["load_from_checkpoint"].method


def trainer_of(task: LightningModule) -> Trainer | None:
    """The task's trainer. The public property raises when there is none."""
    return task._trainer


def is_accumulating(trainer: Trainer) -> bool:
    """Whether gradients are waiting for an optimiser step."""
    return trainer.fit_loop._should_accumulate()


def rate_being_tried(trainer: Trainer) -> float | None:
    """The rate of this step of the learning rate finder, if that is running."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, _ExponentialLR | _LinearLR):
            return float(config.scheduler.get_last_lr()[0])
    return None


def log_under_global_step(trainer: Trainer) -> None:
    """Reset the step under which Lightning logs, which is one off after some resumes."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped += trainer.global_step - loop._batches_that_stepped


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep Lightning from handling SIGTERM: it starts a collective on one rank, and hangs."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # It would also ask rank 0 about signals before each batch, and wait for the device to answer.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def leave_batches_in_place(strategy: Any) -> None:
    """Build DDP with no ``device_ids``, given which it moves all of a batch to the GPU.

    The host would then wait to read what it had kept. Lightning would also build it on a side
    stream, about which torch warns.
    """
    if getattr(type(strategy), "_setup_model", None) is DDPStrategy._setup_model:
        strategy._setup_model = partial(DistributedDataParallel, **strategy._ddp_kwargs)


def wait_for_windows_process(pid: int) -> None:
    """Return once it has ended."""
    winapi = import_module("_winapi")
    winapi.WaitForSingleObject(winapi.OpenProcess(winapi.SYNCHRONIZE, False, pid), winapi.INFINITE)


def spawns_ranks(trainer: Trainer) -> bool:
    """Whether the strategy spawns or forks new processes for each stage."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def take_child_processes(launcher: object) -> list[Popen[Any]]:
    """The ranks that Lightning started. It stops watching them, and so kills none on an error."""
    if not isinstance(launcher, _SubprocessScriptLauncher):
        return []
    children = list(launcher.procs)
    launcher.procs.clear()
    return children


def timeout_of(strategy: Any) -> timedelta:
    """How long the ranks of ``strategy`` wait for each other."""
    return getattr(strategy, "_timeout", None) or default_pg_timeout


def set_timeout(strategy: Any, timeout: timedelta) -> None:
    """Set that time. Lightning takes it only from those who build the strategy themselves."""
    strategy._timeout = timeout


def parse_incomplete(parser: Any, arguments: Sequence[str]) -> Any:
    """Parse the start of a command line, which may still lack required keys."""
    return parser.parse_args(arguments, _skip_validation=True)


def flag_names(parser: Any) -> list[str]:
    """The dotted keys that ``parser`` accepts."""
    return [action.dest for action in parser._actions]
