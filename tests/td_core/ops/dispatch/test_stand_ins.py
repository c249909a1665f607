"""The kernels that stand in for torch's own linear, LSTM and GRU layers."""

import pytest
import torch
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import td_core as td
from td_core.mixers import LSTMMixer
from td_core.models.folded import Folded
from td_core.ops.dispatch import stand_in
from td_core.ops.linear import MOST_WEIGHTS, linear
from td_core.ops.rnn import rnn
from tests.td_core.ops.cpu.test_kernels import poisoned_and_threaded  # noqa: F401


def results(op, backend, inputs, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = op.run(backend, *inputs, **options)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    with torch.no_grad():
        unkept = op.run(backend, *inputs, **options)
    return [y, unkept, *torch.autograd.grad(y, inputs, weights, materialize_grads=True)]


def assert_matches_reference(op, inputs, **options):
    exact = results(op, "reference", [x.double() for x in inputs], **options)
    strided = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    for backend, given in (("numba", inputs), ("numba", strided), ("torch", inputs)):
        pairs = zip(results(op, backend, given, **options), exact, strict=True)
        for i, (got, want) in enumerate(pairs):
            atol = 1e-5 * max(1.0, want.abs().max().item())
            torch.testing.assert_close(got.double(), want, atol=atol, rtol=0, msg=f"result {i}")


def rnn_inputs(M, L, H, gates):
    weights = [randn(gates * H, H) / H**0.5 for _ in range(2)]
    return [randn(M, L, H), *weights, randn(gates * H), randn(gates * H)]


@pytest.mark.parametrize(
    ("rows", "K", "N"), [(1, 1, 2), (7, 17, 34), (203, 64, 128), (401, 37, 150), (66, 130, 46)]
)
@pytest.mark.parametrize(("bias", "gelu", "glu"), [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)])
def test_linear_equals_the_reference(rows, K, N, bias, gelu, glu):
    inputs = [2 * randn(1, rows, K), randn(N, K) / K**0.5, randn(N)][: 2 + bias]
    assert_matches_reference(linear, inputs, gelu=bool(gelu), glu=bool(glu))


def test_linear_equals_the_reference_at_its_most_weights():
    inputs = [randn(70, 2048), randn(256, 2048) / 45, randn(256)]
    assert_matches_reference(linear, inputs, gelu=True)


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 70, 5), (17, 23, 17), (110, 5, 48), (4, 3, 70)])
@pytest.mark.parametrize("gates", [3, 4])
def test_rnn_equals_the_reference(size, gates):
    assert_matches_reference(rnn, rnn_inputs(*size, gates))


def test_large_inputs_saturate():
    x = torch.tensor([-1e4, -90, -12, -5, -1e-3, 0, 1e-3, 5, 90, 1e4])[:, None]
    assert_matches_reference(linear, [x, torch.ones(2, 1)], gelu=True, glu=True)
    for gates in (3, 4):
        assert_matches_reference(rnn, [x[None], *rnn_inputs(1, 1, 1, gates)[1:]])


@pytest.mark.parametrize("gates", [0, 3, 4])
def test_nan_shows_in_its_own_line_only(gates):
    op, inputs = (
        (rnn, rnn_inputs(9, 4, 5, gates)) if gates else (linear, [randn(9, 5), randn(6, 5)])
    )
    inputs[0][4] = torch.nan
    y, _, dx, *_ = results(op, "numba", inputs, **{} if gates else {"gelu": True, "glu": True})
    for result in (y, dx):
        assert result.isnan().flatten(1).any(1).tolist() == [i == 4 for i in range(9)]


def test_backward_may_have_other_threads_than_forward(monkeypatch):
    x, *weights = rnn_inputs(7, 3, 4, 4)
    losses = [rnn.run(b, x.requires_grad_(), *weights).square().sum() for b in ("numba", "torch")]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.testing.assert_close(*[torch.autograd.grad(loss, x) for loss in losses])


@pytest.mark.parametrize(
    "call",
    [
        lambda: linear.run("numba", randn(3, 5), randn(4, 6)),
        lambda: rnn.run("numba", randn(2, 3, 5), *rnn_inputs(1, 1, 6, 4)[1:]),
    ],
)
def test_a_wrong_width_is_refused(call):
    with pytest.raises(RuntimeError, match="not fit"):
        call()


def test_auto_takes_a_kernel_only_where_it_pays(monkeypatch):
    monkeypatch.setattr(stand_in, "VECTORS", "AVX512")
    x, weight, lstm = randn(8192, 64), randn(64, 64), rnn_inputs(256, 8, 64, 4)
    assert linear.select(x, weight) == rnn.select(*lstm) == "numba"
    assert [rnn.select(*rnn_inputs(256, 8, 128, gates)) for gates in (3, 4)] == ["numba", "torch"]
    assert linear.select(x[:8], weight) == rnn.select(*rnn_inputs(2, 8, 64, 4)) == "torch"
    widest = [torch.empty(MOST_WEIGHTS // 64 + more, 64) for more in (0, 1)]
    assert [linear.select(x, each) for each in widest] == ["numba", "torch"]
    assert linear.select(x.bfloat16(), weight) == linear.select(x.to("meta"), weight) == "torch"
    with torch.autocast("cpu"):
        assert linear.select(x, weight) == "torch"
    monkeypatch.setattr(stand_in, "VECTORS", "AVX2")
    assert (linear.select(x, weight), rnn.select(*lstm)) == ("torch", "numba")
    monkeypatch.setattr(stand_in, "VECTORS", "DEFAULT")
    assert rnn.select(*lstm) == "torch"


def kernels_used(model, x):
    """The kernels in the graph of ``model(x)``."""
    nodes, found = [model(x).grad_fn], set()
    for node in nodes:
        nodes += [after for after, _ in node.next_functions if after and after not in nodes]
        found |= {node.op.name} if hasattr(node, "op") else set()
    return found


def test_auto_leaves_predictions_and_the_built_in_backbone_to_torch(monkeypatch):
    monkeypatch.setattr(stand_in, "VECTORS", "AVX512")
    x, lattice = randn(2, 32, 128, 64), td.Lattice((128,), time=True)
    along_time = {"lattice": lattice, "plan": ["time+"]}
    model, folded = td.LSTM(64, 1, mlp_ratio=1, **along_time), Folded(64, 1, lattice, mlp_ratio=1)
    assert kernels_used(model, x) == {"linear", "rnn"}
    assert kernels_used(model.eval(), x) == kernels_used(folded, x) == set()
    with td.use_backend("numba"):
        assert kernels_used(model, x) == kernels_used(folded, x) == {"linear", "rnn"}


class Doubled(LSTMMixer):
    def advance(self, x, state):
        return super().advance(2 * x, state)


@pytest.mark.parametrize(
    "options",
    [None, {"num_layers": 2}, {"num_layers": 2, "bias": False}, {"batch_first": False}],
)
def test_a_changed_mixer_keeps_its_change(options):
    mixer, x = LSTMMixer(4) if options else Doubled(4), randn(2, 3, 4)
    if options:
        mixer.rnn = nn.LSTM(4, 4, **{"batch_first": True} | options)
    with td.use_backend("numba"):
        assert torch.equal(mixer(x), mixer.advance(x, None)[0])


@pytest.mark.parametrize("kind", [td.LSTM, td.GRU, td.Transformer, td.S4D])
def test_a_model_trains_the_same_on_the_kernels(kind):
    model, x = kind(6, "auto", td.Lattice((5,), time=True), mlp_ratio=1), randn(2, 3, 5, 6)
    answers = []
    for backend in ("numba", "torch"):
        with td.use_backend(backend):
            y = model(x)
            assert bool(kernels_used(model, x)) == (backend == "numba")
        answers.append([y, *torch.autograd.grad(y.sin().sum(), model.parameters())])
    torch.testing.assert_close(*answers, atol=1e-4, rtol=1e-5)


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def checkpointed(model, x):
    y = checkpoint(model, x.requires_grad_(), use_reentrant=False)
    return torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


def second_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])


def pruned(model, x):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.GRU):
            name = "weight" if isinstance(layer, nn.Linear) else "weight_hh_l0"
            prune.l1_unstructured(layer, name, 0.5)
            getattr(layer, f"{name}_orig").data *= 2
    return model(x)


@pytest.mark.parametrize(
    "use",
    [
        second_derivative,
        pruned,
        counted,
        checkpointed,
        lambda model, x: make_fx(model)(x)(2 * x),
        lambda model, x: torch.autocast("cpu")(model)(x),
        lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
        pytest.param(lambda model, x: torch.func.jvp(model, (x,), (x,)), marks=pytest.mark.full),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        pytest.param(
            lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
            marks=pytest.mark.full,
        ),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,)).module()(2 * x),
            marks=pytest.mark.full,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_torchs_layers_allow_still_works(use):
    answers = []
    for backend in ("numba", "torch"):
        torch.manual_seed(0)
        model = td.AxialScan(4, 2, mixer="gru", share_mixer=True, mlp_ratio=2)
        x = randn(2, 3, 4)
        with td.use_backend(backend), torch._dynamo.config.patch(allow_rnn=True):
            answers.append(use(model, x))
    torch.testing.assert_close(*answers, atol=1e-4, rtol=1e-4)
