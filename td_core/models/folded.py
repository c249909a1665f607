"""A backbone for many series: a mixer within each, and one across them that ignores order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

from torch import Tensor, nn

from td_core.checks import one_of
from td_core.compose.contract import mix
from td_core.compose.lines import Shape, lines_of
from td_core.compose.reach import SideBySide, Sweep
from td_core.compose.scan import LineScan, TimeScan
from td_core.lattice import TIME, Lattice
from td_core.mixers import AttentionMixer, LSTMMixer, SetMixer
from td_core.models.backbone import Backbone
from td_core.ops.dispatch.stand_in import keep_on_torch
from td_core.registry import register

PHASE = "(phase)"  # The last axis of the `fold` encoder's tokens. Time then counts cycles.
BLOCK = "(block)"  # An axis along which nothing is mixed, so that many blocks can run at once.
Direction = Literal["steps", "cycles", "across"]


class _AlongSteps(nn.Module):
    """Runs a mixer through each series in the order of time: phase by phase, cycle by cycle."""

    cannot_step = "it runs through a whole cycle at once"

    def __init__(self, mixer: nn.Module, phases: int) -> None:
        super().__init__()
        self.mixer, self.phases = mixer, phases
        self.sweeps = (Sweep((TIME, PHASE), 1),)

    def forward(self, x: Tensor) -> Tensor:
        by_series = x.unflatten(2, (-1, self.phases)).transpose(1, 2)
        lines = by_series.reshape(-1, x.shape[1] * self.phases, x.shape[-1])
        return (
            mix(self.mixer, lines, None, causal=True)
            .reshape(by_series.shape)
            .transpose(1, 2)
            .flatten(2, 3)
        )


class _Across(nn.Module):
    """One mixer along each of ``axes``, averaged, so that its weights suit any number of axes."""

    takes_mask = True
    takes_shape = True

    def __init__(self, d_model: int, lattice: Lattice, axes: Sequence[str]) -> None:
        super().__init__()
        self.mixer = SetMixer(d_model)
        self.sweeps = (SideBySide(tuple(axes), 0),) if axes else ()
        self.scans = nn.ModuleList()
        for axis in axes:
            lines = lines_of(lattice, (axis,), False, True, True, d_model)
            self.scans.append(LineScan(_Lent(self.mixer), lines, (axis,), False, False))

    def forward(self, x: Tensor, mask: Tensor | None = None, shape: Shape | None = None) -> Tensor:
        if not self.scans:  # Each series is alone in its line.
            return self.mixer(x.reshape(-1, 1, x.shape[-1])).view_as(x)
        first, *others = (scan(x, mask, shape) for scan in self.scans)
        return sum(others, first) / len(self.scans)


class _Lent(nn.Module):
    """Calls a mixer that another module owns, which a ``state_dict`` then lists only once."""

    takes_mask = True
    mask_optional = True

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.lent = (mixer,)

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return self.lent[0](x, **options)


@register("model", "folded")
@dataclass(eq=False, repr=False, kw_only=True)
class Folded(Backbone):
    """The built-in forecaster's backbone. No weight depends on the number of axes.

    It takes no ``plan``. After the ``fold`` encoder, a series is a lattice of cycle x phase.

    Args:
        order: What the layers sweep, over and over. ``steps`` runs through all the steps of
            a series. ``cycles`` runs through its cycles at each phase, which is the same if the
            series is not folded. ``across`` mixes the series along every axis, in any order.
        along_time: The mixer of ``steps`` and ``cycles``.
    """

    order: tuple[Direction, ...] = ("steps", "cycles", "across", "steps", "cycles", "steps")
    along_time: Literal["lstm", "attention"] = "lstm"

    def __post_init__(self, layers: int | None) -> None:
        super().__post_init__(layers)
        keep_on_torch(self)  # Its fits are brief, and should not begin by compiling kernels.

    def make_branches(self, lattice: Lattice) -> Sequence[nn.Module]:
        if self.plan is not None or self.nd_method is not None:
            raise ValueError("Folded follows its own order: it takes no plan or nd_method.")
        if not self.order:
            raise ValueError("order needs at least one layer, as in [steps, across].")
        one_of("along_time", self.along_time, ("lstm", "attention"))
        for direction in self.order:
            one_of("direction in order", direction, ("steps", "cycles", "across"))
        self.n_layers = self.n_layers or len(self.order)
        order = self.order if lattice.time else ("across",)
        return [self._branch(each, lattice) for each in islice(cycle(order), self.n_layers)]

    def _branch(self, direction: str, lattice: Lattice) -> nn.Module:
        if direction == "across":
            sizes = zip(lattice.names, lattice.shape, strict=True)
            axes = [name for name, n in sizes if n > 1 or self.lattice is None]
            axes = [name for name in axes if name not in (PHASE, BLOCK)]
            return _Across(self.d_model, lattice, axes)
        mixer = (AttentionMixer if self.along_time == "attention" else LSTMMixer)(self.d_model)
        if direction == "steps" and lattice.names[-1:] == (PHASE,):
            return _AlongSteps(mixer, lattice.shape[-1])
        return TimeScan(mixer, False, False)

    def _layers_along_time(self, layers: Sequence[nn.Module]) -> list[bool]:
        return [not isinstance(layer, _Across) for layer in layers]

    @classmethod
    def can_skip(cls, options: Mapping[str, Any]) -> bool:
        return False
