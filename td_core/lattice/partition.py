"""Cutting a large lattice into blocks that keep neighbours, or a grid into overlapping tiles."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.lattice.lattice import Lattice


def cut_into_blocks(lattice: Lattice, budget: int | None) -> list[Tensor]:
    """Each block's cells, as rising packed positions: every cell once, ``budget`` at most.

    A box of cells is cut in two across its longest axis, and so on until each part is small
    enough. The result depends on the lattice and the budget alone. Stored models rely on that, as
    another cut would change their forecasts.
    """
    every = torch.arange(lattice.n_valid, device="cpu")
    if budget is None or lattice.n_valid <= budget:
        return [every]
    return list(_parts(every, lattice.coords, budget))


def _parts(cells: Tensor, coords: Tensor, budget: int) -> Iterator[Tensor]:
    if len(cells) <= budget:
        yield cells
        return
    used = [column.unique(return_counts=True) for column in coords.T]
    axis = max(range(len(used)), key=lambda i: len(used[i][0]))
    positions, counts = used[axis]
    n_blocks = math.ceil(len(cells) / budget)
    distance = (counts.cumsum(0)[:-1] * n_blocks - len(cells) * (n_blocks // 2)).abs()
    first = coords[:, axis] <= positions[distance.argmin()]
    for side in (first, ~first):
        yield from _parts(cells[side], coords[side], budget)


def box_of(coords: Tensor, like: Lattice) -> Lattice:
    """The smallest box around some cells of ``like``, holding only those, without labels.

    A periodic axis wraps in it only if it spans that whole axis.
    """
    coords = coords - coords.amin(0)
    sizes = zip(like.names, like.shape, (coords.amax(0) + 1).tolist(), strict=True)
    rings = [name for name, whole, part in sizes if name in like.periodic and part == whole]
    return Lattice.from_coords(coords, names=like.names, time=like.time, periodic=rings)


class Tile(NamedTuple):
    """One crop of a grid.

    Attributes:
        lattice: The crop, without labels. An axis that was cut does not wrap.
        cells: Where each of its cells lies in the grid's packed order.
        shares: At each cell, this tile's weight over that of all the tiles up to it.
    """

    lattice: Lattice
    cells: Tensor
    shares: Tensor


def cut_into_tiles(
    lattice: Lattice, crop: Mapping[str, int], overlap: float, patch: Mapping[str, int]
) -> list[Tile]:
    """The tiles that hold a cell, or none if the grid fits in one. Stored models rely on the cut.

    Args:
        crop: A tile's size along the axes to cut.
        overlap: The least share of that size which it has in common with each neighbour.
        patch: Tiles begin and end at multiples of these sizes.
    """
    for axis, size in crop.items():
        one_of("axis in features.crop", axis, lattice.names)
        if size % patch.get(axis, 1):
            raise ValueError(
                f"features.crop.{axis} is {size}, and must be a multiple of the encoder's patch "
                f"size, {patch[axis]}."
            )
    sizes = dict(zip(lattice.names, lattice.shape, strict=True))
    if all(size >= sizes[axis] for axis, size in crop.items()):
        return []
    stretches = [
        _stretches(n, crop.get(axis, n), overlap, patch.get(axis, 1), axis in lattice.periodic)
        for axis, n in sizes.items()
    ]
    rings = [axis for axis in lattice.periodic if crop.get(axis, math.inf) >= sizes[axis]]
    places = lattice.scatter(torch.arange(lattice.n_valid, device="cpu")[:, None], -1)[..., 0]
    tiles, total = [], torch.zeros(lattice.n_valid, dtype=torch.float64, device="cpu")
    for chosen in product(*stretches):
        positions, fades = (torch.meshgrid(*x, indexing="ij") for x in zip(*chosen, strict=True))
        cells = places[positions]
        if (valid := cells >= 0).any():
            box = Lattice(valid.shape, lattice.names, valid, lattice.time, periodic=rings)
            cells, weights = cells[valid], torch.stack(fades).prod(0)[valid]
            total[cells] += weights
            tiles.append(Tile(box, cells, (weights / total[cells]).float()))
    return tiles


def _stretches(
    n: int, size: int, overlap: float, patch: int, ring: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, each tile's positions, and weights that fade towards both its ends."""
    every = torch.arange(min(size, n), device="cpu")
    if size >= n:
        return [(every, torch.ones_like(every, dtype=torch.float64))]
    stride = max(1, math.floor(size // patch * (1 - overlap)))  # in patches, as `room` is
    room = math.ceil((n if ring else n - size) / patch)
    gaps = math.ceil(room / stride)
    starts = [patch * (i * room // gaps) for i in range(gaps + (not ring))]
    inside = torch.minimum(every, every.flip(0)).double() + 0.5
    fade = (inside / max(1, size - patch * stride)).clamp(max=1).mul(math.pi / 2).sin().square()
    if ring:
        return [((start + every) % n, fade) for start in starts]
    return [((start + every)[: n - start], fade[: n - start]) for start in starts]


def lines_of(lattice: Lattice) -> Tensor:
    """``(rank, n_valid)``: along each axis, a number below ``n_valid`` for each cell's line."""
    cells, coords = lattice.cells, lattice.coords
    lines, stride = torch.empty(lattice.rank, lattice.n_valid, dtype=torch.long, device="cpu"), 1
    for axis in reversed(range(lattice.rank)):
        lines[axis] = (cells - coords[:, axis] * stride).unique(return_inverse=True)[1]
        stride *= lattice.shape[axis]
    return lines


# Adds up a sum over cells across the ranks that share a lattice.
OverSlabs = Callable[[Tensor], Tensor]


def unsplit(total: Tensor) -> Tensor:
    """The ``OverSlabs`` of a lattice that one rank holds."""
    return total
