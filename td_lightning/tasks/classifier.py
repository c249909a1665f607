"""A class per sample, or per cell."""

from typing import TYPE_CHECKING, ClassVar, Final, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from data_modules import SampleDataModule
from td_core.checks import one_of
from td_lightning.evaluation.dice import dice_loss, dice_score
from td_lightning.evaluation.scores import Comparison, Statistic, class_metric, measure
from td_lightning.factory.design import BackboneSpec, Design, Spec, check_targets
from td_lightning.outputs.arrays import Field, sample_dataset
from td_lightning.outputs.tables import sample_table, words
from td_lightning.tasks.base import Batch, Freeze, Task
from td_lightning.tasks.losses import LossSpec, OwnLoss
from td_lightning.tasks.user_code import MetricsSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import Dataset

_SAMPLES_DRAWN = 1000


class Classifier(Task[SampleDataModule]):
    """Gives each sample a class. Its model answers with logits, ``(B, classes)``.

    Args:
        backbone: The ``model`` block of ``td_core.build``, less the lattice. With no ``kind``,
            options laid over the default model.
        encoder: Options laid over the default, ``linear``, or another ``kind``.
        readout: Options laid over the task's own readout, or another ``kind``.
        features: Can hold ``mirror`` and, for a ``Segmenter``, ``crop`` and ``overlap``.
        lr: The peak learning rate.
        weight_decay: AdamW's decay, for matrices that declare none of their own.
        warmup_steps: By default a twentieth of the run, and at most 200.
        loss: ``cross_entropy``, the default; for a ``Segmenter`` also ``dice_ce``, which adds the
            Dice loss; or a function or module of your own, as an object or by class path. That
            gets the logits and the class numbers, or for soft targets their probabilities.
        metrics: torchmetrics objects to log beside our scores, as objects or by class path.
        weights: A model file, a checkpoint or a run folder to start from.
        freeze: The parts not to train, such as ``[backbone]``; true is all that ``weights`` gave.
        optimizer: ``adamw``, or ``muon`` for the hidden matrices, which learns in fewer steps.
        layer_decay: Each layer learns at this share of the rate of the one above it.
        label_smoothing: In training, this share of each target is spread over all the classes.
        cell_weights: For a ``Segmenter``, ``latitude`` or a variable that all the samples share. It
            weighs the cells in the loss, the accuracy and Dice.
    """

    kind = "classifier"
    data_class = SampleDataModule
    targets_are: Final = "classes"
    _readout_kind: ClassVar[str] = "pool"
    _target_ndim: ClassVar[int] = 1

    def __init__(
        self,
        backbone: BackboneSpec | None = None,
        encoder: Spec | str | None = None,
        readout: Spec | str | None = None,
        features: Spec | None = None,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
        *,
        loss: LossSpec = None,
        metrics: MetricsSpec = None,
        weights: str | None = None,
        freeze: Freeze = False,
        optimizer: str = "adamw",
        layer_decay: float = 1.0,
        label_smoothing: float = 0.0,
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
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}.")
        if cell_weights and self._target_ndim == 1:
            raise ValueError("cell_weights weighs a class per cell. Use td_lightning.Segmenter.")
        self.cell_weights = cell_weights
        self.label_smoothing, self._adds_dice = label_smoothing, loss == "dice_ce"
        if isinstance(loss, str) and "." not in loss:
            one_of("loss", loss, ("cross_entropy", "dice_ce")[: self._target_ndim])
        elif loss is not None:
            self._own_loss = OwnLoss(loss)

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes' names, in the order of the logits."""
        return cast(tuple[str, ...], self.model.features.outputs)

    def design(self, data: SampleDataModule) -> Design:
        """A linear encoder, and one logit per class."""
        if len(data.classes or ()) < 2:
            raise ValueError(
                f"{type(self).__name__} needs labels of at least two classes, and the data has "
                f"{list(data.classes or ())}."
            )
        return Design(
            encoder={"kind": "linear"},
            readout={"kind": self._readout_kind},
            features={"values": data.info.features, "outputs": data.classes},
        )

    def check(self, data: SampleDataModule) -> None:
        """Refuse targets that are another task's."""
        data.read_targets_as(self.targets_are)
        check_targets(data, self._target_ndim)

    def pose(self, batch: Batch) -> Batch:
        """In training, smooth the labels."""
        if not (self.training and self.label_smoothing):
            return batch
        count, soft = len(self.classes), batch.get("soft_targets")
        soft = F.one_hot(batch["targets"].clamp(min=0), count) if soft is None else soft
        share = self.label_smoothing
        return batch | {"soft_targets": (1 - share) * soft + share / count}

    def losses(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The cross-entropy, with or without the Dice loss, or the user's own loss."""
        targets, soft = batch["targets"], batch.get("soft_targets")
        if self._own_loss is not None:
            return self._own_loss(prediction, targets, soft)
        if soft is None:
            losses = F.cross_entropy(
                prediction.movedim(-1, 1), targets, ignore_index=-1, reduction="none"
            )
        else:
            losses = -(soft * prediction.log_softmax(-1)).sum(-1)
        if not self._adds_dice:
            return losses
        cells = self._cell_weights(batch), self._over_slabs(batch)
        return losses + dice_loss(prediction, targets, soft, *cells)

    def scores(
        self, prediction: Tensor, batch: Batch, data: SampleDataModule
    ) -> dict[str, Statistic]:
        """Whether the likeliest class is the right one."""
        return measure(["accuracy"], Comparison(prediction.argmax(-1), batch["targets"]))

    def point(self, prediction: Tensor) -> Tensor:
        """Each class's probability."""
        return prediction.softmax(-1)

    def metrics(self) -> dict[str, Metric]:
        """The F1 score, averaged over the classes."""
        return class_metric("macro_f1", len(self.classes))

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Batch:
        """``index``, the likeliest ``class``, and all the classes' ``probabilities``."""
        chances = self.answer(batch).softmax(-1)
        return {"index": batch["index"], "class": chances.argmax(-1), "probabilities": chances}

    def predictions_table(self, outputs: Batch, datamodule: SampleDataModule) -> "DataFrame":
        """A row per sample: its class, and the probability of each, as ``p_cat``."""
        chances = outputs["probabilities"].numpy()
        columns = {"class": words(self.classes, outputs["class"])}
        columns |= {f"p_{name}": chances[:, i] for i, name in enumerate(self.classes)}
        return sample_table(
            outputs["index"], datamodule.reader_of("predict"), columns, per_cell=False
        )

    def picture(self, datamodule: SampleDataModule) -> "Figure":
        """The confusion matrix of up to a thousand test samples."""
        from td_lightning.outputs.plots.pictures import confusion_picture

        split, batch, logits = self.examples(datamodule, _SAMPLES_DRAWN, drop=["values"])
        return confusion_picture(self.classes, split, batch["targets"], logits.argmax(-1))


class Segmenter(Classifier):
    """Gives each cell a class. Its model answers with logits, ``(B, *shape, classes)``."""

    kind = "segmenter"
    _readout_kind = "per_cell"
    _target_ndim = 2

    def metrics(self) -> dict[str, Metric]:
        """Intersection over union, averaged over the classes."""
        return class_metric("mean_iou", len(self.classes))

    def scores(
        self, prediction: Tensor, batch: Batch, data: SampleDataModule
    ) -> dict[str, Statistic]:
        """The accuracy, and for whole samples the Dice coefficient of all classes but the first."""
        scores = super().scores(prediction, batch, data)
        if "block" not in batch:
            scores["dice"] = dice_score(
                prediction.argmax(-1),
                batch["targets"],
                len(self.classes),
                self._cell_weights(batch),
            )
        return scores

    def sample_arrays(self, outputs: Batch, datamodule: SampleDataModule) -> Tensor:
        """``(n, N, 1)``: each cell's class, under its number in the targets."""
        return torch.tensor(datamodule.class_numbers())[outputs["class"]][..., None]

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Batch:
        """``index``, and each cell's likeliest ``class`` with its ``probability``."""
        chance, likeliest = self.answer(batch).softmax(-1).max(-1)
        return {"index": batch["index"], "class": likeliest, "probability": chance}

    def predictions_table(self, outputs: Batch, datamodule: SampleDataModule) -> "DataFrame":
        """A row per sample and cell: its class, and how probable that is."""
        columns = {
            "class": words(self.classes, outputs["class"].flatten()),
            "probability": outputs["probability"].flatten().numpy(),
        }
        return sample_table(outputs["index"], datamodule.reader_of("predict"), columns)

    def predictions_dataset(self, outputs: Batch, datamodule: SampleDataModule) -> "Dataset":
        """Each cell's class, under the name and numbers of the targets, and its ``probability``."""
        source = datamodule.reader_of("predict").source
        name = (getattr(source, "target_names", None) or ("class",))[0]
        numbers = np.array(datamodule.class_numbers(), np.float32)
        meanings = " ".join("_".join(each.split()) for each in self.classes)
        flags = {"flag_values": numbers, "flag_meanings": meanings}
        fields = {name: Field(torch.from_numpy(numbers)[outputs["class"]], name, attributes=flags)}
        fields["probability" + "_" * (name == "probability")] = Field(outputs["probability"])
        return sample_dataset(datamodule, outputs["index"], fields)

    def picture(self, datamodule: SampleDataModule) -> "Figure":
        """A few test samples: the input, the true classes and the predicted ones."""
        from td_lightning.outputs.plots.maps import has_maps, sample_maps
        from td_lightning.outputs.plots.pictures import cell_picture
        from td_lightning.outputs.plots.slices import slices_picture

        volumes = datamodule.lattice.rank == 3 and datamodule.info.any_size
        split, batch, logits = self.examples(datamodule, 2 if volumes else 4)
        if volumes:
            reader = datamodule.reader_of(split)
            return slices_picture(reader, self.classes, split, batch, logits.argmax(-1))
        if has_maps(datamodule):
            return sample_maps(datamodule, split, batch, logits.argmax(-1))
        return cell_picture(self._running, split, batch, logits.argmax(-1))
