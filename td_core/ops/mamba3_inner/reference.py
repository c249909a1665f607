import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.precision import widen
from td_core.ops.mamba2_inner.reference import step_sizes
from td_core.ops.norm_rotate import norm_rotate
from td_core.ops.ssd import ssd

LEAST_RATE = 1e-4


class Gates(NamedTuple):
    """The first three are ``ssd``'s, (M, L, H)."""

    a: Tensor
    weight: Tensor
    own: Tensor
    carried: Tensor  # (1 - τ_t) Δ_t, with which step t writes the input before it
    angle: Tensor  # (M, L, H, S)


def run(
    projected: Tensor,
    dt_bias: Tensor,
    B_gain: Tensor,
    C_gain: Tensor,
    B_bias: Tensor,
    C_bias: Tensor,
    D: Tensor,
    E: int,
    G: int,
    S: int,
) -> Tensor:
    """``projected`` holds z (E), x (E), B (G N), C (G N), δ, a and τ (H each), and θ (S).

    Shapes: ``dt_bias`` and ``D`` (H,); the gains (N,); the biases (H, N); the output (M, L, E).
    """
    H, N = B_bias.shape
    sizes = [E, E, G * N, G * N, 3 * H + S]
    z, x, B, C, rest = projected[..., : sum(sizes)].split(sizes, -1)
    a, weight, own, _, angle = gates(rest, dt_bias)
    B = norm_rotate(B.unflatten(-1, (G, N)), B_gain, B_bias, angle)
    C = norm_rotate(C.unflatten(-1, (G, N)), C_gain, C_bias, angle)
    return ssd(x.unflatten(-1, (H, -1)), a, weight, own, B, C, D).flatten(2) * F.silu(z)


def gates(rest: Tensor, dt_bias: Tensor) -> Gates:
    """From the columns δ, a, τ and θ."""
    H = len(dt_bias)
    delta, a, tau, theta = widen(rest).split([H, H, H, rest.shape[-1] - 3 * H], -1)
    dt = step_sizes(delta, dt_bias)
    rate = torch.where(a >= 0, 1 + a, 1 / (1 - a.clamp(max=0))).clamp(min=LEAST_RATE)
    angle = (theta.tanh()[:, :, None] * (math.pi * dt)[..., None]).cumsum(1)
    # An input is written twice: with τΔ by its own step, and with (1 - τ)Δ by the next.
    own, carried = tau.sigmoid() * dt, (-tau).sigmoid() * dt
    return Gates(-rate * dt, own + F.pad(carried[:, 1:], (0, 0, 0, 1)), own, carried, angle)
