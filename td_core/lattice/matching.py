"""Finding the labels and cells of one lattice in another. The rule is here, and nowhere else."""

import re
from collections.abc import Sequence
from decimal import Decimal

import torch
from torch import Tensor

from td_core.lattice.lattice import Label, Lattice

WHOLE_FLOAT = r"^-?\d+(\.0+|(\.\d+)?e\+?\d\d?)$"


def as_whole(text: str) -> str:
    """A float's text as an integer's, if it is a whole number. Any other text stays as it is."""
    if re.match(WHOLE_FLOAT, text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def match_labels(known: Sequence[Label], new: Sequence[Label]) -> list[int]:
    """The position of each of ``new`` among ``known``, or -1.

    Labels match as text too, as one file gives 7 as a number and another does not. A known ``7.0``
    or ``2e+10`` also answers to its digits, and a coordinate to its rounding in float32.
    """
    exact, texts = {label: i for i, label in enumerate(known)}, set(map(str, new))
    spelt = {str(label): i for i, label in enumerate(known)}
    spelt = {as_whole(text): i for text, i in spelt.items() if text not in texts} | spelt
    found = [exact.get(label, spelt.get(str(label), -1)) for label in new]
    if -1 not in found or any(isinstance(label, str) for label in (*known, *new)):
        return found
    nearest = _same_coordinates(known, new)
    return [at if at >= 0 else near for at, near in zip(found, nearest, strict=True)]


def _same_coordinates(known: Sequence[Label], new: Sequence[Label]) -> list[int]:
    ours, theirs = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in (known, new))
    # A grid that was computed in float32 is off by a few roundings of its largest coordinate.
    reach = 4 * torch.finfo(torch.float32).eps * ours.abs().max()
    # Well inside the finest spacing, no two numbers can claim one position.
    rising, order = ours.sort()
    reach = torch.cat([reach[None], rising.diff() / 4, theirs.sort().values.diff() / 4]).min()
    nearest = order[torch.searchsorted((rising[1:] + rising[:-1]) / 2, theirs)]
    close = (theirs - ours[nearest]).abs() <= reach
    close &= (theirs % 1 != 0) | (ours[nearest] % 1 != 0)  # two whole numbers are two names
    return nearest.masked_fill(~close, -1).tolist()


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
            coords[:, i] = torch.tensor(match_labels(ours, theirs), device="cpu")[coords[:, i]]
        elif known.shape[i] != new.shape[new.names.index(name)]:
            coords[:, i] = -1
    return coords


def find_cells(known: Lattice, new: Lattice) -> Tensor:
    """``(new.n_valid,)``: each cell's packed position in ``known``, or -1."""
    coords = find_labels(known, new)
    return torch.where((coords >= 0).all(1), known.locate(coords.clamp(min=0)), -1)
