"""Mamba-2 (arXiv 2405.21060)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers import mamba_parts as parts
from td_core.mixers.projection import dense, project, through
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.common.precision import advance_widened, widen
from td_core.ops.gated_norm import gated_norm
from td_core.ops.mamba2_inner import mamba2_inner
from td_core.ops.mamba2_inner.reference import step_sizes
from td_core.ops.ssd import ssd, torch_backend
from td_core.registry import register


@register("mixer", "mamba2")
@dataclass(eq=False, repr=False)
class Mamba2Mixer(CausalMixer):
    """A selective scan with one decay per head, computed as matrix products.

    Args:
        d_model: The width.
        d_state: States per channel.
        d_conv: Taps of the convolution before the scan.
        expand: The inner width, as a multiple of ``d_model``.
        headdim: Channels per head; by default the largest divisor of the inner width up to 64.
        ngroups: Groups of heads, each with its own B and C.
    """

    d_model: int
    d_state: int = 128
    d_conv: int = 4
    expand: int = 2
    headdim: int | None = None
    ngroups: int = 1
    takes_autocast_dtype = True
    takes_gaps = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model, d_state=self.d_state, d_conv=self.d_conv, expand=self.expand)
        E, GN = self.expand * self.d_model, self.ngroups * self.d_state
        self.headdim = parts.head_size(E, self.headdim, self.ngroups)
        H = E // self.headdim
        self.sizes = (E, E, GN, GN, H)  # z, x, B, C, δ
        self.in_proj = nn.Linear(self.d_model, sum(self.sizes), bias=False)
        self.conv1d = nn.Conv1d(E + 2 * GN, E + 2 * GN, self.d_conv, groups=E + 2 * GN)
        self.dt_bias = nn.Parameter(parts.step_size_bias(H))
        self.A_log = nn.Parameter(torch.empty(H).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(H))
        self.norm = nn.RMSNorm(E, eps=1e-5)
        self.out_proj = nn.Linear(E, self.d_model, bias=False)

    def optimizer_settings(self) -> dict[str, dict[str, float]]:
        """Weight decay would pull the time scales toward one value."""
        return dict.fromkeys(("A_log", "D", "dt_bias"), parts.NO_DECAY)

    def forward(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        if gaps is not None:
            return self._mix(x, gaps)
        conv, gain = self.conv1d, self.norm.weight.view(self.ngroups, -1)
        own = conv.weight.squeeze(1), conv.bias, self.dt_bias, self.A_log, self.D, gain
        y = through(mamba2_inner, x, self.in_proj, self.out_proj, *own)
        return parts.in_batches(self._mix, x) if y is None else y

    def _mix(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        z, *xBC, delta = project(x, self.in_proj, self.sizes)
        if gaps is not None:
            delta = parts.stretched(delta + self.dt_bias, gaps) - self.dt_bias
        return self._output(ssd(*self._scan_inputs(parts.convolve(xBC, self.conv1d), delta)), z)

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        history, h = state or (None, None)
        z, *xBC, delta = project(x, self.in_proj, self.sizes)
        xBC, history = parts.convolve_after(history, xBC, self.conv1d)
        y, h = advance_widened(torch_backend.advance, self._scan_inputs(xBC, delta), h)
        return self._output(y, z), (history, h)

    def _scan_inputs(self, xBC: list[Tensor], delta: Tensor) -> tuple[Tensor, ...]:
        dt = step_sizes(delta, self.dt_bias)
        x = xBC[0].unflatten(-1, (len(self.D), -1))
        B, C = (t.unflatten(-1, (self.ngroups, -1)) for t in xBC[1:])
        return x, -widen(self.A_log).exp() * dt, dt, dt, B, C, self.D

    def _output(self, y: Tensor, z: Tensor) -> Tensor:
        z = z.unflatten(-1, (self.ngroups, -1))
        y = gated_norm(y.reshape(z.shape), z, self.norm.weight.view(self.ngroups, -1))
        return dense(y.flatten(2), self.out_proj)
