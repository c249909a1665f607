"""Whether a kernel may work on tensors' memory directly, or something needs to see each op."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from td_core import internals

_ORDINARY = (Tensor, nn.Parameter)


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a compiler, a subclass or ``torch.func`` needs torch's own ops on these."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if internals.in_torch_func() or internals.in_forward_mode():
        return True
    # A batch of gradients has no storage.
    return not all(type(x) in _ORDINARY and internals.has_storage(x) for x in tensors)


def is_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether something records the ops on these, and would miss one that is not registered."""
    return is_transformed(tensors) or internals.has_dispatch_mode()


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these are float32 values in a CPU's memory, which nothing is watching or wrapping."""
    if not tensors[0].is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    if is_watched(tensors) or torch.overrides.has_torch_function(tensors):
        return False
    return all(x.dtype == torch.float32 and x.is_cpu and x.numel() > 0 for x in tensors)


def is_bare(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether ``module`` is just a ``kind``: an adapter or a pruning hook needs the call."""
    return (
        type(module) is kind
        and not internals.has_hooks(module)
        and "forward" not in module.__dict__
    )


def may_skip_call(module: nn.Module, kind: type[nn.Module]) -> bool:
    """``is_bare``, with no compiler at work and no hook on all modules."""
    if torch.compiler.is_compiling():
        return False
    return is_bare(module, kind) and not internals.has_global_hooks()
