"""The methods that run the mixer itself along lines: ``axial_scan`` and ``flatten``."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import one_of
from td_core.compose import contract, masked_stepping
from td_core.compose.contract import Mixer, as_factory
from td_core.compose.grid import in_plan_order
from td_core.compose.lines import (
    DenseLines,
    Lines,
    LinesByDevice,
    Shape,
    Slots,
    SparseLines,
    lines_of,
)
from td_core.compose.reach import Sweep
from td_core.lattice import TIME, Lattice
from td_core.plan import ScanPlan, Step
from td_core.registry import register

# From the rows of all lines to the same.
Mix = Callable[[Tensor], Tensor]


class _Scan(nn.Module):
    takes_mask = True
    takes_shape = True
    takes_padded = True

    def __init__(
        self, mixer: nn.Module, axes: tuple[str, ...], reverse: bool, skip: bool, ring: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(mixer, nn.Module):
            raise ValueError(f"The mixer's factory must return an nn.Module, not {mixer!r}.")
        self.mixer, self.reverse, self.skip, self.ring = mixer, reverse, skip, ring
        self.along_time = axes == (TIME,)
        one_way = self.along_time or contract.is_causal(mixer)
        direction = (-1 if reverse else 1) if one_way else 0
        self.sweeps = (Sweep(axes, direction, getattr(mixer, "reach", None), skip, wraps=ring),)

    def extra_repr(self) -> str:
        return str(Step(" x ".join(self.sweeps[0].axes), self.reverse))

    def _closes(self, mask: Tensor | None, padded: bool) -> bool:
        """Whether the mixer is to see the cells that ``mask`` keeps side by side."""
        last = not self.reverse and len(self.sweeps[0].axes) == 1  # Padding then comes last.
        harmless = last and contract.allows_padding(self.mixer)
        return mask is not None and (self.skip or (padded and not harmless))

    def _mix(
        self, lines: Tensor, present: Tensor | None, close: bool, uneven: bool = False
    ) -> Tensor:
        mixer = contract.Unevenly(self.mixer) if uneven else self.mixer
        if close and present is not None:
            return contract.mix_closed(mixer, lines, present, self.along_time, self.ring)
        return contract.mix(mixer, lines, present, self.along_time, self.ring)

    def _mix_rows(
        self, slots: Slots, present: list[Tensor | None], close: bool, rows: Tensor
    ) -> Tensor:
        # Splitting one part from itself would still cost a copy in backward.
        parts = rows.split(slots.sizes) if len(present) > 1 else [rows]
        mixed = [
            self._mix(part.unflatten(0, batch), own, close).flatten(0, 1)
            for part, batch, own in zip(parts, slots.batches, present, strict=True)
        ]
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


class LineScan(_Scan):
    """Runs a mixer along the lines of a lattice, within each time step."""

    def __init__(
        self,
        mixer: nn.Module,
        lines: Lines,
        axes: tuple[str, ...],
        reverse: bool,
        skip: bool,
        ring: bool = False,
    ) -> None:
        super().__init__(mixer, axes, reverse, skip, ring)
        self.lines = lines

    @property
    def takes_gaps(self) -> bool:
        """Whether its mixer scales its step by the time between two cells."""
        return getattr(self.mixer, "takes_gaps", False)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        shape: Shape | None = None,
        padded: bool = False,
        gaps: Tensor | None = None,
    ) -> Tensor:
        if gaps is not None:  # Going backward, a cell's gap is the one after it.
            own = F.pad(gaps[:, 1:], (0, 1), value=1) if self.reverse else gaps
            x = torch.cat([x, own[..., None].to(x.dtype)], -1)
        rows = x.flatten(0, -3)
        lines = self._lines_for(rows)
        batches = lines.cut(rows, shape)
        present = self._present(lines, rows, mask, shape) or [None] * len(batches)
        close = self._closes(mask, padded)
        mixed = [
            self._mix(*pair, close, gaps is not None) for pair in zip(batches, present, strict=True)
        ]
        y = lines.join(mixed, shape).reshape(x.shape)
        return y if gaps is None else y[..., :-1]

    def in_slots(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        shape: Shape | None = None,
        padded: bool = False,
    ) -> tuple[Slots, Mix]:
        """``forward`` for a caller that itself moves the cells of ``x`` to their lines and back."""
        rows = x.flatten(0, -3)
        lines = self._lines_for(rows)
        slots = lines.slots(rows, shape)
        present = self._present(lines, rows, mask, shape) or [None] * len(slots.batches)
        return slots, partial(self._mix_rows, slots, present, self._closes(mask, padded))

    def _lines_for(self, rows: Tensor) -> DenseLines | SparseLines:
        return self.lines.choose(rows) if isinstance(self.lines, LinesByDevice) else self.lines

    def _present(
        self,
        lines: DenseLines | SparseLines,
        rows: Tensor,
        mask: Tensor | None,
        shape: Shape | None,
    ) -> list[Tensor | None]:
        """Per batch, where the cells are; or nothing if the mixer need not know."""
        if mask is not None:
            return [m[..., 0] for m in lines.cut(mask.flatten(0, -2)[..., None], shape)]
        return lines.present(rows) if contract.takes_mask(self.mixer) else []


class TimeScan(_Scan):
    """Runs a mixer along time for each cell, causally in the direction of the sweep."""

    def __init__(self, mixer: nn.Module, reverse: bool, skip: bool) -> None:
        super().__init__(mixer, (TIME,), reverse, skip)
        if not contract.allows_padding(mixer):
            warnings.warn(
                f"{type(mixer).__name__} does not declare `causal = True`, so along time it runs "
                "once per step, on the past alone. Declare it if it is true, for one pass.",
                stacklevel=2,
            )

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        shape: Shape | None = None,
        padded: bool = False,
    ) -> Tensor:
        if self.reverse:
            x, mask = x.flip(1), None if mask is None else mask.flip(1)
        present = None if mask is None else time_lines(mask)
        y = time_stream(self._mix(time_lines(x), present, self._closes(mask, padded)), x)
        return y.flip(1) if self.reverse else y

    def in_slots(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        shape: Shape | None = None,
        padded: bool = False,
    ) -> tuple[Slots, Mix]:
        """As ``LineScan.in_slots``."""
        B, T, cells, _ = x.shape
        of_cells, present = None, None if mask is None else time_lines(mask)
        if self.reverse or cells > 1:
            numbers = torch.arange(B * cells * T, device=x.device).view(-1, T)
            of_cells = time_stream(numbers.flip(1) if self.reverse else numbers, x).flatten()
        if self.reverse and present is not None:
            present = present.flip(1)
        slots = Slots(of_cells, [(B * cells, T)])
        return slots, partial(self._mix_rows, slots, [present], self._closes(mask, padded))

    @property
    def cannot_step(self) -> str | None:
        """Why this branch cannot advance one time step at a time, if it cannot."""
        if self.reverse:
            return "it sweeps time in reverse"
        if not hasattr(self.mixer, "step"):
            return f"its mixer, {type(self.mixer).__name__}, has no step(x_t, state)"
        return None

    def step(
        self, x_t: Tensor, state: Any, shape: Shape | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """One time step, ``(B, n_valid, H)``."""
        present = None if mask is None else mask.flatten()
        y, state = masked_stepping.step(self.mixer, x_t.flatten(0, 1), state, present, self.skip)
        return y.reshape(x_t.shape), state

    def prefill(
        self, x: Tensor, shape: Shape | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """``forward``, and the state from which ``step`` continues."""
        if not hasattr(self.mixer, "prefill"):
            return step_through(self.step, x, mask)
        present = None if mask is None else time_lines(mask)
        y, state = masked_stepping.prefill(
            self.mixer, time_lines(x).contiguous(), present, self.skip
        )
        return time_stream(y, x), state


def time_lines(x: Tensor) -> Tensor:
    """``(B, T, n_valid, ...)`` to one line per sample and cell, ``(B n_valid, T, ...)``."""
    return x.transpose(1, 2).flatten(0, 1)


def time_stream(lines: Tensor, like: Tensor) -> Tensor:
    """Undo ``time_lines(like)``."""
    return lines.unflatten(0, (like.shape[0], like.shape[2])).transpose(1, 2)


def step_through(
    step: Callable[..., tuple[Tensor, Any]], x: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Any]:
    """Consume ``x`` along dimension 1 with ``step``, for a part that has no parallel form."""
    state, ys = None, []
    for t, x_t in enumerate(x.unbind(1)):
        y, state = step(x_t, state) if mask is None else step(x_t, state, mask=mask[:, t])
        ys.append(y)
    return torch.stack(ys, 1), state


def scan_branches(
    mixer_for: Callable[[Step], nn.Module],
    axes_for: Callable[[str], tuple[str, ...]],
    plan: ScanPlan,
    lattice: Lattice,
    d_model: int,
    absent: str,
) -> list[nn.Module]:
    """One scan per step of ``plan``. Layers that sweep alike share their index."""
    one_of("absent", absent, ("zero", "skip"))
    plan.coverage(lattice)
    skip = absent == "skip"
    cuts: dict[tuple[Step, bool], Lines] = {}
    branches: list[nn.Module] = []
    for step in plan:
        mixer = mixer_for(step)
        if step.axis == TIME:
            branches.append(TimeScan(mixer, step.reverse, skip))
            continue
        axes, ring = axes_for(step.axis), step.axis in lattice.periodic
        if len(axes) > 1 and lattice.periodic:
            raise ValueError(
                f"One line through all the cells cannot wrap around {lattice.periodic[0]!r}. Use "
                "another nd_method, or a lattice that is not periodic."
            )
        may_pad = contract.allows_padding(mixer) and not ring  # Padding would lie inside a ring.
        if (step, may_pad) not in cuts:
            cuts[step, may_pad] = lines_of(lattice, axes, step.reverse, skip, may_pad, d_model)
        branches.append(LineScan(mixer, cuts[step, may_pad], axes, step.reverse, skip, ring))
    return branches


@register("method", "axial_scan")
def axial_scan(
    mixer: Mixer, plan: ScanPlan, lattice: Lattice, d_model: int, *, absent: str = "zero"
) -> list[nn.Module]:
    """Each step runs the mixer along every line of its axis."""
    make = as_factory(mixer, d_model)
    return scan_branches(lambda _: make(), lambda axis: (axis,), plan, lattice, d_model, absent)


@register("method", "flatten")
def flatten(
    mixer: Mixer, plan: ScanPlan, lattice: Lattice, d_model: int, *, absent: str = "zero"
) -> list[nn.Module]:
    """Each step runs the mixer over one time step's cells as a single line.

    The step's axis runs fastest, and the others follow the plan's order, slowest first.
    """
    make, order = as_factory(mixer, d_model), in_plan_order(plan, lattice)

    def axes_for(axis: str) -> tuple[str, ...]:
        return (*(other for other in order if other != axis), axis)

    return scan_branches(lambda _: make(), axes_for, plan, lattice, d_model, absent)
