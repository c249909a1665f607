"""Reusing what depends on weights alone, from one step of a stream to the next."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from td_core.ops.dispatch.tracing import are_plain

MOST_RESULTS = 16  # for one module
Result = TypeVar("Result")

# Kept apart from the modules, so that no copy or pickle of a model holds any of it.
_memory: WeakKeyDictionary[nn.Module, tuple[list[Tensor], dict[Hashable, Any]]]
_memory = WeakKeyDictionary()


def can_remember() -> bool:
    """Whether no graph is being recorded, for backward or for a compiler."""
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing())


def remembered(
    owner: nn.Module, weights: Sequence[Tensor], key: Hashable, compute: Callable[[], Result]
) -> Result:
    """``compute()``, which reads only ``weights`` and ``key``. The caller must not change it.

    The weights' values are compared each time, as a write through ``.data`` leaves no other trace.
    On a GPU that would wait for the device, so there nothing is remembered.
    """
    if not can_remember() or not are_plain(weights):
        return compute()
    copies, results = _memory.get(owner) or ([], {})
    same = len(copies) == len(weights) and all(map(torch.equal, copies, weights))
    if not same or len(results) > MOST_RESULTS:
        copies, results = _memory[owner] = [weight.clone() for weight in weights], {}
    if key not in results:
        results[key] = compute()
    return results[key]
