"""A lattice's blocks as ``torch.export`` runs them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.lattice import Lattice
from td_core.lattice.partition import Tile, box_of
from td_core.models.folded import BLOCK

MOST_BLOCKS = 32  # Each is traced by itself, and adds a copy of the model's graph to the file.
_MOST_JOINED = 256  # blocks, whose activations are then in memory at once

Result = TypeVar("Result")


def untraced(make: Callable[..., Result], *arguments: object) -> Result:
    """``make(*arguments)`` on real tensors, outside the graph: a tracer follows only one thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make, *arguments).result()


def exported_blocks(
    lattice: Lattice, blocks: Sequence[Tensor], tiles: Sequence[Tile], can_join: bool
) -> list[tuple[Lattice, Tensor]]:
    """The lattice and the cells of each part to run.

    With ``can_join``, blocks that extend along the same axes become one lattice. It has a first
    axis for the block, along which the built-in forecaster mixes nothing.
    """
    parts = [(tile.lattice, tile.cells) for tile in tiles]
    parts = parts or [(box_of(lattice.coords[cells], lattice), cells) for cells in blocks]
    if can_join and not tiles:
        alike = defaultdict(list)
        for box, cells in parts:
            alike[tuple(size > 1 for size in box.shape)].append((box, cells))
        parts = [
            _joined(group[start : start + _MOST_JOINED])
            for group in alike.values()
            for start in range(0, len(group), _MOST_JOINED)
        ]
    if len(parts) > MOST_BLOCKS:
        raise ValueError(
            f"Its {lattice.n_valid:,} cells would run in {len(parts):,} separate parts, and an "
            f"exported graph holds at most {MOST_BLOCKS}. For fewer cells, save model.on(lattice)."
        )
    return parts


def _joined(parts: Sequence[tuple[Lattice, Tensor]]) -> tuple[Lattice, Tensor]:
    boxes, cells = zip(*parts, strict=True)
    coords = torch.cat([F.pad(box.coords, (1, 0), value=i) for i, box in enumerate(boxes)])
    lattice = Lattice.from_coords(coords, names=(BLOCK, *boxes[0].names), time=boxes[0].time)
    return lattice, torch.cat(cells)
