"""Running a whole model again in backward, instead of keeping its activations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.utils.checkpoint
from torch import Tensor, nn

from td_core import internals
from td_core.ops.dispatch.backends import requested_backend, use_backend
from td_core.pipeline.validation import Inputs

_Held = list[tuple[nn.Module, dict[str, Any], dict[str, Any]]]


def recomputed(model: nn.Module, answer: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
    """``answer(inputs)``, which runs ``model``. Only the inputs are kept for backward."""
    # By then a block's model may be lent to other cells, and training may hide other labels.
    held, backend = _held(model), requested_backend()

    @contextmanager
    def as_it_was() -> Iterator[None]:
        latest = _held(model)
        _put_back(held)
        try:
            with use_backend(backend):
                yield
        finally:
            _put_back(latest)

    return torch.utils.checkpoint.checkpoint(
        answer, inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), as_it_was())
    )


def _held(model: nn.Module) -> _Held:
    held: _Held = []
    for part in model.modules():
        hidden = {key: value for key, value in vars(part).items() if key == "hidden_labels"}
        held.append((part, dict(internals.buffers_of(part)), hidden))
    return held


def _put_back(held: _Held) -> None:
    for part, buffers, hidden in held:
        internals.buffers_of(part).update(buffers)
        vars(part).update(hidden)
