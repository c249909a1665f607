"""The kernels on the addresses and ``P``. An item of work is 16 (cell, group) pairs, one per lane.

``P`` is already stored with the pairs along its rows; the rest is turned that way in a scratch
block. The names are those of ``torch_backend``.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from td_core.ops.depth_window.reference import LENGTH_EPS
from td_core.ops.numba_support import helper, kernel, n_parts, run, scratch
from td_core.ops.simd import LANES, load, prefetch, splat, store
from td_core.ops.simd_maths import add_to, sigmoid

# Called once per 16 pairs, so a call costs nothing, and compiling each once saves seconds.
shared = numba.njit(error_model="numpy")


def gain(
    raw: Tensor, gamma: Tensor, lam: Tensor, P: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    k, kappa, q = (raw.new_empty(*raw.shape[:2], raw.shape[3] - 1) for _ in range(3))
    after = None if P is None else torch.empty_like(P)
    _launch(_gain, raw, gamma, lam, [P, after], [k, kappa, q])
    return k, kappa, q, after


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
    draw, per_pair = torch.empty_like(raw), raw.new_empty(2, *raw.shape[:2])
    before = None if P is None else torch.empty_like(P)
    _launch(_gain_backward, raw, gamma, lam, [P, dP, before, per_pair], [dk, dkappa, dq, draw])
    return draw, per_pair[0].sum(0), per_pair[1].sum(0), before


def _launch(
    compiled: Any,
    raw: Tensor,
    gamma: Tensor,
    lam: Tensor,
    pairs_last: list[Tensor | None],
    pairs_first: list[Tensor],
) -> None:
    pairs = raw.shape[:2].numel()
    arrays = [
        torch.stack([gamma, lam]).repeat(1, len(raw)),
        *[raw.new_empty(0, pairs) if t is None else t.view(-1, pairs) for t in pairs_last],
        *[t.view(pairs, -1) for t in (raw, *pairs_first)],
    ]
    items = -(-pairs // LANES)
    run(compiled, n_parts(items, raw.numel() * raw.shape[3]), items, *arrays)


@shared
def _fetch_next(triangle: Any, first: int) -> None:
    """A triangle's rows are more streams than a CPU follows by itself."""
    for t in range(len(triangle)):
        prefetch(np.int64(triangle.ctypes.data) + t * triangle.strides[0] + 4 * (first + LANES))


@shared
def _to_lanes(block: Any, a: Any, first: int) -> None:
    for lane in range(min(LANES, len(a) - first)):
        for j in range(a.shape[1]):
            block[j, lane] = a[numba.uintp(first + lane), j]


@shared
def _from_lanes(a: Any, first: int, block: Any) -> None:
    for lane in range(min(LANES, len(a) - first)):
        for j in range(a.shape[1]):
            a[numba.uintp(first + lane), j] = block[j, lane]


@helper
def _dot(a: Any, b: Any, K: int) -> Any:
    products = splat(0.0)
    for j in range(K):
        products += load(a, (j, 0)) * load(b, (j, 0))
    return products


@shared
def _unit(net: Any, K: int) -> None:
    """Turn an address and a logit into the unit address, the gate, and the scale (row K + 1)."""
    store(net, (K + 1, 0), _dot(net, net, K) + LENGTH_EPS)
    for lane in range(LANES):
        net[K + 1, lane] = np.float32(1) / np.sqrt(net[K + 1, lane])
    for j in range(K):
        store(net, (j, 0), load(net, (j, 0)) * load(net, (K + 1, 0)))
    store(net, (K, 0), 2 * sigmoid(load(net, (K, 0))))


@shared
def _unit_backward(d_net: Any, net: Any, K: int) -> None:
    """Turn the gradients of the unit address and the gate into those of ``_unit``'s input."""
    along, gate, scale = _dot(net, d_net, K), load(net, (K, 0)), load(net, (K + 1, 0))
    for j in range(K):
        store(d_net, (j, 0), scale * (load(d_net, (j, 0)) - load(net, (j, 0)) * along))
    store(d_net, (K, 0), load(d_net, (K, 0)) * gate * (1 - gate * 0.5))


@shared
def _times(out: Any, triangle: Any, first: int, a: Any, K: int, diagonal: float) -> None:
    """``out = S a``, for the symmetric S with its diagonal scaled. An empty triangle is I."""
    for j in range(K):
        store(out, (j, 0), splat(0.0) if len(triangle) else load(a, (j, 0)))
    t = 0
    for i in range(K if len(triangle) else 0):
        ai = load(a, (i, 0))
        row = load(triangle, (t, first)) * diagonal * ai
        for j in range(i + 1, K):
            entry = load(triangle, (t + j - i, first))
            row += entry * load(a, (j, 0))
            add_to(out, (j, 0), entry * ai)
        add_to(out, (i, 0), row)
        t += K - i


@shared
def _addresses(k: Any, q: Any, p: Any, raw: Any, P: Any, first: int, K: int) -> None:
    _to_lanes(k, raw[:, : K + 1], first)
    _to_lanes(q, raw[:, K + 1 :], first)
    _unit(k, K)
    _unit(q, K)
    _times(p, P, first, k, K, 1.0)


@kernel
def _gain(
    part: int, start: int, stop: int,
    rates: Any, P: Any, after: Any, raw: Any, keys: Any, gains: Any, queries: Any,
) -> None:  # fmt: skip
    K = keys.shape[1]
    blocks = scratch(4 * (K + 2) * LANES).reshape(4, K + 2, LANES)
    k, q, p, kappa = blocks[0], blocks[1], blocks[2], blocks[3]
    for first in range(start * LANES, stop * LANES, LANES):
        for triangle in (P, after):
            _fetch_next(triangle, first)
        _addresses(k, q, p, raw, P, first, K)
        gamma, lam, omega = load(rates, (0, first)), load(rates, (1, first)), load(k, (K, 0))
        c, strength = omega / (lam + omega * _dot(k, p, K)), gamma * load(q, (K, 0))
        for j in range(K):
            store(kappa, (j, 0), c * load(p, (j, 0)))
            store(q, (j, 0), strength * load(q, (j, 0)))
        t, growth = 0, 1 / lam
        for i in range(K if len(P) else 0):
            for j in range(i, K):
                shrunk = load(P, (t, first)) - load(kappa, (i, 0)) * load(p, (j, 0))
                store(after, (t, first), shrunk * growth)
                t += 1
        _from_lanes(keys, first, k)
        _from_lanes(gains, first, kappa)
        _from_lanes(queries, first, q)


@kernel
def _gain_backward(
    part: int, start: int, stop: int,
    rates: Any, P: Any, dP: Any, before: Any, d_rates: Any,
    raw: Any, d_keys: Any, d_gains: Any, d_queries: Any, draw: Any,
) -> None:  # fmt: skip
    K = d_keys.shape[1]
    blocks = scratch(7 * (K + 2) * LANES).reshape(7, K + 2, LANES)
    k, q, p, e = blocks[0], blocks[1], blocks[2], blocks[3]
    dk, dq, dp = blocks[4], blocks[5], blocks[6]
    for first in range(start * LANES, stop * LANES, LANES):
        for triangle in (P, dP, before):
            _fetch_next(triangle, first)
        _addresses(k, q, p, raw, P, first, K)
        _to_lanes(dk, d_keys, first)
        _to_lanes(dp, d_gains, first)
        _to_lanes(dq, d_queries, first)
        gamma, lam, omega = load(rates, (0, first)), load(rates, (1, first)), load(k, (K, 0))
        s = lam + omega * _dot(k, p, K)
        c, growth = omega / s, 1 / lam if len(P) else splat(0.0)

        _times(e, dP, first, p, K, 2.0)
        dc = _dot(dp, p, K) - _dot(e, p, K) * growth * 0.5
        ds = -dc * c / s
        for j in range(K):
            d = c * (load(dp, (j, 0)) - load(e, (j, 0)) * growth)
            store(dp, (j, 0), d + ds * omega * load(k, (j, 0)))
        t, dlam = 0, ds
        for i in range(K if len(P) else 0):
            ki, dpi, kappa = load(k, (i, 0)), load(dp, (i, 0)), c * load(p, (i, 0))
            for j in range(i, K):
                d = load(dP, (t, first)) * growth
                dlam -= d * growth * (load(P, (t, first)) - kappa * load(p, (j, 0)))
                d += dpi * load(k, (j, 0))
                store(before, (t, first), d if i == j else d + ki * load(dp, (j, 0)))
                t += 1
        _times(e, P, first, dp, K, 1.0)

        gate, along = load(q, (K, 0)), _dot(dq, q, K)
        for j in range(K):
            add_to(dk, (j, 0), ds * omega * load(p, (j, 0)) + load(e, (j, 0)))
            store(dq, (j, 0), gamma * gate * load(dq, (j, 0)))
        store(dk, (K, 0), dc * lam / (s * s))
        store(dq, (K, 0), gamma * along)
        store(d_rates, (0, first), gate * along)
        store(d_rates, (1, first), dlam)
        _unit_backward(dk, k, K)
        _unit_backward(dq, q, K)
        _from_lanes(draw[:, : K + 1], first, dk)
        _from_lanes(draw[:, K + 1 :], first, dq)
