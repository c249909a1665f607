"""An item of work is one cell. An array that is not given is an empty one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from td_core.ops.add_norm.reference import Inputs
from td_core.ops.cpu.kernels import helper, kernel, matrix, n_parts, run
from td_core.ops.cpu.simd import (
    LANES,
    if_less,
    lane_numbers,
    load,
    load_whole,
    prefetch,
    splat,
    store,
    store_whole,
    total,
)

# Rows are fetched this many cells ahead. A CPU does not foresee slots, or look past a page.
AHEAD = 6
_NO_ROWS, _NO_ROW = np.empty((0, 0), np.float32), np.empty(0, np.float32)
_NO_INDICES = [np.empty(0, dtype) for dtype in (np.bool_, np.int64, np.int64)]


def forward(inputs: Inputs, summed: Tensor | None, lines: Tensor | None, eps: float) -> None:
    cells: Any = inputs.x if summed is None else summed
    outputs = _rows(summed), _rows(lines)
    own = [_NO_ROW if t is None else _rows(t) for t in inputs[2:4]]
    arrays = _rows(inputs.x), _rows(inputs.y), *own, *_indices(inputs), *outputs
    run(_forward, n_parts(len(cells), cells.numel()), len(cells), *arrays, np.float32(eps))
    _narrow((summed, lines), outputs)


def backward(
    saved: Inputs,
    d_total: Tensor | None,
    d_lines: Tensor | None,
    dx: Tensor | None,
    dy: Tensor | None,
    eps: float,
) -> Tensor:
    cells: Any = d_total if dx is None else dx
    parts = n_parts(len(cells), cells.numel())
    own = cells.new_empty(parts, 2, cells.shape[1], dtype=torch.float32)
    outputs, weight = (_rows(dx), _rows(dy)), _NO_ROW if dx is None else _rows(saved.weight)
    arrays = _rows(saved.x), weight, _rows(d_total), _rows(d_lines), *_indices(saved), *outputs
    run(_backward, parts, len(cells), *arrays, own, np.float32(eps))
    _narrow((dx, dy), outputs)
    return own.sum(0)


def _rows(t: Tensor | None) -> Any:
    if t is None:
        return _NO_ROWS
    return t if t.dtype == torch.float32 else t.float()


def _indices(inputs: Inputs) -> list[Any]:
    return [none if t is None else t for t, none in zip(inputs[4:], _NO_INDICES, strict=True)]


def _narrow(outputs: Sequence[Tensor | None], wide: Sequence[Any]) -> None:
    for t, values in zip(outputs, wide, strict=True):
        if t is not None and t is not values:
            t.copy_(values)


@helper
def _slot(slots: Any, cell: int) -> int:
    return slots[cell] if len(slots) else cell


@helper
def _fetch(rows: Any, slots: Any, cell: int) -> None:
    if len(rows) and (not len(slots) or cell + AHEAD < len(slots)):
        start = np.int64(rows.ctypes.data) + _slot(slots, cell + AHEAD) * rows.strides[0]
        for byte in range(0, rows.shape[1] * 4, 64):
            prefetch(start + byte)


@helper
def _centred(value: Any, mean: float, e: int, H: int) -> Any:
    return if_less(lane_numbers(e), H, value - mean, 0.0)


@kernel
def _forward(
    part: int,
    start: int,
    stop: int,
    x: Any,
    y: Any,
    weight: Any,
    bias: Any,
    mask: Any,
    y_slots: Any,
    slots: Any,
    summed: Any,
    lines: Any,
    eps: float,
) -> None:
    H = max(x.shape[1], y.shape[1])
    row, share, same = matrix(1, H), np.float32(1 / H), slots[:0]
    for i in range(start, stop):
        _fetch(x, same, i)
        _fetch(summed, same, i)
        _fetch(y, y_slots, i)
        _fetch(lines, slots, i)
        present, source, target = not len(mask) or mask[i], _slot(y_slots, i), _slot(slots, i)
        sums = squares = splat(0.0)
        for e in range(0, H, LANES):
            value = load(x, (i, e)) if len(x) else splat(0.0)
            if len(y):
                if present:
                    value += load(y, (source, e))
                store(summed, (i, e), value)
            store_whole(row, (0, e), value)
            sums += value
        if not len(lines):
            continue
        mean = total(sums) * share
        for e in range(0, H, LANES):
            centred = _centred(load_whole(row, (0, e)), mean, e, H)
            squares += centred * centred
        scale = np.float32(1) / math.sqrt(total(squares) * share + eps)
        for e in range(0, H, LANES):
            normed = (load_whole(row, (0, e)) - mean) * scale
            normed = normed * load(weight, (e,)) + load(bias, (e,))
            store(lines, (target, e), normed if present else splat(0.0))


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    x: Any,
    weight: Any,
    d_total: Any,
    d_lines: Any,
    mask: Any,
    y_slots: Any,
    slots: Any,
    dx: Any,
    dy: Any,
    d_own: Any,
    eps: float,
) -> None:
    H = d_own.shape[2]
    own, share, same = matrix(2, H), np.float32(1 / H), slots[:0]
    for i in range(start, stop):
        _fetch(d_lines, slots, i)
        _fetch(x, same, i)
        _fetch(d_total, same, i)
        _fetch(dx, same, i)
        _fetch(dy, y_slots, i)
        present, source, target = not len(mask) or mask[i], _slot(slots, i), _slot(y_slots, i)
        was_normed = present and len(d_lines) > 0
        mean = scale = shift = shrink = np.float32(0)
        if was_normed:
            sums = squares = level = along = splat(0.0)
            for e in range(0, H, LANES):
                sums += load(x, (i, e))
            mean = total(sums) * share
            for e in range(0, H, LANES):
                centred = _centred(load(x, (i, e)), mean, e, H)
                d_normed = load(d_lines, (source, e)) * load(weight, (e,))
                squares += centred * centred
                level += d_normed
                along += d_normed * centred
            scale = np.float32(1) / math.sqrt(total(squares) * share + eps)
            shift, shrink = total(level) * share, total(along) * share * scale
        for e in range(0, H, LANES):
            value = load(d_total, (i, e)) if len(d_total) else splat(0.0)
            if was_normed:
                normed, grad = (load(x, (i, e)) - mean) * scale, load(d_lines, (source, e))
                value += (grad * load(weight, (e,)) - shift - normed * shrink) * scale
                store_whole(own, (0, e), load_whole(own, (0, e)) + grad * normed)
                store_whole(own, (1, e), load_whole(own, (1, e)) + grad)
            if len(dx):
                store(dx, (i, e), value)
            if len(dy):
                store(dy, (target, e), value if present else splat(0.0))
    for k in range(2):
        for e in range(0, H, LANES):
            store(d_own, (part, k, e), load_whole(own, (k, e)))
