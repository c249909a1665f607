"""Numbers per cell."""

from typing import TYPE_CHECKING, Final, cast

from torch import Tensor

from data_modules import SampleDataModule
from td_lightning.design.parts import Design, Spec, check_targets
from td_lightning.evaluation.scores import ERRORS, Comparison, Statistic, measure
from td_lightning.outputs.tables import sample_table
from td_lightning.tasks.base import Batch, Task
from td_lightning.tasks.holder import Freeze
from td_lightning.tasks.losses import Loss, LossSpec
from td_lightning.tasks.own_code import MetricsSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class CellRegressor(Task[SampleDataModule]):
    """Predicts numbers at each cell. Its model answers in their units, ``(B, *shape, K)``.

    Args:
        backbone: The ``model`` block of ``td_core.build``, less the lattice. With no ``kind``,
            options laid over the default model.
        encoder: Options laid over the default, ``linear``, or another ``kind``.
        readout: Options laid over the ``per_cell`` readout.
        features: Can hold ``minimum``.
        loss: ``huber``, the default, ``mae`` or ``mse``; a mapping of ``kind``, ``delta`` and
            ``scale``; or a function or module of your own, as an object or by class path.
        lr: The peak learning rate.
        weight_decay: AdamW's decay, for matrices that declare none of their own.
        warmup_steps: By default a twentieth of the run, and at most 200.
        metrics: torchmetrics objects to log beside our scores, as objects or by class path.
        weights: A model file, a checkpoint or a run folder to start from.
        freeze: The parts not to train, such as ``[backbone]``; true is all that ``weights`` gave.
    """

    kind = "cell regressor"
    data_class = SampleDataModule
    targets_are: Final = "numbers"

    def __init__(
        self,
        backbone: Spec | None = None,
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
    ) -> None:
        shared = (backbone, encoder, readout, features, lr, weight_decay, warmup_steps)
        super().__init__(*shared, metrics=metrics, weights=weights, freeze=freeze)
        self.loss = Loss(loss)
        self._own_loss = self.loss.own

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
        return self.loss(prediction, batch["targets"], self._running.output_scale.std)

    def scores(
        self, prediction: Tensor, batch: Batch, data: SampleDataModule
    ) -> dict[str, Statistic]:
        """Errors of the model, and of answering with the training mean."""
        targets, scale = batch["targets"], self._running.output_scale
        baseline = measure(ERRORS, Comparison(scale.mean, targets, scale.std), "mean")
        return measure(ERRORS, Comparison(prediction, targets, scale.std)) | baseline

    def predictions_table(self, outputs: Batch, datamodule: SampleDataModule) -> "DataFrame":
        """A row per sample and cell, with a column per target."""
        names = cast(tuple[str, ...], self.model.features.outputs)
        columns = dict(zip(names, outputs["prediction"].flatten(0, 1).numpy().T, strict=True))
        return sample_table(outputs["index"], datamodule.lattice, columns)

    def picture(self, datamodule: SampleDataModule) -> "Figure":
        """A few test samples: the input, and the first target, true and predicted."""
        from td_lightning.outputs.pictures import cell_picture

        split, batch, prediction = self.examples(datamodule, 4)
        return cell_picture(self._running, split, batch, prediction[..., 0])
