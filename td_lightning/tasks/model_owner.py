"""The part of every task that builds its model, restores it, and fits the data to it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from data_modules import LatticeDataModule
from data_modules.batching.spec import DataSpec
from data_modules.reading.reader import Reader
from td_core.checkpoint import BUILTIN, rebuild, require_intact
from td_core.checks import plain_value
from td_core.config import to_config
from td_core.parallel.model import SplitModel
from td_core.pipeline.model import Model
from td_lightning.factory import build, grids
from td_lightning.factory.aligned import AlignedModel
from td_lightning.factory.built_backbone import BuiltBackbone
from td_lightning.factory.design import Design, plain_spec
from td_lightning.factory.model_state import KEY, ModelState
from td_lightning.factory.weights import design_from, freeze_parts, read_weights
from td_lightning.internals import load_from_checkpoint, trainer_of
from td_lightning.training.distributed.fsdp import ShardedStrategy
from td_lightning.training.distributed.lattice_parallel import lattice_group, ranks_per_lattice
from td_lightning.training.optim.module import TrainingModule
from td_lightning.training.optim.optimiser import Optimisation
from td_lightning.training.resources.memory import memory_limit

Data = TypeVar("Data", bound=LatticeDataModule)
Freeze = bool | str | Sequence[str]


class _OnlyOnTheClass(classmethod):
    """Refuses a call on an instance, which would leave that instance as it was."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        def refuse(*_: Any, **__: Any) -> None:
            raise TypeError(f"{self.__name__} cannot be called on an instance. Use its class.")

        return super().__get__(None, owner) if instance is None else refuse


class ModelOwner(TrainingModule, ABC, Generic[Data]):
    """Has a ``.model`` once there is data to build it for, or a checkpoint to take it from."""

    kind: ClassVar[str]
    data_class: ClassVar[type[LatticeDataModule]]

    model: Model
    model_state: ModelState  # Both exist once there is data, or a checkpoint.

    def __init__(
        self,
        optimisation: Optimisation,
        parts: Mapping[str, Any],
        weights: str | None,
        freeze: Freeze,
    ) -> None:
        super().__init__(optimisation)
        start = None if weights is None else os.fspath(weights)
        start = BUILTIN.get(start or "", start)  # The alias may move on, so it is never stored.
        # What a checkpoint holds in place of some arguments.
        self._recorded_as: dict[str, Any] = {} if start is None else {"weights": start}
        self._built: BuiltBackbone | None = None
        if isinstance(parts["backbone"], nn.Module):
            if start is not None:
                raise ValueError("A built backbone brings its weights. Give it, or model.weights.")
            self._built = BuiltBackbone(parts["backbone"])
            freeze = self._built.frozen_with(freeze)
            self._recorded_as = {"backbone": self._built.spec, "freeze": freeze}
            parts = {**parts, "backbone": self._built.spec}
        if freeze is True and weights is None:
            raise ValueError("model.freeze: true freezes what model.weights gives. Set that too.")
        self._asked = {name: plain_spec(name, spec) for name, spec in parts.items()}
        self._weights, self._freeze = start, plain_value(freeze)
        self._aligned: AlignedModel | None = None
        self._splits: dict[object, SplitModel] = {}  # the latest one
        # Spawned ranks hand back only a state_dict, to a process that has built no model.
        self.register_state_dict_post_hook(_attach_state)
        self.register_load_state_dict_pre_hook(_build_from_state)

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
        source = None if start is None else read_weights(start)
        if self._built:
            start, source = "the given backbone", self._built.for_lattice(data.lattice)
        design = self._design_for(source, data)
        if source is not None:
            design = design_from(source, design, self._asked, data.lattice)
        if (
            ranks_per_lattice(trainer_of(self)) > 1
        ):  # In place of the crops and blocks of large data.
            design = replace(design, features=design.features | {"crop": None, "block_cells": None})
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
        slabs = ranks_per_lattice(trainer_of(self))
        build.check_size(design, self._asked, data, limit, shards, slabs)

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
        self._splits = {}

    def _split(self, model: Model) -> Model:
        """``model`` over the ranks that share the lattice, if any do."""
        if (group := lattice_group(trainer_of(self))) is None:
            return model
        if (key := (id(model), self.device, self.dtype)) not in self._splits:
            with torch.inference_mode(False):
                self._splits = {key: SplitModel(model, group)}
        return self._splits[key].follow()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_splits": {}}  # A process group cannot be copied.

    @property
    def _running(self) -> Model:
        """``.model`` on the lattice of the data, which may have new cells. They share weights."""
        return self._aligned(self.model) if self._aligned else self.model

    @property
    def runs_in_blocks(self) -> bool:
        """Whether the data's lattice, which may have outgrown the model's, is cut into blocks."""
        return len(self._running.blocks) > 1

    @_OnlyOnTheClass
    def load_from_checkpoint(cls: Any, checkpoint_path: Any, *arguments: Any, **named: Any) -> Any:
        """As Lightning's, but a damaged file is refused."""
        require_intact(checkpoint_path)
        return load_from_checkpoint(cls, checkpoint_path, *arguments, **named)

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


def _attach_state(task: ModelOwner, weights: object, prefix: str, metadata: dict[str, Any]) -> None:
    if hasattr(task, "model_state"):
        metadata.update(task.model_state.entry())


def _build_from_state(
    task: ModelOwner, weights: object, prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    if not hasattr(task, "model_state") and metadata.get(KEY):
        task._restore(ModelState.of(metadata))
