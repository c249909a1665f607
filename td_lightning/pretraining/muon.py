"""Muon (Jordan et al., 2024), which steps along the nearest orthogonal matrix to the momentum.

torch's own Muon works in bfloat16, which most CPUs emulate slowly, and leaves out AdamW.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


def orthogonalised(matrix: Tensor) -> Tensor:
    """``matrix`` with all its singular values brought near 1, by Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x, (a, b, c) = matrix / (matrix.norm() + 1e-12), _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """AdamW, but for the ``matrices``. Their steps are scaled to be as large as AdamW's."""

    def __init__(self, groups: list[dict[str, Any]], matrices: Iterable[Tensor]) -> None:
        super().__init__(groups, betas=(0.9, 0.98), foreach=True)
        self._matrices = set(map(id, matrices))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update of every parameter."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if id(weight) in self._matrices and weight.grad is not None:
                        self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                        weight.grad = None  # AdamW then passes over it.
        super().step()
        return loss

    def _update(self, weight: Tensor, grad: Tensor, lr: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        direction = grad.lerp(state["momentum"].lerp_(grad, 1 - _MOMENTUM), _MOMENTUM)
        size = 0.2 * max(weight.shape) ** 0.5
        weight.mul_(1 - lr * decay).sub_(orthogonalised(direction), alpha=lr * size)
