"""The scan within a chunk: each tile reads itself, and the second also reads the first."""

import triton
import triton.language as tl

from td_core.ops.ssd.triton_tiles import (
    decays,
    dot,
    factor,
    of_group,
    of_head,
    of_share,
    of_x,
    place,
    read,
    steps,
    store,
    stored,
    tile_at,
    wide,
)


@triton.jit
def _scores(
    inputs: tl.tuple, reader: tl.tuple, writer: tl.tuple, group: tl.tensor, DIMS: tl.constexpr
) -> tl.tensor:
    """``C Bᵀ``, with C from one tile and B from the other."""
    scores = tl.zeros((DIMS.T, DIMS.T), tl.float32)
    for n in range(0, DIMS.N, DIMS.BN):
        B = stored(of_group(inputs[4], writer, group, n, DIMS))
        scores = dot(stored(of_group(inputs[5], reader, group, n, DIMS)), tl.trans(B), scores, DIMS)
    return scores


@triton.jit(do_not_specialize=["L", "shares"])
def forward(
    inputs: tl.tuple,
    states: tl.tensor,
    y: tl.tensor,
    L: tl.tensor,
    shares: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    line, chunk, group, heads = place(L, shares, DIMS)
    first, t = tile_at(line, chunk * DIMS.TILES, L, DIMS), tl.arange(0, DIMS.T)
    for SECOND in tl.static_range(DIMS.TILES):
        tile = tile_at(line, chunk * DIMS.TILES + SECOND, L, DIMS)
        scores = _scores(inputs, tile, tile, group, DIMS)
        if SECOND:
            scores_across = _scores(inputs, tile, first, group, DIMS)
        for head in range(heads[0], heads[1], heads[2]):
            between, from_start, _, _ = decays(inputs, tile, head, DIMS)
            weights = between * wide(steps(inputs[2], tile, head, DIMS))[None, :]
            own = wide(steps(inputs[3], tile, head, DIMS))
            mix = scores * tl.where(t[:, None] == t[None, :], own[None, :], weights)
            mix = factor(tl.where(t[:, None] >= t[None, :], mix, 0.0), DIMS)
            if SECOND:
                _, _, to_end, through_first = decays(inputs, first, head, DIMS)
                written = to_end * wide(steps(inputs[2], first, head, DIMS))
                mix_across = factor(scores_across * from_start[:, None] * written[None, :], DIMS)
                from_start *= through_first
            D = tl.load(inputs[6] + head).to(tl.float32)
            for p in range(0, DIMS.P, DIMS.BP):
                total = tl.zeros((DIMS.T, DIMS.BP), tl.float32)
                if states is not None:
                    borders = tl.cdiv(L, DIMS.T * DIMS.TILES) - 1
                    before = (states, line * borders + chunk - 1, chunk > 0)
                    total = from_start[:, None] * read(inputs[5], before, tile, head, p, DIMS)
                x = stored(of_x(inputs[0], tile, head, p, DIMS))
                total = dot(mix, x, total + D * x.to(tl.float32), DIMS)
                if SECOND:
                    x_first = stored(of_x(inputs[0], first, head, p, DIMS))
                    total = dot(mix_across, x_first, total, DIMS)
                store(of_head(y, tile, head, p, DIMS), total, False)


@triton.jit
def _mix_backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    tiles: tl.tuple,
    head: tl.tensor,
    scores: tl.tensor,
    ACROSS: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tuple:
    """Writes one head's da, dweight, down and dD. Returns dmix and the scores' weights in mix."""
    reader, writer = tiles
    dmix, dD = tl.zeros((DIMS.T, DIMS.T), tl.float32), tl.zeros((DIMS.T,), tl.float32)
    for p in range(0, DIMS.P, DIMS.BP):
        x = stored(of_x(inputs[0], writer, head, p, DIMS))
        dy = stored(of_head(grad, reader, head, p, DIMS))
        dmix = dot(dy, tl.trans(x), dmix, DIMS)
        dD += tl.sum(x.to(tl.float32) * dy.to(tl.float32), 1)

    between, from_start, _, _ = decays(inputs, reader, head, DIMS)
    if ACROSS:
        between = from_start[:, None] * decays(inputs, writer, head, DIMS)[2][None, :]
    weight = wide(steps(inputs[2], writer, head, DIMS))
    weights, dweights = between * weight[None, :], dmix * scores
    dweight = tl.sum(dweights * between, 0)
    store(steps(grads[2], writer, head, DIMS), dweight, ACROSS)

    # a_r is in the exponent of every pair s < r ≤ t.
    t = tl.arange(0, DIMS.T)
    same, onwards = t[:, None] == t[None, :], t[:, None] >= t[None, :]
    by_reader, by_writer = tl.sum(dweights * weights, 1), dweight * weight
    if ACROSS:
        da = tl.sum(tl.where(onwards, by_reader[:, None], 0.0), 0)
        store(steps(grads[1], reader, head, DIMS), da, True)
        da = tl.sum(tl.where(onwards, 0.0, by_writer[:, None]), 0)
        store(steps(grads[1], writer, head, DIMS), da, True)
    else:  # The pairs with t ≥ r, less those with s ≥ r.
        da = tl.sum(tl.where(onwards, (by_reader - by_writer)[:, None], 0.0), 0)
        store(steps(grads[1], writer, head, DIMS), da, False)
        store(steps(grads[3], writer, head, DIMS), tl.sum(tl.where(same, dweights, 0.0), 1), False)
        store(steps(grads[6], writer, head, DIMS), dD, False)
        weights = tl.where(same, wide(steps(inputs[3], writer, head, DIMS))[None, :], weights)
    return dmix, weights


@triton.jit(do_not_specialize=["L", "shares"])
def backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    L: tl.tensor,
    shares: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    """The gradients through a chunk's last tile reading its first.

    With chunks of one tile, it writes ``grads``. With chunks of two, it adds to them. dB and dC are
    summed per share of a group's heads, and dD is left per step. Each product has a loop of its
    own, so that few square arrays are in registers at once.
    """
    ACROSS: tl.constexpr = DIMS.TILES == 2
    line, chunk, group, heads = place(L, shares, DIMS)
    reader = tile_at(line, chunk * DIMS.TILES + DIMS.TILES - 1, L, DIMS)
    writer = tile_at(line, chunk * DIMS.TILES, L, DIMS)
    tiles = (reader, writer)
    scores = _scores(inputs, reader, writer, group, DIMS)
    dscores = tl.zeros((DIMS.T, DIMS.T), tl.float32)
    for head in range(heads[0], heads[1], heads[2]):
        dmix, weights = _mix_backward(inputs, grad, grads, tiles, head, scores, ACROSS, DIMS)
        dscores += dmix * weights
        mix, D = factor(scores * weights, DIMS), tl.load(inputs[6] + head).to(tl.float32)
        for p in range(0, DIMS.P, DIMS.BP):
            dy = stored(of_head(grad, reader, head, p, DIMS))
            dx = dot(tl.trans(mix), dy, None if ACROSS else D * dy.to(tl.float32), DIMS)
            store(of_x(grads[0], writer, head, p, DIMS), dx, ACROSS)
    for n in range(0, DIMS.N, DIMS.BN):
        C = stored(of_group(inputs[5], reader, group, n, DIMS))
        dB = dot(tl.trans(dscores), C, None, DIMS)
        store(of_share(grads[4], writer, shares, n, DIMS), dB, ACROSS)
    for n in range(0, DIMS.N, DIMS.BN):
        dC = dot(dscores, stored(of_group(inputs[4], writer, group, n, DIMS)), None, DIMS)
        store(of_share(grads[5], reader, shares, n, DIMS), dC, ACROSS)
