"""The targets of independent samples: a class each, a class per cell, or numbers per cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules.alignment import check_same, listed, signature_of
from data_modules.info import SourceInfo, numbered
from data_modules.reading import Reader, chunk_rows
from data_modules.scaling import Scaling, per_feature
from td_core.data.source import as_tensor, take
from td_core.data.table import natural_key
from td_core.lattice import Lattice

# Class numbers pass through float32 on their way to a batch.
_LARGEST_CLASS = 2**24


@dataclass
class _Cells:
    """Per-cell targets as a source, with the feature axis that they may lack."""

    array: Any
    lattice: Lattice

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Any) -> Tensor:
        values = as_tensor(self.array[rows])
        bare = tuple(values.shape[1:]) in (self.lattice.shape, (self.lattice.n_valid,))
        return values[..., None] if bare else values


class _ArrayCells(_Cells):
    """Over an array, which answers a list of rows as it does a slice."""

    def take(self, rows: Tensor) -> Tensor:
        return self[rows.numpy()]


class Targets:
    """One source's targets, on the cells that ``inputs`` serves.

    Args:
        array: Anything with a length that answers a slice with ``(n,)`` labels, or with
            ``(n, *shape)`` or ``(n, *shape, K)`` numbers, dense or packed.
        inputs: The samples that the targets belong to.
        names: If given, a whole number among the targets is an index into these classes.
        unlabelled: The number that stands for "no class".

    Attributes:
        classes: The classes that these targets know, or None if they are numbers to regress.
        value_names: The names of the numbers to regress.
        has_unlabelled: Whether any target is ``unlabelled``.
        cells: Reads the targets if they are per cell.
    """

    def __init__(
        self, array: Any, inputs: Reader, names: Sequence[str] | None, unlabelled: int | None
    ) -> None:
        if len(array) != len(inputs):
            raise ValueError(
                f"There are {len(array):,} targets for {len(inputs):,} samples; give one each. "
                "To predict for samples that have none, set targets to null."
            )
        first = np.asarray(array[0:1])
        self.cells: Reader | None = None
        self.classes: tuple[str, ...] | None = None
        self.value_names: tuple[str, ...] = ()
        self.has_unlabelled = False
        if first.ndim == 1:
            # NumPy would turn a NaN in a list of words into the word "nan".
            labels = (
                array if isinstance(array, list | tuple) else np.asanyarray(array[0 : len(array)])
            )
            codes, distinct = pd.factorize(pd.Series(labels))
            self._codes, values = torch.from_numpy(codes), distinct.tolist()
        else:
            self.cells = _cell_reader(array, inputs, first.shape)
            if first.dtype.kind == "f" and names is None:
                self.value_names = self.cells.info.targets
                return
            self._values = _distinct(self.cells)
            values = self._values.tolist()
        self._names = [_class_of(value, names, unlabelled) for value in values]
        self._found = {name for name in self._names if name is not None}
        self.classes = tuple(names or sorted(self._found, key=natural_key))
        self.has_unlabelled = unlabelled in values

    def number_by(self, classes: Sequence[str]) -> None:
        """Serve each class as its index in ``classes``."""
        index = {name: i for i, name in enumerate(classes)}
        if unknown := sorted(self._found - set(index), key=natural_key):
            raise ValueError(
                f"The data has the class(es) {listed(unknown)}, and the model knows "
                f"{listed(classes, 20)}. Leave those samples out, or train a new model."
            )
        # The last entry serves what is missing.
        self._numbers = torch.tensor([*(-1 if n is None else index[n] for n in self._names), -1])

    def order_by(self, names: Sequence[str]) -> None:
        """Serve the numbers to regress in the order of ``names``."""
        own = self.value_names
        check_same("targets", own, names)
        self._order = [own.index(name) for name in names]

    def scaling(self, rows: Tensor) -> Scaling:
        """The z-scale of the numbers to regress, over all cells of these samples."""
        assert self.cells is not None
        fitted = self.cells.scaling(per_feature, rows)
        return Scaling(fitted.mean[:, self._order], fitted.std[:, self._order])

    def take(self, rows: Tensor) -> Tensor:
        """``(B,)`` or ``(B, N)`` class numbers with -1 for none, or ``(B, N, K)`` values."""
        if self.cells is None:
            return self._numbers[self._codes[rows]]
        values = take(self.cells.rows, rows)
        if self.classes is None:
            return values[..., self._order]
        codes = torch.searchsorted(self._values, values[..., 0].contiguous())
        return self._numbers[codes.masked_fill(values[..., 0].isnan(), -1)]

    def any_observed(self, rows: Tensor) -> bool:
        """Whether these samples have a target among them."""
        size = chunk_rows(self.cells.row_values if self.cells else 1)
        parts = (self.take(part) for part in rows.split(size))
        return any((~p.isnan() if self.classes is None else p >= 0).any() for p in parts)


def _cell_reader(array: Any, inputs: Reader, shape: tuple[int, ...]) -> Reader:
    lattice = inputs.source.lattice.with_time(False)
    cells = (_ArrayCells if hasattr(array, "shape") else _Cells)(array, lattice)
    if tuple(cells[0:1].shape[1:-1]) not in (lattice.shape, (lattice.n_valid,)):
        raise ValueError(
            f"Each sample's target has shape {shape[1:]}. It must be one label, or have the "
            f"lattice's shape {lattice.shape}, with or without a last axis of values."
        )
    own = getattr(inputs.source, "targets", None) is array
    names = getattr(inputs.source, "target_names", None) if own else None
    names = names or numbered("target", cells[0:1].shape[-1])
    info = SourceInfo(targets=tuple(names))
    return Reader(cells, lattice, info, signature_of(inputs.lattice, info), drop_new=True)


def _distinct(cells: Reader) -> Tensor:
    if cells.row_shape[1] != 1:
        raise ValueError(
            f"The targets have {cells.row_shape[1]} whole numbers per cell. Give one class per "
            "cell, or floating-point values to regress."
        )
    chunks = cells.chunks(torch.arange(len(cells)))
    values = torch.cat([chunk[~chunk.isnan()].unique() for chunk in chunks]).unique()
    if (values.abs() >= _LARGEST_CLASS).any():
        raise ValueError(f"Per-cell classes must be below {_LARGEST_CLASS:,}; number them from 0.")
    return values


def _class_of(value: Any, names: Sequence[str] | None, unlabelled: int | None) -> str | None:
    """The name of the class that a target stands for."""
    if value == unlabelled or value == "":
        return None
    if not isinstance(value, int | float | str) or (isinstance(value, float) and value % 1):
        raise ValueError(
            f"A class is a whole number or a word, and the targets hold {value!r}. Numbers to "
            "regress must be given per cell, and without classes."
        )
    if names is None:
        return str(int(value) if isinstance(value, float) else value)
    if isinstance(value, str) and value in names:
        return value
    if isinstance(value, str) or not 0 <= value < len(names):
        raise ValueError(
            f"The target {value!r} is none of the {len(names)} classes ({listed(names)}). Add it "
            "to classes, or set unlabelled if it is the number that means no class."
        )
    return names[int(value)]
