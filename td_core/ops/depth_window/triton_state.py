"""The kernels that touch the state. Tiles are (BK, BU, BD): keys, units and channels.

A deferred matrix is summed in registers. That is K products per value read, which costs less than
reading it, and makes every use of the matrix one reduction.
"""

import triton
import triton.language as tl

from td_core.ops.common.triton_support import program


@triton.jit
def _places(
    first: tl.tensor,
    units: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
    BU: tl.constexpr,
) -> tl.tuple:
    """``(offsets, mask)`` in a column, a row and a matrix, from the channel ``first`` on."""
    k = tl.arange(0, BK)[:, None, None]
    unit = program() * BU + tl.arange(0, BU)[None, :, None]
    d = first + tl.arange(0, BD)[None, None, :]
    column = unit * D + d, (unit < units) & (d < D)
    row = unit * K + k, (unit < units) & (k < K)
    return column, row, (row[0] * D + d, row[1] & column[1])


@triton.jit
def _get(array: tl.tensor, place: tl.tuple) -> tl.tensor:
    return tl.load(array + place[0], place[1], 0.0)


@triton.jit
def _summed(base: tl.tensor, terms: tl.tuple, sign: tl.tensor, places: tl.tuple) -> tl.tensor:
    column, row, matrix = places
    total = tl.zeros(matrix[0].shape, tl.float32)
    for i in tl.static_range(0, len(terms), 2):
        total += _get(terms[i], column) * _get(terms[i + 1], row)
    total *= sign
    if base is not None:
        total += _get(base, matrix)
    return total


@triton.jit(do_not_specialize=["units"])
def step(
    inputs: tl.tuple,
    base: tl.tensor,
    terms: tl.tuple,
    outputs: tl.tuple,
    units: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    x, delta, k, kappa, q = inputs
    for first in range(0, D, BD):
        places = _places(first, units, D, K, BD, BK, BU)
        column, row, _ = places
        M = _summed(base, terms, 1.0, places)
        u = _get(delta, column) - tl.sum(M * _get(k, row), 0, keep_dims=True)
        read = tl.sum((M + u * _get(kappa, row)) * _get(q, row), 0, keep_dims=True)
        tl.store(outputs[0] + column[0], _get(x, column) + read, column[1])
        tl.store(outputs[1] + column[0], u, column[1])


@triton.jit(do_not_specialize=["units"])
def step_backward(
    inputs: tl.tuple,
    base: tl.tensor,
    terms: tl.tuple,
    grad_base: tl.tensor,
    grad_terms: tl.tuple,
    outputs: tl.tuple,
    units: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    row = _places(0, units, D, K, BD, BK, BU)[1]
    kappa, q = _get(inputs[2], row), _get(inputs[3], row)
    dk, dkappa, dq = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q)
    for first in range(0, D, BD):
        places = _places(first, units, D, K, BD, BK, BU)
        column = places[0]
        dy, u = _get(inputs[0], column), _get(inputs[1], column)
        dM = _summed(grad_base, grad_terms, 1.0, places) + dy * q
        du = tl.sum(dM * kappa, 0, keep_dims=True)
        dkappa += tl.sum(dM * u, 2, keep_dims=True)
        M = _summed(base, terms, 1.0, places)
        dk -= tl.sum(M * du, 2, keep_dims=True)
        dq += tl.sum((M + u * kappa) * dy, 2, keep_dims=True)
        tl.store(outputs[0] + column[0], du, column[1])
    tl.store(outputs[1] + row[0], dk, row[1])
    tl.store(outputs[2] + row[0], dkappa, row[1])
    tl.store(outputs[3] + row[0], dq, row[1])


@triton.jit(do_not_specialize=["units"])
def fold(
    base: tl.tensor,
    terms: tl.tuple,
    sign: tl.tensor,
    total: tl.tensor,
    units: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    for first in range(0, D, BD):
        places = _places(first, units, D, K, BD, BK, BU)
        tl.store(total + places[2][0], _summed(base, terms, sign, places), places[2][1])
