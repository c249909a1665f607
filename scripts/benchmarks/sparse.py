"""A GRU's training step on sparse lattices, beside the dense lattice of the same shape."""

import argparse
from collections.abc import Iterator

import torch

import td_core as td
from data_modules import TableSource
from scripts.benchmarks.measuring import both_passes, medians, table, use_threads

WIDTH, LAYERS, BATCH, STEPS, ROUNDS = 32, 8, 2, 14, 7


def rows() -> Iterator[list[str]]:
    flights = TableSource("example://flights", ["origin", "carrier", "dest"], "date").lattice
    shuffled = flights.valid.flatten()[torch.randperm(flights.n_cells)].view(flights.shape)
    dense = td.Lattice(flights.shape, time=True)
    cases = {
        "Dense": (dense, "zero"),
        "The flights' cells, `zero`": (flights, "zero"),
        "The flights' cells, `skip`": (flights, "skip"),
        "As many cells at random, `skip`": (td.Lattice(dense.shape, None, shuffled, True), "skip"),
    }
    # Every model takes and gives the dense form, so packing counts against the sparse ones.
    x = torch.randn(BATCH, STEPS, *dense.shape, WIDTH)
    specs = [{"lattice": lattice, "absent": absent} for lattice, absent in cases.values()]
    shared = {"kind": "gru", "d_model": WIDTH, "n_layers": LAYERS}
    seconds = medians([both_passes(td.build({"model": shared | s}), x) for s in specs], ROUNDS)
    for (name, (lattice, _)), taken in zip(cases.items(), seconds, strict=True):
        density = lattice.n_valid / lattice.n_cells
        yield [name, f"{density:.1%}", f"{1000 * taken:.0f}", f"{seconds[0] / taken:.1f}x"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2, help="with 1, the clock is CPU time")
    use_threads(parser.parse_args().threads)
    torch.manual_seed(0)
    title = (
        f"GRU of width {WIDTH}, {LAYERS} layers, on {BATCH} x {STEPS} steps of 3 x 16 x 105 cells"
    )
    table(title, ["Lattice", "Density", "ms", "Speed"], rows())
