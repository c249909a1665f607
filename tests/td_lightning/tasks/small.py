"""Tiny data modules and a plain trainer."""

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer

from data_modules import SampleDataModule, SeriesDataModule, TokenDataModule
from data_modules.sources.table import TableSource
from td_core.data import TensorSource
from td_core.lattice import Lattice
from td_lightning import CellRegressor, Classifier, Forecaster, Imputer, Segmenter

GRU = {
    "kind": "gru",
    "d_model": 8,
    "n_layers": 2,
    "plan": {"type": "cyclic", "bidirectional": False},
}
SHOPS = ["007", "$x^$", "NA"]
GRID = Lattice((3, 4), ("row", "class"), torch.arange(12).view(3, 4) != 5, labels={"row": SHOPS})


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    usual = {"accelerator": "cpu", "num_sanity_val_steps": 0, "max_epochs": 1}
    return Trainer(**dict.fromkeys(quiet, False) | usual | options)


def sales(days=70, shops=SHOPS):
    """A weekly pattern per shop, less three times the price, and more on holidays."""
    random = np.random.default_rng(0)
    frame = pd.MultiIndex.from_product(
        [shops, pd.date_range("2024-01-01", periods=days)], names=["shop", "date"]
    ).to_frame(index=False)
    frame["price"] = random.normal(size=len(frame))
    frame["holiday"] = random.choice(["no", "yes"], len(frame))
    frame["visits"] = random.normal(size=len(frame))
    level = 10 * (1 + frame["shop"].map(SHOPS.index)) + frame["date"].dt.day_of_week
    frame["units"] = level - 3 * frame["price"] + 4 * (frame["holiday"] == "yes")
    return frame


def series(frame=None, input_len=14, horizon=3, batch_size=8, split=(0.6, 0.2, 0.2), **columns):
    columns = {"axes": ["shop"], "time": "date", "targets": ["units"]} | columns
    source = TableSource(sales() if frame is None else frame, **columns)
    return SeriesDataModule(source, input_len, horizon, split, batch_size=batch_size)


def samples(targets_of, batch_size=16):
    x = torch.randn(121, 3, 4, 1, generator=torch.Generator().manual_seed(0))
    targets = None if targets_of is None else targets_of(x)
    return SampleDataModule(TensorSource(5 * x + 50, GRID), targets, batch_size=batch_size)


def tokens(batch_size=8, n_tokens=None):
    """Ids for three shops, a tenth of them missing: 35 training windows and 13 to test."""
    ids = torch.randint(-1, 9, (213, 3, 1), generator=torch.Generator().manual_seed(0))
    source = TensorSource(ids, Lattice((3,), ("shop",), time=True, labels={"shop": SHOPS}))
    return TokenDataModule(source, 4, [141, 21, 51], n_tokens, batch_size=batch_size)


DATA = {
    Forecaster: lambda size=8: series(sales().drop(range(3, 200, 5)), batch_size=size),
    Imputer: lambda size=8: series(input_len=8, horizon=0, batch_size=size),
    Classifier: lambda size=64: samples(lambda x: np.where(x[:, 0, 0, 0] > 0, "$a^$", "b"), size),
    Segmenter: lambda size=64: samples(lambda x: (x[..., 0] > 0).long(), size),
    CellRegressor: lambda size=64: samples(lambda x: x.where(x > -1, torch.nan), size),
}


def fitted(task, data, **options):
    """A trainer that has fitted ``task``."""
    fitting = trainer(**options)
    fitting.fit(task, data)
    return fitting


def scores(task, data):
    return trainer().test(task, data, verbose=False)[0]


def table(task, data):
    outputs = trainer().predict(task, data)
    joined = {key: torch.cat([output[key] for output in outputs]) for key in outputs[0]}
    return task.predictions_table(joined, data)
