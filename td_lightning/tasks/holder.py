"""The part of every task that holds its model: building it, storing it, and fitting data to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from data_modules import LatticeDataModule
from data_modules.batching.spec import DataSpec
from data_modules.reading.reader import Reader
from td_core.checkpoint import BUILTIN, rebuild, require_intact
from td_core.config import to_config
from td_core.pipeline.model import Model
from td_lightning.factory import grids, static, weights
from td_lightning.factory.design import Design, Spec
from td_lightning.factory.weights import RECORD_KEY
from td_lightning.internals import only_on_the_class, trainer_of
from td_lightning.outputs.console import say
from td_lightning.training.distributed.fsdp import ShardedStrategy
from td_lightning.training.optim.module import TrainingModule
from td_lightning.training.optim.optimiser import Optimisation
from td_lightning.training.resources import memory

Data = TypeVar("Data", bound=LatticeDataModule)
Freeze = bool | str | Sequence[str]

# Version 1 has no `serving` and no `kept`, and a model config of version 1. A forecaster before
# version 3 predicts without the known covariates that the data lacks.
VERSION = 3


class ModelHolder(TrainingModule, ABC, Generic[Data]):
    """Builds ``.model`` for the data, or takes it from a checkpoint and aligns the data to it.

    Args:
        asked: The user's options for the backbone, encoder, readout and features.
        weights: The trained model to start from.
        freeze: The parts not to train.
    """

    kind: ClassVar[str]
    data_class: ClassVar[type[LatticeDataModule]]

    model: Model
    cell_weights: str | None = None  # For a task with numbers per cell: what weighs them.

    def __init__(
        self,
        asked: dict[str, Spec],
        optimisation: Optimisation,
        weights: str | None,
        freeze: Freeze,
    ) -> None:
        super().__init__(optimisation)
        if freeze is True and weights is None:
            raise ValueError("model.freeze: true freezes what model.weights gives. Set that too.")
        self._asked, self._weights, self._freeze = asked, weights, freeze
        self._record: dict[str, Any] = {}  # all that it takes to build `model` again
        # The data as last aligned, and the model moved to its lattice. A dict, so that the moved
        # model is no submodule.
        self._aligned: dict[str, Any] = {}
        # Spawned ranks hand back only a state_dict, to a process that has built no model.
        self.register_state_dict_post_hook(_attach_record)
        self.register_load_state_dict_pre_hook(_build_from_record)

    @abstractmethod
    def design(self, data: Data) -> Design:
        """The encoder, readout and features that suit ``data``."""

    @abstractmethod
    def check(self, data: Data) -> None:
        """Refuse ``data`` if this task cannot run on it."""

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
        source = None if start is None else weights.read_weights(start)
        design = self._design_for(source, data)
        if source is not None:
            design = weights.design_from(source, design, self._asked, data.lattice)
        self._check_size(design, data)
        self.model = model = design.build(self._asked, data)
        fates = {} if source is None else weights.take_weights(source, model)
        if start in BUILTIN:
            rank_zero_only(say)(f"Starting from {start}, the built-in forecaster.")
        elif fates:
            rank_zero_only(say)(f"Starting from {start}. {weights.describe_fates(fates)}")
        self._record = {
            "version": VERSION,
            "kind": self.kind,
            "asked": self._asked,
            "config": to_config(model),
            "signature": data.signature(),
            "serving": asdict(self._serving(model, data)),
            "builtin": BUILTIN.get(start or ""),
            "kept": [name for name, fate in fates.items() if fate == "kept"],
        }
        if data.lattice.time:
            # Data that is tested later may have another training split, or none.
            self._record["z_std"] = data.z_scale.std[:, : len(data.info.targets)].clone()
        weights.freeze_parts(model, self._freeze, self._record["kept"])
        self._align(data)

    def _start(self, data: Data) -> str | None:
        """The weights that a new model for ``data`` starts from."""
        return self._weights

    def _design_for(self, source: nn.Module | None, data: Data) -> Design:
        """The design of a new model that starts from ``source``."""
        return self.design(data)

    @property
    def builtin_name(self) -> str | None:
        """Which of the package's sets of weights the model started from, if any."""
        return self._record.get("builtin")

    @property
    def needs_no_fit(self) -> bool:
        """Whether ``weights`` gives a model that can answer for any data as it is."""
        return False

    def _serving(self, model: Model, data: Data) -> DataSpec:
        """How ``model`` needs its data, now and whenever a checkpoint of it is loaded."""
        # The scale of a lone cell is its own, though no other cell's differs from it.
        alone = model.features.scale == "stored" and model.lattice.n_valid == 1
        movable = model.scale.is_shared and not alone
        return DataSpec(
            new_cells=data.new_cells_choice or ("keep" if movable else "error"),
            grid=model.grid,
            tiling=grids.tiling_of(model),
        )

    def _stored_serving(self) -> DataSpec:
        """How the model that exists needs its data."""
        return DataSpec(**self._record.get("serving", {}))

    def _check_size(self, design: Design, data: Data) -> None:
        """Refuse a model or a batch that is too large, having built it on the meta device only."""
        strategy = self.trainer.strategy if trainer_of(self) else None
        limit = memory.memory_limit(strategy.root_device if strategy else self.device)
        shards = self.trainer.world_size if isinstance(strategy, ShardedStrategy) else 1
        model: Any = memory.measured_model(
            lambda: design.assemble(self._asked, data), limit, shards
        )
        if data.serving.caps is not None and data.batch_size == data.serving.batch_size:
            return  # The batches were sized for this model.
        if items := min(data.batch_size, data.size("train") * len(model.blocks)):
            item, cells = data.batch("train", [0]), model.blocks[0]
            model = model.to("meta") if len(model.blocks) == 1 else model.to("meta").block(0)
            inputs = [item.get(key) for key in ("values", "times", "covariates")]
            if len(cells) < data.lattice.n_valid:
                inputs = [x if x is None or x.ndim < 3 else x[..., cells, :] for x in inputs]
            # A rollout holds the activations of one horizon at a time.
            steps = item["values"].shape[1] + getattr(model.readout, "horizon", 0)
            inputs = [None if x is None else x[:, :steps] for x in inputs]
            inputs = [None if x is None else x.to("meta") for x in inputs]
            memory.check_batch(model, lambda: model(*inputs), items, limit)

    def _align(self, data: Data) -> None:
        data.align_to(self._record["signature"], self._stored_serving())
        self.check(data)
        grids.check_can_move(self.model, data)
        trainer = trainer_of(self)
        tests = trainer and trainer.state.fn in (TrainerFn.TESTING, TrainerFn.PREDICTING)
        self._move_to(data.reader_of("test" if tests else "train"))

    def _move_to(self, reader: Reader) -> None:
        """Run the model on the cells that ``reader`` serves. A test set may have its own."""
        if self._aligned.get("lattice") is not reader.lattice:
            self._aligned = {"lattice": reader.lattice, "static": reader.info.static}
            static.warn_of_new_words(reader.info.static, self.model.features)
        if self.cell_weights:  # They are read at first use, as data to predict for needs none.
            self._aligned["reader"] = reader
        self._running  # noqa: B018 - a model that cannot move is refused now.
        # The moved model copies the stored scales, which may yet be set or loaded.
        del self._aligned["made for"]

    @property
    def _running(self) -> Model:
        """``.model`` on the lattice of the data, which may have new cells. They share weights."""
        model, aligned = self.model, self._aligned
        if not aligned:
            return model
        weight = model.readout.norm.weight
        if aligned.get("made for") != (key := (id(model), weight.device, weight.dtype)):
            given = static.encoded(aligned["static"], model.features)
            same = aligned["lattice"] == model.lattice and given is None
            moved = None if same else model.sharing_weights_on(aligned["lattice"], given)
            aligned.update({"made for": key, "model": moved})
        moved = aligned["model"]
        if moved is not None and moved.training != model.training:
            moved.train(model.training)
        return moved or model

    @property
    def runs_in_blocks(self) -> bool:
        """Whether the data's lattice, which may have outgrown the model's, is cut into blocks."""
        return len(self._running.blocks) > 1

    @only_on_the_class
    def load_from_checkpoint(cls: Any, checkpoint_path: Any, *arguments: Any, **named: Any) -> Any:
        """As Lightning's, but a damaged file is refused."""
        require_intact(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *arguments, **named)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store, as plain values, the model's config and what its data looked like."""
        checkpoint[RECORD_KEY] = self._record

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the checkpoint's model, and have the data served on its lattice."""
        stored = checkpoint.get(RECORD_KEY)
        if stored is None:
            raise ValueError("This checkpoint was not written by a td_lightning task.")
        self._restore(stored)
        if trainer_of(self) is not None:
            self._align(self.data)

    def _restore(self, stored: dict[str, Any]) -> None:
        if stored["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"The checkpoint has format version {stored['version']}, and this td-lightning "
                f"reads up to version {VERSION}. Upgrade td-lightning."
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
            weights.freeze_parts(self.model, self._freeze, stored.get("kept", []))
        self._record, self._aligned = stored, {}


def _attach_record(task: ModelHolder, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[RECORD_KEY] = task._record


def _build_from_record(
    task: ModelHolder, state: object, prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    if not task._record and metadata.get(RECORD_KEY):
        task._restore(metadata[RECORD_KEY])


def _check_same_options(asked: Mapping[str, Spec], stored: Mapping[str, Spec]) -> None:
    """Refuse an option that differs from the checkpoint's. One left unset takes its value."""
    for part, options in asked.items():
        for key, now in options.items():
            if now != (then := stored[part].get(key, "not set")):
                raise ValueError(
                    f"{part}.{key} is {now} here and {then} in the checkpoint, whose weights are "
                    "for that model. Set it back, or train from the start with no ckpt_path."
                )
