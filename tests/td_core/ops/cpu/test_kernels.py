import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import td_core  # noqa: F401  (registers the ops)
from td_core.ops.cpu.threads import at_once
from td_core.ops.dispatch.backends import OPS

randn, rand = torch.randn, torch.rand


def conv_inputs(M, L, E, K):
    return randn(M, L, E), randn(E, K), randn(E)


def scan_inputs(M, L, E, N):
    x, delta, z = randn(M, L, E), 3 * randn(M, L, E) - 2, randn(M, L, E)
    return x, delta, -randn(E, N).exp(), randn(M, L, N), randn(M, L, N), randn(E), z


def ssd_inputs(M, L, H, P, G, N):
    gates = -0.02 * randn(M, L, H).exp(), rand(M, L, H), rand(M, L, H)
    return randn(M, L, H, P), *gates, randn(M, L, G, N), randn(M, L, G, N), randn(H)


def norm_inputs(M, L, G, E):
    return randn(M, L, G, E), randn(M, L, G, E), randn(G, E)


def rotate_inputs(M, L, G, N, H, S):
    return randn(M, L, G, N), randn(N), randn(H, N), 20 * randn(M, L, H, S)


def long_inputs(M, L, E, taps):
    return randn(M, L, E), randn(E, taps)


def diagonal_inputs(M, L, E, N):
    return randn(M, L, E), 0.7 * randn(N, 2).tanh(), randn(N, 2, E), randn(E, N, 2)


SIZES = {
    "causal_conv": (conv_inputs, [(1, 1, 1, 1), (3, 2, 17, 4), (5, 31, 48, 7), (1, 67, 37, 2)]),
    "selective_scan": (
        scan_inputs,
        [(1, 1, 1, 1), (5, 32, 17, 3), (3, 33, 32, 16), (1, 269, 53, 5)],
    ),
    "ssd": (
        ssd_inputs,
        [(1, 1, 1, 1, 1, 1), (5, 19, 6, 7, 2, 37), (3, 96, 2, 33, 2, 3), (4, 211, 4, 17, 2, 19)],
    ),
    "gated_norm": (norm_inputs, [(1, 1, 1, 2), (3, 5, 2, 17), (2, 3, 1, 64)]),
    "norm_rotate": (
        rotate_inputs,
        [(1, 1, 1, 2, 1, 0), (3, 5, 2, 7, 4, 3), (2, 3, 1, 71, 3, 19), (2, 2, 1, 64, 2, 32)],
    ),
    "long_conv": (long_inputs, [(1, 1, 1, 1), (3, 7, 21, 7), (3, 6, 37, 11), (1, 131, 2, 261)]),
    "diagonal_scan": (diagonal_inputs, [(1, 1, 1, 1), (3, 2, 5, 3), (2, 37, 4, 7)]),
}
CASES = [
    pytest.param(name, backend, size, id=f"{name}-{backend}-{size}")
    for name, (_, sizes) in SIZES.items()
    for backend in ("torch", "numba")
    if backend in OPS[name].backends
    for size in sizes
]
FUSED = [name for name in SIZES if "numba" in OPS[name].backends]


@pytest.fixture(autouse=True)
def poisoned_and_threaded(monkeypatch):
    """Fresh buffers hold NaN, and even tiny inputs are shared among three threads."""
    threads = torch.get_num_threads()
    monkeypatch.setattr("td_core.ops.cpu.kernels.LEAST_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: max(3, threads))
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def results(name, backend, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = OPS[name].run(backend, *inputs)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return [y, *torch.autograd.grad(y, inputs, weights, materialize_grads=True)]


def assert_matches_reference(name, backend, inputs, tolerance):
    exact = results(name, "reference", [x.double() for x in inputs])
    for i, (got, want) in enumerate(zip(results(name, backend, inputs), exact, strict=True)):
        atol = tolerance * max(1.0, want.abs().max().item()) if want.numel() else 0
        torch.testing.assert_close(got.double(), want, atol=atol, rtol=0, msg=f"result {i}")


@pytest.mark.parametrize(("name", "backend", "size"), CASES)
def test_outputs_and_gradients_equal_the_reference(name, backend, size):
    inputs = SIZES[name][0](*size)
    assert_matches_reference(name, backend, inputs, 1e-5)
    if backend == "torch":
        assert_matches_reference(name, backend, [x.double() for x in inputs], 1e-12)


@pytest.mark.parametrize("name", FUSED)
def test_strided_and_bf16_inputs(name):
    make, sizes = SIZES[name]
    inputs = [torch.stack([x, x], -1)[..., 0] for x in make(*sizes[1])]
    assert_matches_reference(name, "numba", inputs, 1e-5)
    inputs[0] = inputs[0].bfloat16()
    assert results(name, "numba", inputs)[0].dtype == torch.bfloat16
    assert_matches_reference(name, "numba", inputs, 2**-6)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_extreme_steps_neither_overflow_nor_cancel(backend):
    x, delta, A, *rest = scan_inputs(2, 40, 5, 3)
    assert_matches_reference("selective_scan", backend, (x, 60 * delta, 30 * A, *rest), 1e-5)
    x, a, *rest = ssd_inputs(2, 130, 2, 4, 1, 3)
    a[:, 3::17] = -1e4
    assert_matches_reference("ssd", backend, (x, a, *rest), 1e-5)
    x, weight, bias = conv_inputs(2, 9, 5, 4)
    assert_matches_reference("causal_conv", backend, (300 * x, weight, bias), 1e-5)


@pytest.mark.parametrize("name", FUSED)
def test_nan_shows_in_its_own_line_only(name):
    make, sizes = SIZES[name]
    inputs = make(*sizes[1])
    for x in inputs:
        if x.ndim > 2:
            dirty = [t.index_fill(0, torch.tensor(0), math.nan) if t is x else t for t in inputs]
            y, dx, *_ = results(name, "numba", dirty)
            assert y[0].isnan().any() and y[1:].isfinite().all() and dx[1:].isfinite().all()


@pytest.mark.parametrize("name", FUSED)
def test_registered_with_torch(name):
    make, sizes = SIZES[name]
    inputs = [x.requires_grad_() for x in make(*sizes[1])]
    verdicts = torch.library.opcheck(getattr(torch.ops.td, name), (inputs, "numba", []))
    assert set(verdicts.values()) == {"SUCCESS"}
    y = OPS[name].run("numba", *inputs)
    (first,) = torch.autograd.grad(y.square().sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()


@pytest.mark.parametrize("name", ["selective_scan", "ssd", "diagonal_scan"])
def test_the_torch_forms_keep_no_state_per_position(name):
    size = {"ssd": (2, 64, 1, 64, 1, 64)}.get(name, (2, 64, 32, 64))
    inputs = [x.requires_grad_() for x in SIZES[name][0](*size)]
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        OPS[name].run("torch", *inputs)
    allowed = 4 if name == "ssd" else 1  # ssd keeps its chunks' matrices
    assert 0 < sum(kept.values()) <= allowed * sum(x.nbytes for x in inputs)


@pytest.mark.parametrize(
    ("L", "S", "P", "causal"),
    [
        (1, 1, 1, True),
        (37, 37, 3, True),
        (7, 7, 35, False),
        (3, 19, 16, False),
        (37, 18, 35, False),
        (35, 5, 32, False),
    ],
)
@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_attention_equals_its_reference(backend, L, S, P, causal, monkeypatch):
    monkeypatch.setattr("td_core.ops.attention.torch_backend.MOST_LINES", 2)
    qkv = [(2 * randn(5, 2, n, P)).requires_grad_() for n in (L, S, S)]
    for mask in (None, (rand(5, S) < 0.5) & (torch.arange(5) > 0)[:, None]):
        y = OPS["attention"].attend(backend, *qkv, mask, causal)
        exact = OPS["attention"].attend("reference", *[t.double() for t in qkv], mask, causal)
        got, want = ([t, *torch.autograd.grad(t.sin().sum(), qkv)] for t in (y, exact.float()))
        torch.testing.assert_close(got, want, atol=5e-5, rtol=1e-5)


def test_attention_is_registered_with_torch():
    inputs = [*(randn(2, 5, 3, 4, requires_grad=True) for _ in range(3)), rand(2, 5, 5) < 0.5]
    verdicts = torch.library.opcheck(torch.ops.td.attention, (inputs, "numba", []))
    assert set(verdicts.values()) == {"SUCCESS"}


def test_a_failure_on_any_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        at_once(lambda job: 1 / (job - 2), 3)


class InWorker(torch.utils.data.Dataset):
    def __init__(self, inputs):
        self.inputs = inputs

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return OPS["causal_conv"].run("numba", *self.inputs)


def test_kernels_run_in_a_forked_worker_after_running_here():
    data = InWorker(conv_inputs(6, 9, 20, 4))
    here = data[0]
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=1, timeout=60, multiprocessing_context="fork"
    )
    assert torch.equal(next(iter(loader)), here)


@pytest.mark.full
@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_kernels_on_a_cpu_with_narrower_vectors(cpu, tmp_path):
    if cpu == "haswell" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    env["NUMBA_CACHE_DIR"] = str(tmp_path)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        *(
            str(Path(__file__).parents[1] / f"{name}.py")
            for name in ("dispatch/test_stand_ins", "dispatch/test_inner", "test_add_norm")
        ),
        "-k",
        "(equal_the_reference and not torch) or equals_its_reference or equals_the_reference",
    ]
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[4], capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
