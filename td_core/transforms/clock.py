"""Lining steps up by the local clock, so that 08:00 stays a whole number of days from 08:00."""

from typing import NamedTuple

import torch
from torch import Tensor

_DAY = 86_400  # seconds


class ClockChange(NamedTuple):
    """How a window and its horizon lie on a clock that never changes after their origin.

    Attributes:
        shift: ``(B, steps)``: by how many steps each one's clock is ahead of the window's last.
        length: The steps in the window.
        step: The seconds in a step.
    """

    shift: Tensor
    length: int
    step: int

    @classmethod
    def of(cls, times: Tensor, length: int, step: int) -> "ClockChange":
        """From the steps' seconds on the local clock."""
        elapsed = (torch.arange(times.shape[1], device=times.device) - length + 1) * step
        ahead = times - times[:, length - 1 : length] - elapsed
        return cls(ahead.sign() * (ahead.abs() // step), length, step)

    def times(self, times: Tensor) -> Tensor:
        """The seconds of the steps once they are lined up."""
        return times - self.shift * self.step

    def lined_up(self, x: Tensor) -> Tensor:
        """``(B, steps, ...)``, each at its time of day. None crosses the origin."""
        steps = torch.arange(x.shape[1], device=x.device)
        source = steps - self._shift_of(x.shape[1])
        past = source.clamp(0, self.length - 1)
        return _taken(
            x, torch.where(steps < self.length, past, source.clamp(self.length, x.shape[1] - 1))
        )

    def undone(self, forecast: Tensor) -> Tensor:
        """A lined-up ``(B, leads, ...)`` forecast at the real steps.

        When the clocks go forward, its last steps lie past the end, and take those of a day before.
        """
        leads, day = forecast.shape[1], max(1, _DAY // self.step)
        shift = self._shift_of(self.length + leads)[:, self.length :]
        source = torch.arange(leads, device=forecast.device) + shift
        source = source - day * ((source >= leads) & (source >= day))
        return _taken(forecast, source.clamp(0, leads - 1))

    def _shift_of(self, steps: int) -> Tensor:
        """The first ``steps`` shifts. Where the times end, the last one holds."""
        index = torch.arange(steps, device=self.shift.device).clamp(max=self.shift.shape[1] - 1)
        return self.shift[:, index]


def _taken(x: Tensor, steps: Tensor) -> Tensor:
    return x.gather(1, steps[(..., *[None] * (x.ndim - 2))].expand(x.shape))
