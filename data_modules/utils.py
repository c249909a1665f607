"""Small helpers: the size of a read, a seeded order, and how messages quote names and cells."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from td_core.lattice import Lattice

# A pass over the data reads this many values at a time.
CHUNK_VALUES = 2**21


def chunk_rows(row_values: int) -> int:
    """How many rows of this many values to read at a time."""
    return max(1, CHUNK_VALUES // row_values)


def listed(things: Iterable[object], limit: int = 5) -> str:
    """The first few, for a message."""
    things = list(things)
    return ", ".join(map(repr, things[:limit])) + (", ..." if len(things) > limit else "")


def some_cells(lattice: Lattice, chosen: Tensor) -> str:
    """How many cells ``chosen`` marks, and the labels of the first few, for a message."""
    labels = lattice.labels
    cells = [
        {n: labels[n][i] if n in labels else i for n, i in zip(lattice.names, at, strict=True)}
        for at in lattice.coords[chosen][:4].tolist()
    ]
    return f"{int(chosen.sum()):,} cell(s) ({listed(cells, 3)})"


def permutation(n: int, seed: int = 0, epoch: int = 0) -> Tensor:
    """A random order that depends on its arguments alone, and draws on no global generator."""
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(n))
