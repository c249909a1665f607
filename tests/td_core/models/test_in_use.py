"""Backbones among the things that users do with any module: devices, adapters, their own parts."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import td_core as td
from tests.td_core.models.family import factory

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
VALID = [[1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize("member", ["transformer-axial_scan-skip", "s4-cafa-zero", "s4_nd"])
@pytest.mark.parametrize("assign", [False, True])
def test_built_on_another_device_and_then_loaded(member, assign):
    def build():
        lattice = td.Lattice((3, 2), valid=VALID, time=True).sliced(dim0=[2, 1, 0])
        model = factory(member)(lattice, 4)
        return model, model.receptive_field((1, 1, 1))

    (real, field), x = build(), torch.randn(2, 3, 3, 2, 4)
    with torch.device("meta"):
        model, its_field = build()
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(real.state_dict(), assign=assign)
    assert torch.equal(model(x), real(x)) and torch.equal(its_field, field)


def test_an_argument_cannot_be_changed_afterwards():
    model = td.S4ND(4, 1, dim=1, d_state=2)
    with pytest.raises(AttributeError, match="replace"):
        model.step_scale = 0.5
    finer, x = dataclasses.replace(model, step_scale=0.5), torch.randn(1, 5, 4)
    finer.load_state_dict(model.state_dict())
    assert not torch.allclose(finer(x), model(x))
    with pytest.raises(AttributeError, match="replace"):
        td.AxialScan(4, 1, mixer="gru").mixer = td.mixers.LSTMMixer


def test_numpy_numbers_build_and_save(tmp_path):
    model = td.S4D(np.int64(4), layers=np.int64(1), d_state=np.int32(2), dropout=np.float32(0.5))
    td.save(model, tmp_path / "m.pt")
    assert td.load(tmp_path / "m.pt").dropout == 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.GRU(4, checkpoint="no"), "checkpoint must be"),
        (lambda: td.GRU(4, dim=1, time="no"), "time must be"),
        (lambda: td.GRU(4, nd_method=partial(td.flatten, absent="skip")), "absent= to the model"),
        (lambda: td.AxialKernel(4, dim=1, share_mixer=True), "needs a mixer"),
    ],
)
def test_an_argument_that_would_mislead_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_method_is_told_the_models_absent_mode():
    def method(mixer, plan, lattice, d_model, absent="skip"):
        return td.axial_scan(mixer, plan, lattice, d_model, absent=absent)

    assert not td.GRU(4, 1, nd_method=method).stack.branches[0].skip


def test_a_plan_with_no_type_keeps_the_models_own():
    spec = {"kind": "mamba_nd", "d_model": 4, "dim": 2, "plan": {"bidirectional": ["dim0"]}}
    assert str(td.build({"model": spec}).plan) == "dim0+ dim0- dim1+ dim0+"


@td.register("mixer", "test_no_width")
class NoWidth(nn.Module):
    causal = True

    def forward(self, x):
        return x.cumsum(1)


@td.register("mixer", "test_default_width")
def default_width(d_model=64, bias=True):
    return nn.Linear(d_model, d_model, bias)


@pytest.mark.parametrize(
    "mixer", [NoWidth, "test_no_width", default_width, partial(default_width, bias=False)]
)
def test_a_mixer_need_not_require_d_model(mixer, tmp_path):
    model, x = td.AxialScan(4, 2, dim=1, mixer=mixer), torch.randn(2, 3, 4)
    td.save(model, tmp_path / "m.pt")
    assert torch.equal(td.load(tmp_path / "m.pt")(x), model(x))


def test_a_state_from_another_shape_is_refused():
    model = td.GRU(4, 1, dim=2, time=True)
    _, state = model.step(torch.zeros(1, 2, 3, 4))
    with pytest.raises(ValueError, match="3 x 2 cells"):
        model.step(torch.zeros(1, 3, 2, 4), state)


@pytest.mark.parametrize("name", ["Mamba", "Mamba2", "Mamba3", "Attention", "CrossAttention"])
def test_a_hook_on_the_first_projection_takes_effect(name):
    mixer, x = getattr(td.mixers, f"{name}Mixer")(4), torch.randn(2, 3, 4)
    options = {"context": torch.randn(2, 5, 4)} if name == "CrossAttention" else {}
    linear = mixer.qkv if "Attention" in name else mixer.in_proj
    with linear.register_forward_hook(lambda module, inputs, y: 2 * y):
        hooked = mixer(x, **options)
    linear.weight.data *= 2
    torch.testing.assert_close(hooked, mixer(x, **options))


class Views(nn.Module):
    causal = True

    def forward(self, x):
        return x.view(-1, x.shape[-1]).view(x.shape)


def test_a_mixer_may_view_its_lines_in_a_batch_of_one():
    model = td.AxialScan(4, dim=2, time=True, mixer=Views, plan=["time", "dim0", "dim1"])
    for steps in (1, 2):
        assert model(torch.randn(1, steps, 3, 2, 4)).isfinite().all()
