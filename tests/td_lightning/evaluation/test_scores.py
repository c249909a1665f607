import pytest
import torch
from torch.testing import assert_close

from td_lightning.evaluation.accumulator import Accumulator
from td_lightning.evaluation.scores import Ratio, pinball
from td_lightning.tasks.losses import Loss


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("mae", [0.25, 2.0]),
        ("mse", [0.0625, 4.0]),
        (None, [0.15, 1.9]),
        ({"delta": 4}, [0.25**2 / 8, 0.5]),
        ({"kind": "mae", "scale": "shared"}, [0.25 / 5, 14 / 5]),
    ],
)
def test_losses_and_their_gradients_ignore_unobserved_targets(spec, expected):
    prediction = torch.tensor([[[0.25], [-14.0]], [[torch.inf], [3.0]]], requires_grad=True)
    targets = torch.tensor([[[0.0], [0.0]], [[torch.nan], [torch.nan]]])
    losses = Loss(spec)(prediction, targets, torch.tensor([[1.0], [7.0]]))
    assert_close(losses.flatten(), torch.tensor([*expected, 0, 0]))
    losses.sum().backward()
    assert prediction.grad[0].all() and not prediction.grad[1].any()


@pytest.mark.parametrize("level", [0.1, 0.75])
def test_the_pinball_loss_is_least_at_the_quantile(level):
    targets = torch.arange(101.0)
    losses = pinball(targets.view(-1, 1, 1), targets[None], [level]).mean(1)
    assert losses.argmin() == 100 * level


@pytest.mark.parametrize(
    ("spec", "quantiles", "message"),
    [
        ("mea", False, "Did you mean"),
        ("mse", True, "uses pinball"),
        ("pinball", False, "uses pinball"),
        ({"kind": "mae", "delta": 1}, False, "huber loss alone"),
        ({"delta": 0}, False, "positive"),
    ],
)
def test_a_loss_option_with_no_effect_is_refused(spec, quantiles, message):
    with pytest.raises(ValueError, match=message):
        Loss(spec, [0.5] * quantiles)


def test_means_weigh_batches_by_their_observed_targets():
    tally = Accumulator({}, torch.device("cpu"))
    for x in (torch.tensor([1.0, 2, torch.nan]), torch.tensor([6.0])):
        tally.add({"mean": x, "root": Ratio(x, x / 4, root=True)}, x, torch.arange(len(x)))
    assert tally.finish(lambda x: x) == {"mean": 3, "root": 2} and tally.items == 4
