"""``torch.compile`` for the training steps of a fit."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from td_core.models.stack import Stack
from td_core.wrapping import Call
from td_lightning.outputs.console import say
from td_lightning.training.sharding import ShardedStrategy


class Compiling(Callback):
    """Compiles the model while it trains. Its names, checkpoints and evaluation stay as they are.

    Args:
        backend: A backend of ``torch.compile``.
    """

    def __init__(self, backend: str) -> None:
        if backend not in torch.compiler.list_backends(exclude_tags=()):
            raise ValueError(
                f"compile must be true, false or the name of a backend of torch.compile, such as "
                f"inductor, not {backend!r}."
            )
        # A fit has few shapes: its batch, and an epoch's shorter last one.
        self._compiled = torch.compile(_call, backend=backend, dynamic=False)
        self._lists: list[list[Call]] = []

    def _wrapper(self, call: Call, *inputs: Any) -> Tensor:
        return (self._compiled if torch.is_grad_enabled() else _call)(call, *inputs)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        model = pl_module.model
        if pl_module.runs_in_blocks:
            if trainer.is_global_zero:
                say("Note: compile is off, as each block would need a compilation of its own.")
        elif isinstance(trainer.strategy, ShardedStrategy):  # Its gathers cannot be traced.
            stacks = (part for part in model.modules() if isinstance(part, Stack))
            self._lists = [wrappers for stack in stacks for wrappers in stack.wrappers]
        else:
            self._lists = [model.wrappers]
        for wrappers in self._lists:
            wrappers.insert(0, self._wrapper)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        while self._lists:
            self._lists.pop().remove(self._wrapper)

    on_exception = on_train_end


def _call(call: Call, *inputs: Any) -> Tensor:
    return call(*inputs)
