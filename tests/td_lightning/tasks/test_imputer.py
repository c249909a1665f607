import numpy as np
import pandas as pd
import pytest
import torch

from td_lightning import Imputer
from tests.td_lightning.tasks.small import GRU, fitted, sales, scores, series, table


@pytest.mark.parametrize(("hide", "max_gap"), [(0.1, 1), (0.5, 6)])
def test_the_asked_share_is_hidden_by_window_whatever_the_batch(hide, max_gap):
    values = torch.randn(3, 20, 500, 1)
    batch = {"values": values, "start": torch.tensor([4, 9, 0]), "index": torch.tensor([0, 1, -1])}
    task = Imputer(GRU, hide=hide, max_gap=max_gap)
    posed = task.pose(batch)
    hidden = posed["values"].isnan()
    assert torch.equal(torch.where(hidden, posed["targets"], posed["values"]), values)
    assert torch.equal(hidden, ~posed["targets"].isnan()) and not hidden[2].any()
    assert hidden[:2].float().mean() == pytest.approx(hide, abs=0.015)
    assert hidden[:2, 0].float().mean() == pytest.approx(hide, abs=0.05)
    alone = task.pose({key: value[1:2] for key, value in batch.items()})
    assert torch.equal(alone["values"].isnan()[0], hidden[1])


def test_it_learns_from_other_cells_and_beats_both_baselines():
    frame = sales(200)
    common = np.random.default_rng(1).normal(size=200)
    frame["units"] = np.tile(common, 3)
    data = series(frame, input_len=10, horizon=0, batch_size=16)
    task = Imputer({"kind": "gru", "d_model": 16, "n_layers": 3}, max_gap=1, lr=0.02)
    fitted(task, data, max_epochs=12, limit_val_batches=0)
    got = scores(task, data)
    assert got["test/mse"] < 0.5 * min(got["test/interpolation/mse"], got["test/forward_fill/mse"])

    posed = task.eval().pose(data.batch("test", range(data.size("test"))))
    shown, hidden = (posed[key].transpose(0, 1).flatten(1).numpy() for key in ("values", "targets"))
    expected = np.nanmean(abs(pd.DataFrame(shown).ffill().to_numpy() - hidden))
    assert got["test/forward_fill/mae"] == pytest.approx(expected, rel=1e-5)


def test_the_table_has_each_step_once_with_observations_untouched():
    frame = sales()
    frame.loc[frame.index % 4 == 2, "units"] = np.nan
    task, data = Imputer(GRU), series(frame, input_len=8, horizon=0)
    task.build(data)
    got = table(task, data)
    assert list(got) == ["shop", "date", "units", "units_imputed"]
    both = frame.merge(got, on=["shop", "date"], validate="1:1")
    assert len(both) == len(frame) and both["units_y"].notna().all()
    assert both["units_imputed"].equals(both["units_x"].isna())
    seen = both[~both["units_imputed"]]
    np.testing.assert_array_equal(seen["units_y"], seen["units_x"].astype("float32"))


@pytest.mark.parametrize("input_len", [2, 5, 12])
def test_each_gap_is_filled_from_both_its_sides_and_every_row_is_written(input_len):
    days = pd.date_range("2024-01-01", periods=100)
    line = 10 + 2.0 * np.arange(100)
    units = line.copy()
    units[[*range(2), *range(12, 24), *range(30, 55), *range(56, 60), *range(97, 100)]] = np.nan
    frame = pd.DataFrame({"shop": "a", "date": days, "units": units})
    task, data = Imputer(GRU), series(frame, input_len, horizon=0)
    task.build(data)
    filled = table(task, data)
    assert list(filled["date"]) == list(days)
    assert list(filled["units_imputed"]) == list(np.isnan(units))
    np.testing.assert_allclose(filled["units"], line.clip(line[2], line[96]), atol=0.1)
