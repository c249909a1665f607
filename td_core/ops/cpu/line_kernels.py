"""What the CPU kernels of ``Inner`` ops share. An item of work is one line.

A kernel takes a block of lines through all its stages while they are in cache, and backward works
out again whatever it needs. Given ``layers``, the two projections are the first and last stages.
Otherwise a block is read from the projected input, where it lies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import torch
from torch import Tensor

from td_core.ops.cpu.kernels import F2, F3, floats, helper, n_parts, run, scratch, stage
from td_core.ops.cpu.simd import LANES, add_to, load, splat, store, view
from td_core.ops.cpu.simd_matrices import FULL, NOTHING, matmul, matmul_fetching, rows_of, spaced

# The values of one block's input projection.
BLOCK = 2**15
LEAST_ROWS = 32

_N, _WEIGHTS = numba.intp, numba.types.UniTuple(F2, 3)
_ROOMS = numba.types.UniTuple(numba.float32[:, :, :, :, :], 2)


def forward(
    compiled: Callable[..., None], x: Tensor, width: int, layers: Sequence[Tensor], *arguments: Any
) -> Tensor:
    """Run ``compiled(part, start, stop, x, y, weights, rooms, *arguments)``.

    ``width`` is that of the op's output.
    """
    (x,), none = floats(x), torch.empty(0, 0, dtype=torch.float32, device="cpu")
    parts, rooms = _rooms(x, width, layers, 1)
    y = x.new_empty(*x.shape[:2], len(layers[1]) if layers else width)
    weights = [spaced(weight.T) for weight in layers[:2]] + [bias[None] for bias in layers[2:]]
    run(compiled, parts, len(x), x, y, (*weights, none, none, none)[:3], rooms, *arguments)
    return y


def backward(
    compiled: Callable[..., None],
    grad: Tensor,
    x: Tensor,
    width: int,
    layers: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    *arguments: Any,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Run ``compiled(part, start, stop, grad, x, dx, weights, d_layers, rooms, sums, *arguments)``.

    Returns dx, the totals of ``sums``, which have these ``shapes``, and the layers' gradients.
    """
    (grad, x), none = floats(grad, x), torch.empty(0, 0, dtype=torch.float32, device="cpu")
    parts, rooms = _rooms(x, width, layers, 2)
    weights = tuple(map(spaced, (layers[0].T, *layers[:2]))) if layers else (none,) * 3
    d_layers = [x.new_zeros(parts, *torch.atleast_2d(t).shape) for t in (*layers, none, none, none)]
    dx, sums = torch.empty_like(x), tuple(x.new_zeros(parts, *shape) for shape in shapes)
    run(compiled, parts, len(x), grad, x, dx, weights, tuple(d_layers[:3]), rooms, sums, *arguments)
    d_layers = [d.sum(0).view(t.shape) for d, t in zip(d_layers, layers, strict=False)]
    return dx, [d.sum(0) for d in sums], d_layers


def _rooms(
    x: Tensor, width: int, layers: Sequence[Tensor], count: int
) -> tuple[int, tuple[Tensor, Tensor]]:
    """The threads, and ``count`` blocks each of the op's input and output for every thread."""
    (M, L, _), projected = x.shape, len(layers[0]) if layers else x.shape[2]
    if layers and (layers[0].shape[1], layers[1].shape[1]) != (x.shape[2], width):
        raise RuntimeError(f"An input of shape {tuple(x.shape)} does not fit the projections.")
    parts = n_parts(M, M * L * projected)
    lines = min(-(-M // parts), max(1, max(BLOCK // projected, LEAST_ROWS) // L))
    wide = (-(-projected // LANES) | 1) * LANES if layers else 0
    inputs, outputs = (x.new_empty(parts, count, lines, L, n) for n in (wide, width))
    return parts, (inputs, outputs)


@helper
def block_like(rooms: Any, width: int) -> Any:
    """Scratch space for a block of lines."""
    lines, L = rooms[1].shape[2:4]
    return view(scratch(lines * L * width), 0, (lines, L, width), (4 * L * width, 4 * width, 4))


@helper
def heads(block: Any, first: int, count: int, width: int) -> Any:
    """The columns of ``block`` from ``first`` on, as (lines, L, count, width)."""
    shape, (line, step, _) = (len(block), block.shape[1], count, width), block.strides
    return view(block, first, shape, (line, step, 4 * width, 4))


@helper
def head_rows(block: Any, first: int, count: int, width: int) -> Any:
    """``heads``, with one axis for the steps of all lines."""
    shape = (len(block) * block.shape[1], count, width)
    return view(block, first, shape, (block.strides[1], 4 * width, 4))


@helper
def rows(block: Any, first: int, width: int) -> Any:
    """The columns of ``block`` from ``first`` on, as (steps of all lines, width)."""
    shape = (len(block) * block.shape[1], width)
    return view(block, first, shape, (block.strides[1], 4))


@stage(_N, _N, _N, F3, F3, _WEIGHTS, _ROOMS)
def enter(part: int, first: int, last: int, x: Any, y: Any, weights: Any, rooms: Any) -> Any:
    """The op's input for these lines, and the place for its output."""
    if not len(weights[0]):
        return x[first:last], y[first:last]
    n, projected = last - first, rooms[0][part, 0, : last - first]
    out, given = rows(projected, 0, weights[0].shape[1]), rows(x[first:last], 0, x.shape[2])
    matmul_fetching(out, given, weights[0], False, FULL, rows_of(x, last, n), rows_of(y, first, n))
    return projected, rooms[1][part, 0, :n]


@stage(F3, F3, _WEIGHTS)
def leave(inner: Any, y: Any, weights: Any) -> None:
    """Project the op's output into ``y``, unless it is there already."""
    if len(weights[0]):
        out, bias = rows(y, 0, y.shape[2]), weights[2]
        for i in range(len(out) * len(bias)):
            for e in range(0, out.shape[1], LANES):
                store(out, (i, e), load(bias, (0, e)))
        matmul(out, rows(inner, 0, inner.shape[2]), weights[1], len(bias) > 0, FULL)


@stage(_N, _N, _N, F3, F3, F3, _WEIGHTS, _ROOMS)
def enter_backward(
    part: int, first: int, last: int, grad: Any, x: Any, dx: Any, weights: Any, rooms: Any
) -> Any:
    """The op's input, its output's gradient, and the places for its input's and for its output."""
    n = last - first
    projected, inner = enter(part, first, last, x, dx, weights, rooms)[0], rooms[1][part, 0, :n]
    if not len(weights[0]):
        return projected, grad[first:last], dx[first:last], inner
    d_inner = rooms[1][part, 1, :n]
    out, dy = rows(d_inner, 0, d_inner.shape[2]), rows(grad[first:last], 0, grad.shape[2])
    matmul_fetching(out, dy, weights[2], False, FULL, rows_of(grad, last, n), NOTHING)
    return projected, d_inner, rooms[0][part, 1, :n], inner


@stage(_N, F3, _N, F3, F3, F3, F3, _N, _WEIGHTS, numba.types.UniTuple(F3, 3))
def leave_backward(
    part: int,
    d_projected: Any,
    used: int,
    inner: Any,
    grad: Any,
    x: Any,
    dx: Any,
    first: int,
    weights: Any,
    d_layers: Any,
) -> None:
    """Take a block's gradients, of which ``used`` columns are written, through any projections."""
    if not len(weights[0]):
        unused = rows(d_projected, used, d_projected.shape[2] - used)
        for i in range(len(unused)):
            for e in range(0, unused.shape[1], LANES):
                store(unused, (i, e), splat(0.0))
        return
    lines = slice(first, first + len(inner))
    dp, dy = rows(d_projected, 0, used), rows(grad[lines], 0, grad.shape[2])
    matmul(rows(dx[lines], 0, x.shape[2]), dp, weights[1], False, FULL)
    matmul(d_layers[0][part], dp.T, rows(x[lines], 0, x.shape[2]), True, FULL)
    matmul(d_layers[1][part], dy.T, rows(inner, 0, inner.shape[2]), True, FULL)
    for i in range(len(dy) * d_layers[2].shape[1]):
        for e in range(0, dy.shape[1], LANES):
            add_to(d_layers[2], (part, 0, e), load(dy, (i, e)))
