"""Running a model with ``features.padded`` on samples of other sizes than its lattice's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from td_core.heads.encoders import LinearEncoder
from td_core.lattice.padding import inside, resized, sizes_of
from td_core.pipeline.build import Parts

_SIZES_PER_OCTAVE = 16  # Each shape takes a while to set up, so a batch is padded to one of few.


def prepare(parts: Parts) -> None:
    """Refuse what would make an answer depend on the padding, and number the positions from 0."""
    lattice, encoder, features = parts.readout.patches.lattice, parts.encoder, parts.inputs.features
    embeds = getattr(encoder, "positions", None) is not None
    obstacles = {
        "a dense lattice with no time, labels or periodic axis": (
            not lattice.rank
            or not lattice.is_dense
            or any((lattice.time, lattice.labels, lattice.periodic))
        ),
        "no encoder.grid, which measures positions by the size": getattr(encoder, "grid", ()),
        "no backbone.bandlimit, which does too": getattr(parts.backbone, "bandlimit", None),
        "no features.block_cells": features.block_cells,
        "encoder.embed: false beside features.crop": features.crop and embeds,
    }
    if needs := [need for need, found in obstacles.items() if found]:
        raise ValueError(f"A model for samples of any size needs {', and '.join(needs)}.")
    if isinstance(encoder, LinearEncoder):
        encoder.match_by_position()


def own_cells(values: Tensor) -> Tensor | None:
    """``(B, *shape)``: false in the padding of dense ``values``. None if there is none."""
    observed = ~values.isnan().all(-1)
    if values.is_cpu and not torch.compiler.is_compiling() and observed.all():
        return None
    return inside(sizes_of(observed), observed.shape[1:])


def for_backbone(parts: Parts, values: Tensor, inside: Tensor | None) -> dict[str, Any]:
    """What the backbone is told of the padding, and of the gaps between a sequence's steps."""
    patches, usual = parts.readout.patches, parts.inputs.features.usual_gap
    options: dict[str, Any] = {}
    if inside is not None:
        mask = patches.join(patches.lattice.gather(inside[..., None])).any(-1)
        options |= {"mask": mask, "padded": True}
    if usual:
        gaps = patches.join(values[..., -1:] / usual)
        options["gaps"] = gaps.where(gaps > 0, 1).mean(-1)
    return options


def rounded(shape: Sequence[int], patch: Mapping[str, int], names: Sequence[str]) -> list[int]:
    """``shape``, grown by a sixteenth at most, and to whole patches."""
    grains = [max(1, 2 ** (n.bit_length() - 1) // _SIZES_PER_OCTAVE) for n in shape]
    grown = [n + -n % grain for n, grain in zip(shape, grains, strict=True)]
    return [n + -n % patch.get(name, 1) for n, name in zip(grown, names, strict=True)]


def answer_at(
    run: Callable[[Tensor], Tensor], values: Tensor, shape: Sequence[int], per_cell: bool
) -> Tensor:
    """``run`` on dense ``values`` that are cut or padded to ``shape``, and then packed."""
    y = run(resized(values, shape, torch.nan).flatten(1, -2))
    return resized(y.unflatten(1, tuple(shape)), values.shape[1:-1], 0) if per_cell else y
