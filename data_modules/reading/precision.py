"""Finding the series whose changes are lost when their values are rounded to float32."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

# A change is spoilt if rounding alters it by more than this share of itself.
_SPOILT = 0.1
# Near a turning point any smooth series has a few such changes.
_TOLERATED, _FEWEST = 0.25, 3
# Differences below this share of a value are float64's own noise, as in 0.1 + 0.2 and 0.3.
_NOISE = 1e-14


def is_wider_than_float32(dtype: torch.dtype) -> bool:
    """Whether a type has values that float32 lacks."""
    return dtype.itemsize > 4 or (dtype.itemsize == 4 and not dtype.is_floating_point)


def spoilt_by_float32(stretches: Iterable[Tensor]) -> Tensor:
    """``(N, F)``: the series in which many changes are spoilt, from float64 ``(n, N, F)`` rows."""
    real, spoilt = sum(map(_count_changes, stretches), torch.zeros(()))
    return (spoilt > _TOLERATED * real) & (spoilt >= _FEWEST)


def _count_changes(values: Tensor) -> Tensor:
    """``(2, N, F)``: how many changes each series has, and how many of them are spoilt."""
    if values.isnan().any():
        # Each gap takes the value before it, so that a change across a gap counts once.
        rows = torch.arange(len(values))[:, None, None]
        values = values.gather(0, torch.where(values.isnan(), 0, rows).cummax(0).values)
    changes = values.diff(dim=0).abs_()
    errors = (values.float() - values).diff(dim=0).abs_()
    real = changes > _NOISE * values[1:].abs()
    spoilt = real & (errors > _SPOILT * changes) & errors.isfinite()
    return torch.stack([real.sum(0), spoilt.sum(0)])
