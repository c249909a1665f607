"""The depth memory's accuracy, memory and speed on the CPU, as Markdown tables.

    python -m scripts.benchmarks.depth_memory [accuracy] [memory] [speed] [--quick]

Only ``speed`` needs a quiet machine. Its models take turns, and each figure is a ratio of medians.
"""

import argparse
import functools
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor, nn

import td_core as td
from scripts.benchmarks.measuring import kept_bytes, medians, table
from td_core.ops.depth_window import depth_window
from td_core.ops.depth_window.reference import Sublayer

DEFAULT = td.DepthMemory()
# A row's label, options and backend.
VARIANTS = [
    ("plain autograd", replace(DEFAULT, reversible=False), "auto"),
    *[(f"window {n}", replace(DEFAULT, window=n), "auto") for n in (1, 2, 4, 8)],
    ("window all", replace(DEFAULT, window=10**6), "auto"),
    ("window 4, delta rule", replace(DEFAULT, rule="delta"), "auto"),
    ("window 4, torch backend", DEFAULT, "torch"),
]


def transformer(
    memory: td.DepthMemory | None, layers: int, width: int, side: int
) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model = td.Transformer(width, layers, td.Lattice((side, side)), mlp_ratio=4, memory=memory)
    return model, torch.randn(2, side, side, width)


def peak_bytes(model: nn.Module, x: Tensor) -> int:
    """The most that torch has allocated during a forward and a backward pass."""
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x).square().mean().backward()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([change for _, change in changes]).cumsum(0).max())


def gradient_error(backend: str, window: int, width: int, cells: int, spike: float) -> float:
    """The worst tensor's largest error over its largest value, against float32 plain autograd.

    There are 96 writes, and the middle sublayer's output is ``spike`` times the others'.
    """
    torch.manual_seed(0)
    memory, depth = replace(DEFAULT, window=window).build(width, 95), 95
    linears = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
    x, dy = torch.randn(cells, width, requires_grad=True), torch.randn(cells, width)

    def sublayer(i: int) -> Sublayer:
        scale = spike if i == depth // 2 else 1
        return lambda h: scale * linears[i](nn.functional.layer_norm(h, (width,)))

    def gradients(backend: str) -> Sequence[Tensor]:
        with td.use_backend(backend):
            y = memory(x, [sublayer(i) for i in range(depth)])
        return torch.autograd.grad(y, [x, *memory.parameters(), *linears.parameters()], dy)

    pairs = zip(gradients(backend), gradients("reference"), strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())


def least_eigenvalue(backend: str, writes: int, wobble: float = 0.0) -> float:
    """``P``'s least eigenvalue ever, with λ at its floor and keys parallel up to ``wobble``."""
    torch.manual_seed(0)
    cells, K = 256, DEFAULT.key_dim
    lam = torch.tensor([DEFAULT.build(8, writes - 1).floor])
    i, j = torch.triu_indices(K, K)
    P = (i == j).float()[:, None, None].repeat(1, cells, 1)
    raw, least = torch.randn(cells, 1, 2, K + 1), []
    raw[..., K] *= 4  # gates from shut to wide open
    for _ in range(writes):
        P = depth_window.module(backend).gain(raw + wobble * torch.randn_like(raw), lam, lam, P)[3]
        upper = torch.zeros(cells, K, K, dtype=torch.float64)
        upper[:, i, j] = P[:, :, 0].T.double()
        least.append(torch.linalg.eigvalsh(upper, UPLO="U").min())
    return float(torch.stack(least).min())


def accuracy(width: int, side: int, depths: Sequence[int]) -> None:
    backends = ("torch", "numba")
    rows = [
        [backend, str(n), *[f"{gradient_error(backend, n, width, side, s):.1e}" for s in (1, 1000)]]
        for backend in backends
        for n in (1, 4)
    ]
    header = ["Backend", "Window", "Even layers", "One layer 1,000 times the rest"]
    table("Float32 gradient error at 96 writes", header, rows)
    writes = (3, 17, 96)
    rows = [[b, *[f"{least_eigenvalue(b, n):.3f}" for n in writes]] for b in backends]
    header = ["Backend", *[f"{n} writes" for n in writes]]
    table("Least eigenvalue of P, with parallel keys and λ at its floor", header, rows)


def memory(width: int, side: int, depths: Sequence[int]) -> None:
    state = 2 * side * side * width * DEFAULT.key_dim * 4
    kept, peak = {}, {}
    for label, options, backend in [("no memory", None, "auto"), *VARIANTS]:
        with td.use_backend(backend):
            kept[label] = [kept_bytes(*transformer(options, n, width, side)) for n in depths]
            peak[label] = [peak_bytes(*transformer(options, n, width, side)) for n in depths]
    rows = []
    for label, sizes in kept.items():
        added = [size - bare for size, bare in zip(sizes, kept["no memory"], strict=True)]
        per_write = (added[-1] - added[-2]) / (2 * (depths[-1] - depths[-2])) / state
        both = zip(sizes, peak[label], strict=True)
        rows.append([label, *[f"{a / 2**20:.0f} / {b / 2**20:.0f}" for a, b in both]])
        rows[-1].append(f"{per_write:.0%}")
    header = ["", *[f"{n} layers" for n in depths], "Each write adds, of one state"]
    table("MiB kept by forward / at the peak of a training step", header, rows)


@functools.lru_cache(1)
def trainee(options: td.DepthMemory | None, *size: int) -> tuple[nn.Module, Tensor, Any]:
    model, x = transformer(options, *size)
    return model, x, torch.optim.AdamW(model.parameters(), lr=1e-4)


def training_step(options: td.DepthMemory | None, backend: str, *size: int) -> None:
    model, x, optimizer = trainee(options, *size)
    with td.use_backend(backend):
        model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def speed(width: int, side: int, depths: Sequence[int]) -> None:
    """Each model has a process of its own.

    In a shared one, the allocator keeps the smallest model's pages and returns the others', so only
    those would pay for page faults.
    """
    variants = [("no memory", None, "auto"), *VARIANTS]
    rows = [[label] for label, _, _ in variants]
    processes = [ProcessPoolExecutor(1, get_context("spawn")) for _ in variants]

    def step(i: int, layers: int) -> None:
        processes[i].submit(training_step, *variants[i][1:], layers, width, side).result()

    for layers in depths:
        steps = [functools.partial(step, i, layers) for i in range(len(variants))]
        seconds = medians(steps, 9 if layers == 8 else 4)
        for row, median in zip(rows, seconds, strict=True):
            row.append(f"{seconds[0] / median:.0%} ({1000 * median:.0f} ms)")
    for process in processes:
        process.shutdown()
    title = f"Training throughput kept (time per AdamW step), on {torch.get_num_threads()} threads"
    table(title, ["", *[f"{n} layers" for n in depths]], rows)


def main() -> None:
    parts: dict[str, Any] = {"accuracy": accuracy, "memory": memory, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts):
        parser.error(f"choose from {', '.join(parts)}")
    width, side, depths = (16, 2, (1, 2)) if arguments.quick else (256, 32, (4, 8, 16))
    print(f"Transformer of width {width}, mlp_ratio=4, on 2 x {side} x {side} cells.")
    for name in arguments.parts or parts:
        parts[name](width, side, depths)


if __name__ == "__main__":
    main()
