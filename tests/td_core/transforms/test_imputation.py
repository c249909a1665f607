import numpy as np
import pandas as pd
import torch

from td_core.transforms.imputation import last_observed, neighbours
from tests.td_core.pipeline.whole import gappy


def test_fills_equal_those_of_pandas():
    x = gappy(1, 9, 40)
    x[..., 0] = torch.nan
    x[0, :4, 1] = x[0, 5:, 2] = torch.nan
    frame = pd.DataFrame(x[0].numpy())
    np.testing.assert_array_equal(last_observed(x, x == x)[0][0], frame.ffill().fillna(0))
    line = frame.interpolate(limit_direction="both").fillna(0)
    np.testing.assert_allclose(neighbours(x, x == x).line()[0], line, atol=1e-6)
