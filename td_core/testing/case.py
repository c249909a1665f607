"""A block under test on one lattice, and the ways in which a check ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from td_core.lattice import Lattice

Factory = Callable[[Lattice, int], nn.Module]

BATCH, STEPS = 2, 5
# Float64 results that should agree "to rounding" do so within this share of the largest value.
ROUNDING = 1e-9


class Skip(Exception):
    """The check cannot be asked of this block."""


class Failure(Exception):
    """The block breaks the invariant."""


@dataclass(frozen=True)
class Case:
    """What a check needs to build the block and feed it."""

    factory: Factory
    lattice: Lattice
    d_model: int
    compile_backend: str

    def fresh(self, lattice: Lattice | None = None) -> Any:
        """The block as the factory gives it. A ``ValueError`` is the factory's way to decline."""
        try:
            return self.factory(lattice or self.lattice, self.d_model)
        except ValueError as refusal:
            raise Skip(f"the factory refuses it: {refusal}") from None

    def block(self, lattice: Lattice | None = None) -> Any:
        """The block in float64 and eval mode, with noise on parameters: a zero hides faults."""
        block = self.fresh(lattice).double().eval()
        with torch.no_grad():
            for parameter in block.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
        return block

    def input(self, batch: int = BATCH) -> Tensor:
        """Noise in the dense form, absent cells included."""
        lead = (batch, STEPS) if self.lattice.time else (batch,)
        return torch.randn(*lead, *self.lattice.shape, self.d_model, dtype=torch.float64)


def seed() -> None:
    """Restart the CPU's generator. ``torch.manual_seed`` would reseed the caller's GPUs too."""
    torch.default_generator.manual_seed(0)


def require(condition: Any, problem: str) -> None:
    """Fail the check unless ``condition`` holds."""
    if not condition:
        raise Failure(problem)


def require_close(got: Tensor, want: Tensor, problem: str, tolerance: float = ROUNDING) -> None:
    """Fail the check unless the two agree within ``tolerance`` of the largest value."""
    require(got.shape == want.shape, f"{problem}: {tuple(got.shape)} for {tuple(want.shape)}")
    error = (got - want).abs().max().item()
    require(error <= tolerance * want.abs().max().item(), f"{problem}, by {error:.1e}")


def with_gradients(block: Any, x: Tensor, **options: Any) -> dict[str, Tensor]:
    """The output, and the gradients of a fixed random projection of it, by name."""
    x = x.clone().requires_grad_()
    y = block(x, **options)
    weights = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1))
    leaves = {"the input": x} | {n: p for n, p in block.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(y, list(leaves.values()), weights, allow_unused=True)
    named = zip(leaves, grads, strict=True)
    return {"the output": y.detach()} | {
        f"the gradient of {n}": g for n, g in named if g is not None
    }
