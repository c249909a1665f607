"""The part of every task that drives the optimiser."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from td_lightning.training.optim.accumulation import StepMean
from td_lightning.training.optim.host_sync import may_read
from td_lightning.training.optim.optimiser import Optimisation, place_in_run
from td_lightning.training.optim.precision import keep_data_in_float32


class TrainingModule(LightningModule):
    """Follows our schedule, and weighs all targets alike, under any Lightning trainer."""

    def __init__(self, optimisation: Optimisation) -> None:
        super().__init__()
        self.optimisation = optimisation
        self._step_mean = StepMean()
        self._idle_batches = 0  # in a row, at a learning rate of 0

    def setup(self, stage: str) -> None:
        """Keep the data, the losses and the scores in float32, whatever the weights' precision."""
        keep_data_in_float32(self.trainer)
        if isinstance(self.trainer.strategy, FSDPStrategy):
            rank_zero_warn(
                "Lightning's FSDPStrategy loses each parameter's weight decay, and rounds the data "
                "under mixed precision. Pass strategy=td_lightning.ShardedStrategy() instead."
            )

    def on_fit_start(self) -> None:
        """Forget any batches that an interrupted fit had accumulated."""
        self._step_mean = StepMean()

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        """Follow the schedule, unless a scheduler, such as the rate finder's, is in charge."""
        trainer = self.trainer
        if not trainer.lr_scheduler_configs:
            factor = self.optimisation.factor(*place_in_run(trainer, batch_idx))
            self.optimisation.apply(trainer.optimizers[0], factor)
        learning = any(group["lr"] for group in trainer.optimizers[0].param_groups)
        self._idle_batches = 0 if learning else self._idle_batches + 1
        # A warm-up may well start with one step at 0.
        if self._idle_batches == trainer.accumulate_grad_batches + 1:
            rank_zero_warn(
                f"The learning rate is 0 at step {self.global_step}, so the weights do not change. "
                "Make lr_scheduler last as long as the run, or remove it."
            )

    def _mean_loss(self, total: Tensor, mask: Tensor) -> Tensor:
        """Log and return the loss, given this rank's sum over the targets in ``mask``."""
        loss, mean = self._step_mean.add(self.trainer, total, mask)
        self.log("train/loss", mean)
        if may_read(self.trainer, self.global_step + 1):  # prog_bar=True would read every loss.
            self.trainer.progress_bar_metrics["train/loss"] = float(mean)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Weigh accumulated batches by how many targets each had."""
        self._step_mean.correct(self.trainer, optimizer)
