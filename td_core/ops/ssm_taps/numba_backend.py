"""An item of work is one channel.

Discretised in float64, it is ``h_0 = b`` and ``h_{l+1} = h_l + e h_l + u <v, h_l>``, with the taps
``<c, h_l>``, where ``<c, h> = 2 Re Σ c h``. That recurrence runs in float32, on 16 modes at a time.
The gradient of a complex number is that of its real part, plus i times that of the other.
"""

import cmath
import math
from typing import Any

import numpy as np
import torch
from numba.types import Tuple, float64, intp
from torch import Tensor

from td_core.ops.cpu.kernels import (
    F1,
    F2,
    F3,
    F4,
    floats,
    inlined,
    kernel,
    matrix,
    n_parts,
    run,
    stage,
)
from td_core.ops.cpu.simd import LANES, load_whole, splat, store_whole, total

# The first rows of a table with a column for each mode. Each has two, for its two parts.
E, B, U, V, H, C = range(0, 12, 2)
_INPUTS = Tuple((F4, F1, F2, F2, F3, F3))


def forward(*arguments: Any) -> Tensor:
    inputs, parts = _prepare(*arguments)
    taps = inputs[0].new_empty(*inputs[0].shape[:2], arguments[-1])
    run(_forward, parts, len(inputs[1]), inputs, taps)
    return taps


def backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    inputs, parts = _prepare(*arguments)
    grads = tuple(torch.empty_like(x) for x in inputs)
    run(_backward, parts, len(inputs[1]), *floats(grad), inputs, grads)
    return grads[: len(arguments) - 1]


def _prepare(*arguments: Any) -> tuple[tuple[Tensor, ...], int]:
    """The six parameters, of which S4D's last two are empty; threads."""
    *inputs, length = *floats(*arguments[:-1]), arguments[-1]
    none = inputs[0][0, :0]
    return (*inputs, none, none)[:6], n_parts(len(inputs[1]), inputs[2].numel() * length)


@inlined
def _get(table: Any, row: int, n: int) -> complex:
    return complex(table[row, n], table[row + 1, n])


@inlined
def _load(table: Any, row: int, n: int) -> tuple[Any, Any]:
    return load_whole(table, (row, n)), load_whole(table, (row + 1, n))


@inlined
def _add(table: Any, row: int, n: int, real: Any, imag: Any) -> None:
    store_whole(table, (row, n), load_whole(table, (row, n)) + real)
    store_whole(table, (row + 1, n), load_whole(table, (row + 1, n)) + imag)


@stage(F2, intp, intp)
def _inner(table: Any, row: int, N: int) -> float:
    """``<row, h>``."""
    products = splat(0.0)
    for n in range(0, N, LANES):
        (a, b), (real, imag) = _load(table, row, n), _load(table, H, n)
        products += a * real - b * imag
    return np.float32(2) * total(products)


@stage(_INPUTS, intp, intp, float64)
def _mode(inputs: Any, e: int, n: int, dt: float) -> tuple[complex, complex, complex, complex]:
    """A; and for S4, P, B and ``R = 1 / (1 - dt A / 2)``."""
    A = complex(-math.exp(np.float64(inputs[2][e, n])), inputs[3][e, n])
    if not len(inputs[4]):
        return A, 0j, 0j, 0j
    P, given = inputs[4][e, n], inputs[5][e, n]
    return A, complex(P[0], P[1]), complex(given[0], given[1]), 1 / (1 - dt / 2 * A)


@stage(F2, _INPUTS, intp)
def _discretise(table: Any, inputs: Any, e: int) -> tuple[float, float, float]:
    """Fill ``table``. Returns dt, and for S4 ``q = 1 + dt <v, P> / 2`` and ``w = <v, B>``."""
    cs, dt, q, w = inputs[0], math.exp(np.float64(inputs[1][e])), 1.0, 0.0
    for n in range(cs.shape[2] if len(inputs[4]) else 0):
        _, P, given, R = _mode(inputs, e, n, dt)
        q += dt * (P.conjugate() * R * P).real
        w += 2 * (P.conjugate() * R * given).real
    for n in range(cs.shape[2]):
        A, P, given, R = _mode(inputs, e, n, dt)
        u = -dt / q * R * P  # By Woodbury's identity.
        change = dt * A * R if len(inputs[4]) else cmath.exp(dt * A) - 1
        b = dt * (R * given + u * w / 2) if len(inputs[4]) else change / A
        for i, value in enumerate((change, b, u, P.conjugate() * R, b)):  # E, B, U, V and H
            table[2 * i, n], table[2 * i + 1, n] = value.real, value.imag
        for k in range(len(cs)):
            table[C + 2 * k, n], table[C + 2 * k + 1, n] = cs[k, e, n, 0], cs[k, e, n, 1]
    return dt, q, w


@stage(F2, intp)
def _advance(table: Any, N: int) -> float:
    """Take one step. Returns ``<v, h>`` before it."""
    fed = _inner(table, V, N)
    for n in range(0, N, LANES):
        (a, b), (c, d), (real, imag) = _load(table, E, n), _load(table, U, n), _load(table, H, n)
        _add(table, H, n, a * real - b * imag + c * fed, a * imag + b * real + d * fed)
    return fed


@kernel
def _forward(part: int, start: int, stop: int, inputs: Any, taps: Any) -> None:
    K, _, N, _ = inputs[0].shape
    table = matrix(C + 2 * K, N)
    for e in range(start, stop):
        _discretise(table, inputs, e)
        for step in range(taps.shape[2]):
            for k in range(K):
                taps[k, e, step] = _inner(table, C + 2 * k, N)
            _advance(table, N)


@kernel
def _backward(part: int, start: int, stop: int, grad: Any, inputs: Any, grads: Any) -> None:
    (K, _, N, _), L = inputs[0].shape, grad.shape[2]
    table, d, states, fed = (
        matrix(C + 2 * K, N),
        matrix(C + 2 * K, N),
        matrix(2 * L, N),
        matrix(1, L),
    )
    for e in range(start, stop):
        dt, q, w = _discretise(table, inputs, e)
        for step in range(L):
            for n in range(0, N, LANES):
                store_whole(states, (2 * step, n), load_whole(table, (H, n)))
                store_whole(states, (2 * step + 1, n), load_whole(table, (H + 1, n)))
            fed[0, step] = _advance(table, N)
        d[:] = 0  # Its row B is the gradient of each state in turn, and so at last that of b.
        for step in range(L - 1, -1, -1):
            products = splat(0.0)
            for n in range(0, N, LANES):
                (x, y), (a, b) = _load(d, B, n), _load(table, U, n)
                products += x * a + y * b
            d_fed = np.float32(2) * total(products)
            for n in range(0, N, LANES):
                (x, y), (real, imag) = _load(d, B, n), _load(states, 2 * step, n)
                (a, b), (v, vi) = _load(table, E, n), _load(table, V, n)
                _add(d, E, n, x * real + y * imag, y * real - x * imag)
                _add(d, U, n, x * fed[0, step], y * fed[0, step])
                _add(d, V, n, real * d_fed, -imag * d_fed)
                _add(d, B, n, x * a + y * b + v * d_fed, y * a - x * b - vi * d_fed)
                for k in range(K):
                    g, (a, b) = 2 * grad[k, e, step], _load(table, C + 2 * k, n)
                    _add(d, C + 2 * k, n, real * g, -imag * g)
                    _add(d, B, n, a * g, -b * g)
        _discretise_backward(table, d, inputs, grads, e, dt, q, w)


@stage(F2, F2, _INPUTS, _INPUTS, intp, float64, float64, float64)
def _discretise_backward(
    table: Any, d: Any, inputs: Any, grads: Any, e: int, dt: float, q: float, w: float
) -> None:
    N, is_s4 = inputs[0].shape[2], len(inputs[4]) > 0
    d_log_dt = dw = along_u = 0.0
    for n in range(N if is_s4 else 0):
        db, u = _get(d, B, n), _get(table, U, n).conjugate()
        d_log_dt += (db * _get(table, B, n).conjugate()).real
        dw += (db * u).real * dt / 2
        along_u += ((_get(d, U, n) + db * (dt * w / 2)) * u).real
    dq = -along_u / q
    d_log_dt += along_u + dq * (q - 1)
    for n in range(N):
        (A, P, given, R), db, de = _mode(inputs, e, n, dt), _get(d, B, n), _get(d, E, n)
        if is_s4:
            v, du = (P.conjugate() * R).conjugate(), (_get(d, U, n) + db * (dt * w / 2)) * (-dt / q)
            dv = _get(d, V, n) + (2 * dw * given + dq * dt * P).conjugate()
            dP = du * R.conjugate() + dq * dt * v + dv.conjugate() * R
            dB = db * dt * R.conjugate() + 2 * dw * v
            dR = db * dt * given.conjugate() + du * P.conjugate() + dv * P + 2 * de
            dA, d_product = 0j, dR * (R * R).conjugate() / 2  # The product is dt A.
            grads[4][e, n, 0], grads[4][e, n, 1] = dP.real, dP.imag
            grads[5][e, n, 0], grads[5][e, n, 1] = dB.real, dB.imag
        else:
            decay = cmath.exp(dt * A)
            dA = -db * ((decay - 1) / (A * A)).conjugate()
            d_product = (de + db / A.conjugate()) * decay.conjugate()
        dA += d_product * dt
        d_log_dt += (d_product * A.conjugate()).real * dt
        grads[2][e, n], grads[3][e, n] = dA.real * A.real, dA.imag
        for k in range(len(inputs[0])):
            grads[0][k, e, n, 0], grads[0][k, e, n, 1] = d[C + 2 * k, n], d[C + 2 * k + 1, n]
    grads[1][e] = d_log_dt
