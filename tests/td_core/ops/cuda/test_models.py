"""Whole models on the CUDA backends, against the same models on the portable path."""

import copy
import importlib.util
from contextlib import nullcontext

import pytest
import torch

import td_core as td
from td_core.ops.dispatch.backends import OPS
from tests.td_core.ops.cuda import cases
from tests.td_core.ops.cuda.cases import DEVICE, INTERPRETED, slow

pytest.importorskip("triton")
pytestmark = cases.on_device

WIDTH, SHAPE = (4, (2, 3)) if INTERPRETED else (64, (9, 70))
# Two heads: the norm after a single one cancels its D, whose gradient is then mostly rounding.
HEADS = {"d_state": 16, "headdim": WIDTH}
MEMORY = td.DepthMemory(window=1)
# Each model's class, its options, and the ops that must reach their kernels.
MODELS = {
    "mamba1": (td.Mamba, {"version": 1}, {"mamba1_inner"}),
    "mamba2": (td.Mamba, {"version": 2, **HEADS}, {"mamba2_inner"}),
    "mamba3": (td.Mamba, {"version": 3, **HEADS}, {"mamba3_inner"}),
    "s4d": (td.S4D, {"d_state": 4}, {"diagonal_response", "long_conv"}),
    "transformer": (td.Transformer, {}, {"rotary"}),
    "memory": (td.TCN, {"memory": MEMORY}, {"depth_window"}),
}
each_slowly = pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in MODELS])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """By default cuDNN multiplies float32 as TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def build(kind, options, valid=None):
    lattice = td.Lattice(SHAPE, valid=valid)
    model = kind(
        WIDTH, 2, lattice=lattice, plan=td.ScanPlan.cyclic(lattice.names, 2, False), **options
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.to(DEVICE), torch.randn(2, 1, *SHAPE, WIDTH, device=DEVICE)


def results(model, x, grad, context):
    x = x.clone().requires_grad_()
    with context:
        y = model(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], grad.to(y.dtype))]


def exact(model, x, grad):
    return results(copy.deepcopy(model).double(), x.double(), grad, td.use_backend("torch"))


def fused():
    """On a GPU, auto must find the kernels by itself."""
    return td.use_backend("triton" if INTERPRETED else "auto")


@pytest.mark.parametrize("name", MODELS)
def test_float32(name, monkeypatch):
    kind, options, ops = MODELS[name]
    model, (x, grad) = build(kind, options)
    want, ran = exact(model, x, grad), set()
    for op in OPS.values():

        def noting(*arguments, op=op, choose=op.choose):
            ran.add((op.name, choose(*arguments)))
            return choose(*arguments)

        monkeypatch.setattr(op, "choose", noting)
    cases.assert_agree(results(model, x, grad, fused()), want, 5e-4)
    assert {op for op, backend in ran if backend == "triton"} >= {*ops, "add_norm"}


@each_slowly
def test_a_sparse_lattice_ignores_nan_in_its_holes(name):
    kind, options, _ = MODELS[name]
    valid = torch.arange(SHAPE[0] * SHAPE[1]).reshape(SHAPE) % 4 > 0
    model, (x, grad) = build(kind, {"absent": "skip", **options}, valid)
    holed = torch.where(valid.to(DEVICE)[..., None], x, torch.nan)
    cases.assert_agree(results(model, holed, grad, fused()), exact(model, x, grad), 5e-4)


@each_slowly
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_loses_about_as_much_as_on_the_portable_path(name, dtype):
    model, (x, grad) = build(*MODELS[name][:2])
    want = torch.cat([t.flatten() for t in exact(model, x, grad)])

    def error(backend):
        with backend:
            got = results(model, x, grad, torch.autocast(DEVICE.type, dtype))
        return (torch.cat([t.flatten() for t in got]) - want).norm() / want.norm()

    assert error(fused()) < 3 * error(td.use_backend("torch")) + torch.finfo(dtype).eps


@pytest.mark.parametrize("name", [pytest.param(n, marks=slow) for n in ("mamba2", "memory")])
def test_one_compiled_graph(name):
    model, (x, grad) = build(*MODELS[name][:2])
    compiled = torch.compile(
        model, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor"
    )
    cases.assert_agree(results(compiled, x, grad, fused()), exact(model, x, grad), 5e-4)


@pytest.mark.parametrize(
    "kind",
    [td.LSTM, td.GRU, td.TCN, td.S4, td.S5],
    ids=lambda k: k.__name__,
)
def test_other_models_agree_with_the_cpu(kind):
    model, (x, grad) = build(kind, {})
    want = exact(copy.deepcopy(model).cpu(), x.cpu(), grad.cpu())
    cases.assert_agree([t.cpu() for t in results(model, x, grad, nullcontext())], want, 2e-3)


@pytest.mark.skipif(INTERPRETED or torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    cases.check("ssd", cases.inputs_of("ssd", (2, 7, 2, 19, 1, 5), device="cuda:1"))


@pytest.mark.skipif(not importlib.util.find_spec("mamba_ssm"), reason="mamba-ssm is not installed")
@pytest.mark.skipif(INTERPRETED, reason="mamba-ssm has compiled CUDA kernels")
@pytest.mark.parametrize("name", ["selective_scan", "ssd", "gated_norm"])
def test_mamba_ssm_passes_the_first_use_comparison(name):
    assert OPS[name].declines("mamba_ssm", DEVICE, torch.float32) is None
