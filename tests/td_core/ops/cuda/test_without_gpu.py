"""What can be known of the Triton kernels with no GPU: they compute right, and they compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from td_core.ops.dispatch import OPS
from tests.td_core.ops.cuda.cases import INTERPRETED, depth_calls, inputs_of

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="these start the interpreter, or compile")

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
# What a block may use on the smallest GPUs of sm_80's family.
SHARED_BYTES = 99 * 1024

# For each kernel, the launch with the largest tiles and the most code.
LARGEST = [
    ("causal_conv", (4096, 32, 128, 8)),
    ("gated_norm", (64, 32, 1, 8192)),
    ("norm_rotate", (64, 32, 1, 1024, 2, 256)),
    ("selective_scan", (1, 2048, 128, 256)),
    ("ssd", (1, 2048, 2, 64, 1, 128)),
    ("depth_window", (999, 1, 300, 64)),
]
OTHERS = [
    *[("causal_conv", (9, 7, E, K)) for E, K in [(1, 1), (19, 4), (128, 4)]],
    *[("gated_norm", (9, 7, 2, W)) for W in (1, 19, 128, 2048)],
    *[("norm_rotate", (9, 7, 1, N, 2, N // 4)) for N in (1, 11, 128)],
    *[("selective_scan", (9, L, 19, N)) for L in (1, 999) for N in (1, 5)],
    *[("selective_scan", (4096, 32, 128, N)) for N in (16, 32, 64, 128)],
    *[("ssd", (4096, L, 2, 64, 1, 128)) for L in (16, 32, 64, 128)],
    *[("ssd", (9, L, 1, P, 1, N)) for L in (1, 99) for P, N in [(1, 1), (19, 5), (5, 19)]],
    *[("depth_window", (999, 2, D, K)) for D, K in [(1, 1), (19, 5), (64, 8), (128, 16), (64, 32)]],
]


def run_interpreted(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


def test_the_gpu_tests_pass_in_the_interpreter(request):
    """Triton reads the switch as it is imported, so they get a process of their own."""
    full = ["--full"] if request.config.getoption("--full") else []
    files = [HERE / f"test_{name}.py" for name in ("kernels", "depth_kernels", "offsets", "models")]
    assert " passed" in run_interpreted("-m", "pytest", "-qp", "no:cacheprovider", *full, *files)


@pytest.mark.full
def test_the_benchmark_runs_in_the_interpreter():
    report = run_interpreted(ROOT / "scripts/benchmarks/gpu.py", "--quick")
    assert all(name in report for name in ("selective_scan", "ssd", "causal_conv", "depth memory"))


def assert_compiles(name, sizes, arch, dtype=torch.float32):
    from tests.td_core.ops.cuda.compiler import compiling

    backend = OPS[name].module("triton")
    with compiling(arch) as kernels:
        if name == "depth_window":
            bare = dtype != torch.float32  # It has one dtype, so the other run has the delta rule.
            for kernel, arguments in depth_calls(*sizes, 0 if bare else 2, not bare, "meta"):
                getattr(backend, kernel)(*arguments)
        else:
            inputs = inputs_of(name, sizes, dtype, "meta")
            backend.backward(backend.forward(*inputs), *inputs)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert f".target sm_{arch}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(("name", "sizes"), LARGEST, ids=str)
def test_the_largest_launch_fits_shared_memory(name, sizes, arch):
    assert_compiles(name, sizes, arch)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [(80, torch.float32), (90, torch.float32), (80, torch.float16), (90, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize(("name", "sizes"), LARGEST + OTHERS, ids=str)
def test_other_launches_compile(name, sizes, arch, dtype):
    assert_compiles(name, sizes, arch, dtype)


def test_every_triton_backend_is_compiled_here():
    offered = {name for name, op in OPS.items() if "triton" in op.backends}
    assert offered == {name for name, _ in LARGEST}


@pytest.mark.full
@pytest.mark.parametrize(("name", "sizes"), LARGEST[:-1], ids=str)
def test_other_counts_and_lengths_of_lines_reuse_a_kernel(name, sizes):
    from tests.td_core.ops.cuda.compiler import compiling

    backend = OPS[name].module("triton")
    with compiling(90) as kernels:
        for M, L in [(1, 1), (4096, 16), (7, 13)]:
            backend.forward(*inputs_of(name, (M, L, *sizes[2:]), device="meta"))
    assert len(kernels) == 3 and len({kernel.hash for kernel in kernels}) == 1
