"""Other libraries' forecasts of the five tables, untuned. They are imported when asked for.

pip install statsforecast chronos-forecasting
"""

from collections.abc import Callable

import pandas as pd

from scripts.forecasting.tables import Table

# Each takes the history and the covariates ahead, as `unique_id`, `ds`, `y` and the known ones.
Peer = Callable[[Table, pd.DataFrame, pd.DataFrame], pd.DataFrame]


def _auto_ets(table: Table, past: pd.DataFrame, ahead: pd.DataFrame) -> pd.DataFrame:
    from statsforecast import StatsForecast
    from statsforecast.models import AutoETS, SeasonalNaive

    ets, seasonal = AutoETS(table.season, alias="y"), SeasonalNaive(table.season)
    runner = StatsForecast([ets], table.frequency, fallback_model=seasonal)
    return runner.forecast(table.horizon, past.drop(columns=list(table.known)))


def _chronos_2(table: Table, past: pd.DataFrame, ahead: pd.DataFrame) -> pd.DataFrame:
    from chronos import Chronos2Pipeline

    forecast = Chronos2Pipeline.from_pretrained("amazon/chronos-2").predict_df(
        past.groupby("unique_id").tail(512),
        ahead if table.known else None,
        id_column="unique_id",
        timestamp_column="ds",
        target="y",
        prediction_length=table.horizon,
        quantile_levels=[0.5],
    )
    return forecast.assign(y=forecast["0.5"])


PEERS: dict[str, Peer] = {"ets": _auto_ets, "chronos2": _chronos_2}


def forecast(name: str, table: Table, history: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """A peer's forecast in the table's own columns, never below zero if the history never was."""
    series = history[table.axes].drop_duplicates().reset_index(drop=True)
    series["unique_id"] = series.index
    names = {table.time: "ds", table.target: "y"}
    past, ahead = (
        rows.merge(series).drop(columns=table.axes).rename(columns=names)
        for rows in (history, truth)
    )
    rows = PEERS[name](table, past, ahead.drop(columns="y"))[["unique_id", "ds", "y"]]
    rows = rows.merge(series).rename(columns={ours: own for own, ours in names.items()})
    if history[table.target].min() >= 0:
        rows[table.target] = rows[table.target].clip(lower=0)
    return rows
