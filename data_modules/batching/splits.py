"""Where training, validation and test data begin and end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from data_modules.batching.loaders import Batch, Shards
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import Scaling, ScalingHook

SPLITS = ("train", "val", "test")


@dataclass
class Splits(ABC):
    """One reading of the data, split up. It holds no trainer, so workers can be sent it."""

    reader: Reader
    scalings: dict[ScalingHook, Scaling] = field(default_factory=dict, init=False)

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

    def n_items(self, split: str) -> int:
        """The number of items that a loader serves. A large lattice's windows are several each."""
        return self.size(split)

    def items(self, split: str, indices: Tensor) -> Batch:
        """The given items of a loader."""
        return self.batch(split, indices)

    def cap(self, split: str) -> int:
        """The most items in an epoch or in a fit's validation, if those are capped."""
        return self.n_items(split)

    def reader_of(self, split: str) -> Reader:
        """What a split's inputs are read from."""
        return self.reader

    def draws(self, split: str) -> bool:
        """Whether serving a split's items takes random numbers."""
        return not self.reader_of(split).deterministic

    def arranged(self, order: Tensor, shards: Shards, seed: tuple[int, ...]) -> Tensor:
        """A training pass's random ``order`` of the items, as its batches are to be cut."""
        return order

    def part(
        self, split: str, indices: Tensor, sample: Tensor | None = None, whole: bool = False
    ) -> Batch:
        """A rank's part of a batch, or a filler if that is empty.

        ``sample`` lists the items. With ``whole``, each covers the lattice, and not one block.
        """
        items = self.batch if whole else self.items
        if len(indices):
            return items(split, indices if sample is None else sample[indices])
        filler = items(split, torch.tensor([0]))
        filler["index"] = torch.tensor([-1])
        if "targets" in filler:
            # A window with no horizon is its own target.
            key = "targets" if filler["targets"].numel() else "values"
            blank = torch.nan if filler[key].is_floating_point() else -1
            filler[key] = torch.full_like(filler[key], blank)
        return filler

    def scaling(self, hook: ScalingHook) -> Scaling:
        """What ``hook`` fits on the training rows. A word's index is left as it is."""
        if hook not in self.scalings:
            info = self.reader.info
            fitted = self.reader.scaling(hook, self.training_rows())
            words = torch.tensor([name in info.categories for name in info.features])
            mean, std = fitted.mean.masked_fill(words, 0), fitted.std.masked_fill(words, 1)
            self.scalings[hook] = Scaling(mean, std)
        return self.scalings[hook]


def check_shares(split: Sequence[Any], parts: int, forms: str) -> None:
    """Refuse a ``split`` that is not ``parts`` fractions or counts. ``forms`` words the choice."""
    numbers = not isinstance(split, str) and all(
        isinstance(share, int | float) and not isinstance(share, bool) and share >= 0
        for share in split
    )
    if not numbers or len(split) != parts or not (are_fractions(split) or _are_counts(split)):
        raise ValueError(f"split must be {forms}, not {split!r}.")


def are_fractions(split: Sequence[Any]) -> bool:
    """Whether the shares are fractions of the data, rather than counts."""
    return math.isclose(sum(split), 1, abs_tol=1e-6)


def _are_counts(split: Sequence[Any]) -> bool:
    return all(float(share).is_integer() for share in split) and sum(split) > 1


def ends_of(split: Sequence[Any], n: int) -> list[int]:
    """The row at which each share of ``n`` rows ends. Counts may run past ``n``."""
    if not are_fractions(split):
        return [int(end) for end in accumulate(split)]
    # Rounded first, because 365 * (0.7 + 0.1) falls a hair short of 292.
    ends = list(accumulate(split))
    return [math.floor(round(n * end / ends[-1], 6)) for end in ends]


def unused(split: Sequence[Any], n: int, unit: str) -> tuple[str, ...]:
    """A note if counts leave some of the ``n`` rows in no split, as percentages would."""
    if (left := n - ends_of(split, n)[-1]) <= 0:
        return ()
    return (
        f"split {list(split)} counts {unit}, and leaves {left:,} of the {n:,} out of training and "
        "scores. For shares, give fractions that sum to 1.",
    )


def check_counts(split: Sequence[Any], n: int, unit: str) -> None:
    """Refuse counts that ask for more than the ``n`` rows there are."""
    if ends_of(split, n)[-1] > n:
        raise ValueError(
            f"split {list(split)} asks for {int(sum(split)):,} {unit}, and the data has {n:,}. "
            "Lower the counts, or give fractions."
        )
