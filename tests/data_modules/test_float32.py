"""Changes that are too small for float32."""

import warnings

import numpy as np
import pytest
import torch
import xarray as xr

from data_modules import ArraySource, SampleDataModule, SeriesDataModule
from tests.data_modules.support import Waves, source_of

RISES = np.random.default_rng(0).integers(5, 15, (100, 2)).cumsum(0)
METERS = RISES + np.array([0, 3_000_000_000])


def meters(values, time=None):
    coords = {"meter": ["small", "large"]} | ({} if time is None else {"time": time})
    return ArraySource(xr.DataArray(values, coords, ("time", "meter"), "kwh"))


def with_gaps_and_a_reset():
    values = METERS.astype(float)
    values[::2], values[91:, 1] = np.nan, 1
    return values


@pytest.mark.parametrize("chunk", [8, 2**21])
@pytest.mark.parametrize(
    "source",
    [
        lambda: meters(METERS),
        lambda: meters(METERS.astype("u4")),
        lambda: meters(METERS * 1e-9),
        lambda: meters(METERS, np.arange(100)[::-1]),
    ],
)
def test_the_series_is_named(monkeypatch, source, chunk):
    monkeypatch.setattr("data_modules.utils.CHUNK_VALUES", chunk)
    with pytest.warns(UserWarning, match=r"'kwh' in 1 cell.*'large'.*too small for float32"):
        assert len(SeriesDataModule(source(), 3, 1).info.notes) == 1


def test_gaps_and_one_large_change_hide_nothing():
    with pytest.warns(UserWarning, match="'large'"):
        SeriesDataModule(meters(with_gaps_and_a_reset()), 3, 1).setup()


def test_any_source_and_the_targets_of_samples_are_checked():
    own = Waves(100)
    own.values += 1e9
    with pytest.warns(UserWarning, match="'value' in 2 cell"):
        SeriesDataModule(own, 3, 1).setup()
    with pytest.warns(UserWarning, match="'target' in 1 cell"):
        data = SampleDataModule(source_of(torch.rand(100, 2, 1)), METERS.astype(float))
        assert "float32" in data.info.notes[0]


@pytest.mark.parametrize(
    "values",
    [
        RISES * 1_000_003 + 3_000_000_000,
        288 + np.sin(np.arange(200).reshape(100, 2) / 30),
        np.where(RISES % 2, 0.1 + 0.2, 0.3),
        np.full((100, 2), 3e9 + 1),
    ],
)
def test_ordinary_data_gets_no_warning(values):
    with warnings.catch_warnings(action="error"):
        assert not SeriesDataModule(meters(values), 3, 1).info.notes
