"""Independent samples, split at random or by class, and cut into batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.batching import any_size
from data_modules.batching.blocks import joined
from data_modules.batching.loaders import Batch, Shards
from data_modules.batching.splits import SPLITS, Splits, check_counts, ends_of
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import Scaling
from data_modules.sources.hub.masks import is_grey
from data_modules.targets.labels import Kind, Targets
from data_modules.targets.shared import SharedTargets
from data_modules.utils import listed
from td_core.data.source import take


@dataclass
class SampleSet:
    inputs: Reader
    targets: Targets | None


@dataclass
class Samples(Splits):
    main: SampleSet
    test: SampleSet
    shared: SharedTargets
    split: Sequence[Any]
    shuffle: bool
    by_class: bool
    blocks: Sequence[Tensor] = ()
    # For samples of any size: that of the crops that train, and the share on the foreground.
    crop: Mapping[str, int] | None = None
    foreground: float = 0.0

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

    def _set(self, split: str) -> SampleSet:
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
        if self.reader.info.any_size and split != "predict":
            batch, lattice = self.batch(split, indices), self.reader_of(split).lattice
            if self.crop and split == "train":
                return any_size.cropped(batch, lattice, self.crop, self.foreground)
            return any_size.trimmed(batch, lattice)
        if self.n_items(split) == self.size(split):
            return self.batch(split, indices)
        parts = []
        for item in indices.sort().values.tolist():
            number, sample = divmod(item, self.size(split))
            cells, whole = self.blocks[number], self.batch(split, torch.tensor([sample]))
            part = {key: x[:, cells] if x.ndim > 1 else x for key, x in whole.items()}
            parts.append(part | {"block": torch.tensor([number]), "cells": cells[None]})
        return joined(parts, max(map(len, self.blocks)), axis=1)

    def draws(self, split: str) -> bool:
        return super().draws(split) or (split == "train" and bool(self.crop))

    @cached_property
    def _volumes(self) -> Tensor:
        return any_size.all_sizes(self.reader)[self.rows["train"]].prod(1)

    def arranged(self, order: Tensor, shards: Shards, seed: tuple[int, ...]) -> Tensor:
        if self.crop or not self.reader.info.any_size:
            return order
        return any_size.grouped(self._volumes, order, shards, seed)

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
            if source.targets.is_soft:
                batch["soft_targets"] = source.targets.probabilities(rows)
        return batch

    def describe(self) -> dict[str, str]:
        rows = {"targets": ", ".join(self.shared.value_names or ())}
        if classes := self.shared.classes:
            rows["classes"] = f"{len(classes):,}: {listed(classes, 20)}"
        if any(not is_grey(c) and c != name for name, c in self.shared.colours.items()):
            colours = [self.shared.colours.get(name, "none") for name in classes or ()]
            rows["their colours"] = listed(colours, 20)
        return rows | {split: f"{self.size(split):,} samples" for split in SPLITS}


def stratified(keys: np.ndarray, labels: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Each sample's part: 0 for training, 1 for validation, 2 for test, 3 for none of them.

    The parts have exactly their ``sizes``. As far as those allow, a class's first sample goes to
    training, its second to test and its third to validation. Within a class the parts follow
    ``keys``, so that added samples move few others.

    Args:
        keys: A distinct random number per sample.
        labels: Each sample's class number, or -1 for none.
        sizes: The number of samples in each of the four parts.
    """
    parts = np.zeros(len(keys), np.int64)
    left = np.lexsort((-keys, labels))  # by class, each with its highest key first
    for part in (3, 2, 1):
        _, starts, counts = np.unique(labels[left], return_index=True, return_counts=True)
        count = counts.repeat(counts)
        taken = np.arange(len(left)) - starts.repeat(counts)  # from its class, before this sample
        # Taking samples in this order takes the same share of every class.
        order = (taken + 0.5) / count
        remaining, labelled = count - taken - 1, labels[left] >= 0
        first = labelled & (taken == 0) & (part != 3)
        # Each class's first sample comes early, and those that the other parts need come late.
        order -= first
        order += 2 * (labelled & ~first) * (np.count_nonzero(sizes[:part]) - remaining).clip(0)
        order += 8 * (labelled & (remaining == 0) & (sizes[0] > 0))
        chosen = np.lexsort((-keys[left], order))[: sizes[part]]
        parts[left[chosen]] = part
        left = np.delete(left, chosen)
    return parts
