import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import td_core as td
from tests.td_core.models.family import MODELS, factory

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
LATTICE = td.Lattice((2, 2), ("a", "b"), [[1, 0], [1, 1]], time=True)


class RunningSum(nn.Module):
    causal = True

    def forward(self, x):
        return x.cumsum(1)


class SteppingSum(RunningSum):
    def step(self, x_t, state):
        total = x_t if state is None else state + x_t
        return total, total


@pytest.mark.parametrize("member", [f"{name}-axial_scan-skip" for name in MODELS] + ["s4_nd"])
@torch.no_grad()
def test_state_is_plain_tensors_that_a_step_leaves_alone(member):
    model, x = factory(member, memory=td.DepthMemory(window=3))(LATTICE, 4), torch.randn(2, 9, 3, 4)
    _, state = model.prefill(x[:, :8])
    stored = save(state)
    y, after = model.step(x[:, 8], state)
    torch.testing.assert_close(y, model(x)[:, 8], atol=1e-4, rtol=1e-4)
    assert save(state) == stored
    assert torch.equal(model.step(x[:, 8], load(stored))[0], y)
    if "transformer" not in member:
        assert {k: v.shape for k, v in after.items()} == {k: v.shape for k, v in state.items()}


def test_a_users_mixer_needs_step_alone():
    model, x = td.AxialScan(4, 4, LATTICE, mixer=SteppingSum), torch.randn(2, 4, 2, 2, 4)
    history, state = model.prefill(x[:, :3])
    torch.testing.assert_close(history, model(x)[:, :3])
    torch.testing.assert_close(model.step(x[:, 3], state)[0], model(x)[:, 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.GRU(4, 2, LATTICE.with_time(False)), "no time axis"),
        (lambda: td.GRU(4, 3, LATTICE, plan=["time+", "a+", "time-"]), "Layer 2 .* reverse"),
        (
            lambda: td.AxialScan(4, 2, LATTICE, mixer=RunningSum, plan=["a", "time"]),
            "Layer 1 .*RunningSum",
        ),
        (lambda: td.S4ND(4, 1, LATTICE, bidirectional=["time"]), "Layer 0 .* both ways"),
    ],
)
def test_a_model_that_cannot_step_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make().step(torch.zeros(1, 2, 2, 4))


def test_another_batchs_or_models_state_is_refused():
    model, x = td.S4D(4, 4, LATTICE), torch.zeros(2, 3, 4)
    with pytest.raises(ValueError, match="batch of 2"):
        model.step(x, model.step(x[:1])[1])
    with pytest.raises(ValueError, match="another model"):
        model.step(x, td.S4D(4, 2, LATTICE).step(x)[1])
