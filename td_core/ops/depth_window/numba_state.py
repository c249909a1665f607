"""One group's state, for a tile: ``K`` vectors per channel, changed in place while they are cached.

Channels go four at a time, so their number is padded with zeros. Meanwhile a line is fetched for
each from every address in ``soon``. The names are those of ``torch_backend``.
"""

from typing import Any

from td_core.ops.cpu.kernels import helper
from td_core.ops.cpu.simd import prefetch, splat
from td_core.ops.depth_window.numba_tiles import VECTOR, add, dot, get, put, shared

AT_ONCE = 4


@helper
def _get(block: int, first: int, step: int) -> Any:
    a, b = get(block, first), get(block, first + step)
    return a, b, get(block, first + 2 * step), get(block, first + 3 * step)


@helper
def _put(block: int, first: int, step: int, four: Any) -> None:
    put(block, first, four[0])
    put(block, first + step, four[1])
    put(block, first + 2 * step, four[2])
    put(block, first + 3 * step, four[3])


@helper
def _plus(a: Any, b: Any, s: Any) -> Any:
    return a[0] + b[0] * s, a[1] + b[1] * s, a[2] + b[2] * s, a[3] + b[3] * s


@helper
def _inner(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@helper
def _fetch(soon: Any, c: int) -> None:
    for address in soon:
        for line in range(AT_ONCE):
            prefetch(address + VECTOR * (c + line))


@shared
def step(M: int, column: int, u: int, keys: Any, D: int, K: int, soon: Any) -> None:
    """Write δ, which ``column`` holds, and leave the next read there. ``keys`` is k, κ and q."""
    k, kappa, q = keys
    zero, overlap = splat(0.0), dot(kappa, q, K)
    for c in range(0, D, AT_ONCE):
        _fetch(soon, c)
        recalled = read = (zero, zero, zero, zero)
        for j in range(K):
            entries = _get(M, c * K + j, K)
            recalled, read = _plus(recalled, entries, get(k, j)), _plus(read, entries, get(q, j))
        error = _plus(_get(column, c, 1), recalled, splat(-1.0))
        for j in range(K):
            _put(M, c * K + j, K, _plus(_get(M, c * K + j, K), error, get(kappa, j)))
        _put(u, c, 1, error)
        _put(column, c, 1, _plus(read, error, overlap))


@shared
def step_backward(
    M: int, dM: int, column: int, u: int, keys: Any, d_keys: Any, D: int, K: int, soon: Any
) -> None:
    """Take ``M`` and ``dM`` back to before the write, and ``column`` from ``dy`` to ``du``."""
    (k, kappa, q), (dk, dkappa, dq) = keys, d_keys
    zero, overlap = splat(0.0), dot(kappa, q, K)
    for j in range(K):
        put(dk, j, zero)
        put(dkappa, j, zero)
        put(dq, j, zero)
    for c in range(0, D, AT_ONCE):
        _fetch(soon, c)
        dy, error = _get(column, c, 1), _get(u, c, 1)
        du = dy[0] * overlap, dy[1] * overlap, dy[2] * overlap, dy[3] * overlap
        for j in range(K):
            du = _plus(du, _get(dM, c * K + j, K), get(kappa, j))
        for j in range(K):
            entries = _get(M, c * K + j, K)
            d_entries = _plus(_get(dM, c * K + j, K), dy, get(q, j))
            before = _plus(entries, error, -get(kappa, j))
            _put(dM, c * K + j, K, _plus(d_entries, du, -get(k, j)))
            _put(M, c * K + j, K, before)
            add(dq, j, _inner(entries, dy))
            add(dkappa, j, _inner(d_entries, error))
            add(dk, j, -_inner(before, du))
        _put(column, c, 1, du)
