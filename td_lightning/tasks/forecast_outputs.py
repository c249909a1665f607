"""The part of the ``Forecaster`` that turns its forecasts into tables, arrays and pictures."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.timelines.timeline import Timeline
from td_core.heads.series_readouts import Forecasting
from td_lightning.outputs.arrays import Field, series_dataset
from td_lightning.outputs.breakdown import Breakdown
from td_lightning.outputs.tables import series_table
from td_lightning.tasks.base import Batch
from td_lightning.tasks.held_out import forecasts_at
from td_lightning.tasks.series import SeriesTask

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import Dataset

_ORIGINS_DRAWN = 4


def rounded_levels(levels: Iterable[float]) -> list[float]:
    """Quantile levels in order and with the median, less the noise of computing them."""
    rounded = {round(level, 10) for level in levels}
    return sorted({*rounded, 0.5}) if rounded else []


class ForecastOutputs(SeriesTask):
    """For a task whose readout forecasts."""

    quantiles: list[float]
    totals: list[list[str]]

    @property
    def readout(self) -> Forecasting:
        """The model's readout, which takes its answers apart."""
        return cast(Forecasting, self.model.readout)

    def predictions_table(self, outputs: Batch, datamodule: SeriesDataModule) -> "DataFrame":
        """A row per cell and future step. Quantiles follow their target, as ``units_q0.9``."""
        first = int(outputs["start"][-1]) + self.readout.input_len
        return self.table_of(outputs["prediction"][-1], datamodule, first)

    def predictions_dataset(self, outputs: Batch, datamodule: SeriesDataModule) -> "Dataset":
        """A variable per target, with a ``quantile`` dimension if there are any, and its mean."""
        readout, omitted = self.readout, datamodule.omitted_series()
        forecast = outputs["prediction"][-1].index_fill(1, omitted.nonzero()[:, 0], torch.nan)
        main = readout.quantiles_of(forecast) if self.quantiles else readout.point(forecast)
        fields = {}
        for i, name in enumerate(datamodule.info.targets):
            fields[name] = Field(main[:, :, i], name, self.quantiles)
            if readout.mean:
                fields[f"{name}_mean"] = Field(readout.mean_of(forecast)[:, :, i], name)
        first = int(outputs["start"][-1]) + readout.input_len
        return series_dataset(datamodule, torch.arange(first, first + len(forecast)), fields)

    def table_of(self, forecast: Tensor, data: SeriesDataModule, first: int) -> "DataFrame":
        """The table of a ``(steps, N, F, ...)`` forecast that starts at the step ``first``."""
        steps, columns = torch.arange(first, first + len(forecast)), self.columns_of(forecast)
        return series_table(data, steps, columns, data.omitted_series(), self.totals)

    def columns_of(self, forecast: Tensor) -> dict[str, Tensor]:
        """The parts of a forecast, by what their columns add to a target's name."""
        readout = self.readout
        columns = {"": readout.point(forecast)}
        levels = (round(level, 10) for level in self.quantiles)
        columns |= {f"_q{q}": forecast[..., i] for i, q in enumerate(levels) if q != 0.5}
        return columns | ({"_mean": readout.mean_of(forecast)} if readout.mean else {})

    def picture(self, datamodule: SeriesDataModule) -> "Figure":
        """The last test window: maps of a grid, or else the series that vary most in it."""
        from td_lightning.outputs.plots.maps import has_maps, series_maps
        from td_lightning.outputs.plots.pictures import forecast_picture

        split, batch, forecast = self.examples(datamodule, 1)
        top = len(self.quantiles) - 1
        band = (forecast[0, ..., 0], forecast[0, ..., top]) if self.quantiles else None
        point = self.readout.point(forecast)[0]
        if has_maps(datamodule):
            first = int(batch["start"][0]) + self.readout.input_len
            title = f"Forecast for the last {split} window"
            return series_maps(datamodule, title, first, batch["targets"][0], point, leads=True)
        return forecast_picture(datamodule, split, batch, point, band, self.quantiles)

    def worst_picture(
        self,
        data: SeriesDataModule,
        breakdown: Breakdown,
        forecasts: Mapping[int, Tensor] | None = None,
    ) -> "Figure":
        """The series with the highest MASE. By default it forecasts the end of the test split."""
        if forecasts is None:
            start, stop = data.bounds["test"]
            origins = torch.arange(stop - data.leads, start - 1, -data.leads)
            origins = origins[: 1 if self.model.tiles else _ORIGINS_DRAWN]
            self._align(data)
            with self._evaluating():
                answers, _ = forecasts_at(self._running, data, origins, data.leads)
            forecasts = dict(zip(origins.tolist(), answers, strict=True))
        series = {(cell, target): f": MASE {mase:.2f}" for cell, target, mase in breakdown.worst}
        first = cast(Timeline, data.info.timeline).label(min(forecasts))
        title = f"The series with the highest MASE, and their forecasts from {first} on"
        return self.picture_of(data, series, forecasts, title)

    def picture_of(
        self,
        data: SeriesDataModule,
        series: Mapping[tuple[int, int], str],
        forecasts: Mapping[int, Tensor],
        title: str,
    ) -> "Figure":
        """Forecasts by origin, for each cell and target in ``series``, which adds to its title."""
        from td_lightning.outputs.plots.pictures import origins_picture

        drawn = {
            origin: answer.reshape(*answer.shape[:3], -1)[..., : self.readout.n_levels]
            for origin, answer in forecasts.items()
        }
        return origins_picture(data, series, drawn, self.quantiles, title)
