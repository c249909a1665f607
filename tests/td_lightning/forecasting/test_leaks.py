"""No edit to the rows from an origin on moves its forecast, but for known covariates' values."""

import numpy as np
import pandas as pd
import pytest

from td_lightning import TableForecaster
from tests.data_modules.gaps.panels import COLUMNS, panel, transactions

ORIGIN = pd.Timestamp("2024-04-16")  # two weeks before the end
KNOWN = {"known_covariates": ["price", "holiday"], "covariates": ["visits"]}
KINDS = {
    "all rows": (lambda x: x, KNOWN),
    "rows with a sale": (lambda x: x[x["units"] > 0], KNOWN),
    "declared zeros": (lambda x: x[x["units"] > 0], KNOWN | {"missing_rows": "zero"}),
    "gaps": (lambda x: x[(x["visits"] > -0.5) | (x["item"] == "s0")], KNOWN),
    "transactions": (transactions, {"step": "day", "duplicates": "sum"}),
}


def table(random):
    """With a launch, a series that has ended, prices that change once, and a shared holiday."""
    frame = panel([25, *random.choice([0.3, 1, 4], 6)], 120, random.integers(100))
    frame["price"] = frame["item"].str[1].astype(int) + 1.0 + (frame["date"] > "2024-02-10")
    frame["holiday"] = np.where(frame["date"].dt.day % 9 == 0, "holiday", None)
    frame.loc[100, "units"] = 999  # a mark, which the edits outgrow
    frame["visits"] = random.normal(size=len(frame))
    early, late = frame["date"] < "2024-03", frame["date"] >= "2024-03"
    return frame[~(early & (frame["item"] == "s1") | late & (frame["item"] == "s2"))]


def edited(frame, random):
    """s0 keeps its rows, which give the holidays and the table's end."""
    later = frame[frame["date"] >= ORIGIN]
    free = later["item"] != "s0"
    gone = free & (random.random(len(later)) < random.choice([0.3, 0.9, 1]))
    revived = later[~free].assign(item="s2", price=4.0)
    later = pd.concat([later[~gone], revived, later[~free].assign(item="new")], ignore_index=True)
    values = random.choice(
        [[0, 1], [-5, 1e4, 3], [np.nan, 2, -999]][random.integers(3)], len(later)
    )
    later["units"] = np.where(later["item"] == "s0", 500, values)
    later["visits"] = random.choice([np.nan, 1e6], len(later))
    return pd.concat([frame[frame["date"] < ORIGIN], later], ignore_index=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 12))]
)
def test_edits_and_deletions_from_an_origin_on_leave_its_forecast(kind, seed):
    random, (rows_of, options) = np.random.default_rng([seed, len(kind)]), KINDS[kind]
    settings = {"horizon": 14, "weights": "builtin", "quantiles": [0.1], "totals": [[]]}
    forecaster = TableForecaster(**COLUMNS | settings | options, progress=False)
    frame = rows_of(table(random))
    other = edited(frame, random)
    if kind == "rows with a sale":  # Zeros among them would get the whole table refused.
        other = rows_of(other.fillna({"units": 2}))
    first, second = (forecaster.backtest(each, origins=1).forecasts for each in (frame, other))
    assert set(first["origin"]) == {ORIGIN} and first["item"].nunique() >= 6
    assert not first["units_actual"].equals(second["units_actual"])
    both = (each.drop(columns="units_actual") for each in (first, second))
    pd.testing.assert_frame_equal(*both, check_exact=True)
