"""Off the CPU, a sparse lattice's lines share one padded batch. The meta device stands in."""

import pytest
import torch
from torch import nn

import td_core as td
from td_core.compose import lines
from tests.td_core.models.family import MODELS, factory
from tests.td_core.ops.backbones import RAGGED


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(lines, "FREE_SLOTS", 0)


def calls(model, x):
    """The shape of each batch that a mixer is given."""
    seen = []
    for branch in model.stack.branches:
        hook = branch.mixer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
        with hook:
            branch(x)
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_one_call_per_layer_where_a_cpu_makes_more(name):
    model, x = factory(f"{name}-axial_scan-skip")(RAGGED, 4), torch.ones(2, RAGGED.n_valid, 4)
    assert len(calls(model, x)) > model.n_layers
    assert len(calls(model.to("meta"), x.to("meta"))) == model.n_layers


@pytest.mark.parametrize("name", MODELS)
def test_one_batch_gives_the_same_outputs_and_gradients(name, monkeypatch):
    model = factory(f"{name}-axial_scan-skip")(RAGGED, 4).double()
    x, grad = torch.randn(2, 2, RAGGED.n_valid, 4, dtype=torch.float64)
    leaves, masks = [x.requires_grad_(), *model.parameters()], (None, torch.rand(x.shape[:2]) < 0.7)

    def results():
        ys = [model(x, mask) for mask in masks]
        return [(y, torch.autograd.grad(y, leaves, grad)) for y in ys]

    want = results()
    monkeypatch.setattr(lines.LinesByDevice, "choose", lambda self, x: self.padded)
    assert len(calls(model, x)) == model.n_layers
    torch.testing.assert_close(results(), want)


def along_rows(lengths, mixer):
    """A model that sweeps lines of these lengths, and an input of one sample, on meta."""
    cells = torch.tensor([(row, i) for row, length in enumerate(lengths) for i in range(length)])
    lattice = td.Lattice.from_coords(cells)
    model = td.AxialScan(4, lattice=lattice, mixer=mixer, plan=["dim1"], absent="skip")
    return model.to("meta"), torch.empty(1, lattice.n_valid, 4, device="meta")


def test_a_mixer_that_declares_nothing_still_sees_no_padding():
    assert calls(*along_rows([9, 2, 2], nn.Identity())) == [(1, 9, 4), (2, 2, 4)]


def test_padding_that_would_multiply_a_large_input_is_not_added():
    model, x = along_rows([200, 1, 1, 1], td.mixers.S4DMixer)
    assert len(calls(model, x)) == 1 and len(calls(model, x.expand(10_000, -1, -1))) == 2
    model, x = along_rows([200, 200, 1, 1], td.mixers.S4DMixer)
    assert len(calls(model, x.expand(100_000, -1, -1))) == 1


def test_no_index_is_built_for_padding_that_no_input_could_use():
    model, _ = along_rows([3000] + [1] * 3000, td.mixers.S4DMixer)
    assert sum(index.numel() for index in model.buffers()) < 10 * model.lattice.n_valid
