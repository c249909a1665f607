"""Whole backbones under autocast, beside mamba-ssm's blocks, and with the depth memory."""

import multiprocessing
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import td_core as td
from scripts.benchmarks.gpu import mamba_blocks
from scripts.benchmarks.gpu.timing import (
    DEVICE,
    DTYPE,
    LONGEST_SHORT_LINE,
    Result,
    Work,
    milliseconds,
    prepared,
)

MODELS: dict[str, Any] = {
    **{f"Mamba-{version}": partial(td.MambaND, version=version) for version in (1, 2, 3)},
    "S4D": td.S4D,
    "Transformer": td.Transformer,
}
# The input's shape, and the layers.
SIZES = [
    ((32, 64, 64, 256), 8),
    ((128, 14, 14, 384), 12),
    ((8, 16, 14, 14, 384), 12),
    ((8, 32, 32, 64), 4),
    ((1, 4096, 256), 4),
]
QUICK_SIZES = [((1, 24, 4), 2)]
# The least speed wanted, as a multiple of the rival's.
SHORT_TARGET, LONG_TARGET, MEMORY_TARGET = 2.0, 1.0, 0.85
DETAILS = ["Peak MiB", "Launches", "Over bare products"]
# Each holds a model's activations on the GPU while it compiles.
MOST_COMPILERS = 8
SECONDS_TO_COMPILE = 120


class Contender(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layers: int
    variant: str = "plain"  # or "memory", or "mamba-ssm"

    def build(self) -> nn.Module:
        memory = td.DepthMemory() if self.variant == "memory" else None
        with warnings.catch_warnings(action="ignore"):  # Few layers may leave out a direction.
            lattice = td.Lattice(self.shape[1:-1])
            model = MODELS[self.name](self.shape[-1], self.layers, lattice, memory=memory)
        return (mamba_blocks.like(model) if self.variant == "mamba-ssm" else model).to(DEVICE)

    def prepare(self) -> Work:
        """One pass, run once already. A kernel that fails its first-use comparison raises."""
        model, x = self.build(), torch.randn(self.shape, device=DEVICE, requires_grad=True)
        grad = torch.randn_like(x)

        def work() -> object:
            with td.use_backend("triton"), torch.autocast(DEVICE.type, DTYPE):
                y = model(x)
            return torch.autograd.grad(y, [x, *model.parameters()], grad.to(y.dtype))

        work()
        return work

    def bare_products(self) -> Work:
        """The three products of each weight matrix, and nothing else."""
        layers = [layer for layer in self.build().modules() if isinstance(layer, nn.Linear)]
        weights, rows = (
            [layer.weight.detach().to(DTYPE) for layer in layers],
            torch.Size(self.shape[:-1]).numel(),
        )
        sides = {n for weight in weights for n in weight.shape}
        values = {n: torch.randn(rows, n, device=DEVICE, dtype=DTYPE) for n in sides}

        def work() -> None:
            for weight in weights:
                grad, x = (values[n] for n in weight.shape)
                _ = x @ weight.T, grad @ weight, grad.T @ x

        return work


def results(quick: bool) -> Iterator[Result]:
    sizes, rounds = (QUICK_SIZES, 1) if quick else (SIZES, 3)
    rows = [Contender(name, *size) for size in sizes for name in MODELS]
    rows += [Contender(name, *sizes[0], "memory") for name in ("Mamba-2", "Transformer")]
    pairs = [(ours, _rival(ours)) for ours in rows]
    everyone = [*rows, *(rival for _, rival in pairs if rival)]
    _compile_side_by_side(everyone[-1:] if quick else everyone)
    for ours, rival in pairs:
        yield compare(ours, rival, rounds)


def compare(ours: Contender, rival: Contender | None, rounds: int) -> Result:
    """Our figures stand even where the rival cannot run."""
    work, size = ours.name, f"{ours.shape} x {ours.layers}"
    if isinstance(own := prepared("ours", ours.prepare), str):
        return Result(work, size, "", None, own)
    works, beside, target, lacking = [own], "", None, ""
    if ours.variant == "memory":
        work, beside, target = f"{work} with depth memory", "without", MEMORY_TARGET
    elif rival:
        beside = "mamba-ssm"
        target = SHORT_TARGET if max(ours.shape[1:-1]) <= LONGEST_SHORT_LINE else LONG_TARGET
    theirs = rival and prepared("theirs", rival.prepare)
    if isinstance(theirs, str):
        beside += f" ({theirs})"
    elif rival and theirs:
        works.append(theirs)
        lacking = mamba_blocks.lacking(ours.name) if rival.variant == "mamba-ssm" else ""
    *times, bare = milliseconds([*works, ours.bare_products()], rounds)
    figures = [map(_peak_mib, works), map(_launches, works), (f"{t / bare:.1f}" for t in times)]
    return Result(work, size, beside, target, times, [" / ".join(f) for f in figures], lacking)


def _rival(ours: Contender) -> Contender | None:
    if ours.variant == "memory":
        return ours._replace(variant="plain")
    return ours._replace(variant="mamba-ssm") if ours.name.startswith("Mamba") else None


def _compile_side_by_side(contenders: Sequence[Contender]) -> None:
    """Fill Triton's cache on disk. mamba-ssm then tunes its kernels with the GPU to itself."""
    # A stack of two layers per axis has every kernel of a deeper one.
    brief = [c._replace(layers=min(c.layers, 2 * len(c.shape[1:-1]))) for c in contenders]
    brief = [
        full if full.variant == "memory" else c for c, full in zip(brief, contenders, strict=True)
    ]
    slowest_first = sorted(dict.fromkeys(brief), key=lambda c: c.variant != "mamba-ssm")
    workers = min(MOST_COMPILERS, os.cpu_count() or 1)
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.map_async(_compile, slowest_first, chunksize=1).wait(SECONDS_TO_COMPILE)


def _compile(contender: Contender) -> None:
    prepared("", contender.prepare)
    torch.cuda.empty_cache()


def _peak_mib(work: Work) -> str:
    """Above what the models and their inputs hold."""
    if DEVICE.type != "cuda":
        return "-"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f}"


def _launches(work: Work) -> str:
    if DEVICE.type != "cuda":
        return "-"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    return str(sum(event.device_type == on_gpu for event in profile.events() or []))
