"""Our models beside torch-dimensions 0.3.1 at its fastest settings, on a CPU.

Install the peer first: pip install --no-deps torch-dimensions==0.3.1 einops
"""

import argparse
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch_dimensions as peer
from torch import nn

import td_core as td
from scripts.benchmarks.measuring import Work, both_passes, kept_bytes, medians, table, use_threads
from td_core.ops.linear import linear

WIDTH, LAYERS = 64, 4
PLAN = {"type": "cyclic", "bidirectional": False}  # the sweeps that the peer makes
# The class's name in both libraries, our options, and the peer's.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "Mamba-1": ("Mamba", {}, {"portable": True}),
    "Mamba-2": ("Mamba", {"version": 2}, {"version": 2, "mixer_kwargs": {"chunk_size": 32}}),
    "Mamba-3": ("Mamba", {"version": 3}, {"version": 3}),
    "S4D": ("S4D", {}, {"portable": True}),
    "S4": ("S4", {}, {"portable": True}),
    "GRU": ("GRU", {}, {}),
    "LSTM": ("LSTM", {}, {}),
    "Transformer": ("Transformer", {"mlp_ratio": 2}, {}),
}
WORK = {"grid": (8, 32, 32), "line": (1, 4096), "rank4": (2, 8, 8, 8, 8)}


def ours(name: str, shape: Sequence[int]) -> nn.Module:
    kind, options, _ = MODELS[name]
    return getattr(td, kind)(WIDTH, LAYERS, td.Lattice(shape), plan=PLAN, **options)


def theirs(name: str, shape: Sequence[int]) -> nn.Module:
    kind, _, options = MODELS[name]
    return getattr(peer, kind)(WIDTH, LAYERS, peer.Lattice(tuple(shape)), **options)


def bare_products(model: nn.Module, rows: int, backend: str) -> Work:
    """The three products of each weight matrix in a training step, and nothing else."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.RNNBase)]
    weights = [weight for layer in layers for weight in layer.parameters() if weight.ndim == 2]
    sides = {n for weight in weights for n in weight.shape}
    values = {n: torch.randn(rows, n, requires_grad=True) for n in sides}
    product = partial(linear.run, backend)

    def work() -> None:
        for weight in weights:
            grad, x = (values[n] for n in weight.shape)
            torch.autograd.grad(product(x, weight), [x, weight], grad.detach())

    return work


def versus(names: Sequence[str], size: Sequence[int], rounds: int) -> Iterator[list[str]]:
    x = torch.randn(*size, WIDTH)
    for name in names:
        pair = ours(name, size[1:]), theirs(name, size[1:])
        bare = [bare_products(pair[0], x.shape[:-1].numel(), b) for b in ("torch", "numba")]
        times = medians([*(both_passes(model, x) for model in pair), *bare], rounds)
        seconds, products = times[:2], min(times[2:])
        kept = [kept_bytes(model, x) / 2**20 for model in pair]
        yield [
            name,
            " / ".join(f"{sum(p.numel() for p in m.parameters()) / 1e3:.0f}k" for m in pair),
            " / ".join(f"{1000 * s:.0f}" for s in seconds),
            f"{seconds[1] / seconds[0]:.2f}x",
            " / ".join(f"{s / products:.1f}" for s in seconds),
            " / ".join(f"{mib:.0f}" for mib in kept),
            f"{kept[0] / kept[1]:.2f}",
        ]


def scaling(names: Sequence[str], rounds: int) -> Iterator[list[str]]:
    """Gathering is timed as the same stack's branches around a mixer that does nothing."""
    x, large = torch.randn(8, 32, 32, WIDTH), torch.randn(8, 10, 32, 32, WIDTH)
    moves = td.AxialScan(WIDTH, LAYERS, td.Lattice((32, 32)), mixer=nn.Identity).stack.branches
    packed = x.flatten(1, 2).requires_grad_()

    def gather() -> None:
        for branch in moves:
            torch.autograd.grad(branch(packed), packed, packed.detach())

    for name in names:
        works = [both_passes(ours(name, t.shape[1:-1]), t) for t in (x, large)]
        step, larger, gathering = medians([*works, gather], max(1, rounds // 3))
        yield [name, f"{gathering / step:.0%}", f"{larger / step:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=[*WORK, "scaling"], default=[*WORK, "scaling"]
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2, help="with 1, the clock is CPU time")
    arguments = parser.parse_args()
    # Where Triton is installed, the peer's Mamba-2 sends CPU tensors to it and fails.
    sys.modules["triton"] = None  # type: ignore[assignment]
    use_threads(arguments.threads)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "With n_layers=")
    for part in arguments.parts:
        if part in WORK:
            header = ["Model", "Parameters", "ms", "Our speed", "Over bare products"]
            header += ["MiB kept", "Our memory"]
            rows = versus(arguments.models, WORK[part], arguments.rounds)
            table(f"Ours / the peer's on {(*WORK[part], WIDTH)}", header, rows)
        else:
            header = ["Model", "Share spent gathering lines", "Time at ten times the cells"]
            table("Ours alone", header, scaling(arguments.models, arguments.rounds))


if __name__ == "__main__":
    main()
