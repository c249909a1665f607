"""The cost of ``model.step`` early and late in a stream, and of rerunning the history instead."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial

import torch

import td_core as td
from scripts.benchmarks.measuring import medians, table, use_threads

WIDTH, LAYERS, SHAPE = 32, 6, (8, 8)
MODELS = {
    "GRU": td.GRU,
    "LSTM": td.LSTM,
    "Mamba-1": td.Mamba,
    "Mamba-2": partial(td.Mamba, version=2),
    "Mamba-3": partial(td.Mamba, version=3),
    "S4D": td.S4D,
    "S4": td.S4,
    "S5": td.S5,
    "TCN": td.TCN,
    "Transformer": td.Transformer,
}


@torch.no_grad()
def rows(names: Sequence[str], batch: int) -> Iterator[list[str]]:
    x = torch.randn(batch, 1001, *SHAPE, WIDTH)
    for name in names:
        make = MODELS[name]
        model = make(WIDTH, LAYERS, td.Lattice(SHAPE, time=True)).eval()  # type: ignore[operator]
        steps = [partial(model.step, x[:, t], model.prefill(x[:, :t])[1]) for t in (10, 1000)]
        early, late = medians(steps, 30)
        (rerun,) = medians([partial(model, x[:, :512])], 3)
        times = [f"{1000 * seconds:.1f}" for seconds in (early, late, rerun)]
        yield [name, *times, f"{late / early:.2f}", f"{rerun / late:.0f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--threads", type=int, default=2, help="with 1, the clock is CPU time")
    arguments = parser.parse_args()
    use_threads(arguments.threads)
    torch.manual_seed(0)
    header = ["Model", "ms at t = 10", "At 1,000", "Rerunning 512", "Late / early", "Saving"]
    for batch in arguments.batches:
        title = f"Width {WIDTH}, {LAYERS} layers, {batch} x {SHAPE} cells"
        table(title, header, rows(arguments.models, batch))


if __name__ == "__main__":
    main()
