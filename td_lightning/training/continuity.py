"""What a resumed run needs, beyond weights and counters, to match an unbroken one."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from td_lightning import internals
from td_lightning.training.checkpoints import MONITOR


class StepSeeds(Callback):
    """Seeds torch before each batch from its place in the run.

    Dropout then differs between ranks, and repeats after a resume with no generator state stored.
    """

    def __init__(self) -> None:
        self.seed = torch.initial_seed()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        seed = hash((self.seed, trainer.global_rank, trainer.current_epoch, batch_idx)) % 2**63
        # torch.manual_seed visits every kind of device, which costs as much as a small step.
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).manual_seed(seed)
        internals.log_under_global_step(trainer)


class Patience(EarlyStopping):
    """Early stopping whose patience is the config's, and which stays stopped when resumed."""

    def __init__(self, patience: int) -> None:
        super().__init__(MONITOR, patience=patience, strict=False, check_on_train_epoch_end=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "patience": self.patience})

    def forget(self) -> None:
        """Start counting afresh, for a loss that does not compare with the stored one."""
        self.wait_count, self.best_score = 0, torch.tensor(torch.inf)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.wait_count >= self.patience:
            trainer.should_stop = True
