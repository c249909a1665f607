"""Where the cells of a grid lie: at their labels, or with none at i / n."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.lattice.lattice import Lattice

_SAME = 0.01  # Spacings that differ by less than this share are the same.
_CELLS_PER_WAVE = 4  # A shorter wave could mean anything between the cells that it was learnt on.


def coordinates(lattice: Lattice, axis: str) -> Tensor:
    """The float64 coordinate of each position of ``axis``."""
    one_of("grid axis", axis, lattice.names)
    size, labels = lattice.shape[lattice.names.index(axis)], lattice.labels.get(axis)
    if labels is None:
        return torch.arange(size, dtype=torch.float64, device="cpu") / size
    if not any(isinstance(label, str) for label in labels):
        values = torch.tensor(labels, dtype=torch.float64, device="cpu")
        if (values.diff() > 0).all() or (values.diff() < 0).all():
            return values
        # Degrees that start again once, as at the date line, go on past 180 or 360.
        steps = (values.diff() + 180) % 360 - 180
        if len(steps) > 2 and steps[0] and steps.allclose(steps[0], rtol=_SAME, atol=0):
            return values - 360 * torch.cat(
                [steps[:1] * 0, (values.diff() - steps) / 360]
            ).round().cumsum(0)
    raise ValueError(
        f"The labels of the grid axis {axis!r} must be numbers that rise or fall throughout, and "
        f"they begin {list(labels[:4])}. Sort the data along it, or take it out of `grid`."
    )


def spacing(lattice: Lattice, axis: str) -> float | None:
    """The mean step from one cell to the next: negative if they fall, and None for a lone cell."""
    values = coordinates(lattice, axis)
    return float(values.diff().mean()) if len(values) > 1 else None


def spacing_ratio(old: Lattice, new: Lattice, axis: str) -> float:
    """0.5 if ``new`` is twice as fine along ``axis``, and negative if it runs the other way."""
    if (axis in old.labels) != (axis in new.labels):
        raise ValueError(
            f"Axis {axis!r} has coordinates on one grid and none on the other, so their cells "
            "cannot be placed together. Label it as it was in training."
        )
    before, after = spacing(old, axis), spacing(new, axis)
    ratio = after / before if before and after else 1.0
    return math.copysign(1.0, ratio) if abs(abs(ratio) - 1) < _SAME else ratio


@dataclass(frozen=True, kw_only=True)
class Extent:
    """One axis of the grid that a model was built for. It stays when the model moves.

    Args:
        start: The lowest coordinate.
        length: The number of cells times their spacing.
        cells: The number of cells.
        periodic: Whether the axis wrapped around.
    """

    start: float
    length: float
    cells: int
    periodic: bool = False

    @classmethod
    def of(cls, lattice: Lattice, axis: str) -> "Extent":
        """The extent of ``axis``."""
        values, ring = coordinates(lattice, axis), axis in lattice.periodic
        length = len(values) * abs(spacing(lattice, axis) or 1.0)
        return cls(start=float(values.min()), length=length, cells=len(values), periodic=ring)

    def waves(self, values: Tensor, count: int) -> Tensor:
        """``(n,)`` coordinates as ``(n, 2 count)`` sines and cosines. Too short a wave is zero.

        The first makes one turn around a periodic axis, and half a turn along any other.
        """
        turns = torch.arange(1, count + 1, dtype=values.dtype, device=values.device)
        turns = turns if self.periodic else turns / 2
        angles = 2 * math.pi * (values[:, None] - self.start) / self.length * turns
        kept = (turns * _CELLS_PER_WAVE <= self.cells) | (turns == turns[0])
        return torch.cat([angles.sin() * kept, angles.cos() * kept], 1)
