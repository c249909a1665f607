"""The chunked scan's kernels. ``inputs`` is ``(x, a, weight, own, B, C, D)``.

A row is one step of one line. Square tiles are indexed ``[t, s]``: step t reads what step s wrote.
A chunk is passed around as ``(first row, which of its T rows the line has)``.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from td_core.ops.triton_common import load, program


class Dims(NamedTuple):
    """What a kernel is compiled for: the op's sizes, the tiles' sizes, and the products' type."""

    H: tl.constexpr
    P: tl.constexpr
    G: tl.constexpr
    N: tl.constexpr
    T: tl.constexpr
    BP: tl.constexpr
    BN: tl.constexpr
    precision: tl.constexpr


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=DIMS.precision)


@triton.jit
def _chunk(line: tl.tensor, index: tl.tensor, L: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    return line * L + index * DIMS.T, tl.arange(0, DIMS.T) < (L - index * DIMS.T).to(tl.int32)


@triton.jit
def _per_step(chunk: tl.tuple, head: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """Offsets of one head's steps in an array shaped like a."""
    return chunk[0] * DIMS.H + head + tl.arange(0, DIMS.T) * DIMS.H


@triton.jit
def _columns(
    chunk: tl.tuple,
    part: tl.tensor,
    parts: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Offsets and mask of a (T, BLOCK) tile in one part of an array (rows, parts, WIDTH)."""
    t, columns = tl.arange(0, chunk[1].shape[0])[:, None], tl.arange(0, BLOCK)[None, :]
    corner = (chunk[0] * parts + part) * WIDTH + first
    return corner + (t * parts * WIDTH + columns), chunk[1][:, None] & (first + columns < WIDTH)


@triton.jit
def _of_head(
    array: tl.tensor, chunk: tl.tuple, head: tl.tensor, p: tl.tensor, DIMS: tl.constexpr
) -> tl.tensor:
    """A (T, BP) tile of an array shaped like x."""
    at, live = _columns(chunk, head, DIMS.H, p, DIMS.P, DIMS.BP)
    return load(array + at, live)


@triton.jit
def _of_group(
    array: tl.tensor, chunk: tl.tuple, group: tl.tensor, n: tl.tensor, DIMS: tl.constexpr
) -> tl.tensor:
    """A (T, BN) tile of an array shaped like B."""
    at, live = _columns(chunk, group, DIMS.G, n, DIMS.N, DIMS.BN)
    return load(array + at, live)


@triton.jit
def _state_tile(
    border: tl.tensor, head: tl.tensor, p: tl.tensor, n: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of a (BP, BN) tile of the state at a border between chunks."""
    ps, ns = p + tl.arange(0, DIMS.BP)[:, None], n + tl.arange(0, DIMS.BN)[None, :]
    return ((border * DIMS.H + head) * DIMS.P + ps) * DIMS.N + ns, (ps < DIMS.P) & (ns < DIMS.N)


@triton.jit
def _state(
    side: tl.tuple, head: tl.tensor, p: tl.tensor, n: tl.tensor, DIMS: tl.constexpr
) -> tl.tensor:
    """A tile from ``side``, which is ``(states, border, exists)``; zero at a line's ends."""
    at, live = _state_tile(side[1], head, p, n, DIMS)
    return load(side[0] + at, live & side[2])


@triton.jit
def _decays(inputs: tl.tuple, chunk: tl.tuple, head: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """The decay from s to a later t; from the start through t; from s to the end; and in all.

    A difference of float32 running sums would cancel, so they are kept as two floats each.
    """
    a = load(inputs[1] + _per_step(chunk, head, DIMS), chunk[1])
    a = tl.where(a < -1e3, -1e3, a).to(tl.float64)  # The decay is zero either way.
    running, total = tl.cumsum(a, 0), tl.sum(a, 0)
    high = running.to(tl.float32)
    low = (running - high.to(tl.float64)).to(tl.float32)
    t = tl.arange(0, DIMS.T)
    exponent = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(t[:, None] > t[None, :], exponent, float("-inf")))
    to_end = tl.exp((total - running).to(tl.float32))
    return between, tl.exp(high), to_end, tl.exp(total.to(tl.float32))


@triton.jit
def _place(L: tl.tensor, shares: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """This program's line, chunk and group, and the first of its heads, ``shares`` apart."""
    share, group = program() % shares, program() // shares % DIMS.G
    number, chunks = program() // shares // DIMS.G, tl.cdiv(L, DIMS.T)
    return number // chunks, number % chunks, group, group * (DIMS.H // DIMS.G) + share


@triton.jit
def _scores(inputs: tl.tuple, chunk: tl.tuple, group: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """``C Bᵀ``."""
    scores = tl.zeros((DIMS.T, DIMS.T), tl.float32)
    for n in range(0, DIMS.N, DIMS.BN):
        B = _of_group(inputs[4], chunk, group, n, DIMS)
        scores = _dot(_of_group(inputs[5], chunk, group, n, DIMS), tl.trans(B), scores, DIMS)
    return scores


@triton.jit
def _read(
    keys: tl.tensor,
    side: tl.tuple,
    chunk: tl.tuple,
    head: tl.tensor,
    p: tl.tensor,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """A (T, BP) tile of ``keys stateᵀ``, where the keys are B or C."""
    total = tl.zeros((DIMS.T, DIMS.BP), tl.float32)
    for n in range(0, DIMS.N, DIMS.BN):
        tile = _of_group(keys, chunk, head // (DIMS.H // DIMS.G), n, DIMS)
        total = _dot(tile, tl.trans(_state(side, head, p, n, DIMS)), total, DIMS)
    return total


@triton.jit(do_not_specialize=["L"])
def carry(
    inputs: tl.tuple, grad: tl.tensor, states: tl.tensor, L: tl.tensor, DIMS: tl.constexpr
) -> None:
    """Carries one tile of a state through a line's chunks; with ``grad``, its gradient back."""
    P_TILES: tl.constexpr = (DIMS.P + DIMS.BP - 1) // DIMS.BP
    N_TILES: tl.constexpr = (DIMS.N + DIMS.BN - 1) // DIMS.BN
    tile, scan = tl.program_id(0) % (P_TILES * N_TILES), program() // (P_TILES * N_TILES)
    p, n = tile // N_TILES * DIMS.BP, tile % N_TILES * DIMS.BN
    line, head = scan // DIMS.H, scan % DIMS.H
    group, borders = head // (DIMS.H // DIMS.G), tl.cdiv(L, DIMS.T) - 1
    h = tl.zeros((DIMS.BP, DIMS.BN), tl.float32)
    for i in range(borders):
        border = i if grad is None else borders - 1 - i
        chunk = _chunk(line, border if grad is None else border + 1, L, DIMS)
        _, from_start, to_end, across = _decays(inputs, chunk, head, DIMS)
        if grad is None:
            scale = to_end * load(inputs[2] + _per_step(chunk, head, DIMS), chunk[1])
            values = _of_head(inputs[0], chunk, head, p, DIMS) * scale[:, None]
            keys = _of_group(inputs[4], chunk, group, n, DIMS)
        else:
            values = _of_head(grad, chunk, head, p, DIMS) * from_start[:, None]
            keys = _of_group(inputs[5], chunk, group, n, DIMS)
        h = _dot(tl.trans(values), keys, h * across, DIMS)
        at, live = _state_tile(line * borders + border, head, p, n, DIMS)
        tl.store(states + at, h, live)


@triton.jit(do_not_specialize=["L", "shares"])
def forward(
    inputs: tl.tuple,
    states: tl.tensor,
    y: tl.tensor,
    L: tl.tensor,
    shares: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    line, index, group, first_head = _place(L, shares, DIMS)
    chunk, t = _chunk(line, index, L, DIMS), tl.arange(0, DIMS.T)
    scores = _scores(inputs, chunk, group, DIMS)
    for head in range(first_head, (group + 1) * (DIMS.H // DIMS.G), shares):
        between, from_start, _, _ = _decays(inputs, chunk, head, DIMS)
        weight = load(inputs[2] + _per_step(chunk, head, DIMS), chunk[1])
        own = load(inputs[3] + _per_step(chunk, head, DIMS), chunk[1])
        mix = scores * tl.where(t[:, None] == t[None, :], own[None, :], between * weight[None, :])
        mix = tl.where(t[:, None] >= t[None, :], mix, 0.0)
        D = tl.load(inputs[6] + head).to(tl.float32)
        for p in range(0, DIMS.P, DIMS.BP):
            at, live = _columns(chunk, head, DIMS.H, p, DIMS.P, DIMS.BP)
            x = load(inputs[0] + at, live)
            total = _dot(mix, x, D * x, DIMS)
            if states is not None:
                before = (states, line * (tl.cdiv(L, DIMS.T) - 1) + index - 1, index > 0)
                total += from_start[:, None] * _read(inputs[5], before, chunk, head, p, DIMS)
            tl.store(y + at, total, live)


@triton.jit
def _head_backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    sides: tl.tuple,
    chunk: tl.tuple,
    head: tl.tensor,
    scores: tl.tensor,
    DIMS: tl.constexpr,
) -> tl.tuple:
    """Stores one head's dx, da, dweight and down; returns its part of dscores and of dD."""
    t, per_step = tl.arange(0, DIMS.T), _per_step(chunk, head, DIMS)
    same = t[:, None] == t[None, :]
    between, from_start, to_end, across = _decays(inputs, chunk, head, DIMS)
    weight, own = load(inputs[2] + per_step, chunk[1]), load(inputs[3] + per_step, chunk[1])
    weights = tl.where(same, own[None, :], between * weight[None, :])
    mix, D = scores * weights, tl.load(inputs[6] + head).to(tl.float32)

    dmix = tl.zeros((DIMS.T, DIMS.T), tl.float32)
    dread, dwritten = tl.zeros((DIMS.T,), tl.float32), tl.zeros((DIMS.T,), tl.float32)
    dacross = tl.zeros((DIMS.BP, DIMS.BN), tl.float32)
    for p in range(0, DIMS.P, DIMS.BP):
        at, live = _columns(chunk, head, DIMS.H, p, DIMS.P, DIMS.BP)
        x, dy = load(inputs[0] + at, live), load(grad + at, live)
        dmix = _dot(dy, tl.trans(x), dmix, DIMS)
        dx = _dot(tl.trans(mix), dy, D * dy, DIMS)
        if sides is not None:
            dread += tl.sum(dy * _read(inputs[5], sides[0], chunk, head, p, DIMS), 1)
            back = _read(inputs[4], sides[1], chunk, head, p, DIMS) * to_end[:, None]
            dwritten += tl.sum(x * back, 1)
            dx += weight[:, None] * back
            for n in range(0, DIMS.N, DIMS.BN):
                dacross += _state(sides[0], head, p, n, DIMS) * _state(sides[1], head, p, n, DIMS)
        tl.store(grads[0] + at, dx, live)

    # a_r is in the exponent of every pair s < r ≤ t: the pairs with t ≥ r, less those with s ≥ r.
    dweights = dmix * scores
    dweight = tl.sum(dweights * between, 0)
    net = tl.sum(dweights * between * weight[None, :], 1) - dweight * weight + dread * from_start
    onwards = t[:, None] >= t[None, :]
    da = tl.sum(tl.where(onwards, net[:, None], (dwritten * weight)[:, None]), 0)
    tl.store(grads[1] + per_step, da + across * tl.sum(dacross), chunk[1])
    tl.store(grads[2] + per_step, dweight + dwritten, chunk[1])
    tl.store(grads[3] + per_step, tl.sum(tl.where(same, dweights, 0.0), 1), chunk[1])
    return dmix * weights, tl.sum(tl.sum(tl.where(same, dmix, 0.0), 1))


@triton.jit(do_not_specialize=["L", "shares"])
def backward(
    inputs: tl.tuple,
    states: tl.tensor,
    state_grads: tl.tensor,
    grad: tl.tensor,
    grads: tl.tuple,
    L: tl.tensor,
    shares: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    """dB and dC are summed per share of a group's heads, and dD per chunk."""
    line, index, group, first_head = _place(L, shares, DIMS)
    chunk, stop_head = _chunk(line, index, L, DIMS), (group + 1) * (DIMS.H // DIMS.G)
    borders = tl.cdiv(L, DIMS.T) - 1
    sides: tl.tuple = None
    if states is not None:  # The state before this chunk, and the gradient of the one after.
        after = line * borders + index
        sides = ((states, after - 1, index > 0), (state_grads, after, index < borders))

    scores = _scores(inputs, chunk, group, DIMS)
    dscores = tl.zeros((DIMS.T, DIMS.T), tl.float32)
    for head in range(first_head, stop_head, shares):
        part, dD = _head_backward(inputs, grad, grads, sides, chunk, head, scores, DIMS)
        dscores += part
        tl.store(grads[6] + (line * (borders + 1) + index) * DIMS.H + head, dD)

    for n in range(0, DIMS.N, DIMS.BN):
        dB = _dot(tl.trans(dscores), _of_group(inputs[5], chunk, group, n, DIMS), None, DIMS)
        dC = _dot(dscores, _of_group(inputs[4], chunk, group, n, DIMS), None, DIMS)
        if states is not None:
            for head in range(first_head, stop_head, shares):
                _, from_start, to_end, _ = _decays(inputs, chunk, head, DIMS)
                scale = to_end * load(inputs[2] + _per_step(chunk, head, DIMS), chunk[1])
                for p in range(0, DIMS.P, DIMS.BP):
                    written = _of_head(inputs[0], chunk, head, p, DIMS) * scale[:, None]
                    dB = _dot(written, _state(sides[1], head, p, n, DIMS), dB, DIMS)
                    dread = _of_head(grad, chunk, head, p, DIMS) * from_start[:, None]
                    dC = _dot(dread, _state(sides[0], head, p, n, DIMS), dC, DIMS)
        parts = DIMS.G * shares
        at, live = _columns(chunk, program() % parts, parts, n, DIMS.N, DIMS.BN)
        tl.store(grads[4] + at, dB, live)
        tl.store(grads[5] + at, dC, live)
