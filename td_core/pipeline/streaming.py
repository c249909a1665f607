"""Advancing a whole model through time, where each answer needs only its own step and the past."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from td_core.heads.encoders import LinearEncoder
from td_core.heads.readouts import CellReadout
from td_core.heads.tokens import TiedReadout
from td_core.models.stepping import CannotStep, State
from td_core.pipeline.build import Parts
from td_core.pipeline.validation import Inputs
from td_core.transforms.imputation import last_observed

Compute = Callable[[Inputs, Callable[[Tensor], Tensor]], Tensor]
# With `fill: forward`, the state has each series' last observation under these keys.
_LAST = ("last values", "last covariates")


def require_causal(parts: Parts) -> None:
    """Refuse, naming the cause, a model that cannot answer one step at a time."""
    features, patches = parts.inputs.features, parts.readout.patches
    encoder, readout = type(parts.encoder).__name__, type(parts.readout).__name__
    obstacles = {
        "its lattice has no time axis": not patches.lattice.time,
        f"its readout, {readout}, reads a whole window": not isinstance(
            parts.readout, CellReadout | TiedReadout
        ),
        f"its encoder, {encoder}, may look across steps": not isinstance(
            parts.encoder, LinearEncoder
        ),
        "its encoder's patches span several steps": patches.steps > 1,
        "features.centre makes each step depend on the whole window": features.centre,
        "features.scale: history makes each step depend on the whole window": (
            features.scale == "history"
        ),
        "features.fill: interpolate reads later steps": features.fill == "interpolate",
        "its backbone has no step": not hasattr(parts.backbone, "step"),
    }
    if reasons := [reason for reason, found in obstacles.items() if found]:
        raise CannotStep(f"This model cannot step: {'; '.join(reasons)}. Call it on whole windows.")


def with_time_axis(x: Any) -> Any:
    """One step's tensor as a window of one step. Anything else is left for the model to judge."""
    return x.unsqueeze(min(1, x.ndim)) if isinstance(x, Tensor) else x


def advance(
    parts: Parts, compute: Compute, inputs: Inputs, state: State | None
) -> tuple[Tensor, State]:
    """Run packed ``inputs``: a whole history if there is no ``state``, else one step."""
    backbone: Any = parts.backbone
    steps, after = inputs.values.shape[1], {}
    if parts.inputs.features.fill == "forward":
        if state is not None:
            inputs = _after_the_last_observations(inputs, state)
        for key, x in zip(_LAST, (inputs.values, inputs.covariates), strict=True):
            if x is not None:
                seen = ~x.isnan()
                last = last_observed(torch.where(seen, x, 0), seen)[0][:, -1:]
                after[key] = torch.where(seen.any(1, keepdim=True), last, torch.nan)

    def mix(stream: Tensor) -> Tensor:
        if state is None:
            y, own = backbone.prefill(stream)
        else:
            y, own = backbone.step(stream[:, -1], {k: state[k] for k in state if k not in after})
            y = y[:, None].expand(-1, stream.shape[1], -1, -1)
        after.update(own)
        return y

    return compute(inputs, mix)[:, -steps:], after


def _after_the_last_observations(inputs: Inputs, state: State) -> Inputs:
    """One step as the second of two, so that its gaps are filled as they are in a window."""

    def joined(key: str, x: Tensor) -> Tensor:
        if key not in state or state[key].shape != x.shape:
            raise ValueError(
                "This state is from another model or batch. Pass what step or prefill last "
                "returned, or None to start."
            )
        return torch.cat([state[key], x], 1)

    values, times, covariates, _ = inputs
    return Inputs(
        joined(_LAST[0], values),
        None if times is None else times.expand(-1, 2),
        None if covariates is None else joined(_LAST[1], covariates),
        None,
    )
