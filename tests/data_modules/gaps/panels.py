"""Daily tables of a few items."""

import numpy as np
import pandas as pd

COLUMNS = {"axes": ["item"], "time": "date", "targets": ["units"]}


def panel(rates, days=200, seed=0):
    """Poisson sales from 2024 on, of the items s0, s1 and so on."""
    labels = [[f"s{i}" for i in range(len(rates))], pd.date_range("2024-01-01", periods=days)]
    frame = pd.MultiIndex.from_product(labels, names=["item", "date"]).to_frame(index=False)
    return frame.assign(units=np.random.default_rng(seed).poisson(np.repeat(rates, days)) * 1.0)


def transactions(frame, seed=0):
    """A row for each unit that was sold, at some time of its day."""
    rows = frame.loc[frame.index.repeat(frame["units"])].assign(units=1.0)
    seconds = np.random.default_rng(seed).integers(8 * 3600, 20 * 3600, len(rows))
    return rows.assign(date=rows["date"] + pd.to_timedelta(seconds, "s")).reset_index(drop=True)
