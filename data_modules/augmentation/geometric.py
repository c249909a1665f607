"""Flips, turns, shifts and crops. Each moves targets and gaps along with the values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, product
from typing import Literal

import torch
from torch import Tensor

from data_modules.augmentation.base import Augmentation, Canvas, require_share
from data_modules.sources.info import SourceInfo
from td_core.checks import one_of, positive
from td_core.lattice import Lattice

_MOST_STRETCH = 4 / 3  # of one axis against another, in a crop


@dataclass(frozen=True, kw_only=True)
class _Reversing(Augmentation):
    axes: tuple[str, ...] = ()

    moves_cells = True

    def check(self, lattice: Lattice, info: SourceInfo) -> None:
        super().check(lattice, info)
        if info.time_axis in self.axes:
            raise ValueError(f"{info.time_axis!r} is the samples' time, which is never reversed.")


@dataclass(frozen=True, kw_only=True)
class Flip(_Reversing):
    """Mirrors each of ``axes``, each with the chance ``p``.

    Args:
        negate: The features and targets whose sign changes in a mirror, such as a velocity.
    """

    p: float = 0.5
    negate: tuple[str, ...] = ()

    def __call__(self, canvas: Canvas) -> None:
        sources, sign = canvas.positions(), torch.ones(len(canvas), 1)
        for axis in map(canvas.lattice.names.index, self.axes):
            flips = self.chosen(canvas)[:, None]
            mirrored = canvas.size_of(axis) - 1 - sources[axis]
            sources[axis] = torch.where(canvas.placed(flips), mirrored, sources[axis])
            sign = torch.where(flips, -sign, sign)
        canvas.move(sources)
        if self.negate:
            self._negate(canvas, canvas.placed(sign))

    def _negate(self, canvas: Canvas, sign: Tensor) -> None:
        if "history" in canvas.batch:
            raise ValueError("negate needs a stored scale. Set data.scaling: feature.")
        for name in self.negate:
            one_of("name in negate", name, [n for names in canvas.names.values() for n in names])
        for key in canvas.names.keys() & canvas.batch.keys():
            x, odd = canvas.batch[key], [name in self.negate for name in canvas.names[key]]
            negated = x * canvas.lined_up(sign, x)
            canvas.batch[key] = torch.where(canvas.placed(torch.tensor(odd)), negated, x)


@dataclass(frozen=True, kw_only=True)
class Turn(_Reversing):
    """Turns the plane of two ``axes`` by none to three quarters."""

    def check(self, lattice: Lattice, info: SourceInfo) -> None:
        super().check(lattice, info)
        if len(self.axes) != 2 or len(set(self.axes)) != 2:
            raise ValueError(f"A turn needs two different axes, not {list(self.axes)}.")
        if len({axis in lattice.periodic for axis in self.axes}) > 1:
            raise ValueError("A turn would swap a periodic axis with one that has ends.")

    def __call__(self, canvas: Canvas) -> None:
        lattice, sizes = canvas.lattice, canvas.sizes.clone()
        a, b = map(lattice.names.index, self.axes)
        quarters = torch.randint(4, (len(canvas),)) * self.chosen(canvas)
        if "sizes" in canvas.batch:
            swapped = (quarters % 2 == 1)[:, None]
            sizes[:, [a, b]] = torch.where(swapped, sizes[:, [b, a]], sizes[:, [a, b]])
            lattice = Lattice(sizes.amax(0).tolist(), lattice.names)
        elif lattice.shape[a] != lattice.shape[b]:
            raise ValueError(
                f"A quarter turn needs axes of one size, and these have {lattice.shape[a]} and "
                f"{lattice.shape[b]}. Flip both instead."
            )
        sources, turns = canvas.positions(lattice), canvas.placed(quarters[:, None])
        i, j = (torch.where(turns % 2 == 1, sources[y], sources[x]) for x, y in ((a, b), (b, a)))
        sources[a] = torch.where(turns >= 2, canvas.size_of(a) - 1 - i, i)
        sources[b] = torch.where((turns == 1) | (turns == 2), canvas.size_of(b) - 1 - j, j)
        canvas.move(sources, canvas.inside(sizes, lattice))
        if "sizes" in canvas.batch:
            canvas.lattice, canvas.batch["sizes"] = lattice, sizes


@dataclass(frozen=True, kw_only=True)
class Shift(Augmentation):
    """Moves each item by a random number of cells. A periodic axis wraps around.

    Args:
        by: The most cells to move in either direction, for each axis.
        fill: What the cells that are left hold: nothing, or the mirror image of their neighbours.
    """

    by: Mapping[str, int]
    fill: Literal["blank", "reflect"] = "blank"

    moves_cells = True

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(**{f"by.{axis}": most for axis, most in self.by.items()})

    def named_axes(self) -> Sequence[str]:
        return list(self.by)

    def __call__(self, canvas: Canvas) -> None:
        sources, chosen = canvas.positions(), self.chosen(canvas)
        for name, most in self.by.items():
            axis = canvas.lattice.names.index(name)
            steps = torch.randint(-most, most + 1, (len(canvas),)) * chosen
            moved, size = sources[axis] + canvas.placed(steps[:, None]), canvas.size_of(axis)
            if name in canvas.lattice.periodic:
                moved = moved % size
            elif self.fill == "reflect":
                moved = size - 1 - (moved % (2 * size - 2).clamp(min=1) - size + 1).abs()
            sources[axis] = moved
        canvas.move(sources)


@dataclass(frozen=True, kw_only=True)
class Crop(Augmentation):
    """Enlarges a random box to the item's size. Numbers are interpolated, and classes are not.

    Args:
        least: The box has at least this share of the item's volume along ``axes``.
    """

    axes: tuple[str, ...] = ()
    least: float = 0.5

    moves_cells = True
    suits_series = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(least=self.least)

    def check(self, lattice: Lattice, info: SourceInfo) -> None:
        super().check(lattice, info)
        for axis in set(self.axes) & set(lattice.periodic):
            raise ValueError(f"A part of the periodic axis {axis!r} does not wrap. Use shift.")

    def __call__(self, canvas: Canvas) -> None:
        count, rank, chosen = len(canvas), len(self.axes), self.chosen(canvas)[:, None]
        if not chosen.any():
            return
        volume = torch.empty(count, 1).uniform_(self.least, 1)
        stretch = _MOST_STRETCH ** (torch.rand(count, rank) - 0.5)
        stretch = stretch / stretch.prod(1, keepdim=True) ** (1 / rank)
        sides = (volume ** (1 / rank) * stretch).clamp(max=1).where(chosen, 1)
        starts = torch.rand(count, rank) * (1 - sides)
        for name, side, start in zip(self.axes, sides.T, starts.T, strict=True):
            axis = canvas.lattice.names.index(name)
            size, centres = canvas.size_of(axis), canvas.positions()[axis] + 0.5
            at = centres * canvas.placed(side[:, None]) + size * canvas.placed(start[:, None]) - 0.5
            _resample(canvas, {axis: at})


@dataclass(frozen=True, kw_only=True)
class Rotate(Augmentation):
    """Rotates each item about its centre. Numbers are interpolated, and classes are not.

    Cells count as square, and the corners repeat the nearest edge.

    Args:
        degrees: The largest angle, either way, in the plane of each pair of ``axes``.
    """

    axes: tuple[str, ...] = ()
    degrees: float = 15

    moves_cells = True
    suits_series = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.degrees <= 180:
            raise ValueError(f"degrees must be above 0 and at most 180, not {self.degrees}.")

    def check(self, lattice: Lattice, info: SourceInfo) -> None:
        super().check(lattice, info)
        if not 2 <= len(self.axes) == len(set(self.axes)):
            raise ValueError(f"A rotation needs two or more different axes, not {list(self.axes)}.")
        for axis in set(self.axes) & {*lattice.periodic, info.time_axis}:
            raise ValueError(f"{axis!r} is periodic or the samples' time, and cannot be rotated.")

    def __call__(self, canvas: Canvas) -> None:
        positions, chosen = canvas.positions(), self.chosen(canvas)[:, None]
        if not chosen.any():
            return
        centres = {
            i: (canvas.size_of(i) - 1) / 2 for i in map(canvas.lattice.names.index, self.axes)
        }
        at = {i: positions[i] - centre for i, centre in centres.items()}
        for i, j in combinations(at, 2):
            degrees = (2 * torch.rand(len(canvas), 1) - 1) * self.degrees * chosen
            cos, sin = (canvas.placed(f(degrees.deg2rad())) for f in (torch.cos, torch.sin))
            at[i], at[j] = cos * at[i] - sin * at[j], sin * at[i] + cos * at[j]
        _resample(canvas, {i: at[i] + centre for i, centre in centres.items()})


def _resample(canvas: Canvas, places: Mapping[int, Tensor]) -> None:
    """Read each cell at fractional positions, by axis. Beside a gap, the nearest cell serves."""
    at = {i: x.clamp(min=0).minimum(canvas.size_of(i) - 1) for i, x in places.items()}
    positions, inside = canvas.positions(), canvas.inside()

    def cells(whole: Iterable[Tensor]) -> Tensor:
        moved = dict(zip(at, whole, strict=True))
        sources = [moved.get(axis, own).long() for axis, own in enumerate(positions)]
        return canvas.locate(sources).where(inside, -1)

    nearest, corners = cells(x.round() for x in at.values()), []
    for corner in product(*([(x.floor(), 1 - x % 1), (x.ceil(), x % 1)] for x in at.values())):
        whole, shares = zip(*corner, strict=True)
        corners.append((cells(whole), reduce(torch.mul, shares)))
    for key in canvas.per_cell:
        found = canvas.taken(key, nearest)
        if found.is_floating_point() and key != "soft_targets":
            between = found.clone()
            for corner_cells, share in corners:
                step = canvas.taken(key, corner_cells) - found
                between += step * canvas.lined_up(share, found).to(found.dtype)
            found = torch.where(between.isnan(), found, between)
        canvas.batch[key] = found
