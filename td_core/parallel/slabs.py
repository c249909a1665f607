"""A lattice cut along one axis, into a slab for each rank."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.lattice import Lattice


class Slab(NamedTuple):
    """Some positions along one axis, as a lattice of their own."""

    lattice: Lattice
    cells: Tensor  # where each of its packed cells lies in the whole
    start: int


@dataclass(frozen=True)
class Slabs:
    """Rank r holds the positions from ``bounds[r]`` to ``bounds[r + 1]`` of the axis ``axis``."""

    lattice: Lattice
    axis: str
    bounds: tuple[int, ...]

    @classmethod
    def balanced(cls, lattice: Lattice, axis: str, ranks: int) -> "Slabs":
        """Slabs with about as many valid cells each. ``axis`` must be one of ``splittable``."""
        index = lattice.names.index(axis)
        positions, counts = lattice.coords[:, index].unique(return_counts=True)
        before, cuts = counts.cumsum(0) - counts, [0]
        for rank in range(1, ranks):
            nearest = int((before * ranks - rank * lattice.n_valid).abs().argmin())
            cuts.append(min(max(nearest, cuts[-1] + 1), len(positions) - ranks + rank))
        return cls(lattice, axis, (0, *positions[cuts[1:]].tolist(), lattice.shape[index]))

    def on(self, lattice: Lattice, factor: int = 1) -> "Slabs":
        """The same cuts through a lattice that has ``factor`` cells for each of this one's."""
        size = lattice.shape[lattice.names.index(self.axis)]
        return Slabs(lattice, self.axis, tuple(min(n * factor, size) for n in self.bounds))

    def of(self, rank: int, halo: int = 0, least: int = 1) -> Slab:
        """A rank's slab and ``halo`` more positions on each side, with room for ``least``."""
        whole, index = self.lattice, self.lattice.names.index(self.axis)
        size, coords = whole.shape[index], whole.coords
        start, stop = self.bounds[rank] - halo, self.bounds[rank + 1] + halo
        if self.axis not in whole.periodic:
            start, stop = max(start, 0), min(stop, size)
        cells, places = [], []
        for lap in range(start // size, (stop - 1) // size + 1):
            at = coords[:, index] + lap * size - start
            cells.append(((at >= 0) & (at < stop - start)).nonzero()[:, 0])
            places.append(coords[cells[-1]])
            places[-1][:, index] = at[cells[-1]]
        shape = [max(stop - start, least) if i == index else n for i, n in enumerate(whole.shape)]
        periodic, own = [axis for axis in whole.periodic if axis != self.axis], torch.cat(places)
        lattice = Lattice.from_coords(own, shape, whole.names, whole.time, periodic=periodic)
        return Slab(lattice, torch.cat(cells)[lattice.locate(own).argsort()], start)

    def own_in(self, slab: Slab, rank: int) -> Tensor:
        """Where a rank's own cells lie in its ``slab``, which has a halo."""
        at = slab.lattice.coords[:, slab.lattice.names.index(self.axis)] + slab.start
        return ((at >= self.bounds[rank]) & (at < self.bounds[rank + 1])).nonzero()[:, 0]

    def cells(self, halo: int = 0) -> list[Tensor]:
        """Each rank's."""
        return [self.of(rank, halo).cells for rank in range(len(self.bounds) - 1)]


def splittable(lattice: Lattice, ranks: int) -> list[str]:
    """The axes along which every rank can have a cell, those with the evenest slabs first."""
    counts = [len(column.unique()) for column in lattice.coords.T]
    order = sorted(zip(lattice.names, counts, strict=True), key=lambda x: -(-x[1] // ranks) / x[1])
    return [axis for axis, count in order if count >= ranks]
