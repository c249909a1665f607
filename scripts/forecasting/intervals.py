"""Do the intervals hold, and are the totals unbiased? A backtest of each of the five tables.

    python -m scripts.forecasting.intervals DATA_FOLDER

The figures are computed here from the backtest's table, and its own scores must agree with them.
The exit status is 1 if a target is missed.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import pandas as pd

from scripts.forecasting.tables import TABLES, Table, coverage
from td_lightning import TableForecaster

ORIGINS, LOW, HIGH = 3, 0.1, 0.9
TOTALS = {"grocery": "store"}
MOST_STRICTLY, LEAST_WITH_BOUNDS, LEAST_IN_ANY_TABLE, MOST_BIAS = 0.84, 0.76, 0.70, 0.03


def measure(table: Table, folder: Path, back: int, **options: Any) -> dict[str, float]:
    """One table's figures, over the three origins from ``back`` horizons before the last."""
    rows = table.read(folder)
    splits = [table.split(rows, back + earlier) for earlier in reversed(range(ORIGINS))]
    rows = rows[rows[table.time] <= splits[-1][1][table.time].max()]
    totals = [[TOTALS[table.name]]] if table.name in TOTALS else []
    began = time.process_time()
    model = TableForecaster(**table.options, quantiles=[LOW, HIGH], totals=totals, **options)
    result = model.backtest(rows, ORIGINS)
    seconds, forecasts = time.process_time() - began, result.forecasts

    bounds = [f"{table.target}_q{level}" for level in (LOW, HIGH)]
    both = pd.concat(table.beside(truth, forecasts, bounds) for _, truth in splits)
    figures = coverage(both["actual"], *(both[name] for name in bounds))
    errors = pd.concat((table.errors(*split, forecasts) for split in splits), ignore_index=True)
    seasonal = pd.concat((table.errors(*s, table.seasonal(*s)) for s in splits), ignore_index=True)
    figures |= {"mase": table.mase(errors), "seasonal mase": table.mase(seasonal)}
    agreeing = {"strictly": "coverage_80_strict", "with bounds": "coverage_80"}
    agreeing |= {"mase": "mase", "seasonal mase": "seasonal/mase"}
    if totals:
        sums = forecasts[forecasts[table.axes].isna().any(axis=1)]
        figures["bias of totals"] = sums[f"{table.target}_mean"].sum() / both["actual"].sum() - 1
        agreeing["bias of totals"] = f"{TOTALS[table.name]}_total_bias"
    for ours, theirs in agreeing.items():
        if not math.isclose(figures[ours], result.scores[theirs], abs_tol=1e-3):
            raise SystemExit(
                f"{table.name}: {theirs} is {result.scores[theirs]}, and should be {figures[ours]}."
            )
    return figures | {"ridge mase": result.scores["ridge/mase"], "CPU seconds": seconds}


def misses(figures: pd.DataFrame) -> list[str]:
    """The targets that the tables' figures do not meet."""
    means, bias = figures.mean(), figures.get("bias of totals", pd.Series([0])).abs().max()
    checks = {
        f"more than {MOST_STRICTLY:.0%} strictly inside": means["strictly"] > MOST_STRICTLY,
        f"under {LEAST_WITH_BOUNDS:.0%} with the bounds": means["with bounds"] < LEAST_WITH_BOUNDS,
        f"a table under {LEAST_IN_ANY_TABLE:.0%}": figures["with bounds"].min()
        < LEAST_IN_ANY_TABLE,
        f"totals biased by more than {MOST_BIAS:.0%}": bias > MOST_BIAS,
    }
    return [text for text, missed in checks.items() if missed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds pasta.csv.gz and the others")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--back", type=int, default=0, help="end this many horizons earlier")
    parser.add_argument("--max_steps", type=int, help="cut each fit short")
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--progress", action="store_true")
    given = parser.parse_args()
    options = {"progress": given.progress}
    options |= {"trainer": {"max_steps": given.max_steps}} if given.max_steps else {}
    options |= {"batch_size": given.batch_size} if given.batch_size else {}

    found = {}
    for name in given.tables:
        found[name] = measure(TABLES[name], given.folder, given.back, **options)
        print(name, *(f"{key} {x:.3f}" for key, x in found[name].items()), sep="  ", flush=True)
    figures = pd.DataFrame(found).T
    shown = pd.concat([figures, figures[["strictly", "with bounds"]].mean().to_frame("mean").T])
    print(f"\n{shown.to_string(float_format='%.3f', na_rep='')}\n")
    missed = misses(figures)
    print(f"Missed: {'; '.join(missed)}." if missed else "All targets are met.")
    return bool(missed)


if __name__ == "__main__":
    raise SystemExit(main())
