import math

import pytest
from torch import nn

from td_lightning.training.optim.optimiser import Optimisation


class Slow(nn.Linear):
    def optimizer_settings(self):
        return {"weight": {"weight_decay": 0.0, "max_lr": 1e-3}}


@pytest.mark.parametrize(("lr", "capped"), [(0.1, 1e-3), (1e-4, 1e-4)])
def test_each_parameter_gets_its_own_settings(lr, capped):
    model, optimisation = nn.Sequential(nn.Linear(2, 2), Slow(2, 2)), Optimisation(lr, 0.3, None)
    optimiser = optimisation.optimiser(model)
    optimisation.apply(optimiser, 0.5)
    groups = {p: (g["lr"], g["weight_decay"]) for g in optimiser.param_groups for p in g["params"]}
    assert [groups[p] for p in model.parameters()] == [
        (lr / 2, 0.3),
        (lr / 2, 0),
        (capped / 2, 0),
        (lr / 2, 0),
    ]


def test_the_rate_warms_up_and_then_decays():
    factors = [Optimisation(1, 0, None).factor(step, 100) for step in range(100)]
    assert factors[:6] == [0.2, 0.4, 0.6, 0.8, 1, 1]
    assert factors[5:] == sorted(factors[5:], reverse=True) and 0 < factors[-1] < 1e-3
    assert Optimisation(1, 0, 0).factor(0, 1) == 1


@pytest.mark.parametrize("total", [-1, math.inf])
def test_a_run_with_no_end_decays_without_reaching_zero(total):
    factor = Optimisation(1, 0, None).factor
    assert [factor(step, total) for step in (99, 199, 799)] == [0.5, 1, 0.5]


@pytest.mark.parametrize("arguments", [(0, 0, 0), (math.nan, 0, 0), (1, -1, 0), (1, 0, -1)])
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        Optimisation(*arguments)
