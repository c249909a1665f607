"""The Triton kernels compile with no GPU, and their code is what it should be."""

import pytest
import torch

from td_core.ops.dispatch.backends import OPS
from tests.td_core.ops.cuda.cases import INTERPRETED, depth_calls, inputs_of, passes_of

compiler = pytest.importorskip("tests.td_core.ops.cuda.compiler")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

# What a block may use on the smallest GPUs of sm_80's family.
SHARED_BYTES = 99 * 1024

# For each kernel, the launch with the largest tiles and the most code.
LARGEST = [
    ("causal_conv", (4096, 32, 128, 8)),
    ("gated_norm", (64, 32, 1, 8192)),
    ("norm_rotate", (64, 32, 1, 1024, 2, 256)),
    ("selective_scan", (1, 2048, 128, 256)),
    ("ssd", (1, 2048, 2, 64, 1, 128)),
    ("rotary", (64, 32, 2, 2048)),
    ("long_conv", (4096, 128, 256, 1)),
    ("mamba1_inner", (4096, 16, 128, 4, 4, 16, 0)),
    ("mamba2_inner", (4096, 16, 2, 64, 1, 128, 4, 6)),
    ("mamba3_inner", (4096, 16, 2, 64, 1, 128, 32, 2)),
    ("diagonal_response", (4, 128, 256, 1024)),
    ("add_norm", (999, 8192)),
    ("depth_window", (999, 1, 300, 64)),
]
# Heads, channels, groups and states: the least, ragged ones, the quick start's, a Mamba-3's.
SSD_WIDTHS = [(1, 1, 1, 1), (3, 19, 1, 37), (1, 32, 1, 8), (4, 64, 4, 16)]
OTHERS = [
    *[("causal_conv", (9, 7, E, K)) for E, K in [(1, 1), (19, 4), (128, 4)]],
    *[("gated_norm", (9, 7, 2, W)) for W in (1, 19, 128, 2048)],
    *[("norm_rotate", (9, 7, 1, N, 2, N // 4)) for N in (1, 11, 128)],
    *[("selective_scan", (9, L, 19, N)) for L in (1, 999) for N in (1, 5)],
    *[("selective_scan", (4096, 32, 128, N)) for N in (16, 32, 64, 128)],
    *[("ssd", (4096, L, 2, 64, 1, 128)) for L in (16, 32, 64)],
    *[("ssd", (9, L, *widths)) for L in (1, 99) for widths in SSD_WIDTHS],
    *[("add_norm", (999, width)) for width in (1, 19, 384)],
    *[("rotary", (9, 7, 2, P)) for P in (1, 19, 64)],
    *[("long_conv", (9, 7, E, 0)) for E in (1, 19)],
    *[("diagonal_response", (1, 7, 3, N)) for N in (1, 32)],
    ("mamba1_inner", (9, 999, 19, 4, 2, 5, 2)),
    *[("mamba2_inner", (9, L, 12, 64, 1, 128, 4, 4)) for L in (14, 64, 999)],
    ("mamba2_inner", (9, 28, 1, 32, 1, 8, 4, 7)),
    *[("mamba3_inner", (9, L, 12, 64, 1, 128, 32, 4)) for L in (14, 64, 999)],
    ("mamba3_inner", (9, 7, 3, 19, 1, 5, 0, 3)),
    *[("depth_window", (999, 2, D, K)) for D, K in [(1, 1), (19, 5), (64, 8), (128, 16), (64, 32)]],
]


def compiled(name, sizes, arch, dtype):
    """The kernels of both passes."""
    backend = OPS[name].module("triton")
    with compiler.compiling(arch) as kernels:
        if name == "depth_window":
            bare = dtype != torch.float32  # It has one dtype, so the other run has the delta rule.
            for kernel, arguments in depth_calls(*sizes, 0 if bare else 2, not bare, "meta"):
                getattr(backend, kernel)(*arguments)
        else:
            passes_of(name, sizes, dtype, "meta")()
    assert len(kernels) >= 2
    return kernels


def check(name, sizes, arch, dtype):
    """Only ssd multiplies matrices: never by wgmma or tcgen05, and in bf16 if it is given that."""
    for kernel in compiled(name, sizes, arch, dtype):
        is_ssd = ".ssd." in kernel.src.fn.__module__
        expected = {("mma", "bf16" if dtype == torch.bfloat16 else "tf32")} if is_ssd else set()
        assert f".target sm_{arch}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        assert compiler.products(kernel) == expected, f"{kernel.name} has other products"
        if is_ssd:
            assert ".f64" not in kernel.asm["ptx"], kernel.name
        if is_ssd and kernel.name != "forward":
            assert not compiler.spilled_bytes(kernel), f"{kernel.name} spills"


@pytest.mark.parametrize(("name", "sizes"), LARGEST, ids=str)
def test_the_largest_launch_on_hopper(name, sizes):
    check(name, sizes, 90, torch.bfloat16 if name == "ssd" or "inner" in name else torch.float32)


def test_a_line_of_two_tiles_on_ampere():
    check("ssd", (4096, 64, 2, 64, 1, 128), 80, torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [(80, torch.float32), (90, torch.float32), (80, torch.float16), (90, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize(("name", "sizes"), LARGEST + OTHERS, ids=str)
def test_other_launches(name, sizes, arch, dtype):
    check(name, sizes, arch, dtype)


@pytest.mark.full
@pytest.mark.parametrize("arch", [80, 100])
@pytest.mark.parametrize("widths", [(2, 64, 1, 128), (1, 32, 1, 8)], ids=str)
def test_the_chunked_scan_in_bfloat16_on_other_gpus(widths, arch):
    check("ssd", (9, 99, *widths), arch, torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize(
    ("setting", "value", "complaint"),
    [
        ("WIDEST_TILE", 64, "forward has other products"),
        ("_products", lambda *_: "tf32", "forward has other products"),
        ("MOST_REGISTERS", 32, "backward spills"),
    ],
    ids=["wgmma", "widened", "spills"],
)
def test_each_fault_would_be_noticed(setting, value, complaint, monkeypatch):
    monkeypatch.setattr(OPS["ssd"].module("triton"), setting, value)
    with pytest.raises(AssertionError, match=complaint):
        check("ssd", (9, 64, 2, 64, 1, 64), 90, torch.bfloat16)


def test_every_triton_backend_is_compiled_here():
    offered = {name for name, op in OPS.items() if "triton" in op.backends}
    assert offered == {name for name, _ in LARGEST}


@pytest.mark.full
@pytest.mark.parametrize(("name", "sizes"), LARGEST[:7], ids=str)
def test_other_counts_and_lengths_of_lines_reuse_a_kernel(name, sizes):
    backend = OPS[name].module("triton")
    with compiler.compiling(90) as kernels:
        for M, L in [(1, 1), (4096, 16), (7, 13)]:
            backend.forward(*inputs_of(name, (M, L, *sizes[2:]), device="meta"))
    assert len(kernels) == 3 and len({kernel.hash for kernel in kernels}) == 1
