"""Products of matrices that are small enough to stay in cache, inside a numba kernel.

Each function is compiled once, for any strides. All matrices but a product's left factor must have
contiguous rows.
"""

from typing import Any

import numba

from td_core.ops.simd import LANES, load, splat, store, total

# What is known of a product, to skip half its work.
FULL, LEFT_IS_LOWER, LEFT_IS_UPPER, LOWER_IS_WANTED = range(4)

_MATRIX = numba.float32[:, :]


def _compiled(*arguments: Any) -> Any:
    return numba.njit(arguments, nogil=True, cache=True, error_model="numpy")


@_compiled(_MATRIX, _MATRIX, _MATRIX, numba.boolean, numba.intp)
def matmul(out: Any, a: Any, b: Any, add: bool, form: int) -> None:
    """``out = a @ b``, or ``out += a @ b``, in blocks of 4 rows by 32 columns."""
    rows, columns = out.shape
    for i in range(0, rows, 4):
        # Past the last row, a block repeats it, and writes the same result again.
        j, k, n = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
        first = i if form == LEFT_IS_UPPER else 0
        last = n + 1 if form == LEFT_IS_LOWER else a.shape[1]
        wanted = n + 1 if form == LOWER_IS_WANTED else columns
        for c in range(0, wanted, 2 * LANES):
            d = c + LANES
            ic = jc = kc = nc = id_ = jd = kd = nd = splat(0.0)
            if add:
                ic, jc, kc = load(out, (i, c)), load(out, (j, c)), load(out, (k, c))
                id_, jd, kd = load(out, (i, d)), load(out, (j, d)), load(out, (k, d))
                nc, nd = load(out, (n, c)), load(out, (n, d))
            # Unsigned indices spare numba's check for negative ones.
            ui, uj, uk, un = numba.uintp(i), numba.uintp(j), numba.uintp(k), numba.uintp(n)
            if d < wanted:
                for s in range(numba.uintp(first), numba.uintp(last)):
                    left, right = load(b, (s, c)), load(b, (s, d))
                    ic, id_ = ic + left * a[ui, s], id_ + right * a[ui, s]
                    jc, jd = jc + left * a[uj, s], jd + right * a[uj, s]
                    kc, kd = kc + left * a[uk, s], kd + right * a[uk, s]
                    nc, nd = nc + left * a[un, s], nd + right * a[un, s]
                for row, value in ((i, id_), (j, jd), (k, kd), (n, nd)):
                    store(out, (row, d), value)
            else:
                for s in range(numba.uintp(first), numba.uintp(last)):
                    left = load(b, (s, c))
                    ic, jc = ic + left * a[ui, s], jc + left * a[uj, s]
                    kc, nc = kc + left * a[uk, s], nc + left * a[un, s]
            for row, value in ((i, ic), (j, jc), (k, kc), (n, nc)):
                store(out, (row, c), value)


@_compiled(_MATRIX, _MATRIX)
def transposed(buffer: Any, a: Any) -> Any:
    """``a.T``, with contiguous rows, in the corner of ``buffer``."""
    rows, columns = a.shape
    out = buffer[:columns, :rows]
    for i in range(rows):
        for j in range(columns):
            out[j, i] = a[i, j]
    return out


@_compiled(_MATRIX, _MATRIX, numba.float32[:], numba.boolean)
def scale_rows(out: Any, a: Any, factors: Any, add: bool) -> None:
    """``out = a * factors[:, None]``, or ``out +=`` that."""
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            value = load(a, (i, c)) * factors[i]
            store(out, (i, c), value + load(out, (i, c)) if add else value)


@_compiled(_MATRIX, _MATRIX, numba.intp)
def row_dot(a: Any, b: Any, i: int) -> float:
    """``a[i] @ b[i]``."""
    products = splat(0.0)
    for c in range(0, a.shape[1], LANES):
        products += load(a, (i, c)) * load(b, (i, c))
    return total(products)
