"""Products of matrices that are small enough to stay in cache, inside a numba kernel.

Each function is compiled once, for any strides. All matrices but a product's left factor must have
contiguous rows.
"""

from typing import Any

import numba
from torch import Tensor

from td_core.ops.cpu.kernels import F1, F2, helper, inlined, stage
from td_core.ops.cpu.simd import LANES, load, prefetch, splat, store, total
from td_core.ops.cpu.simd_tiles import SHORT, columns_of_product, tile_rows, transpose_square

# What is known of a product, to skip half its work.
FULL, LEFT_IS_LOWER, LEFT_IS_UPPER, LOWER_IS_WANTED = range(4)

LINE = 64  # bytes in a cache line
NOTHING = (0, 0)  # to fetch

_SPAN = numba.types.UniTuple(numba.int64, 2)


def spaced(matrix: Tensor) -> Tensor:
    """A copy to use as a right factor. Its rows are an odd number of cache lines long, so that a
    band of columns spreads over the whole cache. The extra columns are zero."""
    rows, columns = matrix.shape
    copy = matrix.new_zeros(rows, (-(-columns // LANES) | 1) * LANES)
    copy[:, :columns] = matrix
    return copy


@helper
def rows_of(array: Any, first: int, count: int) -> tuple[int, int]:
    """The address and bytes of ``array[first : first + count]``, which need not exist."""
    return numba.int64(array.ctypes.data) + first * array.strides[0], count * array.strides[0]


@inlined
def matmul(out: Any, a: Any, b: Any, add: bool, form: int) -> None:
    """``out = a @ b``, or ``out += a @ b``."""
    matmul_fetching(out, a, b, add, form, NOTHING, NOTHING)


@stage(F2, F2, F2, numba.boolean, numba.intp, _SPAN, _SPAN)
def matmul_fetching(out: Any, a: Any, b: Any, add: bool, form: int, one: Any, other: Any) -> None:
    """``matmul``, which meanwhile brings two ``rows_of`` from memory, a share with each tile.

    A band of ``b`` serves all rows while it is in cache.
    """
    rows, columns = out.shape
    c = fetched = share = 0
    while c < columns:
        taken, below = columns, 0
        while below < rows:
            i = below
            below = min(i + (SHORT if rows - i == 2 * SHORT else tile_rows()), rows)
            inner = (
                i if form == LEFT_IS_UPPER else 0,
                below if form == LEFT_IS_LOWER else a.shape[1],
            )
            wanted = below if form == LOWER_IS_WANTED else columns
            if c < wanted:
                taken = columns_of_product(out, a, b, add, (i, below), inner, (c, wanted))
            if fetched < one[1] or fetched < other[1]:
                if not share:
                    tiles = -(-rows // tile_rows()) * -(-columns // taken)
                    share = -(-(one[1] if one[1] > other[1] else other[1]) // (tiles * LINE))
                for _ in range(share):
                    if fetched < one[1]:
                        prefetch(one[0] + fetched)
                    if fetched < other[1]:
                        prefetch(other[0] + fetched)
                    fetched += LINE
        c += taken


@stage(F2, F2)
def transposed(buffer: Any, a: Any) -> Any:
    """``a.T``, in the corner of ``buffer``. Both have contiguous rows."""
    rows, columns = a.shape
    out = buffer[:columns, :rows]
    whole_rows, whole_columns = rows - rows % LANES, columns - columns % LANES
    for i in range(0, whole_rows, LANES):
        for j in range(0, whole_columns, LANES):
            transpose_square(out, a, i, j)
    for i in range(0 if whole_columns < columns else whole_rows, rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            out[j, i] = a[i, j]
    return out


@stage(F2, F2, F1, numba.boolean)
def scale_rows(out: Any, a: Any, factors: Any, add: bool) -> None:
    """``out = a * factors[:, None]``, or ``out +=`` that."""
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            value = load(a, (i, c)) * factors[i]
            store(out, (i, c), value + load(out, (i, c)) if add else value)


@stage(F2, F2, numba.intp)
def row_dot(a: Any, b: Any, i: int) -> float:
    """``a[i] @ b[i]``."""
    products = splat(0.0)
    for c in range(0, a.shape[1], LANES):
        products += load(a, (i, c)) * load(b, (i, c))
    return total(products)
