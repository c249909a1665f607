"""Pieces that the portable scans share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import wrap_torch_function
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


def linear_recurrence(a: Tensor, b: Tensor) -> Tensor:
    """All ``h_t = a_t h_{t-1} + b_t`` along dimension 1, from zero, in logarithmic depth.

    Neighbouring steps merge into one, the half-length problem gives the odd states, and one more
    step from those gives the even ones. ``a`` broadcasts against ``b`` except along the steps.
    """
    length = b.shape[1]
    if length == 1:
        return b
    if torch.compiler.is_exporting():
        return exported_recurrence(a, b)
    even_a, odd_a, even_b, odd_b = a[:, 0:-1:2], a[:, 1::2], b[:, 0:-1:2], b[:, 1::2]
    odd = linear_recurrence(odd_a * even_a, odd_a * even_b + odd_b)
    h = b.new_empty(b.shape)
    h[:, 0], h[:, 1::2] = b[:, 0], odd
    if length > 2:  # Inductor cannot add empty complex tensors.
        h[:, 2::2] = a[:, 2::2] * odd[:, : (length - 1) // 2] + b[:, 2::2]
    return h


@wrap_torch_function(lambda a, b: (a, b))  # So an exporter can put its own loop in its place.
def exported_recurrence(a: Tensor, b: Tensor) -> Tensor:
    """``linear_recurrence`` with more arithmetic, but few calls and no writes into a tensor."""
    length, reach = b.shape[1], 1

    def earlier(x: Tensor) -> Tensor:
        return F.pad(x[:, :-reach], (0, 0) * (x.ndim - 2) + (reach, 0))

    while reach < length:
        b = b + a * earlier(b)
        a = a * earlier(a) if 2 * reach < length else a
        reach *= 2
    return b


def recomputed(function: Callable[..., Result], *inputs: Any) -> Result:
    """``function(*inputs)``, keeping only the inputs for backward."""
    if not torch.is_grad_enabled() or torch.compiler.is_exporting():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
