"""A backbone on a lattice that is split over a process group.

A sweep along any axis but the split one is local. Before a sweep along the split axis, an
all-to-all splits the stream along another, where it stays for as long as the plan allows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from td_core.checks import one_of
from td_core.compose import contract
from td_core.compose.convolution import LocalConv
from td_core.compose.grid import Grid
from td_core.compose.indices import Indexed
from td_core.compose.lines import lines_of
from td_core.compose.pooling import Pooling
from td_core.compose.scan import LineScan, TimeScan
from td_core.compose.separable import SeparableConv
from td_core.lattice import TIME, Lattice
from td_core.models.backbone import Backbone
from td_core.models.stages import Stage
from td_core.parallel.exchange import Exchange, from_each_rank, resplit
from td_core.parallel.slabs import Slabs, splittable


class TooSmall(ValueError):
    """A lattice has too few cells along its axes for the ranks."""


class _Segment(NamedTuple):
    """Layers that run on one cut of the lattice, and the exchange that leads to it."""

    exchange: Exchange | None
    layers: slice
    branches: list[nn.Module]


class SplitBackbone(nn.Module):
    """Runs ``backbone`` on this rank's cells: ``(B, [T], len(cells), H)`` to the same.

    All ranks of ``group`` build and call it together. A weight's gradient is the sum of theirs.

    Args:
        group: The ranks that share the lattice; by default all.
        axis: The axis to split the input and the output along. By default, the one that needs the
            fewest exchanges.

    Attributes:
        cells: Where this rank's cells lie in the lattice's packed form.
        slabs: How the lattice is cut.
    """

    def __init__(
        self, backbone: Backbone, group: ProcessGroup | None = None, axis: str | None = None
    ) -> None:
        super().__init__()
        if not isinstance(backbone, Backbone) or backbone.lattice is None:
            raise ValueError("Only a td.Backbone that was built with a lattice can be split.")
        self.backbone, self.group = (
            backbone,
            group or cast(ProcessGroup, torch.distributed.group.WORLD),
        )
        lattice, ranks, branches = backbone.lattice, self.group.size(), backbone.stack.branches
        self._axes = splittable(lattice, ranks)
        swept = [_swept(branch) for branch in branches]
        crosses = any(isinstance(branch, SeparableConv) for branch in branches)
        if len(self._axes) < 1 + (crosses or bool(set(swept) & set(self._axes))):
            raise TooSmall(
                f"To be split over {ranks} ranks, a lattice needs two axes with a cell for each "
                f"rank, and {lattice!r} has {len(self._axes)}. Use fewer ranks or stages."
            )
        # The depth memory's state is many times the stream's size, so there the stream stays.
        stays = backbone.stack.memory is not None
        if axis is None:
            axis = min(self._axes, key=partial(_exchanges, swept, self._axes, stays))
        one_of("axis to split", axis, self._axes)
        self._cuts = {name: Slabs.balanced(lattice, name, ranks) for name in self._axes}
        self.slabs = now = self._cuts[axis]
        self.cells = now.of(self.group.rank()).cells
        self._segments: list[_Segment] = []
        route = [axis] * len(swept) if stays else _route(swept, self._axes, axis)
        with backbone.stack.layers[0].norm.weight.device:  # type: ignore[union-attr]
            first = 0
            for name, same in groupby(route):
                layers, cut = slice(first, first := first + len(list(same))), self._cuts[name]
                own = [self._local(branch, cut) for branch in branches[layers]]
                self._segments.append(_Segment(resplit(now, cut, self.group), layers, own))
                now = cut
            self._return = resplit(now, self.slabs, self.group)

    def _local(self, branch: Any, cut: Slabs) -> nn.Module:
        """What stands for ``branch`` on this rank's slab of ``cut``."""
        if isinstance(branch, TimeScan):
            return branch
        if isinstance(branch, LocalConv):
            return _HaloConv(branch, cut, self.group)
        if isinstance(branch, SeparableConv):
            return _SeparableConv(branch, cut, self.group)
        if isinstance(branch, Stage):
            return _split_stage(branch, cut, self.group)
        if (axis := _swept(branch)) == cut.axis:
            other = self._cuts[next(name for name in self._axes if name != axis)]
            return _Elsewhere(self._local(branch, other), cut, other, self.group)
        slab, axes = cut.of(self.group.rank()).lattice, branch.sweeps[0].axes
        may_pad = contract.allows_padding(branch.mixer) and not branch.ring
        lines = lines_of(slab, axes, branch.reverse, branch.skip, may_pad, self.backbone.d_model)
        return LineScan(branch.mixer, lines, axes, branch.reverse, branch.skip, branch.ring)

    def forward(self, x: Tensor, mask: Tensor | None = None, padded: bool = False) -> Tensor:
        """As ``Backbone.forward``, on the packed form of ``cells``."""
        if x.ndim != 3 + bool(self.backbone.time) or x.shape[-2] != len(self.cells):
            raise ValueError(
                f"This rank holds {len(self.cells)} cells, and got {tuple(x.shape)}. Pass the "
                "packed form at them: x[..., split.cells, :]."
            )
        stack, group = self.backbone.stack, self.group
        recompute = stack.checkpoint and torch.is_grad_enabled()
        for exchange, layers, branches in self._segments:
            x, mask = _moved(exchange, x, mask)
            calls = [_told(branch, mask, padded) for branch in branches]
            x = stack.run(x, calls, mask, recompute, layers, lambda d: from_each_rank(d, group)[0])
        return _moved(self._return, x, None)[0]


def _swept(branch: nn.Module) -> str | None:
    """The axis whose lines ``branch`` needs whole, if it does not fetch what it needs itself."""
    if type(branch) in (TimeScan, LocalConv, SeparableConv, Stage):
        return None
    if type(branch) is LineScan and len(axes := branch.sweeps[0].axes) == 1:
        return axes[0]
    name = "flatten" if isinstance(branch, LineScan) else type(branch).__name__
    raise ValueError(
        f"{name} reads more than one line of the lattice at a time, so it cannot be split. Use "
        "the nd_method axial_scan or axial_attention."
    )


def _route(swept: Sequence[str | None], axes: Sequence[str], home: str) -> list[str]:
    """Each layer's split axis. A forced move goes to the one that is next swept latest."""
    route = [home]
    for layer, axis in enumerate(swept):
        ahead = list(swept[layer:])
        rest = {name: ([*ahead, name].index(name), name == home) for name in axes}
        route.append(route[-1] if axis != route[-1] else max(axes, key=rest.__getitem__))
    return route[1:]


def _exchanges(swept: Sequence[str | None], axes: Sequence[str], stays: bool, home: str) -> int:
    if stays:
        return 2 * swept.count(home)
    return sum(a != b for a, b in pairwise([home, *_route(swept, axes, home), home]))


def _moved(exchange: Exchange | None, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Any]:
    if exchange is None:
        return x, mask
    return exchange(x), None if mask is None else exchange(mask, -1)


def _told(branch: nn.Module, mask: Tensor | None, padded: bool) -> Callable[[Tensor], Tensor]:
    wants = mask is not None and contract.takes_mask(branch)
    return partial(branch, **({"mask": mask, "padded": padded} if wants else {}))


class _Elsewhere(nn.Module):
    """Runs a branch on another cut of the lattice, and brings its output back."""

    takes_mask = True

    def __init__(self, branch: nn.Module, here: Slabs, there: Slabs, group: ProcessGroup) -> None:
        super().__init__()
        self.branch = branch
        self.out, self.back = resplit(here, there, group), resplit(there, here, group)

    def forward(self, x: Tensor, mask: Tensor | None = None, padded: bool = False) -> Tensor:
        x, mask = _moved(self.out, x, mask)
        return _moved(self.back, _told(self.branch, mask, padded)(x), None)[0]


class _HaloConv(Indexed):
    """A ``LocalConv`` on a slab and the cells beside it."""

    own: Tensor

    def __init__(self, whole: LocalConv, cut: Slabs, group: ProcessGroup) -> None:
        super().__init__()
        halo = whole.conv.weight.shape[-1] // 2
        slab = cut.of(group.rank(), halo)
        self.conv, self.grid = whole.conv, Grid(slab.lattice)
        self.fetch = Exchange(cut.cells(), cut.cells(halo), group)
        self.keep(own=cut.own_in(slab, group.rank()))

    def forward(self, x: Tensor) -> Tensor:
        y = self.grid.gather(self.conv(self.grid.scatter(self.fetch(x))))
        return y.index_select(-2, self.own.to(x.device))


class _SeparableConv(nn.Module):
    """A ``SeparableConv``, whose dense grid is split anew for the kernel of the split axis."""

    def __init__(self, whole: SeparableConv, cut: Slabs, group: ProcessGroup) -> None:
        super().__init__()
        lattice, rank = cut.lattice, group.rank()
        dense = Lattice(lattice.shape, lattice.names)
        other = next(axis for axis in splittable(dense, group.size()) if axis != cut.axis)
        here, there = cut.on(dense), Slabs.balanced(dense, other, group.size())
        self.whole, self.axis = whole, lattice.names.index(cut.axis)
        self.span = slice(*cut.bounds[rank : rank + 2])
        self.grid = Grid(cut.of(rank).lattice)
        self.here, self.there = (Grid(slabs.of(rank).lattice) for slabs in (here, there))
        self.out = Exchange(here.cells(), there.cells(), group)
        self.back = Exchange(there.cells(), here.cells(), group)

    def forward(self, x: Tensor) -> Tensor:
        whole, y = self.whole, self.grid.scatter(x)
        if whole.last_weights:
            y = y * whole.cell_sizes(y, whole.grid.shape)[(slice(None),) * self.axis + (self.span,)]
        for axis in range(len(self.grid.shape)):
            y = y if axis == self.axis else whole.along(y, axis)
        y = whole.along(self.there.scatter(self.out(self.here.gather(y))), self.axis)
        y = self.here.scatter(self.back(self.there.gather(y)))
        return whole.finished(self.grid.gather(y), x)


class _Stage(nn.Module):
    """A ``Stage``, on the cells that make up this rank's slab of the coarser lattice."""

    takes_mask = True

    def __init__(self, whole: Stage, pooling: Pooling, inner: SplitBackbone) -> None:
        super().__init__()
        self.whole, self.pooling, self.inner = whole, pooling, inner

    def forward(self, x: Tensor, mask: Tensor | None = None, padded: bool = False) -> Tensor:
        y, mask, _ = self.whole.pooled(self.pooling, x, mask, None)
        return self.whole.restored(self.pooling, self.inner(y, mask, padded), None, x)


def _split_stage(stage: Stage, cut: Slabs, group: ProcessGroup) -> nn.Module:
    pooling = stage.pooling
    keeps = cut.axis in splittable(pooling.coarse, group.size())
    inner = SplitBackbone(stage.backbone, group, cut.axis if keeps else None)
    there = inner.slabs.on(cut.lattice, 1 + (inner.slabs.axis in pooling.axes))
    own = Pooling(there.of(group.rank()).lattice, [*pooling.axes, *[TIME] * pooling.in_time])
    return _Elsewhere(_Stage(stage, own, inner), cut, there, group)
