"""A Triton kernel is trusted only after the very kernel that will run has matched torch."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import td_core as td
from td_core.ops.common.mamba_ssm_support import gradients
from td_core.ops.dispatch import backends
from td_core.ops.dispatch.backends import OPS
from td_core.ops.ssd import ssd
from tests.td_core.ops.cuda.cases import both_passes, inputs_of, replace_launch, tensors

pytest.importorskip("triton")
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
WIDTHS = {
    "causal_conv": (96, 4),
    "gated_norm": (2, 48),
    "norm_rotate": (1, 16, 4, 4),
    "selective_scan": (96, 16),
    "ssd": (8, 64, 1, 128),
    "long_conv": (96, 0),
    "rotary": (2, 48),
    "mamba1_inner": (96, 4, 3, 16, 0),
    "mamba2_inner": (8, 64, 1, 128, 4, 0),
    "mamba3_inner": (8, 64, 1, 128, 32, 0),
}


def signature(inputs):
    return tuple(x.shape for x in tensors(inputs)), tuple(x.dtype for x in tensors(inputs))


def record_launches(monkeypatch):
    """A set that gains what each launch is compiled for. No kernel runs."""
    started = set()

    def note(kernel, programs, like, *arguments, **constants):
        pairs = zip(kernel.arg_names, arguments, strict=False)
        # Triton also compiles for an integer's value, unless it is told not to.
        fixed = [x for name, x in pairs if name not in kernel.do_not_specialize]
        types = tree_map_only(float, type, tree_map_only(torch.Tensor, lambda x: x.dtype, fixed))
        started.add((kernel, str(types), str(constants)))

    replace_launch(monkeypatch, note)
    return started


def kernels_started(name, shapes, dtypes, monkeypatch):
    started, sample = (
        record_launches(monkeypatch),
        inputs_of(name, (1, 1, *WIDTHS[name]), device="meta"),
    )
    pairs = zip(shapes, dtypes, strict=True)
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in pairs]
    both_passes(name, [*inputs, *sample[len(inputs) :]])
    return started


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WIDTHS)
def test_the_trials_start_every_kernel_that_the_real_input_does(name, dtype, monkeypatch):
    def tried(shapes, dtypes):
        trials = OPS[name].trials(shapes, dtypes, ())
        assert all(trial.shapes[0][0] * trial.shapes[0][1] <= 600 for trial in trials)
        return set().union(*[kernels_started(name, *trial[:2], monkeypatch) for trial in trials])

    shapes, dtypes = signature(inputs_of(name, (1, 1, *WIDTHS[name]), dtype, "meta"))
    left_open = tried(tuple((-1, -1, *s[2:]) if len(s) > 2 else s for s in shapes), dtypes)
    for M, L in [(1, 1), (9999, 17), (3, 33), (9999, 64), (9999, 65), (1, 4096), (9999, 4096)]:
        real = signature(inputs_of(name, (M, L, *WIDTHS[name]), dtype, "meta"))
        assert set() < kernels_started(name, *real, monkeypatch) <= tried(*real) & left_open


def test_allowing_tf32_asks_for_new_trials():
    real = signature(inputs_of("ssd", (2, 7, 2, 3, 1, 5), device="meta"))
    before, matmul = ssd.trials(*real, ()), torch.backends.cuda.matmul
    setting, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert ssd.trials(*real, ()) != before
    finally:
        matmul.fp32_precision = setting


@pytest.mark.parametrize(
    ("depth", "window", "rule"),
    [
        (1, 4, "rls"),
        (7, 4, "delta"),
        (16, 4, "rls"),
        (17, 4, "rls"),
        (9, 1, "rls"),
        (20, 99, "rls"),
    ],
)
def test_the_depth_memory_is_tried_with_every_kernel_of_its_stack(depth, window, rule, monkeypatch):
    op, tried = OPS["depth_window"], set()

    def probe_only(backend, device, against, trial, gradients):
        assert trial.shapes[0][0] <= 3 * window + 1
        op.probe(backend, device, trial)
        tried.update(started)
        started.clear()
        return 0.0

    started = record_launches(monkeypatch)
    monkeypatch.setattr(op, "_faults", {})
    monkeypatch.setattr(op, "error", probe_only)
    monkeypatch.setattr(backends, "_unusable", lambda *_: None)
    memory = td.DepthMemory(key_dim=5, groups=3, window=window, rule=rule).build(12, depth)
    with td.use_backend("triton"):
        memory(torch.randn(99, 12, requires_grad=True), [torch.tanh] * depth).sum().backward()
    assert set() < started == tried


def test_a_compiled_graph_asks_for_the_trial_of_its_own_window(monkeypatch):
    op, tried = OPS["depth_window"], []

    class Choosing(torch.nn.Module):
        def __init__(self, window):
            super().__init__()
            self.memory = td.DepthMemory(window=window).build(12, 6)

        def forward(self, x):
            options = self.memory.options
            return x + len(op.backend_for(self.memory.weights(), options.rule, options.window))

    monkeypatch.setattr(op, "_faults", {})
    monkeypatch.setattr(op, "error", lambda *arguments: tried.append(arguments[3]) or 0.0)
    monkeypatch.setattr(backends, "_unusable", lambda *_: None)
    with td.use_backend("triton"):
        for window in (2, 3):
            compiled = torch.compile(
                Choosing(window), backend="eager", fullgraph=True, dynamic=True
            )
            compiled(torch.ones(5))
    assert [trial.options for trial in tried] == [("rls", 2), ("rls", 3)]


@pytest.mark.full
def test_a_right_backend_passes_the_trial_of_a_deep_stack():
    op, shapes = OPS["depth_window"], ((97, 2, 64), (97, 2, 1, 2, 32))
    (trial,) = op.trials(shapes, (torch.float32,) * 2, ("delta", 99))
    assert op.error("numba", CPU, "torch", trial) < 1e-4


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(ssd, "_faults", {})
    monkeypatch.setattr(ssd, "_warned", set())
    monkeypatch.setattr(backends, "_unusable", lambda *_: None)


@pytest.mark.parametrize(
    "miscompiled",
    [
        lambda x: x.dtype == torch.bfloat16,
        lambda x: 32 < x.shape[1] <= 64,
        lambda x: x.shape[3] == 5,
    ],
    ids=["dtype", "length", "width"],
)
def test_a_fault_in_one_kernel_costs_only_that_kernel(miscompiled, unverified, monkeypatch):
    def forward(*inputs):
        return ssd.run("torch", *inputs) * (1.03 if miscompiled(inputs[0]) else 1)

    def backward(grad, *inputs):
        return gradients(partial(ssd.run, "torch"), grad, *inputs)

    def declines(L, P, dtype):
        shapes, dtypes = signature(inputs_of("ssd", (500, L, 2, P, 1, 4), dtype, "meta"))
        return ssd.declines("triton", CPU, dtypes, shapes)

    monkeypatch.setattr(ssd.module("triton"), "forward", forward)
    monkeypatch.setattr(ssd.module("triton"), "backward", backward)
    assert "on a torch.bfloat16 input of shape (3, 40, 2, 5)" in declines(40, 5, torch.bfloat16)
    assert declines(7, 3, torch.float16) is None


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [
        ("3.6.0", (9, 0), None),
        ("3.10.0+git1a2b3c", (10, 0), None),
        ("3.5.1", (9, 0), "Triton 3.6 or later, not 3.5.1"),
        ("3.5.1", (8, 0), None),
    ],
)
def test_the_chunked_scan_is_gated_by_version_and_gpu(
    version, capability, reason, unverified, monkeypatch
):
    monkeypatch.setattr(ssd.module("triton"), "triton", SimpleNamespace(__version__=version))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(ssd, "error", lambda *_: 0.0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        chosen = {ssd.choose("auto", CUDA, torch.float32, ()) for _ in range(2)}
    assert chosen == {"torch" if reason else "triton"}
    assert [reason in str(warning.message) for warning in caught] == ([True] if reason else [])
