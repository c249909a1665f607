"""Following a model's sweeps backward from a cell, to all that can influence it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from td_core.compose.reach import Sweep
from td_core.lattice import TIME, Lattice

Cell = Sequence[int | str] | Mapping[str, int | str]


def starting_at(cell: Cell, lattice: Lattice, n_steps: int | None) -> tuple[Tensor, bool]:
    """``(T, n_valid)`` booleans, true at ``cell`` alone, and whether that has a time step."""
    t, position = _locate(lattice, cell)
    if t is None and n_steps is not None:
        raise ValueError("n_steps needs a cell with a time step.")
    if t is not None and n_steps is not None and n_steps <= t:
        raise ValueError(f"Step {t} lies beyond n_steps={n_steps}.")
    steps = 1 if t is None else n_steps or t + 1
    reached = torch.zeros(steps, lattice.n_valid, dtype=torch.bool, device="cpu")
    reached[t or 0, position] = True
    return reached, t is not None


def sources(sweeps: Sequence[Sweep], reached: Tensor, lattice: Lattice) -> Tensor:
    """``(T, n_valid)``: the cells that one layer's ``sweeps`` let influence one ``reached``."""
    cells, on_grid = lattice, any(sweep.through_absent for sweep in sweeps)
    if on_grid:
        cells, reached = Lattice(lattice.shape), lattice.scatter(reached[..., None])
    times = torch.arange(len(reached), device="cpu").repeat_interleave(cells.n_valid)
    coords = torch.cat([times[:, None], cells.coords.repeat(len(reached), 1)], 1)
    found = reached.flatten()
    for sweep in reversed(sweeps):
        found = sweep.sources(found, coords, (len(reached), *lattice.shape), (TIME, *lattice.names))
    found = found.view(reached.shape)
    return lattice.gather(found)[..., 0] if on_grid else found


def _locate(lattice: Lattice, cell: Cell) -> tuple[int | None, int]:
    """The cell's time step, if it has one, and its packed position."""
    if not isinstance(cell, Mapping):
        axes = lattice.axes if len(cell) == len(lattice.axes) else lattice.names
        if len(cell) != len(axes):
            raise ValueError(f"A cell has an entry for each of {lattice.axes}, not {cell}.")
        cell = dict(zip(axes, cell, strict=True))
    if set(cell) not in (set(lattice.axes), set(lattice.names)):
        raise ValueError(f"A cell has an entry for each of {lattice.axes}, not {cell}.")
    t = cell.get(TIME)
    if isinstance(t, str) or (t is not None and t < 0):
        raise ValueError(f"A cell's time step counts from 0, not {t!r}.")
    coords = [lattice.positions(name, [cell[name]])[0] for name in lattice.names]
    position = int(lattice.locate([coords]))
    if position < 0:
        raise ValueError(f"The cell {dict(cell)} is absent from the lattice.")
    return t, position
