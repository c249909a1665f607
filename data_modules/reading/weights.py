"""How much each cell counts in a loss or a score."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.reading.reader import Reader
from data_modules.sources.info import info_of
from data_modules.utils import listed, some_cells

LATITUDE = "latitude"


def cell_weights(reader: Reader, name: str) -> Tensor:
    """``(n_valid,)`` weights with a mean of 1: the cosine of ``latitude``, or a variable."""
    own = reader.source.lattice
    values = _at_cells(reader.source, name)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"model.cell_weights is {name!r}, which holds text. Name numbers.")
    weights = torch.from_numpy(values.astype(np.float64))
    if name == LATITUDE:
        if (weights.abs() > 90.001).any():
            raise ValueError("cell_weights: latitude needs degrees, from -90 to 90.")
        weights = weights.deg2rad().cos().clamp(min=0)
    if (bad := ~(weights.isfinite() & (weights >= 0))).any():
        raise ValueError(
            f"model.cell_weights is {name!r}, which is missing or negative in "
            f"{some_cells(own, bad)}. Give every cell a weight of 0 or more."
        )
    if reader.alignment is not None:  # A cell that the data lacks has no target to weigh.
        weights = torch.where(reader.own_cells < 0, torch.nan, weights[reader.own_cells])
    if not weights.nanmean() > 0:
        raise ValueError(f"model.cell_weights is {name!r}, which is 0 in every cell.")
    return (weights / weights.nanmean()).nan_to_num(1).float()


def _at_cells(source: Any, name: str) -> np.ndarray:
    """A coordinate, variable or static covariate at each of the source's own cells."""
    lattice, layout = source.lattice, getattr(source, "layout", None)
    static, variables = info_of(source).static, layout.fixed_variables() if layout else []
    known = list(dict.fromkeys([*variables, *lattice.labels, *static]))
    if name == LATITUDE:
        named = (each for each in known if each.lower() in (LATITUDE, "lat"))
        name = (layout and layout.latitude()) or next(named, LATITUDE)
    if layout and name in variables:
        return layout.at_cells(name)[lattice.cells.numpy()]
    if name in lattice.labels:
        return np.array(lattice.labels[name])[lattice.coords[:, lattice.names.index(name)].numpy()]
    if name in static:
        return np.array([np.nan if value is None else value for value in static[name]])
    raise ValueError(
        f"model.cell_weights is {name!r}, and the data has no such coordinate, or variable without "
        f"time. It has: {listed(known, 20) or 'none'}."
    )
