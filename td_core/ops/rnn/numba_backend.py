"""The cell between its matrix products, in cache. An item of work is one line.

A thread takes a block of lines through a few steps at a time, with one row per step and line. A
row has slots of ``P`` values, the width rounded up to whole vectors. An LSTM's are ``i, f, g, o``
and the cell before the step. A GRU's are ``n, r, z`` and the hidden state's share of ``n``: the
input adds to the first three, and the hidden state to the last three.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.cpu.kernels import helper, kernel, n_parts, run
from td_core.ops.cpu.simd import LANES, add_to, load, prefetch, splat, store
from td_core.ops.cpu.simd_maths import sigmoid
from td_core.ops.cpu.simd_matrices import FULL, NOTHING, matmul, matmul_fetching, rows_of, spaced

LINES = 32  # in a block
ROWS = 64  # lines times steps, at most


def forward(
    keep: bool, x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor, b_h: Tensor
) -> tuple[Tensor, list[Tensor]]:
    M, L, H = x.shape
    if w_x.shape not in ((3 * H, H), (4 * H, H)) or w_h.shape != w_x.shape:
        raise RuntimeError(f"Lines of width {H} do not fit weights of shape {tuple(w_x.shape)}.")
    lstm, P, parts = len(w_x) == 4 * H, _whole_vectors(H), n_parts(M, 8 * x.numel())
    w_x, w_h = _in_slots(w_x, H, not lstm), _in_slots(w_h, H, False)
    b_x, b_h = _in_slots(b_x[:, None], H, not lstm).T, _in_slots(b_h[:, None], H, False).T
    bias = b_x + b_h if lstm else F.pad(b_x, (0, P)) + F.pad(b_h, (P, 0))
    y, gates = x.new_empty(x.shape), x.new_empty(M * L if keep else parts * ROWS, (4 + lstm) * P)
    weights = spaced(w_x.T), spaced(w_h.T), bias.contiguous()
    buffers = x.new_empty(parts, 3, ROWS, P)
    run(_forward, parts, M, x.contiguous(), *weights, gates, y, buffers, lstm, keep)
    return y, [gates, y, torch.tensor(parts)]


def backward(
    grad: Tensor, kept: list[Tensor], x: Tensor, w_x: Tensor, w_h: Tensor, *biases: Tensor
) -> tuple[Tensor, ...]:
    M, _, H = x.shape
    # The rows of the gates are in the order that forward's threads gave them.
    lstm, P, parts = len(w_x) == 4 * H, _whole_vectors(H), int(kept[2])
    w_x, w_h = _in_slots(w_x, H, not lstm), _in_slots(w_h, H, False)
    dx, dw, db = x.new_empty(x.shape), x.new_zeros(parts, 2, len(w_x), H), x.new_zeros(parts, 4 * P)
    inputs = [t.contiguous() for t in (grad, x, *kept[:2])]
    buffers = x.new_empty(parts, 4, ROWS, P), x.new_empty(parts, ROWS, 4 * P + LANES)
    run(_backward, parts, M, *inputs, spaced(w_x), spaced(w_h), dx, dw, db, *buffers, lstm)
    (dw_x, dw_h), db = dw.sum(0), db.sum(0)
    by_slot = dw_x, dw_h, db[: len(w_x)], db[-len(w_x) :]
    grads = [d.unflatten(0, (-1, P))[:, :H] for d in by_slot]
    if not lstm:
        grads[::2] = [d.roll(-1, 0) for d in grads[::2]]
    return dx, *[d.flatten(0, 1).clone() for d in grads]


def _whole_vectors(width: int) -> int:
    return -(-width // LANES) * LANES


def _in_slots(weight: Tensor, H: int, last_first: bool) -> Tensor:
    """Gates of ``H`` rows each, padded with zeros to ``P`` rows each."""
    gates = F.pad(weight.unflatten(0, (-1, H)), (0, 0, 0, -H % LANES))
    return (gates.roll(1, 0) if last_first else gates).flatten(0, 1)


@helper
def _tanh(x: Any) -> Any:
    return 2 * sigmoid(2 * x) - 1


@helper
def _fetch(lines: Any, m: int, t: int, e: int) -> None:
    """The lines of a block lie too far apart for the CPU to see what is read next."""
    prefetch(rows_of(lines, m, 1)[0] + t * lines.strides[1] + 4 * e)


@kernel
def _forward(
    part: int,
    start: int,
    stop: int,
    x: Any,
    w_x: Any,
    w_h: Any,
    bias: Any,
    gates: Any,
    y: Any,
    buffers: Any,
    lstm: bool,
    keep: bool,
) -> None:
    L, H, P = x.shape[1], x.shape[2], buffers.shape[3]
    inputs, hidden, cells = buffers[part, 0], buffers[part, 1], buffers[part, 2]
    wide = 4 * P if lstm else 3 * P
    for m in range(start, stop, LINES):
        n = LINES if m + LINES < stop else stop - m
        for i in range(n):
            for e in range(0, P, LANES):
                store(hidden, (i, e), splat(0.0))
                store(cells, (i, e), splat(0.0))
        for t0 in range(0, L, ROWS // n):
            steps = ROWS // n if t0 + ROWS // n < L else L - t0
            at = m * L + t0 * n if keep else part * ROWS
            for row in range(steps * n):
                for e in range(0, P, LANES):
                    store(inputs, (row, e), load(x, (m + row % n, t0 + row // n, e)))
                for e in range(0, 4 * P, LANES):
                    store(gates, (at + row, e), load(bias, (0, e)))
            rows, coming = steps * n, rows_of(gates, at + steps * n, ROWS * keep)
            fresh = gates[at : at + rows, :wide]
            matmul_fetching(fresh, inputs[:, :H], w_x, True, FULL, coming, NOTHING)
            for t in range(t0, t0 + steps):
                now = gates[at + (t - t0) * n : at + (t - t0 + 1) * n]
                if t:
                    matmul(now[:, 4 * P - wide : 4 * P], hidden[:, :H], w_h, True, FULL)
                for i in range(n):
                    for e in range(0, P, LANES):
                        a, b = load(now, (i, e)), sigmoid(load(now, (i, P + e)))
                        c, d = load(now, (i, 2 * P + e)), load(now, (i, 3 * P + e))
                        if lstm:
                            a, c, d, cell = sigmoid(a), _tanh(c), sigmoid(d), load(cells, (i, e))
                            store(now, (i, 4 * P + e), cell)
                            cell = b * cell + a * c
                            store(cells, (i, e), cell)
                            h = d * _tanh(cell)
                        else:
                            a, c = _tanh(a + b * d), sigmoid(c)
                            h = a + c * (load(hidden, (i, e)) - a)
                        store(now, (i, e), a)
                        store(now, (i, P + e), b)
                        store(now, (i, 2 * P + e), c)
                        store(now, (i, 3 * P + e), d)
                        store(hidden, (i, e), h)
                        store(y, (m + i, t, e), h)
                        _fetch(x, m + i, t + steps, e)
                        _fetch(y, m + i, t + 1, e)


@kernel
def _backward(
    part: int,
    start: int,
    stop: int,
    grad: Any,
    x: Any,
    gates: Any,
    y: Any,
    w_x: Any,
    w_h: Any,
    dx: Any,
    dw: Any,
    db: Any,
    buffers: Any,
    all_d_gates: Any,
    lstm: bool,
) -> None:
    L, H, P = x.shape[1], x.shape[2], buffers.shape[3]
    inputs, before = buffers[part, 0], buffers[part, 1]
    d_hidden, d_cells, d_gates = buffers[part, 2], buffers[part, 3], all_d_gates[part]
    wide = 4 * P if lstm else 3 * P
    for m in range(start, stop, LINES):
        n = LINES if m + LINES < stop else stop - m
        for i in range(n):
            for e in range(0, P, LANES):
                store(d_hidden, (i, e), splat(0.0))
                store(d_cells, (i, e), splat(0.0))
        for end in range(L, 0, -(ROWS // n)):
            t0 = end - ROWS // n if end > ROWS // n else 0
            for t in range(end - 1, t0 - 1, -1):
                first = (t - t0) * n
                for i in range(n):
                    row, at = first + i, m * L + t * n + i
                    for e in range(0, P, LANES):
                        h = load(y, (m + i, t - 1, e)) if t else splat(0.0)
                        store(before, (row, e), h)
                        _fetch(y, m + i, t - 2, e)
                        _fetch(x, m + i, t - 1, e)
                        _fetch(grad, m + i, t - 1, e)
                        _fetch(dx, m + i, t, e)
                        store(inputs, (row, e), load(x, (m + i, t, e)))
                        dh = load(d_hidden, (i, e)) + load(grad, (m + i, t, e))
                        a, b = load(gates, (at, e)), load(gates, (at, P + e))
                        c, d = load(gates, (at, 2 * P + e)), load(gates, (at, 3 * P + e))
                        if lstm:
                            cell = load(gates, (at, 4 * P + e))
                            read = _tanh(b * cell + a * c)
                            d_cell = load(d_cells, (i, e)) + dh * d * (1 - read * read)
                            store(d_cells, (i, e), d_cell * b)
                            da, d_b = d_cell * c * a * (1 - a), d_cell * cell * b * (1 - b)
                            dc, dd = d_cell * a * (1 - c * c), dh * read * d * (1 - d)
                        else:
                            store(d_hidden, (i, e), dh * c)
                            da = dh * (1 - c) * (1 - a * a)
                            d_b, dc, dd = da * d * b * (1 - b), dh * (h - a) * c * (1 - c), da * b
                        store(d_gates, (row, e), da)
                        store(d_gates, (row, P + e), d_b)
                        store(d_gates, (row, 2 * P + e), dc)
                        store(d_gates, (row, 3 * P + e), dd)
                    for e in range(0, 4 * P, LANES):
                        add_to(db, (part, e), load(d_gates, (row, e)))
                if t:
                    now = d_gates[first : first + n, 4 * P - wide : 4 * P]
                    matmul(d_hidden[:n, :H], now, w_h, not lstm, FULL)
            rows = (end - t0) * n
            coming, by_gate = rows_of(gates, m * L + t0 * n - ROWS, ROWS), d_gates[:rows, :wide].T
            matmul_fetching(dw[part, 0], by_gate, inputs, True, FULL, coming, NOTHING)
            matmul(dw[part, 1], d_gates[:rows, 4 * P - wide : 4 * P].T, before, True, FULL)
            matmul(inputs[:rows, :H], d_gates[:rows, :wide], w_x, False, FULL)
            for row in range(rows):
                for e in range(0, P, LANES):
                    store(dx, (m + row % n, t0 + row // n, e), load(inputs, (row, e)))
