"""Mamba (arXiv 2312.00752)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers import mamba_parts as parts
from td_core.mixers.projection import dense, is_plain, project, through
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.common.precision import advance_widened, widen
from td_core.ops.dispatch.tracing import is_bare
from td_core.ops.mamba1_inner import mamba1_inner
from td_core.ops.selective_scan import selective_scan, torch_backend
from td_core.registry import register


@register("mixer", "mamba")
@dataclass(eq=False, repr=False)
class MambaMixer(CausalMixer):
    """A selective scan with a decay per channel and state.

    Args:
        d_model: The width.
        d_state: States per channel.
        d_conv: Taps of the convolution before the scan.
        expand: The inner width, as a multiple of ``d_model``.
    """

    d_model: int
    d_state: int = 16
    d_conv: int = 4
    expand: int = 2
    takes_autocast_dtype = True
    takes_gaps = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model, d_state=self.d_state, d_conv=self.d_conv, expand=self.expand)
        E, N, rank = self.expand * self.d_model, self.d_state, math.ceil(self.d_model / 16)
        self.in_proj = nn.Linear(self.d_model, 2 * E, bias=False)
        self.conv1d = nn.Conv1d(E, E, self.d_conv, groups=E)
        self.x_proj = nn.Linear(E, rank + 2 * N, bias=False)
        self.dt_proj = nn.Linear(rank, E)
        self.dt_proj.bias = nn.Parameter(parts.step_size_bias(E))
        self.A_log = nn.Parameter(torch.arange(1.0, N + 1).log().repeat(E, 1))
        self.D = nn.Parameter(torch.ones(E))
        self.out_proj = nn.Linear(E, self.d_model, bias=False)

    def optimizer_settings(self) -> dict[str, dict[str, float]]:
        """Weight decay would pull the time scales toward one value."""
        return dict.fromkeys(("A_log", "D", "dt_proj.bias"), parts.NO_DECAY)

    def forward(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        if gaps is not None:
            return self._mix(x, gaps)
        y, conv, small, dt = None, self.conv1d, self.x_proj, self.dt_proj
        if is_plain(small) and is_bare(dt, nn.Linear):
            own = conv.weight.squeeze(1), conv.bias, small.weight, dt.weight, dt.bias
            y = through(mamba1_inner, x, self.in_proj, self.out_proj, *own, self._rates(), self.D)
        return parts.in_batches(self._mix, x) if y is None else y

    def _mix(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        x, z = project(x, self.in_proj, [len(self.D)] * 2)
        (x,) = parts.convolve([x], self.conv1d)
        x, delta, *rest = self._scan_inputs(x, z)
        delta = delta if gaps is None else parts.stretched(delta, gaps).to(delta.dtype)
        return dense(selective_scan(x, delta, *rest), self.out_proj)

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        history, h = state or (None, None)
        x, z = project(x, self.in_proj, [len(self.D)] * 2)
        (x,), history = parts.convolve_after(history, [x], self.conv1d)
        y, h = advance_widened(torch_backend.advance, self._scan_inputs(x, z), h)
        return dense(y, self.out_proj), (history, h)

    def _scan_inputs(self, x: Tensor, z: Tensor) -> tuple[Tensor, ...]:
        delta, B, C = dense(x, self.x_proj).split(
            [self.dt_proj.in_features, *[self.d_state] * 2], -1
        )
        return x, dense(delta, self.dt_proj), self._rates(), B, C, self.D, z

    def _rates(self) -> Tensor:
        return -widen(self.A_log).exp()
