"""One group's addresses and ``P``, for a tile. The names are those of ``torch_backend``.

A network's block is its address and then its gate's logit. ``P`` is its upper triangle, changed in
place, and has the address 0 under the delta rule, where ``p`` is ``k`` itself.
"""

from typing import Any

from td_core.ops.cpu.simd import splat
from td_core.ops.cpu.simd_maths import sigmoid
from td_core.ops.depth_window.numba_tiles import VECTOR, add, dot, get, inverse_root, put, shared
from td_core.ops.depth_window.reference import LENGTH_EPS


@shared
def unit(net: int, scale: int, K: int) -> None:
    """Turn an address and a logit into the unit address and the gate, and note the scale."""
    put(scale, 0, dot(net, net, K) + LENGTH_EPS)
    inverse_root(scale)
    for j in range(K):
        put(net, j, get(net, j) * get(scale, 0))
    put(net, K, 2 * sigmoid(get(net, K)))


@shared
def unit_backward(d_net: int, net: int, scale: int, K: int) -> None:
    """Turn the gradients of the unit address and the gate into those of ``unit``'s input."""
    along, gate = dot(net, d_net, K), get(net, K)
    for j in range(K):
        put(d_net, j, get(scale, 0) * (get(d_net, j) - get(net, j) * along))
    put(d_net, K, get(d_net, K) * gate * (1 - gate * 0.5))


@shared
def times(out: int, triangle: int, a: int, K: int, diagonal: float) -> None:
    """``out = S a``, for the symmetric S with its diagonal scaled."""
    for j in range(K):
        put(out, j, splat(0.0))
    for i in range(K):
        ai = get(a, i)
        row = get(triangle, 0) * diagonal * ai
        for j in range(i + 1, K):
            entry = get(triangle, j - i)
            row += entry * get(a, j)
            add(out, j, entry * ai)
        add(out, i, row)
        triangle += VECTOR * (K - i)


@shared
def add_identity(P: int, K: int) -> None:
    for i in range(K):
        add(P, i * K - i * (i - 1) // 2, splat(1.0))


@shared
def gains(kappa: int, query: int, k: int, q: int, p: int, rates: Any, K: int) -> None:
    """κ and the gated query, from the two ``unit`` networks and ``p = P k``. ``rates`` is γ, λ."""
    omega = get(k, K)
    c, strength = omega / (rates[1] + omega * dot(k, p, K)), rates[0] * get(q, K)
    for j in range(K):
        put(kappa, j, c * get(p, j))
        put(query, j, strength * get(q, j))


@shared
def advance(P: int, kappa: int, p: int, lam: float, K: int) -> None:
    growth = 1 / splat(lam)
    for i in range(K):
        for j in range(i, K):
            put(P, 0, (get(P, 0) - get(kappa, i) * get(p, j)) * growth)
            P += VECTOR


@shared
def gains_backward(
    P: int, dP: int, nets: Any, d_nets: Any, kappa: int, p: int, dp: int, e: int,
    rates: Any, d_rates: Any, K: int,
) -> None:  # fmt: skip
    """Take ``P`` and ``dP`` back to before the write, and ``d_nets`` back to before ``gains``.

    ``dp`` arrives as κ's gradient, and ``e`` is spare. Unwinding ``P`` from the kept ``p`` adds one
    positive matrix to another, so it loses no more than the forward step did.
    """
    (k, q), (dk, dq), (gamma, lam) = nets, d_nets, rates
    omega = get(k, K)
    s = lam + omega * dot(k, p, K)
    c, growth, dc = omega / s, 1 / splat(lam), dot(dp, p, K)
    if P:
        times(e, dP, p, K, 2.0)
        dc -= dot(e, p, K) * growth * 0.5
    dlam = ds = -dc * c / s
    for j in range(K):
        d = get(dp, j) - get(e, j) * growth if P else get(dp, j)
        put(dp, j, c * d + ds * omega * get(k, j))
    if P:
        t = 0
        for i in range(K):
            for j in range(i, K):
                d = get(dP, t) * growth
                dlam -= d * get(P, t)
                d += get(dp, i) * get(k, j)
                put(dP, t, d if i == j else d + get(k, i) * get(dp, j))
                # Dividing by the very number that forward multiplied by leaves no drift.
                put(P, t, get(P, t) / growth + get(kappa, i) * get(p, j))
                t += 1
        times(e, P, dp, K, 1.0)
    gate, along = get(q, K), dot(dq, q, K)
    for j in range(K):
        add(dk, j, ds * omega * get(p, j) + get(e if P else dp, j))
        put(dq, j, gamma * gate * get(dq, j))
    put(dk, K, dc * lam / (s * s))
    put(dq, K, gamma * along)
    add(d_rates[0], 0, gate * along)
    add(d_rates[1], 0, dlam)
