"""Independent samples on one lattice, with a label each or a target per cell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from data_modules.alignment import listed, signature_of
from data_modules.base import LatticeDataModule, NewCells, ScalingChoice, Served
from data_modules.grids import NpyRows
from data_modules.hub import HubSource
from data_modules.info import Source, info_of
from data_modules.reading import Reader
from data_modules.samplers import Batch
from data_modules.scaling import Scaling
from data_modules.splits import SPLITS, check_counts, check_shares, ends_of, unused
from data_modules.targets import Targets
from td_core.data.source import take
from td_core.data.table import natural_key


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
            Words and integers are classes. By default, the source's own ``targets``.
        test_source: A separate test set, with its own ``targets``.
        test_split: Instead of ``test_source``, the split of a ``HubSource`` to test on.
        split: Fractions or counts for training, validation and test: by default 0.8, 0.1, 0.1.
            With a separate test set it has the first two, by default 0.9, 0.1.
        shuffle: Draw the splits at random, alike in every run. If false they follow the rows.
        classes: Names for the targets 0, 1, 2, ... By default the source's own ``classes``, or
            else the distinct targets.
        unlabelled: The target that means "no class".
        batch_size: Samples per batch on each device.
        scaling: ``feature``, ``cell``, ``none``, or a function from the training rows to a
            ``Scaling``.
        new_cells: What to do with cells that a checkpoint does not know: ``error`` or ``drop``.
        num_workers: Processes that read batches ahead. Data held in memory needs none.
    """

    def __init__(
        self,
        source: Source,
        targets: Any = None,
        test_source: Source | None = None,
        test_split: str | None = None,
        split: Sequence[int | float] | None = None,
        shuffle: bool = True,
        classes: Sequence[str | int] | None = None,
        unlabelled: int | None = -1,
        batch_size: int = 32,
        scaling: ScalingChoice = "feature",
        new_cells: NewCells = "error",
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

    def _read(self, signature: Mapping[str, Any] | None) -> Served:
        sets = [self._open(self.source, self.targets, signature)]
        reader = sets[0].inputs
        if self.test_source is not None:
            try:
                sets.append(
                    self._open(self.test_source, None, signature_of(reader.lattice, reader.info))
                )
            except ValueError as error:
                raise ValueError(f"In test_source: {error}") from None
        given = [each.targets for each in sets if each.targets]
        if len({(each.cells is None, each.classes is None) for each in given}) > 1:
            raise ValueError("source and test_source have different kinds of target; use one kind.")
        classes, names = _agree(given, signature)
        if any(each.has_unlabelled for each in given):
            reader.note(
                f"The target {self.unlabelled} counts as no class. If it is one, set the data "
                "module's unlabelled to null."
            )
        reader.note(*unused(self.split, len(reader), "samples"))
        return _Samples(reader, sets[0], sets[-1], classes, names, self.split, self.shuffle)

    def _open(self, source: Source, array: Any, signature: Mapping[str, Any] | None) -> _Set:
        info = replace(info_of(source), timeline=None)
        lattice = source.lattice.with_time(False)
        inputs = Reader(source, lattice, info, signature, drop_new=self.new_cells == "drop")
        names = self._names
        if array is None:
            array, names = (
                getattr(source, "targets", None),
                names or getattr(source, "classes", None),
            )
        if array is None:
            return _Set(inputs, None)
        return _Set(inputs, Targets(NpyRows.if_path(array), inputs, names, self.unlabelled))

    @property
    def _samples(self) -> _Samples:
        return cast(_Samples, self._served)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class number; None if the targets are numbers to regress."""
        return self._samples.classes

    @property
    def target_names(self) -> tuple[str, ...] | None:
        """The names of the K numbers to regress per cell; None for classes."""
        return self._samples.target_names

    @property
    def target_scaling(self) -> Scaling:
        """``(n_valid, K)``: the z-scale of the numbers to regress, over all training cells."""
        return self._samples.target_scaling

    def signature(self) -> dict[str, Any]:
        """The lattice, features, categories, and classes or targets' names, as plain values."""
        return super().signature() | {
            "classes": list(self.classes) if self.classes else None,
            "target_names": list(self.target_names) if self.target_names else None,
        }


def _other_split(source: Source, split: str, test_source: Source | None) -> HubSource:
    if test_source is not None:
        raise ValueError("Give test_source or test_split, not both.")
    if not isinstance(source, HubSource):
        raise ValueError("test_split needs a HubSource. Give any other test set as test_source.")
    return source.with_split(split)


def _agree(
    given: list[Targets], signature: Mapping[str, Any] | None
) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """The classes, or else the regressed targets' names, that all the sets will be served by."""
    if signature:
        classes, names = signature["classes"], signature["target_names"]
    elif not given:
        classes = names = None
    elif given[0].classes is None:
        classes, names = None, given[0].value_names
    else:
        classes, names = given[0].classes, None
        if not set(given[-1].classes or ()) <= set(classes):
            classes = sorted({*classes, *(given[-1].classes or ())}, key=natural_key)
    for targets in given:
        if (targets.classes is None) != (classes is None):
            kinds = ("numbers to regress", "classes")[:: 1 if classes is None else -1]
            raise ValueError(
                f"The model was trained on {kinds[0]}, and the data's targets are {kinds[1]}. "
                "Integers are classes, and floating-point numbers are regressed."
            )
        if classes is None:
            targets.order_by(names)
        else:
            targets.number_by(classes)
    return None if classes is None else tuple(classes), None if names is None else tuple(names)


@dataclass
class _Set:
    inputs: Reader
    targets: Targets | None


@dataclass
class _Samples(Served):
    main: _Set
    test: _Set
    classes: tuple[str, ...] | None
    target_names: tuple[str, ...] | None
    split: Sequence[Any]
    shuffle: bool

    @cached_property
    def rows(self) -> dict[str, Tensor]:
        n = len(self.reader)
        # A row's key does not depend on n, so adding rows moves few old ones to another split.
        keys = np.random.default_rng(0).random(n) if self.shuffle else np.arange(n)
        order = torch.from_numpy(keys.argsort())
        parts = order.tensor_split(ends_of(self.split, n))
        rows = {split: part.sort().values for split, part in zip(SPLITS, parts, strict=False)}
        whole = torch.arange(len(self.test.inputs))
        if self.test is not self.main:
            rows["test"] = whole
        rows["predict"] = rows["test"] if self.test.targets and len(rows["test"]) else whole
        return rows

    @cached_property
    def target_scaling(self) -> Scaling:
        if self.target_names is None:
            raise ValueError("Only floating-point targets per cell have a scale; these have none.")
        targets = self.main.targets
        if targets is None:
            shape = (self.reader.lattice.n_valid, len(self.target_names))
            return Scaling(torch.zeros(shape), torch.ones(shape))
        return targets.scaling(self.training_rows())

    def _set(self, split: str) -> _Set:
        return self.main if split in ("train", "val") else self.test

    def size(self, split: str) -> int:
        return len(self.rows[split])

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
        if split == "train" and self.classes is not None and len(self.classes) < 2:
            raise ValueError(
                f"The targets have one class, {self.classes[0]!r}, and training needs two. If the "
                "other is -1, set unlabelled to null."
            )

    def batch(self, split: str, indices: Tensor) -> Batch:
        rows, source = self.rows[split][indices], self._set(split)
        batch = {"values": take(source.inputs.rows, rows), "index": rows}
        if source.targets:
            batch["targets"] = source.targets.take(rows)
        return batch

    def describe(self) -> dict[str, str]:
        rows = {"targets": ", ".join(self.target_names or ())}
        if self.classes:
            rows["classes"] = f"{len(self.classes):,}: {listed(self.classes, 20)}"
        return rows | {split: f"{self.size(split):,} samples" for split in SPLITS}
