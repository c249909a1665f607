"""``fully_shard`` frees a parameter by resizing its storage, so no kernel may forbid that."""

import copy

import pytest
import torch
from torch import distributed

import td_core as td
from td_core.ops.cpu import kernels
from tests.td_core.ops.backbones import BACKBONES

LATTICE = td.Lattice((2, 3), time=True)


def pinned(name):
    """The tensors whose storage cannot be resized after both passes."""
    model, x = BACKBONES[name](LATTICE, 4), torch.randn(1, 3, 2, 3, 4, requires_grad=True)
    with td.use_backend("numba"):
        y = model(x)
        y.square().sum().backward()
    tensors = {"x": x, "y": y, **dict(model.named_parameters())}
    return [name for name, t in tensors.items() if not t.untyped_storage().resizable()]


@pytest.mark.parametrize("name", BACKBONES)
def test_every_storage_can_still_be_resized(name):
    assert not pinned(name)


def test_a_plain_numpy_view_would_be_noticed(monkeypatch):
    def viewing(x, convert=kernels._as_arrays):
        return x.detach().numpy() if torch.is_tensor(x) else convert(x)

    monkeypatch.setattr(kernels, "_as_arrays", viewing)
    assert any(name.endswith(".D") for name in pinned("mamba"))


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*returned a view tensor")
@pytest.mark.parametrize("name", ["mamba", "mamba_nd", "mamba3", "memory-rls", "lstm", "s4d"])
def test_two_passes_under_fully_shard(name, mesh):
    from torch.distributed.fsdp import fully_shard

    plain, x = BACKBONES[name](LATTICE, 4), torch.randn(1, 3, 2, 3, 4)
    sharded = copy.deepcopy(plain)
    for module in (*sharded.stack.branches, sharded):
        fully_shard(module, mesh=mesh)
    for model in (plain, sharded) * 2:
        with td.use_backend("numba"):
            model(x).square().sum().backward()
    got = [parameter.grad.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(got, [parameter.grad for parameter in plain.parameters()])
