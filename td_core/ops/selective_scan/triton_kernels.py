"""The selective scan's kernels. A tile of states is (BN, BE), with channels innermost.

``inputs`` is ``(x, delta, B, C, D, z)``, and ``A`` comes transposed, (N, E). A row is one step of
one line. Each line is cut into segments of ``span`` steps, which are numbered through all lines.
"""

import triton
import triton.language as tl

from td_core.ops.common.triton_support import load, program, sigmoid, silu, softplus

# Steps whose states backward holds in registers, where a fourth would spill. It saves the state
# before each such run.
RUN = tl.constexpr(3)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(
    A: tl.tensor, E: tl.constexpr, N: tl.constexpr, BE: tl.constexpr, BN: tl.constexpr
) -> tl.tuple:
    """This program's number among those of its channels; its channels and states; A / log 2."""
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    e = tl.program_id(0) % BLOCKS * BE + tl.arange(0, BE)[None, :]
    n = tl.arange(0, BN)[:, None]
    return program() // BLOCKS, e, n, load(A + n * E + e, (n < N) & (e < E)) * LOG2_E


@triton.jit
def _rows(segment: tl.tensor, L: tl.tensor, span: tl.tensor) -> tl.tuple:
    """A segment's first row, and the row after its last."""
    cuts = tl.cdiv(L, span)
    line_start, t = segment // cuts * L, segment % cuts * span
    return line_start + t, line_start + tl.minimum(t + span, L)


@triton.jit
def _step(
    inputs: tl.tuple,
    row: tl.tensor,
    stop: tl.tensor,
    e: tl.tensor,
    n: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BC_STRIDE: tl.constexpr,
) -> tl.tuple:
    """A row's x, Δ and B. From ``stop`` on they are zero, which leaves the state as it is."""
    live = (e < E) & (row < stop)
    dt = tl.where(live, softplus(load(inputs[1] + row * E + e, live)), 0.0)
    B = load(inputs[2] + row * BC_STRIDE + n, (n < N) & (row < stop))
    return load(inputs[0] + row * E + e, live), dt, B


@triton.jit
def _joined(
    summaries: tl.tuple,
    segment: tl.tensor,
    cuts: tl.tensor,
    rate: tl.tensor,
    e: tl.tensor,
    n: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    LATER: tl.constexpr,
) -> tl.tensor:
    """The state from a line's earlier segments, or its gradient from the ``LATER`` ones."""
    h = tl.zeros_like(rate)
    if summaries is not None:
        count = cuts - 1 - segment % cuts if LATER else segment % cuts
        for i in range(count):
            other = segment + count - i if LATER else segment - count + i
            added = load(summaries[0] + (other * N + n) * E + e, (n < N) & (e < E))
            h = h * tl.exp2(rate * load(summaries[1] + other * E + e, e < E)) + added
    return h


@triton.jit(do_not_specialize=["L", "span"])
def summarise(
    inputs: tl.tuple,
    A: tl.tensor,
    grad: tl.tensor,
    summaries: tl.tuple,
    L: tl.tensor,
    span: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BE: tl.constexpr,
    BN: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    BC_STRIDE: tl.constexpr,
) -> None:
    """Each segment's last state, from zero; or with ``grad``, the gradient of the one before it."""
    segment, e, n, rate = _tile(A, E, N, BE, BN)
    start, stop = _rows(segment, L, span)
    h, elapsed = tl.zeros((BN, BE), tl.float32), tl.zeros((1, BE), tl.float32)
    for t in range(stop - start):
        row = start + t
        x, dt, B = _step(inputs, row, stop, e, n, E, N, BC_STRIDE)
        elapsed += dt
        if grad is None:
            h = tl.exp2(rate * dt) * h + dt * x * B
        else:
            gate = silu(load(inputs[5] + row * Z_STRIDE + e, e < E))[0]
            dy = load(grad + row * E + e, e < E) * gate
            h += tl.exp2(rate * elapsed) * dy * load(inputs[3] + row * BC_STRIDE + n, n < N)
    tl.store(summaries[0] + (segment * N + n) * E + e, h, (n < N) & (e < E))
    tl.store(summaries[1] + segment * E + e, elapsed, e < E)


# With A's alignment hidden, a thread gets one channel and all its states, so no sum leaves it.
@triton.jit(do_not_specialize=["L", "span"], do_not_specialize_on_alignment=["A"])
def forward(
    inputs: tl.tuple,
    A: tl.tensor,
    summaries: tl.tuple,
    y: tl.tensor,
    L: tl.tensor,
    span: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BE: tl.constexpr,
    BN: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    BC_STRIDE: tl.constexpr,
) -> None:
    segment, e, n, rate = _tile(A, E, N, BE, BN)
    start, stop = _rows(segment, L, span)
    D = load(inputs[4] + e, e < E)
    h = _joined(summaries, segment, tl.cdiv(L, span), rate, e, n, E, N, False)
    for t in range(stop - start):
        row = start + t
        x, dt, B = _step(inputs, row, stop, e, n, E, N, BC_STRIDE)
        C, z = (
            load(inputs[3] + row * BC_STRIDE + n, n < N),
            load(inputs[5] + row * Z_STRIDE + e, e < E),
        )
        h = tl.exp2(rate * dt) * h + dt * x * B
        tl.store(y + row * E + e, (tl.sum(h * C, 0)[None, :] + D * x) * silu(z)[0], e < E)


@triton.jit(do_not_specialize=["L", "span", "segments", "workers"])
def backward(
    inputs: tl.tuple,
    A: tl.tensor,
    summaries: tl.tuple,
    grad_summaries: tl.tuple,
    grad: tl.tensor,
    grads: tl.tuple,
    saved: tl.tensor,
    L: tl.tensor,
    span: tl.tensor,
    segments: tl.tensor,
    workers: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BE: tl.constexpr,
    BN: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    BC_STRIDE: tl.constexpr,
) -> None:
    """Each worker takes every ``workers``-th segment, and reuses its own part of ``saved``.

    dA and dD are summed per worker, and dB and dC per block of channels.
    """
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    dx_out, ddelta_out, dA_out, dBC_out, dD_out, dz_out = grads
    worker, e, n, rate = _tile(A, E, N, BE, BN)
    D = load(inputs[4] + e, e < E)
    saved += program() * tl.cdiv(span, RUN) * BN * BE + n * BE + tl.arange(0, BE)[None, :]
    dA, dD = tl.zeros((BN, BE), tl.float32), tl.zeros((1, BE), tl.float32)

    for turn in range(tl.cdiv(segments - worker, workers)):
        segment = worker + turn * workers.to(tl.int64)
        start, stop = _rows(segment, L, span)
        runs = tl.cdiv(stop - start, RUN)

        # 1. Forwards, saving the state before each run.
        h = _joined(summaries, segment, tl.cdiv(L, span), rate, e, n, E, N, False)
        tl.store(saved, h)
        for t in range((runs - 1) * RUN):
            row = start + t
            x, dt, B = _step(inputs, row, stop, e, n, E, N, BC_STRIDE)
            h = tl.exp2(rate * dt) * h + dt * x * B
            passed = row + 1 - start
            if passed % RUN == 0:
                tl.store(saved + passed // RUN * (BN * BE), h)
        tl.debug_barrier()  # Another thread may read what this one saved.

        # 2. Backwards through the runs, recomputing each one's states.
        dh = _joined(grad_summaries, segment, tl.cdiv(L, span), rate, e, n, E, N, True)
        for done in range(runs):
            run = runs - 1 - done
            states: tl.tuple = (tl.load(saved + run * (BN * BE)),)
            steps: tl.tuple = ()
            for i in tl.static_range(RUN):
                x, dt, B = _step(inputs, start + run * RUN + i, stop, e, n, E, N, BC_STRIDE)
                states += (tl.exp2(rate * dt) * states[i] + dt * x * B,)
                steps += ((x, dt, B),)
            for i in tl.static_range(RUN - 1, -1, -1):
                row = start + run * RUN + i
                at, live, live_n = row * E + e, (e < E) & (row < stop), (n < N) & (row < stop)
                x, dt, B = steps[i]
                C, dout = load(inputs[3] + row * BC_STRIDE + n, live_n), load(grad + at, live)
                gate, slope = silu(load(inputs[5] + row * Z_STRIDE + e, live))
                dt_slope = sigmoid(load(inputs[1] + at, live))

                y, dy = tl.sum(states[i + 1] * C, 0)[None, :] + D * x, dout * gate
                dh += dy * C
                ddrive = tl.sum(dh * B, 0)[None, :]
                per_block = (row * BLOCKS + tl.program_id(0) % BLOCKS) * 2 * N + n
                tl.store(dBC_out + per_block, tl.sum(dh * (dt * x), 1)[:, None], live_n)
                tl.store(dBC_out + per_block + N, tl.sum(states[i + 1] * dy, 1)[:, None], live_n)

                dh *= tl.exp2(rate * dt)
                dexponent = dh * states[i]
                dA += dexponent * dt
                dD += dy * x
                ddt = tl.sum(dexponent * rate, 0)[None, :] / LOG2_E + ddrive * x
                tl.store(dx_out + at, ddrive * dt + D * dy, live)
                tl.store(ddelta_out + at, ddt * dt_slope, live)
                tl.store(dz_out + row * Z_STRIDE + e, dout * y * slope, live)
        tl.debug_barrier()  # The next segment overwrites what was saved.

    tl.store(dA_out + (worker * N + n) * E + e, dA, (n < N) & (e < E))
    tl.store(dD_out + worker * E + e, dD, e < E)
