"""A summary of all the steps before each window, without reading them all for every batch."""

import math
from functools import cached_property

import torch
from torch import Tensor

from data_modules.utils import chunk_rows
from td_core.data import LatticeSource
from td_core.data.source import read, take
from td_core.transforms.scalers import History

_MOST_MARKS = 512
_MOST_VALUES = 2**23  # in each part of all the marks
_MOST_STEPS_IN_TRAINING = 128


class Histories:
    """Keeps the summary at evenly spaced marks, and adds the few steps since the latest."""

    def __init__(self, rows: LatticeSource, row_values: int) -> None:
        self.rows, self.row_values = rows, row_values
        n_marks = max(1, min(_MOST_MARKS, _MOST_VALUES // row_values))
        self.spacing = max(8, math.ceil(len(rows) / n_marks))

    @cached_property
    def marks(self) -> Tensor:
        """``(marks, parts, cells, features)``: the summary of the steps before each mark."""
        summary = History.of(read(self.rows, 0, 1)[None, :0])
        marks = summary.count.new_zeros(
            len(self.rows) // self.spacing + 1, len(summary), *summary.count.shape[1:]
        )
        size = chunk_rows(self.row_values)
        for mark in range(1, len(marks)):
            stop = mark * self.spacing
            for start in range(stop - self.spacing, stop, size):
                rows = read(self.rows, start, min(start + size, stop))
                summary = summary.then(History.of(rows[None]))
            marks[mark] = torch.cat(summary)
        return marks

    def before(
        self, starts: Tensor, rows: LatticeSource, cells: Tensor | slice, training: bool
    ) -> Tensor:
        """``(B, parts, cells, features)``: the parts of the ``History`` before each of ``starts``.

        Args:
            starts: The windows' first steps.
            rows: The data of ``cells`` alone.
            cells: Which cells.
            training: In very large data, training does without the steps since the latest mark.
        """
        if starts.max() <= 0:  # A long window holds all of a short series.
            nothing = torch.stack(History.of(read(rows, 0, 1)[None, :0]), 1)
            return nothing.repeat(len(starts), 1, 1, 1)
        mark = starts.clamp(min=0) // self.spacing
        summary = History(*self.marks[:, :, cells][mark].unbind(1))
        since = int((starts - mark * self.spacing).max())
        if since > 0 and not (training and self.spacing > _MOST_STEPS_IN_TRAINING):
            steps = mark[:, None] * self.spacing + torch.arange(since)
            earlier = steps < starts[:, None]
            values = take(rows, steps.clamp(max=len(rows) - 1))
            summary = summary.then(History.of(values.where(earlier[..., None, None], torch.nan)))
        return torch.stack(summary, 1)


def history_of(parts: Tensor | None) -> History | None:
    """A batch's ``history`` as a model takes it."""
    return None if parts is None else History(*parts.unbind(1))
