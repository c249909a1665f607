"""Masked multi-head attention: torch's own kernels, but for short lines on a CPU."""

import torch
from torch import Tensor

from td_core.ops.attention import reference, torch_backend
from td_core.ops.dispatch.op import Op


class Attention(Op):
    """See ``reference.run``. Its portable backends keep the inputs' dtype."""

    def __call__(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        return self.attend(self.select(q, k, v), q, k, v, mask, causal)

    def attend(
        self, backend: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        """Compute the op with ``backend``, asking no questions."""
        if backend in ("reference", "torch"):
            run = self.reference if backend == "reference" else self.portable
            return run(q, k, v, mask, causal)
        seen = torch.ones(1, k.shape[2], q.shape[2], dtype=torch.bool, device=q.device)
        seen = seen.triu() if causal else seen
        seen = seen if mask is None else seen & mask[..., None]
        return self.run(backend, *[t.transpose(1, 2) for t in (q, k, v)], seen).transpose(1, 2)

    def differentiable(self, backend: str, *inputs: Tensor) -> Tensor:
        q, k, v, mask = inputs
        return self.attend(backend, q, k, v, mask, True)


attention = Attention(
    "attention",
    reference.run,
    torch_backend.run,
    example=lambda draw: [*(draw(3, 2, 7, 8) for _ in range(3)), draw(3, 7) > 0],
    fused=("numba",),
    n_constants=1,
)
