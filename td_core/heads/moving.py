"""The same weights on another lattice."""

import torch
from torch import Tensor, nn

from td_core.heads.assembly import Parts, build_parts, specs_of
from td_core.heads.encoders import LinearEncoder
from td_core.heads.scale import CellValues, Scale
from td_core.lattice import Lattice


def parts_on(parts: Parts, lattice: Lattice) -> Parts:
    """Parts built for ``lattice``, with fresh weights of the same shapes, on the same device."""
    specs = specs_of(parts)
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
        theirs._parameters = ours._parameters
        if "wrappers" in vars(ours):
            theirs.wrappers = ours.wrappers


def follow(own: nn.Module, twin: nn.Module, cells: Tensor) -> None:
    """Give ``twin`` the mode and stored buffers of ``own``, in which its cells lie at ``cells``.

    A cell at -1 is new: it gets the scale that all cells share, and no static covariates.
    """
    for _, ours, theirs in _pairs(own, twin):
        theirs.training = ours.training
        for key, stored in ours._buffers.items():
            if stored is None or key in ours._non_persistent_buffers_set:
                continue
            if isinstance(ours, CellValues):
                rows = cells.to(stored.device, non_blocking=True)
                stored = stored[rows].masked_fill((rows < 0)[:, None], torch.nan)
            elif isinstance(ours, Scale) and len(theirs._buffers[key]) == len(cells):  # type: ignore[arg-type]
                stored = stored[
                    cells.clamp(0, len(stored) - 1).to(stored.device, non_blocking=True)
                ]
            theirs._buffers[key] = stored
        if isinstance(ours, LinearEncoder):
            theirs.hidden_labels = ours.hidden_labels  # type: ignore[assignment]
