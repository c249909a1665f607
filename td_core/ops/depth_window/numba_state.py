"""The kernels on the state. An item of work is one group of one cell, 64 channels at a time.

A deferred matrix reaches a kernel as a table of its rank-one terms' addresses, so that one
compilation serves every window length and no term is copied. A stored matrix is the table's first K
terms, whose rows are the identity's and have no address.
"""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from td_core.ops.depth_window.deferred import Deferred
from td_core.ops.numba_support import helper, kernel, n_parts, run, scratch
from td_core.ops.simd import LANES, load, prefetch, splat, store, total

BLOCK = 4 * LANES
# A line of the table is (address, bytes per item) for the term's column, and then for its row.
COLUMN, ROW = 0, 2
AHEAD = 2  # items


def step(
    x: Tensor, delta: Tensor, k: Tensor, kappa: Tensor, q: Tensor, M: Deferred
) -> tuple[Tensor, Tensor]:
    y, u = torch.empty_like(x), torch.empty_like(x)
    _launch(_step, [x, delta, k, kappa, q, y, u], _table(M, x, k))
    return y, u


def step_backward(
    dy: Tensor, u: Tensor, kappa: Tensor, q: Tensor, M: Deferred, dM: Deferred
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    du, dk, dkappa, dq = (torch.empty_like(t) for t in (u, q, q, q))
    tables = _table(M.plus(u, kappa), u, q), _table(dM.plus(dy, q), u, q)
    _launch(_step_backward, [dy, u, kappa, du, dk, dkappa, dq], *tables)
    return du, dk, dkappa, dq


def fold(M: Deferred, sign: float) -> Tensor:
    column, row = M.columns[0], M.rows[0]
    out = column.new_empty(*row.shape, column.shape[-1])
    _launch(_fold, [out], _table(M, column, row), np.float32(sign))
    return out


def fold_in_place(M: Deferred, sign: float) -> Tensor:
    assert M.base is not None
    _launch(_fold, [M.base], _table(M, M.columns[0], M.rows[0]), np.float32(sign))
    return M.base


def _table(M: Deferred, like_column: Tensor, like_row: Tensor) -> Any:
    """The terms' addresses, which are good for as long as the caller holds the terms."""
    (N, G, D), K = like_column.shape, like_row.shape[-1]

    def address(x: Tensor, *shape: int) -> int:
        if x.shape != (N, G, *shape) or x.dtype != torch.float32 or not x.is_contiguous():
            raise ValueError(f"Expected contiguous float32 {(N, G, *shape)}: {x.dtype} {x.shape}.")
        return x.data_ptr()

    lines = []
    if M.base is not None:
        base = address(M.base, K, D)
        lines = [(base + 4 * D * j, 4 * K * D, 0, 0) for j in range(K)]
    for column, row in zip(M.columns, M.rows, strict=True):
        lines.append((address(column, D), 4 * D, address(row, K), 4 * K))
    return np.array(lines, np.int64).reshape(-1, 4)


def _launch(compiled: Any, tensors: list[Tensor], *arguments: Any) -> None:
    items = [t.flatten(0, 1) for t in tensors]
    work = tensors[0].shape[:2].numel() * tensors[0].shape[-1] * max(1, len(arguments[0]))
    run(compiled, n_parts(len(items[0]), work), len(items[0]), *items, *arguments)


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.float32)(address), generate


@helper
def _term(table: Any, m: int, side: int, i: int, size: int) -> Any:
    """Item ``i`` of term ``m``'s column or row."""
    return numba.carray(_pointer(table[m, side] + i * table[m, side + 1]), size)


@helper
def _column(table: Any, m: int, i: int, c: int, size: int) -> Any:
    """A block of term ``m``'s column. The terms are more streams than a CPU follows by itself."""
    ahead = table[m, COLUMN] + (i + AHEAD) * table[m, COLUMN + 1] + 4 * c
    for line in range(4):
        prefetch(ahead + 4 * LANES * line)
    return _get(_term(table, m, COLUMN, i, size), c)


@helper
def _get(a: Any, c: int) -> Any:
    first, second = load(a, (c,)), load(a, (c + LANES,))
    return first, second, load(a, (c + 2 * LANES,)), load(a, (c + 3 * LANES,))


@helper
def _put(a: Any, c: int, block: Any) -> None:
    store(a, (c,), block[0])
    store(a, (c + LANES,), block[1])
    store(a, (c + 2 * LANES,), block[2])
    store(a, (c + 3 * LANES,), block[3])


@helper
def _plus(a: Any, b: Any, factor: float) -> Any:
    s = splat(factor)
    return a[0] + b[0] * s, a[1] + b[1] * s, a[2] + b[2] * s, a[3] + b[3] * s


@helper
def _inner(a: Any, b: Any) -> float:
    return total(a[0] * b[0] + a[1] * b[1] + (a[2] * b[2] + a[3] * b[3]))


@helper
def _row_dot(a: Any, b: Any) -> float:
    products = load(a, (0,)) * load(b, (0,))
    for c in range(LANES, len(a), LANES):
        products += load(a, (c,)) * load(b, (c,))
    return total(products)


@helper
def _stored(table: Any, K: int) -> int:
    """How many of the terms are a stored matrix's."""
    return K if len(table) > 0 and table[0, ROW] == 0 else 0


@helper
def _weight(table: Any, m: int, i: int, a: Any) -> float:
    """Term ``m``'s row, dotted with ``a``."""
    if table[m, ROW] == 0:
        return a[m]
    return _row_dot(_term(table, m, ROW, i, len(a)), a)


@helper
def _mix_rows(out: Any, table: Any, i: int, factors: Any, count: int) -> None:
    """``out = Σ_m factors[m] row_m`` over the first ``count`` terms."""
    stored = _stored(table, len(out))
    for c in range(0, len(out), LANES):
        mixed = load(factors[:stored], (c,))
        for m in range(stored, count):
            mixed += load(_term(table, m, ROW, i, len(out)), (c,)) * factors[m]
        store(out, (c,), mixed)


@kernel
def _step(
    part: int, start: int, stop: int,
    x: Any, delta: Any, k: Any, kappa: Any, q: Any, y: Any, u: Any, M: Any,
) -> None:  # fmt: skip
    D = x.shape[1]
    for i in range(start, stop):
        key, query = k[i], q[i]
        for c in range(0, D, BLOCK):
            error, read = _get(delta[i], c), _get(x[i], c)
            for m in range(len(M)):
                column = _column(M, m, i, c, D)
                error = _plus(error, column, -_weight(M, m, i, key))
                read = _plus(read, column, _weight(M, m, i, query))
            _put(u[i], c, error)
            _put(y[i], c, _plus(read, error, _row_dot(kappa[i], query)))


@kernel
def _step_backward(
    part: int, start: int, stop: int,
    dy: Any, u: Any, kappa: Any, du: Any, dk: Any, dkappa: Any, dq: Any, M: Any, dM: Any,
) -> None:  # fmt: skip
    """Here the last term of ``M`` is this step's write, and that of ``dM`` is its read's."""
    D = u.shape[1]
    products, zero = scratch(2 * len(M) + len(dM)), splat(0.0)
    for_k, for_q, for_kappa = products[: len(M)], products[len(M) :], products[2 * len(M) :]
    for i in range(start, stop):
        products[:] = 0
        gain = kappa[i]
        for c in range(0, D, BLOCK):
            error, d_error = _get(u[i], c), (zero, zero, zero, zero)
            for m in range(len(dM)):
                column = _column(dM, m, i, c, D)
                d_error = _plus(d_error, column, _weight(dM, m, i, gain))
                for_kappa[m] += _inner(column, error)
            _put(du[i], c, d_error)
            d_read = _get(dy[i], c)
            for m in range(len(M)):
                column = _column(M, m, i, c, D)
                for_k[m] -= _inner(column, d_error)
                for_q[m] += _inner(column, d_read)
        _mix_rows(dkappa[i], dM, i, for_kappa, len(dM))
        _mix_rows(dk[i], M, i, for_k, len(M) - 1)
        _mix_rows(dq[i], M, i, for_q, len(M))


@kernel
def _fold(part: int, start: int, stop: int, out: Any, M: Any, sign: float) -> None:
    _, K, D = out.shape
    zero, stored = splat(0.0), _stored(M, K)
    for i in range(start, stop):
        for j in range(K):
            for c in range(0, D, BLOCK):
                change = (zero, zero, zero, zero)
                for m in range(stored, len(M)):
                    column = _column(M, m, i, c, D)
                    change = _plus(change, column, _term(M, m, ROW, i, K)[j])
                # Summing the terms first lets backward subtract the very number that was added.
                base = _column(M, j, i, c, D) if stored else (zero, zero, zero, zero)
                _put(out[i, j], c, _plus(base, change, sign))
