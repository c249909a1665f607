"""A state-space kernel that means the same on a finer grid."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.mixers import ssm_parts as parts
from td_core.ops.common.precision import no_autocast, widen
from td_core.ops.long_conv import long_conv


class SmoothKernel(nn.Module):
    """A diagonal system per channel, whose response is a smooth function of distance.

    Each tap is that response integrated over a cell, which lies evenly around its coordinate. The
    zero-order hold would put the cell on one side, and so shift the answer with the resolution.

    Args:
        d_model: The number of channels.
        d_state: Real states per channel.
        bandlimit: The highest frequency, as a share of what the training grid can show.
        two_sided: Adds a second output vector, which gives the kernel's negative lags.
        step_scale: The cells' spacing, relative to the training grid's.
    """

    def __init__(
        self, d_model: int, d_state: int, bandlimit: float, two_sided: bool, step_scale: float
    ) -> None:
        super().__init__()
        if not 0 < bandlimit <= 1:
            raise ValueError(f"bandlimit is a share, above 0 and at most 1, not {bandlimit}.")
        self.top, self.step_scale = math.pi * bandlimit, step_scale
        modes = parts.n_modes(d_state)
        self.log_dt = nn.Parameter(torch.empty(d_model).uniform_(math.log(0.1), math.log(1.5)))
        self.log_A_real = nn.Parameter(torch.full((d_model, modes), math.log(0.5)))
        self.A_imag = parts.as_parameter((math.pi / modes * torch.arange(modes)).repeat(d_model, 1))
        self.C = nn.Parameter(torch.randn(1 + two_sided, d_model, modes, 2) / math.sqrt(4 * modes))

    def optimizer_settings(self) -> dict[str, dict[str, float]]:
        """The dynamics take no weight decay."""
        return {name: {"weight_decay": 0.0} for name in ("log_dt", "log_A_real", "A_imag")}

    def forward(self, x: Tensor) -> Tensor:
        """Convolve lines ``(M, L, d_model)`` with the kernel."""
        return long_conv(x, self.taps(x.shape[1]))

    def taps(self, length: int) -> Tensor:
        """``(d_model, length)`` from lag 0, or if two-sided ``(d_model, 2 length - 1)``."""
        with no_autocast(self.C):
            dt = widen(self.log_dt).exp()[:, None]
            decay = -widen(self.log_A_real).exp() * dt
            turn = self.top * torch.tanh(widen(self.A_imag) * dt / self.top)
            edges = torch.arange(length + 1, device=dt.device, dtype=dt.dtype) - 0.5
            edges = edges.clamp(min=0) * self.step_scale
            # The response Re Σ C dt exp(A t) has the integral Re Σ (C dt / A) exp(A t).
            c = (parts.as_complex(self.C) * dt / torch.complex(decay, turn))[..., None]
            size, angle = (decay[..., None] * edges).exp(), turn[..., None] * edges
            sides = (c.real * (size * angle.cos()) - c.imag * (size * angle.sin())).sum(2).diff()
        if len(sides) == 1:
            return sides[0]
        return F.pad(sides[0], (length - 1, 0)) + F.pad(sides[1].flip(-1), (0, length - 1))
