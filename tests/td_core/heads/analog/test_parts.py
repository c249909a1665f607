"""The parts of the analog encoder and readout, against plain loops and known answers."""

import pytest
import torch

import td_core as td
from td_core.heads.analog import readout
from td_core.heads.analog.averages import moving_mean, profile
from td_core.heads.analog.context import read_context
from td_core.heads.analog.covariates import covariate_scores, effects
from td_core.heads.analog.lags import _errors, recent_levels, shifts_since
from td_core.heads.analog.related import Groups, Signal, leader, neighbours
from td_core.heads.analog.scaling import scaled

PAIR = Groups(torch.tensor([[0, 1]]), torch.arange(2), 1 - torch.eye(2)[None])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (3, 0), (2, 4), (30, 30)])
def test_a_moving_mean_equals_its_loop(before, after):
    x, weight = torch.randn(3, 17), (torch.rand(3, 17) < 0.6).float()
    for step, got in enumerate(moving_mean(x, weight, before, after).T):
        span = slice(max(0, step - before), step + after + 1)
        want = (x * weight)[:, span].sum(1) / weight[:, span].sum(1)
        torch.testing.assert_close(got, want.nan_to_num(), atol=1e-5, rtol=0)


def test_a_profile_leaves_out_each_steps_own_value():
    x = torch.tensor([[1.0, 10, 3, 20, 8]])
    found = profile(x, torch.ones_like(x), 2, 7)
    assert found[0].tolist() == pytest.approx([5.5, 20, 4.5, 10, 2, 15, 4], rel=0.025)


@pytest.mark.parametrize(("leads", "steps"), [(1, 1), (1, 5), (4, 1), (3, 7)])
def test_lags_and_sources_are_two_layouts_of_one_table(leads, steps):
    lags = torch.arange(steps + leads - 1, -1, -1.0).expand(leads, -1)
    want = steps + torch.arange(leads)[:, None] - torch.arange(steps)
    assert torch.equal(readout.by_source(lags, steps), want.float())
    table = torch.rand(leads, steps)
    assert torch.equal(readout.by_source(readout.by_lag(table), steps), table)
    torch.testing.assert_close(readout.by_lag(table).sum(1), table.sum(1))


def test_a_lag_is_judged_by_its_errors_and_shifted_by_the_change_since():
    x, usable = torch.randn(1, 20), torch.ones(1, 20)
    usable[0, 18] = 0
    plain = _errors(x, usable, 4, 1)[0]
    shifts = shifts_since(recent_levels(x, (1, 4)), 25)
    for lag in range(1, 12):
        pairs = [t for t in range(16, 20) if usable[0, t] and usable[0, t - lag]]
        error = sum(abs(x[0, t] - x[0, t - lag]) for t in pairs) / len(pairs)
        torch.testing.assert_close(plain[0, -1 - lag], error)
        shift = x[0, 16:].mean() - x[0, 16 - lag : 20 - lag].mean()
        torch.testing.assert_close(shifts[0, 1, -1 - lag], shift)


def test_scaling_can_be_undone_and_cuts_back_only_wild_values():
    values = torch.rand(2, 50) + torch.tensor([[0.0], [-0.5]])
    z, scaling = scaled(values)
    torch.testing.assert_close(scaling.centre + scaling.scale * z, values)
    torch.testing.assert_close(scaling.linear(scaling.logarithmic(z)), z)
    values[:, 7] = 1e12
    assert (scaled(values)[1].scale < 2 * scaling.scale).all()


def test_a_curved_effect_is_found_and_a_useless_covariate_gets_none():
    x, seen = torch.randn(2, 1, 420), torch.ones(2, 400)
    truth = torch.stack([x[0, 0].abs(), torch.zeros(420)])
    views = (truth[:, :400] + 0.1 * torch.randn(2, 400))[:, None].expand(-1, 2, -1)
    curves = effects(views, seen, covariate_scores(x, 400), 0 * truth, (1,)).fits[:, 0, 1]
    assert (curves - truth + truth[:, :400].mean(1, keepdim=True))[:, 400:].abs().mean() < 0.04


def test_a_new_series_is_filled_in_from_its_neighbour():
    x, seen = torch.arange(60.0).sin() + torch.tensor([[0.0], [2]]), torch.ones(2, 60)
    seen[1, :55] = 0
    filled, present, _ = neighbours(x, seen, PAIR)
    torch.testing.assert_close(filled[1], x[1], atol=1e-4, rtol=0)
    assert torch.equal(present, seen.flip(0))


def test_a_leader_is_lined_up_with_its_follower_and_has_none_itself():
    news = torch.randn(205)
    x = torch.stack([news[5:], news[:-5]])
    signal = Signal.of(x, torch.ones_like(x), 1)
    found, sure = leader(signal.news, signal, PAIR.affinity[0] > 0, 205)
    assert sure[1] > 0.99 and sure[0] < 0.2
    torch.testing.assert_close(found[1, 200:], signal.level[0, -5:])


@pytest.mark.parametrize("seed", range(12))
def test_any_window_has_a_finite_context(seed):
    torch.manual_seed(seed)
    steps, seasons = int(torch.randint(1, 80, ())), [(), (2,), (7, 364), (24, 168)][seed % 4]
    values = torch.randn(8, steps) * 10.0 ** torch.randint(-25, 25, (8, 1))
    values[0], values[1], values[2], values[3] = torch.nan, 0, 3, values[3].relu()
    values[torch.rand(8, steps) < seed / 14] = torch.nan
    context = read_context(values, None, PAIR, seasons, 5)
    assert all(part.isfinite().all() for part in context if torch.is_tensor(part))


def test_leads_weighed_in_parts_equal_those_weighed_at_once(monkeypatch):
    model = td.load_builtin(td.Lattice((2,)), 50, 23, seasons=(7,), features={"known": ["x"]})
    values, covariates = torch.rand(1, 50, 2, 1), torch.rand(1, 73, 2, 1)
    whole = model(values, covariates=covariates)
    monkeypatch.setattr(readout, "_MOST_PAIRS", 250)
    torch.testing.assert_close(model(values, covariates=covariates), whole)
