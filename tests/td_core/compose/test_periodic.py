"""Axes that wrap around."""

from functools import partial

import pytest
import torch

import td_core as td
from td_core.ops.long_conv.ring import ring_conv

NAMES = ("lat", "lon")
EXACT = {
    "s4": partial(td.S4, d_state=4),
    "s4d": partial(td.S4D, d_state=4),
    "s4nd": partial(td.S4ND, d_state=4),
    "s4nd one way": partial(td.S4ND, d_state=4, bidirectional=False),
    "tcn": partial(td.TCN, levels=3),
    "transformer": td.Transformer,
    "cafa": partial(td.Transformer, nd_method=td.cafa),
}
WARMED_UP = {
    "gru": td.GRU,
    "lstm": td.LSTM,
    "s5": partial(td.S5, d_state=4),
    **{f"mamba{v}": partial(td.Mamba, version=v, d_state=8) for v in (1, 2, 3)},
}


def built(make, lattice, noise=0.0, **options):
    torch.manual_seed(0)
    model = make(8, options.pop("n_layers", 4), lattice, **options).double()
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    return model


def roll_error(model):
    """How far rolling the input is from rolling the output, as a share of what the layers add."""
    x = torch.randn(2, *model.lattice.shape, 8, dtype=torch.float64)
    with torch.no_grad(), td.use_backend("torch"):
        y = model(x)
        return float((model(x.roll(5, 2)).roll(-5, 2) - y).norm() / (y - x).norm())


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("size", [7, 12])
def test_rolling_the_input_rolls_the_output(name, size):
    ring, line = (td.Lattice((3, size), NAMES, periodic=p) for p in ("lon", ()))
    assert roll_error(built(EXACT[name], ring, 0.1)) < 1e-12
    assert roll_error(built(EXACT[name], line, 0.1)) > 1e-3


@pytest.mark.parametrize("name", WARMED_UP)
def test_a_recurrence_warms_up_for_a_lap(name):
    ring, line = (td.Lattice((2, 64), NAMES, periodic=p) for p in ("lon", ()))
    assert roll_error(built(WARMED_UP[name], ring)) < 0.02
    assert roll_error(built(WARMED_UP[name], line)) > 0.02


@pytest.mark.parametrize("absent", ["zero", "skip"])
@pytest.mark.parametrize("name", ["s4d", "tcn", "transformer"])
def test_holes_and_masks_roll_with_the_input(name, absent):
    torch.manual_seed(1)
    valid, mask = torch.rand(3, 9) > 0.3, torch.rand(2, 3, 9) > 0.2
    x = torch.randn(2, 3, 9, 8, dtype=torch.float64)
    first, second = (
        built(EXACT[name], td.Lattice((3, 9), NAMES, v, periodic="lon"), 0.1, absent=absent)
        for v in (valid, valid.roll(4, 1))
    )
    torch.testing.assert_close(second(x.roll(4, 2)), first(x).roll(4, 2))
    torch.testing.assert_close(second(x.roll(4, 2), mask.roll(4, 2)), first(x, mask).roll(4, 2))


@pytest.mark.parametrize("absent", ["zero", "skip"])
@pytest.mark.parametrize("step", ["lon+", "lon-"])
@pytest.mark.parametrize("make", [td.GRU, partial(td.TCN, levels=1)], ids=["gru", "tcn"])
def test_the_receptive_field_is_the_jacobians(make, step, absent):
    valid = torch.tensor([[1, 0, 1, 1, 1, 1, 0, 1], [1, 1, 1, 0, 0, 1, 1, 1]]).bool()
    lattice = td.Lattice((2, 8), NAMES, valid, periodic="lon")
    model = built(make, lattice, 0.1, n_layers=1, plan=[step], absent=absent)
    x = torch.randn(1, 2, 8, 8, dtype=torch.float64, requires_grad=True)
    y = model(x)
    for cell in lattice.coords.tolist():
        (grad,) = torch.autograd.grad(y[0][tuple(cell)].square().sum(), x, retain_graph=True)
        assert torch.equal(model.receptive_field(cell), grad[0].abs().amax(-1) > 0)
    assert model.receptive_field((1, 0))[1, 7] == (step == "lon+" or make is td.GRU)


@pytest.mark.parametrize("taps", [5, 9])
def test_the_ring_convolution_is_the_plain_sum(taps):
    x, kernel = torch.randn(2, 5, 3), torch.randn(3, taps)
    lags = range(5 - taps, 5)
    expected = sum(kernel[:, i] * x.roll(lag, 1) for i, lag in enumerate(lags))
    torch.testing.assert_close(ring_conv(x, kernel), expected)


def test_a_lattice_keeps_its_periodic_axes_until_they_are_cut(tmp_path):
    globe = td.Lattice((2, 4), NAMES, periodic=["lon"])
    assert globe != td.Lattice((2, 4), NAMES) and "lon=4 periodic" in repr(globe)
    assert globe.with_time().periodic == globe.sliced(lat=0, lon=slice(None)).periodic == ("lon",)
    assert globe.sliced(lon=slice(3)).periodic == ()
    assert "periodic" not in td.Lattice((2, 4)).to_dict()
    model, x = td.GRU(8, 4, globe), torch.randn(1, 2, 4, 8)
    td.save(model, tmp_path / "m.safetensors")
    loaded = td.load(tmp_path / "m.safetensors")
    assert loaded.lattice == globe and torch.equal(loaded(x), model(x))


def test_what_cannot_wrap_is_refused():
    globe = td.Lattice((2, 4), NAMES, periodic=["lon"])
    with pytest.raises(ValueError, match="periodic axis"):
        td.Lattice((2,), time=True, periodic=["time"])
    with pytest.raises(ValueError, match="cannot wrap around 'lon'"):
        td.GRU(8, 4, globe, nd_method=td.flatten)
    patches = {"kind": "patch", "size": {"lon": 3}}
    with pytest.raises(ValueError, match="must divide the 4 cells"):
        td.build({"model": {"kind": "gru", "lattice": globe}, "encoder": patches})
