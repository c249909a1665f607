"""The depth memory's pass through a stack.

``reference`` is the whole method in plain autograd. The torch and Triton backends are five kernels
each, which ``address`` and ``window`` make into differentiable ops and ``reversible`` strings
together. The numba backend is one kernel for a whole write, and ``fused`` strings those together.
"""

import torch
from torch import Tensor

from td_core.ops.depth_window import fused, reference, reversible
from td_core.ops.depth_window.reference import Weights
from td_core.ops.dispatch.backends import Dispatcher
from td_core.ops.dispatch.trial import Options, Shapes, Trial

Pass = reference.Pass | reversible.Pass | fused.Pass

# Three windows: one with no state before it, one with no gradient after, and one with both.
FIXED_TRIAL = Trial(((7, 2, 24), (7, 2, 2, 8, 32)), (torch.float32,) * 2, ("rls", 2))


class DepthWindow(Dispatcher):
    """The number of cells plays no part in the choice of a backend."""

    def backend_for(self, weights: Weights, rule: str, window: int) -> str:
        """The name of the backend to give to ``begin``."""
        return self.select(weights.norm, weights.w2, options=(rule, window))

    def begin(self, backend: str, x: Tensor, weights: Weights, rule: str, window: int) -> Pass:
        """An empty memory for an input like ``x`` (..., d), whose writes ``backend`` computes."""
        if backend == "reference":
            return reference.Pass(x, weights, rule)
        if backend == "numba":
            return fused.Pass(x, weights, rule)
        return reversible.Pass(x, weights, rule, window, backend)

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
        memory = self.begin(backend, inputs[0], Weights(*inputs[1:]), *options)
        y = memory.write(inputs[0])
        for _ in range(S - 1):
            # With whole steps a deep stack is chaotic, and two right backends would differ.
            y = memory.write(y.sin() * min(1, 7 / S))
        if not torch.is_grad_enabled():
            return [y]
        return [y.detach(), *torch.autograd.grad(y, inputs, draw(*y.shape), materialize_grads=True)]


depth_window = DepthWindow("depth_window", fused=("numba", "triton"))
