"""A Triton kernel is trusted only after the very kernel that will run has matched torch."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from td_core.ops import dispatch
from td_core.ops.dispatch import OPS
from td_core.ops.ssd import ssd
from tests.td_core.ops.cuda.cases import inputs_of

pytest.importorskip("triton")
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
WIDTHS = {
    "causal_conv": (96, 4),
    "gated_norm": (2, 48),
    "norm_rotate": (1, 16, 4, 4),
    "selective_scan": (96, 16),
    "ssd": (8, 64, 1, 128),
}


def signature(inputs):
    return tuple(x.shape for x in inputs), tuple(x.dtype for x in inputs)


def kernels_started(name, shapes, dtypes, monkeypatch):
    """What each launch is compiled for: its constants, and its tensors' dtypes."""
    backend, started = OPS[name].module("triton"), set()

    def note(kernel, programs, like, *arguments, **constants):
        types = tree_map_only(int, type, tree_map_only(torch.Tensor, lambda x: x.dtype, arguments))
        started.add((kernel, types, str(constants)))

    monkeypatch.setattr(backend, "launch", note)
    pairs = zip(shapes, dtypes, strict=True)
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in pairs]
    backend.backward(backend.forward(*inputs), *inputs)
    return started


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WIDTHS)
def test_the_trials_start_every_kernel_that_the_real_input_does(name, dtype, monkeypatch):
    def tried(shapes, dtypes):
        trials = OPS[name].trials(shapes, dtypes)
        assert all(trial.shapes[0][0] * trial.shapes[0][1] <= 600 for trial in trials)
        return set().union(*[kernels_started(name, *trial[:2], monkeypatch) for trial in trials])

    shapes, dtypes = signature(inputs_of(name, (1, 1, *WIDTHS[name]), dtype, "meta"))
    left_open = tried(tuple((-1, -1, *s[2:]) if len(s) > 2 else s for s in shapes), dtypes)
    for M, L in [(1, 1), (9999, 17), (3, 33), (9999, 64), (9999, 65), (1, 4096), (9999, 4096)]:
        real = signature(inputs_of(name, (M, L, *WIDTHS[name]), dtype, "meta"))
        assert set() < kernels_started(name, *real, monkeypatch) <= tried(*real) & left_open


def test_allowing_tf32_asks_for_new_trials():
    real = signature(inputs_of("ssd", (2, 7, 2, 3, 1, 5), device="meta"))
    before, matmul = ssd.trials(*real), torch.backends.cuda.matmul
    setting, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert ssd.trials(*real) != before
    finally:
        matmul.fp32_precision = setting


def test_the_depth_memory_is_tried_at_its_own_widths():
    op = OPS["depth_window"]
    (trial,) = op.trials(((9, 2, 12), (9, 2, 3, 5, 32)), (torch.float32,) * 2)
    y, *grads = op.probe("torch", CPU, trial)
    assert y.shape[-1] == 12 and grads[4].shape[2:] == (3, 5, 32)


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(ssd, "_faults", {})
    monkeypatch.setattr(ssd, "_warned", set())
    monkeypatch.setattr(dispatch, "_unusable", lambda *_: None)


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
        return OPS["ssd"].module("numba").backward(grad, *inputs)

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
