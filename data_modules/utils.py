"""Small helpers: the size of a read, a seeded order, and how messages quote names and cells."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from td_core.lattice import Lattice

# A pass over the data reads this many values at a time.
CHUNK_VALUES = 2**21


def chunk_rows(row_values: int) -> int:
    """How many rows of this many values to read at a time."""
    return max(1, CHUNK_VALUES // row_values)


def blank_of(key: str, x: Tensor) -> float:
    """What a batch's tensor holds, under ``key``, at a cell of which nothing is known."""
    return 0 if key in ("history", "soft_targets") else torch.nan if x.is_floating_point() else -1


def optional_package(name: str, purpose: str) -> Any:
    """A package that is not installed by default, or a message that says how to get it."""
    try:
        return import_module(name)
    except ImportError:
        raise ValueError(f"{purpose} needs one more package: pip install {name}.") from None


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
