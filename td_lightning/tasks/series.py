"""What the tasks on series share: each series' own scale, blocks, and training for new series."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.batching.histories import history_of
from data_modules.batching.spec import DataSpec
from td_core.heads.encoders import LinearEncoder
from td_core.lattice.matching import find_cells
from td_core.pipeline.model import Model
from td_core.transforms.channels import whole_history
from td_core.transforms.scalers import History, nonzero
from td_lightning.evaluation.accumulator import Accumulator
from td_lightning.evaluation.scores import in_one_unit
from td_lightning.factory.build import series_spec
from td_lightning.outputs.console import log
from td_lightning.tasks.base import Batch, Task, of_cells
from td_lightning.tasks.losses import Loss

# Each training step hides the vectors of this share of the labels, and the history of this share
# of the series. That teaches the model to forecast a new label, and a series that has just begun.
_HIDDEN_SHARE = 0.1


class SeriesTask(Task[SeriesDataModule]):
    """The base of ``Forecaster`` and ``Imputer``."""

    data_class = SeriesDataModule
    loss: Loss

    def _new_spec(self, model: Model, data: SeriesDataModule) -> DataSpec:
        return series_spec(model, data)

    def _align(self, data: SeriesDataModule) -> None:
        super()._align(data)
        # A cell that the model was not trained on takes its scale from today's training split.
        cells = find_cells(self.model.lattice, data.lattice)
        with torch.inference_mode(False):  # A fit may follow an evaluation.
            self._stds = z_std = cast(Tensor, self.model_state.z_std).cpu()[cells]
            if (cells < 0).any():
                z_std[cells < 0] = data.z_scale.std[cells < 0, : z_std.shape[1]]

    def _finished_scores(self, tally: Accumulator) -> dict[str, Tensor]:
        return in_one_unit(super()._finished_scores(tally), self.data.info)

    def on_train_start(self) -> None:
        """Say how large data is cut down."""
        for line in self.data.describe_batches():
            log.info(line)

    @property
    def _z_std(self) -> Tensor:
        """``(N, targets)``: a series' spread in the split that the model was first trained on."""
        if self._aligned is None:
            return cast(Tensor, self.model_state.z_std).to(self.device)
        with torch.inference_mode(False):
            self._stds = self._stds.to(self.device)
        return self._stds

    def answer(self, batch: Batch) -> Tensor:
        """The model's answer to a batch, whose items may be blocks of the lattice."""
        with self._hiding_labels():
            return super().answer(self._hiding_history(batch))

    def _answer(self, model: Model, batch: Batch) -> Tensor:
        return self._through(partial(model, history=history_of(batch.get("history"))), batch)

    @contextmanager
    def _hiding_labels(self) -> Iterator[None]:
        """Which labels are hidden depends on the step alone, never on the batch or rank."""
        encoder = self._running.encoder
        labelled = self._aligned and self._aligned.reader.info.categorical_axes
        teaches = self.training and labelled and self._by_history
        if not (teaches and isinstance(encoder, LinearEncoder) and encoder.positions is not None):
            yield
            return
        draws = np.random.default_rng([self.global_step]).random(encoder.positions.num_embeddings)
        encoder.hidden_labels = torch.from_numpy(draws < _HIDDEN_SHARE).to(
            self.device, non_blocking=True
        )
        try:
            yield
        finally:
            encoder.hidden_labels = None

    @property
    def _by_history(self) -> bool:
        return self.model.features.scale == "history"

    def _hiding_history(self, batch: Batch) -> Batch:
        """In training, hide the past of some series. Which ones depends on the window and step."""
        if not (self.training and "history" in batch):
            return batch
        history = batch["history"]
        starts = (batch["start"] % 2**32).tolist()  # A window may begin before the data.
        seeds = ([start, self.global_step, 1] for start in starts)
        draws = np.stack([np.random.default_rng(seed).random(history.shape[2]) for seed in seeds])
        hidden = torch.from_numpy(draws < _HIDDEN_SHARE)[:, None, :, None]
        hidden = hidden.to(history.device, non_blocking=True)
        # With a flat window alone, a forecast is that constant, and there is nothing to learn.
        hidden = hidden & (History.of(batch["values"]).std > 0).all(-1, keepdim=True)[:, None]
        return batch | {"history": history.masked_fill(hidden, 0)}

    def losses(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The chosen loss, in units of each series' spread."""
        model, targets = self._running, batch["targets"]
        cells = self._cell_weights(batch), self._over_slabs(batch)
        if not self._by_history:
            std = model.scale.std[:, : model.features.n_values]
            return self.loss(prediction, targets, std, of_cells(self.loss.unit(std), batch), *cells)
        spread = whole_history(batch["values"], history_of(batch.get("history"))).std[:, None]
        unit = nonzero(spread) if self.loss.scale == "cell" else self.loss.unit(self._z_std)
        # The forecast of a series that has not varied yet is its constant, whatever the weights.
        # Its targets are hidden too, as a user's loss may return a mean over all targets.
        targets = torch.where(spread > 0, targets, torch.nan)
        return torch.where(spread > 0, self.loss(prediction, targets, spread, unit, *cells), 0)
