"""The depth memory as its equations, one state per write, differentiated by autograd."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.precision import no_autocast, widen

Sublayer = Callable[[Tensor], Tensor]
WRITE, READ = 0, 1
NORM_EPS = 1e-5
# Added to an address's squared length, so that a zero address stays zero.
LENGTH_EPS = 1e-12


class Weights(NamedTuple):
    """For S writes, each with the read after it. An axis of 2 is ``WRITE``, then ``READ``."""

    norm: Tensor  # (S, 2, d)
    w1: Tensor  # (S, 2, H, d)
    b1: Tensor  # (S, 2, H)
    w2: Tensor  # (S, 2, G, K, H)
    b2: Tensor  # (S, 2, G, K)
    wg: Tensor  # (S, 2, G, H)
    bg: Tensor  # (S, 2, G)
    gamma: Tensor  # (S, G)
    lam: Tensor  # (S, G)


def address(x: Tensor, w: Weights, i: int, net: int) -> tuple[Tensor, Tensor]:
    """One network's unit address (..., G, K, 1) and gate (..., G, 1, 1) for ``x`` (..., d)."""
    normed = F.rms_norm(x, x.shape[-1:], w.norm[i, net], NORM_EPS)
    h = F.silu(F.linear(normed, w.w1[i, net], w.b1[i, net]))
    a = torch.einsum("...h,gkh->...gk", h, w.w2[i, net]) + w.b2[i, net]
    a = a * torch.rsqrt(a.square().sum(-1, keepdim=True) + LENGTH_EPS)
    gate = 2 * torch.sigmoid(F.linear(h, w.wg[i, net], w.bg[i, net]))
    return a[..., None], gate[..., None, None]


def write(
    M: Tensor, P: Tensor, k: Tensor, v: Tensor, lam: Tensor, rule: str
) -> tuple[Tensor, Tensor]:
    """``M`` (..., D, K) and ``P`` (..., K, K) after storing ``v`` under the key ``k``."""
    Pk = P @ k if rule == "rls" else k
    kappa = Pk / (lam + k.mT @ Pk)
    M = M + (v - M @ k) * kappa.mT
    return M, (P - kappa * (k.mT @ P)) / lam if rule == "rls" else P


def run(x: Tensor, sublayers: Sequence[Sublayer], w: Weights, rule: str) -> Tensor:
    """``x`` (..., d) through all sublayers. The input is the first write."""
    dtype, (G, K) = x.dtype, w.b2.shape[2:]
    delta = x = widen(x)
    M = x.new_zeros(G, x.shape[-1] // G, K)
    P = torch.eye(K, dtype=x.dtype, device=x.device)
    for i in range(len(sublayers) + 1):
        with no_autocast(x):
            k, omega = address(x, w, i, WRITE)
            v = delta.unflatten(-1, (G, -1))[..., None]
            M, P = write(M, P, omega.sqrt() * k, omega.sqrt() * v, w.lam[i, :, None, None], rule)
            q, gate = address(x, w, i, READ)
            y = (x + (M @ (w.gamma[i, :, None, None] * gate * q)).flatten(-3)).to(dtype)
        if i < len(sublayers):
            delta = sublayers[i](y).to(x.dtype)
            x = x + delta
    return y
