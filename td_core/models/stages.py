"""Several resolutions: a branch that runs a whole backbone on a coarser lattice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core import schema
from td_core.checks import one_of, positive
from td_core.compose.lines import Shape
from td_core.compose.pooling import Pooling
from td_core.compose.reach import Sweep
from td_core.lattice import TIME, Lattice
from td_core.mixers.projection import dense

if TYPE_CHECKING:
    from td_core.models.backbone import Backbone

MOST_STAGES = 16
# What a coarser stage cannot set for itself.
FIXED = ("lattice", "dim", "time", "stages", "drop_path", "layers")


@dataclass(frozen=True, kw_only=True)
class Stages:
    """A backbone's ``stages``. Each is the backbone again, at half the resolution of the last.

    Args:
        kind: In a ``u``, a stage runs half its layers, hands over to the next, and adds what comes
            back before it runs the rest. In a ``pyramid`` it hands over after its last layer.
        count: How many stages there are, the finest included.
        pool: The axes to halve. By default all but time, or time if there is no other.
        coarser: For each stage after the first, the options in which it differs from the one
            before. By default only in being twice as wide.
    """

    kind: Literal["u", "pyramid"] = "u"
    count: int | None = None
    pool: tuple[str, ...] | None = None
    coarser: tuple[Mapping[str, Any], ...] = ()

    def __post_init__(self) -> None:
        count = len(self.coarser) + 1 if self.count is None else self.count
        positive(**{"stages.count": count})
        if not 2 <= count <= MOST_STAGES or len(self.coarser) not in (0, count - 1):
            raise ValueError(
                f"stages needs a count from 2 to {MOST_STAGES}, or under coarser the options of "
                f"each stage after the first. It has count {count} and {len(self.coarser)} of them."
            )
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "coarser", self.coarser or ({},) * (count - 1))

    def axes_of(self, lattice: Lattice) -> tuple[str, ...]:
        """The axes of ``lattice`` that are halved."""
        for axis in self.pool or ():
            one_of("axis in stages.pool", axis, lattice.axes)
        if self.pool is not None and not 0 < len(self.pool) == len(set(self.pool)):
            raise ValueError(f"stages.pool needs one or more different axes, not {self.pool}.")
        return self.pool or lattice.names or (TIME,)

    def rest(self) -> "Stages | None":
        """Those of the second stage."""
        return replace(self, count=None, coarser=self.coarser[1:]) if self.coarser[1:] else None


def parse_stages(value: Any, path: str) -> Stages | None:
    """``Stages``, a mapping of its options, or its ``count``."""
    return schema.parse(Stages | None, {"count": value} if type(value) is int else value, path)


class Stage(nn.Module):
    """Pools the stream, runs ``backbone`` on it, and brings the result back to each cell."""

    takes_mask = True
    takes_shape = True
    takes_padded = True
    takes_gaps = True
    is_mixer_layer = False

    def __init__(self, pooling: Pooling, d_model: int, backbone: "Backbone", kind: str) -> None:
        super().__init__()
        self.pooling, self.backbone = pooling, backbone
        self.down = nn.Linear(pooling.size * d_model, backbone.d_model)
        self.norm = nn.LayerNorm(backbone.d_model)
        # In a U, each cell gets its own share of the answer, so that detail can be restored.
        self.up = nn.Linear(backbone.d_model, d_model * (pooling.size if kind == "u" else 1))
        # The widest reading, for those who cannot follow the pooling.
        inner = [sweep for layer in backbone.sweeps() for sweep in layer]
        timed = {sweep.direction for sweep in inner if TIME in sweep.axes}
        timed |= {1} if pooling.in_time else set()
        self.sweeps = (Sweep(pooling.names, 0),) * bool(pooling.names)
        self.sweeps += (Sweep((TIME,), int(timed == {1})),) * bool(timed)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        shape: Shape | None = None,
        padded: bool = False,
        gaps: Tensor | None = None,
    ) -> Tensor:
        y, mask, sizes = self.pooled(self.pooling, x, mask, shape)
        if gaps is not None:  # From the first cell of one pair to that of the next, halved.
            gaps = (gaps[:, ::2] + F.pad(gaps[:, :-1], (1, 0), value=1)[:, ::2]) / 2
        y = self.backbone.stack(y, mask, shape=sizes, padded=padded, gaps=gaps)
        return self.restored(self.pooling, y, shape, x)

    def pooled(
        self, pooling: Pooling, x: Tensor, mask: Tensor | None, shape: Shape | None
    ) -> tuple[Tensor, Tensor | None, Shape | None]:
        """The coarser stage's input, mask and sizes."""
        if mask is not None:
            mask = pooling.join(mask[..., None], shape).any(-1)
        return dense(pooling.join(x, shape), self.down), mask, shape and pooling.coarse_shape(shape)

    def restored(self, pooling: Pooling, y: Tensor, shape: Shape | None, like: Tensor) -> Tensor:
        """Its output, at the cells of ``like``."""
        return pooling.spread(dense(self.norm(y), self.up), shape, like)

    @property
    def cannot_step(self) -> str | None:
        """Why this branch cannot advance one time step at a time, if it cannot."""
        return "its stages pool time" if self.pooling.in_time else None

    def advance(self, x: Tensor, state: Any, shape: Shape | None, mask: Tensor | None) -> Any:
        """The answer to a whole history or to one step, and the backbone's state after it."""
        y, mask, sizes = self.pooled(self.pooling, x, mask, shape)
        y, state = self.backbone.advance(y, state, sizes, mask)
        return self.restored(self.pooling, y, shape, x), state

    def sources(self, reached: Tensor, lattice: Lattice) -> Tensor:
        """``(T, n_valid)``: the cells of ``lattice`` that can influence one that is ``reached``."""
        pooling, steps = self.pooling, torch.arange(len(reached), device="cpu")
        cells = pooling.places(lattice.shape, steps.device)[0] // pooling.cells
        coarse = pooling.coarse
        if lattice.is_dense:  # With dim=, only the caller knows the sizes.
            shape = pooling.coarse_shape(lattice.shape)
            coarse = Lattice(shape, coarse.names, time=coarse.time, periodic=coarse.periodic)
        read, written = (steps // 2, (steps + 1) // 2) if pooling.in_time else (steps, steps)
        found = reached.new_zeros(int(written[-1]) + 1, coarse.n_valid)
        when, where = reached.nonzero().T
        found[read[when], cells[where]] = True
        return reached | self.backbone.sources(found, coarse)[written][:, cells]
