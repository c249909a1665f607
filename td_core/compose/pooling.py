"""Joining neighbouring cells, two along each chosen axis, into those of a coarser lattice."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.compose.indices import Indexed
from td_core.compose.lines import Shape
from td_core.lattice import TIME, Lattice


class Pooling(Indexed):
    """Moves a packed stream between a lattice and its coarser form.

    A coarse cell exists if any of its cells does. The last one on an axis of odd size holds one
    cell. Along time, coarse step j holds the steps 2j - 1 and 2j, and is read by 2j and 2j + 1, so
    that none learns of a later one.

    Attributes:
        coarse: The coarser lattice.
        size: How many cells and steps one of its cells has room for.
    """

    slots: Tensor | None

    def __init__(self, lattice: Lattice, axes: Collection[str]) -> None:
        super().__init__()
        self.names, self.shape, self.in_time = lattice.names, lattice.shape, TIME in axes
        self.axes = sorted(set(axes) - {TIME})  # By name, so that the stored order cannot matter.
        self.cells, self.size = 2 ** len(self.axes), 2 ** len(axes)
        self.factors = [1 + (name in axes) for name in lattice.names]
        shape = self.coarse_shape(lattice.shape)
        self.coarse = Lattice(shape, lattice.names, time=lattice.time, periodic=lattice.periodic)
        slots = None
        if not lattice.is_dense:
            coords = lattice.coords // torch.tensor(self.factors, device="cpu")
            self.coarse = Lattice.from_coords(
                coords, shape, lattice.names, lattice.time, periodic=lattice.periodic
            )
            slots = self.coarse.locate(coords) * self.cells + self._within(lattice.coords.T)
        self.keep(slots=slots)

    def coarse_shape(self, shape: Sequence[int]) -> Shape:
        """The sizes of the coarser form of a lattice of ``shape``."""
        return tuple(-(-n // factor) for n, factor in zip(shape, self.factors, strict=True))

    def _within(self, positions: Sequence[Tensor] | Tensor) -> Tensor | int:
        """A cell's place in its coarse cell, from its position on each axis."""
        return sum(positions[self.names.index(axis)] % 2 << i for i, axis in enumerate(self.axes))

    def places(self, shape: Shape | None, device: torch.device) -> tuple[Tensor, int]:
        """Each cell's place in the row of all coarse cells' cells, and the number of the former."""
        if self.slots is not None:
            return self.slots.to(device), self.coarse.n_valid
        shape = self.shape if shape is None else shape
        coarse, cell = self.coarse_shape(shape), torch.zeros((), dtype=torch.long, device=device)
        positions = [
            torch.arange(n, device=device).view(n, *[1] * (len(shape) - axis - 1))
            for axis, n in enumerate(shape)
        ]
        for position, factor, n in zip(positions, self.factors, coarse, strict=True):
            cell = cell * n + position // factor
        return (cell * self.cells + self._within(positions)).flatten(), math.prod(coarse)

    def join(self, x: Tensor, shape: Shape | None) -> Tensor:
        """``(B, [T], N, C)`` to ``(B, [T'], N', size * C)``, with zeros for what is absent."""
        slots, count = self.places(shape, x.device)
        row = x.new_zeros(*x.shape[:-2], count * self.cells, x.shape[-1]).index_copy(-2, slots, x)
        x = row.unflatten(-2, (count, self.cells)).flatten(-2)
        if self.in_time:
            x = F.pad(x, (0, 0, 0, 0, 1, 0))[:, : x.shape[1] + x.shape[1] % 2]
            x = x.unflatten(1, (-1, 2)).transpose(2, 3).flatten(-2)
        return x

    def spread(self, x: Tensor, shape: Shape | None, like: Tensor) -> Tensor:
        """Back to the form of ``like``. Its cells share their coarse cell's C values, or else each
        takes its own from ``size * C``.
        """
        slots, own = self.places(shape, x.device)[0], x.shape[-1] > like.shape[-1]
        if self.in_time:
            x = x.unflatten(-1, (2, -1)) if own else x[..., None, :].expand(-1, -1, -1, 2, -1)
            x = x.transpose(2, 3).flatten(1, 2)[:, : like.shape[1]]
        if own:
            return x.unflatten(-1, (self.cells, -1)).flatten(-3, -2).index_select(-2, slots)
        return x.index_select(-2, slots // self.cells)
