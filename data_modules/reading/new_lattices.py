"""The lattice on which a trained model meets new cells, or a grid of another resolution."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from td_core.lattice import Label, Lattice
from td_core.lattice.coordinates import spacing_ratio


def grown(stored: Lattice, given: Lattice, found: Mapping[str, Tensor], keep_all: bool) -> Lattice:
    """The lattice of the data's cells and the stored ones, with the stored axes and spellings.

    Args:
        stored: The model's lattice.
        given: The data's.
        found: For each axis, the stored position of each given label, or -1 for a new one.
        keep_all: Keep the stored labels that the data lacks, also on an axis with new ones. That
            suits products. It does not suit coordinates, where new ones mean another grid.
    """
    labels: dict[str, list[Label]] = {}
    shape, ours = [], stored.coords
    theirs = given.coords[:, [given.names.index(name) for name in stored.names]]
    for i, name in enumerate(stored.names):
        positions, size = found[name], stored.shape[i]
        new = positions < 0
        if not new.any():
            moved, placed = torch.arange(size), positions
        elif keep_all:
            # Each new label goes right after the known one that precedes it in the data.
            latest = torch.where(new, -1, torch.arange(len(new))).cummax(0).values
            after = torch.where(latest < 0, -1, positions[latest])
            order = torch.cat([torch.arange(size), after[new]]).argsort(stable=True).argsort()
            moved, placed = order[:size], order[positions].masked_scatter(new, order[size:])
        else:
            placed = torch.arange(len(new))
            moved = torch.full((size,), -1).index_put((positions[~new],), placed[~new])
        shape.append(int(torch.cat([moved, placed]).max()) + 1)
        if name in stored.labels:
            spelt = dict(zip(placed.tolist(), given.labels[name], strict=True))
            spelt |= dict(zip(moved.tolist(), stored.labels[name], strict=True))
            labels[name] = [spelt[at] for at in range(shape[-1])]
        ours[:, i], theirs[:, i] = moved[ours[:, i]], placed[theirs[:, i]]
    same_grid = keep_all or all((positions >= 0).all() for positions in found.values())
    coords = torch.cat([ours, theirs]) if same_grid else theirs
    periodic = [name for name in stored.periodic if same_grid or name in given.periodic]
    return Lattice.from_coords(coords, shape, stored.names, stored.time, labels, periodic)


def other_spacing(stored: Lattice, given: Lattice, axes: Collection[str]) -> bool:
    """Whether the data has another resolution along any of ``axes``."""
    return any(abs(spacing_ratio(stored, given, axis)) != 1 for axis in axes)


def regridded(
    stored: Lattice, given: Lattice, axes: Collection[str], found: Mapping[str, Tensor]
) -> Lattice:
    """The data's own cells, with the stored order of the axes and the stored direction of each.

    Args:
        axes: Those of the grid, which take the data's coordinates.
        found: For each other axis, the stored position of each given label, or -1 for a new one.
            A new label is left out.
    """
    coords = given.coords[:, [given.names.index(name) for name in stored.names]]
    shape, labels = list(stored.shape), stored.labels
    for i, name in enumerate(stored.names):
        if name not in axes:
            coords[:, i] = found[name][coords[:, i]]
            continue
        shape[i] = given.shape[given.names.index(name)]
        if name in labels:
            labels[name] = given.labels[name]
        if spacing_ratio(stored, given, name) < 0:
            labels[name], coords[:, i] = labels[name][::-1], shape[i] - 1 - coords[:, i]
    kept = torch.all(coords >= 0, 1)
    if not kept.any():
        return stored  # The caller then names the labels that do not match.
    return Lattice.from_coords(
        coords[kept], shape, stored.names, stored.time, labels, given.periodic
    )
