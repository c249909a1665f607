"""What an augmentation is, and the batch that it works on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from data_modules.batching.loaders import Batch
from data_modules.sources.info import SourceInfo
from data_modules.utils import blank_of
from td_core.checks import one_of
from td_core.lattice import TIME, Lattice


@dataclass
class Canvas:
    """A batch while it is augmented. Its tensors are replaced, and never changed in place.

    Args:
        lattice: The cells of each item.
        std: The spread by which the model scales each feature. It broadcasts to ``values``.
        names: Those along the last axis of ``values``, and of ``targets`` if they are numbers.
        n_classes: 0 if the targets are numbers.
    """

    batch: Batch
    lattice: Lattice
    std: Tensor
    names: Mapping[str, Sequence[str]]
    n_classes: int
    _positions: dict[Lattice, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.batch["values"])

    @property
    def axis(self) -> int:
        """The dimension that lists the cells."""
        return 1 + self.lattice.time

    @property
    def sizes(self) -> Tensor:
        """``(B, rank)``: each item's own size, less any padding."""
        return self.batch.get("sizes", torch.tensor(self.lattice.shape).expand(len(self), -1))

    @property
    def per_cell(self) -> list[str]:
        """The keys of the tensors that have an entry for each cell."""
        keys = ["values", "covariates", "history"]
        keys += ["targets", "soft_targets"] * (self.batch["targets"].ndim > self.axis)
        return [key for key in keys if key in self.batch]

    def placed(self, x: Tensor) -> Tensor:
        """``x`` on the batch's device. Draws are made on the host, so as not to depend on that."""
        return x.to(self.batch["values"].device, non_blocking=True)

    def lined_up(self, x: Tensor, like: Tensor) -> Tensor:
        """``(B, N)`` or ``(B, 1)``, with the dimensions that it needs to broadcast to ``like``."""
        return x.view(len(x), *[1] * (self.axis - 1), -1, *[1] * (like.ndim - self.axis - 1))

    def positions(self, lattice: Lattice | None = None) -> list[Tensor]:
        """For each axis, ``(1, N)``: every cell's position."""
        lattice = lattice or self.lattice
        if lattice not in self._positions:
            self._positions[lattice] = self.placed(lattice.coords.T.contiguous())[:, None]
        return list(self._positions[lattice])

    def size_of(self, axis: int) -> Tensor:
        """``(B, 1)``: each item's size along the axis with this number."""
        return self.placed(self.sizes[:, axis, None])

    def locate(self, sources: Sequence[Tensor]) -> Tensor:
        """``(B, N)``: the packed cell at the positions in ``sources``, or -1 if there is none."""
        flat: Any = 0
        found: Any = True
        for axis, position in enumerate(sources):
            flat = flat * self.lattice.shape[axis] + position
            found = found & (position >= 0) & (position < self.size_of(axis))
        if not self.lattice.is_dense:
            cells = self.placed(self.lattice.cells)
            nearest = torch.searchsorted(cells, flat).clamp(max=len(cells) - 1)
            flat, found = nearest, found & (cells[nearest] == flat)
        return torch.where(found, flat, -1)

    def taken(self, key: str, cells: Tensor) -> Tensor:
        """One tensor's entries at ``cells``, ``(B, N')``, and a blank where those are -1."""
        x = self.batch[key]
        cells = self.lined_up(cells, x)
        shape = (*x.shape[: self.axis], -1, *x.shape[self.axis + 1 :])
        found = x.gather(self.axis, cells.clamp(min=0).expand(shape))
        return found.masked_fill_(cells < 0, blank_of(key, x))

    def inside(self, sizes: Tensor | None = None, lattice: Lattice | None = None) -> Tensor:
        """``(B, N)``: false in the padding."""
        own = self.placed(self.sizes if sizes is None else sizes)
        return (torch.stack(self.positions(lattice), -1) < own[:, None]).all(-1)

    def move(self, sources: Sequence[Tensor], inside: Tensor | None = None) -> None:
        """Give each cell what lies at ``sources``: on every axis, a ``(B, N)`` position."""
        cells = self.locate(sources)
        if "sizes" in self.batch:
            cells = cells.where(self.inside() if inside is None else inside, -1)
        self.batch |= {key: self.taken(key, cells) for key in self.per_cell}

    def box(self, shares: Tensor, axes: Sequence[str] | None) -> Tensor:
        """``(B, N)``: true in a random box that has these ``(B,)`` shares of each item's volume."""
        names = self.lattice.names
        chosen = [axis for axis, name in enumerate(names) if axes is None or name in axes]
        inside, positions = self.placed(shares[:, None] > 0), self.positions()
        for axis in chosen:
            size = self.sizes[:, axis]
            length = (size * shares ** (1 / len(chosen))).round()
            room = size if names[axis] in self.lattice.periodic else size - length + 1
            start = (torch.rand(len(self)) * room).long()
            offset = (positions[axis] - self.placed(start[:, None])) % self.size_of(axis)
            inside = inside & (offset < self.placed(length[:, None]))
        return inside.expand(-1, self.lattice.n_valid)

    def probabilities(self) -> Tensor:
        """The targets as a probability for each class."""
        if "soft_targets" in self.batch:
            return self.batch["soft_targets"]
        return F.one_hot(self.batch["targets"].clamp(min=0), self.n_classes).float()


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """One step of a recipe. ``p`` is the chance that an item is changed."""

    p: float = 1.0

    moves_cells: ClassVar[bool] = False
    suits_series: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_share(p=self.p)

    def __call__(self, canvas: Canvas) -> None:
        """Change the batch."""
        raise NotImplementedError

    def chosen(self, canvas: Canvas) -> Tensor:
        """``(B,)``: the items to change."""
        return torch.rand(len(canvas)) < self.p

    def named_axes(self) -> Sequence[str]:
        """The axes that it was told to work along."""
        return getattr(self, "axes", None) or ()

    def check(self, lattice: Lattice, info: SourceInfo) -> None:
        """Refuse data on which this has no meaning."""
        if lattice.time and not self.suits_series:
            raise ValueError("It is for samples: on a series, the past would belie the future.")
        if self.moves_cells and not self.named_axes():
            raise ValueError(f"Name its axes, among {list(lattice.names)}.")
        for axis in self.named_axes():
            if axis == TIME:
                raise ValueError("It works across the lattice, and leaves time as it is.")
            one_of("axis", axis, lattice.names)
            words = any(isinstance(label, str) for label in lattice.labels.get(axis, ()))
            if self.moves_cells and (words or info.categorical_axes):
                raise ValueError(
                    f"The entries of {axis!r} are names, so their order means nothing."
                )
        if self.moves_cells and info.static:
            raise ValueError("It moves cells, and the static covariates would stay behind.")


def require_share(**shares: float) -> None:
    """Refuse a number that is not above 0 and at most 1."""
    for name, share in shares.items():
        if not 0 < share <= 1:
            raise ValueError(f"{name} must be above 0 and at most 1, not {share}.")
