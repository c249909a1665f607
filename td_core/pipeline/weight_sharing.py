"""The same weights on another lattice."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from td_core import internals
from td_core.heads.encoders import LinearEncoder
from td_core.lattice import Lattice
from td_core.lattice.coordinates import spacing_ratio
from td_core.pipeline.build import Parts, build_parts, specs_of
from td_core.transforms.scalers import CellValues, Scale


def step_scales_on(parts: Parts, lattice: Lattice) -> dict[str, float] | None:
    """The backbone's ``step_scale`` at the spacing of ``lattice``, or None if it is to stay."""
    own = parts.readout.patches.lattice
    ratios = {
        axis: spacing_ratio(own, lattice, axis) for axis in getattr(parts.encoder, "grid", ())
    }
    for axis, ratio in ratios.items():
        if ratio < 0:
            raise ValueError(
                f"The coordinates of {axis!r} run the other way than the model's. Reverse the "
                "lattice and the data along that axis."
            )
    if set(ratios.values()) <= {1.0}:
        return None
    if not hasattr(parts.backbone, "step_scales"):
        warnings.warn(
            f"The grid has another spacing than in training, and {type(parts.backbone).__name__} "
            "counts cells and not distances, so expect larger errors. The backbone "
            "{kind: s4_nd, bandlimit: 0.5} follows the spacing.",
            stacklevel=2,
        )
        return None
    scales = parts.backbone.step_scales(own)  # type: ignore[operator]
    return {axis: scale * ratios.get(axis, 1.0) for axis, scale in scales.items()}


def parts_on(
    parts: Parts, lattice: Lattice, step_scale: Mapping[str, float] | None = None
) -> Parts:
    """Parts built for ``lattice``, with fresh weights of the same shapes, on the same device."""
    specs = specs_of(parts)
    if step_scale is not None:
        specs["backbone"]["step_scale"] = step_scale
    if isinstance(parts.encoder, LinearEncoder) and parts.encoder.positions is not None:
        specs["encoder"]["vocabulary"] = parts.encoder.labels
    weight = parts.readout.norm.weight
    # They may be made during an evaluation and then trained, and must not move the random state.
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        backbone, encoder, readout = specs.values()
        built = build_parts(backbone, encoder, readout, parts.inputs.features, lattice)
        for part in built:
            part.to(weight.device, weight.dtype)
    return built


def _pairs(own: nn.Module, twin: nn.Module) -> list[tuple[str, nn.Module, nn.Module]]:
    """The modules that both have. Only those that index the lattice can differ."""
    others = dict(twin.named_modules())
    return [(name, ours, others[name]) for name, ours in own.named_modules() if name in others]


def share_weights(own: nn.Module, twin: nn.Module) -> None:
    """Make ``twin`` use ``own``'s parameters, also after those are moved, cast or sharded."""
    for name, ours, theirs in _pairs(own, twin):
        for key, weight in ours.named_parameters(recurse=False):
            if weight.shape != getattr(theirs, key).shape:
                raise ValueError(
                    f"The shape of {name}.{key} depends on the lattice, so this model cannot "
                    "move to another."
                )
        internals.share_parameters(ours, theirs)
        # Sharding wraps a module's calls, and an export fixes a convolution's taps.
        for key in {"wrappers", "taps"} & vars(ours).keys():
            setattr(theirs, key, getattr(ours, key))


def follow(own: nn.Module, twin: nn.Module, cells: Tensor) -> None:
    """Give ``twin`` the mode and stored buffers of ``own``, in which its cells lie at ``cells``.

    A cell at -1 is new: it gets the scale that all cells share, and no static covariates.
    """
    for _, ours, theirs in _pairs(own, twin):
        theirs.training = ours.training
        for key, stored in internals.stored_buffers(ours).items():
            if isinstance(ours, CellValues):
                rows = cells.to(stored.device, non_blocking=True)
                stored = stored[rows].masked_fill((rows < 0)[:, None], torch.nan)
            elif isinstance(ours, Scale) and len(getattr(theirs, key)) == len(cells):
                stored = stored[
                    cells.clamp(0, len(stored) - 1).to(stored.device, non_blocking=True)
                ]
            internals.buffers_of(theirs)[key] = stored
        if isinstance(ours, LinearEncoder):
            theirs.hidden_labels = ours.hidden_labels  # type: ignore[assignment]
