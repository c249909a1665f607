"""Each series in its own scale, with wild values cut back, in a linear and a logarithmic view."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.heads.analog.averages import mean

# A value is wild if it lies this many ranges outside the range of all but the two most extreme.
_WILD, _EXTREMES, _FEWEST_TO_JUDGE = 6.0, 2, 8
_LOG_FLOOR = 0.1  # The logarithm is of the value plus this share of the series' mean.
_RARELY = 0.05  # A series that is negative less often than this still has a logarithmic view.
_STRAIGHT = 1e-4
_FARTHEST = 30.0  # in z
_FLAT_SCALE = 0.2  # of its value, for a series that has never changed


class Scaling(NamedTuple):
    """How a value ``y`` becomes ``z = (y - centre) / scale``. Each part is ``(series, 1)``.

    Attributes:
        curvature: Of the logarithmic view. It is nearly 0 for a series with both signs.
        floor: The ``z`` of zero, for a series that has been zero and never less; or else -inf.
        varies: Whether the series has had two different values.
    """

    centre: Tensor
    scale: Tensor
    curvature: Tensor
    floor: Tensor
    varies: Tensor

    def logarithmic(self, z: Tensor) -> Tensor:
        """``z`` in the view where ratios are differences. Near 0 the two views agree."""
        return (self.curvature * z).clamp(min=-1 / (1 + _LOG_FLOOR)).log1p() / self.curvature

    def linear(self, u: Tensor) -> Tensor:
        """The inverse of ``logarithmic``, for any ``(series, ...)``. It cannot overflow."""
        curvature = self.curvature.view(-1, *[1] * (u.ndim - 1))
        return (curvature * u).clamp(max=9).expm1() / curvature

    def within_reach(self, u: Tensor) -> Tensor:
        """``u``, cut back to values that the series could plausibly have."""
        return u.clamp(min=-_FARTHEST).minimum(
            self.logarithmic(torch.full_like(u[:, :1], _FARTHEST))
        )

    @property
    def relative(self) -> Tensor:
        """Turns the logarithmic view into log ratios, in which different series compare."""
        return torch.where(self.curvature > _STRAIGHT, self.curvature, 0.3)


def scaled(values: Tensor) -> tuple[Tensor, Scaling]:
    """The ``z`` of ``(series, steps)`` values, which is 0 where they are NaN, and their scaling."""
    seen = ~values.isnan()
    weight = seen.to(values.dtype)
    count = weight.sum(-1, keepdim=True)
    both = torch.stack([values, -values]).where(seen, -math.inf)
    extremes = F.pad(both, (0, _EXTREMES), value=-math.inf).topk(_EXTREMES + 1).values
    (top, bottom), (high, low) = extremes[..., :1], extremes[..., -1:]
    low, bottom = -low, -bottom
    reach = _WILD * (high - low)
    judged = (count >= _FEWEST_TO_JUDGE) & (reach > 0)
    values = torch.where(judged, values.maximum(low - reach).minimum(high + reach), values)
    # Measured from one of its own values, a constant series is exactly 0.
    start = torch.where(judged, low, bottom).where(count > 0, 0)
    offsets = (values - start).where(seen, 0)
    shift = mean(offsets, weight)
    centre, spread = start + shift, mean((offsets - shift).abs(), weight)
    flat = torch.where(centre != 0, _FLAT_SCALE * centre.abs(), 1)
    scale = torch.where(spread > 0, spread, flat)
    positive = (mean((values < 0).to(weight), weight) < _RARELY) & (centre > 0)
    curvature = (scale / centre / (1 + _LOG_FLOOR)).where(positive, 0).clamp(_STRAIGHT, 3.0)
    floor = (-centre / scale).where(bottom == 0, -math.inf)
    return (offsets - shift) / scale * weight, Scaling(
        centre, scale, curvature, floor, top > bottom
    )
