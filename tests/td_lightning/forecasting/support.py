"""A small table of counts, and a forecaster that fits it in a few steps."""

import numpy as np
import pandas as pd

from td_lightning import TableForecaster

COLUMNS = {"axes": ["store", "item"], "time": "date", "targets": ["units"]}
KEYS = ["store", "item", "date"]
QUICK = {
    "backbone": {
        "kind": "gru",
        "d_model": 8,
        "n_layers": 3,
        "plan": {"type": "cyclic", "bidirectional": False},
    },
    "trainer": {"max_epochs": 2, "accelerator": "cpu"},
    "batch_size": 32,
    "progress": False,
}


def sales(days=80):
    """Two stores and three items, of which the first is sold only now and then."""
    random = np.random.default_rng(0)
    labels = [[7, 12], ["jam", "rye", "tea"], pd.date_range("2024-01-01", periods=days)]
    frame = pd.MultiIndex.from_product(labels, names=KEYS).to_frame(index=False)
    rate = frame["item"].map({"jam": 0.3, "rye": 4, "tea": 20}) * (
        1 + frame["date"].dt.day_of_week / 4
    )
    return frame.assign(
        units=random.poisson(rate).astype(float),
        price=random.normal(size=len(frame)),
        visits=random.normal(size=len(frame)),
        weather=random.choice(["rain", "sun"], len(frame)),
    )


def forecaster(**options):
    return TableForecaster(**COLUMNS | {"horizon": 4} | QUICK | options)
