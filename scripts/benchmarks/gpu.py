"""Times our Triton kernels and the depth memory, and says which of their targets they meet.

The kernels run beside the torch path and the installed peers, and the memory beside a plain model.
Each figure is the median time of a forward and backward pass in bfloat16. Contenders alternate, and
each peer gets its inputs in the layout that it wants. Peers come last, as they tune themselves for
minutes. With TRITON_INTERPRET=1 and --quick it runs on a CPU, where the times mean nothing.
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import td_core as td
from td_core.ops.causal_conv import causal_conv
from td_core.ops.gated_norm import gated_norm
from td_core.ops.norm_rotate import norm_rotate
from td_core.ops.selective_scan import selective_scan
from td_core.ops.ssd import ssd

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
# Triton's interpreter cannot multiply bfloat16 matrices.
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
OPS = {op.name: op for op in (selective_scan, ssd, causal_conv, gated_norm, norm_rotate)}
Work = Callable[[], object]

# The least speed wanted, as a multiple of a rival's: on short lines, and on longer ones.
TARGETS = {"torch": (3.0, None), "peer": (1.5, 1.0)}
LONGEST_SHORT_LINE = 64
MEMORY_TARGET = 0.85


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


def milliseconds(contenders: Sequence[Work], rounds: int) -> list[float]:
    """Each one's median over alternating rounds, each of ``rounds`` passes in a row."""
    times: list[list[float]] = [[] for _ in contenders]
    finish = torch.get_device_module(DEVICE).synchronize
    for _ in range(rounds):
        for work, record in zip(contenders, times, strict=True):
            finish()
            start = time.perf_counter()
            for _ in range(rounds):
                work()
            finish()
            record.append((time.perf_counter() - start) * 1000 / rounds)
    return [statistics.median(record) for record in times]


class Result(NamedTuple):
    """One comparison. ``times`` is ours and theirs in milliseconds, or why there are none."""

    work: str
    size: str
    rival: str
    target: float | None  # the least that our speed should be, as a multiple of theirs
    times: Sequence[float] | str

    @property
    def verdict(self) -> str:
        if self.target is None:
            return "no target"
        if isinstance(self.times, str) or DEVICE.type != "cuda":
            return "not measured"
        return "met" if self.times[1] >= self.target * self.times[0] else "MISSED"

    def __str__(self) -> str:
        if isinstance(self.times, str):
            figures = [self.times, "", ""]
        else:
            ours, theirs = self.times
            figures = [f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}"]
        target = "" if self.target is None else f"{self.target:g}"
        return f"| {' | '.join([*self[:3], *figures, target, self.verdict])} |"


def measured(
    ours: Callable[[], Work], theirs: Callable[[], Work], rounds: int
) -> list[float] | str:
    """Both contenders' times, or which one failed and why. A failure must not cost later rows."""
    works = {}
    for whose, prepare in (("theirs", theirs), ("ours", ours)):
        try:
            works[whose] = prepare()
        except Exception as failure:  # A package may be absent, broken, or unfit for this GPU.
            reason = str(failure).partition("\n")[0]
            return f"{whose} did not run: {reason}"
    return milliseconds([works["ours"], works["theirs"]], rounds)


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


def depth_memory(kind: Any, shape: tuple[int, ...], layers: int, rounds: int) -> Result:
    """A training pass with the memory on, beside the same model with it off."""
    x = wide(*shape)

    def prepare(memory: td.DepthMemory | None) -> Work:
        model = kind(shape[-1], layers, lattice=td.Lattice(shape[1:-1]), memory=memory).to(DEVICE)

        def work() -> object:
            with td.use_backend("triton"), torch.autocast(DEVICE.type, DTYPE):
                loss = model(x).float().square().mean()
            return torch.autograd.grad(loss, list(model.parameters()))

        work()
        return work

    times = measured(partial(prepare, td.DepthMemory()), partial(prepare, None), rounds)
    work, size = f"{kind.__name__} with depth memory", f"{shape}, {layers} layers"
    return Result(work, size, "without", MEMORY_TARGET, times)


def results(quick: bool) -> Iterator[Result]:
    rounds = 1 if quick else 5
    sizes = [(2, 3, 8)] if quick else [(2**17 // L, L, 512) for L in (16, 32, 64, 2048)]
    shape, layers = ((1, 2, 2, 8), 4) if quick else ((32, 64, 64, 256), 8)
    for name in OPS:
        yield from against(name, "torch", partial(our_op, name, "torch"), sizes, min(rounds, 3))
    for kind in (td.Transformer, td.MambaND):
        yield depth_memory(kind, shape, layers, min(rounds, 3))
    for name, rival, prepare in PEERS:
        yield from against(name, rival, prepare, sizes, rounds)


def report(found: Iterable[Result]) -> bool:
    """Print each result as it comes, then the tally. Returns whether our side ran in all."""
    print("| Work | Size | Beside | Ours, ms | Theirs, ms | Our speed | Target | Verdict |")
    print("|---" * 8 + "|")
    verdicts: Counter[str] = Counter()
    sound = True
    for result in found:
        print(result, flush=True)
        verdicts[result.verdict] += 1
        if isinstance(result.times, str) and result.times.startswith("ours"):
            sound = False
    tally = (f"{verdicts[verdict]} {verdict}" for verdict in ("met", "MISSED", "not measured"))
    print(f"\nTargets: {', '.join(tally)}.")
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    quick = parser.parse_args().quick
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; TRITON_INTERPRET=1 with --quick needs none")
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "Triton's interpreter"
    print(f"{hardware}, torch {torch.__version__}, Triton {peer('triton', '__version__')}\n")
    sys.exit(not report(results(quick)))


if __name__ == "__main__":
    main()
