"""Moving the packed stream to the dense grid and back."""

import math

import torch
from torch import Tensor

from td_core.compose.indices import Indexed
from td_core.lattice import Lattice
from td_core.plan import ScanPlan

# 8 GiB of float32 for one time step of one sample.
MOST_VALUES = 2**31


def require_room(cells: int, width: int, who: str, remedy: str) -> None:
    """Refuse to lay out more cells than any machine could train on."""
    if cells * width > MOST_VALUES:
        raise ValueError(
            f"{who} would lay out {cells:,} cells of width {width}, absent ones included, and the "
            f"limit is {MOST_VALUES:,} values. {remedy}"
        )


def in_plan_order(plan: ScanPlan, lattice: Lattice) -> list[str]:
    """The lattice's axes as the plan meets them, then by name: never by their stored order."""
    swept = [axis for axis in plan.axes if axis in lattice.names]
    return swept + sorted(set(lattice.names) - set(swept))


class Grid(Indexed):
    """``Lattice.scatter`` and ``gather`` with the index kept on the model's device."""

    cells: Tensor | None

    def __init__(self, lattice: Lattice) -> None:
        super().__init__()
        self.shape = lattice.shape
        self.keep(cells=None if lattice.is_dense else lattice.cells)

    @classmethod
    def checked(cls, lattice: Lattice, width: int, who: str) -> "Grid":
        """A grid for ``who``, which works on the dense form, if that is small enough to hold."""
        remedy = "Use td.axial_scan or td.axial_attention with absent='skip'."
        require_room(lattice.n_cells, width, who, remedy)
        return cls(lattice)

    def scatter(self, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """``(..., n_valid, H)`` to ``(..., *shape, H)``, zero at absent cells."""
        shape = self.shape if shape is None else shape
        if self.cells is not None:
            grid = x.new_zeros(*x.shape[:-2], math.prod(shape), x.shape[-1])
            x = torch.index_copy(grid, -2, self.cells.to(x.device), x)
        return x.reshape(*x.shape[:-2], *shape, x.shape[-1])

    def gather(self, x: Tensor) -> Tensor:
        """``(..., *shape, H)`` to ``(..., n_valid, H)``."""
        x = x.flatten(-1 - len(self.shape), -2) if self.shape else x.unsqueeze(-2)
        return x if self.cells is None else x.index_select(-2, self.cells.to(x.device))
