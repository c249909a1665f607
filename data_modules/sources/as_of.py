"""A source as it was known at an earlier step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from data_modules.sources.info import info_of
from data_modules.utils import chunk_rows
from td_core.data import LatticeSource
from td_core.data.source import read
from td_core.lattice import Lattice


class AsOf:
    """The steps of ``source`` before ``origin``, and after them the covariates known ahead.

    Nothing else of the later steps shows: it has only the series that had been observed by then,
    and only the labels and words that had occurred.

    Attributes:
        cells: Where each of its cells lies among the source's.
    """

    def __init__(self, source: LatticeSource, origin: int) -> None:
        self._whole, self.origin = source, origin
        # A table has to judge its gaps anew.
        self.source = source = source.until(origin) if hasattr(source, "until") else source
        info = info_of(source)
        self._n_unknown = len(info.targets) + len(info.past)
        seen, words = _seen(source, origin)
        if not seen.any():
            raise ValueError(f"No target is observed in the first {origin:,} steps.")
        self.cells = seen.nonzero()[:, 0]
        self.lattice = _lattice_of(source.lattice, self.cells, info.categorical_axes)
        # Each word's new index, and a last NaN for "no word".
        self._codes = {
            column: torch.where(used, used.cumsum(0) - 1, torch.nan)
            for column, used in words.items()
        }
        categories = {
            name: tuple(w for w, used in zip(given, words[column], strict=False) if used)
            for column, name in enumerate(info.features)
            if (given := info.categories.get(name)) is not None
        }
        cells = self.cells.tolist()
        static = {name: tuple(each[i] for i in cells) for name, each in info.static.items()}
        self.info = replace(info, categories=categories, static=static, notes=())

    def read_as(self, signature: Mapping[str, Any]) -> AsOf:
        """The same, with its source read like a trained model's data."""
        whole = self._whole
        return AsOf(whole.read_as(signature), self.origin) if hasattr(whole, "read_as") else self

    def __len__(self) -> int:
        return self.origin

    def __getitem__(self, rows: slice) -> Tensor:
        return self._own(read(self.source, *rows.indices(self.origin)[:2]))

    def ahead(self, n: int) -> Tensor:
        """The ``n`` steps from the origin on, NaN but for the covariates known ahead."""
        rows = torch.full((n, len(self.cells), len(self.info.features)), torch.nan)
        if self.source is self._whole:
            later = self._own(
                read(self.source, self.origin, min(self.origin + n, len(self.source)))
            )
        else:
            later = self._own(self.source.ahead(n))  # type: ignore[union-attr]
        rows[: len(later), :, self._n_unknown :] = later[..., self._n_unknown :]
        return rows

    def _own(self, rows: Tensor) -> Tensor:
        rows = rows[:, self.cells]
        for column, codes in self._codes.items():
            rows[..., column] = codes[rows[..., column].nan_to_num(-1).long()].to(rows)
        return rows


def _seen(source: LatticeSource, stop: int) -> tuple[Tensor, dict[int, Tensor]]:
    """The cells with a target observed before ``stop``, and by feature the words used by then."""
    info, n = info_of(source), source.lattice.n_valid
    cells = torch.zeros(n, dtype=torch.bool)
    words = {
        info.features.index(name): torch.zeros(len(given) + 1, dtype=torch.bool)
        for name, given in info.categories.items()
    }
    size = chunk_rows(n * len(info.features))
    for start in range(0, stop, size):
        rows = read(source, start, min(start + size, stop))
        cells |= ~rows[..., : len(info.targets)].isnan().all(2).all(0)
        for column, used in words.items():
            codes = rows[..., column]
            used[codes[~codes.isnan()].long()] = True
    if hasattr(source, "first_observed"):  # Zeros in place of missing rows are no sign of life.
        cells &= source.first_observed() < stop
    return cells, words


def _lattice_of(whole: Lattice, cells: Tensor, drop_labels: bool) -> Lattice:
    """The lattice of some cells. A grid keeps its shape, as its positions are distances."""
    coords, shape, labels = whole.coords[cells], list(whole.shape), dict(whole.labels)
    if len(cells) == whole.n_valid:
        return whole
    for i, name in enumerate(whole.names):
        if drop_labels and name in labels:
            used, coords[:, i] = coords[:, i].unique(return_inverse=True)
            shape[i], labels[name] = len(used), tuple(labels[name][at] for at in used.tolist())
    return Lattice.from_coords(coords, shape, whole.names, whole.time, labels, whole.periodic)
