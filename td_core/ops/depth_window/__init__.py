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
from td_core.ops.trial import Options, Shapes, Trial

# Three windows: one with no state before it, one with no gradient after, and one with both.
FIXED_TRIAL = Trial(((7, 2, 24), (7, 2, 2, 8, 32)), (torch.float32,) * 2, ("rls", 2))


class DepthWindow(Dispatcher):
    """The number of cells plays no part in the choice of a backend."""

    def backend_for(self, weights: Weights, rule: str, window: int) -> str:
        """The name of the backend to give to ``run``."""
        return self.select(weights.norm, weights.w2, options=(rule, window))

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

    def trials(
        self, shapes: Shapes, dtypes: tuple[torch.dtype, ...], options: Options
    ) -> list[Trial]:
        (S, _, d), (_, _, G, K, H) = shapes
        # A normalised key of length 1 is a sign, and its gradient is nothing but rounding.
        if -1 in (S, d, G, K, H) or K == 1:
            return []
        # Each place in a window has its own kernels, and the middle windows are all alike.
        window = options[1]
        S = min(S, 2 * window + (S - 2) % window + 2)
        return [Trial(((S, 2, d), (S, 2, G, K, H)), dtypes, options)]

    def probe(self, backend: str, device: torch.device, trial: Trial | None = None) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            return (values - 0.5).to(device)

        ((S, _, d), (_, _, G, K, H)), _, options = trial or FIXED_TRIAL
        shapes = [(d,), (H, d), (H,), (G, K, H), (G, K), (G, H), (G,)]
        nets = [draw(S, 2, *shape) for shape in shapes]
        nets[1] *= (24 / d) ** 0.5  # Keeps the hidden units' size at any width.
        inputs = [t.requires_grad_() for t in (draw(5, d), *nets, draw(S, G), 1 + draw(S, G) / 5)]
        # With whole steps a deep stack is chaotic, and two right backends would differ.
        sublayers = [lambda y: y.sin() * min(1, 7 / S)] * (S - 1)
        y = self.run(backend, inputs[0], sublayers, Weights(*inputs[1:]), *options)
        if not torch.is_grad_enabled():
            return [y]
        return [y.detach(), *torch.autograd.grad(y, inputs, draw(*y.shape), materialize_grads=True)]


depth_window = DepthWindow("depth_window", fused=("numba", "triton"))
