"""Batches of samples of unequal size: finding the sizes, grouping like ones, and cropping."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from data_modules.batching.loaders import Batch, Shards
from data_modules.reading.reader import Reader
from data_modules.utils import blank_of, chunk_rows
from td_core.data.source import as_tensor
from td_core.lattice import Lattice
from td_core.lattice.padding import inside, resized, sizes_of

_BATCHES_SORTED = 8  # at a time. More would save padding, and make the batches less random.


def observed_sizes(values: Tensor, lattice: Lattice) -> Tensor:
    """``(B, rank)`` for packed ``values``: how far along each axis each sample has a value."""
    return sizes_of(lattice.scatter(~values.isnan().all(-1, keepdim=True), False)[..., 0])


def all_sizes(reader: Reader) -> Tensor:
    """Those of every sample. A source that knows its ``sizes`` need not be read."""
    known = getattr(reader.source, "sizes", None)
    if known is not None:
        return known[:, list(map(reader.source.lattice.names.index, reader.lattice.names))]
    chunks = reader.chunks(torch.arange(len(reader)))
    return torch.cat([observed_sizes(chunk, reader.lattice) for chunk in chunks])


def is_padded(reader: Reader, targets: Reader | None) -> bool:
    """Whether samples of unequal size were padded with NaN, as their ``targets`` per cell were."""
    lattice, source = reader.lattice, reader.source
    if not (lattice.rank and reader.deterministic) or lattice.labels or lattice.periodic:
        return False
    if not as_tensor(
        getattr(source, "rows_as_stored", source.__getitem__)(slice(0, 1))
    ).is_floating_point():
        return False
    sizes = all_sizes(reader)
    if (sizes == sizes[0]).all():
        return False
    covered = torch.zeros(lattice.shape, dtype=torch.bool)
    for rows in torch.arange(len(reader)).split(chunk_rows(lattice.n_cells)):
        own = inside(sizes[rows], lattice.shape)
        covered |= own.any(0)
        if (
            targets
            and not targets.take(rows)[~lattice.gather(own[..., None])[..., 0]].isnan().all()
        ):
            return False
    return covered.equal(lattice.valid)  # A cell that is absent within the samples is a hole.


def trimmed(batch: Batch, lattice: Lattice) -> Batch:
    """``batch`` on the smallest lattice that holds its samples, with their ``sizes``."""
    sizes = observed_sizes(batch["values"], lattice)
    shape = sizes.amax(0).tolist()
    for key in _per_cell(batch):
        batch[key] = resized(batch[key].unflatten(1, lattice.shape), shape, 0).flatten(
            1, len(shape)
        )
    return batch | {"sizes": sizes}


def cropped(batch: Batch, lattice: Lattice, crop: Mapping[str, int], foreground: float) -> Batch:
    """A random crop of each sample. This share of them is centred on a class after the first."""
    sizes = observed_sizes(batch["values"], lattice)
    kept = sizes.minimum(
        torch.tensor([crop.get(*axis) for axis in zip(lattice.names, lattice.shape, strict=True)])
    )
    starts = (torch.rand(sizes.shape) * (sizes - kept + 1)).long()
    for item, targets in enumerate(
        () if batch["targets"].is_floating_point() else batch["targets"]
    ):
        classes = (targets.clamp(min=0).bincount()[1:].nonzero()[:, 0] + 1).tolist()
        if classes and torch.rand(()) < foreground:
            cells = (targets == classes[torch.randint(len(classes), ())]).nonzero()[:, 0]
            centre = torch.stack(
                torch.unravel_index(cells[torch.randint(len(cells), ())], lattice.shape)
            )
            starts[item] = (centre - kept[item] // 2).clamp(min=0).minimum(sizes[item] - kept[item])
    shape = kept.amax(0).tolist()
    for key in _per_cell(batch):
        parts = [
            resized(x[(None, *map(slice, first.tolist(), last.tolist()))], shape, blank_of(key, x))
            for x, first, last in zip(
                batch[key].unflatten(1, lattice.shape), starts, starts + kept, strict=True
            )
        ]
        batch[key] = torch.cat(parts).flatten(1, len(shape))
    return batch | {"sizes": kept}


def _per_cell(batch: Batch) -> list[str]:
    if "targets" not in batch or batch["targets"].ndim == 1:
        return ["values"]
    return [key for key in ("values", "targets", "soft_targets") if key in batch]


def grouped(volumes: Tensor, order: Tensor, shards: Shards, seed: tuple[int, ...]) -> Tensor:
    """``order``, rearranged so that a batch has samples of like volume, dealt evenly to ranks."""
    size, ranks = shards.batch_size * shards.world_size, shards.world_size
    whole, rest = order.tensor_split([len(order) - len(order) % size])
    if not len(whole):
        return order
    pools = [
        pool[volumes[pool].argsort(stable=True)] for pool in whole.split(_BATCHES_SORTED * size)
    ]
    batches = torch.cat(pools).view(-1, shards.batch_size, ranks).mT
    shuffled = torch.from_numpy(np.random.default_rng([*seed, 1]).permutation(len(batches)))
    return torch.cat([batches[shuffled].flatten(), rest])
