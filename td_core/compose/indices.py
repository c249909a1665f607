"""Index tensors that follow a model's device, and that nothing else may change."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class Indexed(nn.Module):
    """A module with buffers that follow from its arguments, and so are in no ``state_dict``.

    Loading weights cannot restore them, so they stay off the meta device, and keep their values
    through ``to_empty``. Move one to the input's device where it is used.
    """

    def keep(self, **indices: Tensor | None) -> None:
        """Hold ``indices`` under their names, on the default device."""
        for name, index in indices.items():
            placed = None if index is None else _placed(index, torch.get_default_device())
            self.register_buffer(name, placed, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, index in before.items():
            setattr(self, name, _placed(index, getattr(self, name).device))
        return self


def _placed(index: Tensor, device: torch.device) -> Tensor:
    return index if device.type == "meta" else index.to(device)
