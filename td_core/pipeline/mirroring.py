"""``features.mirror``: an answer that is the mean over a sample and its mirror images."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.lattice import Lattice
from td_core.lattice.padding import sizes_of
from td_core.pipeline.validation import Inputs
from td_core.transforms.features import Features


def check(features: Features, lattice: Lattice) -> None:
    """Refuse a model whose inputs would mean something else in a mirror."""
    if not features.mirror:
        return
    for axis in features.mirror:
        one_of("axis in features.mirror", axis, lattice.names)
    obstacles = {
        "each axis once": len(set(features.mirror)) < len(features.mirror),
        "a dense lattice with no time axis": lattice.time or not lattice.is_dense,
        "even steps": features.usual_gap,
        "no static covariates": features.static,
    }
    if needs := [need for need, found in obstacles.items() if found]:
        raise ValueError(f"features.mirror needs {', and '.join(needs)}.")


def mean_answer(
    answer: Callable[[Inputs], Tensor],
    inputs: Inputs,
    features: Features,
    lattice: Lattice,
    per_cell: bool,
) -> Tensor:
    """The mean of ``answer`` over every set of mirrored axes. Padding stays at the ends."""
    check(features, lattice)  # It may have been moved to another lattice.
    values = inputs.values
    cells = lattice.coords.to(values.device).expand(values.shape[0], -1, -1)
    sizes = cells.new_tensor(lattice.shape)
    if features.padded:
        sizes = sizes_of(~lattice.scatter(values).isnan().all(-1))[:, None]
    opposite = torch.where(cells < sizes, sizes - 1 - cells, cells)
    total = values.new_zeros(())
    for flips in product(*([False, True][: 1 + (n in features.mirror)] for n in lattice.names)):
        sources = cells.new_zeros(())
        for axis, (flip, size) in enumerate(zip(flips, lattice.shape, strict=True)):
            sources = sources * size + (opposite if flip else cells)[..., axis, None]
        covariates = None if inputs.covariates is None else _moved(inputs.covariates, sources)
        y = answer(inputs._replace(values=_moved(values, sources), covariates=covariates))
        total = total + (_moved(y, sources) if per_cell else y)
    return total / 2 ** len(features.mirror)


def _moved(x: Tensor, sources: Tensor) -> Tensor:
    return x.gather(1, sources.expand_as(x))
