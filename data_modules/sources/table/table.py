"""A table after reading: its rows in the lattice's order, and no trace of its file format."""

from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from data_modules.gaps.covariates import Filler
from data_modules.sources.info import SourceInfo
from data_modules.timelines.holidays import holiday_counts
from data_modules.timelines.timeline import Timeline
from td_core.lattice import Lattice


class Sums(NamedTuple):
    """What ``duplicates: sum`` added up. Only the file's rows that have a target count.

    Attributes:
        ticks: Their distinct stamps, increasing.
        at_tick: How many of them have each stamp.
        parts: ``(rows, 4)``: for each row of the table, how many it sums, their distinct stamps,
            and the positions of the first and last of those in ``ticks``.
    """

    ticks: np.ndarray
    at_tick: np.ndarray
    parts: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Table:
    """The rows that exist. Memory follows them, however many steps and cells they leave out.

    Attributes:
        keys: ``(rows,)`` int64, increasing: each row's ``step * n_valid + cell``.
        values: ``(rows, F)`` float32.
        length: The steps up to the last observed target. Rows may go on past it.
        facts: What was read and how, in words.
        as_met: For an axis, its labels' positions in the file's order.
        total_notes: On the labels in ``info.sums``.
    """

    lattice: Lattice
    info: SourceInfo
    keys: np.ndarray
    values: np.ndarray
    length: int
    facts: dict[str, str]
    as_met: dict[str, list[int]]
    sums: Sums | None = None
    total_notes: tuple[str, ...] = ()

    def has_target(self) -> np.ndarray:
        """``(rows,)``: which have an observed target."""
        return ~np.isnan(self.values[:, : len(self.info.targets)]).all(1)


@dataclass(frozen=True, kw_only=True)
class Series:
    """A table whose gaps have their meaning, which can be read at any step and cell.

    Attributes:
        first, length: The steps whose targets count. The others are incomplete or lie ahead.
        zero_from: ``(n_valid,)``: the step from which a cell's missing rows are zeros.
        incomplete: ``(n_valid, 2)``: the steps of a cell's incomplete first and last sum, or -1.
        fillers: By feature, what fills a covariate's gaps.
        needs_rows: A repeating mask of the steps ahead at which a filler may not make up a value.
        holidays: The regions whose holidays are the last features.
    """

    table: Table
    info: SourceInfo
    first: int
    length: int
    zero_from: np.ndarray | None = None
    incomplete: np.ndarray | None = None
    fillers: dict[int, Filler] = field(default_factory=dict)
    needs_rows: np.ndarray
    holidays: tuple[str, ...] = ()

    @property
    def n_ahead(self) -> int:
        """The steps from the last observed target to the last row."""
        return max(0, int(self.table.keys[-1]) // self.table.lattice.n_valid + 1 - self.length)

    def first_observed(self) -> np.ndarray:
        """``(n_valid,)``: the first step at which a row of each cell has a target."""
        table = self.table
        steps, cells = np.divmod(table.keys[table.has_target()], table.lattice.n_valid)
        first = np.full(table.lattice.n_valid, self.length)
        np.minimum.at(first, cells, steps)
        return first

    def announced(self) -> np.ndarray:
        """``(n_valid,)``: the cells that have a row with no target among the steps ahead."""
        table, n_valid = self.table, self.table.lattice.n_valid
        ahead = table.keys[(table.keys >= self.length * n_valid) & ~table.has_target()]
        return np.bincount(ahead % n_valid, minlength=n_valid) > 0

    def steps(self, start: int, stop: int) -> np.ndarray:
        """``(stop - start, n_valid, F)``, a new array."""
        keys, values, n_valid = self.table.keys, self.table.values, self.table.lattice.n_valid
        shape = (stop - start, n_valid, values.shape[1])
        first, last = np.searchsorted(keys, (start * n_valid, stop * n_valid))
        missing = np.zeros(shape[:2], bool)
        if last - first == missing.size:
            block = np.array(values[first:last]).reshape(shape)
        else:
            block, rows = np.full(shape, np.nan, np.float32), keys[first:last] - start * n_valid
            block.reshape(-1, shape[2])[rows] = values[first:last]
            missing.ravel()[rows] = True
            missing = ~missing
        return self._completed(block, missing, np.arange(start, stop), np.arange(n_valid))

    def take_cells(self, steps: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """``(steps, cells, F)``, in a time that does not grow with the other cells."""
        keys = self.table.keys
        wanted = steps[:, None] * self.table.lattice.n_valid + cells
        rows = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        missing = keys[rows] != wanted
        block = np.where(missing[..., None], np.float32(np.nan), self.table.values[rows])
        return self._completed(block, missing, steps, cells)

    def _completed(
        self, block: np.ndarray, missing: np.ndarray, steps: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        targets = block[..., : len(self.info.targets)]
        if self.zero_from is not None:
            targets[missing & (steps[:, None] >= self.zero_from[cells])] = 0
        if self.incomplete is not None:
            targets[(steps[:, None, None] == self.incomplete[cells]).any(2)] = np.nan
        targets[(steps < self.first) | (steps >= self.length)] = np.nan
        needs_row = (steps >= self.length) & self.needs_rows[steps % len(self.needs_rows)]
        for feature, filler in self.fillers.items():
            row, column = np.nonzero(np.isnan(block[..., feature]))
            values, given = filler(steps[row], cells[column])
            block[row, column, feature] = np.where(needs_row[row] & ~given, np.nan, values)
        if not self.holidays:
            return block
        extra = np.zeros((*block.shape[:2], len(self.info.features) - block.shape[2]), np.float32)
        if len(steps):
            extra += holiday_counts(cast(Timeline, self.info.timeline), self.holidays, steps)[
                :, None
            ]
        return np.concatenate([block, extra], -1)
