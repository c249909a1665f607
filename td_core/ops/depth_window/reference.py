"""The depth memory as its equations, one state per write, differentiated by autograd."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.precision import no_autocast, widen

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


class Pass:
    """The memory of one pass through a stack, whose input is like ``x`` (..., d)."""

    def __init__(self, x: Tensor, w: Weights, rule: str) -> None:
        self.w, self.rule, self.dtype, self.done = w, rule, x.dtype, 0
        G, K = w.b2.shape[2:]
        self.x = widen(x)
        self.M = self.x.new_zeros(G, x.shape[-1] // G, K)
        self.P = torch.eye(K, dtype=self.x.dtype, device=x.device)

    def write(self, delta: Tensor) -> Tensor:
        """Add δ to the stream and the memory, and give the next read. The input is the first δ."""
        w, i, delta = self.w, self.done, delta.to(self.x.dtype)
        x = self.x = self.x + delta if i else delta
        self.done += 1
        with no_autocast(x):
            k, omega = address(x, w, i, WRITE)
            k, v = (
                omega.sqrt() * k,
                omega.sqrt() * delta.unflatten(-1, (k.shape[-3], -1))[..., None],
            )
            self.M, self.P = write(self.M, self.P, k, v, w.lam[i, :, None, None], self.rule)
            q, gate = address(x, w, i, READ)
            read = self.M @ (w.gamma[i, :, None, None] * gate * q)
            return (x + read.flatten(-3)).to(self.dtype)
