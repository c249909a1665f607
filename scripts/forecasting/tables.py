"""Five real tables: how each is prepared and split, and how a forecast of it is scored.

Nothing here uses td-lightning, so any forecaster is judged alike. ``back`` moves the origin that
many horizons earlier: choose settings at 1 or more, and report 0.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Table:
    """One table, which lies in the data folder as ``<name>.csv.gz``.

    Args:
        frequency: The time step, as pandas spells it.
        input_len: The window for a forecaster that must be given one.
        no_row_is_zero: Whether a step with no row had no sales.
        latest_steps: Keep only this many steps.
    """

    name: str
    axes: list[str]
    time: str
    target: str
    frequency: str
    season: int
    horizon: int
    input_len: int
    known: tuple[str, ...] = ()
    no_row_is_zero: bool = False
    latest_steps: int | None = None

    @property
    def keys(self) -> list[str]:
        """The columns that name a row."""
        return [*self.axes, self.time]

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that describe this table to a ``TableForecaster``."""
        columns = {"axes": self.axes, "time": self.time, "targets": [self.target]}
        return columns | {"known_covariates": list(self.known), "horizon": self.horizon}

    def read(self, folder: Path) -> pd.DataFrame:
        """The series that run to the end with no gap, and have two seasons before a horizon."""
        rows = pd.read_csv(
            folder / f"{self.name}.csv.gz",
            usecols=[*self.keys, self.target, *self.known],
            dtype=dict.fromkeys(self.axes, str),
            parse_dates=[self.time],
        ).dropna(subset=self.target)
        steps = pd.date_range(rows[self.time].min(), rows[self.time].max(), freq=self.frequency)
        steps = steps[-(self.latest_steps or len(steps)) :]
        rows = rows[rows[self.time].isin(steps)]
        if self.no_row_is_zero:
            every = rows[self.axes].drop_duplicates().merge(steps.to_frame(name=self.time), "cross")
            rows = every.merge(rows, "left").fillna({self.target: 0})
        times = rows.groupby(self.axes)[self.time]
        length, first = times.transform("size"), steps.get_indexer(times.transform("min"))
        kept = (first + length == len(steps)) & (length > self.horizon + 2 * self.season)
        return rows[kept].sort_values(self.keys, ignore_index=True)

    def split(self, rows: pd.DataFrame, back: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The history, and the truth in the next horizon for the series that have begun."""
        steps = np.sort(rows[self.time].unique())
        origin = len(steps) - (back + 1) * self.horizon
        history = rows[rows[self.time] < steps[origin]]
        truth = rows[rows[self.time].isin(steps[origin : origin + self.horizon])]
        return history, truth.merge(history[self.axes].drop_duplicates())

    def shown(self, history: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
        """All that a forecaster may see: the history, and the covariates known ahead."""
        ahead = [truth.drop(columns=self.target)] if self.known else []
        return pd.concat([history, *ahead], ignore_index=True)

    def seasonal(self, history: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
        """The forecast that repeats the last season, or all there is of a younger series."""
        last = history.groupby(self.axes).tail(self.season)
        last = last.assign(phase=self.season - 1 - last.groupby(self.axes).cumcount(False))
        ahead = truth[self.keys].assign(phase=truth.groupby(self.axes).cumcount() % self.season)
        forecast = ahead.merge(last[[*self.axes, "phase", self.target]], "left")
        forecast[self.target] = forecast.groupby(self.axes)[self.target].bfill()
        return forecast.drop(columns="phase")

    def score(
        self, history: pd.DataFrame, truth: pd.DataFrame, forecast: pd.DataFrame, column: str = ""
    ) -> dict[str, float]:
        """MASE and WAPE of a forecast's ``column``, by default the one named like the target."""
        errors = self.errors(history, truth, forecast, column)
        wape = errors["error"].sum() / errors["actual"].abs().sum()
        return {"mase": self.mase(errors), "wape": float(wape)}

    def errors(
        self, history: pd.DataFrame, truth: pd.DataFrame, forecast: pd.DataFrame, column: str = ""
    ) -> pd.DataFrame:
        """Each row of the truth with its absolute ``error``, and its series' ``scale`` for MASE."""
        both = self.beside(truth, forecast, [column or self.target])
        both["error"] = (both[column or self.target] - both["actual"]).abs()
        series = [history[axis] for axis in self.axes]
        scale = history[self.target].groupby(series).diff(self.season).abs().groupby(series).mean()
        return both.join(scale[scale > 0].rename("scale"), on=self.axes)

    def mase(self, errors: pd.DataFrame) -> float:
        """The MASE of such rows, from any number of origins. Each series counts once."""
        scaled = errors["error"] / errors["scale"]
        return float(scaled.groupby([errors[axis] for axis in self.axes]).mean().mean())

    def beside(
        self, truth: pd.DataFrame, forecast: pd.DataFrame, columns: list[str]
    ) -> pd.DataFrame:
        """Each row of the truth, as ``actual``, with the forecast's ``columns``. None may lack."""
        actual = truth[self.keys].assign(actual=truth[self.target])
        given = forecast[[*self.keys, *columns]].dropna(subset=self.axes)
        both = actual.merge(given.astype(actual.dtypes[self.keys]), "left", validate="1:1")
        if lacking := int(both[columns].isna().any(axis=1).sum()):
            raise ValueError(f"{self.name}: {lacking:,} of {len(both):,} rows have no forecast.")
        return both


def coverage(actual: pd.Series, low: pd.Series, high: pd.Series) -> dict[str, float]:
    """The share of values strictly inside an interval, and the share counting its bounds."""
    return {
        "strictly": float(((low < actual) & (actual < high)).mean()),
        "with bounds": float(((low <= actual) & (actual <= high)).mean()),
    }


def relative(scores: Iterable[float], seasonal: Iterable[float]) -> float:
    """The geometric mean of the scores, each over the seasonal forecast's on the same task."""
    logs = [math.log(ours / theirs) for ours, theirs in zip(scores, seasonal, strict=True)]
    return math.exp(sum(logs) / len(logs))


def _monthly(name: str, axes: list[str], time: str, target: str, input_len: int) -> Table:
    sizes: dict[str, Any] = {"season": 12, "horizon": 12, "input_len": input_len}
    return Table(name=name, axes=axes, time=time, target=target, frequency="MS", **sizes)


def _daily(name: str, axes: list[str], target: str, horizon: int, **more: Any) -> Table:
    sizes: dict[str, Any] = {"season": 7, "horizon": horizon, "input_len": 56}
    return Table(name=name, axes=axes, time="date", target=target, frequency="D", **sizes, **more)


TABLES = {
    table.name: table
    for table in (
        _daily("pasta", ["brand", "item"], "quantity", 28, known=("promotion",), latest_steps=730),
        _monthly("usgas", ["state", "use"], "date", "gas", 36),
        _monthly("labour", ["status", "sex", "state"], "month", "employed", 36),
        _monthly("hospital", ["product"], "month", "patients", 24),
        _daily("grocery", ["store", "category"], "units", 14, no_row_is_zero=True),
    )
}
