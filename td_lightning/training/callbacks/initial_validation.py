"""Validating a pretrained model before its first step, so that training has to beat it."""

import math

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from td_lightning.outputs.console import log
from td_lightning.training import MONITOR
from td_lightning.training.callbacks.checkpoints import Checkpoints, loss_to_beat
from td_lightning.training.callbacks.resume import Patience

FINE_TUNING_EPOCHS = 6


class FirstCheck(Callback):
    """For a task that says ``must_beat_its_start``. With no validation split, it is not trained.

    Args:
        has_length: Whether the user has said how long to train.
    """

    def __init__(self, checkpoints: Checkpoints | None, has_length: bool) -> None:
        self.checkpoints, self.has_length = checkpoints, has_length
        self._due = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fine_tunes = getattr(pl_module, "must_beat_its_start", False)
        if fine_tunes and not self.has_length:
            trainer.fit_loop.max_epochs = FINE_TUNING_EPOCHS
        self._due = fine_tunes and not trainer.ckpt_path
        if not self._due:
            return
        # Lightning's check before training, on the whole of the validation data.
        trainer.num_sanity_val_steps = math.inf
        if not trainer.datamodule.size("val"):  # type: ignore[attr-defined]
            trainer.fit_loop.epoch_loop.max_steps = 0
            log.info("There is no validation split to judge fine-tuning by, so none is done.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._due and trainer.sanity_checking):
            return
        scores = {name: float(score) for name, score in trainer.callback_metrics.items()}
        loss = scores[MONITOR]
        for logger in trainer.loggers:
            logger.log_metrics(scores, step=0)
        if self.checkpoints is not None:
            self.checkpoints.best_score = loss
        for stopper in trainer.early_stopping_callbacks:
            if isinstance(stopper, Patience):
                stopper.best_score = torch.tensor(loss_to_beat(loss))
        log.info(f"Before training: {MONITOR} {loss:.4f}")
