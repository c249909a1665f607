"""Small gridded data, and tasks fitted on it."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray

from data_modules import ArraySource, SampleDataModule, SeriesDataModule
from tests.td_lightning.tasks.small import fitted, trainer

TINY = {
    "kind": "gru",
    "d_model": 4,
    "n_layers": 3,
    "plan": {"type": "cyclic", "bidirectional": False},
}
SMOOTH = {"kind": "s4_nd", "d_model": 4, "n_layers": 1, "d_state": 2, "bandlimit": 0.5}


def full(*values):
    """A case that only the full suite runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def sea(steps=48, rows=4, columns=6):
    """Six-hourly temperatures, from north to south and around the globe, with one cell of land."""
    coords = {
        "time": pd.date_range("2024-01-01", periods=steps, freq="6h"),
        "lat": ("lat", (75.1 - 100 * np.arange(rows) / rows).astype("f4"), {"units": "degrees_N"}),
        "lon": 360 * np.arange(columns) / columns,
    }
    noise = np.random.default_rng(0).normal(size=(steps, rows, columns))
    values = 20 + np.arange(steps)[:, None, None] % 4 + noise * (1 + np.arange(rows)[:, None])
    values[:, 0, 1] = np.nan
    return xarray.Dataset({"sst": (tuple(coords), values.astype("f4"), {"units": "degC"})}, coords)


def series(data, horizon=2, split=(0.5, 0.25, 0.25), batch_size=8, **source):
    return SeriesDataModule(ArraySource(data, **source), 4, horizon, split, batch_size=batch_size)


def flows(n=8, count=20):
    """Samples with no coordinates: a permeability, a pressure, and a soil of class 3 or 7."""
    k = np.random.default_rng(n).random((count, n, n)).astype("f4")
    dims = ("sample", "x", "y")
    return xarray.Dataset(
        {"k": (dims, k), "p": (dims, 1 + k, {"units": "Pa"}), "soil": (dims, 3 + 4 * (k > 0.5))}
    )


def samples(data, test=None, target="p", **options):
    def source(data):
        return ArraySource(data, "k", samples="sample", sample_targets=target)

    test = None if test is None else source(test)
    return SampleDataModule(source(data), test_source=test, **options)


def briefly(task, data):
    """``task``, after two steps."""
    torch.manual_seed(0)
    fitted(task, data, limit_train_batches=2, limit_val_batches=1)
    return task


def predicted(task, data):
    outputs = trainer().predict(task, data)
    joined = {key: torch.cat([output[key] for output in outputs]) for key in outputs[0]}
    return task.predictions_dataset(joined, data)
