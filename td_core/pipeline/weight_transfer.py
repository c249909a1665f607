"""Starting one model from another's weights, when their labels, columns or horizon differ."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from td_core.compose.convolution import GridConv
from td_core.heads.encoders import LinearEncoder
from td_core.heads.readouts import CellReadout, CrossAttentionReadout, PoolReadout
from td_core.heads.series_readouts import ForecastReadout, LinearForecastReadout
from td_core.models.backbone import Backbone
from td_core.pipeline import inflation
from td_core.pipeline.model import Model

Fate = Literal["kept", "partly kept", "new"]
Meanings = Sequence[Hashable] | None  # of a weight's rows or columns; None if they go by position


def transfer(source: Model, target: Model) -> dict[str, Fate]:
    """Copy what ``source`` has learnt into ``target``, and say what became of each parameter.

    Rows and columns are matched by what they stand for: a label, a class, a covariate, a step.
    In a weight that is partly kept the rest starts at zero, so a new input changes nothing yet.
    """
    values = source.features.value_names
    renamed = target.features.value_names
    if len(values) == len(renamed) and not set(values) & set(renamed):
        values = renamed  # Another table calls its targets something else.
    outputs = source.features.output_names if source.features.outputs is not None else values
    old, new = source.lattice.names, target.lattice.names
    called = {axis: axis for axis in old}
    theirs, given = _meanings(source, values, outputs, called), _by_stable_name(source)
    if len(old) == len(new) and not set(old) & set(new):
        called = dict(zip(new, old, strict=True))  # Other data calls its axes something else.
    ours = _meanings(target, renamed, target.features.output_names, called)
    if added := inflation.new_axes(source.lattice, target.lattice):
        given = _inflated(source, target, added, given)
    fates: dict[str, Fate] = {}
    real_names = {id(weight): name for name, weight in target.named_parameters()}
    for name, weight in _by_stable_name(target).items():
        fate: Fate = "new"
        if name in given:
            fate = _copy(given[name], weight, theirs.get(name, ()), ours.get(name, ()))
        fates[real_names[id(weight)]] = fate
    return fates


def _inflated(
    source: Model, target: Model, added: Sequence[str], given: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The ``given`` weights under the target's names, such that a still clip is read alike."""
    pairs: dict[str, str | None] = {"": ""}
    if isinstance(source.backbone, Backbone) and isinstance(target.backbone, Backbone):
        pairs |= inflation.layer_pairs(source.backbone, target.backbone, added, *["backbone."] * 2)

    def counterpart(name: str) -> str | None:
        prefix = max(filter(name.startswith, pairs), key=len)
        return None if pairs[prefix] is None else f"{pairs[prefix]}{name.removeprefix(prefix)}"

    names = {name: counterpart(name) for name in _by_stable_name(target)}
    found = {name: given[other] for name, other in names.items() if other in given}
    for name, part in target.named_modules():
        if pairs.get(f"{name}.", "") is None:
            inflation.silence(part)
        elif isinstance(part, GridConv) and f"{name}.weight" in found:
            own: Any = source.get_submodule(str(names[f"{name}.weight"]).removesuffix(".weight"))
            found[f"{name}.weight"] = inflation.centred(own, part)
    if "encoder.project.weight" in found:  # Each copy along the new axes takes its share.
        copies = math.prod(target.readout.patches.size.get(axis, 1) for axis in added)
        found["encoder.project.weight"] = found["encoder.project.weight"] / copies
    return found


def _by_stable_name(model: Model) -> dict[str, Tensor]:
    """The parameters, with a text covariate's under its name in place of its column's number."""
    weights: dict[str, Tensor] = dict(model.named_parameters())
    columns = {name: weights.pop(f"inputs.words.{i}.weight") for i, name in _text_columns(model)}
    return weights | {f"words of {name}": weight for name, weight in columns.items()}


def _text_columns(model: Model) -> list[tuple[str, str]]:
    return [(i, model.inputs.columns[int(i)]) for i in model.inputs.words]


@torch.no_grad()
def _copy(source: Tensor, target: Tensor, old: Sequence[Meanings], new: Sequence[Meanings]) -> Fate:
    if source.ndim != target.ndim:
        return "new"
    picked, places = source.to(target), []
    for dim in range(target.ndim):
        before, after = (each[dim] if dim < len(each) else None for each in (old, new))
        if before is None or after is None:
            if source.shape[dim] != target.shape[dim]:
                return "new"
            before = after = range(target.shape[dim])
        position = {meaning: i for i, meaning in enumerate(before)}
        shared = [i for i, meaning in enumerate(after) if meaning in position]
        if not shared:
            return "new"
        picked = picked.index_select(dim, torch.tensor([position[after[i]] for i in shared]))
        places.append(torch.tensor(shared).view(-1, *[1] * (target.ndim - dim - 1)))
    target.zero_()[tuple(places)] = picked
    return "kept" if picked.shape == target.shape else "partly kept"


def _meanings(
    model: Model, values: Sequence[str], outputs: Sequence[str], axes: Mapping[str, str]
) -> dict[str, tuple[Meanings, ...]]:
    """What the rows and columns stand for, in each weight whose shape follows from the data."""
    features, encoder, patches = model.features, model.encoder, model.readout.patches
    found: dict[str, tuple[Meanings, ...]] = {
        f"words of {name}": ((None, *features.categories[name]), range(features.width(name)))
        for _, name in _text_columns(model)
    }
    called = dict(zip(features.value_names, values, strict=True))
    channels = [(part, called.get(name, name)) for part, name in model.inputs.names]
    ahead = _grid(["ahead"], features.channels_of(features.known))
    found["encoder.by_column.weight"] = (None, [*channels, *ahead])
    cells = inflation.places(patches, axes)
    found["encoder.convs.0.weight"] = (None, channels)
    if isinstance(encoder, LinearEncoder):
        columns = _grid(range(-patches.steps, 0), cells, channels)
        found["encoder.project.weight"] = (None, columns)
        if encoder.positions is not None:
            known = encoder.labels
            rows = [
                (axis, str(label)) if axis in known.labels else (axis, size, label)
                for axis, size in zip(known.names, known.shape, strict=True)
                for label in known.labels.get(axis, range(size))
            ]
            found["encoder.positions.weight"] = (rows,)
    for layer, (rows_, columns_) in _readout_meanings(model, values, outputs, cells).items():
        found[f"readout.{layer}.weight"], found[f"readout.{layer}.bias"] = (
            (rows_, columns_),
            (rows_,),
        )
    return found


def _readout_meanings(
    model: Model, values: Sequence[str], outputs: Sequence[str], cells: Sequence[Hashable]
) -> dict[str, tuple[Meanings, Meanings]]:
    readout, features, patches = model.readout, model.features, model.readout.patches
    if isinstance(readout, CellReadout):
        return {"head": (_grid(patches.steps, cells, outputs), None)}
    if isinstance(readout, PoolReadout | CrossAttentionReadout):
        return {"head": (outputs, None)}
    if isinstance(readout, LinearForecastReadout):
        levels = [*(readout.quantiles or [0.5]), *["mean"] * readout.mean]
        rows = _grid(cells, readout.horizon, values, levels)
        return {"head": (rows, range(-readout.head.in_features, 0))}
    if isinstance(readout, ForecastReadout):
        by_value = _grid(values, readout.by_history.out_features)
        return {
            "summary": (None, range(-readout.summary.in_features, 0)),
            "by_step": (range(readout.by_step.out_features), None),
            "by_feature": (by_value, None),
            "by_known": (by_value, _grid(2, features.channels_of(features.known))),
            "linear": (range(readout.horizon), range(-readout.input_len, 0)),
            "offsets": (readout.quantiles or [0.5], None),
        }
    return {"sides": (None, _grid(4, values)), "corrections": (_grid(2, values), None)}


def _grid(*axes: int | Iterable[Any]) -> list[Hashable]:
    """Every combination, the last axis fastest. A number stands for that many positions."""
    return list(product(*(range(axis) if isinstance(axis, int) else axis for axis in axes)))
