"""What every task does alike: building, checkpoints, optimisation and exact scores."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torchmetrics import Metric

from data_modules import LatticeDataModule
from td_core import schema
from td_core.checkpoint import rebuild
from td_core.config import to_config
from td_core.heads.model import Model
from td_lightning.design.parts import Design, Spec, plain_spec
from td_lightning.evaluation.masking import masked_sum, observed
from td_lightning.evaluation.scores import Statistic
from td_lightning.evaluation.tally import Tally
from td_lightning.internals import trainer_of
from td_lightning.tasks.losses import OwnLoss
from td_lightning.tasks.own_code import MetricsSpec, named_metrics, storable
from td_lightning.training import sizes
from td_lightning.training.module import TrainingModule
from td_lightning.training.optimiser import Optimisation

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Batch = dict[str, Tensor]
Data = TypeVar("Data", bound=LatticeDataModule)

VERSION = 1
_KEY = "td_task"


class Task(TrainingModule, ABC, Generic[Data]):
    """Trains a whole ``td_core`` model, ``.model``, which it builds for its data module's lattice.

    Args:
        backbone: The ``model`` block of ``td_core.build``, less the lattice. With no ``kind``,
            options laid over the default model.
        encoder: Options laid over the task's own encoder, or another ``kind``.
        readout: The same for the readout.
        features: The same for ``calendar``, ``fill``, ``centre`` and ``minimum``.
        lr: The peak learning rate.
        weight_decay: AdamW's decay, for matrices that declare none of their own.
        warmup_steps: By default a twentieth of the run, and at most 200.
        metrics: torchmetrics objects to log beside our scores, as objects or by class path.
    """

    kind: ClassVar[str]
    predictions_name: ClassVar[str] = "predictions.csv"
    data_class: ClassVar[type[LatticeDataModule]]
    model: Model

    def __init__(
        self,
        backbone: Spec | None = None,
        encoder: Spec | str | None = None,
        readout: Spec | str | None = None,
        features: Spec | None = None,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
        *,
        metrics: MetricsSpec = None,
    ) -> None:
        super().__init__(Optimisation(lr, weight_decay, warmup_steps))
        # predict_horizon belongs to one prediction, so a checkpoint must not bring it back.
        self.save_hyperparameters(ignore="predict_horizon")
        parts = {"backbone": backbone, "encoder": encoder, "readout": readout, "features": features}
        self._asked = {name: plain_spec(name, spec) for name, spec in parts.items()}
        self._metric_specs = metrics
        self._own_metrics: dict[str, Metric] = {}  # made from those in `setup`
        self._own_loss: OwnLoss | None = None
        self._record: dict[str, Any] = {}  # all that it takes to build `model` again
        self._tally: Tally | None = None
        # Spawned ranks hand back only a state_dict, to a process that has built no model.
        self.register_state_dict_post_hook(_attach_record)
        self.register_load_state_dict_pre_hook(_build_from_record)

    @abstractmethod
    def design(self, data: Data) -> Design:
        """The encoder, readout and features that suit ``data``."""

    @abstractmethod
    def check(self, data: Data) -> None:
        """Refuse ``data`` if this task cannot run on it."""

    @abstractmethod
    def losses(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The loss of each of ``batch["targets"]``; anything finite where one is unobserved."""

    @abstractmethod
    def scores(self, prediction: Tensor, batch: Batch, data: Data) -> dict[str, Statistic]:
        """Each score's statistic: a tensor shaped like the targets, whose mean is logged."""

    @abstractmethod
    def predictions_table(self, outputs: Batch, datamodule: Data) -> "DataFrame":
        """The joined results of ``predict_step``, in the user's labels and units."""

    @abstractmethod
    def picture(self, datamodule: Data) -> "Figure":
        """Some predictions beside the truth. Any one rank can draw it alone."""

    def metrics(self) -> dict[str, Metric]:
        """Fresh metrics of the likeliest class and the target, for scores that are not means."""
        return {}

    def point(self, prediction: Tensor) -> Tensor:
        """What the user's ``metrics`` compare with the targets."""
        return prediction

    def pose(self, batch: Batch) -> Batch:
        """The inputs and targets to train or score on."""
        return batch

    def forward(
        self, values: Tensor, times: Tensor | None = None, covariates: Tensor | None = None
    ) -> Tensor:
        """``self.model``'s answer."""
        return self.model(values, times, covariates)

    def answer(self, batch: Batch) -> Tensor:
        """The model's answer to a batch."""
        return self(batch["values"], batch.get("times"), batch.get("covariates"))

    def setup(self, stage: str) -> None:
        """Import the user's loss and metrics, so that a mistake in them shows before training."""
        super().setup(stage)
        if stage != "predict":
            self._own_metrics = named_metrics(self._metric_specs)
            if self._own_loss is not None:
                self._own_loss.function  # noqa: B018

    def configure_model(self) -> None:
        """Build the model for the trainer's data, or fit that data to the model that exists."""
        if trainer_of(self) is None:
            return
        if hasattr(self, "model"):
            self._align(self.data)
        elif (
            self.trainer.state.fn == TrainerFn.FITTING
            or self.trainer.strategy.restore_checkpoint_after_setup
        ):
            self.build(self.data)
        # Otherwise a checkpoint will bring the model; data to predict on may not define one.

    def build(self, data: Data) -> None:
        """Make a new, untrained ``.model`` for ``data``."""
        self.check(data)
        design = self.design(data)
        self._check_size(design, data)
        self.model = design.build(self._asked, data)
        self._record = {
            "version": VERSION,
            "kind": self.kind,
            "asked": self._asked,
            "config": to_config(self.model),
            "signature": data.signature(),
        }
        if data.lattice.time:
            # Data that is tested later may have another training split, or none.
            self._record["z_std"] = data.z_scale.std[:, : len(data.info.targets)].clone()

    def _check_size(self, design: Design, data: Data) -> None:
        """Refuse a model or a batch that is too large, having built it on the meta device only."""
        strategy = self.trainer.strategy if trainer_of(self) else None
        limit = sizes.memory_limit(strategy.root_device if strategy else self.device)
        shards = self.trainer.world_size if isinstance(strategy, FSDPStrategy) else 1
        model = sizes.measured_model(lambda: design.assemble(self._asked, data), limit, shards)
        if items := min(data.batch_size, data.size("train")):
            item = data.batch("train", [0])
            inputs = [item.get(key) for key in ("values", "times", "covariates")]
            inputs = [None if x is None else x.to("meta") for x in inputs]
            sizes.check_batch(model.to("meta"), lambda: model(*inputs), items, limit)

    @property
    def _z_std(self) -> Tensor:
        """``(N, targets)``: a series' spread in the split that the model was first trained on."""
        return self._record["z_std"].to(self.device)

    @property
    def data(self) -> Data:
        """The trainer's data module."""
        data: Any = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, self.data_class):
            got = "none" if data is None else f"a {type(data).__name__}"
            raise ValueError(
                f"{type(self).__name__} needs a data_modules.{self.data_class.__name__} as its "
                f"data module, and got {got}."
            )
        return data  # type: ignore[return-value]

    def _align(self, data: Data) -> None:
        data.align_to(self._record["signature"])
        self.check(data)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store, as plain values, the model's config and what its data looked like."""
        own = {
            key: storable(self.hparams[key]) for key in ("loss", "metrics") if key in self.hparams
        }
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = schema.dump({**self.hparams, **own})
        checkpoint[_KEY] = self._record

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the checkpoint's model, and have the data served on its lattice."""
        stored = checkpoint.get(_KEY)
        if stored is None:
            raise ValueError("This checkpoint was not written by a td_lightning task.")
        self._restore(stored)
        if trainer_of(self) is not None:
            self._align(self.data)

    def _restore(self, stored: dict[str, Any]) -> None:
        if stored["version"] != VERSION:
            raise ValueError(
                f"The checkpoint has format version {stored['version']}, and this td-lightning "
                f"reads version {VERSION}. Upgrade td-lightning."
            )
        if stored["kind"] != self.kind:
            raise ValueError(
                f"The checkpoint holds a {stored['kind']}, and this task is a {self.kind}. "
                "Use the task that it was trained with."
            )
        _check_same_options(self._asked, stored["asked"])
        if self._record.get("config") != stored["config"]:
            self.model = rebuild(stored["config"])
            self.to(self.device, self.dtype)
        self._record = stored

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW. Its rate is set before each step, as a function of that step."""
        return self.optimisation.optimiser(self.model)

    def on_fit_start(self) -> None:
        """Lightning restores the mode only of modules that it saw before an evaluation began."""
        super().on_fit_start()
        if self.training and not self.model.training:
            self.model.train()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The mean loss over the observed targets of all ranks, as one process would have it."""
        batch = self.pose(batch)
        mask = observed(batch["targets"])
        return self._mean_loss(masked_sum(self.losses(self.answer(batch), batch), mask), mask)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Add a batch to the scores."""
        batch = self.pose(batch)
        prediction = self.answer(batch)
        statistics: dict[str, Statistic] = {"loss": self.losses(prediction, batch)}
        statistics |= self.scores(prediction, batch, self.data)
        targets = batch["targets"]
        if self._tally is None:
            self._tally = Tally(self._fresh_metrics(statistics), self.device)
        self._tally.add(statistics, targets, batch["index"])
        for name, metric in self._tally.metrics.items():
            if name not in self._own_metrics:
                metric.update(prediction.argmax(-1), targets)
            elif (mask := observed(targets)).any():
                metric.update(self.point(prediction)[mask], targets[mask])

    def _fresh_metrics(self, taken: Collection[str]) -> dict[str, Metric]:
        metrics = self.metrics()
        for name, metric in self._own_metrics.items():
            if name in metrics or name in taken:
                raise ValueError(
                    f"{name!r} is already one of this task's scores. Give your metric another "
                    f"name in model.metrics, as in {{my_{name}: ...}}."
                )
            metrics[name] = metric.clone()
            metrics[name].reset()
        return metrics

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Add a batch to the scores."""
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Batch:
        """``index``, and the model's answer as ``prediction``."""
        return {"index": batch["index"], "prediction": self.answer(batch)}

    def on_validation_start(self) -> None:
        """Clear the scores."""
        self._start_evaluating()

    def on_test_start(self) -> None:
        """Clear the scores."""
        self._start_evaluating()

    def on_predict_start(self) -> None:
        """Refuse to write down the guesses of a model that was never trained."""
        if not hasattr(self, "model"):
            raise ValueError("There is no trained model to predict with. Fit, or pass ckpt_path.")

    def _start_evaluating(self) -> None:
        if not hasattr(self, "model"):  # scoring before any training
            with torch.inference_mode(False):
                self.build(self.data)
                self.to(self.device, self.dtype)
            self.model.eval()
        self._tally = None

    def on_validation_epoch_end(self) -> None:
        """Log the scores under ``val/``."""
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        """Log the scores under ``test/``."""
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        if self._tally is None:
            return
        scores = self._tally.finish(lambda x: self.trainer.strategy.reduce(x, reduce_op="sum"))
        if split == "test":
            scores["windows" if self.model.lattice.time else "samples"] = self._tally.items
        self._tally = None
        for name, score in scores.items():
            shown = (split, name) == ("val", "loss")
            # Every rank has the same score by now; the maximum leaves it unrounded.
            self.log(f"{split}/{name}", score, prog_bar=shown, sync_dist=True, reduce_fx="max")

    def examples(
        self, data: Data, count: int, drop: Collection[str] = ()
    ) -> tuple[str, Batch, Tensor]:
        """A split's name, up to ``count`` of its items, and the answers to them.

        The items are evenly spaced and end with the last. The keys in ``drop`` are not kept.
        """
        self._align(data)
        split = next(name for name in ("test", "val", "train") if data.size(name))
        last = data.size(split) - 1
        chosen = torch.linspace(last, 0, min(count, last + 1), dtype=torch.float64).long().flip(0)
        batches, answers, was_training = [], [], self.training
        self.eval()
        try:
            for part in chosen.split(data.batch_size):
                batch = self.pose(data.batch(split, part))
                with torch.no_grad():
                    answers.append(self.answer({k: v.to(self.device) for k, v in batch.items()}))
                batches.append({key: batch[key] for key in batch if key not in drop})
        finally:
            self.train(was_training)
        joined = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
        return split, joined, torch.cat(answers).cpu()


def _attach_record(task: Task, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_KEY] = task._record


def _build_from_record(
    task: Task, state: object, prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    if not task._record and metadata.get(_KEY):
        task._restore(metadata[_KEY])


def _check_same_options(asked: Mapping[str, Spec], stored: Mapping[str, Spec]) -> None:
    for part, options in asked.items():
        for key in options | stored[part]:
            now, then = (spec.get(key, "not set") for spec in (options, stored[part]))
            if now != then:
                raise ValueError(
                    f"{part}.{key} is {now} here and {then} in the checkpoint, whose weights are "
                    "for that model. Set it back, or train from the start with no ckpt_path."
                )
