"""S5 (arXiv 2208.04933)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers import ssm_parts as parts
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.common.precision import advance_widened, no_autocast, widen
from td_core.ops.common.recurrence import linear_recurrence
from td_core.ops.diagonal_scan import diagonal_scan, torch_backend
from td_core.registry import register


@register("mixer", "s5")
@dataclass(eq=False, repr=False)
class S5Mixer(CausalMixer):
    """One diagonal system of ``d_state`` real states for all channels, by zero-order hold."""

    d_model: int
    d_state: int = 64
    takes_gaps = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model)
        modes = parts.n_modes(self.d_state)
        self.log_dt, self.step_scale = parts.log_step_sizes(modes), 1.0
        self.log_A_real = nn.Parameter(torch.full((modes,), math.log(0.5)))
        self.A_imag = parts.as_parameter(parts.hippo_legs(modes)[0])
        self.B = nn.Parameter(torch.randn(modes, self.d_model, 2) / math.sqrt(2 * self.d_model))
        self.C = nn.Parameter(torch.randn(self.d_model, modes, 2) / math.sqrt(2 * modes))
        self.output = parts.GatedOutput(self.d_model)

    def optimizer_settings(self) -> dict[str, dict[str, float]]:
        """The dynamics take no weight decay and a small learning rate."""
        return dict.fromkeys(("log_dt", "log_A_real", "A_imag", "B"), parts.SSM_SETTINGS)

    def forward(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        if gaps is None:
            return self.output(diagonal_scan(x, *self._system()), x)
        with no_autocast(x):
            (A, dt), B, C = self._continuous(), parts.as_complex(self.B), parts.as_complex(self.C)
            dt_A = gaps[..., None] * dt * A
            states = linear_recurrence(dt_A.exp(), torch.expm1(dt_A) / A * (x.to(B.dtype) @ B.T))
        return self.output(2 * (states @ C.T).real.to(x.dtype), x)

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        h = None if state is None else state[0]
        y, h = advance_widened(torch_backend.advance, (x, *self._system()), h)
        return self.output(y, x), (h,)

    def _continuous(self) -> tuple[Tensor, Tensor]:
        A = torch.complex(-widen(self.log_A_real).exp(), widen(self.A_imag))
        return A, widen(self.log_dt).exp() * self.step_scale

    def _system(self) -> tuple[Tensor, Tensor, Tensor]:
        A, dt = self._continuous()
        dt_A = dt * A
        B = (torch.expm1(dt_A) / A)[:, None] * parts.as_complex(self.B)
        return torch.view_as_real(dt_A.exp()), torch.stack([B.real, B.imag], 1), self.C
