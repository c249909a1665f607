"""Refusing a model or batch that cannot fit in memory, before anything large is allocated.

A model is first built on the meta device, and compared with the GPU's memory, or else with the
least of the machine's, its container's and ``ulimit -v``. Each parameter takes 16 bytes, which
``fsdp`` shares among the ranks. The inputs of a batch's layers must fit too, and a batch that
passes may still need a few times as much.

Other limits: 1,000 layers; a ``d_state`` of 4,096 for S4, S4ND and S5; 30 ``levels`` of a TCN;
100,000 steps to forecast; images of 4,096 x 4,096 pixels; and a ``max_gap`` of 10,000.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from td_lightning.training.resources import cgroups

MAX_LAYERS = 1000  # Even on the meta device, each layer takes a few milliseconds to build.
# A weight, its gradient and AdamW's two averages, in float32.
_BYTES_PER_PARAMETER = 16


def memory_limit(device: torch.device) -> int:
    """The bytes that this process may use on ``device``."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [2**40]  # for a system that tells nothing
    with suppress(AttributeError, ImportError):  # Windows has neither
        import resource

        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    limits += cgroups.memory_limits()
    return min(limit for limit in limits if limit > 0)


def require_room(needed: float, limit: int, what: str, remedy: str) -> None:
    """Refuse ``what``, which needs at least ``needed`` bytes, if that is more than ``limit``."""
    if needed > limit:
        raise ValueError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, and this process may use "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )


def measured_model(build: Callable[[], nn.Module], limit: int, shards: int = 1) -> nn.Module:
    """The model on the meta device, if its weights and optimiser state fit in ``limit`` bytes.

    Args:
        build: Makes the model. The random state is left as it was.
        limit: The memory of one device.
        shards: The devices among which the weights are divided.
    """
    remedy = (
        "Lower the largest size in model.backbone, model.encoder or model.readout; "
        "d_model: 32 and d_state: 16 suit most data."
    )
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("meta"),
        _each_tensor_within(limit, "One tensor of this model", remedy),
    ):
        model = build()
    count = sum(weight.numel() for weight in model.parameters())
    what = f"Training a model of {count:,} parameters"
    require_room(count * _BYTES_PER_PARAMETER / shards, limit, what, remedy)
    return model


def check_batch(model: nn.Module, run: Callable[[], object], items: int, limit: int) -> None:
    """Refuse batches of ``items`` if backward could not hold their activations.

    ``run`` calls the meta ``model`` on one item. Only the inputs of layers with weights count,
    as every backend keeps those. So a batch that passes may still be too large.
    """
    kept: dict[int, Tensor] = {}

    def keep(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            kept[id(inputs[0])] = inputs[0]

    for name, layer in model.named_modules():
        recomputed = ".branch." in name or ".mlp." in name
        if recomputed and getattr(getattr(model, "backbone", None), "checkpoint", False):
            continue
        if next(layer.parameters(recurse=False), None) is not None:
            layer.register_forward_pre_hook(keep)
    remedy = "Lower data.input_len, or the largest size in model.backbone or model.encoder."
    # A layer of the user's own may need real values, and is then not measured.
    with suppress(RuntimeError), torch.no_grad(), _each_tensor_within(limit, "One item", remedy):
        run()
    each = sum(x.nbytes for x in kept.values())
    if each < limit:
        remedy = (
            f"Set data.batch_size to {max(1, min(16, limit // max(each, 1) // 8))}. To keep the "
            "effect of a large batch, raise trainer.accumulate_grad_batches."
        )
    require_room(each * items, limit, f"A training batch of {items:,}", remedy)


@contextmanager
def _each_tensor_within(limit: int, what: str, remedy: str) -> Iterator[None]:
    """Refuse the first tensor that is too large, even a passing one, such as S4's matrix."""

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function in (torch.gru, torch.lstm) and args[-1] is True:  # Batch first.
                # On the meta device each step takes milliseconds, and one shows the shapes.
                y, *state = function(args[0][:, :1], *args[1:])
                return y.repeat(1, args[0].shape[1], 1), *state
            result = function(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and result._base is None:
                require_room(result.nbytes, limit, what, remedy)
            return result

    try:
        with Watch():
            yield
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        if "overflow" not in f"{error!r}".lower():
            raise
        raise ValueError(f"{what} has more values than torch can count. {remedy}") from None
