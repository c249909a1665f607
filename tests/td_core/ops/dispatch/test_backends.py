import threading
import warnings

import pytest
import torch

import td_core as td
from td_core.ops.causal_conv import causal_conv, numba_backend
from td_core.ops.dispatch import backends

INPUTS = torch.ones(2, 3, 4), torch.ones(4, 2), torch.ones(4)


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(causal_conv, "_faults", {})
    monkeypatch.setattr(causal_conv, "_warned", set())


def test_auto_takes_the_fastest_that_applies():
    assert causal_conv.select(*INPUTS) == "numba"
    assert causal_conv.select(INPUTS[0], INPUTS[1].double(), INPUTS[2]) == "torch"


def test_requests_nest_and_unwind():
    with td.use_backend("torch"):
        with pytest.raises(KeyError), td.use_backend("reference"):
            assert causal_conv.select(*INPUTS) == "reference"
            raise KeyError
        assert causal_conv.select(*INPUTS) == "torch"
    assert backends.requested_backend() == "auto"


@pytest.mark.parametrize("model", [td.Mamba, td.S4D, td.Transformer])
def test_a_named_backend_that_cannot_run_says_why(model):
    with td.use_backend("triton"), pytest.raises(RuntimeError, match="needs tensors on cuda"):
        model(4, 1)(torch.ones(1, 2, 4))
    with td.use_backend("numba"), pytest.raises(RuntimeError, match="float64"):
        model(4, 1).double()(torch.ones(1, 2, 4).double())


def test_a_misspelt_backend_is_named():
    with pytest.raises(ValueError, match="Did you mean 'triton'"):
        td.use_backend("tritn")


@pytest.mark.parametrize(
    ("part", "broken", "reason"),
    [
        ("forward", lambda x, *_: 1 * x, "off by"),
        ("forward", lambda x, *_: x * torch.nan, "off by nan"),
        ("backward", lambda _, *inputs: [2 * x for x in inputs], "off by"),
        ("forward", lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_warns_once_and_torch_takes_over(
    part, broken, reason, monkeypatch, unverified
):
    monkeypatch.setattr(numba_backend, part, broken)
    with pytest.warns(UserWarning, match=reason):
        y = causal_conv(*INPUTS)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(causal_conv(*INPUTS), y)
    torch.testing.assert_close(y, causal_conv.run("reference", *INPUTS))
    with td.use_backend("numba"), pytest.raises(RuntimeError, match=reason):
        causal_conv(*INPUTS)


def test_first_use_leaves_the_random_state_alone_even_in_inference_mode(unverified):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert causal_conv.select(*INPUTS) == "numba"
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_checkpointing_recomputes_with_the_backend_of_its_forward_pass(backend, unverified):
    plain, recomputing = td.MambaND(4, 2, d_state=3), td.MambaND(4, 2, d_state=3, checkpoint=True)
    recomputing.load_state_dict(plain.state_dict())
    x = torch.randn(2, 5, 4, requires_grad=True)
    with td.use_backend(backend):
        losses = [model(x).square().sum() for model in (recomputing, plain)]
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))


def test_backward_is_not_compiled_or_trusted_until_gradients_are_wanted(monkeypatch, unverified):
    monkeypatch.setattr(numba_backend, "backward", lambda *_: 1 / 0)
    with torch.no_grad():
        assert causal_conv.select(*INPUTS) == "numba"
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert causal_conv.select(*INPUTS) == "torch"
    with torch.no_grad():
        assert causal_conv.select(*INPUTS) == "torch"


def test_forward_is_checked_without_gradients_too(monkeypatch, unverified):
    monkeypatch.setattr(numba_backend, "forward", lambda x, *_: 1 * x)
    with torch.inference_mode(), pytest.warns(UserWarning, match="off by"):
        assert causal_conv.select(*INPUTS) == "torch"


def test_only_a_slow_first_use_of_a_gpu_kernel_is_explained(monkeypatch, caplog):
    def check(*_):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and not thread.interval:
                thread.join()
        return 0.0

    monkeypatch.setattr(causal_conv, "error", check)
    for seconds, said in ((60, ""), (0, "Compiling the GPU kernels of causal_conv")):
        monkeypatch.setattr(backends, "_SECONDS_IN_SILENCE", seconds)
        assert causal_conv._self_check("triton", torch.device("cpu"), None) is None
        assert "".join(caplog.messages).partition(".")[0] == said
