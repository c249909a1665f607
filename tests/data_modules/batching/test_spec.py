"""The default window and split, batches at any origin, ridge, and a source as it once was."""

import re

import pandas as pd
import pytest
import torch
import yaml

from data_modules import SeriesDataModule, TableSource
from data_modules.batching.spec import DataSpec
from data_modules.sources.as_of import AsOf
from tests.data_modules.support import assert_same, source_of, steps

ROLES = {"targets": ("y",), "past": ("rain",), "known": ("price",)}


@pytest.mark.parametrize(
    ("n", "season", "horizon", "input_len", "ends"),
    [
        (365, 7, 14, 28, (255, 292)),
        (10_000, 24, 96, 192, (7000, 8000)),
        (84, 12, 12, 12, (55, 67)),
        (48, 12, 12, 12, (36, 48)),
        (20, 12, 12, 4, (20, 20)),
        (100, 1, 0, 10, (70, 80)),
    ],
)
def test_the_window_and_the_split_follow_the_data(n, season, horizon, input_len, ends):
    data = SeriesDataModule(source_of(steps(n)), horizon=horizon, season=season)
    data.setup("fit")
    assert (data.input_len, data.bounds["val"]) == (input_len, ends)
    data.align_to(data.signature(), DataSpec(input_len=3))
    assert data.input_len == 3


@pytest.mark.parametrize("season", [1, 7, 52])
@pytest.mark.parametrize("horizon", [1, 5, 30])
def test_any_series_longer_than_its_horizon_trains_and_a_refusal_says_what_does(season, horizon):
    for n in range(horizon + 1, 200, 11):
        source = source_of(steps(n))
        SeriesDataModule(source, horizon=horizon, season=season).setup("fit")
        with pytest.raises(ValueError, match="too short") as refusal:
            SeriesDataModule(source, n, horizon, (0.9, 0.05, 0.05), season).setup("fit")
        advice = re.search(r"Set (input_len: \d+) and (split: \[.*\])", str(refusal.value))
        settings = yaml.safe_load("\n".join(advice.groups()))
        SeriesDataModule(source, horizon=horizon, season=season, **settings).setup("fit")


def test_a_batch_at_chosen_origins_is_the_test_batch_and_is_blank_outside_the_data():
    data = SeriesDataModule(source_of(torch.randn(40, 5, 3), **ROLES), 4, 2)
    data.align_to(data.signature(), DataSpec(history=True, block_cells=3))
    got, expected = data.at_origins([32, 35], 2), data.batch("test", [0, 3])
    assert_same(got, {key: expected[key] for key in got})
    assert_same(data.at_origins([32], 2, 1)["values"], data.items("test", [7])["values"])
    outside = data.at_origins([1, 39], 3)
    assert outside["values"][0, :, 0, 0].isnan().tolist() == [True, True, True, False]
    assert outside["targets"][1, :, 0, 0].isnan().tolist() == [False, True, True]


def test_ridge_learns_a_linear_rule_in_any_units_and_from_training_steps_alone():
    wave = torch.sin(torch.arange(300.0)[:, None] * 0.7 + torch.arange(3.0))
    values = ((5 + wave) * torch.tensor([1e-6, 1, 1e6]))[..., None]
    data = SeriesDataModule(source_of(values), 8, 3)
    batch = data.batch("test", range(20))
    torch.testing.assert_close(data.ridge()(batch["values"]), batch["targets"], rtol=1e-3, atol=0)
    other = SeriesDataModule(source_of(torch.cat([values[:210], torch.randn(90, 3, 1)])), 8, 3)
    assert other.ridge().matrix.equal(data.ridge().matrix)
    assert data.like(split=(0, 0, 1)).ridge() is None


def test_ridge_shrinks_where_there_is_nothing_to_learn():
    assert (
        SeriesDataModule(source_of(torch.randn(90, 20, 1)), 30, 2).ridge().matrix.abs().max() < 0.05
    )


@pytest.mark.parametrize("missing_rows", ["unobserved", "zero"])
def test_before_an_origin_a_source_is_the_table_cut_there(missing_rows):
    rows = [("b", t, t + 1, "sun" if t < 6 else "hail", 2.0 * t, "old") for t in range(9)]
    rows += [("a", t, 1, "fog", 0.0, "new") for t in range(6, 9)]
    frame = pd.DataFrame(rows, columns=["k", "t", "y", "sky", "price", "kind"])
    roles = {"known_covariates": "price", "static_covariates": "kind", "missing_rows": missing_rows}
    whole, cut = (
        TableSource(f, "k", "t", "y", "sky", **roles) for f in (frame, frame[frame.t < 6])
    )
    before = AsOf(whole, 6)
    assert before.lattice == cut.lattice and len(before) == 6
    assert (before.info.categories, before.info.static) == (cut.info.categories, cut.info.static)
    assert_same(before[:], cut[:])
    ahead = before.ahead(4)[:, 0]
    assert_same(ahead[:, 2], torch.tensor([12.0, 14, 16, 16]))
    assert ahead[:, :2].isnan().all()
