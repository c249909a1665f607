"""A forecast, ``(steps, N, F, ...)``, as a table, as arrays and as pictures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import pandas as pd
import torch
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.batching.loaders import Batch
from data_modules.sources.info import Runs
from td_core.heads.series_readouts import Forecasting
from td_lightning.outputs.arrays import (
    Field,
    as_forecast,
    runs_dataset,
    series_dataset,
    times_of_run,
)
from td_lightning.outputs.breakdown import Breakdown
from td_lightning.outputs.tables import frame_of, series_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import Dataset


def columns(readout: Forecasting, forecast: Tensor) -> dict[str, Tensor]:
    """The parts of a forecast, by what their columns add to a target's name."""
    parts = {"": readout.point(forecast)}
    levels = (round(level, 10) for level in readout.quantiles)
    parts |= {f"_q{q}": forecast[..., i] for i, q in enumerate(levels) if q != 0.5}
    return parts | ({"_mean": readout.mean_of(forecast)} if readout.mean else {})


def table(
    readout: Forecasting, forecast: Tensor, data: SeriesDataModule, totals: Sequence[Sequence[str]]
) -> "DataFrame":
    """A row per cell and step past the end of ``data``."""
    steps = len(data.rows) + torch.arange(len(forecast))
    return series_table(data, steps, columns(readout, forecast), data.omitted_series(), totals)


def dataset(readout: Forecasting, forecast: Tensor, data: SeriesDataModule) -> "Dataset":
    """A variable per target, with a ``quantile`` dimension if there are any, and its mean."""
    forecast = forecast.index_fill(1, data.omitted_series().nonzero()[:, 0], torch.nan)
    steps = len(data.rows) + torch.arange(len(forecast))
    return as_forecast(series_dataset(data, steps, _fields(readout, forecast, data)), data)


def table_of_runs(readout: Forecasting, forecasts: Tensor, data: SeriesDataModule) -> "DataFrame":
    """A row per run, cell and step past the run's end."""
    runs, tables = cast(Runs, data.info.runs), []
    for run, (name, length) in enumerate(zip(runs.names, runs.lengths, strict=True)):
        forecast = forecasts[run]
        own = series_table(data, length + torch.arange(len(forecast)), columns(readout, forecast))
        if runs.step:
            column = own.columns[data.lattice.rank]
            own[column] = times_of_run(data, run, own[column].to_numpy())
        tables.append(
            frame_of([(runs.dimension, [name] * len(own)), *((str(k), x) for k, x in own.items())])
        )
    return pd.concat(tables, ignore_index=True)


def dataset_of_runs(readout: Forecasting, forecasts: Tensor, data: SeriesDataModule) -> "Dataset":
    """The same as arrays, by run and lead."""
    return runs_dataset(data, [_fields(readout, forecast, data) for forecast in forecasts])


def _fields(readout: Forecasting, forecast: Tensor, data: SeriesDataModule) -> dict[str, Field]:
    main = readout.quantiles_of(forecast) if readout.quantiles else readout.point(forecast)
    fields = {}
    for i, name in enumerate(data.info.targets):
        fields[name] = Field(main[:, :, i], name, list(readout.quantiles))
        if readout.mean:
            fields[f"{name}_mean"] = Field(readout.mean_of(forecast)[:, :, i], name)
    return fields


def window_picture(
    readout: Forecasting, data: SeriesDataModule, split: str, batch: Batch, forecast: Tensor
) -> "Figure":
    """The last window of a split: maps of a grid, or else the series that vary most in it."""
    from td_lightning.outputs.plots.maps import has_maps, series_maps
    from td_lightning.outputs.plots.pictures import most_varying

    first, truth = int(batch["start"][0]) + readout.input_len, batch["targets"][0]
    title = f"Forecast for the last {split} window"
    if data.info.runs:
        from td_lightning.outputs.plots.rollouts import rollout_picture

        steps = int((~truth.isnan().flatten(1).all(1)).nonzero().max()) + 1  # It may end early.
        title = f"Rollout of the last {split} run"
        if has_maps(data):
            return series_maps(
                data, title, first, truth[:steps], readout.point(forecast)[:steps], leads=True
            )
        return rollout_picture(data, title, truth[:steps], readout.point(forecast)[:steps])
    if has_maps(data):
        return series_maps(data, title, first, truth, readout.point(forecast), leads=True)
    series = most_varying(torch.cat([batch["values"][0, -data.least_len :], truth]))
    title += f", from {data.timeline.label(first)} on"
    seasonal = batch["seasonal"][0] if "seasonal" in batch else None
    return series_picture(readout, data, series, {first: forecast}, title, seasonal)


def worst_picture(
    readout: Forecasting,
    data: SeriesDataModule,
    breakdown: Breakdown,
    forecasts: Mapping[int, Tensor],
) -> "Figure":
    """The series with the highest MASE, with their ``forecasts`` by origin."""
    series = {(cell, target): f": MASE {mase:.2f}" for cell, target, mase in breakdown.worst}
    first = data.timeline.label(min(forecasts))
    title = f"The series with the highest MASE, and their forecasts from {first} on"
    return series_picture(readout, data, series, forecasts, title)


def series_picture(
    readout: Forecasting,
    data: SeriesDataModule,
    series: Mapping[tuple[int, int], str],
    forecasts: Mapping[int, Tensor],
    title: str,
    seasonal: Tensor | None = None,
) -> "Figure":
    """Forecasts by origin, for each cell and target in ``series``, which adds to its title."""
    from td_lightning.outputs.plots.pictures import origins_picture

    drawn = {
        origin: answer.reshape(*answer.shape[:3], -1)[..., : readout.n_levels]
        for origin, answer in forecasts.items()
    }
    return origins_picture(data, series, drawn, list(readout.quantiles), title, seasonal)
