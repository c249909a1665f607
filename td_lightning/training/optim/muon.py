"""Muon (Jordan et al., 2024), which steps along the nearest orthogonal matrix to the momentum.

torch's own Muon works in bfloat16, which most CPUs emulate slowly, and leaves out AdamW.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence

from td_core.ops.common.precision import widen

_MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """``(count, rows, columns)``, with singular values brought near 1 by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x, (a, b, c) = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12), _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """AdamW, but for the ``matrices``. Their steps are scaled to be as large as AdamW's."""

    def __init__(
        self, groups: list[dict[str, Any]], matrices: Iterable[Tensor], eps: float = 1e-8
    ) -> None:
        super().__init__(groups, betas=(0.9, 0.98), eps=eps, foreach=True)
        matrices = list(matrices)
        if any(isinstance(weight, DTensor) for weight in matrices):
            raise ValueError("Muon needs whole matrices, and fsdp divides them. Use ddp, or adamw.")
        self._matrices = set(map(id, matrices))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update of every parameter."""
        loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [w for w in group["params"] if id(w) in self._matrices and w.grad is not None]
            if weights:
                self._update(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Tensor], lr: float, decay: float) -> None:
        """Matrices of like shape are padded to one batch, which saves a GPU many launches."""
        alike = defaultdict(list)
        for weight in weights:
            state, grad = self.state[weight], cast(Tensor, weight.grad)
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            direction = grad.lerp(state["momentum"].lerp_(grad, 1 - _MOMENTUM), _MOMENTUM)
            weight.mul_(1 - lr * decay).grad = None  # AdamW then passes over it.
            direction = widen(direction.flatten(1))  # A convolution's taps count as inputs.
            rows, columns = direction.shape
            pair = weight, direction if rows >= columns else direction.T
            alike[min(rows, columns), max(rows, columns) * weight.is_cpu].append(pair)
        for tall in alike.values():
            steps = orthogonalised(pad_sequence([g for _, g in tall], batch_first=True))
            for (weight, direction), padded in zip(tall, steps, strict=True):
                step = padded[: len(direction)]
                step = step if len(step) == len(weight) else step.T
                weight.sub_(step.reshape(weight.shape), alpha=lr * 0.2 * len(direction) ** 0.5)
