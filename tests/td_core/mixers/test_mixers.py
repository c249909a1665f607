from functools import partial

import pytest
import torch

import td_core as td
from td_core import mixers

WITH_STATE = [
    getattr(mixers, f"{n}Mixer") for n in ("Mamba", "Mamba2", "Mamba3", "S4", "S4D", "S5")
]
MAKERS = {kind.__name__: lambda d, n, kind=kind: kind(d, d_state=n) for kind in WITH_STATE} | {
    "grouped Mamba2": lambda d, n: mixers.Mamba2Mixer(d, n, 1, 4, ngroups=2),
    "grouped Mamba3": lambda d, n: mixers.Mamba3Mixer(d, n, 4, 2, 2, rope_fraction=1),
    "LSTM": lambda d, n: mixers.LSTMMixer(d),
    "GRU": lambda d, n: mixers.GRUMixer(d),
    "TCN": lambda d, n: mixers.TCNMixer(d),
    "attention": lambda d, n: mixers.AttentionMixer(d),
}


@pytest.mark.parametrize(("d_model", "d_state", "length"), [(1, 1, 2), (7, 5, 101), (12, 13, 3)])
@pytest.mark.parametrize("name", MAKERS)
@torch.no_grad()
def test_any_size_runs_and_streams(name, d_model, d_state, length):
    mixer = MAKERS[name](d_model, d_state)
    forward = partial(mixer, causal=True) if name == "attention" else mixer
    x = torch.randn(3, length + 1, d_model)
    with td.use_backend("reference"):
        want = forward(x)
    close = partial(torch.testing.assert_close, atol=2e-5 * want.abs().max().item(), rtol=0)
    close(forward(x), want)
    close(forward(x[:, :1]), want[:, :1])
    history, state = mixer.prefill(x[:, :-2])
    close(history, want[:, :-2])
    for t in (-2, -1):
        y, state = mixer.step(x[:, t], state)
        close(y, want[:, t])


def test_attention_sees_relative_positions_and_ignores_absent_keys():
    mixer, x = mixers.AttentionMixer(8), torch.randn(2, 4, 8)
    shifted = torch.cat([torch.full((2, 3, 8), torch.nan), x], 1)
    torch.testing.assert_close(mixer(shifted, mask=shifted[..., 0].isfinite())[:, 3:], mixer(x))
    assert not torch.allclose(mixer(x.flip(1)).flip(1), mixer(x), atol=1e-3)


def test_cross_attention_equals_torchs():
    mixer, theirs = (
        mixers.CrossAttentionMixer(6, 3),
        torch.nn.MultiheadAttention(6, 3, batch_first=True),
    )
    theirs.in_proj_weight, theirs.out_proj = mixer.qkv.weight, mixer.out_proj
    x, context = torch.randn(2, 3, 6), torch.randn(2, 5, 6)
    present = torch.tensor([[1, 1, 0, 1, 0], [0, 0, 0, 0, 1]]).bool()
    dirty = torch.where(present[..., None], context, torch.nan)
    want, _ = theirs(x, context, context, key_padding_mask=~present)
    torch.testing.assert_close(mixer(x, context=dirty, context_mask=present), want)


def test_the_tcn_sees_exactly_its_reach():
    mixer, x = (
        mixers.TCNMixer(3, kernel_size=3, levels=2),
        torch.randn(1, 12, 3, requires_grad=True),
    )
    (grad,) = torch.autograd.grad(mixer(x)[0, 9].sum(), x)
    assert mixer.reach == 6
    assert grad[0].any(-1).nonzero()[:, 0].tolist() == list(range(3, 10))


def test_the_set_mixer_ignores_order_and_absent_positions():
    mixer, x, order = mixers.SetMixer(8), torch.randn(2, 5, 8), [3, 0, 4, 1, 2]
    torch.testing.assert_close(mixer(x[:, order]), mixer(x)[:, order])
    padded = torch.cat([torch.full((2, 3, 8), torch.nan), x], 1)
    torch.testing.assert_close(mixer(padded, mask=padded[..., 0].isfinite())[:, 3:], mixer(x))
    assert not torch.allclose(mixer(x[:, :4]), mixer(x)[:, :4], atol=1e-4)


def test_a_causal_set_mixer_reads_earlier_positions_only():
    mixer, x = mixers.SetMixer(8), torch.randn(2, 5, 8)
    prefixes = torch.stack([mixer(x[:, : t + 1])[:, -1] for t in range(5)], 1)
    torch.testing.assert_close(mixer(x, causal=True), prefixes)
