"""Every use of a private name of torch. Those of numba are in ``numba_cache``.

A release of either may move any of them, and a test then fails.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook

has_global_hooks, has_storage = _has_any_global_hook, torch._C._has_storage
assert_on_device, in_torch_func = torch._assert_async, torch._C._are_functorch_transforms_active
LIBRARY = torch._C.__file__  # which is linked to torch's OpenMP runtime


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0


def has_dispatch_mode() -> bool:
    """Whether a ``TorchDispatchMode`` sees each op."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_hooks(module: nn.Module) -> bool:
    """Whether ``module`` has a hook of its own, on its forward or its backward pass."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def n_weights(rnn: nn.RNNBase) -> int:
    """How many tensors an ``nn.LSTM`` or ``nn.GRU`` computes with."""
    return len(rnn._flat_weights_names)


def uncompiled(model: Any) -> Any:
    """The model inside ``torch.compile``'s wrapper, if it has one."""
    return getattr(model, "_orig_mod", model)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The dict in which ``module`` keeps its own parameters."""
    return module._parameters


def share_parameters(own: nn.Module, twin: nn.Module) -> nn.Module:
    """``twin``, with that very dict of ``own``: a parameter set on one is set on both."""
    twin._parameters = own._parameters
    return twin


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict in which ``module`` keeps its own buffers."""
    return module._buffers


def stored_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Its own buffers that a ``state_dict`` holds."""
    passing = module._non_persistent_buffers_set
    return {key: x for key, x in module._buffers.items() if x is not None and key not in passing}


def all_to_all(rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    """torch's differentiable all-to-all, with the counts of rows from and to each rank."""
    from torch.distributed import _functional_collectives as collectives

    if not (torch.is_grad_enabled() and rows.requires_grad):
        result = rows.new_empty(sum(received), *rows.shape[1:])
        torch.distributed.all_to_all_single(result, rows, received, sent, group)
        return result
    return collectives.all_to_all_single_autograd(rows, received, sent, group)
