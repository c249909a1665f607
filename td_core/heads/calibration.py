"""What is done to a finished forecast: the floor at zero, and calibrated quantiles."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from td_core.heads.series_readouts import Forecasting


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Factors on each quantile's distance from the median. They suit any lattice and any units.

    Args:
        stretch: A row for each lead from the first, and in it a factor for each quantile. The
            rows cover the readout's horizon, and may go on into a rollout.
        growth: Past the last row, errors are taken to grow as this power of the lead: 0 for a
            series that returns to its mean, and 0.5 for a random walk.
    """

    stretch: tuple[tuple[float, ...], ...]
    growth: float = 0.5

    def __post_init__(self) -> None:
        factors = [factor for row in self.stretch for factor in row]
        if not (all(0 < factor < math.inf for factor in factors) and 0 <= self.growth <= 1):
            raise ValueError(
                "calibration.stretch must hold positive numbers, and calibration.growth lie "
                "between 0 and 1."
            )

    def check(self, readout: object) -> None:
        """Refuse a readout that these factors were not made for."""
        if not (isinstance(readout, Forecasting) and readout.quantiles):
            raise ValueError("Only a model that forecasts quantiles can have a calibration.")
        levels, horizon = len(readout.quantiles), readout.horizon
        if len(self.stretch) < horizon or any(len(row) != levels for row in self.stretch):
            raise ValueError(
                f"calibration.stretch needs at least {horizon} rows, one for each lead, of "
                f"{levels} factors, one for each quantile."
            )

    def factors(self, first: int, horizon: int) -> list[list[float]]:
        """The rows for the ``horizon`` leads that follow the ``first`` steps of a rollout."""
        rows = []
        for lead in range(first, first + horizon):
            # A rollout's own intervals start narrow again with each pass, so a lead past the last
            # row follows the latest measured one at the same place in its pass.
            passes = max(0, math.ceil((lead + 1 - len(self.stretch)) / horizon))
            measured = lead - passes * horizon
            grown = ((lead + 1) / (measured + 1)) ** self.growth
            rows.append([grown * factor for factor in self.stretch[measured]])
        return rows


def finished(
    forecast: Tensor,
    readout: Forecasting,
    floored: Tensor | None,
    calibration: Calibration | None,
    first: int,
) -> Tensor:
    """A readout's ``(B, horizon, N, F, ...)`` answer, in the data's units, as it is given out.

    Args:
        floored: ``(B, N, F)``: the series that get no negative forecast.
        first: How many steps of a rollout came before this forecast.
    """
    floor = forecast.new_full((), -math.inf)
    if floored is not None:
        floor = torch.where(floored[:, None], 0, floor)
        floor = floor[..., None] if forecast.ndim > floor.ndim else floor
        forecast = forecast.clamp(floor)
    if calibration is None:
        return forecast
    quantiles, median = readout.quantiles_of(forecast), readout.point(forecast)[..., None]
    factors = forecast.new_tensor(calibration.factors(first, readout.horizon))[:, None, None]
    moved = (median + factors * (quantiles - median)).clamp(floor)
    if readout.features.minimum is not None:
        moved = moved.clamp(readout.features.minimum)
    # A quantile on the floor says that zero is likely, and narrower intervals do not change that.
    moved = torch.where(quantiles == floor, quantiles, moved).sort(-1).values
    return torch.cat([moved, forecast[..., quantiles.shape[-1] :]], -1)
