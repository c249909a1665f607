"""What the CPU benchmarks share. Run one as: python -m scripts.benchmarks.NAME"""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

Work = Callable[[], object]
_clock = time.perf_counter


def use_threads(count: int) -> None:
    """Run on ``count`` threads. One thread is timed by its CPU time, which suits a busy machine."""
    global _clock
    torch.set_num_threads(count)
    _clock = time.process_time if count == 1 else time.perf_counter


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, row by row as they come."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def medians(works: Sequence[Work], rounds: int) -> list[float]:
    """Each work's median seconds. They take turns, after two rounds that are not counted."""

    def seconds(work: Work) -> float:
        start = _clock()
        work()
        return _clock() - start

    times = [[seconds(work) for work in works] for _ in range(2 + rounds)][2:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def both_passes(model: nn.Module, x: Tensor) -> Work:
    """One forward and backward pass."""

    def work() -> None:
        model.zero_grad()
        model(x).square().mean().backward()

    return work


def kept_bytes(model: nn.Module, x: Tensor) -> int:
    """The bytes that one forward pass keeps for backward, parameters apart."""
    kept = {}

    def pack(t: Tensor) -> Tensor:
        kept[t.untyped_storage().data_ptr()] = t.untyped_storage()
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        model(x)
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())
