"""Grouping a lattice's cells and steps into tokens, and back."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.checks import one_of, positive
from td_core.lattice import TIME, Lattice

MAX_SLOTS = 2**26


class Patches:
    """Blocks of ``size[axis]`` positions along each named axis of ``lattice``.

    A patch exists if any of its cells does. Zeros stand for its absent cells, and pad an axis that
    the size does not divide: a lattice axis at its end, and time at its start, so that the last
    patch ends at the present.

    Attributes:
        lattice: The data's lattice.
        tokens: The lattice of the patches, which the backbone runs over.
        steps: The time steps in a patch.
        cells: The cells in a patch.
        size: A patch's length along each named axis.
    """

    def __init__(self, lattice: Lattice, size: Mapping[str, int]) -> None:
        for axis, length in size.items():
            one_of("axis in size", axis, lattice.axes)
            positive(**{f"size.{axis}": length})
        sizes = [size.get(name, 1) for name in lattice.names]
        for name, length, total in zip(lattice.names, sizes, lattice.shape, strict=True):
            if length > total:
                raise ValueError(f"size.{name} is {length}, but that axis has only {total} cells.")
            if name in lattice.periodic and total % length:
                raise ValueError(
                    f"size.{name} is {length}, and must divide the {total} cells of that axis, "
                    "because it is periodic."
                )
        self.lattice = self.tokens = lattice
        self.steps, self.cells, self.size = size.get(TIME, 1), math.prod(sizes), dict(size)
        self._slots: Tensor | None = None  # each cell's place in the row of all patches' cells
        if self.cells == 1:
            return

        coords, block = lattice.coords, torch.tensor(sizes, device="cpu")
        self.tokens = Lattice.from_coords(
            coords // block,
            [math.ceil(total / n) for total, n in zip(lattice.shape, sizes, strict=True)],
            lattice.names,
            lattice.time,
            {name: words for name, words in lattice.labels.items() if size.get(name, 1) == 1},
            lattice.periodic,
        )
        if self.tokens.n_valid * self.cells > MAX_SLOTS:
            raise ValueError(
                f"{self.tokens.n_valid:,} patches of {self.cells:,} cells are too large to hold: "
                f"the limit is {MAX_SLOTS:,} cells in all. Use smaller patches, or patch time only."
            )
        within = Lattice(sizes).locate(coords % block)
        self._slots = self.tokens.locate(coords // block) * self.cells + within

    def tokens_of(self, cells: Tensor, part: "Patches") -> Tensor:
        """Where the tokens of ``part``, whose cells lie here at ``cells``, lie among these."""
        if self._slots is None or part._slots is None:
            return cells
        tokens = cells.new_empty(part.tokens.n_valid)
        tokens[part._slots // part.cells] = self._slots[cells] // self.cells
        return tokens

    def join(self, x: Tensor) -> Tensor:
        """``(B, [T], N, C)`` to ``(B, [T'], tokens, steps * cells * C)``."""
        if self._slots is not None:
            row = x.new_zeros(*x.shape[:-2], self.tokens.n_valid * self.cells, x.shape[-1])
            row = row.index_copy(-2, self._slots.to(x.device), x)
            x = row.unflatten(-2, (-1, self.cells)).flatten(-2)
        if self.steps > 1:
            if short := -x.shape[1] % self.steps:  # Padding by nothing would still copy.
                x = F.pad(x, (0, 0, 0, 0, short, 0))
            x = x.unflatten(1, (-1, self.steps)).transpose(2, 3).flatten(-2)
        return x

    def split(self, x: Tensor, length: int) -> Tensor:
        """The inverse of ``join``, for an input whose dimension 1 had size ``length``."""
        if self.steps > 1:
            x = x.unflatten(-1, (self.steps, -1)).transpose(2, 3).flatten(1, 2)[:, -length:]
        return self.to_cells(x)

    def to_cells(self, x: Tensor) -> Tensor:
        """``(..., tokens, cells * K)`` to ``(..., N, K)``."""
        if self._slots is None:
            return x
        row = x.unflatten(-1, (self.cells, -1)).flatten(-3, -2)
        return row.index_select(-2, self._slots.to(x.device))
