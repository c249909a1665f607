"""An estimate for a series that has no history at all."""

import torch
from torch import Tensor

from td_core.heads.history import nonzero
from td_core.lattice import Lattice


def lines_of(lattice: Lattice) -> Tensor:
    """``(rank, n_valid)``: along each axis, a number below ``n_valid`` for each cell's line."""
    cells, coords = lattice.cells, lattice.coords
    lines, stride = torch.empty(lattice.rank, lattice.n_valid, dtype=torch.long, device="cpu"), 1
    for axis in reversed(range(lattice.rank)):
        lines[axis] = (cells - coords[:, axis] * stride).unique(return_inverse=True)[1]
        stride *= lattice.shape[axis]
    return lines


def from_neighbours(y: Tensor, known: Tensor, lines: Tensor) -> Tensor:
    """``y``, with each series that is not ``known`` set to a mean of the known ones in its lines.

    A line counts for more the better its series agree: a new product in a known store follows
    that product elsewhere, if it sells alike everywhere. With no known series in any of its lines,
    a cell gets the mean of all.

    Args:
        y: ``(B, steps, N, F, ...)`` answers.
        known: ``(B, N, F)`` booleans.
        lines: From ``lines_of``.
    """
    seen = known[:, None].reshape(y.shape[0], 1, *y.shape[2:4], *[1] * (y.ndim - 4))
    given, weight = torch.where(seen, y, 0), seen.to(y.dtype)
    level = given.mean((1, *range(4, y.ndim)), keepdim=True)
    level = level / nonzero(level.abs().amax(2, keepdim=True))
    everyone = weight.sum(2, keepdim=True).clamp(min=1)
    centred = weight * (level - level.sum(2, keepdim=True) / everyone)
    prior = centred.square().sum(2, keepdim=True) / everyone + 1e-6

    def line_sum(x: Tensor, line: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(2, line, x).index_select(2, line)

    total, trust = torch.zeros_like(y), torch.zeros_like(weight)
    for line in lines:
        count = line_sum(weight, line)
        mean_square = line_sum(centred, line).square() / count.clamp(min=1)
        squares = (line_sum(centred.square(), line) - mean_square).clamp(min=0)
        share = prior / (squares + prior)
        total, trust = total + share * line_sum(given, line), trust + share * count
    estimate = torch.where(trust > 0, total / nonzero(trust), given.sum(2, keepdim=True) / everyone)
    return torch.where(seen, y, estimate)
