"""Independent samples on one lattice, with a label each or a target per cell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from data_modules.batching.blocks import blocks_of, joined
from data_modules.batching.loaders import Batch
from data_modules.batching.spec import DataSpec
from data_modules.batching.splits import SPLITS, Splits, check_counts, check_shares, ends_of, unused
from data_modules.modules.base import LatticeDataModule, NewCells, ScalingChoice
from data_modules.reading.alignment import signature_of
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import Scaling
from data_modules.sources.arrays.bare_zarr import rows_of
from data_modules.sources.hub.masks import is_grey
from data_modules.sources.hub.source import HubSource
from data_modules.sources.info import Source, info_of
from data_modules.targets.labels import Kind, Targets
from data_modules.targets.shared import SharedTargets, share
from data_modules.targets.stratify import stratified
from data_modules.utils import listed
from td_core.checks import one_of, plain_arguments
from td_core.data.source import take


class SampleDataModule(LatticeDataModule):
    """Samples that share a lattice and nothing else.

    A batch has ``values (B, N, F)``, ``index (B,)``, which is each sample's row in its source,
    and ``targets``: ``(B,)`` classes, ``(B, N)`` classes per cell, with -1 for none, or
    ``(B, N, K)`` floats per cell, with NaN for none. Prediction runs over the test split, or
    over every sample of a source that has no targets.

    Args:
        source: A ``data_modules.HubSource`` or ``ArraySource``, or any object with ``lattice``,
            ``__len__`` and ``__getitem__(slice)``.
        targets: An array or a ``.npy`` path, ``(n,)``, ``(n, *shape)`` or ``(n, *shape, K)``.
            The task decides whether those per cell are classes. By default, the source's own
            ``targets``.
        test_source: A separate test set, with its own ``targets``.
        test_split: Instead of ``test_source``, the split of a ``HubSource`` to test on.
        split: Fractions or counts for training, validation and test: by default 0.8, 0.1, 0.1.
            With a separate test set it has the first two, by default 0.9, 0.1.
        shuffle: Draw the splits at random, alike in every run and with each class in the same
            shares. If false they follow the rows.
        classes: Names for the targets 0, 1, 2, ... By default the source's own ``classes``, or
            else the distinct targets.
        unlabelled: The target that means "no class": a number, a word or a mask's colour.
        batch_size: Samples per batch on each device.
        scaling: ``feature``, ``cell``, ``none``, or a function from the training rows to a
            ``Scaling``.
        new_cells: What to do with cells that a checkpoint does not know: ``keep``, ``error`` or
            ``drop``. By default as in training, and ``keep`` where the model allows.
        num_workers: Processes that read batches ahead. Data held in memory needs none.
    """

    @plain_arguments("source", "targets", "test_source")
    def __init__(
        self,
        source: Source,
        targets: Any = None,
        test_source: Source | None = None,
        test_split: str | None = None,
        split: Sequence[int | float] | None = None,
        shuffle: bool = True,
        classes: Sequence[str | int] | None = None,
        unlabelled: int | str | None = -1,
        batch_size: int = 32,
        scaling: ScalingChoice = "feature",
        new_cells: NewCells | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, scaling, new_cells, num_workers)
        if test_split is not None:
            test_source = _other_split(source, test_split, test_source)
        usual = (0.8, 0.1, 0.1) if test_source is None else (0.9, 0.1)
        self.split = usual if split is None else split
        parts = "three" if test_source is None else "(beside a separate test set) two"
        check_shares(self.split, len(usual), f"{parts} fractions that sum to 1, or as many counts")
        self._names = None if classes is None else tuple(map(str, classes))
        if self._names and (isinstance(classes, str) or len(set(self._names)) < len(self._names)):
            raise ValueError(f"classes must be a list of different names, not {classes!r}.")
        self.source, self.targets, self.test_source = source, targets, test_source
        self.shuffle, self.unlabelled = shuffle, unlabelled
        self._kind: Kind | None = None

    def read_targets_as(self, kind: Kind) -> None:
        """Read targets per cell as ``classes`` or as ``numbers``, whatever type they are stored in.

        A task calls this. Otherwise integers are classes, and floating-point values are numbers.
        """
        one_of("kind of targets", kind, ("classes", "numbers"))
        if self._reading is not None and kind != self._samples.kind:
            self._reading = None
        self._kind = kind

    def setup(self, stage: str | None = None) -> None:
        """Open the data as the trainer's task needs it, and check it for ``stage``."""
        # Lightning sets the data up before any hook of the task that runs on every rank.
        task = self.trainer.lightning_module if self.trainer and stage else None
        if kind := getattr(task, "targets_are", None):
            self.read_targets_as(kind)
        super().setup(stage)

    def _read(self, signature: Mapping[str, Any] | None) -> Splits:
        kind = self._kind
        if signature and (signature["classes"] or signature.get("target_names")):
            kind = "classes" if signature["classes"] else "numbers"
        sets = [self._open(self.source, self.targets, signature, kind, self.spec.grid)]
        reader = sets[0].inputs
        if self.test_source is not None:
            try:
                cells = signature_of(reader.lattice, reader.info)
                # A model that cannot change resolution says so itself, once there is one.
                grid = self.spec.grid or reader.info.grid
                sets.append(self._open(self.test_source, None, cells, kind, grid))
            except ValueError as error:
                raise ValueError(f"In test_source: {error}") from None
        given = [each.targets for each in sets if each.targets]
        if not signature and self.unlabelled == -1 and given and given[0].may_be_signs:
            raise ValueError(
                "The labels include -1 and 1. If -1 is a class, set data.unlabelled: null. If it "
                "means no class, list the others in data.classes, as in [0, 1]."
            )
        shared = share(given, signature, self._names)
        if len(sets) > 1:
            reader.note(
                *(
                    f"In the test set: {note}"
                    for note in sets[1].inputs.info.notes
                    if note not in reader.info.notes
                )
            )
        reader.note(*dict.fromkeys(note for each in given for note in each.notes))
        reader.note(*unused(self.split, len(reader), "samples"))
        # A model that was trained on an unstratified split must not be tested on its own samples.
        by_class = signature.get("stratified", False) if signature else True
        served = _Samples(reader, sets[0], sets[-1], shared, self.split, self.shuffle, by_class)
        served.blocks = blocks_of(reader.lattice, self.spec)
        for warning in served.lacking_classes():
            reader.warn(warning)
        return served

    def serve(self, spec: DataSpec) -> None:
        if spec != self.spec:
            self.spec, self._samples.blocks = spec, blocks_of(self.lattice, spec)

    def _open(
        self,
        source: Source,
        array: Any,
        signature: Mapping[str, Any] | None,
        kind: Kind | None,
        grid: Sequence[str],
    ) -> _Set:
        info = replace(info_of(source), timeline=None)
        lattice = source.lattice.with_time(False)
        inputs = Reader(source, lattice, info, signature, self.new_cells, grid)
        names = self._names
        if array is None:
            array, names = (
                getattr(source, "targets", None),
                names or getattr(source, "classes", None),
            )
        if array is None:
            return _Set(inputs, None)
        return _Set(inputs, Targets(rows_of(array), inputs, names, self.unlabelled, kind))

    @property
    def _samples(self) -> _Samples:
        return cast(_Samples, self._served)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class number; None if the targets are numbers to regress."""
        return self._samples.shared.classes

    def class_numbers(self) -> list[int]:
        """The number that stands for each class in the targets; its position, if none does."""
        classes = self.classes or ()
        given = self._names or getattr(self.reader_of("predict").source, "classes", None) or ()
        if given and set(classes) <= set(given):
            return [given.index(name) for name in classes]
        if all(name.removeprefix("-").isdecimal() for name in classes):
            return list(map(int, classes))
        return list(range(len(classes)))

    @property
    def target_names(self) -> tuple[str, ...] | None:
        """The names of the K numbers to regress per cell; None for classes."""
        return self._samples.shared.value_names

    @property
    def target_scaling(self) -> Scaling:
        """``(n_valid, K)``: the z-scale of the numbers to regress, over all training cells."""
        return self._samples.target_scaling

    def signature(self) -> dict[str, Any]:
        """The lattice, features, classes or targets' names, and kind of split, as plain values."""
        plain = super().signature() | {
            "classes": list(self.classes) if self.classes else None,
            "target_names": list(self.target_names) if self.target_names else None,
        }
        if self._signature and self._signature["version"] < 2:
            return plain
        return plain | {
            "version": max(2, cast(int, plain["version"])),
            "stratified": self._samples.by_class,
            "colours": dict(self._samples.shared.colours),
        }


def _other_split(source: Source, split: str, test_source: Source | None) -> HubSource:
    if test_source is not None:
        raise ValueError("Give test_source or test_split, not both.")
    if not isinstance(source, HubSource):
        raise ValueError("test_split needs a HubSource. Give any other test set as test_source.")
    return source.with_split(split)


@dataclass
class _Set:
    inputs: Reader
    targets: Targets | None


@dataclass
class _Samples(Splits):
    main: _Set
    test: _Set
    shared: SharedTargets
    split: Sequence[Any]
    shuffle: bool
    by_class: bool
    blocks: Sequence[Tensor] = ()

    @property
    def kind(self) -> Kind:
        return "classes" if self.shared.value_names is None else "numbers"

    @cached_property
    def rows(self) -> dict[str, Tensor]:
        n = len(self.reader)
        # A row's key does not depend on n, so adding rows moves few old ones to another split.
        keys = np.random.default_rng(0).random(n) if self.shuffle else np.arange(n)
        ends, targets = [min(end, n) for end in ends_of(self.split, n)], self.main.targets
        if self.shuffle and self.by_class and targets and targets.cells is None:
            sizes = np.diff([0, ends[0], ends[1], ends[-1], n]).tolist()
            order = np.argsort(stratified(keys, targets.codes, sizes))
        else:
            order = keys.argsort()
        parts = torch.from_numpy(order).tensor_split(ends)
        rows = {split: part.sort().values for split, part in zip(SPLITS, parts, strict=False)}
        whole = torch.arange(len(self.test.inputs))
        if self.test is not self.main:
            rows["test"] = whole
        rows["predict"] = rows["test"] if self.test.targets and len(rows["test"]) else whole
        return rows

    @cached_property
    def target_scaling(self) -> Scaling:
        if self.shared.value_names is None:
            raise ValueError("Only numbers to regress have a scale, and these targets are none.")
        targets = self.main.targets
        if targets is None:
            shape = (self.reader.lattice.n_valid, len(self.shared.value_names))
            return Scaling(torch.zeros(shape), torch.ones(shape))
        return targets.scaling(self.training_rows())

    def _set(self, split: str) -> _Set:
        return self.main if split in ("train", "val") else self.test

    def reader_of(self, split: str) -> Reader:
        return self._set(split).inputs

    def lacking_classes(self) -> list[str]:
        """A warning for the classes that a split has no sample of."""
        splits_of: dict[tuple[str, ...], list[str]] = {}
        for split in SPLITS if self.shared.classes else ():
            if (targets := self._set(split).targets) and self.size(split):
                seen, classes = targets.classes_in(self.rows[split]), self.shared.classes or ()
                lacking = tuple(name for i, name in enumerate(classes) if i not in seen)
                splits_of.setdefault(lacking, []).append(split)
        return [
            f"No {' or '.join(splits)} sample has the class(es) {listed(lacking, 20)}, so "
            + (
                "training cannot learn them"
                if "train" in splits
                else "the scores do not show how well they are recognised"
            )
            + ". Add samples of them, or change split."
            for lacking, splits in splits_of.items()
            if lacking
        ]

    def size(self, split: str) -> int:
        return len(self.rows[split])

    def n_items(self, split: str) -> int:
        return self.size(split) * (len(self.blocks) if split in ("train", "val") else 1)

    def items(self, split: str, indices: Tensor) -> Batch:
        """An item is one crop of one sample."""
        if self.n_items(split) == self.size(split):
            return self.batch(split, indices)
        parts = []
        for item in indices.sort().values.tolist():
            number, sample = divmod(item, self.size(split))
            cells, whole = self.blocks[number], self.batch(split, torch.tensor([sample]))
            part = {key: x[:, cells] if x.ndim > 1 else x for key, x in whole.items()}
            parts.append(part | {"block": torch.tensor([number]), "cells": cells[None]})
        return joined(parts, max(map(len, self.blocks)), axis=1)

    def training_rows(self) -> Tensor:
        return self.rows["train"]

    def check(self, split: str) -> None:
        if split == "predict" or (split == "val" and not self.split[1]):
            return
        inputs, targets = self._set(split).inputs, self._set(split).targets
        if targets is None:
            raise ValueError(
                f"The {split} samples have no targets, so they can only be predicted for. Give "
                "targets to the data module or to its source."
            )
        check_counts(self.split, len(self.reader), "samples")
        if not self.size(split):
            raise ValueError(
                f"split {list(self.split)} leaves {split} none of the {len(inputs):,} samples. "
                "Change split, or give more data."
            )
        if not targets.any_observed(self.rows[split]):
            raise ValueError(f"No {split} sample has a target. Change split, or check the data.")
        if split == "train" and self.shared.misnamed:
            raise ValueError(self.shared.misnamed)
        if split == "train" and (classes := self.shared.classes) and len(classes) < 2:
            raise ValueError(
                f"The targets have one class, {classes[0]!r}, and training needs two. If the "
                "other is -1, set data.unlabelled: null."
            )

    def batch(self, split: str, indices: Tensor) -> Batch:
        rows, source = self.rows[split][indices], self._set(split)
        batch = {"values": take(source.inputs.rows, rows), "index": rows}
        if source.targets:
            batch["targets"] = source.targets.take(rows)
        return batch

    def describe(self) -> dict[str, str]:
        rows = {"targets": ", ".join(self.shared.value_names or ())}
        if classes := self.shared.classes:
            rows["classes"] = f"{len(classes):,}: {listed(classes, 20)}"
        if any(not is_grey(c) and c != name for name, c in self.shared.colours.items()):
            colours = [self.shared.colours.get(name, "none") for name in classes or ()]
            rows["their colours"] = listed(colours, 20)
        return rows | {split: f"{self.size(split):,} samples" for split in SPLITS}
