"""A write's network and the next read's, for a tile.

Both have H hidden units and R = G (K + 1) outputs, and the write's come first. ``z`` is the block
of the 2 H products ``scale w1 x``, followed by the norm's scale.
"""

from typing import Any

from td_core.ops.cpu.kernels import helper
from td_core.ops.cpu.simd import LANES, splat
from td_core.ops.cpu.simd_maths import silu_with_slope
from td_core.ops.depth_window.numba_tiles import (
    FLOAT,
    VECTOR,
    add,
    add_product,
    add_rows,
    get,
    get_some,
    inverse_root,
    pointer,
    put,
    put_some,
    shared,
    take_over,
    to_lanes,
    to_rows,
    transpose,
)
from td_core.ops.depth_window.reference import NORM_EPS


@helper
def padded(count: int) -> int:
    """The next multiple of 16."""
    return -(-count // LANES) * LANES


@shared
def turn_first_layer(turned: int, w1: int, d: int, H: int) -> None:
    """``w1``'s transpose, as one block for each 16 hidden units."""
    for h in range(0, 2 * H, LANES):
        block = turned + FLOAT * h * padded(d)
        to_lanes(block, w1 + FLOAT * h * d, FLOAT * d, min(LANES, 2 * H - h), d)


@shared
def first_layer(z: int, x: int, turned: int, spare: Any, sizes: Any, soon: Any) -> None:
    """``z`` from the rows ``x``. ``spare`` is two blocks of 2 H vectors."""
    (cells, d, H), (rows, block) = sizes, spare
    for cell in range(LANES):
        squares = splat(0.0)
        for c in range(0, d if cell < cells else 0, LANES):
            value = get_some(x + FLOAT * (cell * d + c), d - c)
            squares += value * value
        put(block, cell, squares)
    transpose(block)
    squares = splat(0.0)
    for lane in range(LANES):
        squares += get(block, lane)
    put(z, 2 * H, squares / d + NORM_EPS)
    inverse_root(z + VECTOR * 2 * H)

    take_over(rows, 0, 2 * H)
    weights = (turned, VECTOR, VECTOR * padded(d))
    out = (rows, FLOAT * 2 * H, VECTOR)
    add_product(out, (x, FLOAT * d, FLOAT), weights, (cells, d, 2 * H), soon)
    to_lanes(block, rows, FLOAT * 2 * H, cells, 2 * H)
    for h in range(2 * H):
        put(z, h, get(block, h) * get(z, 2 * H))


@shared
def second_layer(
    raw: int, hidden: int, slope: int, z: int, w2: int, biases: int, H: int, R: int
) -> None:
    """``raw`` from ``z``, by way of ``hidden`` and its ``slope``. ``biases`` is b1, then b2."""
    for h in range(2 * H):
        value, rise = silu_with_slope(get(z, h) + pointer(biases)[h])
        put(hidden, h, value)
        put(slope, h, rise)
    for r in range(2 * R):
        put(raw, r, splat(pointer(biases)[2 * H + r]))
    for net in range(2):
        weights = (w2 + FLOAT * net * R * H, FLOAT * H, FLOAT)
        out, units = raw + VECTOR * net * R, hidden + VECTOR * net * H
        add_product((out, VECTOR, VECTOR), weights, (units, VECTOR, VECTOR), (R, H, LANES), (z, 0))


@shared
def second_layer_backward(
    dz: int, d_raw: int, hidden: int, slope: int, w2: int, dw2: int, d_biases: int, sizes: Any
) -> None:
    """``dz``, and a share of the gradients of ``w2`` and, lane by lane, of the biases."""
    cells, H, R = sizes
    for r in range(2 * R):
        add(d_biases, 2 * H + r, get(d_raw, r))
    to_rows(dz, 0, FLOAT * 2 * H, cells, 2 * H, hidden)  # There is no other use for dz yet.
    for net in range(2):
        out = (dw2 + FLOAT * net * R * H, FLOAT * H, VECTOR)
        units = (dz + FLOAT * net * H, FLOAT * 2 * H, VECTOR)
        add_product(out, (d_raw + VECTOR * net * R, VECTOR, FLOAT), units, (R, cells, H), (dz, 0))
    take_over(dz, 0, 2 * H)
    for net in range(2):
        weights = (w2 + FLOAT * net * R * H, FLOAT, FLOAT * H)
        out = (dz + VECTOR * net * H, VECTOR, VECTOR)
        outputs = (d_raw + VECTOR * net * R, VECTOR, VECTOR)
        add_product(out, weights, outputs, (H, R, LANES), (dz, 0))
    for h in range(2 * H):
        put(dz, h, get(dz, h) * get(slope, h))
        add(d_biases, h, get(dz, h))


@shared
def first_layer_backward(
    dx: int, later: int, dy: int, dz: int, z: int, x: int, w1: int, dw1: int, sizes: Any, soon: Any
) -> None:
    """``dx``: the networks' part, plus ``dy`` and ``later``. ``dz`` has one vector to spare."""
    cells, d, H = sizes
    scale, along = get(z, 2 * H), splat(0.0)
    for h in range(2 * H):
        put(dz, h, get(dz, h) * scale)
        along += get(dz, h) * get(z, h)
    put(dz, 2 * H, along * scale / -d)
    add_rows(dx, later, dy, cells * d)
    for cell in range(cells):
        through_scale = pointer(dz + VECTOR * 2 * H)[cell]
        for c in range(0, d, LANES):
            offset = FLOAT * (cell * d + c)
            value = get_some(dx + offset, d - c) + get_some(x + offset, d - c) * through_scale
            put_some(dx + offset, d - c, value)
    pitch = FLOAT * d
    by_cell, by_unit = (dz, FLOAT, VECTOR), (dz, VECTOR, FLOAT)
    add_product((dx, pitch, VECTOR), by_cell, (w1, pitch, VECTOR), (cells, 2 * H, d), soon[0])
    add_product((dw1, pitch, VECTOR), by_unit, (x, pitch, VECTOR), (2 * H, cells, d), soon[1])
