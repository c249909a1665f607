"""The part of every task that drives the optimiser."""

from dataclasses import fields, replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from td_lightning.internals import leave_batches_in_place, rate_being_tried, trainer_of
from td_lightning.training.optim.accumulation import StepMean
from td_lightning.training.optim.averaging import Averaging
from td_lightning.training.optim.host_sync import may_read
from td_lightning.training.optim.lightning_callbacks import adapt_callbacks
from td_lightning.training.optim.optimiser import Optimisation, place_in_run
from td_lightning.training.optim.precision import keep_data_in_float32


class TrainingModule(LightningModule):
    """Follows our schedule, and weighs all targets alike, under any Lightning trainer."""

    def __init__(self, optimisation: Optimisation) -> None:
        super().__init__()
        self._optimisation = optimisation
        self._first_hparams: dict[str, Any] = {}
        self._step_mean = StepMean()
        self._idle_batches = 0  # in a row, at a learning rate of 0

    @property
    def optimisation(self) -> Optimisation:
        """As given, but for what has been changed in ``hparams`` since, as a tuner does."""
        now, first = self.hparams, self._first_hparams
        names = (field.name for field in fields(Optimisation) if field.name in now)
        return replace(self._optimisation, **{n: now[n] for n in names if now[n] != first.get(n)})

    @property
    def lr(self) -> float:
        """The peak learning rate. A new one takes effect at the next step, and is recorded."""
        return self.optimisation.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._optimisation = replace(self._optimisation, lr=float(rate))
        self.hparams["lr"] = float(rate)

    def configure_callbacks(self) -> list[Callback]:
        """Adapt the trainer's callbacks, before any of them is set up."""
        if trainer := trainer_of(self):
            adapt_callbacks(trainer)
        return []

    def setup(self, stage: str) -> None:
        """Keep the data, the losses and the scores in float32, whatever the weights' precision."""
        keep_data_in_float32(self.trainer)
        leave_batches_in_place(self.trainer.strategy)
        adapt_callbacks(self.trainer)  # A subclass may have brought its own.
        if isinstance(self.trainer.strategy, FSDPStrategy):
            rank_zero_warn(
                "Lightning's FSDPStrategy loses each parameter's weight decay, and rounds the data "
                "under mixed precision. Pass strategy=td_lightning.ShardedStrategy() instead."
            )

    def on_fit_start(self) -> None:
        """Forget any batches that an interrupted fit had accumulated."""
        self._step_mean = StepMean()

    def set_rate(self, batch_idx: int) -> None:
        """Follow the schedule, unless a scheduler is in charge."""
        trainer, optimisation = self.trainer, self.optimisation
        if rate := rate_being_tried(trainer):  # With each group's share and cap, as in a fit.
            if (steps := place_in_run(trainer, batch_idx)[1]) < trainer.max_steps:
                raise ValueError(
                    f"max_epochs would end the finder after {steps} of its {trainer.max_steps} "
                    "steps, with only the lowest rates tried. Raise it, or try fewer steps."
                )
            replace(optimisation, lr=rate).apply(trainer.optimizers[0], 1.0)
        elif not trainer.lr_scheduler_configs:
            factor = optimisation.factor(*place_in_run(trainer, batch_idx))
            optimisation.apply(trainer.optimizers[0], factor)

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        """Set the rate, and say so if it stays at 0."""
        trainer = self.trainer
        self.set_rate(batch_idx)
        learning = any(group["lr"] for group in trainer.optimizers[0].param_groups)
        self._idle_batches = 0 if learning else self._idle_batches + 1
        # A warm-up may well start with one step at 0.
        if self._idle_batches == trainer.accumulate_grad_batches + 1:
            rank_zero_warn(
                f"The learning rate is 0 at step {self.global_step}, so the weights do not change. "
                "Make lr_scheduler last as long as the run, or remove it."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store any average in a checkpoint of weights alone, which no callback is shown."""
        trainer: Any = trainer_of(self)
        for callback in trainer.callbacks if trainer and "callbacks" not in checkpoint else ():
            if isinstance(callback, Averaging):
                callback.on_save_checkpoint(trainer, self, checkpoint)

    def _mean_loss(self, total: Tensor, mask: Tensor) -> Tensor:
        """Log and return the loss, given this rank's sum, and how much each target counts."""
        loss, mean = self._step_mean.add(self.trainer, total, mask)
        self.log("train/loss", mean)
        if may_read(self.trainer, self.global_step + 1):  # prog_bar=True would read every loss.
            self.trainer.progress_bar_metrics["train/loss"] = float(mean)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Weigh accumulated batches by how many targets each had."""
        self._step_mean.correct(self.trainer, optimizer)
