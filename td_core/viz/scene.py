"""All that the page knows about a model, as plain values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torch import nn

from td_core.checks import positive
from td_core.compose.reach import Sweep
from td_core.heads.model import Model
from td_core.lattice import TIME, Lattice
from td_core.models.backbone import Backbone
from td_core.models.parts import bare

# The page keeps a few numbers for each cell, and for each position of an axis.
MAX_CELLS = 2**23
DEFAULT_STEPS = 32

Layers = Sequence[Sequence[Sweep]]


def describe(model: object, shape: Sequence[int] | None, n_steps: int | None) -> dict[str, Any]:
    """The scene of a backbone or a whole model; see ``show`` for ``shape`` and ``n_steps``."""
    if not isinstance(model, Backbone | Model):
        raise ValueError(
            "The viewer takes a td_core backbone or Model (of a task, its .model), a config or a "
            f"model file, not a {type(model).__name__}."
        )
    backbone = model.backbone if isinstance(model, Model) else model
    if not isinstance(backbone, Backbone):
        raise ValueError(
            f"{type(backbone).__name__} does not say how it sweeps its lattice. To view it, "
            "subclass td_core.Backbone."
        )
    lattice, sweeps = _lattice(backbone, shape), backbone.sweeps()
    steps = _steps(model, lattice, n_steps)
    _check_drawable(lattice, steps, sweeps)
    labels = {name: list(map(str, words)) for name, words in lattice.labels.items()}
    return {
        "title": type(backbone).__name__,
        "facts": _facts(model, backbone, lattice),
        "axes": [
            {"name": name, "size": size, "labels": labels.get(name)}
            for name, size in zip(lattice.names, lattice.shape, strict=True)
        ],
        "coords": None if lattice.is_dense else lattice.coords.T.tolist(),
        "steps": steps,
        "layers": list(_layers(backbone, sweeps)),
        "parts": _parts(model, backbone),
        "warnings": list(_warnings(lattice, sweeps)),
        "notes": list(_notes(model, backbone)),
    }


def _lattice(backbone: Backbone, shape: Sequence[int] | None) -> Lattice:
    if backbone.lattice is not None:
        if shape is not None:
            raise ValueError("shape is for a model built with dim=; this one has its own lattice.")
        return backbone.lattice
    rank = backbone.dim or 0
    if shape is None:
        shape = [12 if rank <= 4 else 4 if rank <= 8 else 2] * rank
    lattice = Lattice(shape, time=bool(backbone.time))
    if lattice.rank != rank:
        raise ValueError(f"The model has dim={rank}, so shape needs {rank} sizes, not {shape}.")
    return lattice


def _steps(model: Backbone | Model, lattice: Lattice, n_steps: int | None) -> int:
    """The length of the backbone's time axis on the page, or 0 if it has none."""
    if n_steps is not None:
        if not lattice.time:
            raise ValueError("n_steps is for a model with a time axis, and this one has none.")
        positive(n_steps=n_steps)
        return n_steps
    if isinstance(model, Model) and (window := getattr(model.readout, "input_len", None)):
        return math.ceil(window / model.readout.patches.steps)
    return DEFAULT_STEPS if lattice.time else 0


def _check_drawable(lattice: Lattice, steps: int, layers: Layers) -> None:
    sweeps = [sweep for layer in layers for sweep in layer]
    on_grid = any(sweep.through_absent for sweep in sweeps)
    sizes = {"cells": lattice.n_cells if on_grid else lattice.n_valid, "time steps": steps}
    sizes["positions on an axis"] = max(lattice.shape, default=1)
    for what, size in sizes.items():
        if size > MAX_CELLS:
            raise ValueError(
                f"The viewer draws up to {MAX_CELLS:,} {what}, not {size:,}. View the model on a "
                "smaller lattice, such as lattice.sliced(...), which needs the same weights."
            )
    for sweep in sweeps:
        if sweep.axes != (TIME,) and not set(sweep.axes) <= set(lattice.names):
            raise ValueError(
                f"A sweep runs over time alone, or over some of {lattice.names}, and a branch "
                f"declares one over {sweep.axes}."
            )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _facts(model: nn.Module, backbone: Backbone, lattice: Lattice) -> list[str]:
    facts = [f"{_count(model):,} parameters", f"width {backbone.d_model}"]
    if not lattice.is_dense:
        facts += [f"{lattice.n_valid:,} of {lattice.n_cells:,} cells", f"absent: {backbone.absent}"]
    elif lattice.rank:
        facts.append(f"{lattice.n_cells:,} cells")
    method = bare(backbone.nd_method)
    return [*facts, method.__name__] if hasattr(method, "__name__") else facts


def _layers(backbone: Backbone, sweeps: Layers) -> Iterator[dict[str, Any]]:
    seen: set[nn.Parameter] = set()
    stack = backbone.stack
    for layer, branch, own in zip(stack.layers, stack.branches, sweeps, strict=True):
        yield {
            "mixer": type(getattr(branch, "mixer", branch)).__name__,
            "sweeps": [asdict(sweep) for sweep in own],
            "parameters": _count(layer),
            "shared": sum(p.numel() for p in layer.parameters() if p in seen),
        }
        seen.update(layer.parameters())


def _parts(model: nn.Module, backbone: Backbone) -> list[tuple[str, int]]:
    """The parameters outside the layers, by part."""
    parts: dict[str, nn.Module | None] = {"Depth memory": backbone.stack.memory}
    if isinstance(model, Model):
        parts |= {"Encoder": model.encoder, "Readout": model.readout}
    counts = {name: _count(part) for name, part in parts.items() if part is not None}
    rest = _count(model) - _count(backbone.stack.layers) - sum(counts.values())
    return [*counts.items(), *([("Other", rest)] if rest > 0 else [])]


def _warnings(lattice: Lattice, layers: Layers) -> Iterator[str]:
    """What the layers leave uncovered.

    This reads the sweeps and not the plan: under attention a forward step goes both ways, and
    under ``flatten`` or ``cafa`` one step covers every axis.
    """
    for axis, size in zip(lattice.names, lattice.shape, strict=True):
        sweeps = [sweep for layer in layers for sweep in layer if axis in sweep.axes]
        if size == 1:
            continue
        if not sweeps:
            yield f"No layer sweeps {axis}, so its positions never influence each other."
            continue
        short = []
        for way, direction in (("forward", 1), ("backward", -1)):
            these = [sweep for sweep in sweeps if sweep.direction in (direction, 0)]
            reach = sum(_span(sweep, lattice) for sweep in these)
            if not these:
                yield f"No layer sweeps {axis} {way}."
            elif reach < size - 1:
                short.append(f"{reach:,} {way}")
        if short:
            yield f"{axis} has {size:,} positions, and the layers reach {' and '.join(short)}."
    timed = [(k, s) for k, layer in enumerate(layers, 1) for s in layer if s.axes == (TIME,)]
    if lattice.time and not timed:
        yield "No layer sweeps time, so the backbone treats each step on its own."
    if backward := [str(k) for k, sweep in timed if sweep.direction != 1]:
        which = f"layer{'s' * (len(backward) > 1)} {', '.join(backward)}"
        yield f"Time runs backward in {which}, so outputs depend on later steps."


def _span(sweep: Sweep, lattice: Lattice) -> float:
    """A bound on how many positions of one axis ``sweep`` can cross."""
    jumps = len(sweep.axes) > 1 or (sweep.skip and not lattice.is_dense)
    return math.inf if sweep.limit is None or jumps else sweep.limit


def _notes(model: nn.Module, backbone: Backbone) -> Iterator[str]:
    if backbone.lattice is None:
        yield f"This model takes any sizes on its {backbone.dim} axes; those drawn are an example."
    for k, branch in enumerate(backbone.stack.branches, 1):
        if not hasattr(branch, "sweeps"):
            yield f"Layer {k} does not declare its sweeps, so it is given the widest reach."
    if isinstance(model, Model):
        patches = model.readout.patches
        if patches.cells > 1:
            yield f"Each cell drawn is a patch of {patches.cells:,} cells of the data."
        if patches.steps > 1:
            yield f"Each step drawn is a patch of {patches.steps:,} steps of the data."
        yield "Influence is traced through the backbone. The parts around it may mix further."
