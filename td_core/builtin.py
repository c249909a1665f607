"""The pretrained forecaster that ships with the package, on any lattice and window."""

from collections.abc import Mapping, Sequence
from typing import Any

from td_core import schema
from td_core.checkpoint import BUILTIN, load
from td_core.checks import one_of
from td_core.heads.pretrained import BLOCK_CELLS
from td_core.lattice import Lattice
from td_core.pipeline.model import Model
from td_core.pipeline.reshaping import reshaped
from td_core.transforms.features import Features


def load_builtin(
    lattice: Lattice,
    input_len: int,
    horizon: int,
    *,
    seasons: Sequence[int] = (),
    quantiles: Sequence[float] = (),
    mean: bool = False,
    features: Mapping[str, Any] | None = None,
    name: str = "builtin",
) -> Model:
    """The built-in forecaster for any lattice, window and horizon, ready to call.

    Args:
        lattice: The series.
        input_len: The steps that it is given. Several hundred help, and NaN may pad the front.
        horizon: The steps to forecast.
        seasons: None, one or two lengths in steps, the shorter first, as in ``[24, 168]``.
        quantiles: Rising levels, 0.5 among them.
        mean: Forecast the mean too.
        features: The ``features`` block of a config, which names the targets and the covariates.
        name: ``builtin`` means the newest weights. ``builtin-1`` and ``builtin-2`` never change.
    """
    one_of("name", name, BUILTIN)
    options = {"scale": "history", "block_cells": BLOCK_CELLS, "floor_at_zero": True}
    columns = schema.parse(Features, options | dict(features or {}), "features")
    sizes = {"input_len": input_len, "horizon": horizon, "quantiles": list(quantiles), "mean": mean}
    return reshaped(load(name), lattice, columns, seasons, **sizes)
