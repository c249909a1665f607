"""Checking a backbone's input, and packing it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from td_core.compose.grid import Grid
from td_core.lattice import Lattice


class Packed(NamedTuple):
    """An input as the stack takes it, and what it takes to answer in the same form."""

    x: Tensor
    mask: Tensor | None
    was_dense: bool
    shape: tuple[int, ...] | None  # the lattice's sizes, if only the input knows them


class Packer(nn.Module):
    """Takes the dense or the packed form. ``sized=False`` reads the sizes from each input."""

    def __init__(self, lattice: Lattice, d_model: int, sized: bool) -> None:
        super().__init__()
        self.names, self.n_valid = lattice.names, lattice.n_valid
        self.d_model, self.sized = d_model, sized
        self.grid = Grid(lattice)

    def pack(self, x: Tensor, mask: Tensor | None, time: bool) -> Packed:
        """Refuse a wrong shape by axis name, or give ``(B, [T], n_valid, H)``."""
        dense = self._check(x, time)
        if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:-1]):
            raise ValueError(
                f"mask must be booleans of shape {tuple(x.shape[:-1])}, like x less its last axis; "
                f"got {mask.dtype} of shape {tuple(mask.shape)}."
            )
        if not dense:
            return Packed(x, mask, False, None)
        shape = None if self.sized else tuple(x.shape[1 + time : -1])
        mask = None if mask is None else self.grid.gather(mask[..., None])[..., 0]
        return Packed(self.grid.gather(x), mask, True, shape)

    def unpack(self, y: Tensor, packed: Packed) -> Tensor:
        """``y`` in the form that the input had."""
        return self.grid.scatter(y, packed.shape) if packed.was_dense else y

    def _check(self, x: Tensor, time: bool) -> bool:
        """Whether ``x`` is in the dense form."""
        lead = ["batch", "time"][: 1 + time]
        cells = x.shape[len(lead) : -1]
        packed = self.sized and len(cells) == 1 and cells[0] == self.n_valid
        problem = None
        if x.ndim < len(lead) + 1 or not (packed or len(cells) == len(self.names)):
            problem = f"The input has {x.ndim} dimensions"
            if self.sized and len(cells) == 1:
                problem += f" and, read as packed, {cells[0]} cells"
        elif x.shape[-1] != self.d_model:
            problem = f"The last axis has size {x.shape[-1]}, but d_model is {self.d_model}"
        elif time and x.shape[1] == 0:
            problem = "Axis 'time' is empty"
        elif not packed:
            for name, size, got in zip(self.names, self.grid.shape, cells, strict=True):
                if problem is None and (got != size if self.sized else got == 0):
                    problem = f"Axis {name!r} has size {got}"
        if problem is None:
            return not packed
        sizes = zip(self.names, self.grid.shape, strict=True)
        forms = [[f"{name}={size}" if self.sized else name for name, size in sizes]]
        if self.sized and self.names:
            forms.append([f"n_valid={self.n_valid}"])
        expected = [f"({', '.join([*lead, *form, f'd_model={self.d_model}'])})" for form in forms]
        raise ValueError(f"{problem}: expected {' or '.join(expected)}, got {tuple(x.shape)}.")
