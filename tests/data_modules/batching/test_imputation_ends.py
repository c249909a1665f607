import pandas as pd
import pytest
import torch

from data_modules.batching.imputation_ends import window_ends


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_the_ends_lie_on_the_line_through_the_whole_series(chunk, monkeypatch):
    monkeypatch.setattr("data_modules.utils.CHUNK_VALUES", 20 * chunk)
    values = torch.randn(40, 20, 1).where(torch.rand(40, 20, 1) < 0.1, torch.nan)
    starts = torch.tensor([0, 3, 17, 34])
    ends = window_ends(lambda a, b: values[a:b], 40, starts, 6)[..., 0]
    frame = pd.DataFrame(values[..., 0].numpy())
    for side, (way, steps) in enumerate([("forward", starts), ("backward", starts + 5)]):
        expected = torch.tensor(frame.interpolate(limit_direction=way).to_numpy())[steps]
        torch.testing.assert_close(ends[:, side], expected, equal_nan=True)
