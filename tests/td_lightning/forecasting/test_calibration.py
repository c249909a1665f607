import pytest
import torch

from td_lightning.forecasting.calibration import fit_calibration, mean_factor
from td_lightning.outputs.console import score_report

LEVELS, Z = (0.1, 0.5, 0.9), torch.tensor([-1.2816, 0, 1.2816])


def calibrated(errors, horizon, quantiles=Z):
    """The calibration of forecasts of 100 with a spread of 1, each in units of its own."""
    unit = 10 ** torch.linspace(-3, 3, len(errors))[:, None]
    forecasts = unit[..., None] * (100 + quantiles).expand(*errors.shape, 3)
    origins = torch.arange(len(errors)) % 50
    return fit_calibration(forecasts, unit * (100 + errors), origins, LEVELS, horizon)


def test_a_random_walk_gets_the_root_of_the_lead_also_past_what_was_measured():
    walk = torch.randn(20_000, 8).cumsum(1)
    walk[::3, 4:] = torch.nan
    calibration = calibrated(walk, 4)
    factors = torch.tensor(
        [row for first in range(0, 24, 4) for row in calibration.factors(first, 4)]
    )
    root = torch.arange(1, 25).sqrt()
    torch.testing.assert_close(factors[:, ::2], torch.stack([root, root], 1), rtol=0.06, atol=0)


def test_each_side_has_its_own_factor_and_steady_errors_do_not_grow():
    noise = torch.randn(20_000, 4)
    calibration = calibrated(torch.where(noise > 0, 2 * noise, noise / 2), 2)
    assert all(row == pytest.approx((0.5, 1, 2), rel=0.05) for row in calibration.stretch)
    assert calibration.growth < 0.02


def test_a_mean_of_rare_counts_that_runs_low_is_lifted_in_any_units():
    counts, origins = torch.poisson(torch.full((30_000, 4), 0.3)), torch.arange(30_000) % 200
    counts[::3, 2:] = torch.nan
    means, medians = torch.full_like(counts, 0.25), torch.zeros_like(counts)
    factor = mean_factor(means, medians, counts, origins)
    assert factor == pytest.approx(0.3 / 0.25, abs=0.02)
    in_other_units = (1000 * x + 5 for x in (means, medians, counts))
    assert mean_factor(*in_other_units, origins) == pytest.approx(factor, abs=1e-3)


def test_one_days_rush_or_a_smooth_series_surprise_is_no_bias():
    zeros, origins = torch.zeros(10_000, 1), torch.arange(10_000) % 10
    rush = torch.where(origins[:, None] == 3, 11.0, 1.0)  # It doubles the sum.
    assert 1 < mean_factor(zeros + 1, zeros, rush, origins) < 1.05
    assert 1 < mean_factor(zeros + 100.1, zeros + 100, zeros + 103, origins) < 1.02
    assert mean_factor(zeros, zeros, zeros, origins) == 1
    assert mean_factor(zeros + 1, zeros, zeros * torch.nan, origins) == 1


def test_with_few_values_the_leads_are_pooled_and_with_too_few_nothing_changes():
    assert len(set(calibrated(3 * torch.randn(20, 4), 4).stretch)) == 1
    assert calibrated(3 * torch.randn(2, 4), 4).stretch == ((1, 1, 1),) * 4


def test_quantiles_on_the_floor_do_not_make_the_others_narrower():
    quantiles, errors = Z.repeat(20_000, 1, 1), torch.randn(20_000, 1)
    quantiles[::2, :, 0] = -100
    assert calibrated(errors, 1, quantiles).stretch[0] == pytest.approx((1, 1, 1), rel=0.05)


def test_a_report_says_which_baseline_wins_and_is_silent_if_none_does():
    scores = {"test/mase": 0.9, "test/mse": 4.0, "test/bias": 0.1, "test/ridge/bias": -0.2}
    scores |= {"test/last_value/mase": 1.5, "test/ridge/mase": 0.95}
    assert "beats" not in score_report(scores)
    report = score_report(scores | {"test/ridge/mse": 3.5})
    assert report.endswith("\n\nThe ridge baseline beats the model on MSE (3.5000 against 4).")
