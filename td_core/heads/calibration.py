"""What is done to a finished forecast: the floor at zero, and calibrated quantiles."""

import math
from collections.abc import Sequence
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
        followed = (self.followed_by(lead, horizon) for lead in range(first, first + horizon))
        return [[grown * factor for factor in self.stretch[row]] for row, grown in followed]

    def followed_by(self, lead: int, horizon: int) -> tuple[int, float]:
        """The row that a lead, counted from 0, follows, and how much errors have grown since."""
        # A rollout's own intervals start narrow again with each pass, so a lead past the last row
        # follows the latest measured one at the same place in its pass.
        row = lead - horizon * max(0, math.ceil((lead + 1 - len(self.stretch)) / horizon))
        return row, ((lead + 1) / (row + 1)) ** self.growth


def finished(
    forecast: Tensor,
    readout: Forecasting,
    floored: Tensor | None,
    calibration: Calibration | None,
    earlier: Sequence[Tensor],
) -> Tensor:
    """A readout's ``(B, horizon, N, F, ...)`` answer, in the data's units, as it is given out.

    Args:
        floored: ``(B, N, F)``: the series that get no negative forecast.
        earlier: The finished passes of a rollout that came before this one.
    """
    floor = forecast.new_full((), -math.inf)
    if floored is not None:
        floor = torch.where(floored[:, None], 0, floor)
        floor = floor[..., None] if forecast.ndim > floor.ndim else floor
        forecast = forecast.clamp(floor)
    if calibration is None:
        return forecast
    quantiles, median = readout.quantiles_of(forecast), readout.point(forecast)[..., None]
    horizon = readout.horizon
    first = len(earlier) * horizon
    reach = forecast.new_tensor(calibration.factors(first, horizon))[:, None, None]
    reach = reach * (quantiles - median)
    # A window that fills with forecasts looks ever calmer, and the model's own intervals shrink.
    # Where no row makes up for that, they are at least those of the followed lead, grown.
    for lead in range(max(first, len(calibration.stretch)), first + horizon):
        row, grown = calibration.followed_by(lead, horizon)
        then, own = earlier[row // horizon][:, row % horizon], reach[:, lead - first]
        least = grown * (readout.quantiles_of(then) - readout.point(then)[..., None])
        reach[:, lead - first] = torch.where(least.abs() > own.abs(), least, own)
    moved = (median + reach).clamp(floor)
    if readout.features.minimum is not None:
        moved = moved.clamp(readout.features.minimum)
    # A quantile on the floor says that zero is likely, and narrower intervals do not change that.
    moved = torch.where(quantiles == floor, quantiles, moved).sort(-1).values
    return torch.cat([moved, forecast[..., quantiles.shape[-1] :]], -1)
