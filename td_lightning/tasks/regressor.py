"""Numbers per cell."""

from dataclasses import replace
from typing import TYPE_CHECKING, Final, cast

import torch
from torch import Tensor

from data_modules import SampleDataModule
from td_lightning.evaluation.accumulator import Accumulator
from td_lightning.evaluation.masking import weighted
from td_lightning.evaluation.scores import (
    ERRORS,
    Comparison,
    Statistic,
    measure,
    relative_l2,
    score_key,
    squared_norms,
)
from td_lightning.factory.design import BackboneSpec, Design, Spec, check_targets
from td_lightning.outputs.arrays import Field, sample_dataset
from td_lightning.outputs.tables import sample_table
from td_lightning.tasks.base import Batch, Freeze, Task, of_cells
from td_lightning.tasks.losses import Loss, LossSpec
from td_lightning.tasks.user_code import MetricsSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import Dataset


class CellRegressor(Task[SampleDataModule]):
    """Predicts numbers at each cell. Its model answers in their units, ``(B, *shape, K)``.

    Args:
        backbone: The ``model`` block of ``td_core.build``, less the lattice. With no ``kind``,
            options laid over the default model.
        encoder: Options laid over the default, ``linear``, or another ``kind``.
        readout: Options laid over the ``per_cell`` readout.
        features: Any of ``minimum``, ``crop`` and ``overlap``.
        loss: ``huber``, the default, ``mae``, ``mse`` or ``relative_l2``; a mapping of ``kind``,
            ``delta`` and ``scale``; or a function or module of your own, or its class path.
        lr: The peak learning rate.
        weight_decay: AdamW's decay, for matrices that declare none of their own.
        warmup_steps: By default a twentieth of the run, and at most 200.
        metrics: torchmetrics objects to log beside our scores, as objects or by class path.
        weights: A model file, a checkpoint or a run folder to start from.
        freeze: The parts not to train, such as ``[backbone]``; true is all that ``weights`` gave.
        optimizer: ``adamw``, or ``muon`` for the hidden matrices, which learns in fewer steps.
        layer_decay: Each layer learns at this share of the rate of the one above it.
        cell_weights: ``latitude`` for its cosine, or a variable that all the source's samples
            share. It weighs the cells in the loss and the scores.
    """

    kind = "cell regressor"
    data_class = SampleDataModule
    targets_are: Final = "numbers"

    def __init__(
        self,
        backbone: BackboneSpec | None = None,
        encoder: Spec | str | None = None,
        readout: Spec | str | None = None,
        features: Spec | None = None,
        loss: LossSpec = None,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
        *,
        metrics: MetricsSpec = None,
        weights: str | None = None,
        freeze: Freeze = False,
        optimizer: str = "adamw",
        layer_decay: float = 1.0,
        cell_weights: str | None = None,
    ) -> None:
        shared = (backbone, encoder, readout, features, lr, weight_decay, warmup_steps)
        super().__init__(
            *shared,
            metrics=metrics,
            weights=weights,
            freeze=freeze,
            optimizer=optimizer,
            layer_decay=layer_decay,
        )
        self.loss = Loss(loss)
        self._own_loss, self.cell_weights = self.loss.own, cell_weights
        self._norms: dict[str, Tensor] = {}  # of each sample, while its crops are scored

    def design(self, data: SampleDataModule) -> Design:
        """A linear encoder, and one output per target."""
        return Design(
            encoder={"kind": "linear"},
            readout={"kind": "per_cell"},
            features={"values": data.info.features, "outputs": data.target_names},
        )

    def build(self, data: SampleDataModule) -> None:
        """Make a new model, which answers on the scale of the training targets."""
        super().build(data)
        self.model.output_scale.set(data.target_scaling.mean, data.target_scaling.std)

    def check(self, data: SampleDataModule) -> None:
        """Refuse targets that are another task's."""
        data.read_targets_as(self.targets_are)
        check_targets(data, 3)

    def losses(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The chosen loss, on the scale of the training targets."""
        std = self._running.output_scale.std
        unit = of_cells(self.loss.unit(std), batch)
        cells = self._cell_weights(batch), self._over_slabs(batch)
        return self.loss(prediction, batch["targets"], std, unit, *cells)

    def scores(
        self, prediction: Tensor, batch: Batch, data: SampleDataModule
    ) -> dict[str, Statistic]:
        """Errors of the model, and of answering with the training mean."""
        targets, scale = batch["targets"], self._running.output_scale
        std, weights = of_cells(scale.std, batch), self._cell_weights(batch)
        # A crop's relative error is not the field's, which is put together at the end.
        names = (*ERRORS, "rmse", *["relative_l2"] * ("block" not in batch))
        scores: dict[str, Statistic] = {}
        for name, answer in {"": prediction, "mean": of_cells(scale.mean, batch)}.items():
            compared = Comparison(answer, targets, std, weights=weights)
            scores |= measure(names, compared, name)
            if "block" in batch:
                self._add_crops(score_key("relative_l2", name), compared, batch, len(data.rows))
        return scores

    def _add_crops(self, key: str, compared: Comparison, batch: Batch, n_samples: int) -> None:
        """A cell that lies in several crops counts once in all."""
        covers = torch.cat(self._running.blocks).bincount().to(self.device)[batch["cells"], None]
        norms = squared_norms(replace(compared, weights=weighted(1 / covers, compared.weights)))
        total = self._norms.setdefault(key, norms.new_zeros(n_samples, *norms.shape[1:]))
        total.index_add_(0, batch["index"].clamp(min=0), norms)

    def _start_evaluating(self) -> None:
        super()._start_evaluating()
        self._norms = {}

    def _finished_scores(self, tally: Accumulator) -> dict[str, Tensor]:
        scores = super()._finished_scores(tally)
        for key, norms in self._norms.items():
            ratio = relative_l2(self._sum_over_ranks(norms))
            scores[key] = ratio.numerator.sum() / torch.as_tensor(ratio.denominator).sum()
        return scores

    def predictions_table(self, outputs: Batch, datamodule: SampleDataModule) -> "DataFrame":
        """A row per sample and cell, with a column per target."""
        names = cast(tuple[str, ...], self.model.features.outputs)
        columns = dict(zip(names, outputs["prediction"].flatten(0, 1).numpy().T, strict=True))
        return sample_table(outputs["index"], datamodule.reader_of("predict"), columns)

    def sample_arrays(self, outputs: Batch, datamodule: SampleDataModule) -> Tensor:
        """``(n, N, K)``: each cell's numbers."""
        return outputs["prediction"]

    def predictions_dataset(self, outputs: Batch, datamodule: SampleDataModule) -> "Dataset":
        """A variable per target."""
        names, values = self.model.features.output_names, outputs["prediction"]
        fields = {name: Field(values[..., i], name) for i, name in enumerate(names)}
        return sample_dataset(datamodule, outputs["index"], fields)

    def picture(self, datamodule: SampleDataModule) -> "Figure":
        """A few test samples: the input, and the targets, true and predicted."""
        from td_lightning.outputs.plots.maps import has_maps, sample_maps
        from td_lightning.outputs.plots.pictures import cell_picture

        split, batch, prediction = self.examples(datamodule, 4)
        if has_maps(datamodule):
            return sample_maps(datamodule, split, batch, prediction)
        return cell_picture(self._running, split, batch, prediction[..., 0])
