"""Cutting a large grid into crops that overlap, and weighing them so that no seam shows."""

import math
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.lattice import Lattice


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
