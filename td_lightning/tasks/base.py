"""What every task does alike: building, checkpoints, optimisation and exact scores."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import Metric

from data_modules import LatticeDataModule
from td_core import schema
from td_core.checkpoint import rebuild
from td_core.config import to_config
from td_core.models.model import Model
from td_lightning.metrics import Tally, masked_sum, observed
from td_lightning.tasks.design import Design, Spec, plain_spec
from td_lightning.training import sizes
from td_lightning.training.accumulation import StepMean
from td_lightning.training.optimiser import Optimisation, place_in_run
from td_lightning.training.precision import keep_data_in_float32

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Batch = dict[str, Tensor]
Data = TypeVar("Data", bound=LatticeDataModule)

VERSION = 1
_KEY = "td_task"


class Task(LightningModule, ABC, Generic[Data]):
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
    ) -> None:
        super().__init__()
        # predict_horizon belongs to one prediction, so a checkpoint must not bring it back.
        self.save_hyperparameters(ignore="predict_horizon")
        parts = {"backbone": backbone, "encoder": encoder, "readout": readout, "features": features}
        self._asked = {name: plain_spec(name, spec) for name, spec in parts.items()}
        self.optimisation = Optimisation(lr, weight_decay, warmup_steps)
        self._record: dict[str, Any] = {}  # all that it takes to build `model` again
        self._tally: Tally | None = None
        self._step_mean = StepMean()
        self._idle_batches = 0  # in a row, at a learning rate of 0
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
    def scores(self, prediction: Tensor, batch: Batch, data: Data) -> dict[str, Tensor]:
        """Tensors shaped like the targets, whose means over the observed ones are logged."""

    @abstractmethod
    def predictions_table(self, outputs: Batch, datamodule: Data) -> "DataFrame":
        """The joined results of ``predict_step``, in the user's labels and units."""

    @abstractmethod
    def picture(self, datamodule: Data) -> "Figure":
        """Some predictions beside the truth. Any one rank can draw it alone."""

    def metrics(self) -> dict[str, Metric]:
        """Fresh metrics of the likeliest class and the target, for scores that are not means."""
        return {}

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
        """Keep the data, the losses and the scores in float32, whatever the weights' precision."""
        keep_data_in_float32(self.trainer)

    def configure_model(self) -> None:
        """Build the model for the trainer's data, or fit that data to the model that exists."""
        if self._trainer is None:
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
        strategy = self.trainer.strategy if self._trainer else None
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
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = schema.dump(self.hparams)
        checkpoint[_KEY] = self._record

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the checkpoint's model, and have the data served on its lattice."""
        stored = checkpoint.get(_KEY)
        if stored is None:
            raise ValueError("This checkpoint was not written by a td_lightning task.")
        self._restore(stored)
        if self._trainer is not None:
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
        _check_same_wishes(self._asked, stored["asked"])
        if self._record.get("config") != stored["config"]:
            self.model = rebuild(stored["config"])
            self.to(self.device, self.dtype)
        self._record = stored

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW. Its rate is set before each step, as a function of that step."""
        return self.optimisation.optimiser(self.model)

    def on_fit_start(self) -> None:
        """Lightning restores the mode only of modules that it saw before an evaluation began."""
        if self.training and not self.model.training:
            self.model.train()
        self._step_mean = StepMean()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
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

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The mean loss over the observed targets of all ranks, as one process would have it."""
        batch = self.pose(batch)
        mask = observed(batch["targets"])
        total = masked_sum(self.losses(self.answer(batch), batch), mask)
        loss, mean = self._step_mean.add(self.trainer, total, mask)
        self.log("train/loss", mean, prog_bar=True)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Weigh accumulated batches by how many targets each had."""
        self._step_mean.correct(self.trainer, optimizer)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Add a batch to the scores."""
        batch = self.pose(batch)
        prediction = self.answer(batch)
        values = {"loss": self.losses(prediction, batch)}
        values |= self.scores(prediction, batch, self.data)
        self._tally = self._tally or Tally(list(values), self.metrics(), self.device)
        self._tally.update(values, prediction, batch["targets"], batch["index"])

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
        scores, items = self._tally.compute()
        if split == "test":
            scores["windows" if self.model.lattice.time else "samples"] = items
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


def _check_same_wishes(asked: Mapping[str, Spec], stored: Mapping[str, Spec]) -> None:
    for part, options in asked.items():
        for key in options | stored[part]:
            now, then = (spec.get(key, "not set") for spec in (options, stored[part]))
            if now != then:
                raise ValueError(
                    f"{part}.{key} is {now} here and {then} in the checkpoint, whose weights are "
                    "for that model. Set it back, or train from the start with no ckpt_path."
                )
