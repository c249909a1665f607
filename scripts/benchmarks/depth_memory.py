"""The depth memory's accuracy, memory and speed on the CPU, as Markdown tables.

    python -m scripts.benchmarks.depth_memory [accuracy] [memory] [speed] [--quick]

Only ``speed`` needs a quiet machine. Its models take turns, and each figure is a median of ratios.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor, nn

import td_core as td
from scripts.benchmarks.measuring import kept_bytes, table
from td_core.ops.depth_window import depth_window
from td_core.ops.depth_window.reference import Sublayer

DEFAULT = td.DepthMemory()
# A row's label, options and backend.
VARIANTS = [
    ("no memory", None, "auto"),
    ("memory", DEFAULT, "auto"),
    ("delta rule", replace(DEFAULT, rule="delta"), "auto"),
    ("torch backend", DEFAULT, "torch"),
    ("plain autograd", replace(DEFAULT, reversible=False), "auto"),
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
    cells, width, K = 256, 8, DEFAULT.key_dim
    memory, x = DEFAULT.build(width, writes - 1), torch.randn(cells, width)
    memory.requires_grad_(False).lambda_logit.fill_(-1e4)
    # Every write has the same network, with gates from shut to wide open.
    for weight in (memory.w1, memory.w2, memory.wg):
        weight.copy_(torch.randn(weight.shape[1:]) / 2)
    running: Any = depth_window.begin(backend, x, memory.weights(), "rls", DEFAULT.window)
    (i, j), least = torch.triu_indices(K, K), []
    for write in range(writes):
        running.write(wobble * torch.randn_like(x) if write else x)
        upper = torch.zeros(cells, K, K, dtype=torch.float64)
        if backend == "numba":  # By tiles of 16 cells, P's triangle follows M.
            tiles = running.state[:-1].view(-1, width * K + len(i), 16)
            upper[:, i, j] = tiles[:, width * K :].mT.flatten(0, 1).double()
        else:
            upper[:, i, j] = running.P[:, :, 0].T.double()
        least.append(torch.linalg.eigvalsh(upper, UPLO="U").min())
    return float(torch.stack(least).min())


def accuracy(options: argparse.Namespace) -> None:
    width, side, backends = max(options.widths), options.side, ("numba", "torch")
    rows = [
        [backend, str(n), *[f"{gradient_error(backend, n, width, side, s):.1e}" for s in (1, 1000)]]
        for backend, n in (("numba", 1), ("torch", 1), ("torch", 4))
    ]
    header = ["Backend", "Window", "Even layers", "One layer 1,000 times the rest"]
    table("Float32 gradient error at 96 writes", header, rows)
    writes = (3, 17, 96)
    rows = [[b, *[f"{least_eigenvalue(b, n):.3f}" for n in writes]] for b in backends]
    header = ["Backend", *[f"{n} writes" for n in writes]]
    table("Least eigenvalue of P, with parallel keys and λ at its floor", header, rows)


def memory(arguments: argparse.Namespace) -> None:
    width, side, depths = max(arguments.widths), arguments.side, arguments.depths
    state = 2 * side * side * width * DEFAULT.key_dim * 4
    kept, peak = {}, {}
    for label, options, backend in VARIANTS:
        with td.use_backend(backend):
            kept[label] = [kept_bytes(*transformer(options, n, width, side)) for n in depths]
            peak[label] = [peak_bytes(*transformer(options, n, width, side)) for n in depths]
    rows = []
    for label, sizes in kept.items():
        added = [size - bare for size, bare in zip(sizes, kept["no memory"], strict=True)]
        per_write = (added[-1] - added[-2]) / (2 * (depths[-1] - depths[-2])) / state
        both = zip(sizes, peak[label], strict=True)
        rows.append([label, *[f"{a / 2**20:.0f} / {b / 2**20:.0f}" for a, b in both]])
        rows[-1].append(f"{per_write:.1%}")
    header = ["", *[f"{n} layers" for n in depths], "Each write adds, of one state"]
    table("MiB kept by forward / at the peak of a training step", header, rows)


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
    """One step towards a function of each cell's neighbour."""
    (model(x) - x.roll((1, 1), (1, -1)).sin()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@functools.lru_cache(1)
def trainee(
    options: td.DepthMemory | None, steps: int, layers: int, width: int, side: int
) -> tuple[nn.Module, torch.optim.Optimizer, Tensor]:
    """A model that has trained for ``steps`` on a small lattice, which takes the same weights.

    Fresh weights have gates of exactly 1 and tiny hidden units, which could flatter a kernel.
    """
    small, x = transformer(options, layers, width, 4)
    optimizer = torch.optim.AdamW(small.parameters(), lr=2e-3, fused=True)
    for _ in range(steps):
        training_step(small, optimizer, torch.randn_like(x))
    model, x = transformer(options, layers, width, side)
    model.load_state_dict(small.state_dict())
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4), x


def timed_step(options: td.DepthMemory | None, backend: str, cpu: bool, *sizes: int) -> float:
    clock, trained = time.process_time if cpu else time.perf_counter, trainee(options, *sizes)
    start = clock()
    with td.use_backend(backend):
        training_step(*trained)
    return clock() - start


def speed(options: argparse.Namespace) -> None:
    """Each model has a process of its own.

    In a shared one, the allocator keeps the smallest model's pages and returns the others', so only
    those would pay for page faults.
    """
    variants, layers = VARIANTS[: options.variants], max(options.depths)
    rows = [[label] for label, _, _ in variants]
    for width in options.widths:
        processes = [ProcessPoolExecutor(1, get_context("spawn")) for _ in variants]
        sizes = (options.cpu_seconds, options.trained_steps, layers, width, options.side)
        rounds = [
            [
                process.submit(timed_step, *variant[1:], *sizes).result()
                for process, variant in zip(processes, variants, strict=True)
            ]
            for _ in range(2 + options.rounds)
        ][2:]
        for i, row in enumerate(rows):
            share = statistics.median(seconds[0] / seconds[i] for seconds in rounds)
            row.append(f"{share:.0%} ({1000 * statistics.median(s[i] for s in rounds):.0f} ms)")
        for process in processes:
            process.shutdown()
    title = (
        f"Training throughput kept (time per AdamW step), with {layers} layers, on "
        f"{torch.get_num_threads()} thread(s)"
    )
    table(title, ["", *[f"Width {width}" for width in options.widths]], rows)


def main() -> None:
    parts: dict[str, Any] = {"accuracy": accuracy, "memory": memory, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    add("--widths", type=int, nargs="+", default=[64, 256], help="only speed takes them all")
    add("--depths", type=int, nargs="+", default=[4, 8, 16], help="only memory takes them all")
    add("--side", type=int, default=32, help="of the square lattice")
    add("--variants", type=int, default=3, help=f"time this many, of {len(VARIANTS)}")
    add("--rounds", type=int, default=7, help="the timed steps of each model")
    add("--trained-steps", type=int, default=60, help="how long each model trains before that")
    add("--cpu-seconds", action="store_true", help="time by the process's clock")
    add("--quick", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts):
        parser.error(f"choose from {', '.join(parts)}")
    if arguments.quick:
        vars(arguments).update(widths=[16], side=2, depths=[1, 2], trained_steps=2)
    print(f"Transformers with mlp_ratio=4, on 2 x {arguments.side} x {arguments.side} cells.")
    for name in arguments.parts or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
