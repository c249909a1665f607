"""What the depth memory's ``torch.library`` ops share."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from td_core import internals
from td_core.ops.dispatch.backends import OPS

REMEDY = "Use DepthMemory(reversible=False), which is plain autograd."
NOT_FROM_THE_END = (
    "A reversible depth memory rebuilds its states from the last one, so backward must pass "
    f"through the stack's output, and this loss depends only on an inner layer. {REMEDY}"
)


def kernels(backend: str, like: Tensor) -> ModuleType:
    """The module with ``backend``'s kernels. Only torch's are asked to handle no cells at all."""
    return OPS["depth_window"].module(backend if like.numel() else "torch")


def absent(like: Tensor) -> Tensor:
    """Stands for None among an op's tensors. No tensor that it replaces has one axis."""
    return like.new_empty(0)


def present(x: Tensor) -> Tensor | None:
    """``x`` made contiguous, or None if it is ``absent``."""
    return None if x.ndim == 1 else x.contiguous()


def placeholders(like: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Tensors of these shapes with one number of storage each. Only their gradients matter."""
    return [like.new_ones(()).expand(shape) for shape in shapes]


def no_forward_mode() -> None:
    """Refuse tangents, which ``torch.library`` ops would drop without a word."""
    if internals.in_forward_mode():
        raise RuntimeError(f"A reversible depth memory has no forward-mode derivative. {REMEDY}")


def first_order_only() -> None:
    """Refuse a backward pass that is itself being recorded."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"A reversible depth memory has no second derivative (create_graph=True). {REMEDY}"
        )
