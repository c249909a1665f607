import pytest
import torch

from data_modules import SeriesDataModule, TableSource
from data_modules.baselines.naive import Baselines
from tests.data_modules.support import assert_same, joined, source_of


def latest(values, step, fallback):
    """The last observation at or before ``step``, by a plain walk through all of them."""
    found = fallback
    for row in values[: max(step + 1, 0)]:
        found = torch.where(row.isnan(), found, row)
    return found


@pytest.mark.parametrize("season", [1, 3, 20])
def test_baselines_equal_a_plain_walk_for_origins_in_any_order(monkeypatch, season):
    monkeypatch.setattr("data_modules.utils.CHUNK_VALUES", 24)
    values = torch.randn(50, 4, 3).masked_fill(torch.rand(50, 4, 3) < 0.6, torch.nan)
    values[5:, 0], values[:30, 1], values[:, 2] = torch.nan, torch.nan, torch.nan
    fallback = torch.randn(4, 2)
    baselines = Baselines(source_of(values), season, fallback)
    for origins in (torch.randperm(50)[:24] + 1).split(3):
        got = baselines(origins, 5)
        for i, origin in enumerate(origins.tolist()):
            for key, lags in ("last_value", [-1] * 5), ("seasonal", [*range(-season, 0)] * 5):
                want = [latest(values[..., :2], origin + lag, fallback) for lag in lags[:5]]
                assert_same(got[key][i], torch.stack(want))


def test_flights_baselines_equal_the_reference_scores():
    axes = ["origin", "carrier", "dest"]
    source = TableSource("example://flights", axes, "date", ["flights"], missing_rows="zero")
    data = SeriesDataModule(source, 28, 7)
    test = joined(data.test_dataloader())
    assert data.windows("test") == len(test["index"]) == 67
    for key, scores in ("last_value", (0.9665, 0.3622)), ("seasonal", (0.5117, 0.2175)):
        error = (test[key] - test["targets"]).double()
        assert (error.square().mean(), error.abs().mean()) == pytest.approx(scores, abs=5e-5)
