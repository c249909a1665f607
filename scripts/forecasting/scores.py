"""The built-in forecaster beside its peers, on the five tables: MASE, WAPE and CPU seconds.

    python -m scripts.forecasting.scores DATA_FOLDER [--run builtin fitted alone ets chronos2]

`builtin` has no fit, `fitted` is `TableForecaster.fit` as it comes, and `alone` is `builtin` with
each series in a block of its own. The peers run if asked for. Otherwise their recorded scores are
shown, which hold for the last origin only.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import pandas as pd

from scripts.benchmarks.measuring import table as print_table
from scripts.forecasting import peers
from scripts.forecasting.tables import TABLES, Table, relative
from td_lightning import TableForecaster

OURS: dict[str, dict[str, Any]] = {
    "builtin": {"weights": "builtin"},
    "fitted": {},
    "alone": {"weights": "builtin", "features": {"block_cells": 1}},
}
# MASE and WAPE in the order of TABLES, and the CPU seconds for all five, on one thread.
RECORDED = {
    "ets": ([1.131, 1.021, 1.432, 0.770, 0.960], [1.090, 0.1020, 0.0342, 0.0653, 1.312], 465),
    "lightgbm": ([0.755, 0.931, 1.779, 0.920, 0.662], [0.685, 0.1046, 0.0453, 0.0985, 0.969], 121),
    "nhits": ([0.809, 1.064, 1.573, 0.770, 0.671], [0.727, 0.1113, 0.0392, 0.0675, 0.985], 132),
    "chronos2": ([0.717, 0.914, 1.482, 0.773, 0.667], [0.661, 0.0979, 0.0381, 0.0681, 0.973], 382),
}


def forecast(name: str, table: Table, history: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """The forecast of the steps in ``truth``, of which only the known covariates are read."""
    if name == "seasonal":
        return table.seasonal(history, truth)
    if name in peers.PEERS:
        return peers.forecast(name, table, history, truth)
    model = TableForecaster(**table.options, **OURS[name], progress=False)
    shown = table.shown(history, truth)
    return model.fit(shown).predict() if name == "fitted" else model.predict(shown)


def measure(folder: Path, tables: list[str], names: list[str], backs: list[int]) -> pd.DataFrame:
    """A row for each forecaster, table and origin."""
    found = []
    for table in map(TABLES.__getitem__, tables):
        rows = table.read(folder)
        for back in backs:
            history, truth = table.split(rows, back)
            for name in ("seasonal", *names):
                began = time.process_time()
                answer = forecast(name, table, history, truth)
                row = {"name": name, "table": table.name, "seconds": time.process_time() - began}
                found.append(row | table.score(history, truth, answer))
    return pd.DataFrame(found)


def recorded(names: list[str]) -> pd.DataFrame:
    """The same rows for the peers that were not run."""
    return pd.DataFrame(
        {"name": f"{name}, recorded", "table": table, "mase": mase, "wape": wape}
        | {"seconds": seconds / len(TABLES)}
        for name, (mases, wapes, seconds) in RECORDED.items()
        if name not in names
        for table, mase, wape in zip(TABLES, mases, wapes, strict=True)
    )


def line(rows: pd.DataFrame, seasonal: pd.DataFrame, origins: int) -> list[str]:
    """One forecaster's scores by table, relative to the seasonal forecast's, and its time."""
    means = rows.groupby("table", sort=False)[["mase", "wape"]].mean()
    shares = (relative(rows[score], seasonal[score]) for score in ("mase", "wape"))
    return [
        rows["name"].iloc[0],
        *(f"{mase:.3f} / {wape:.4f}" for mase, wape in means.to_numpy()),
        " / ".join(f"{share:.3f}" for share in shares),
        f"{rows['seconds'].sum() / origins:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds pasta.csv.gz and the others")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    choices = [*OURS, *peers.PEERS]
    parser.add_argument("--run", nargs="+", choices=choices, default=["builtin", "fitted"])
    parser.add_argument("--back", nargs="+", type=int, default=[0], help="origins, in horizons")
    given = parser.parse_args()
    found = measure(given.folder, given.tables, given.run, given.back)
    if given.back == [0] and given.tables == list(TABLES):
        found = pd.concat([found, recorded(given.run)])
    seasonal = found[found["name"] == "seasonal"]
    lines = (line(rows, seasonal, len(given.back)) for _, rows in found.groupby("name", sort=False))
    print_table("MASE / WAPE", ["Forecaster", *given.tables, "Relative", "CPU seconds"], lines)


if __name__ == "__main__":
    main()
