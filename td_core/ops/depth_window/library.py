"""What the depth memory's ``torch.library`` ops share."""

from types import ModuleType

import torch
from torch import Tensor

from td_core.ops.dispatch import OPS

REMEDY = "Use DepthMemory(reversible=False), which is plain autograd."


def kernels(backend: str, like: Tensor) -> ModuleType:
    """The module with ``backend``'s kernels. Only torch's are asked to handle no cells at all."""
    return OPS["depth_window"].module(backend if like.numel() else "torch")


def absent(like: Tensor) -> Tensor:
    """Stands for None among an op's tensors. No tensor that it replaces has one axis."""
    return like.new_empty(0)


def present(x: Tensor) -> Tensor | None:
    """``x`` made contiguous, or None if it is ``absent``."""
    return None if x.ndim == 1 else x.contiguous()


def first_order_only() -> None:
    """Refuse a backward pass that is itself being recorded."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"A reversible depth memory has no second derivative (create_graph=True). {REMEDY}"
        )
