"""Lines across gaps of any length, so that a window sees what lies beyond its ends."""

from collections.abc import Callable

import torch
from torch import Tensor

from data_modules.utils import chunk_rows
from td_core.transforms.imputation import last_observed

Read = Callable[[int, int], Tensor]  # from start and stop to those steps, (n, cells, targets)


def window_ends(read: Read, n: int, starts: Tensor, length: int) -> Tensor:
    """``(windows, 2, cells, targets)``: a value for the first and the last step of each window.

    It lies on the straight line between the nearest observations among all ``n`` steps. It is NaN
    for a series with no observation at or beyond that end of the window.
    """
    ends = torch.stack([starts, starts + length - 1], 1)
    before, since = _latest(read, n, ends)
    after, until = _latest(lambda a, b: read(n - b, n - a).flip(0), n, n - 1 - ends)
    line = torch.lerp(before, after, since / (since + until).clamp(min=1))
    outer = torch.stack([before[:, 0], after[:, 1]], 1)
    return torch.where(line.isnan(), outer, line)


def _latest(read: Read, n: int, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The latest observation at or before each of ``steps``, or NaN, and how many steps ago."""
    value = torch.full_like(read(0, 1)[0], torch.nan)
    when = torch.zeros(value.shape, dtype=torch.long)
    values, ages = (value.new_empty(*steps.shape, *value.shape) for _ in range(2))
    size = chunk_rows(value.numel())
    for start in range(0, n, size):
        rows = read(start, min(start + size, n))[None]
        found, at = (part[0] for part in last_observed(rows, ~rows.isnan()))
        found, at = torch.where(at >= 0, found, value), torch.where(at >= 0, at + start, when)
        inside = (steps >= start) & (steps < start + size)
        wanted = steps[inside]
        values[inside] = found[wanted - start]
        ages[inside] = (wanted[:, None, None] - at[wanted - start]).float()
        value, when = found[-1], at[-1]
    return values, ages
