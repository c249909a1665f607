"""Moving cells between ranks: one all-to-all each time, and another for the gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from td_core import internals
from td_core.compose.indices import Indexed
from td_core.parallel.slabs import Slabs


class Exchange(Indexed):
    """Gives each rank the cells that it wants, from the ranks that hold them.

    Args:
        held: Each rank's cells. Together they list every cell once.
        wanted: Each rank's cells afterwards. Several ranks may want the same one.
    """

    sent: Tensor
    order: Tensor

    def __init__(self, held: Sequence[Tensor], wanted: Sequence[Tensor], group: ProcessGroup):
        super().__init__()
        self.group, rank = group, group.rank()
        owner = torch.empty(sum(map(len, held)), dtype=torch.long, device="cpu")
        place = torch.empty_like(owner)
        for number, cells in enumerate(held):
            owner[cells], place[cells] = number, torch.arange(len(cells), device="cpu")
        sent = [place[cells[owner[cells] == rank]] for cells in wanted]
        senders = owner[wanted[rank]]
        self.sizes = senders.bincount(minlength=len(held)).tolist(), list(map(len, sent))
        self.keep(sent=torch.cat(sent), order=senders.argsort(stable=True).argsort())

    def forward(self, x: Tensor, dim: int = -2) -> Tensor:
        """``x``, whose dimension ``dim`` lists this rank's cells."""
        is_mask = x.dtype == torch.bool
        rows = x.to(torch.uint8) if is_mask else x
        rows = rows.movedim(dim, 0).index_select(0, self.sent.to(x.device)).contiguous()
        rows = internals.all_to_all(rows, *self.sizes, self.group)
        y = rows.movedim(0, dim).index_select(dim, self.order.to(x.device)).contiguous()
        return y.bool() if is_mask else y


def resplit(before: Slabs, after: Slabs, group: ProcessGroup) -> Exchange | None:
    """The exchange between two cuts of one lattice, unless they are the same."""
    return None if before == after else Exchange(before.cells(), after.cells(), group)


def from_each_rank(x: Tensor, group: ProcessGroup) -> Tensor:
    """``(ranks, ...)``: every rank's small tensor ``x``."""
    ones = [1] * group.size()
    return internals.all_to_all(x.expand(len(ones), *x.shape).contiguous(), ones, ones, group)


def summed(x: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of every rank's small tensor ``x``."""
    return from_each_rank(x, group).sum(0)
