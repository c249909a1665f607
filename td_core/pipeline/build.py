"""Building the parts of a whole model from their specs, and reading the specs back."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from td_core import schema
from td_core.checks import positive
from td_core.heads import change, encoders, series_readouts, stem, tokens  # noqa: F401  (they register their kinds)
from td_core.heads.analog import readout as _analog_readout  # noqa: F401
from td_core.heads.patches import Patches
from td_core.heads.readouts import Readout
from td_core.heads.seasonal import encoder as _fold_encoder  # noqa: F401
from td_core.heads.seasonal import readout as _fold_readout  # noqa: F401
from td_core.lattice import Lattice
from td_core.transforms.channels import Channels
from td_core.transforms.features import Features


class Parts(NamedTuple):
    """A whole model's modules, in the order in which data passes through them."""

    inputs: Channels
    encoder: nn.Module
    backbone: nn.Module
    readout: Readout


def build_parts(
    backbone: Mapping[str, Any],
    encoder: object,
    readout: object,
    features: Features,
    lattice: Lattice,
    path: str = "model",
) -> Parts:
    """The parts for ``lattice``. Messages call the backbone's spec, which has none, ``path``."""
    part, options = schema.split("model", backbone, path)
    default = inspect.signature(part).parameters.get("d_model")
    d_model = options.get("d_model", default and default.default)
    positive(**{f"{path}.d_model": d_model})
    if lattice.time and features.scale == "sample":
        raise ValueError("features.scale: sample would show each step the later ones. Use history.")
    for name in ("calendar", "fill", "centre", *["scale"] * (features.scale == "history")):
        if not lattice.time and getattr(features, name) != getattr(Features, name):
            raise ValueError(f"features.{name} works along time, and the lattice has no time axis.")
    inputs = Channels(features, lattice.n_valid)
    sizes = {"in_features": inputs.n_channels, "d_model": d_model}
    if getattr(schema.split("encoder", encoder, "encoder")[0], "reads_window", False):
        sizes["features"] = features
    first = schema.create("encoder", encoder, "encoder", **sizes, lattice=lattice)
    patches = getattr(first, "patches", None) or Patches(lattice, {})
    if features.block_cells is not None and patches.cells > 1:
        raise ValueError(
            "Blocks would cut through the encoder's patches. Set features.block_cells to null, "
            "or give encoder.size for time only."
        )
    options, cells = schema.split("readout", readout, "readout")[1], patches.tokens
    folds = options.get("fold_time") and cells.rank and patches.steps == options.get("input_len")
    middle = schema.create(
        "model", backbone, path, lattice=cells.with_time(False) if folds else cells
    )
    last = schema.create(
        "readout", readout, "readout", d_model=d_model, patches=patches, features=features
    )
    if not isinstance(last, Readout):
        raise ValueError(f"{type(last).__name__} must subclass td_core.heads.readouts.Readout.")
    for key in ("block_cells", "crop"):
        if getattr(features, key) and last.answers == "sample":
            raise ValueError(f"One answer per sample needs all its cells. Remove features.{key}.")
    return Parts(inputs, first, middle, last)


def specs_of(parts: Parts) -> dict[str, dict[str, Any]]:
    """The ``backbone``, ``encoder`` and ``readout`` from which ``build_parts`` makes these."""
    given = ["in_features", "d_model", "lattice"]
    given += ["features"] * getattr(parts.encoder, "reads_window", False)
    return {
        "backbone": schema.describe("model", parts.backbone, omit=["lattice"]),
        "encoder": schema.describe("encoder", parts.encoder, given),
        "readout": schema.describe("readout", parts.readout, ["d_model", "patches", "features"]),
    }
