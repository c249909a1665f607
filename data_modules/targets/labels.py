"""The targets of independent samples: a class each, a class per cell, or numbers per cell."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules.reading.alignment import check_same, signature_of
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import Scaling, per_feature
from data_modules.sources.hub.masks import Legend, Masks, grey, is_grey
from data_modules.sources.info import SourceInfo, numbered
from data_modules.targets.soft import checked_probabilities, likeliest
from data_modules.utils import chunk_rows, listed
from td_core.data.source import as_tensor, take
from td_core.data.table import natural_key
from td_core.lattice import Lattice

Kind = Literal["classes", "numbers"]
# Class numbers pass through float32 on their way to a batch.
_LARGEST_CLASS = 2**24


@dataclass
class _Cells:
    """Per-cell targets as a source, with the feature axis that they may lack."""

    array: Any
    lattice: Lattice
    unobserved: Any  # the number that stands for no value, if any

    @property
    def deterministic(self) -> bool:
        return getattr(self.array, "deterministic", True)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Any) -> Tensor:
        values = as_tensor(self.array[rows])
        if self.unobserved is not None:
            values = values.double().masked_fill(values.double() == self.unobserved, torch.nan)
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
        unlabelled: The number, word or colour that stands for "no class".
        kind: What targets per cell are, unless ``names`` makes them classes. By default integers
            are classes, and floating-point values are numbers to regress.

    Attributes:
        classes: The classes that these targets know, or None if they are numbers to regress.
        colours: The colour of each class that masks show.
        named_by_colour: Whether those colours are all that the masks say about their classes.
        may_be_signs: Whether the labels are -1 and 1, and perhaps 0, with no names.
        value_names: The names of the numbers to regress.
        notes: What was decided.
        is_soft: Whether they give each class a probability. ``take`` then gives the likeliest.
        cells: Reads the targets if they are per cell.
    """

    def __init__(
        self,
        array: Any,
        inputs: Reader,
        names: Sequence[str] | None,
        unlabelled: int | str | None,
        kind: Kind | None = None,
    ) -> None:
        if len(array) != len(inputs):
            raise ValueError(
                f"There are {len(array):,} targets for {len(inputs):,} samples; give one each. "
                "To predict for samples that have none, set targets to null."
            )
        numbers = array.numbers if isinstance(array, Masks) else array
        first = np.asarray(numbers[0:1])
        fractions = getattr(numbers, "unpadded", first).dtype.kind == "f"
        own = getattr(inputs.source, "targets", None) is array
        self.cells: Reader | None = None
        self.classes: tuple[str, ...] | None = None
        self.colours: dict[str, str] = {}
        self.named_by_colour = self.may_be_signs = False
        self.value_names: tuple[str, ...] = ()
        self.notes: tuple[str, ...] = ()
        self._soft: Tensor | None = None
        self.is_soft = numbers is array and _is_soft(first, inputs.source.lattice, kind, names)
        if self.is_soft and first.ndim == 2 and not _may_be_per_cell(first, inputs.source.lattice):
            self._soft = checked_probabilities(as_tensor(np.asarray(array[0 : len(array)])))
            self._codes = likeliest(self._soft)
            self._name_soft_classes(first.shape[-1], names)
        elif self.is_soft:
            self.cells = _cell_reader(array, inputs, None, None)
            self._name_soft_classes(first.shape[-1], names)
        elif first.ndim == 1:
            # NumPy would turn a NaN in a list of words into the word "nan".
            listed_labels = isinstance(array, list | tuple)
            labels = array if listed_labels else np.asanyarray(array[0 : len(array)])
            codes, distinct = pd.factorize(pd.Series(labels))
            self._codes = torch.from_numpy(codes)
            self.may_be_signs = set(distinct) in ({-1, 1}, {-1, 0, 1}) and not names
            self._name_classes(distinct.tolist(), names, unlabelled, Legend({}))
        elif names is None and (kind == "numbers" or (not kind and fractions)):
            # The default of -1 is an ordinary number to regress.
            marks = not fractions and isinstance(unlabelled, int) and unlabelled != -1
            named = getattr(inputs.source, "target_names", None) if own else None
            self.cells = _cell_reader(numbers, inputs, named, unlabelled if marks else None)
            self.value_names = self.cells.info.targets
            self.notes = self.cells.info.notes + getattr(numbers, "notes", ())
        else:
            self.cells = _cell_reader(array, inputs, None, None)
            self._values = _distinct(self.cells)
            legend = array.legend if isinstance(array, Masks) else Legend({})
            self._name_classes(self._values.tolist(), names, unlabelled, legend)

    def _name_soft_classes(self, count: int, names: Sequence[str] | None) -> None:
        if names is not None and len(names) != count:
            raise ValueError(f"The targets have {count} probabilities, for {len(names)} classes.")
        self._name_classes(list(range(count)), names, None, Legend({}))

    def _name_classes(
        self,
        values: list[Any],
        names: Sequence[str] | None,
        unlabelled: int | str | None,
        legend: Legend,
    ) -> None:
        colours = [legend.colours.get(value) for value in values]
        if legend.colours and isinstance(unlabelled, str) and unlabelled.startswith("rgb"):
            unlabelled = unlabelled.replace(" ", "")
        if legend.named:
            # Their numbers mean nothing, so `classes` names these by way of `match_colours`.
            values, names = colours, None
            unlabelled = grey(unlabelled) if isinstance(unlabelled, int) else unlabelled
        blank = [
            unlabelled is not None and unlabelled in both
            for both in zip(values, colours, strict=True)
        ]
        self._names = [
            None if none else _class_of(value, names)
            for value, none in zip(values, blank, strict=True)
        ]
        if isinstance(unlabelled, str) and unlabelled in (*self._names, *(names or ())):
            blank.append(unlabelled in self._names)
            self._names = [None if name == unlabelled else name for name in self._names]
        self._declared = tuple(name for name in names or () if name != unlabelled)
        self.colours = {n: c for n, c in zip(self._names, colours, strict=True) if n and c}
        self.named_by_colour, self.notes = legend.named, legend.notes
        self._list_classes()
        if any(blank):
            self.notes += (
                f"The target {unlabelled} counts as no class. If it is one, set the data "
                "module's unlabelled to null.",
            )

    def _list_classes(self) -> None:
        self._found = {name for name in self._names if name is not None}
        others = sorted(self._found - set(self._declared), key=natural_key)
        self.classes = (*self._declared, *others)

    def match_colours(self, known: Mapping[str, str]) -> None:
        """Give each class the name that its colour has among the ``known`` classes' colours."""
        name_of, renamed = {colour: name for name, colour in known.items()}, {}
        # Where either side is all grey, its levels may be just the classes' numbers.
        coloured = not any(all(map(is_grey, side.values())) for side in (known, self.colours))
        for name, colour in self.colours.items():
            if known.get(name) == colour:
                renamed[name] = name
            elif colour in name_of:
                renamed[name] = name_of[colour]
            else:
                renamed[name] = colour if name in known and coloured else name
        if len(set(renamed.values())) < len(renamed):
            raise ValueError(
                f"The masks have the classes {self.colours}, which do not match the training "
                f"masks' {dict(known)}. Save all the masks in one mode, with one palette."
            )
        if renamed:
            self._names = [name and renamed.get(name, name) for name in self._names]
            self.colours = {renamed[name]: colour for name, colour in self.colours.items()}
            self._list_classes()

    @property
    def codes(self) -> np.ndarray:
        """``(n,)``: for targets that are one label each, the class numbers, with -1 for none."""
        return self._numbers[self._codes].numpy()

    def classes_in(self, rows: Tensor) -> set[int]:
        """The numbers of the classes that these samples have."""
        seen: set[int] = set()
        for part in self._parts(rows):
            seen |= set((part[part >= 0]).bincount().nonzero()[:, 0].tolist())
            if len(seen) == len(self._found):
                break
        return seen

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
        self._n_classes = len(classes)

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
        if self.is_soft:
            return self._numbers[likeliest(checked_probabilities(values))]
        if not self.cells.deterministic:
            new = values[~(values.isnan() | torch.isin(values, self._values))]
            if len(new):
                raise ValueError(
                    f"A mask now holds {new[0]:g}, which none did when the classes were counted. "
                    "Have the transform pad with a class that occurs, and resize by nearest."
                )
        codes = torch.searchsorted(self._values, values[..., 0].contiguous())
        return self._numbers[codes.masked_fill(values[..., 0].isnan(), -1)]

    def probabilities(self, rows: Tensor) -> Tensor:
        """``(B, [N], classes)``, for targets that are soft. An unlabelled row is all 0."""
        own = take(self.cells.rows, rows) if self.cells else cast(Tensor, self._soft)[rows]
        served = own.new_zeros(*own.shape[:-1], self._n_classes)
        return served.index_copy_(-1, self._numbers[:-1], checked_probabilities(own).nan_to_num(0))

    def any_observed(self, rows: Tensor) -> bool:
        """Whether these samples have a target among them."""
        parts = self._parts(rows)
        return any((~p.isnan() if self.classes is None else p >= 0).any() for p in parts)

    def _parts(self, rows: Tensor) -> Iterator[Tensor]:
        return map(self.take, rows.split(chunk_rows(self.cells.row_values if self.cells else 1)))


def _may_be_per_cell(first: np.ndarray, lattice: Lattice) -> bool:
    """Whether a row of targets could be a class for each cell: as many, and whole numbers."""
    return first.shape[1:] in (lattice.shape, (lattice.n_valid,)) and not np.nansum(first % 1)


def _is_soft(
    first: np.ndarray, lattice: Lattice, kind: Kind | None, names: Sequence[str] | None
) -> bool:
    """Whether targets with this ``first`` row have a last axis of classes."""
    if first.ndim < 2 or first.shape[-1] < 2 or first.dtype.kind not in "biuf":
        return False
    if first.shape[1:] in (lattice.shape, (lattice.n_valid,)):
        sums_to_one = first.ndim == 2 and np.isclose(first.sum(), 1, atol=0.02)
        return bool(kind == "classes" and sums_to_one and not _may_be_per_cell(first, lattice))
    per_cell = first.shape[1:-1] in (lattice.shape, (lattice.n_valid,))
    return (kind == "classes" or names is not None) and (first.ndim == 2 or per_cell)


def _cell_reader(
    array: Any, inputs: Reader, names: Sequence[str] | None, unobserved: Any
) -> Reader:
    lattice = inputs.source.lattice.with_time(False)
    cells = (_ArrayCells if hasattr(array, "shape") else _Cells)(array, lattice, unobserved)
    if tuple(cells[0:1].shape[1:-1]) not in (lattice.shape, (lattice.n_valid,)):
        raise ValueError(
            f"Each sample's target has shape {np.asarray(array[0:1]).shape[1:]}. It must be one "
            f"label, or have the lattice's shape {lattice.shape}, with or without a last axis of "
            "values."
        )
    names = names or numbered("target", cells[0:1].shape[-1])
    info = SourceInfo(targets=tuple(names), any_size=inputs.info.any_size)
    return Reader(cells, lattice, info, signature_of(inputs.lattice, info), "drop")


def _distinct(cells: Reader) -> Tensor:
    if cells.row_shape[1] != 1:
        raise ValueError(
            f"The targets have {cells.row_shape[1]} numbers per cell. Give one class per cell, "
            "or use td_lightning.CellRegressor to regress them."
        )
    found = []
    for chunk in cells.chunks(torch.arange(len(cells))):
        found.append(chunk[~chunk.isnan()].unique())
        if len(fractions := found[-1][found[-1] % 1 != 0]):
            raise ValueError(
                f"This model is trained on classes, and the targets hold {fractions[0]:g}, which "
                "is no whole number. To regress them, use td_lightning.CellRegressor, and leave "
                "classes out."
            )
    values = torch.cat(found).unique()
    if (values.abs() >= _LARGEST_CLASS).any():
        raise ValueError(f"Per-cell classes must be below {_LARGEST_CLASS:,}; number them from 0.")
    return values


def _class_of(value: Any, names: Sequence[str] | None) -> str | None:
    """The name of the class that a target stands for."""
    if value == "":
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
