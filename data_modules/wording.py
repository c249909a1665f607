"""Users' names and cells, as messages quote them."""

from collections.abc import Iterable

from torch import Tensor

from td_core.lattice import Lattice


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
