"""The averages behind the built-in forecaster's guesses, against plain loops."""

import pytest
import torch

from td_core.heads.seasonal import filters


def gappy(steps=23, series=3):
    generator = torch.Generator().manual_seed(0)
    seen = (torch.rand(steps, series, generator=generator) < 0.7).double()
    seen[:5, 0] = 0
    return torch.randn(steps, series, generator=generator).double(), seen


@pytest.mark.parametrize("period", [1, 4])
def test_fading_means_equal_a_loop_over_the_earlier_observations(period):
    (x, seen), rates = gappy(), (1, 0.3, 0.01)
    for rate, means in zip(rates, filters.fading_means(x, seen, rates, period), strict=True):
        for step, series in torch.cartesian_prod(*map(torch.arange, x.shape)).tolist():
            earlier = slice(step % period, step, period)
            mean = 0.0
            for count, value in enumerate(x[earlier, series][seen[earlier, series] > 0], 1):
                mean += max(rate, 1 / count) * (float(value) - mean)
            assert float(means[step, series]) == pytest.approx(mean, abs=1e-12)


def test_a_mean_around_a_step_keeps_its_width_at_the_ends_of_a_series():
    x = torch.arange(10.0)[:, None]
    seen = ((x >= 2) & (x <= 8)).float()
    assert filters.mean_around(x, seen, 3)[:, 0].tolist() == [3, 3, 3, 3, 4, 5, 6, 7, 7, 7]


def test_a_regression_finds_a_real_effect_and_drops_a_chance_one():
    generator = torch.Generator().manual_seed(0)
    columns, noise = (torch.randn(200, 500, n, generator=generator) for n in (3, 1))
    seen = torch.ones(200, 500)
    real, strong = filters.regress(2 * columns[..., 1] + noise[..., 0], columns, seen)
    chance, weak = filters.regress(noise[..., 0], columns, seen)
    torch.testing.assert_close(real.mean(0), torch.tensor([0.0, 2, 0]), atol=0.1, rtol=0)
    assert (chance == 0).all(1).float().mean() > 0.5 and weak.max() < strong.min()
