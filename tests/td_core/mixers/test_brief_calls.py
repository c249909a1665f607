"""The short cuts that make one step of a stream cheap."""

import copy

import pytest
import torch
from torch.nn.utils import prune

import td_core as td
from td_core.mixers import TCNMixer
from td_core.mixers.s4_kernel import SSMKernel

LATTICE = td.Lattice((2, 3), time=True)
SIZES = {"d_model": 4, "n_layers": "auto", "lattice": LATTICE, "d_state": 4}
KINDS = [td.S4, td.S4D, td.S4ND]


def stream(model, x):
    state, ys = None, []
    for x_t in x.unbind(1):
        y, state = model.step(x_t, state)
        ys.append(y)
    return torch.stack(ys, 1)


def assert_streams_as_the_reference(model, x):
    with td.use_backend("reference"):
        expected = copy.deepcopy(model).double()(x.double()).float()
    with torch.no_grad():
        torch.testing.assert_close(stream(model, x), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_follows_a_change_to_any_weight(kind):
    model, x = kind(**SIZES), torch.randn(1, 2, 2, 3, 4)
    with torch.inference_mode():
        stream(model, x)
    assert_streams_as_the_reference(model, x)
    for name, _ in next(m for m in model.modules() if type(m) is SSMKernel).named_parameters():
        for kernel in model.modules():
            if type(kernel) is SSMKernel:
                getattr(kernel, name).data += 0.3  # This leaves the tensor's version as it was.
        assert_streams_as_the_reference(model, x)
    for kernel in model.modules():
        if type(kernel) is SSMKernel:
            kernel.step_scale = 0.5
    assert_streams_as_the_reference(model, x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_discretises_once_unless_it_needs_gradients(kind, monkeypatch):
    model, x = kind(**SIZES), torch.randn(1, 3, 2, 3, 4, requires_grad=True)
    with torch.no_grad():
        _, state = model.step(x[:, 1], model.step(x[:, 0])[1])
        with monkeypatch.context() as patch:
            patch.delattr(SSMKernel, "_system")
            model.step(x[:, 2], state)
    leaves = [x, *model.parameters()]
    grads = [torch.autograd.grad(y.square().sum(), leaves) for y in (stream(model, x), model(x))]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel_size", [2, 3])
def test_tcn_by_products_equals_torchs_convolutions(kernel_size, monkeypatch):
    mixer, x = TCNMixer(5, kernel_size, 3), torch.randn(2, 11, 5, requires_grad=True)

    def results():
        first, state = mixer.advance(x[:, :4], None)
        rest, state = mixer.advance(x[:, 4:], state)
        y = torch.cat([first, rest], 1)
        return y, state, torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])

    assert mixer._is_few(x)
    by_products = results()
    monkeypatch.setattr("td_core.mixers.conv.MOST_FOR_PRODUCTS", 0)
    torch.testing.assert_close(by_products, results())


@pytest.mark.full
@pytest.mark.parametrize("kind", [td.S4D, td.TCN, td.Transformer])
@torch.no_grad()
def test_a_small_prediction_still_compiles_in_one_graph(kind):
    model, x = kind(4, 1, mlp_ratio=1), torch.randn(2, 5, 4)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def test_a_pruned_tcn_still_runs_its_hooks():
    mixer, x = TCNMixer(3, 2, 1), torch.randn(2, 4, 3)
    prune.identity(mixer.convs[0], "weight")
    before = mixer(x)
    mixer.convs[0].weight_orig.data *= 2
    assert not torch.allclose(mixer(x), before)
