"""What all data modules share: the lattice, scaling, alignment, and sharded loaders."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from data_modules.batching.samplers import Batch, Loader, Shards, TrainingLoader
from data_modules.batching.splits import SPLITS
from data_modules.reading.alignment import signature_of
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import SCALINGS, Scaling, ScalingHook, per_cell
from data_modules.sources.info import SourceInfo
from td_core.checks import one_of, positive
from td_core.data import LatticeSource
from td_core.lattice import Lattice

ScalingChoice = Literal["cell", "feature", "none"] | ScalingHook
NewCells = Literal["error", "drop"]
_STAGES = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


@dataclass
class Splits(ABC):
    """One reading of the data, split up. It holds no trainer, so workers can be sent it."""

    reader: Reader
    _scalings: dict[ScalingHook, Scaling] = field(default_factory=dict, init=False)

    @abstractmethod
    def size(self, split: str) -> int:
        """The number of items in a split, or in ``predict``."""

    @abstractmethod
    def check(self, split: str) -> None:
        """Refuse a split that cannot be served."""

    @abstractmethod
    def batch(self, split: str, indices: Tensor) -> Batch:
        """The given items of a split."""

    @abstractmethod
    def training_rows(self) -> Tensor:
        """The rows that scaling may be fitted on."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The rows of ``describe`` that are particular to this kind of data."""

    def part(self, split: str, indices: Tensor) -> Batch:
        """A rank's part of a batch, or a filler if that is empty."""
        if len(indices):
            return self.batch(split, indices)
        filler = self.batch(split, torch.tensor([0]))
        filler["index"] = torch.tensor([-1])
        if "targets" in filler:
            # A window with no horizon is its own target.
            key = "targets" if filler["targets"].numel() else "values"
            blank = torch.nan if filler[key].is_floating_point() else -1
            filler[key] = torch.full_like(filler[key], blank)
        return filler

    def scaling(self, hook: ScalingHook) -> Scaling:
        """What ``hook`` fits on the training rows. A word's index is left as it is."""
        if hook not in self._scalings:
            info = self.reader.info
            fitted = self.reader.scaling(hook, self.training_rows())
            words = torch.tensor([name in info.categories for name in info.features])
            mean, std = fitted.mean.masked_fill(words, 0), fitted.std.masked_fill(words, 1)
            self._scalings[hook] = Scaling(mean, std)
        return self._scalings[hook]


class LatticeDataModule(LightningDataModule, ABC):
    """The base of the data modules. Batches are dicts of packed tensors, in the data's units.

    It shards by itself. Training follows an order seeded by ``seed_everything`` and the epoch;
    evaluation serves each item once. A rank with no share of a batch gets a filler, which has
    ``index == -1`` and no observed target.

    Args:
        batch_size: Items per batch on each device.
        scaling: ``cell``, ``feature``, ``none``, or a function from the training rows to a
            ``Scaling``.
        new_cells: What to do with cells that a checkpoint does not know: ``error`` or ``drop``.
        num_workers: Processes that read batches ahead. Data held in memory needs none.
    """

    def __init__(
        self, batch_size: int, scaling: ScalingChoice, new_cells: NewCells, num_workers: int
    ) -> None:
        super().__init__()
        positive(batch_size=batch_size)
        if not isinstance(num_workers, int) or num_workers < 0:
            raise ValueError(f"num_workers must be 0 or more, not {num_workers!r}.")
        one_of("new_cells", new_cells, ("error", "drop"))
        if not callable(scaling):
            one_of("scaling", scaling, SCALINGS)
        self.batch_size, self.new_cells, self.num_workers = batch_size, new_cells, num_workers
        self._scaling_hook = scaling if callable(scaling) else SCALINGS[scaling]
        self._signature: Mapping[str, Any] | None = None
        self._reading: Splits | None = None
        self._training: TrainingLoader | None = None
        self._restored: dict[str, Any] = {}

    @abstractmethod
    def _read(self, signature: Mapping[str, Any] | None) -> Splits:
        """Open the data, on the signature's lattice if there is one."""

    @property
    def _served(self) -> Splits:
        if self._reading is None:
            self._reading = self._read(self._signature)
        return self._reading

    def setup(self, stage: str | None = None) -> None:
        """Open the data, and refuse it if it cannot serve ``stage``.

        With no stage, a first call checks for ``fit``, unless the data is a checkpoint's.
        """
        if stage is None and self._reading is None and self._signature is None:
            stage = "fit"
        served = self._served
        for split in _STAGES[stage] if stage else ():
            served.check(split)

    @property
    def lattice(self) -> Lattice:
        """The cells that batches hold, in packed order."""
        return self._served.reader.lattice

    @property
    def info(self) -> SourceInfo:
        """The features' names and roles, the timeline, and notes on the data."""
        return self._served.reader.info

    @property
    def rows(self) -> LatticeSource:
        """All the data as it is served: packed, float32, and aligned if it has been."""
        return self._served.reader.rows

    @property
    def scaling(self) -> Scaling:
        """``(n_valid, F)``: what a model should scale its inputs by."""
        return self._served.scaling(self._scaling_hook)

    @property
    def z_scale(self) -> Scaling:
        """The training split's z-scale per cell, whatever the hook: the scale of scores."""
        return self._served.scaling(per_cell)

    def size(self, split: str) -> int:
        """The number of items in ``train``, ``val``, ``test`` or ``predict``, over all ranks."""
        one_of("split", split, (*SPLITS, "predict"))
        return self._served.size(split)

    def batch(self, split: str, indices: Sequence[int] | Tensor) -> Batch:
        """The given items of a split, whatever this process's rank."""
        size, indices = self.size(split), torch.as_tensor(indices, dtype=torch.long)
        if not len(indices) or indices.min() < -size or indices.max() >= size:
            raise ValueError(f"Choose among the {size} items of {split}, not {indices.tolist()}.")
        return self._served.batch(split, indices % size)

    def describe(self) -> dict[str, str]:
        """What was read and how it is split, as rows of text."""
        lattice, info = self.lattice, self.info
        axes = [
            f"{name} ({size:,})" for name, size in zip(lattice.names, lattice.shape, strict=True)
        ]
        density = 100 * lattice.n_valid / lattice.n_cells
        rows = {
            "axes": " x ".join(axes) or "none",
            "cells": f"{lattice.n_valid:,} of {lattice.n_cells:,} ({density:.3g}%)",
            "targets" if lattice.time else "features": ", ".join(info.targets),
            "past-only covariates": ", ".join(info.past),
            "known-ahead covariates": ", ".join(info.known),
            **self._served.describe(),
        }
        return {name: text for name, text in rows.items() if text}

    def signature(self) -> dict[str, Any]:
        """The lattice, features, categories, classes and step, as plain values."""
        return signature_of(self.lattice, self.info) | {"classes": None}

    def align_to(self, signature: Mapping[str, Any]) -> None:
        """Serve the data on a stored ``signature()``, matched by label, or refuse it by name."""
        if self._reading is not None and signature == self.signature():
            return
        before = self._signature, self._reading
        self._signature, self._reading = signature, None
        try:
            self.setup()
        except ValueError:
            self._signature, self._reading = before
            raise

    def train_dataloader(self) -> TrainingLoader:
        """Training batches, in a new order each epoch."""
        seed = int(os.getenv("PL_GLOBAL_SEED", 0))
        if self._training is not None and self.trainer and self._training.trainer is self.trainer:
            # A run that reloads its loaders keeps its seed, which may be a checkpoint's.
            seed = self._training.seed
        plain = self._loader("train")
        loader = TrainingLoader(plain.fetch, plain.shards, self.num_workers, seed, self.trainer)
        if self._restored:
            loader.load_state_dict(self._restored)
        self._training, self._restored = loader, {}
        return loader

    def val_dataloader(self) -> Loader | list[Loader]:
        """Validation batches, in order; no loader at all if the split asks for none."""
        loader = self._loader("val")
        return loader if len(loader) else []

    def test_dataloader(self) -> Loader:
        """Test batches, in order."""
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        """Batches to predict for, in order."""
        return self._loader("predict")

    def _loader(self, split: str) -> Loader:
        served, trainer = self._served, self.trainer
        served.check(split)
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        shards = Shards(served.size(split), self.batch_size, rank, world_size)
        return Loader(partial(served.part, split), shards, self.num_workers)

    def state_dict(self) -> dict[str, Any]:
        """The place in the training order."""
        if self._restored or self._training is None:
            return self._restored
        return self._training.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next training loader continue from a ``state_dict()``."""
        # Testing restores a checkpoint too, and that must not steer a later fit.
        if not self.trainer or self.trainer.state.fn in (None, TrainerFn.FITTING):
            self._restored = dict(state_dict)
