"""The ``mamba_ssm`` backends, against a stand-in that keeps that package's documented contract."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from td_core.ops.dispatch import backends as dispatch
from td_core.ops.dispatch.backends import OPS
from tests.td_core.ops.cuda.cases import check, inputs_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
SIZES = {"selective_scan": (3, 7, 5, 3), "ssd": (5, 70, 4, 3, 2, 5), "gated_norm": (3, 7, 2, 5)}


def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    assert all(t.dtype == u.dtype and t.stride(-1) == 1 for t in (u, delta, B, C, z))
    assert A.dtype == D.dtype == torch.float32 and delta_softplus
    x, delta, B, C, z = (t.mT.float() for t in (u, delta, B, C, z))
    return OPS["selective_scan"].reference(x, delta, A, B, C, D, z).mT.to(u.dtype)


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size):
    assert len(x) * -(-x.shape[1] // chunk_size) <= OPS["ssd"].module("mamba_ssm").MOST_CHUNKS
    return OPS["ssd"].reference(x, dt * A, dt, dt, B, C, torch.zeros_like(A))


def rmsnorm_fn(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    assert bias is None and not norm_before_gate
    groups = (x.float() * F.silu(z.float())).unflatten(-1, (-1, group_size))
    return (F.rms_norm(groups, [group_size], eps=eps).flatten(-2) * weight).to(x.dtype)


@pytest.fixture
def fresh(monkeypatch):
    """Nothing that was learnt about the package, before or during the test, outlives it."""
    ours = [f"td_core.ops.{name}.mamba_ssm_backend" for name in SIZES]

    def forget():
        dispatch._import_failure.cache_clear()
        for name in ours:
            sys.modules.pop(name, None)

    for name in SIZES:
        monkeypatch.setattr(OPS[name], "_faults", {})
    forget()
    yield
    forget()


@pytest.fixture
def stand_in(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", ModuleType("mamba_ssm"))
    for path, function in [
        ("selective_scan_interface", selective_scan_fn),
        ("triton.ssd_combined", mamba_chunk_scan_combined),
        ("triton.layernorm_gated", rmsnorm_fn),
    ]:
        module = SimpleNamespace(**{function.__name__: function}, __spec__=None)
        monkeypatch.setitem(sys.modules, f"mamba_ssm.ops.{path}", module)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_and_gradients(name, dtype, stand_in):
    check(name, inputs_of(name, SIZES[name], dtype, CPU), "mamba_ssm")


def test_more_chunks_than_its_grid_takes(stand_in, monkeypatch):
    monkeypatch.setattr(OPS["ssd"].module("mamba_ssm"), "MOST_CHUNKS", 5)
    check("ssd", inputs_of("ssd", SIZES["ssd"], device=CPU), "mamba_ssm")


def test_a_step_with_no_decay(stand_in):
    inputs = inputs_of("ssd", SIZES["ssd"], device=CPU)
    inputs[1][:, ::3] = 0
    want = OPS["ssd"].run("reference", *inputs)
    torch.testing.assert_close(OPS["ssd"].run("mamba_ssm", *inputs), want, rtol=1e-4, atol=1e-4)


def test_too_many_states_are_declined(stand_in):
    shapes = tuple(x.shape for x in inputs_of("selective_scan", (1, 1, 1, 257), device=CPU))
    assert "not 257" in OPS["selective_scan"].module("mamba_ssm").declines(shapes)


@pytest.mark.parametrize("name", SIZES)
def test_a_broken_install_harms_nothing(name, fresh, tmp_path, monkeypatch):
    imported = tmp_path / "imported"
    (tmp_path / "mamba_ssm.py").write_text(
        f"open({str(imported)!r}, 'w').close()\nraise OSError('undefined symbol')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mamba_ssm", raising=False)
    OPS[name]._faults.update({("triton", CUDA): None, ("triton", CUDA, None): None})  # used before
    assert OPS[name].choose("auto", CUDA, torch.float32, ()) in ("triton", "torch")
    assert not imported.exists()
    with pytest.raises(RuntimeError, match=r"cannot be imported.*undefined symbol"):
        OPS[name].choose("mamba_ssm", CUDA, torch.float32, ())
    assert imported.exists()
