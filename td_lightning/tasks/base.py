"""What a task defines, and the steps of training, scoring and predicting that follow from it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from data_modules import LatticeDataModule
from data_modules.batching.loaders import Batch
from data_modules.batching.spec import DataSpec
from data_modules.reading.reader import Reader
from td_core import schema
from td_core.checkpoint import BUILTIN, rebuild, require_intact
from td_core.checks import plain_value
from td_core.config import to_config
from td_core.pipeline.model import Model
from td_lightning.evaluation.accumulator import Accumulator
from td_lightning.evaluation.masking import masked_sum, observed, weighted
from td_lightning.evaluation.scores import Statistic
from td_lightning.factory import build, grids
from td_lightning.factory.aligned import AlignedModel
from td_lightning.factory.design import Design, Spec, plain_spec
from td_lightning.factory.model_state import KEY, ModelState
from td_lightning.factory.weights import design_from, freeze_parts, read_weights
from td_lightning.internals import only_on_the_class, trainer_of
from td_lightning.tasks.losses import OwnLoss
from td_lightning.tasks.user_code import MetricsSpec, named_metrics, storable
from td_lightning.training.distributed.fsdp import ShardedStrategy
from td_lightning.training.optim.module import TrainingModule
from td_lightning.training.optim.optimiser import Optimisation
from td_lightning.training.resources.memory import memory_limit

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Data = TypeVar("Data", bound=LatticeDataModule)
Freeze = bool | str | Sequence[str]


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
        weights: A model file, a checkpoint or a run folder to start from.
        freeze: The parts not to train, such as ``[backbone]``; true is all that ``weights`` gave.
    """

    kind: ClassVar[str]
    data_class: ClassVar[type[LatticeDataModule]]
    predictions_name: ClassVar[str] = "predictions.csv"

    model: Model
    model_state: ModelState  # Both exist once there is data, or a checkpoint.
    cell_weights: str | None = None  # For a task with numbers per cell: what weighs them.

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
        weights: str | None = None,
        freeze: Freeze = False,
    ) -> None:
        parts = {"backbone": backbone, "encoder": encoder, "readout": readout, "features": features}
        asked = {name: plain_spec(name, spec) for name, spec in parts.items()}
        start = None if weights is None else os.fspath(weights)
        start = BUILTIN.get(start or "", start)  # The alias may move on, so it is never stored.
        super().__init__(Optimisation(*plain_value((lr, weight_decay, warmup_steps))))
        if freeze is True and weights is None:
            raise ValueError("model.freeze: true freezes what model.weights gives. Set that too.")
        self._asked, self._weights, self._freeze = asked, start, plain_value(freeze)
        self._aligned: AlignedModel | None = None
        # Spawned ranks hand back only a state_dict, to a process that has built no model.
        self.register_state_dict_post_hook(_attach_state)
        self.register_load_state_dict_pre_hook(_build_from_state)
        # predict_horizon belongs to one prediction, so a checkpoint must not bring it back.
        self.save_hyperparameters(ignore="predict_horizon")
        if "weights" in self.hparams:
            self.hparams["weights"] = start
        self._metric_specs = metrics
        self._own_metrics: dict[str, Metric] = {}  # made from those in `setup`
        self._own_loss: OwnLoss | None = None
        self._tally: Accumulator | None = None
        self._in_place_of_model: list[Callable[..., Tensor]] = []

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

    def after_fit(self, data: Data, checkpoint: Path | None) -> None:
        """Finish the best model of a ``Run``'s fit, and store any change in its ``checkpoint``."""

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

    def configure_model(self) -> None:
        """Build the model for the trainer's data, or fit that data to the model that exists."""
        if (trainer := trainer_of(self)) is None:
            return
        # Lightning has made the GPU the default device, and the data must be read on the host.
        with torch.device("cpu"):
            if hasattr(self, "model"):
                self._align(self.data)
            elif trainer.strategy.restore_checkpoint_after_setup or (
                trainer.ckpt_path is None
                and (trainer.state.fn == TrainerFn.FITTING or self.needs_no_fit)
            ):
                self.build(self.data)
        # Otherwise a checkpoint will bring the model; data to predict on may not define one.

    def build(self, data: Data) -> None:
        """Make a new ``.model`` for ``data``: untrained, or started from ``weights``."""
        self.check(data)
        start = self._start(data)
        source = None if start is None else read_weights(start)
        design = self._design_for(source, data)
        if source is not None:
            design = design_from(source, design, self._asked, data.lattice)
        self._check_size(design, data)
        self.model = model = design.build(self._asked, data)
        kept = build.start_from(source, start, model) if source is not None and start else []
        freeze_parts(model, self._freeze, kept)
        # Data that is tested later may have another training split, or none.
        z_std = data.z_scale.std[:, : len(data.info.targets)].clone() if data.lattice.time else None
        self.model_state = ModelState(
            kind=self.kind,
            asked=self._asked,
            config=to_config(model),
            signature=data.signature(),
            spec=self._new_spec(model, data),
            builtin=BUILTIN.get(start or ""),
            kept=kept,
            z_std=z_std,
        )
        self._aligned = None
        self._align(data)

    def _start(self, data: Data) -> str | None:
        """The weights that a new model for ``data`` starts from."""
        return self._weights

    def _design_for(self, source: nn.Module | None, data: Data) -> Design:
        """The design of a new model that starts from ``source``."""
        return self.design(data)

    def _new_spec(self, model: Model, data: Data) -> DataSpec:
        return build.data_spec(model, data)

    def _check_size(self, design: Design, data: Data) -> None:
        strategy = self.trainer.strategy if trainer_of(self) else None
        limit = memory_limit(strategy.root_device if strategy else self.device)
        shards = self.trainer.world_size if isinstance(strategy, ShardedStrategy) else 1
        build.check_size(design, self._asked, data, limit, shards)

    @property
    def needs_no_fit(self) -> bool:
        """Whether ``weights`` gives a model that can answer for any data as it is."""
        return False

    @property
    def data_spec(self) -> DataSpec:
        """How the model needs its data."""
        return self.model_state.spec

    def _align(self, data: Data) -> None:
        data.align_to(self.model_state.signature, self.data_spec)
        self.check(data)
        grids.check_can_move(self.model, data)
        trainer = trainer_of(self)
        tests = trainer and trainer.state.fn in (TrainerFn.TESTING, TrainerFn.PREDICTING)
        self._move_to(data.reader_of("test" if tests else "train"))

    def _move_to(self, reader: Reader) -> None:
        """Run the model on the cells that ``reader`` serves. A test set may have its own."""
        if self._aligned is None or self._aligned.reader is not reader:
            self._aligned = AlignedModel(self.model, reader)
        self._aligned.forget()

    @property
    def _running(self) -> Model:
        """``.model`` on the lattice of the data, which may have new cells. They share weights."""
        return self._aligned(self.model) if self._aligned else self.model

    @property
    def runs_in_blocks(self) -> bool:
        """Whether the data's lattice, which may have outgrown the model's, is cut into blocks."""
        return len(self._running.blocks) > 1

    @only_on_the_class
    def load_from_checkpoint(cls: Any, checkpoint_path: Any, *arguments: Any, **named: Any) -> Any:
        """As Lightning's, but a damaged file is refused."""
        require_intact(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *arguments, **named)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the checkpoint's model, and have the data served on its lattice."""
        self._restore(ModelState.of(checkpoint))
        if trainer_of(self) is not None:
            self._align(self.data)

    def _restore(self, state: ModelState) -> None:
        state.check_options(self.kind, self._asked)
        if not hasattr(self, "model_state") or self.model_state.config != state.config:
            self.model = rebuild(state.config)
            self.to(self.device, self.dtype)
            freeze_parts(self.model, self._freeze, state.kept)
        self.model_state, self._aligned = state, None

    def forward(
        self, values: Tensor, times: Tensor | None = None, covariates: Tensor | None = None
    ) -> Tensor:
        """``self.model``'s answer."""
        return (self._in_place_of_model or [self.model])[-1](values, times, covariates)

    def answer(self, batch: Batch) -> Tensor:
        """The model's answer to a batch, whose items may be blocks or crops of the lattice."""
        if "block" not in batch:
            return self._answer(self._running, batch)
        numbers, axis = batch["block"].tolist(), batch["values"].ndim - 2
        answers, first, width = [], 0, batch["values"].shape[axis]
        while first < len(numbers):  # The items of one block lie together.
            number, count = numbers[first], numbers.count(numbers[first])
            model = self._running.block(number)
            size, part = model.lattice.n_valid, {}
            for key, x in batch.items():
                own = x[first : first + count]
                part[key] = own.narrow(axis, 0, size) if x.ndim == axis + 2 else own
            answer = self._answer(model, part)
            answers.append(F.pad(answer, (0, 0) * (answer.ndim - axis - 1) + (0, width - size)))
            first += count
        return torch.cat(answers)

    def _answer(self, model: Model, batch: Batch) -> Tensor:
        return self._through(model, batch)

    def _cell_weights(self, batch: Batch | None = None) -> Tensor | None:
        """Those of the aligned data, laid out to suit the targets of any ``batch``."""
        if not (self.cell_weights and self._aligned):
            return None
        return of_cells(self._aligned.cell_weights(self.cell_weights, self.device), batch or {})

    def _through(self, model: Callable[..., Tensor], batch: Batch) -> Tensor:
        """Call ``model`` by way of ``forward``, which a subclass may have overridden."""
        self._in_place_of_model.append(model)
        try:
            return self(batch["values"], batch.get("times"), batch.get("covariates"))
        finally:
            self._in_place_of_model.pop()

    def setup(self, stage: str) -> None:
        """Import the user's loss and metrics, so that a mistake in them shows before training."""
        super().setup(stage)
        if stage != "predict":
            self._own_metrics = named_metrics(self._metric_specs)
            if self._own_loss is not None:
                self._own_loss.function  # noqa: B018

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the model's record and the arguments, as plain values."""
        checkpoint.update(self.model_state.entry())
        own = {
            key: storable(self.hparams[key]) for key in ("loss", "metrics") if key in self.hparams
        }
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = schema.dump({**self.hparams, **own})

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
        losses = weighted(self.losses(self.answer(batch), batch), self._cell_weights(batch))
        return self._mean_loss(masked_sum(losses, mask), mask)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Add a batch to the scores."""
        batch = self.pose(batch)
        self._score(self.answer(batch), batch)

    def _score(self, prediction: Tensor, batch: Batch) -> None:
        statistics: dict[str, Statistic] = {"loss": self.losses(prediction, batch)}
        statistics |= self.scores(prediction, batch, self.data)
        targets = batch["targets"]
        if self._tally is None:
            metrics = self._fresh_metrics(statistics)
            self._tally = Accumulator(metrics, self.device, weights=self._cell_weights())
        index = batch["index"]
        if "block" in batch:  # A window is counted once, with its first block.
            index = index.masked_fill(batch["block"] > 0, -1)
        self._tally.add(statistics, targets, index, batch.get("cells"))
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

    def _finished_scores(self, tally: Accumulator) -> dict[str, Tensor]:
        return tally.finish(self._sum_over_ranks)

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(x, reduce_op="sum")

    def _log_scores(self, split: str) -> None:
        if self._tally is None:
            return
        scores = self._finished_scores(self._tally)
        if split == "test":
            scores["windows" if self.model.lattice.time else "samples"] = self._tally.items
        self._tally = None
        for name, score in scores.items():
            shown = (split, name) == ("val", "loss")
            # Every rank has the same score by now; the maximum leaves it unrounded.
            self.log(f"{split}/{name}", score, prog_bar=shown, sync_dist=True, reduce_fx="max")

    @contextmanager
    def evaluating(self, data: Data | None = None) -> Iterator[None]:
        """In evaluation mode, outside any trainer. ``answer`` then takes batches of ``data``."""
        if data is not None:
            self._align(data)
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def examples(
        self, data: Data, count: int, drop: Collection[str] = ()
    ) -> tuple[str, Batch, Tensor]:
        """A split's name, up to ``count`` of its items, and the answers to them.

        The items are evenly spaced and end with the last. The keys in ``drop`` are not kept.
        """
        self._align(data)
        split = next(name for name in ("test", "val", "train") if data.size(name))
        self._move_to(data.reader_of(split))
        last = data.size(split) - 1
        chosen = torch.linspace(last, 0, min(count, last + 1), dtype=torch.float64).long().flip(0)
        batches, answers = [], []
        with self.evaluating():
            for part in chosen.split(data.batch_size):
                batch = self.pose(data.batch(split, part))
                with torch.no_grad():
                    answers.append(self.answer({k: v.to(self.device) for k, v in batch.items()}))
                batches.append({key: batch[key] for key in batch if key not in drop})
        joined = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
        return split, joined, torch.cat(answers).cpu()


def _attach_state(task: Task, weights: object, prefix: str, metadata: dict[str, Any]) -> None:
    if hasattr(task, "model_state"):
        metadata.update(task.model_state.entry())


def _build_from_state(
    task: Task, weights: object, prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    if not hasattr(task, "model_state") and metadata.get(KEY):
        task._restore(ModelState.of(metadata))


def of_cells(per_cell: Tensor, batch: Batch) -> Tensor:
    """``(N, F)`` values of the lattice's cells, or ``(F,)``, laid out to suit a batch's targets."""
    if "cells" not in batch or per_cell.ndim != 2:
        return per_cell
    chosen = per_cell[batch["cells"]]
    return chosen[:, None] if batch["values"].ndim == 4 else chosen
