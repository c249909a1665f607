"""What all data modules share: the lattice, scaling, alignment, and sharded loaders."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, cast

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from data_modules.augmentation.base import Canvas
from data_modules.augmentation.geometric import Flip
from data_modules.augmentation.recipe import AugmentSpec, Recipe
from data_modules.batching.blocks import lattices_of_blocks
from data_modules.batching.draws import seeded
from data_modules.batching.loaders import Batch, Loader, Shards, TrainingLoader
from data_modules.batching.spec import DataSpec
from data_modules.batching.splits import SPLITS, Splits
from data_modules.reading.alignment import signature_of
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import SCALINGS, Scaling, ScalingHook, per_cell
from data_modules.sources.arrays.runs import RunsOf
from data_modules.sources.arrays.source import ArraySource
from data_modules.sources.info import SourceInfo
from data_modules.utils import permutation
from td_core.checks import one_of, positive
from td_core.data import LatticeSource, TensorSource
from td_core.lattice import Lattice

ScalingChoice = Literal["cell", "feature", "none"] | ScalingHook
NewCells = Literal["keep", "error", "drop"]
_BATCH_SIZE = 16
_STAGES = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


class LatticeDataModule(LightningDataModule, ABC):
    """The base of the data modules. Batches are dicts of packed tensors, in the data's units.

    It shards by itself. Training follows an order seeded by ``seed_everything`` and the epoch;
    evaluation serves each item once. A rank with no share of a batch gets a filler, which has
    ``index == -1`` and no observed target.

    Each global batch is divided among the ranks, so two ranks see what one process sees at twice
    the batch size. A resumed run continues at the next batch. A ``LightningModule`` of your own
    should count nothing for a filler. The loaders are sized iterables, not ``DataLoader``s.
    ``data.batch(split, indices)`` gives chosen items on any rank, and ``data.rows[start:stop]`` the
    data itself.

    Args:
        batch_size: Items per batch on each device.
        scaling: ``cell``, ``feature``, ``none``, or a function from the training rows to a
            ``Scaling``.
        new_cells: What to do with cells that a checkpoint does not know: ``keep``, ``error`` or
            ``drop``. By default as in training, and ``keep`` where the model allows.
        num_workers: Processes that read batches ahead. Data held in memory needs none.
        augment: Random changes to each training batch, in order.
    """

    def __init__(
        self,
        batch_size: int | None,
        scaling: ScalingChoice | None,
        new_cells: NewCells | None,
        num_workers: int,
        augment: AugmentSpec = None,
    ) -> None:
        super().__init__()
        self._recipe, self._block_lattices = Recipe(augment), cast(Any, (None, []))
        if batch_size is not None:
            positive(batch_size=batch_size)
        if not isinstance(num_workers, int) or num_workers < 0:
            raise ValueError(f"num_workers must be 0 or more, not {num_workers!r}.")
        one_of("new_cells", new_cells or "keep", ("keep", "error", "drop"))
        if not callable(scaling):
            one_of("scaling", scaling or "cell", SCALINGS)
        self._batch_size, self.num_workers = batch_size, num_workers
        self.scaling_choice, self.new_cells_choice = scaling, new_cells
        self._scaling_hook = scaling if callable(scaling) else SCALINGS[scaling or "cell"]
        self.spec = DataSpec()
        self.cap_epochs: bool | None = None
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
    def batch_size(self) -> int:
        """Items per batch on each device."""
        return self._batch_size or self.spec.batch_size or _BATCH_SIZE

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._batch_size = size

    @property
    def new_cells(self) -> str:
        """What is done with cells that a checkpoint does not know."""
        return self.new_cells_choice or self.spec.new_cells

    @new_cells.setter
    def new_cells(self, choice: NewCells | None) -> None:
        self.new_cells_choice = choice

    @property
    def lattice(self) -> Lattice:
        """The cells that batches hold, in packed order."""
        return self._served.reader.lattice

    def reader_of(self, split: str) -> Reader:
        """What serves a split. Its ``lattice`` differs for a test set at another resolution."""
        return self._served.reader_of(split)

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
        """``(n_valid, F)``: what a model that stores its scale should scale its inputs by."""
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
        with nullcontext() if self.reader_of(split).deterministic else seeded(0):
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
            "grid": " x ".join(info.grid),
            "periodic": ", ".join(lattice.periodic),
            "targets" if lattice.time else "features": ", ".join(info.targets),
            "past-only covariates": ", ".join(info.past),
            "known-ahead covariates": ", ".join(info.known),
            "static covariates": ", ".join(info.static),
            **self._served.describe(),
        }
        return {name: text for name, text in rows.items() if text}

    def signature(self) -> dict[str, Any]:
        """The lattice, features, categories, classes and step, as plain values."""
        return signature_of(self.lattice, self.info) | {"classes": None}

    def align_to(self, signature: Mapping[str, Any], spec: DataSpec | None = None) -> None:
        """Serve the data on a stored ``signature()``, matched by label, or refuse it by name.

        A task also passes ``spec``, which says how its model needs the data.
        """
        spec = spec or self.spec
        if self._reading is not None and (
            signature == self.signature() or (signature, spec) == (self._signature, self.spec)
        ):
            self.serve(spec)
            return
        before = self._signature, self._reading, self.spec
        self._signature, self._reading, self.spec = signature, None, spec
        try:
            self.setup()
        except ValueError:
            self._signature, self._reading, self.spec = before
            raise

    def serve(self, spec: DataSpec) -> None:
        """Serve the data, on the lattice that it has, as ``spec`` says."""
        self.spec = spec

    def n_items(self, split: str, fitting: bool = False) -> int:
        """How many items a loader serves. A fit's epochs and validations may be capped."""
        served = self._served
        capped = self.spec.cap_epochs if self.cap_epochs is None else self.cap_epochs
        size = served.n_items(split)
        return min(size, served.cap(split)) if capped and fitting else size

    def items(self, split: str, indices: Sequence[int] | Tensor) -> Batch:
        """The given items of a split's loader: as ``batch`` gives them, or blocks of those."""
        return self._served.items(split, torch.as_tensor(indices, dtype=torch.long))

    def train_dataloader(self) -> TrainingLoader:
        """Training batches, in a new order each epoch."""
        seed = int(os.getenv("PL_GLOBAL_SEED", 0))
        if self._training is not None and self.trainer and self._training.trainer is self.trainer:
            # A run that reloads its loaders keeps its seed, which may be a checkpoint's.
            seed = self._training.seed
        plain = self._loader("train")
        self._check_recipe()
        # A user's source may be tied to the thread that opened it; a copy in memory is not.
        held, size = isinstance(self.rows, TensorSource), self.n_items("train")
        loader = TrainingLoader(
            plain.fetch,
            plain.shards,
            self.num_workers,
            seed,
            self.trainer,
            size,
            held,
            plain.random,
            self._served.arranged,
        )
        if self._restored:
            loader.load_state_dict(self._restored)
        self._training, self._restored = loader, {}
        return loader

    def _check_recipe(self) -> None:
        if self._recipe:
            stored = getattr(self._served.reader.source, "rows_as_stored", None)
            eight_bits = stored is not None and stored(slice(0, 1)).dtype == torch.uint8
            self._recipe.check(self.lattice, self.info, eight_bits)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Augment a training batch, on its device."""
        if not (self._recipe and self._training and self.trainer and self.trainer.training):
            return batch
        return self._augmented(batch, self._training.place)

    @property
    def flipped_axes(self) -> set[str]:
        """The axes that ``augment`` mirrors with no change of sign."""
        flips = [step for step in self._recipe.steps if isinstance(step, Flip)]
        return {axis for flip in flips if not flip.negate for axis in flip.axes}

    def augmented(self, batch: Batch, seed: int = 0) -> Batch:
        """A batch of the training loader as ``augment`` changes it, to look at or to train on."""
        self._check_recipe()
        return self._augmented(batch, (seed,))

    def _augmented(self, batch: Batch, place: tuple[int, ...]) -> Batch:
        canvas = self._canvas(dict(batch))
        with seeded(*place, 1), torch.no_grad():
            if (device := batch["values"].device).type == "cuda":  # for a transform of the user's
                torch.cuda.default_generators[device.index].manual_seed(torch.initial_seed())
            if "block" not in batch:
                return self._recipe(canvas)
            if self._block_lattices[0] is not self._served:
                self._block_lattices = self._served, lattices_of_blocks(self.lattice, self.spec)
            return self._recipe.in_blocks(canvas, self._block_lattices[1])

    def _canvas(self, batch: Batch) -> Canvas:
        info, std = self.info, self.scaling.std[:, : batch["values"].shape[-1]]
        names = {
            "values": info.targets,
            "targets": info.targets,
            "covariates": info.past + info.known,
        }
        return Canvas(batch, self.lattice, std.to(batch["values"]), names, 0)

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

    def validation_items(self) -> Tensor:
        """The items of a fit's validations: the same whatever the seed, so that losses compare."""
        return permutation(self.n_items("val"))[: self.n_items("val", True)].sort().values

    def _loader(self, split: str) -> Loader:
        served, trainer = self._served, self.trainer
        served.check(split)
        place = getattr(trainer and trainer.strategy, "distributed_sampler_kwargs", None)
        rank, world_size = (place["rank"], place["num_replicas"]) if place else (0, 1)
        validating = split == "val" and trainer is not None and trainer.state.fn == "fit"
        random = served.draws(split)
        if self.spec.tiling and not (split == "train" or validating or self.info.any_size):
            # The model blends its tiles itself, and a large grid is scored one item at a time.
            shards = Shards(served.size(split), 1, rank, world_size)
            return Loader(partial(served.part, split, whole=True), shards, self.num_workers, random)
        size = self.n_items(split, split == "train" or validating)
        sample = self.validation_items() if validating else None
        shards = Shards(size, self._batch_size_of(split), rank, world_size)
        return Loader(partial(served.part, split, sample=sample), shards, self.num_workers, random)

    def _batch_size_of(self, split: str) -> int:
        return self.batch_size

    def close(self) -> None:
        """Close the sources' files, so that they can be written. A later read opens them again."""
        readers = map(self._reading.reader_of, SPLITS) if self._reading else ()
        given = (getattr(self, name, None) for name in ("source", "test_source"))
        for source in (*given, *(reader.source for reader in readers)):
            if isinstance(source, ArraySource | RunsOf):
                source.close()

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
