"""The five kernels that a backend provides, in torch.

There are N cells and G groups, each with D channels and addresses of length K; no (cell, group)
depends on another. Inputs are contiguous, never empty, and all float32 (or float64, here alone).
Outputs are new contiguous tensors, and no input is written to. Nothing here is differentiated.

The write gate ω is moved into κ: with a unit key, ``κ = ω P k / (λ + ω kᵀ P k)`` and
``u = δ - M k`` give the reference's ``u κᵀ``, with no square root and no need to keep δ.

``P`` is its upper triangle in row-major order, ``(K (K + 1) / 2, N, G)``. It is None under the
delta rule, and so are its successor and their gradients.
"""

import torch
from torch import Tensor

from td_core.ops.depth_window.deferred import Deferred
from td_core.ops.depth_window.reference import LENGTH_EPS, READ, WRITE


def gain(
    raw: Tensor, gamma: Tensor, lam: Tensor, P: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """``k``, ``κ`` and ``q̃``, each (N, G, K), and the next ``P``.

    ``raw`` (N, G, 2, K + 1) holds each network's address and then its gate's logit. ``gamma`` and
    ``lam`` are (G,).
    """
    k, _, omega = _unit(raw[:, :, WRITE])
    q, _, gate = _unit(raw[:, :, READ])
    p = k if P is None else _times(P, k)
    kappa = omega / (lam[:, None] + omega * _dot(k, p)) * p
    if P is not None:
        P = (P - _upper(kappa, p)) / lam
    return k, kappa, gamma[:, None] * gate * q, P


def gain_backward(
    dk: Tensor,
    dkappa: Tensor,
    dq: Tensor,
    dP: Tensor | None,
    raw: Tensor,
    gamma: Tensor,
    lam: Tensor,
    P: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of ``gain``'s inputs, from those of its outputs."""
    k, k_scale, omega = _unit(raw[:, :, WRITE])
    q, q_scale, gate = _unit(raw[:, :, READ])
    p = k if P is None else _times(P, k)
    s = lam[:, None] + omega * _dot(k, p)
    c = omega / s
    dc, dp, dlam = _dot(dkappa, p), c * dkappa, torch.zeros_like(lam)
    if P is not None and dP is not None:
        i, j = _indices(k)
        dP = dP / lam
        e = _times(dP * (1 + (i == j))[:, None, None], p)
        dc, dp = dc - _dot(e, p) / 2, dp - c * e
        dlam = -(dP * (P - _upper(c * p, p))).sum((0, 1)) / lam
    ds = -dc * c / s
    dp = dp + ds * omega * k
    dk = dk + ds * omega * p + (dp if P is None else _times(P, dp))
    if dP is not None:
        dP = dP + _upper(dp, k) + _upper(k, dp) * (i != j)[:, None, None]
    domega, along = dc * lam[:, None] / s.square(), _dot(dq, q)
    dwrite = _unit_backward(dk, domega, k, k_scale, omega)
    dread = _unit_backward(gamma[:, None] * gate * dq, gamma[:, None] * along, q, q_scale, gate)
    return torch.stack([dwrite, dread], 2), (gate * along).sum((0, 2)), dlam + ds.sum((0, 2)), dP


def step(
    x: Tensor, delta: Tensor, k: Tensor, kappa: Tensor, q: Tensor, M: Deferred
) -> tuple[Tensor, Tensor]:
    """A write and the read after it: ``y = x + (M + u κᵀ) q`` and ``u = δ - M k``, (N, G, D)."""
    u = _add_product(delta, M, -k)
    return _add_product(x, M.plus(u, kappa), q), u


def step_backward(
    dy: Tensor, u: Tensor, kappa: Tensor, q: Tensor, M: Deferred, dM: Deferred
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of ``step``'s δ, k, κ and q; that of ``x`` is ``dy``.

    ``M`` is the state before the write, and ``dM`` the gradient that later steps give the state
    after it.
    """
    dM = dM.plus(dy, q)
    du = _add_product(torch.zeros_like(u), dM, kappa)
    dq = _transposed(M.plus(u, kappa), dy, q)
    return du, -_transposed(M, du, q), _transposed(dM, u, q), dq


def fold(M: Deferred, sign: float) -> Tensor:
    """``M.base`` plus ``sign`` times the terms, of which there is at least one, as (N, G, K, D)."""
    total = torch.stack(list(M.rows), -1).mul_(sign) @ torch.stack(list(M.columns), -2)
    return total if M.base is None else total.add_(M.base)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _add_product(start: Tensor, M: Deferred, a: Tensor) -> Tensor:
    """``start + M a``."""
    total = start.clone() if M.base is None else (a[:, :, None] @ M.base)[:, :, 0] + start
    for column, row in zip(M.columns, M.rows, strict=True):
        total.addcmul_(column, _dot(row, a))
    return total


def _transposed(M: Deferred, b: Tensor, like: Tensor) -> Tensor:
    """``Mᵀ b``, which is shaped as ``like``."""
    total = torch.zeros_like(like) if M.base is None else (M.base @ b[..., None])[..., 0]
    for column, row in zip(M.columns, M.rows, strict=True):
        total.addcmul_(row, _dot(column, b))
    return total


def _unit(raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The unit address, the scale that made it so, and the gate."""
    a = raw[..., :-1]
    scale = torch.rsqrt(_dot(a, a) + LENGTH_EPS)
    return a * scale, scale, 2 * torch.sigmoid(raw[..., -1:])


def _unit_backward(da: Tensor, dgate: Tensor, a: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    return torch.cat([scale * (da - a * _dot(a, da)), dgate * gate * (1 - gate / 2)], -1)


def _indices(a: Tensor) -> Tensor:
    return torch.triu_indices(a.shape[-1], a.shape[-1], device=a.device)


def _upper(a: Tensor, b: Tensor) -> Tensor:
    """The triangle of ``a bᵀ``."""
    i, j = _indices(a)
    return a.movedim(-1, 0).contiguous()[i] * b.movedim(-1, 0).contiguous()[j]


def _times(triangle: Tensor, a: Tensor) -> Tensor:
    """The symmetric matrix with this triangle, times ``a``."""
    i, j = _indices(a)
    place = i.new_empty(a.shape[-1], a.shape[-1])
    place[i, j] = place[j, i] = torch.arange(len(i), device=a.device)
    return (triangle[place] * a.movedim(-1, 0).contiguous()).sum(1).movedim(0, -1).contiguous()
