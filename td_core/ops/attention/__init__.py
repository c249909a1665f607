"""Masked multi-head attention. Torch picks its own kernel for it, so there is no fused backend."""

import torch
from torch import Tensor

from td_core.ops.attention import reference, torch_backend
from td_core.ops.dispatch import Dispatcher


class Attention(Dispatcher):
    """See ``reference.run``."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        run = reference.run if self.select(q, k, v) == "reference" else torch_backend.run
        return run(q, k, v, mask, causal)

    def probe(self, backend: str, device: torch.device) -> list[Tensor]:
        values = torch.randn(4, 3, 2, 7, 8, generator=torch.Generator().manual_seed(0)).to(device)
        qkv = values[:3].requires_grad_()
        y = self.module(backend).run(*qkv, values[3, :, 0, :, 0] > 0, True)
        return [y.detach(), *torch.autograd.grad(y, qkv, values[3])]


attention = Attention("attention")
