"""When a training step may make the host wait for the device."""

from typing import Any

from lightning.pytorch import Trainer

from td_lightning.internals import is_accumulating


def is_logged(trainer: Any, step: int) -> bool:
    """Whether this batch completes ``step``, counted from 1, and that step's loss is logged."""
    every = trainer.log_every_n_steps
    return bool(every) and step % every == 0 and not is_accumulating(trainer)


def may_read(trainer: Trainer, step: int) -> bool:
    """Whether to read this batch's results. Only a CPU has them ready at no cost."""
    return trainer.strategy.root_device.type == "cpu" or is_logged(trainer, step)
