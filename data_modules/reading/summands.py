"""Which series a total adds up, where some labels are totals themselves."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from td_core.lattice import Lattice


def summands(lattice: Lattice, sums: Mapping[str, Sequence[str]], kept: Sequence[str]) -> Tensor:
    """``(n_valid,)``: the cells in a total that keeps some axes, and sums over the others.

    A label in ``sums`` is left out wherever its parts are there to be added instead.
    """
    counts = torch.ones(lattice.n_valid, dtype=torch.bool)
    for axis, name in enumerate(lattice.names):
        if name in sums and name not in kept:
            is_sum = torch.tensor([str(label) in sums[name] for label in lattice.labels[name]])
            is_sum = is_sum[lattice.coords[:, axis]]
            others = lattice.coords.index_fill(1, torch.tensor(axis), 0)
            lines = others.unique(dim=0, return_inverse=True)[1]
            counts &= ~(is_sum & torch.isin(lines, lines[~is_sum]))
    return counts
