"""Models from plain configs, and back."""

import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from td_core import schema
from td_core.checks import nearest, positive
from td_core.heads import encoders  # noqa: F401  (registers its kinds)
from td_core.heads.channels import Channels
from td_core.heads.features import Features
from td_core.heads.model import Model
from td_core.heads.patches import Patches
from td_core.heads.readouts import Readout
from td_core.lattice import Lattice

VERSION = 1
_AROUND = ("encoder", "readout", "features")
_KEYS = ("version", "model", *_AROUND)


def build(config: Mapping[str, Any]) -> Any:
    """The model that ``config`` describes.

    With the key ``model`` alone, that is a bare backbone. With any of ``encoder`` (by default
    ``linear``), ``readout`` (``per_cell``) and ``features``, it is a whole ``Model``.
    """
    if not isinstance(config, Mapping):
        raise ValueError(f"A config is a mapping with the key 'model', not {config!r}.")
    if config.get("version", VERSION) != VERSION:
        raise ValueError(
            f"This config has version {config['version']!r}, and this td-lightning reads version "
            f"{VERSION}. Upgrade td-lightning."
        )
    for key in config:
        if key not in _KEYS:
            raise ValueError(f"Unknown key {key} at the top of the config. {nearest(key, _KEYS)}")
    if "model" not in config:
        raise ValueError("The config needs the key 'model', as in model: {kind: gru}.")
    around = {key: config[key] for key in _AROUND if config.get(key) is not None}
    if not around:
        return schema.create("model", config["model"], "model")
    return assemble(
        config["model"],
        around.get("encoder", "linear"),
        around.get("readout", "per_cell"),
        schema.parse(Features, around.get("features", {}), "features"),
    )


def assemble(
    backbone: object, encoder: object, readout: object, features: Features, path: str = "model"
) -> Model:
    """A whole model from its three specs. Messages call the backbone's spec ``path``."""
    part, options = schema.split("model", backbone, path)
    lattice = _pop_lattice(options, path)
    default = inspect.signature(part).parameters.get("d_model")
    d_model = options.get("d_model", default and default.default)
    positive(**{f"{path}.d_model": d_model})
    _check_time_is_there(features, lattice)

    inputs = Channels(features, lattice.n_valid)
    first = schema.create(
        "encoder",
        encoder,
        "encoder",
        in_features=inputs.n_channels,
        d_model=d_model,
        lattice=lattice,
    )
    patches = getattr(first, "patches", None) or Patches(lattice, {})
    kind = backbone["kind"] if isinstance(backbone, Mapping) else backbone
    middle = schema.create("model", {"kind": kind, **options}, path, lattice=patches.tokens)
    last = schema.create(
        "readout", readout, "readout", d_model=d_model, patches=patches, features=features
    )
    if not isinstance(last, Readout):
        raise ValueError(f"{type(last).__name__} must subclass td_core.heads.readouts.Readout.")
    return Model(inputs, first, middle, last)


def to_config(model: nn.Module) -> dict[str, Any]:
    """The plain config from which ``build`` makes a model like this one, less its weights."""
    if not isinstance(model, Model):
        return {"version": VERSION, "model": schema.describe("model", model)}
    backbone = schema.describe("model", model.backbone, omit=["lattice"])
    return {
        "version": VERSION,
        "model": {**backbone, "lattice": model.lattice.to_dict()},
        "encoder": schema.describe("encoder", model.encoder, ["in_features", "d_model", "lattice"]),
        "readout": schema.describe("readout", model.readout, ["d_model", "patches", "features"]),
        "features": schema.dump(model.features),
    }


def build_from_yaml(path: str | os.PathLike[str]) -> Any:
    """``build`` on the config in a YAML file."""
    return build(read_yaml(path))


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The plain values in a YAML file. ``1e-3`` is a number, and a repeated key is refused."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = []
            for key, _ in node.value:
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"{path}, line {line}: the key {key.value!r} is given twice.")
                seen.append(key.value)
            return super().construct_mapping(node, deep)

    exponent = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        with Path(path).open("rb") as file:
            return yaml.load(file, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None


def _pop_lattice(options: dict[str, Any], path: str) -> Lattice:
    given = options.pop("lattice", None)
    if given is not None:
        lattice = schema.parse(Lattice, given, f"{path}.lattice")
        return lattice.with_time() if options.get("time") is True else lattice
    if options.get("dim"):
        raise ValueError(
            f"A model with an encoder and a readout scales each cell, so {path}.dim is not "
            f"enough: give {path}.lattice."
        )
    return Lattice((), time=True)


def _check_time_is_there(features: Features, lattice: Lattice) -> None:
    for name in ("calendar", "fill", "centre"):
        if not lattice.time and getattr(features, name) != getattr(Features, name):
            raise ValueError(f"features.{name} works along time, and the lattice has no time axis.")
