"""Finding the labels and cells of one lattice in another."""

import torch
from torch import Tensor

from td_core.lattice.lattice import Lattice


def find_labels(known: Lattice, new: Lattice) -> Tensor:
    """``(new.n_valid, rank)``: each cell's position on each axis of ``known``, or -1.

    An axis with no labels is matched by position if its size is the same, and otherwise not at all.
    """
    if sorted(known.axes) != sorted(new.axes):
        raise ValueError(
            f"The model has the axes {list(known.axes)}, and this lattice {list(new.axes)}. Their "
            "sizes and labels may differ, but not their names."
        )
    coords = new.coords[:, [new.names.index(name) for name in known.names]]
    for i, name in enumerate(known.names):
        ours, theirs = known.labels.get(name), new.labels.get(name)
        if ours is not None and theirs is not None:
            # As text too, since one file gives the label 7 as a number and another does not.
            index = {key: at for at, label in enumerate(ours) for key in (str(label), label)}
            found = [index.get(label, index.get(str(label), -1)) for label in theirs]
            coords[:, i] = torch.tensor(found, device="cpu")[coords[:, i]]
        elif known.shape[i] != new.shape[new.names.index(name)]:
            coords[:, i] = -1
    return coords


def find_cells(known: Lattice, new: Lattice) -> Tensor:
    """``(new.n_valid,)``: each cell's packed position in ``known``, or -1."""
    coords = find_labels(known, new)
    return torch.where((coords >= 0).all(1), known.locate(coords.clamp(min=0)), -1)
