"""Models from plain configs, and back."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from td_core import schema
from td_core.checks import nearest
from td_core.lattice import Lattice
from td_core.pipeline import mirroring
from td_core.pipeline.build import build_parts, specs_of
from td_core.pipeline.language import model_class
from td_core.pipeline.model import Model
from td_core.pipeline.postprocess import Calibration
from td_core.transforms.features import Features

VERSION = 2  # Version 1 lacks some keys, whose defaults give what it meant.
_AROUND = ("encoder", "readout", "features", "calibration")
_KEYS = ("version", "model", *_AROUND)


def build(config: Mapping[str, Any]) -> Any:
    """The model that ``config`` describes.

    With the key ``model`` alone, that is a bare backbone. With any of ``encoder`` (by default
    ``linear``), ``readout`` (``per_cell``) and ``features``, it is a whole ``Model``.

    ``calibration`` holds a forecast's ``Calibration``, and ``version`` is 1 or 2. An unknown key,
    at any depth, is refused with its path and the nearest valid key.
    """
    if not isinstance(config, Mapping):
        raise ValueError(f"A config is a mapping with the key 'model', not {config!r}.")
    if config.get("version", VERSION) not in range(1, VERSION + 1):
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
    model = assemble(
        config["model"],
        around.get("encoder", "linear"),
        around.get("readout", "per_cell"),
        schema.parse(Features, around.get("features", {}), "features"),
    )
    if "calibration" in around:
        calibration = schema.parse(Calibration, around["calibration"], "calibration")
        calibration.check(model.readout)
        model.calibration = calibration
    return model


def assemble(
    backbone: object, encoder: object, readout: object, features: Features, path: str = "model"
) -> Model:
    """A whole model from its three specs. Messages call the backbone's spec ``path``."""
    _, options = schema.split("model", backbone, path)
    lattice = _pop_lattice(options, path)
    kind = backbone["kind"] if isinstance(backbone, Mapping) else backbone
    mirroring.check(features, lattice)
    parts = build_parts({"kind": kind, **options}, encoder, readout, features, lattice, path)
    return model_class(parts.encoder, parts.readout)(*parts)


def to_config(model: nn.Module) -> dict[str, Any]:
    """The plain config from which ``build`` makes a model like this one, less its weights."""
    if not isinstance(model, Model):
        return {"version": VERSION, "model": schema.describe("model", model)}
    specs = specs_of(model.parts)
    if model.calibration is not None:
        specs["calibration"] = schema.dump(model.calibration)
    return {
        "version": VERSION,
        "model": {**specs.pop("backbone"), "lattice": model.lattice.to_dict()},
        **specs,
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
