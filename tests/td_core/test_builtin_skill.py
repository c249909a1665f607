"""What the built-in forecaster gets right with no fit, on series whose future is known."""

import math

import pytest
import torch

import td_core as td

BAND = (0.1, 0.5, 0.9)


def forecast(values, horizon, seasons=(), known=None, **options):
    """From ``(steps, series)`` values and any covariate, ``(horizon, series, ...)``."""
    features = {"known": ["x"] * (known is not None), **options.pop("features", {})}
    lattice, steps = td.Lattice(values.shape[1:]), len(values)
    model = td.load_builtin(lattice, steps, horizon, seasons=seasons, features=features, **options)
    with torch.no_grad():
        covariates = None if known is None else known[None, ..., None]
        return model(values[None, ..., None], covariates=covariates)[0, :, :, 0]


def error(found, truth):
    return float((found - truth).abs().mean())


def steps(count):
    return torch.arange(float(count))[:, None]


def test_the_mean_of_bursty_sales_is_their_rate():
    sizes = torch.empty(400, 64).geometric_(0.2)
    sales = (torch.rand(400, 64) < 0.1) * sizes
    mean = forecast(sales, 14, (7, 364), mean=True)[..., 1].mean()
    assert float(mean) == pytest.approx(float(sales.mean()), rel=0.05)


def test_a_flagged_closure_has_no_sales_and_the_next_day_has():
    closed = torch.isin(steps(1110) % 365, torch.tensor([7, 14, 198])).float()
    sales = torch.poisson(100 * (1 - closed))
    found = forecast(sales[:1098], 12, (7, 364), closed)[:, 0]
    assert (found[[4, 11]] < 15).all() and (found[[3, 5]] > 93).all()


def test_intervals_hold_on_a_trend_with_a_random_walk():
    t = steps(84)
    y = 1000 + 3 * t + 5 * torch.randn(84, 64).cumsum(0) + 20 * torch.sin(t * math.pi / 6)
    low, _, high = forecast(y[:72], 12, (12,), quantiles=BAND).unbind(-1)
    assert 0.72 <= ((low <= y[72:]) & (y[72:] <= high)).float().mean() <= 0.88


@pytest.mark.parametrize("values", [[5.0], [5.0, 5.0, 5.0], [0.0, 0.0], [4.0, 6.0]])
def test_a_very_short_series_has_an_interval(values):
    low, median, high = forecast(torch.tensor(values)[:, None], 3, quantiles=BAND).unbind(-1)
    assert (high - low > 0.01 * max(values[0], 1)).all() and error(median, values[-1]) < 1.5


def test_a_line_from_near_zero_stays_straight():
    line = 5 + 2 * steps(72)
    assert (forecast(line[:60], 12, (12,)) / line[60:] - 1).abs().max() < 0.02


@pytest.mark.parametrize("wild", [1e3, 1e5, 1e12])
@pytest.mark.parametrize("ago", [2, 30])
def test_one_wild_value_does_no_damage(wild, ago):
    sales = torch.poisson(20 + 10.0 * (steps(300) % 7 == 5))
    clean = forecast(sales, 7, (7, 364))
    sales[-ago] = wild
    assert error(forecast(sales, 7, (7, 364)), clean) < 1.5


def test_a_closed_weekend_is_no_fall_in_level():
    hour = steps(24 * 35)
    calls = 500 * torch.sin((hour % 24 - 7) * math.pi / 13).relu() * (hour // 24 % 7 < 5)
    found = forecast(torch.poisson(calls[: 24 * 28]), 24 * 7, (24, 168))
    assert error(found, calls[24 * 28 :]) < 0.04 * calls.mean()


def test_seasons_that_do_not_nest_are_both_followed():
    y = torch.randn(5, 4).repeat(70, 1)[:340] + torch.randn(34, 4).repeat(10, 1)
    assert error(forecast((y + 0.1 * torch.randn_like(y))[:320], 20, (5, 34)), y[320:]) < 0.25


def test_a_season_that_is_not_there_does_no_harm():
    y = 0.3 * torch.randn(424, 32).cumsum(0) + torch.randn(424, 32)
    without, declared = (error(forecast(y[:400], 24, s), y[400:]) for s in ((), (24, 168)))
    assert declared < 1.04 * without


def test_a_curved_effect_is_followed_and_a_useless_covariate_ignored():
    warmth = torch.randn(314, 16)
    load = 20 + 3 * warmth.abs()
    found = forecast((load + 0.3 * torch.randn_like(load))[:300], 14, (7,), warmth)
    assert error(found, load[300:]) < 0.35
    y = 20 + torch.randn(300, 16)
    assert error(forecast(y, 14, (7,), warmth), forecast(y, 14, (7,))) < 0.08


def test_a_new_series_borrows_its_neighbours_season():
    usual = (1 + 0.4 * torch.sin(steps(60) * math.pi / 6)) * torch.linspace(50, 100, 8)
    y = (usual * (1 + 0.03 * torch.randn_like(usual)))[:48]
    y[:45, 0] = torch.nan
    together, alone = (
        error(forecast(y, 12, (12,), features={"block_cells": cells})[:, 0], usual[48:, 0])
        for cells in (8, 1)
    )
    assert together < 0.4 * alone


def test_a_leading_series_informs_the_rest():
    news = torch.randn(307)
    y = 20 + torch.stack([news[4:], news[:-4], news[1:-3]], 1) + 0.1 * torch.randn(303, 3)
    assert error(forecast(y[:300], 3)[:, 1:], y[300:, 1:]) < 0.4


def test_a_longer_forecast_is_one_pass_that_keeps_its_level_and_spread():
    sales, lattice = torch.poisson(torch.full((1, 300, 16, 1), 0.4)), td.Lattice((16,))
    options = {"seasons": (7, 364), "quantiles": BAND, "mean": True}
    short, long = (td.load_builtin(lattice, 300, horizon, **options) for horizon in (8, 56))
    with torch.no_grad():
        rolled = short.rollout(sales, 56)
        torch.testing.assert_close(rolled, long(sales))
        torch.testing.assert_close(rolled[:, :8], short(sales), atol=1e-4, rtol=0)
    assert 0.32 < rolled[:, -7:, ..., 3].mean() < 0.5 and rolled[:, -7:, ..., 2].mean() > 0.9


def test_past_the_longest_pass_intervals_do_not_start_narrow_again(monkeypatch):
    monkeypatch.setattr("td_core.heads.series_readouts.LONGEST_PASS", 32)
    model = td.load_builtin(td.Lattice((4,)), 200, 7, quantiles=BAND)
    with torch.no_grad():
        rolled = model.rollout(torch.randn(1, 200, 4, 1).cumsum(1), 80)
    width = rolled[0, ..., 2] - rolled[0, ..., 0]
    assert (width[32:] >= width[16:32].mean(0) - 1e-4).all()
