"""Stored statistics, by which a model standardises its inputs or restores its outputs."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class Exact(nn.Module):
    """Its buffers follow ``.to``, but not below float32: in bfloat16 a mean of 1,001 is 1,000."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype.itemsize >= 4 else tensor.to(moved.device, torch.float32)

        return super()._apply(keep_precision, recurse)


class Scale(Exact):
    """A mean and a standard deviation per row and feature; the identity until it is ``set``.

    Args:
        unused: Whether the model takes its scale from each series' history instead.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, rows: int, features: int, unused: bool = False) -> None:
        super().__init__()
        self.unused = unused
        self.register_buffer("mean", torch.zeros(rows, features))
        self.register_buffer("std", torch.ones(rows, features))

    def set(self, mean: Tensor | float, std: Tensor | float) -> None:
        """Take ``mean`` and ``std``, which broadcast to ``(rows, features)``."""
        if self.unused:
            raise ValueError(
                "This model scales each series by its own history, and stores no scale. To set "
                "one, build it with features.scale: stored, or train it with data.scaling: cell."
            )
        mean, std = (torch.as_tensor(part, dtype=self.mean.dtype) for part in (mean, std))
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise ValueError("Scaling needs a finite mean and a finite, positive std.")
        try:
            mean, std = mean.expand_as(self.mean), std.expand_as(self.std)
        except RuntimeError:
            raise ValueError(
                f"Scaling of shapes {tuple(mean.shape)} and {tuple(std.shape)} does not broadcast "
                f"to (cells, features) = {tuple(self.mean.shape)}."
            ) from None
        self.mean.copy_(mean)
        self.std.copy_(std)

    @property
    def is_shared(self) -> bool:
        """Whether all cells have the same statistics, so that they suit a new cell too."""
        return all(bool((part == part[:1]).all()) for part in (self.mean, self.std))


class CellValues(Exact):
    """Numbers that a model holds for each cell, NaN until they are known."""

    values: Tensor

    def __init__(self, cells: int, features: int) -> None:
        super().__init__()
        self.register_buffer("values", torch.full((cells, features), torch.nan))
