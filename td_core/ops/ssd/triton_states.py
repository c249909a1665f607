"""The states between the chunks of a long line, and the gradients that pass through them.

Such a line's chunks have two tiles. A border lies between two chunks.
"""

import triton
import triton.language as tl

from td_core.ops.common.triton_support import program
from td_core.ops.ssd.triton_tiles import (
    decays,
    dot,
    of_group,
    of_head,
    of_share,
    of_state,
    of_x,
    place,
    read,
    steps,
    store,
    stored,
    tile_at,
    wide,
)


@triton.jit(do_not_specialize=["L"])
def carry(
    inputs: tl.tuple, grad: tl.tensor, states: tl.tensor, L: tl.tensor, DIMS: tl.constexpr
) -> None:
    """Carries (BP, BN) values of a state along a line; with ``grad``, their gradient back."""
    P_BLOCKS: tl.constexpr = (DIMS.P + DIMS.BP - 1) // DIMS.BP
    N_BLOCKS: tl.constexpr = (DIMS.N + DIMS.BN - 1) // DIMS.BN
    block, scan = tl.program_id(0) % (P_BLOCKS * N_BLOCKS), program() // (P_BLOCKS * N_BLOCKS)
    p, n = block // N_BLOCKS * DIMS.BP, block % N_BLOCKS * DIMS.BN
    line, head = scan // DIMS.H, scan % DIMS.H
    group, borders = head // (DIMS.H // DIMS.G), tl.cdiv(L, 2 * DIMS.T) - 1
    h = tl.zeros((DIMS.BP, DIMS.BN), tl.float32)
    for i in range(borders):
        border = i if grad is None else borders - 1 - i
        for j in range(2):
            tile = tile_at(line, 2 * border + (j if grad is None else 3 - j), L, DIMS)
            _, from_start, to_end, through = decays(inputs, tile, head, DIMS)
            if grad is None:
                scale = to_end * wide(steps(inputs[2], tile, head, DIMS))
                values = wide(of_x(inputs[0], tile, head, p, DIMS)) * scale[:, None]
                keys = stored(of_group(inputs[4], tile, group, n, DIMS))
            else:
                values = wide(of_head(grad, tile, head, p, DIMS)) * from_start[:, None]
                keys = stored(of_group(inputs[5], tile, group, n, DIMS))
            h = dot(tl.trans(values), keys, h * through, DIMS)
        store(of_state((states, line * borders + border, True), head, p, n, DIMS), h, False)


@triton.jit
def _to_borders(
    inputs: tl.tuple, tiles: tl.tuple, second: tl.tensor, head: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """The decay from the chunk's start through t, and from s to its end, in ``tiles[0]``.

    ``tiles[1]`` is the rest of the chunk, which comes before if ``second`` is true.
    """
    _, from_start, to_end, _ = decays(inputs, tiles[0], head, DIMS)
    other = decays(inputs, tiles[1], head, DIMS)[3]
    return from_start * tl.where(second, other, 1.0), to_end * tl.where(second, 1.0, other)


@triton.jit
def _head_backward(
    inputs: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    sides: tl.tuple,
    tiles: tl.tuple,
    second: tl.tensor,
    head: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    """Adds what one head's steps in the first of ``tiles`` give to dx, da and dweight."""
    tile, t = tiles[0], tl.arange(0, DIMS.T)
    from_start, to_end = _to_borders(inputs, tiles, second, head, DIMS)
    weight = wide(steps(inputs[2], tile, head, DIMS))
    dread, dwritten = tl.zeros((DIMS.T,), tl.float32), tl.zeros((DIMS.T,), tl.float32)
    for p in range(0, DIMS.P, DIMS.BP):
        back = read(inputs[4], sides[1], tile, head, p, DIMS) * to_end[:, None]
        dwritten += tl.sum(wide(of_x(inputs[0], tile, head, p, DIMS)) * back, 1)
        store(of_x(grads[0], tile, head, p, DIMS), weight[:, None] * back, True)
    for p in range(0, DIMS.P, DIMS.BP):
        past = read(inputs[5], sides[0], tile, head, p, DIMS)
        dread += tl.sum(wide(of_head(grad, tile, head, p, DIMS)) * past, 1)
    store(steps(grads[2], tile, head, DIMS), dwritten, True)

    # a_r decays what the steps from r on read, and what the steps before r wrote.
    by_reader, by_writer = dread * from_start, dwritten * weight
    da = tl.sum(tl.where(t[:, None] >= t[None, :], by_reader[:, None], by_writer[:, None]), 0)
    store(steps(grads[1], tile, head, DIMS), da, True)
    da = tl.zeros((DIMS.T,), tl.float32) + tl.sum(tl.where(second, by_reader, by_writer), 0)
    store(steps(grads[1], tiles[1], head, DIMS), da, True)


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
    """Adds to ``grads``, which hold the gradients within each chunk."""
    line, chunk, _, heads = place(L, shares, DIMS)
    borders = tl.cdiv(L, 2 * DIMS.T) - 1
    after = line * borders + chunk
    # The state before this chunk, and the gradient of the one after.
    sides = ((states, after - 1, chunk > 0), (state_grads, after, chunk < borders))

    for i in range(2):
        tiles = (tile_at(line, 2 * chunk + i, L, DIMS), tile_at(line, 2 * chunk + 1 - i, L, DIMS))
        for head in range(heads[0], heads[1], heads[2]):
            _head_backward(inputs, grad, grads, sides, tiles, i == 1, head, DIMS)
        for n in range(0, DIMS.N, DIMS.BN):
            dB = tl.zeros((DIMS.T, DIMS.BN), tl.float32)
            dC = tl.zeros((DIMS.T, DIMS.BN), tl.float32)
            for head in range(heads[0], heads[1], heads[2]):
                from_start, to_end = _to_borders(inputs, tiles, i == 1, head, DIMS)
                scale = to_end * wide(steps(inputs[2], tiles[0], head, DIMS))
                for p in range(0, DIMS.P, DIMS.BP):
                    written = wide(of_x(inputs[0], tiles[0], head, p, DIMS)) * scale[:, None]
                    dB = dot(written, stored(of_state(sides[1], head, p, n, DIMS)), dB, DIMS)
                    dread = wide(of_head(grad, tiles[0], head, p, DIMS)) * from_start[:, None]
                    dC = dot(dread, stored(of_state(sides[0], head, p, n, DIMS)), dC, DIMS)
            store(of_share(grads[4], tiles[0], shares, n, DIMS), dB, True)
            store(of_share(grads[5], tiles[0], shares, n, DIMS), dC, True)
        tl.debug_barrier()  # The next turn adds to values that other threads stored.

    # Every a_r also decays what passes through the whole chunk.
    tiles = (tile_at(line, 2 * chunk, L, DIMS), tile_at(line, 2 * chunk + 1, L, DIMS))
    for head in range(heads[0], heads[1], heads[2]):
        passed = tl.zeros((DIMS.BP, DIMS.BN), tl.float32)
        for p in range(0, DIMS.P, DIMS.BP):
            for n in range(0, DIMS.N, DIMS.BN):
                before = wide(of_state(sides[0], head, p, n, DIMS))
                passed += before * wide(of_state(sides[1], head, p, n, DIMS))
        through = decays(inputs, tiles[0], head, DIMS)[3] * decays(inputs, tiles[1], head, DIMS)[3]
        da = tl.zeros((DIMS.T,), tl.float32) + through * tl.sum(passed)
        store(steps(grads[1], tiles[0], head, DIMS), da, True)
        store(steps(grads[1], tiles[1], head, DIMS), da, True)
