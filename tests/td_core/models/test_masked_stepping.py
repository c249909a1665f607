"""With any mask, ``prefill`` and ``step`` answer as the full pass does."""

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import td_core as td
from tests.td_core.models.family import MODELS, factory

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
LATTICE = td.Lattice((2, 2), ("a", "b"), [[1, 0], [1, 1]], time=True)
STEPS = 7


class RunningMax(nn.Module):
    """Its first state is not zeros."""

    causal = True

    def forward(self, x):
        return x.cummax(1).values

    def step(self, x_t, state):
        top = x_t if state is None else torch.maximum(state, x_t)
        return top, top


class PrefillingMax(RunningMax):
    def prefill(self, x):
        return self(x), x.amax(1)


def gappy():
    """One sample is left-padded, one starts late in a cell, and step 4 has nothing at all."""
    mask = torch.rand(3, STEPS, 2, 2, generator=torch.Generator().manual_seed(0)) < 0.7
    mask[0, :2], mask[1, :5, 0, 0], mask[:, 4] = False, False, False
    return mask


def assert_streams(model, mask, unmasked=()):
    """The steps in ``unmasked`` are whole, and are given no mask."""
    model = model.double().eval()
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    mask[:, unmasked] = True
    x = torch.where(mask[..., None], torch.randn(*mask.shape, 4).double(), torch.nan)
    want = model(x, mask)
    for start in (0, 1, 4):
        state = None
        if start:
            whole = set(range(start)) <= set(unmasked)
            history, state = model.prefill(x[:, :start], None if whole else mask[:, :start])
            torch.testing.assert_close(history, want[:, :start], atol=1e-9, rtol=0)
        for t in range(start, STEPS):
            y, state = model.step(x[:, t], state, None if t in unmasked else mask[:, t])
            torch.testing.assert_close(y, want[:, t], atol=1e-9, rtol=0)
            state = load(save(state))


@pytest.mark.parametrize(
    "member",
    [f"{name}-axial_scan-{absent}" for name in MODELS for absent in ("zero", "skip")]
    + ["gru-flatten-skip", "s4d-axial_attention-skip", "gru-cafa-zero", "s4_nd", "folded"],
)
@torch.no_grad()
def test_masked_steps_equal_the_masked_pass(member):
    assert_streams(factory(member)(LATTICE, 4), gappy())


@pytest.mark.parametrize("absent", ["zero", "skip"])
@pytest.mark.parametrize("mixer", [RunningMax, PrefillingMax, "attention", "lstm"])
@pytest.mark.parametrize("unmasked", [(), (0, 5), (3, 6)])
@torch.no_grad()
def test_calls_with_and_without_a_mask_may_alternate(mixer, absent, unmasked):
    model = td.AxialScan(4, 4, dim=2, time=True, mixer=mixer, absent=absent, memory={"window": 2})
    assert_streams(model, gappy(), unmasked)


@pytest.mark.parametrize("kind", [td.LSTM, td.Mamba, td.Transformer])
def test_a_left_padded_sample_continues_as_it_would_alone(kind):
    model, x = kind(4, 2, absent="skip").double(), torch.randn(2, 6, 4).double().requires_grad_()
    _, state = model.prefill(x[:, :5], torch.arange(5) >= torch.tensor([[0], [3]]))
    got, want = model.step(x[:, 5], state)[0][1], model(x[1:, 3:])[0, -1]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*[torch.autograd.grad(y.square().sum(), x) for y in (got, want)])


class Remembering(RunningMax):
    def step(self, x_t, state):
        past = x_t[:, None] if state is None else torch.cat([state, x_t[:, None]], 1)
        return past.amax(1), past


class MaskedForwardOnly(RunningMax):
    takes_mask = True


@pytest.mark.parametrize(
    ("mixer", "message"), [(Remembering, "fixed size"), (MaskedForwardOnly, "mask= and skip=")]
)
def test_a_mixer_that_cannot_follow_a_mask_says_why(mixer, message):
    model = td.AxialScan(4, 1, mixer=mixer, absent="skip")
    with pytest.raises(ValueError, match=message):
        model.prefill(torch.randn(2, 3, 4), torch.ones(2, 3, dtype=torch.bool))


def test_a_steps_mask_has_no_time_axis():
    with pytest.raises(ValueError, match=r"mask must be booleans of shape \(2,\)"):
        td.GRU(4, 1).step(torch.randn(2, 4), None, torch.ones(2, 1, dtype=torch.bool))
