"""The lattice on which a model that reads coordinates meets another grid."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from td_core.lattice import Lattice
from td_core.lattice.coordinates import spacing_ratio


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
