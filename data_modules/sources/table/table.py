"""A table after reading: its rows in the lattice's order, and no trace of its file format."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from data_modules.sources.info import SourceInfo
from td_core.lattice import Lattice


@dataclass(frozen=True, kw_only=True)
class Table:
    """The rows that exist. Memory follows them, however many steps and cells they leave out.

    Attributes:
        keys: ``(rows,)`` int64, increasing: each row's ``step * n_valid + cell``.
        values: ``(rows, F)`` float32.
        length: The steps up to the last observed target, or up to an incomplete last step.
            Rows may go on past it.
        first: The first step in which a missing row may count as zero.
        facts: What was read and how, in words.
    """

    lattice: Lattice
    info: SourceInfo
    keys: np.ndarray
    values: np.ndarray
    length: int
    first: int = 0
    facts: dict[str, str]

    @property
    def n_ahead(self) -> int:
        """The steps from the last observed target to the last row."""
        return int(self.keys[-1]) // self.lattice.n_valid + 1 - self.length

    def first_observed(self) -> np.ndarray:
        """``(n_valid,)``: the first step at which a row of each cell has a target."""
        has_target = ~np.isnan(self.values[:, : len(self.info.targets)]).all(1)
        steps, cells = np.divmod(self.keys[has_target], self.lattice.n_valid)
        first = np.full(self.lattice.n_valid, self.length)
        np.minimum.at(first, cells, steps)
        return first

    def steps(self, start: int, stop: int) -> np.ndarray:
        """``(stop - start, n_valid, F)``, a new array."""
        n_valid, n_features = self.lattice.n_valid, self.values.shape[1]
        shape = (stop - start, n_valid, n_features)
        first, last = np.searchsorted(self.keys, (start * n_valid, stop * n_valid))
        if last - first == shape[0] * n_valid:
            return np.array(self.values[first:last]).reshape(shape)
        block = np.full(shape, np.nan, np.float32)
        if self.info.missing_is_zero:
            zeros = slice(max(0, self.first - start), max(0, self.length - start))
            block[zeros, :, : len(self.info.targets)] = 0
        rows = self.keys[first:last] - start * n_valid
        block.reshape(-1, n_features)[rows] = self.values[first:last]
        return block

    def take_cells(self, steps: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """``(steps, cells, F)``, in a time that does not grow with the other cells."""
        wanted = steps[:, None] * self.lattice.n_valid + cells
        rows = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        missing = np.full((len(steps), 1, self.values.shape[1]), np.nan, np.float32)
        if self.info.missing_is_zero:
            zeros = (steps >= self.first) & (steps < self.length)
            missing[zeros, :, : len(self.info.targets)] = 0
        return np.where((self.keys[rows] == wanted)[..., None], self.values[rows], missing)
