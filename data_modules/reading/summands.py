"""Which series a total adds up, where some labels are totals themselves."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from td_core.lattice import Lattice


def summands(lattice: Lattice, sums: Mapping[str, Sequence[str]], kept: Sequence[str]) -> Tensor:
    """``(n_valid,)``: the cells in a total that keeps some axes, and sums over the others.

    A label in ``sums`` is left out wherever its parts are there to be added instead.
    """
    counts, everywhere = torch.ones(2, lattice.n_valid, dtype=torch.bool)
    summed = [axis for axis, name in enumerate(lattice.names) if name not in kept]

    def has_parts(is_sum: Tensor, axes: list[int]) -> Tensor:
        lines = lattice.coords.index_fill(1, torch.tensor(axes), 0).unique(
            dim=0, return_inverse=True
        )
        return is_sum & torch.isin(lines[1], lines[1][~is_sum])

    for axis in summed if sums else ():
        name = lattice.names[axis]
        is_sum = torch.tensor([str(label) in sums.get(name, ()) for label in lattice.labels[name]])
        counts &= ~has_parts(is_sum[lattice.coords[:, axis]], [axis])
        everywhere &= is_sum[lattice.coords[:, axis]]
    # A grand total has no parts along any one axis.
    return counts & ~has_parts(everywhere, summed) if sums else counts
