"""Finding the series whose changes are lost when their values are rounded to float32."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from data_modules.float32 import judge_changes, too_many_spoilt


def is_wider_than_float32(dtype: torch.dtype) -> bool:
    """Whether a type has values that float32 lacks."""
    return dtype.itemsize > 4 or (dtype.itemsize == 4 and not dtype.is_floating_point)


def spoilt_by_float32(stretches: Iterable[Tensor]) -> Tensor:
    """``(N, F)``: the series in which many changes are spoilt, from float64 ``(n, N, F)`` rows."""
    real, spoilt = sum(map(_count_changes, stretches), torch.zeros(()))
    return too_many_spoilt(real, spoilt)


def _count_changes(values: Tensor) -> Tensor:
    """``(2, N, F)``: how many changes each series has, and how many of them are spoilt."""
    if values.isnan().any():
        # Each gap takes the value before it, so that a change across a gap counts once.
        rows = torch.arange(len(values))[:, None, None]
        values = values.gather(0, torch.where(values.isnan(), 0, rows).cummax(0).values)
    errors = (values.float() - values).diff(dim=0)
    real, spoilt = judge_changes(values[1:], values.diff(dim=0), errors)
    return torch.stack([real.sum(0), (spoilt & errors.isfinite()).sum(0)])
