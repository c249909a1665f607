"""Backbones around a mixer of your choice, and the method that puts attention beside one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from td_core.compose.contract import Mixer, as_factory
from td_core.compose.kernel import cafa
from td_core.compose.scan import scan_branches
from td_core.lattice import TIME, Lattice
from td_core.mixers import AttentionMixer
from td_core.models import parts
from td_core.models.backbone import Backbone
from td_core.plan import PlanRule, ScanPlan, Step
from td_core.registry import register


@register("method", "axial_attention")
def axial_attention(
    mixer: Mixer,
    plan: ScanPlan,
    lattice: Lattice,
    d_model: int,
    *,
    absent: str = "zero",
    n_heads: int | None = None,
) -> list[nn.Module]:
    """The mixer along time; along a lattice axis, each line attends within itself."""
    make = as_factory(mixer, d_model)

    def mixer_for(step: Step) -> nn.Module:
        return make() if step.axis == TIME else AttentionMixer(d_model, n_heads)

    return scan_branches(mixer_for, lambda axis: (axis,), plan, lattice, d_model, absent)


def _each_axis_once(lattice: Lattice, n_layers: int) -> ScanPlan:
    return PlanRule(bidirectional=False).make(lattice.axes, n_layers)


axial_attention.default_plan = _each_axis_once  # type: ignore[attr-defined]
KERNEL_METHODS = (cafa, axial_attention)


def with_heads(method: parts.Method, n_heads: int | None) -> parts.Method:
    """``method``, with ``n_heads`` if it is one of the kernel family and has none of its own."""
    if parts.bare(method) in KERNEL_METHODS and "n_heads" not in getattr(method, "keywords", {}):
        return partial(method, n_heads=n_heads)
    return method


@register("model", "axial_scan")
@dataclass(eq=False, repr=False, kw_only=True)
class AxialScan(Backbone):
    """Any mixer, run as ``plan`` says. It takes ``Backbone``'s arguments too.

    Args:
        mixer: A factory or class, which gives each layer its own weights; a built module, which
            all layers share; or a registered mixer's ``{"kind": ..., **options}``.
        share_mixer: Share one mixer among all layers even if it is given as a factory.
    """

    mixer: Any = field(default=None, metadata={"parse": parts.parse_mixer})
    share_mixer: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        # The layers own the mixers; this is only the argument.
        if name == "mixer" and not hasattr(self, "stack"):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def make_branches(self, lattice: Lattice) -> Sequence[nn.Module]:
        if self.mixer is None:
            if self.share_mixer:
                raise ValueError("share_mixer=True needs a mixer.")
            return super().make_branches(lattice)
        self.mixer = parts.MixerSource(self.mixer, self.d_model, self.share_mixer)
        self.share_mixer = self.mixer.shared
        branches = super().make_branches(lattice)
        self.mixer.close()
        return branches

    def _for_next_stage(self, options: dict[str, Any]) -> dict[str, Any]:
        mixer = options["mixer"]
        if isinstance(mixer, nn.Module):
            raise ValueError("Stages differ in width, so give mixer as a class, not built.")
        if isinstance(mixer, parts.MixerSource):  # dataclasses.replace is building the model again.
            options["mixer"] = mixer.to_dict()
        return options

    def make_mixer(self) -> nn.Module:
        if self.mixer is None:
            raise ValueError(f"{type(self).__name__} needs mixer= for the plan '{self.plan}'.")
        return self.mixer()

    def needs_mixer(self) -> bool:
        return self.mixer is not None


@register("model", "axial_kernel")
@dataclass(eq=False, repr=False, kw_only=True)
class AxialKernel(AxialScan):
    """Attention kernels across the lattice, and ``mixer`` along time if there is any.

    ``nd_method`` is ``td.cafa``, the default, or ``td.axial_attention``.

    Args:
        n_heads: The kernels' heads.
    """

    n_heads: int | None = None

    def make_branches(self, lattice: Lattice) -> Sequence[nn.Module]:
        self.nd_method = parts.parse_method(self.nd_method, "nd_method") or cafa
        if parts.bare(self.nd_method) not in KERNEL_METHODS:
            raise ValueError("AxialKernel's nd_method is td.cafa or td.axial_attention.")
        if self.n_heads is not None and with_heads(self.nd_method, None) is self.nd_method:
            raise ValueError("Give n_heads to the model or to its nd_method, not both.")
        return super().make_branches(lattice)

    def configured_method(self) -> Callable[..., Any]:
        return with_heads(self.nd_method, self.n_heads)

    @classmethod
    def can_skip(cls, options: Mapping[str, Any]) -> bool:
        return options.get("nd_method") is not None and super().can_skip(options)
