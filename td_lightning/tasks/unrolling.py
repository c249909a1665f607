"""The part of the ``Forecaster`` that trains and scores it on its own rollouts."""

from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from data_modules import SeriesDataModule
from data_modules.batching.spec import DataSpec
from td_core.heads.series_readouts import Forecasting
from td_core.pipeline.model import Model
from td_lightning.factory.design import Design
from td_lightning.factory.pretrained import is_folding
from td_lightning.tasks.base import Batch
from td_lightning.tasks.series import SeriesTask, history_of


class Unrolling(SeriesTask):
    """Has the data module serve ``unroll`` horizons of targets, and answers for them all."""

    unroll: int | None = None

    def _design_for(self, source: nn.Module | None, data: SeriesDataModule) -> Design:
        self._check_can_unroll(source)
        if not is_folding(source):
            # First, as the default window and split depend on how far the targets reach.
            serving = DataSpec() if data.serving.caps is not None else data.serving
            if (serving := replace(serving, unroll=self.unroll or 1)) != data.serving:
                data.align_to(data.signature(), serving)
        return super()._design_for(source, data)

    def _stored_serving(self) -> DataSpec:
        self._check_can_unroll(self.model)
        stored = super()._stored_serving()
        return replace(stored, unroll=self.unroll or stored.unroll)

    def _check_can_unroll(self, model: nn.Module | None) -> None:
        if is_folding(model) and (self.unroll or 1) > 1:
            raise ValueError(
                "A pretrained forecaster is not trained on rollouts. Remove model.unroll and raise "
                "data.horizon, or train from scratch with no model.weights."
            )

    def _answer(self, model: Model, batch: Batch) -> Tensor:
        horizon = cast(Forecasting, model.readout).horizon
        steps = batch["targets"].shape[1] if "targets" in batch else horizon
        if steps <= horizon:
            return super()._answer(model, batch)
        history = history_of(batch.get("history"))

        def rollout(values: Tensor, times: Tensor | None, covariates: Tensor | None) -> Tensor:
            return model.rollout(values, steps, times, covariates, history)

        return self._through(rollout, batch)
