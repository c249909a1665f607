"""The depth memory's pass through a stack.

``reference`` is the whole method in plain autograd. Every other backend is the five kernels of
``torch_backend``, which ``address`` and ``window`` make into differentiable ops and ``reversible``
strings together.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from td_core.ops.depth_window import reference, reversible
from td_core.ops.depth_window.reference import Sublayer, Weights
from td_core.ops.dispatch import Dispatcher
from td_core.ops.trial import Shapes, Trial


class DepthWindow(Dispatcher):
    """Chooses by ``select(weights.norm, weights.w2)``: the number of cells plays no part."""

    def run(
        self,
        backend: str,
        x: Tensor,
        sublayers: Sequence[Sublayer],
        weights: Weights,
        rule: str,
        window: int,
    ) -> Tensor:
        """The stack's output for ``x`` (..., d), computed by ``backend``."""
        if backend == "reference":
            return reference.run(x, sublayers, weights, rule)
        return reversible.run(x, sublayers, weights, rule, window, backend)

    def trials(self, shapes: Shapes, dtypes: tuple[torch.dtype, ...]) -> list[Trial]:
        widths = tuple(tuple(shape[2:]) for shape in shapes)
        # A normalised key of length 1 is a sign, and its gradient is nothing but rounding.
        if any(-1 in sizes for sizes in widths) or widths[1][1] == 1:
            return []
        return [Trial(widths, dtypes)]

    def probe(self, backend: str, device: torch.device, trial: Trial | None = None) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            return (values - 0.5).to(device)

        # Three windows: one with no state before it, one with no gradient after, and one with both.
        S, (d,), (G, K, H) = 7, *(trial.shapes if trial else ((24,), (2, 8, 32)))
        shapes = [(d,), (H, d), (H,), (G, K, H), (G, K), (G, H), (G,)]
        nets = [draw(S, 2, *shape) for shape in shapes]
        nets[1] *= (24 / d) ** 0.5  # Keeps the hidden units' size at any width.
        inputs = [t.requires_grad_() for t in (draw(5, d), *nets, draw(S, G), 1 + draw(S, G) / 5)]
        y = self.run(backend, inputs[0], [torch.sin] * (S - 1), Weights(*inputs[1:]), "rls", 2)
        return [y.detach(), *torch.autograd.grad(y, inputs, draw(*y.shape))]


depth_window = DepthWindow("depth_window", fused=("numba", "triton"))
