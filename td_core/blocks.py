"""Cutting a large lattice into blocks that keep neighbours along every axis."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from td_core.lattice import Lattice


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
