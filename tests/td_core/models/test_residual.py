"""A stack on the ``add_norm`` op, against the same stack on torch's layers."""

import random
from functools import partial

import pytest
import torch
from torch import nn

import td_core as td
from scripts.benchmarks import traffic
from td_core.compose import lines
from td_core.ops.add_norm import add_norm
from tests.td_core.ops.backbones import BACKBONES, RAGGED
from tests.td_core.ops.cpu.test_kernels import poisoned_and_threaded  # noqa: F401
from tests.td_core.ops.cuda.cases import assert_agree


class Ordered(nn.Module):
    """A user's mixer, whose answer shows any change to the order of a line."""

    causal = True

    def __init__(self, d_model):
        super().__init__()
        self.linear, self.dtypes = nn.Linear(d_model, d_model), set()

    def forward(self, x):
        self.dtypes.add(x.dtype)
        return self.linear(x).tanh().cumsum(1)


@pytest.fixture
def calls(monkeypatch):
    """The backend of each call of the op."""
    found, run = [], add_norm.run
    add_norm.declines("numba", torch.device("cpu"), torch.float32)
    monkeypatch.setattr(add_norm, "run", lambda *given: found.append(given[0]) or run(*given))
    monkeypatch.setattr(lines, "FREE_SLOTS", 0)
    return found


def assert_fused_equals_plain(model, x, mask, calls):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    grad, answers = torch.randn_like(x), []
    x = (x if mask is None else torch.where(mask[..., None], x, torch.nan)).requires_grad_()
    for backend in ("torch", "numba"):
        assert not calls
        torch.manual_seed(1)
        with td.use_backend(backend):
            y = model(x, mask)
        grads = torch.autograd.grad(y, [x, *model.parameters()], grad)
        answers.append([y, grads[0], torch.cat([g.flatten() for g in grads[1:]])])
    assert set(calls) == {"numba"}
    assert_agree(answers[1], answers[0], 3e-5)
    assert mask is None or not answers[1][0][~mask].any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_any_lattice_plan_and_stack(seed, calls):
    sampler = random.Random(seed)
    torch.manual_seed(seed)
    shape, time = (
        [sampler.randint(1, 4) for _ in range(sampler.randint(1, 3))],
        sampler.random() < 0.6,
    )
    valid = torch.rand(shape) < 0.6 if sampler.random() < 0.5 else None
    if valid is not None:
        valid.view(-1)[0] = True
    method = sampler.choice([td.axial_scan, td.axial_scan, td.flatten])
    periodic = ["dim0"] if method is td.axial_scan and sampler.random() < 0.3 else []
    lattice = td.Lattice(shape, valid=valid, time=time, periodic=periodic)
    plan = [
        axis + sampler.choice("+-")
        for axis in sampler.sample(lattice.axes * 2, 2 * len(lattice.axes))
    ]
    options = sampler.choice(
        [{}, {}, {"checkpoint": True}, {"dropout": 0.3}, {"memory": {"key_dim": 2}}]
    )
    options |= {"absent": sampler.choice(["zero", "skip"]), "mlp_ratio": sampler.choice([0, 1])}
    mixer = sampler.choice([Ordered, "attention"])
    model = td.AxialScan(6, None, lattice, mixer=mixer, plan=plan, nd_method=method, **options)
    x = torch.randn(2, *[3] * time, *shape, 6)
    mask = torch.rand(x.shape[:-1]) < 0.8 if sampler.random() < 0.5 else None
    assert_fused_equals_plain(model, x, mask, calls)


@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone(name, calls):
    model, x = BACKBONES[name](RAGGED.with_time(), 4), torch.randn(2, 3, *RAGGED.shape, 4)
    assert_fused_equals_plain(model, x, torch.rand(x.shape[:-1]) < 0.8, calls)


def test_sizes_that_come_with_the_input(calls):
    model = td.AxialScan(4, 4, dim=2, mixer=Ordered)
    assert_fused_equals_plain(model, torch.randn(2, 3, 5, 4), None, calls)


@pytest.mark.parametrize("part", ["norm", "branch"])
def test_a_hook_is_called_with_the_stream(part):
    model, seen = td.AxialScan(4, 4, td.Lattice((2, 3)), mixer=Ordered), []
    layer = getattr(model.stack.layers[1], part)
    layer.register_forward_hook(lambda _, inputs, y: seen.append((inputs[0], y)))
    x = torch.randn(5, 2, 3, 4)
    for backend in ("numba", "torch"):
        with td.use_backend(backend):
            model(x)
    torch.testing.assert_close(*seen)


def test_under_autocast_only_a_mixer_that_asks_gets_a_narrow_input():
    model = td.AxialScan(4, 2, td.Lattice((3,)), mixer=Ordered)
    plain, asking = (branch.mixer for branch in model.stack.branches)
    asking.takes_autocast_dtype = True
    with td.use_backend("numba"), torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randn(2, 3, 4)).dtype == torch.float32
    assert (plain.dtypes, asking.dtypes) == ({torch.float32}, {torch.bfloat16})


def test_auto_takes_the_op_to_train_on_a_large_stream(calls):
    model, x = td.AxialScan(64, 2, td.Lattice((32,)), mixer=Ordered), torch.randn(32, 32, 64)
    model(x[:8])
    model.eval()(x)
    assert not calls
    model.train()(x)
    assert calls == ["numba"] * 3  # One before each layer, and the last add.


@pytest.mark.parametrize(
    ("name", "most_glue", "most_ops"),
    [
        ("Mamba-1", 30, 54),
        ("Mamba-2", 30, 86),
        ("Mamba-3", 45, 141),
        ("S4D", 30, 114),
        ("Transformer", 60, 94),
    ],
)
def test_a_layer_on_triton_moves_little_besides_its_work(name, most_glue, most_ops):
    pytest.importorskip("triton")
    build = partial(traffic.MODELS[name], traffic.WIDTH, 4, td.Lattice(traffic.SHAPE))
    x = torch.randn(traffic.BATCH, *traffic.SHAPE, traffic.WIDTH)
    counts = traffic.measure(build(), x, 4, "triton")
    assert 0 < counts.glue <= most_glue and counts.ops <= most_ops
