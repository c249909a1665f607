"""The activations that a rank keeps and the bytes that it sends, on a lattice that is split.

They are counted on CPU ranks. With ``--gpus``, a step is also timed on every GPU of this machine.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import td_core as td
from scripts.benchmarks.measuring import table
from td_core import internals

WIDTH, LAYERS = 32, 6
BACKBONES: dict[str, Any] = {
    "MambaND": {"kind": "mamba_nd"},
    "S4ND": {"kind": "s4_nd", "d_state": 8},
}


def _model(name: str, shape: tuple[int, ...]) -> Any:
    lattice = {"shape": shape, "names": ["lat", "lon", "level"], "periodic": ["lon"]}
    backbone = BACKBONES[name] | {"d_model": WIDTH, "n_layers": LAYERS, "lattice": lattice}
    features = {"values": 5, "outputs": 5}
    return td.build({"model": backbone, "readout": "per_cell", "features": features})


def _measure(rank: int, ranks: int, name: str, device: str, folder: str) -> None:
    backend, shape = ("gloo", (45, 90, 3)) if device == "cpu" else ("nccl", (181, 360, 13))
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    model = whole = _model(name, shape).to(device)
    model = td.SplitModel(whole).share if ranks > 1 else whole
    x, kept = torch.randn(1, model.lattice.n_valid, 5, device=device), {}
    counts = {"exchanges": 0, "sent": 0}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def send(rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
        counts["exchanges"] += 1
        counts["sent"] += 2 * (sum(sent) - sent[rank]) * rows[0].nbytes  # and as much in backward
        return exchange(rows, received, sent, group)

    exchange = internals.all_to_all
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, mock.patch.object(internals, "all_to_all", send):
        loss = (model(x) - x).square().sum()
    found: dict[str, float] = {
        "kept": sum(kept.values()),
        "stream": x[..., 0].nbytes * WIDTH,
        **counts,
    }
    if device == "cuda":
        loss.backward()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(10):
            (model(x) - x).square().sum().backward()
        torch.cuda.synchronize()
        found["seconds"] = (time.perf_counter() - began) / 10
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def fullest_rank(name: str, ranks: int, device: str) -> dict[str, float]:
    """Each count's maximum over the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        given, start = (ranks, name, device, folder), "fork" if device == "cpu" else "spawn"
        torch.multiprocessing.start_processes(_measure, given, ranks, start_method=start)
        found = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    return {key: max(each[key] for each in found) for key in found[0]}


def rows(sizes: Iterable[int], device: str) -> Iterable[list[str]]:
    """One device first, as the others' yardstick."""
    for name in BACKBONES:
        one = fullest_rank(name, 1, device)
        for ranks in sizes:
            own = fullest_rank(name, ranks, device)
            ratios = [own["kept"] / one["kept"], own["sent"] / own["stream"]]
            ratios += [one["seconds"] / own["seconds"] / ranks] if "seconds" in own else []
            counts = [name, str(ranks), str(own["exchanges"]), f"{own['sent'] / 1e6:.2f}"]
            yield [*counts, *(f"{ratio:.3f}" for ratio in ratios)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", action="store_true")
    heads = [
        "backbone",
        "ranks",
        "exchanges",
        "MB sent",
        "activations, of one's",
        "sent, in streams",
    ]
    if not parser.parse_args().gpus:
        table("The fullest rank, in a step", heads, rows((2, 4), "cpu"))
    elif (count := torch.cuda.device_count()) > 1:
        table("The fullest rank, in a step", [*heads, "efficiency"], rows((count,), "cuda"))
    else:
        print("Splitting a lattice takes two GPUs or more.")
