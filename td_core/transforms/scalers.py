"""The statistics by which values are standardised: stored ones, and those of a series' past."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

_ZEROS_PER_NEGATIVE = 10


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


class History(NamedTuple):
    """A summary of any number of steps. Each part is ``(B, cells, features)``, and 0 with none.

    A constant series has exactly its value as the mean, and a ``std`` of exactly 0. ``negativity``
    weighs its negative values against its zeros: a series that rests on zero, but for a few
    returns, has none above 0.
    """

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    std: Tensor
    last: Tensor
    negativity: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "History":
        """The summary of ``(B, T, cells, features)`` values, NaN where unobserved."""
        values = values.detach()
        if not values.shape[1]:
            return cls(*[values.sum(1)] * len(cls._fields))
        observed = ~values.isnan()
        count = observed.sum(1).to(values.dtype)
        steps = torch.arange(values.shape[1], device=values.device).view(-1, 1, 1)
        last = values.gather(1, (observed * steps).amax(1, keepdim=True))[:, 0]
        last = torch.where(count > 0, last, 0)
        offsets = torch.where(observed, values - last[:, None], 0)
        # Squares are taken in units of the largest offset, so that they cannot overflow.
        unit = nonzero(offsets.abs().amax(1))
        offsets = offsets / unit[:, None]
        shift = offsets.sum(1) / count.clamp(min=1)
        squares = torch.where(observed, offsets - shift[:, None], 0).square().sum(1)
        std = unit * (squares / count.clamp(min=1)).sqrt()
        negativity = (_ZEROS_PER_NEGATIVE * (values < 0).sum(1) - (values == 0).sum(1)).to(count)
        return cls(count, last + unit * shift, std, last, negativity)

    def then(self, later: "History") -> "History":
        """The summary of these steps followed by ``later``."""
        count = self.count + later.count
        share = later.count / count.clamp(min=1)
        start = torch.where(self.count > 0, self.mean, later.mean)
        shift = torch.where(later.count > 0, later.mean - start, 0)
        unit = nonzero(torch.maximum(torch.maximum(self.std, later.std), shift.abs()))
        before, after, between = ((part / unit).square() for part in (self.std, later.std, shift))
        variance = (1 - share) * (before + share * between) + share * after
        last = torch.where(later.count > 0, later.last, self.last)
        negativity = self.negativity + later.negativity
        return History(count, start + share * shift, unit * variance.sqrt(), last, negativity)

    def features(self, columns: slice) -> "History":
        """The summary of some of the features."""
        return History(*(part[..., columns] for part in self))

    def cells(self, chosen: Tensor | slice) -> "History":
        """The summary of some of the cells."""
        return History(*(part[:, chosen] for part in self))


def nonzero(spread: Tensor) -> Tensor:
    """``spread`` with 1 in place of 0, for dividing what is itself 0 there."""
    return torch.where(spread > 0, spread, 1)
