"""Which cells a branch lets influence which, as data that can be followed without running it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from td_core.compose.lines import Shape, line_positions, ranks


@dataclass(frozen=True)
class Sweep:
    """Information moving along lines. A branch's ``sweeps`` apply one after another.

    Attributes:
        axes: The axes that a line runs over, the fastest last.
        direction: 1 carries it toward later positions, -1 toward earlier ones, 0 both ways.
        limit: How many positions it can move, if that is bounded.
        skip: Whether ``limit`` counts valid cells only.
        through_absent: Whether an absent cell can hand it on to the branch's next sweep.
        wraps: Whether each line is a ring, whose first position follows its last.
    """

    axes: tuple[str, ...]
    direction: int
    limit: int | None = None
    skip: bool = False
    through_absent: bool = False
    wraps: bool = False

    def sources(
        self, reached: Tensor, coords: Tensor, shape: Shape, names: Sequence[str]
    ) -> Tensor:
        """The cells, among the rows of ``coords``, that can influence one that is ``reached``."""
        line, position, span = line_positions(coords, shape, names, self.axes)
        _, line, counts = line.unique(return_inverse=True, return_counts=True)
        lap = torch.full_like(line, span)
        if self.skip:
            position = ranks(line * span + position) - (counts.cumsum(0) - counts)[line]
            lap = counts[line]
        key = line * 3 * span + position  # Each line has room for a lap before it and one after.
        laps = torch.tensor((-1, 0, 1) if self.wraps else (0,), device=key.device)[:, None]
        targets, order = (key + laps * lap)[:, reached].flatten().sort()
        target_lines = line[reached].repeat(len(laps))[order]
        limit = span if self.limit is None else self.limit
        found = reached.clone()
        for direction in (1, -1) if self.direction == 0 else (self.direction,):
            nearest = torch.searchsorted(targets, key, right=direction < 0) - int(direction < 0)
            nearest = nearest.clamp(0, len(targets) - 1)
            distance = (targets[nearest] - key) * direction
            found |= (target_lines[nearest] == line) & (distance >= 0) & (distance <= limit)
        return found


class SideBySide(Sweep):
    """A sweep along each of ``axes``. All read the same input, so nothing turns a corner."""

    def sources(self, reached: Tensor, *cells: Any, **options: Any) -> Tensor:
        """The cells that can influence one that is ``reached``, along any one of the axes."""
        found = reached.clone()
        for axis in self.axes:
            found |= Sweep.sources(replace(self, axes=(axis,)), reached, *cells, **options)
        return found
