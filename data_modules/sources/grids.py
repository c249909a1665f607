"""What sources of full grids share: lazy rows, the meaning of dimensions, and absent cells."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from data_modules.gaps.sentinels import BLATANT, NEAREST
from data_modules.sources.info import SourceInfo
from data_modules.utils import chunk_rows
from td_core.data.source import as_tensor, open_npy, packed
from td_core.lattice import Label, Lattice

Rows = slice | np.ndarray


@dataclass
class NpyRows:
    """The array in a ``.npy`` file, mapped for each read. It pickles as a path."""

    path: Path

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole array's."""
        return open_npy(self.path).shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> np.ndarray:
        return open_npy(self.path)[rows]


@dataclass(kw_only=True)
class Grid:
    """Opened data, before anything is known of which cells exist.

    Args:
        read: From a slice or from sorted row numbers to those rows, whose values are in the
            order of ``(n, *shape, F)``.
        length: The number of rows.
        shape: The lattice's shape.
        info: Names the F features.
        names: The axes' names.
        labels: The labels of the axes that have them.
        targets: For samples: their labels, or their targets per cell.
        target_names: The names of the numbers to regress.
        classes: The names of the classes.
        files: Gives the file of each row, for samples that come from several.
        static: Each static covariate at every cell of the full grid, in row-major order.
        periodic: The axes that wrap around.
        layout: How the file that it came from names and orders its dimensions.
        usual: ``(2, F)``: the limits beyond which a number such as -999 marks a missing value.
        sizes: ``(length, rank)``: each sample's own size, if they may differ.
    """

    read: Callable[[Rows], Any]
    length: int
    shape: tuple[int, ...]
    info: SourceInfo
    names: Sequence[str] | None = None
    labels: dict[str, list[Label]] = field(default_factory=dict)
    targets: Any = None
    target_names: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    files: Callable[[], Sequence[str] | None] | None = None
    static: dict[str, np.ndarray] = field(default_factory=dict)
    periodic: tuple[str, ...] = ()
    layout: Any = None
    usual: Tensor | None = None
    sizes: Tensor | None = None

    def dense(self, rows: Rows) -> Tensor:
        """``(n, *shape, F)``."""
        x = as_tensor(self.read(rows)).reshape(-1, *self.shape, len(self.info.features))
        if self.usual is None or not x.dtype.is_signed or not (x.float().abs() >= 999).any():
            return x
        marked = _is_blatant(x) & ((x < self.usual[0]) | (x > self.usual[1]))
        return (x if x.is_floating_point() else x.double()).masked_fill(marked, torch.nan)

    def drop_sentinels(self) -> None:
        """Read a number such as -999 as missing, in the features whose first row is far from it."""
        first = self.dense(slice(0, 1)).flatten(0, -2).float()
        others = first.masked_fill(_is_blatant(first), 0).nan_to_num(0)
        self.usual = torch.stack([others.amin(0) / NEAREST[-1], others.amax(0) / NEAREST[1]])
        marks = first[self.dense(slice(0, 1)).flatten(0, -2).isnan() & ~first.isnan()].unique()
        notes = (f"{mark:g} is far from all other values, and counts as missing." for mark in marks)
        self.info = replace(self.info, notes=(*self.info.notes, *notes))

    def observed(self, start: int, stop: int) -> Tensor:
        """``(n, *shape)``: where any target has a value."""
        return ~self.dense(slice(start, stop))[..., : len(self.info.targets)].isnan().all(-1)

    @property
    def chunk(self) -> int:
        """How many rows to read at a time."""
        return chunk_rows(math.prod(self.shape) * len(self.info.features))


def _is_blatant(values: Tensor) -> Tensor:
    return torch.isin(values.float(), torch.from_numpy(BLATANT))


class GridSource(ABC):
    """A source over a ``Grid``, which it opens at first use. It returns the packed form."""

    @abstractmethod
    def _open(self) -> Grid: ...

    @cached_property
    def _grid(self) -> Grid:
        grid = self._open()
        if not grid.length or not math.prod(grid.shape):
            raise ValueError(f"The data is empty: {grid.length} rows of shape {grid.shape}.")
        return grid

    def _unopened(self) -> Self:
        """A copy that will open the data anew."""
        other = copy.copy(self)
        for cached in ("_grid", "lattice", "info", "_length"):
            vars(other).pop(cached, None)
        return other

    @cached_property
    def lattice(self) -> Lattice:
        """The grid, less the cells that are NaN throughout."""
        grid = self._grid
        if grid.sizes is not None:
            return Lattice(grid.shape, grid.names)
        valid, start, size = torch.zeros(grid.shape, dtype=torch.bool), 0, 1
        # Data with no absent cell usually settles this in its first row.
        while start < grid.length and not valid.all():
            valid |= grid.observed(start, min(start + size, grid.length)).any(0)
            start, size = start + size, grid.chunk
        if not valid.any():
            problem = f"Every value of {', '.join(grid.info.targets)} is NaN or marked as missing."
            raise ValueError(" ".join([problem, "Check the data.", *grid.info.notes]))
        time = grid.info.timeline is not None
        return Lattice(grid.shape, grid.names, valid, time, grid.labels, grid.periodic)

    @cached_property
    def info(self) -> SourceInfo:
        """The features' names and roles, the timeline, and notes on what was decided."""
        static = {
            name: tuple(
                v if v == v and v != "" else None for v in each[self.lattice.cells.numpy()].tolist()
            )
            for name, each in self._grid.static.items()
        }
        return replace(self._grid.info, static=static)

    @property
    def targets(self) -> Any:
        """The samples' targets, if any, for ``SampleDataModule``."""
        return self._grid.targets

    @property
    def target_names(self) -> tuple[str, ...] | None:
        """The names of the samples' targets, if they have any."""
        return self._grid.target_names

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the classes, if the data gives them."""
        return self._grid.classes

    @property
    def sizes(self) -> Tensor | None:
        """``(n, rank)``: each sample's size, if they may differ. Rows are padded with NaN."""
        return self._grid.sizes

    @property
    def sample_files(self) -> Sequence[str] | None:
        """The file that each sample is in, if they come from a folder or a list of files."""
        return self._grid.files() if self._grid.files else None

    @cached_property
    def _length(self) -> int:
        """A series ends at its last observed target; later steps are for ``ahead``."""
        grid = self._grid
        stop, size = grid.length, 1
        series = grid.targets is None and not (grid.info.runs or grid.info.time_axis)
        while stop and series and (grid.info.timeline or grid.info.known):
            start = max(0, stop - size)
            seen = grid.observed(start, stop).reshape(stop - start, -1).any(1).nonzero()
            if len(seen):
                return start + int(seen[-1]) + 1
            stop, size = start, grid.chunk
        return grid.length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice) -> Tensor:
        return packed(self._grid.dense(slice(*rows.indices(len(self)))), self.lattice)

    def rows_as_stored(self, rows: slice) -> Tensor:
        """Dense rows in the data's own type, before large integers are rounded to float32."""
        return self._grid.dense(rows)

    def take(self, rows: Tensor) -> Tensor:
        """The given sorted rows, in one read."""
        return packed(self._grid.dense(rows.numpy()), self.lattice)

    @property
    def n_ahead(self) -> int:
        """The number of rows past the last observed target, which ``ahead`` serves."""
        return self._grid.length - len(self)

    def ahead(self, n: int) -> Tensor:
        """The ``n`` steps past the last observed target, NaN where the data has nothing."""
        rows = torch.full((n, self.lattice.n_valid, len(self.info.features)), torch.nan)
        if held := min(n, self.n_ahead):
            rows[:held] = packed(self._grid.dense(slice(len(self), len(self) + held)), self.lattice)
        return rows


def split_features(
    row: tuple[int, ...], axes: Sequence[str] | None
) -> tuple[tuple[int, ...], int, tuple[str, ...]]:
    """The lattice's shape, the feature count and a note, for rows of unnamed dimensions."""
    if axes is None and row and row[-1] > 1:
        note = (
            f"Rows have shape {row}, and its last dimension is read as {row[-1]} features. If "
            f"that is an axis too, name all {len(row)} in axes."
        )
        return row[:-1], row[-1], (note,)
    rank = max(0, len(row) - 1) if axes is None else len(axes)
    if len(row) - rank not in (0, 1):
        raise ValueError(
            f"axes names {rank} dimension(s), and each row has shape {row}. Name all of those, or "
            "all but a last one of features; leave out the time or sample dimension."
        )
    return row[:rank], math.prod(row[rank:]), ()


def names_of(names: str | Sequence[str]) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)
