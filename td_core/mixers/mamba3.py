"""Mamba-3 in its single-input form (arXiv 2603.15569)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.checks import positive
from td_core.mixers import mamba_parts as parts
from td_core.mixers.projection import dense, project, through
from td_core.mixers.streaming import CausalMixer, State
from td_core.ops.common.precision import advance_widened
from td_core.ops.mamba3_inner import mamba3_inner
from td_core.ops.mamba3_inner.reference import gates
from td_core.ops.norm_rotate import norm_rotate
from td_core.ops.ssd import ssd, torch_backend
from td_core.registry import register


class _Terms(NamedTuple):
    scan: tuple[Tensor, ...]  # the inputs of ssd
    z: Tensor
    carried: Tensor  # as in Gates
    angle: Tensor


@register("mixer", "mamba3")
@dataclass(eq=False, repr=False)
class Mamba3Mixer(CausalMixer):
    """Mamba-2's scan with a trapezoidal step and a state that rotates; no convolution.

    Args:
        d_model: The width.
        d_state: States per channel.
        expand: The inner width, as a multiple of ``d_model``.
        headdim: Channels per head; by default the largest divisor of the inner width up to 64.
        ngroups: Groups of heads, each with its own B and C.
        rope_fraction: The share of the states that rotate.
    """

    d_model: int
    d_state: int = 128
    expand: int = 2
    headdim: int | None = None
    ngroups: int = 1
    rope_fraction: float = 0.5
    takes_autocast_dtype = True
    takes_gaps = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        positive(d_model=self.d_model, d_state=self.d_state, expand=self.expand)
        if not 0 <= self.rope_fraction <= 1:
            raise ValueError(f"rope_fraction must be from 0 to 1, not {self.rope_fraction}.")
        E, N, G = self.expand * self.d_model, self.d_state, self.ngroups
        self.headdim = parts.head_size(E, self.headdim, G)
        H, S = E // self.headdim, int(N * self.rope_fraction / 2)
        self.sizes = (E, E, G * N, G * N, 3 * H + S)  # z, x, B, C, (δ, a, τ, θ)
        self.in_proj = nn.Linear(self.d_model, sum(self.sizes), bias=False)
        self.dt_bias = nn.Parameter(parts.step_size_bias(H))
        self.B_bias = nn.Parameter(torch.ones(H, 1, N))
        self.C_bias = nn.Parameter(torch.ones(H, 1, N))
        self.B_norm = nn.RMSNorm(N, eps=1e-5)
        self.C_norm = nn.RMSNorm(N, eps=1e-5)
        self.D = nn.Parameter(torch.ones(H))
        self.out_proj = nn.Linear(E, self.d_model, bias=False)

    def optimizer_settings(self) -> dict[str, dict[str, float]]:
        """Weight decay would pull the time scales toward one value, and the biases to zero."""
        return dict.fromkeys(("D", "dt_bias", "B_bias", "C_bias"), parts.NO_DECAY)

    def forward(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        if gaps is not None:
            return self._mix(x, gaps)
        gains, biases = (self.B_norm.weight, self.C_norm.weight), (self.B_bias, self.C_bias)
        own = self.dt_bias, *gains, *(bias.squeeze(1) for bias in biases), self.D
        sizes = self.sizes[0], self.ngroups, self.sizes[-1] - 3 * len(self.D)
        y = through(mamba3_inner, x, self.in_proj, self.out_proj, *own, *sizes)
        return parts.in_batches(self._mix, x) if y is None else y

    def _mix(self, x: Tensor, gaps: Tensor | None = None) -> Tensor:
        terms = self._terms(x, None, gaps)
        return dense(ssd(*terms.scan).flatten(2) * F.silu(terms.z), self.out_proj)

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        terms = self._terms(x, None if state is None else state[3])
        h = None
        if state is not None:
            h, last_x, last_B, _ = state
            owed = terms.carried[:, 0, :, None] * last_x
            h = h + owed[..., None] * last_B[:, :, None]
        y, h = advance_widened(torch_backend.advance, terms.scan, h)
        last_x, last_B = terms.scan[0][:, -1].clone(), terms.scan[4][:, -1].clone()
        state = (h, last_x, last_B, terms.angle[:, -1] % math.tau)
        return self.out_proj(y.flatten(2) * F.silu(terms.z)), state

    def _terms(self, u: Tensor, first_angle: Tensor | None, gaps: Tensor | None = None) -> _Terms:
        z, x, B, C, rest = project(u, self.in_proj, self.sizes)
        if gaps is not None:
            delta, others = rest.tensor_split([len(self.D)], -1)
            rest = torch.cat(
                [parts.stretched(delta + self.dt_bias, gaps) - self.dt_bias, others], -1
            )
        a, weight, own, carried, angle = gates(rest, self.dt_bias)
        if first_angle is not None:
            angle = angle + first_angle[:, None]
        B, C = (t.unflatten(-1, (self.ngroups, -1)) for t in (B, C))
        B = norm_rotate(B, self.B_norm.weight, self.B_bias[:, 0], angle)
        C = norm_rotate(C, self.C_norm.weight, self.C_bias[:, 0], angle)
        scan = (x.unflatten(-1, (len(self.D), -1)), a, weight, own, B, C, self.D)
        return _Terms(scan, z, carried, angle)
