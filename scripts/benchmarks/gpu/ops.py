"""Our Triton kernels one at a time, beside the torch path and the installed peers.

Each peer gets its inputs in the layout that it wants.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import td_core as td
from scripts.benchmarks.gpu.timing import DEVICE, DTYPE, LONGEST_SHORT_LINE, Result, Work, measured
from td_core.ops.causal_conv import causal_conv
from td_core.ops.gated_norm import gated_norm
from td_core.ops.norm_rotate import norm_rotate
from td_core.ops.selective_scan import selective_scan
from td_core.ops.ssd import ssd

OPS = {op.name: op for op in (selective_scan, ssd, causal_conv, gated_norm, norm_rotate)}

# The least speed wanted, as a multiple of a rival's: on short lines, and on longer ones.
TARGETS = {"torch": (3.0, None), "peer": (1.5, 1.0)}


def draw(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


wide = partial(draw, dtype=torch.float32)


def both_passes(function: Callable[..., Tensor], *inputs: Tensor) -> Work:
    """``function`` and its backward pass, run once already so that all is compiled."""
    leaves = [x.detach().contiguous().requires_grad_() for x in inputs]
    grad = torch.randn_like(function(*leaves))

    def work() -> object:
        return torch.autograd.grad(function(*leaves), leaves, grad)

    work()
    return work


def peer(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def op_inputs(M: int, L: int, E: int) -> dict[str, list[Tensor]]:
    """Inputs as a Mamba of inner width ``E`` gives them under autocast, at default state sizes."""
    x, H = draw(M, L, E), max(1, E // 64)
    dt, A = wide(M, L, H).sigmoid() / 10, -wide(E, 16).exp()
    B, C = draw(2, M, L, 1, 128)
    return {
        "selective_scan": [x, draw(M, L, E) - 4, A, *draw(2, M, L, 16), wide(E), draw(M, L, E)],
        "ssd": [x.view(M, L, H, -1), -dt, dt, dt, B, C, wide(H)],
        "causal_conv": [x, wide(E, 4), wide(E)],
        "gated_norm": [x[:, :, None], draw(M, L, 1, E), wide(1, E)],
        "norm_rotate": [B, wide(128), wide(H, 128), wide(M, L, H, 32)],
    }


def mamba_scan(inputs: Sequence[Tensor]) -> Work:
    scan = peer("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn")
    return both_passes(
        partial(scan, delta_softplus=True), *[t.mT if t.ndim == 3 else t for t in inputs]
    )


def mamba_ssd(inputs: Sequence[Tensor]) -> Work:
    scan = peer("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    x, _, dt, _, B, C, D = inputs
    chunk = 64 if x.shape[1] <= 64 else 256  # its default, unless most of that would be padding
    return both_passes(lambda *t: scan(*t[:5], chunk, t[5]), x, dt, -torch.ones_like(D), B, C, D)


def fla_ssd(inputs: Sequence[Tensor]) -> Work:
    """It has no skip and no input weight, and wants B and C for each head."""
    scan = peer("fla.ops.simple_gla", "chunk_simple_gla")
    x, a, _, _, B, C, _ = inputs
    q, k = (t.expand(-1, -1, x.shape[2], -1) for t in (C, B))
    return both_passes(lambda *t: scan(*t, scale=1.0)[0], q, k, x, a)


def fla_conv(inputs: Sequence[Tensor]) -> Work:
    convolve = peer("fla.modules.causal_conv1d", "causal_conv1d")
    return both_passes(lambda *t: convolve(*t, activation="silu")[0], *inputs)


def mamba_norm(inputs: Sequence[Tensor]) -> Work:
    norm = peer("mamba_ssm.ops.triton.layernorm_gated", "rmsnorm_fn")
    x, z, weight = (t.squeeze(-2) for t in inputs)
    gated = partial(norm, eps=1e-5, norm_before_gate=False)
    return both_passes(lambda x, z, weight: gated(x, weight, None, z), x, z, weight)


def our_op(name: str, backend: str, inputs: Sequence[Tensor]) -> Work:
    """The op as a model calls it, so a kernel that fails its first-use comparison gets no time."""

    def call(*leaves: Tensor) -> Tensor:
        with td.use_backend(backend):
            return OPS[name](*leaves)

    return both_passes(call, *inputs)


PEERS = [
    ("selective_scan", "mamba-ssm", mamba_scan),
    ("gated_norm", "mamba-ssm", mamba_norm),
    ("ssd", "flash-linear-attention", fla_ssd),
    ("causal_conv", "flash-linear-attention", fla_conv),
    ("ssd", "mamba-ssm", mamba_ssd),
]


def against(
    name: str,
    rival: str,
    prepare: Callable[[Sequence[Tensor]], Work],
    sizes: Sequence[tuple[int, int, int]],
    rounds: int,
) -> Iterator[Result]:
    short, long = TARGETS["torch" if rival == "torch" else "peer"]
    for M, L, E in sizes:
        inputs = op_inputs(M, L, E)[name]
        times = measured(partial(our_op, name, "triton", inputs), partial(prepare, inputs), rounds)
        target = short if L <= LONGEST_SHORT_LINE else long
        yield Result(name, f"{M} lines of {L}, {E} channels", rival, target, times)


def results(quick: bool) -> Iterator[Result]:
    rounds = 1 if quick else 5
    sizes = [(2, 3, 8)] if quick else [(2**17 // L, L, 512) for L in (16, 32, 64, 2048)]
    for name in OPS:
        yield from against(name, "torch", partial(our_op, name, "torch"), sizes, min(rounds, 3))
    for name, rival, prepare in PEERS:
        yield from against(name, rival, prepare, sizes, rounds)
