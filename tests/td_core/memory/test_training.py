"""The reversible form in the situations that training puts it in."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import td_core as td
from scripts.benchmarks.depth_memory import transformer
from scripts.benchmarks.measuring import kept_bytes
from td_core.ops.depth_window import fused
from tests.td_core.memory.stacks import assert_agree, results, stack

X, OTHER = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0))
STATE = (5, 2, 3, 3)


def same_as_plain(train):
    """``train(model)`` leaves the same gradients in both forms."""
    models = stack(), stack(reversible=False)
    for model in models:
        train(model)
    got, want = ([p.grad for p in model.parameters() if p.requires_grad] for model in models)
    assert_agree(got, want)


def inner_output(model, layer):
    """A list that receives a branch's output."""
    seen = []
    model.branches[layer].register_forward_hook(lambda _, inputs, output: seen.append(output))
    return seen


class Outputs(TorchDispatchMode):
    """Records each op's name, and its outputs' shapes and storages, without keeping them."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **(kwargs or {}))
        for t in tree_leaves(output):
            if isinstance(t, torch.Tensor) and any(t.stride()):
                self.seen.append((op.name(), t.shape, t.dtype, StorageWeakRef(t.untyped_storage())))
        return output

    def alive(self):
        return {ref for name, _, _, ref in self.seen if "td::" in name and not ref.expired()}

    def states(self):
        return sum(shape == STATE for _, shape, _, _ in self.seen)


@pytest.fixture(autouse=True)
def past_the_backends_self_check():
    stack(1)(X)


@pytest.fixture(params=["numba", "torch"])
def each_backend(request):
    """They hand the state back through backward in different ways. A GPU's is torch's."""
    with td.use_backend(request.param):
        yield


@pytest.mark.usefixtures("each_backend")
def test_gradient_accumulation():
    same_as_plain(lambda model: [model(x).sin().sum().backward() for x in (X, OTHER[:3])])


@pytest.mark.usefixtures("each_backend")
def test_two_forward_passes_before_one_backward():
    same_as_plain(lambda model: (model(model(X)) * model(OTHER)).mean().backward())


@pytest.mark.usefixtures("each_backend")
def test_backward_twice_with_retain_graph():
    def train(model):
        y = model(X)
        y.sin().sum().backward(retain_graph=True)
        y.cos().sum().backward()

    same_as_plain(train)


@pytest.mark.usefixtures("each_backend")
def test_a_partial_backward_leaves_the_next_one_right():
    def train(model):
        y = model(X).sin().sum()
        y.backward(inputs=list(model.branches[3].parameters()), retain_graph=True)
        y.backward()

    same_as_plain(train)


@pytest.mark.usefixtures("each_backend")
def test_a_loss_on_an_inner_layer_as_well_as_the_output():
    def train(model):
        inner = inner_output(model, 2)
        (model(X).sin().sum() + inner[0].square().sum()).backward()

    same_as_plain(train)


@pytest.mark.parametrize("trained", ["memory", "layers.3", "memory.gamma"])
@pytest.mark.usefixtures("each_backend")
def test_frozen_parameters(trained):
    def train(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(trained))
        model(X).sin().sum().backward()

    same_as_plain(train)


@pytest.mark.usefixtures("each_backend")
def test_a_branch_that_detaches_its_input_and_an_output_changed_in_place():
    def train(model):
        model.branches[2].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
        model.layers[2].norm.requires_grad_(False)
        model(X).mul_(2).sin().sum().backward()

    same_as_plain(train)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.usefixtures("each_backend")
def test_checkpointing_the_whole_stack(reentrant):
    x = X.clone().requires_grad_()
    same_as_plain(lambda model: checkpoint(model, x, use_reentrant=reentrant).sum().backward())


@pytest.mark.usefixtures("each_backend")
def test_checkpointing_each_sublayer():
    assert_agree(results(stack(checkpoint=True), X), results(stack(reversible=False), X))


@pytest.mark.usefixtures("each_backend")
def test_a_forward_with_no_backward_is_freed_without_the_garbage_collector():
    model = stack()
    gc.disable()
    try:
        with Outputs() as outputs:
            y = model(X)
        assert len(outputs.alive()) > 6
        del y
        assert not outputs.alive()
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.usefixtures("each_backend")
def test_no_grad_keeps_no_contexts(mode):
    model = stack(12)
    want, alive = model(X), []
    for i in (4, 10):
        model.branches[i].register_forward_hook(lambda *_: alive.append(len(outputs.alive())))
    with mode(), Outputs() as outputs:
        y = model(X)
    assert torch.equal(y, want) and alive[0] == alive[1] and len(outputs.alive()) == 1


@pytest.mark.parametrize(("window", "boundaries"), [(1, 8), (4, 2), (7, 1), (9, 0), (20, 0)])
def test_states_and_their_gradients_are_formed_only_between_windows(window, boundaries):
    model = stack(9, window=window)
    with Outputs() as forward, td.use_backend("torch"):
        loss = model(X).sum()
    kept = {ref for _, shape, _, ref in forward.seen if shape == STATE and not ref.expired()}
    assert forward.states() == boundaries
    assert len(kept) == min(1, boundaries)
    with Outputs() as backward:
        loss.backward()
    formed = [name for name, shape, _, _ in backward.seen if shape == STATE and "td::" in name]
    assert set(formed) <= {"td::depth_fold"}
    assert len(formed) == max(0, 2 * boundaries - 1)


def test_the_cpu_kernel_makes_one_state_in_forward_and_two_in_backward():
    with mock.patch.object(fused, "_new_state", wraps=fused._new_state) as made:
        loss = stack(9)(X).sum()
        assert made.call_count == 1
        loss.backward()
        assert made.call_count == 3


def test_writing_in_place_equals_the_registered_op():
    with Outputs() as outputs:
        registered = results(stack(), X)
    assert {"td::depth_write", "td::depth_write_grad"} <= {name for name, *_ in outputs.seen}
    torch.testing.assert_close(results(stack(), X), registered, rtol=0, atol=0)


def test_each_write_keeps_at_most_30_percent_of_a_state():
    def kept(memory, layers):
        model, x = transformer(memory, layers, 256, 4)
        return kept_bytes(model, torch.cat([x, x])) - kept_bytes(model, x)

    added = [kept(td.DepthMemory(), layers) - kept(None, layers) for layers in (3, 4)]
    state = 32 * 256 * 8 * 4
    assert 0 < (added[1] - added[0]) / 2 <= 0.3 * state


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_autocast_narrows_the_sublayers_and_not_the_memory(backend):
    with td.use_backend(backend), torch.autocast("cpu", torch.bfloat16):
        with Outputs() as outputs:
            got = results(stack(), X)
        inner = inner_output(model := stack(), 0)
        model(X)
    assert inner[0].dtype == torch.bfloat16
    assert {dtype for name, _, dtype, _ in outputs.seen if "td::" in name} == {torch.float32}
    assert_agree(got, results(stack(reversible=False), X), 0.1)


@pytest.mark.parametrize("reversible", [True, False])
def test_a_bfloat16_model_answers_in_bfloat16(reversible):
    got = results(stack(2, reversible=reversible).bfloat16(), X.bfloat16())
    assert {t.dtype for t in got} == {torch.bfloat16}
    assert_agree([got[0].float()], [stack(2)(X)], 0.05)


@pytest.mark.parametrize("rule", ["rls", "delta"])
def test_ddp_finds_no_unused_parameter(tmp_path, rule):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = stack(rule=rule)
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # DDP reports an unused parameter at the next forward pass.
            model.zero_grad()
            wrapped(X).sin().sum().backward()
    finally:
        dist.destroy_process_group()
    grads = [p.grad for p in model.parameters()]
    assert_agree(grads, results(stack(rule=rule, reversible=False), X)[2:])
    assert all(p.grad.flatten(1).any(1).all() for p in model.memory.parameters())


@pytest.mark.parametrize("backend", ["numba", pytest.param("torch", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("compiler", "dynamic"),
    [
        ("aot_eager", False),
        pytest.param("aot_eager", True, marks=pytest.mark.full),
        pytest.param("inductor", False, marks=pytest.mark.full),
        pytest.param("inductor", True, marks=pytest.mark.full),
    ],
)
def test_it_compiles_in_one_graph(compiler, dynamic, backend):
    torch.compiler.reset()
    model = stack(3, window=1)
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=dynamic)
    for x in (X, OTHER[:4])[: 1 + dynamic]:
        with td.use_backend(backend):
            assert_agree(results(model, x, compiled), results(stack(3, reversible=False), x))


@pytest.mark.full
def test_a_branch_that_breaks_the_graph():
    torch.compiler.reset()
    model = stack()
    model.branches[2].forward = torch.compiler.disable(model.branches[2].forward)
    inner = inner_output(model, 2)
    compiled = torch.compile(model, backend="aot_eager")
    assert_agree(results(model, X, compiled), results(stack(reversible=False), X))
    compiled(X)
    with pytest.raises(RuntimeError, match="inner layer"):
        inner[-1].sum().backward()


def test_an_exported_program_has_none_of_our_ops():
    program = torch.export.export(model := stack(1), (X,))
    assert not [node for node in program.graph.nodes if str(node.target).startswith("td.")]
    assert_agree([program.module()(OTHER)], [model(OTHER)])


def test_a_second_derivative_raises_and_the_plain_form_has_one():
    x = X[:1].double().requires_grad_()
    with pytest.raises(RuntimeError, match=r"no second derivative.*reversible=False"):
        torch.autograd.grad(stack(2).double()(x).sum(), x, create_graph=True)
    assert torch.autograd.gradgradcheck(stack(2, reversible=False).double(), x, fast_mode=True)


def test_function_transforms_raise():
    model = stack(2)
    with pytest.raises(RuntimeError, match=r"functorch|second derivative"):
        torch.func.grad(lambda x: model(x).sum())(X)
    with pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(model, (X,), (OTHER,))


@pytest.mark.usefixtures("each_backend")
def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        stack().requires_grad_(False)(forward_ad.make_dual(X, OTHER))


@pytest.mark.parametrize("layer", range(5))
@pytest.mark.usefixtures("each_backend")
def test_a_loss_on_an_inner_layer_alone_raises(layer):
    model = stack()
    inner = inner_output(model, layer)
    model(X)
    with pytest.raises(RuntimeError, match=r"inner layer.*reversible=False"):
        inner[0].sum().backward()
