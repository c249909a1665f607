"""The part of the ``Forecaster`` that starts from pretrained weights, and blends in ridge."""

from pathlib import Path
from typing import cast

import torch
from torch import nn

from data_modules import SeriesDataModule
from data_modules.baselines.ridge import Ridge
from data_modules.batching.spec import DataSpec
from td_core.heads.seasonal.readout import FoldReadout
from td_core.pipeline.resizing import BLOCK_CELLS
from td_lightning.evaluation.masking import masked_sum, observed
from td_lightning.factory.design import Design
from td_lightning.factory.pretrained import folding_design, is_folding, serving_for
from td_lightning.factory.weights import read_weights
from td_lightning.outputs.console import say
from td_lightning.tasks.series import SeriesTask
from td_lightning.training.callbacks.checkpoints import (
    amend_checkpoint,
    loss_to_beat,
    read_checkpoint,
)

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


class PretrainedStart(SeriesTask):
    """For the built-in forecaster, and for any that ``Pretrainer`` made."""

    def _design_for(self, source: nn.Module | None, data: SeriesDataModule) -> Design:
        if data.serving.caps is not None:  # It has served another model.
            data.align_to(data.signature(), DataSpec())
        if not is_folding(source):
            return self.design(data)
        block_cells = self._asked["features"].get("block_cells", BLOCK_CELLS)
        data.align_to(data.signature(), serving_for(data, block_cells))
        return folding_design(self.design(data), data)

    @property
    def needs_no_fit(self) -> bool:
        """Whether ``weights`` is the built-in forecaster, or one pretrained like it."""
        return self._weights is not None and is_folding(read_weights(self._weights))

    @property
    def is_pretrained(self) -> bool:
        """Whether the model started as such a forecaster."""
        return is_folding(self.model) and bool(self._record["kept"])

    @property
    def ridge_share(self) -> float:
        """How much of the ridge baseline the model blends in."""
        return float(getattr(self.model.readout, "share", 0.0))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW. Pretrained weights learn more slowly than those that are new."""
        gently = self._record["kept"] if self.is_pretrained else ()
        return self.optimisation.optimiser(self.model, gently)

    def on_fit_start(self) -> None:
        """Drop a blend, which further training outdates."""
        super().on_fit_start()
        if self.ridge_share:
            cast(FoldReadout, self.model.readout).share.zero_()

    def _blend(self, data: SeriesDataModule, checkpoint: Path | None, share: float | None) -> None:
        """Take in this ``share`` of ridge, or else as much as helps. Say what the model now is."""
        self._align(data)
        readout = cast(FoldReadout, self.model.readout)
        ridge = data.ridge() if share or (share is None and data.size("val")) else None
        # The lengths differ if the run was resumed on more or less data than it began with.
        if ridge is not None and len(ridge.matrix) == readout.linear_steps:
            readout.set_linear(ridge.matrix, share or self._best_share(data, ridge))
        if self.ridge_share and checkpoint is not None:
            amend_checkpoint(checkpoint, {"state_dict": self.state_dict()})
        steps = read_checkpoint(checkpoint)["global_step"] if checkpoint else self.global_step
        tuned = f"fine-tuned for {steps:,} steps" if steps else "with no fine-tuning"
        blend = f", blended with {self.ridge_share:.0%} of ridge" * bool(self.ridge_share)
        say(f"Chosen: {self.builtin_name or self._weights} {tuned}{blend}.")

    def _best_share(self, data: SeriesDataModule, ridge: Ridge) -> float:
        """The share with the lowest validation loss, or 0 unless that is clearly lower."""
        totals = [0.0] * len(SHARES)
        with self._evaluating(), torch.no_grad():
            for items in data.validation_items().split(data.batch_size):
                batch = {key: x.to(self.device) for key, x in data.items("val", items).items()}
                forecast, mask = self.answer(batch), observed(batch["targets"])
                shift = (ridge(batch["values"]) - self.point(forecast)).nan_to_num()
                shift = shift if shift.ndim == forecast.ndim else shift[..., None]
                for i, share in enumerate(SHARES):
                    losses = self.losses(forecast + share * shift, batch)
                    totals[i] += float(masked_sum(losses, mask))
        lowest = min(totals)
        return SHARES[totals.index(lowest)] if lowest < loss_to_beat(totals[0]) else 0.0
