"""What a model needs to know of a series' past: its mean, spread, last value and sign."""

from typing import NamedTuple

import torch
from torch import Tensor

_ZEROS_PER_NEGATIVE = 10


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
