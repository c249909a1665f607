"""A step on a GPU must not wait for it. The meta device stands in: it has no values to read."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import td_core as td
from td_core.compose import indices, lines
from td_core.ops.dispatch.backends import OPS
from tests.td_core.ops.backbones import BACKBONES, RAGGED
from tests.td_core.ops.cuda import cases
from tests.td_core.ops.cuda.cases import depth_calls


class NoListsAsIndices(TorchFunctionMode):
    """A list becomes a tensor, and one made for the meta device shows no copy."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            assert not any(isinstance(i, list) for i in index), "a list is copied from the host"
        return function(*args, **(kwargs or {}))


class NoHostTensors(TorchDispatchMode):
    """Refuses an op that has tensors on both sides. A kernel takes a single number as it is."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        copies = op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        devices = {t.device.type for t in tensors if t.ndim or copies}
        assert len(devices) < 2, f"{op} copies from the host"
        return result


@contextmanager
def no_traffic():
    makers = [(torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor")]
    with NoListsAsIndices(), NoHostTensors(), ExitStack() as patches:
        for owner, name in makers:
            refusal = AssertionError(f"{name} copies from the host")
            patches.enter_context(mock.patch.object(owner, name, side_effect=refusal))
        yield


def on_meta(model):
    """The model with its indices moved too, as they are to any real device."""
    with mock.patch.object(indices, "_placed", torch.Tensor.to):
        return model.to("meta")


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


@pytest.mark.parametrize("name", BACKBONES)
def test_both_passes_of_a_backbone(name, monkeypatch):
    monkeypatch.setattr(lines, "FREE_SLOTS", 0)
    model = on_meta(BACKBONES[name](RAGGED.with_time(), 4))
    x, mask = meta(2, 2, *RAGGED.shape, 4), meta(2, 2, *RAGGED.shape, dtype=torch.bool)
    with no_traffic():
        model(x, mask).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.full
@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("lattice", [td.Lattice((3, 3)), RAGGED], ids=["dense", "sparse"])
def test_no_mask_long_lines_and_stepping(name, lattice):
    model = on_meta(BACKBONES[name](lattice.with_time(), 4))
    x = meta(2, 5 if name in ("lstm", "gru") else 300, 3, 3, 4)  # Meta runs those step by step.
    with no_traffic():
        model(x).sum().backward()
        assert model.step(x[:, 0], model.prefill(x[:, :5])[1])[0].is_meta


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("causal_conv", (2, 7, 19, 4)),
        ("gated_norm", (2, 7, 2, 19)),
        ("norm_rotate", (2, 7, 2, 11, 4, 3)),
        ("selective_scan", (2, 300, 19, 5)),
        ("ssd", (2, 300, 4, 19, 1, 5)),
        ("long_conv", (2, 7, 19, 1)),
        ("rotary", (2, 7, 2, 6)),
        ("diagonal_response", (2, 7, 3, 5)),
        ("mamba1_inner", (2, 300, 19, 4, 2, 5, 3)),
        ("mamba2_inner", (2, 300, 4, 3, 1, 5, 4, 1)),
        ("mamba3_inner", (2, 300, 4, 3, 1, 7, 3, 2)),
        ("add_norm", (11, 19)),
        ("depth_window", (11, 3, 19, 5, 20)),
    ],
)
def test_the_triton_launchers(name, sizes, monkeypatch):
    pytest.importorskip("triton")
    launches = []
    cases.replace_launch(monkeypatch, lambda *args, **_: launches.append(args))
    passes = cases.passes_of(name, sizes, device="meta")
    with no_traffic():
        passes()
    assert launches and all(t.is_meta for t in tree_leaves(launches) if torch.is_tensor(t))


def test_the_depth_memory_past_its_kernels_limits():
    calls = depth_calls(11, 3, 19, 5, terms=2, device="meta")
    with no_traffic():
        results = [getattr(OPS["depth_window"].module("torch"), f)(*args) for f, args in calls]
    assert all(t.is_meta for t in tree_leaves(results))


@pytest.mark.parametrize(
    "traffic",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.new_tensor([1, 2]),
        lambda x: x[..., [0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: torch.ones(()).to(x.device),
    ],
)
def test_each_kind_of_traffic_is_noticed(traffic):
    refusal = pytest.raises((AssertionError, RuntimeError), match=r"from the host|meta|data-")
    with no_traffic(), refusal:
        traffic(meta(3))
