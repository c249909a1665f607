"""Peak memory of one ``td.cafa`` training step on 24 x 24 x 24 x 24 cells, half of them absent."""

import resource

import torch

import td_core as td
from td_core.compose.kernel import AxisKernel

SHAPE, WIDTH, LAYERS = (24,) * 4, 32, 4


def main() -> None:
    torch.manual_seed(0)
    lattice = td.Lattice(SHAPE, valid=torch.rand(SHAPE) < 0.5)
    model = td.Transformer(WIDTH, LAYERS, lattice, nd_method=td.cafa)
    scores: list[int] = []
    for module in model.modules():
        if isinstance(module, AxisKernel):
            module.register_forward_hook(lambda _, __, kernel: scores.append(kernel[0, 0].numel()))
    optimiser = torch.optim.AdamW(model.parameters())
    model(torch.randn(1, *SHAPE, WIDTH)).square().mean().backward()
    optimiser.step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    print(f"Peak resident memory of the process: {peak / 1e9:.2f} GB")
    print(f"Scores per layer and head: {sum(scores) // LAYERS:,}")
    print(f"Sum of the squared axis sizes: {sum(size**2 for size in SHAPE):,}")


if __name__ == "__main__":
    main()
