"""The kernels of the gain. Tiles are (BK, BU) for vectors, and (BK, BK, BU) for ``P``.

``inputs`` is ``(raw, gamma, lam)``. Names follow ``torch_backend``.
"""

import triton
import triton.language as tl

from td_core.ops.common.triton_support import load, program
from td_core.ops.depth_window import reference

WRITE, READ = tl.constexpr(reference.WRITE), tl.constexpr(reference.READ)
LENGTH_EPS = tl.constexpr(reference.LENGTH_EPS)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a * b, 0, keep_dims=True)


@triton.jit
def _times(matrix: tl.tensor, a: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * a[None, :, :], 1)


@triton.jit
def _outer(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a[:, None, :] * b[None, :, :]


@triton.jit
def _triangle(unit: tl.tensor, units: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tuple:
    """Where each entry of a symmetric matrix is kept; which exist; and its column less its row."""
    i, j = tl.arange(0, BK)[:, None, None], tl.arange(0, BK)[None, :, None]
    low, high = tl.minimum(i, j), tl.maximum(i, j)
    place = low * (2 * K - 1 - low) // 2 + high
    return place.to(tl.int64) * units + unit[None], (high < K) & (unit[None] < units), j - i


@triton.jit
def _unit(
    raw: tl.tensor, index: tl.tensor, live: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tuple:
    """One network's unit address, the scale that made it so, and its gate."""
    i = tl.arange(0, BK)[:, None]
    a = load(raw + index * (K + 1) + i, live & (i < K))
    scale = tl.rsqrt(_dot(a, a) + LENGTH_EPS)
    return a * scale, scale, 2 / (1 + tl.exp(-load(raw + index * (K + 1) + K, live)))


@triton.jit
def _unit_backward(
    draw: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    network: tl.tuple,
    da: tl.tensor,
    dgate: tl.tensor,
    K: tl.constexpr,
) -> None:
    a, scale, gate = network
    i = tl.arange(0, a.shape[0])[:, None]
    tl.store(draw + index * (K + 1) + i, scale * (da - a * _dot(a, da)), live & (i < K))
    tl.store(draw + index * (K + 1) + K, dgate * gate * (1 - gate / 2), live)


@triton.jit(do_not_specialize=["units"])
def forward(
    inputs: tl.tuple,
    covariance: tl.tensor,
    outputs: tl.tuple,
    next_covariance: tl.tensor,
    units: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    unit, i = program() * BU + tl.arange(0, BU)[None, :], tl.arange(0, BK)[:, None]
    live = unit < units
    gamma, lam = tl.load(inputs[1] + unit % G), tl.load(inputs[2] + unit % G)
    k, _, omega = _unit(inputs[0], 2 * unit + WRITE, live, K, BK)
    q, _, gate = _unit(inputs[0], 2 * unit + READ, live, K, BK)
    p = k
    if covariance is not None:
        at, exists, above = _triangle(unit, units, K, BK)
        P = load(covariance + at, exists)
        p = _times(P, k)
    kappa = omega / (lam + omega * _dot(k, p)) * p
    if covariance is not None:
        tl.store(next_covariance + at, (P - _outer(kappa, p)) / lam[None], exists & (above >= 0))
    tl.store(outputs[0] + unit * K + i, k, live & (i < K))
    tl.store(outputs[1] + unit * K + i, kappa, live & (i < K))
    tl.store(outputs[2] + unit * K + i, gamma * gate * q, live & (i < K))


@triton.jit(do_not_specialize=["units"])
def backward(
    inputs: tl.tuple,
    covariance: tl.tensor,
    output_grads: tl.tuple,
    next_covariance_grad: tl.tensor,
    grads: tl.tuple,
    covariance_grad: tl.tensor,
    units: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    """The gradients of gamma and lam are stored per unit."""
    unit, i = program() * BU + tl.arange(0, BU)[None, :], tl.arange(0, BK)[:, None]
    live = unit < units
    gamma, lam = tl.load(inputs[1] + unit % G), tl.load(inputs[2] + unit % G)

    read = _unit(inputs[0], 2 * unit + READ, live, K, BK)
    dq = load(output_grads[2] + unit * K + i, live & (i < K))
    along = _dot(dq, read[0])
    _unit_backward(grads[0], 2 * unit + READ, live, read, gamma * read[2] * dq, gamma * along, K)
    tl.store(grads[1] + unit, read[2] * along, live)

    write = _unit(inputs[0], 2 * unit + WRITE, live, K, BK)
    k, _, omega = write
    p = k
    if covariance is not None:
        at, exists, above = _triangle(unit, units, K, BK)
        P = load(covariance + at, exists)
        p = _times(P, k)
    s = lam + omega * _dot(k, p)
    c, dkappa = omega / s, load(output_grads[1] + unit * K + i, live & (i < K))
    dc, dp, dlam = _dot(dkappa, p), c * dkappa, tl.zeros_like(s)
    if covariance is not None:
        dP = load(next_covariance_grad + at, exists) / lam[None]
        e = _times(tl.where(above == 0, 2 * dP, dP), p)
        dc, dp = dc - _dot(e, p) / 2, dp - c * e
        kept = tl.where(above >= 0, dP * (P - _outer(c * p, p)), 0.0)
        dlam = -tl.sum(tl.sum(kept, 1), 0, keep_dims=True) / lam
    ds = -dc * c / s
    dp += ds * omega * k
    dk = load(output_grads[0] + unit * K + i, live & (i < K)) + ds * omega * p
    if covariance is not None:
        dk += _times(P, dp)
        dP += _outer(dp, k) + tl.where(above == 0, 0.0, _outer(k, dp))
        tl.store(covariance_grad + at, dP, exists & (above >= 0))
    else:
        dk += dp
    _unit_backward(grads[0], 2 * unit + WRITE, live, write, dk, dc * lam / (s * s), K)
    tl.store(grads[2] + unit, dlam + ds, live)
