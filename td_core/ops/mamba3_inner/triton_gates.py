"""``reference.gates``. A program walks one head of a line, in tiles of (steps, angles)."""

import math

import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.common.triton_support import (
    block,
    launch,
    load,
    partials,
    program,
    sigmoid,
    softplus,
)
from td_core.ops.mamba3_inner import reference

PI, LEAST_RATE = tl.constexpr(math.pi), tl.constexpr(reference.LEAST_RATE)
TILE = 1024


def forward(rest: Tensor, dt_bias: Tensor, stride: int, gates: tuple[Tensor, ...]) -> None:
    """Fill ``gates``, which are a, weight, own and the angles."""
    M, L, H, _ = gates[3].shape
    launch(_forward, M * H, rest, rest, dt_bias, gates, L, **_sizes(gates[3], stride))


def backward(
    grads: tuple[Tensor, ...], rest: Tensor, dt_bias: Tensor, stride: int, d_rest: Tensor
) -> Tensor:
    """Fill ``d_rest``, and return the gradient of ``dt_bias``.

    ``grads`` has two gradients of the angles, of which the first is overwritten.
    """
    M, L, H, _ = grads[3].shape
    d_bias = partials(rest, M, H)
    launch(
        _backward, M * H, rest, rest, dt_bias, grads, d_rest, d_bias, L, **_sizes(grads[3], stride)
    )
    d_rest[..., 3 * H :].copy_(grads[3].sum(2))
    return d_bias.sum(0)


def _sizes(angle: Tensor, stride: int) -> dict[str, int]:
    H, S = angle.shape[2:]
    BS = block(max(S, 1))
    return {"H": H, "S": S, "STRIDE": stride, "BS": BS, "T": min(32, TILE // BS)}


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(2 * x) - 1


@triton.jit
def _rate_with_slope(a: tl.tensor) -> tl.tuple:
    below = 1 / (1 - tl.minimum(a, 0.0))
    rate = tl.where(a < 0, below, 1 + a)
    least = rate < LEAST_RATE
    return tl.where(least, LEAST_RATE, rate), tl.where(least, 0.0, below * below)


@triton.jit(do_not_specialize=["L"])
def _forward(
    rest: tl.tensor,
    dt_bias: tl.tensor,
    gates: tl.tuple,
    L: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    BS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    line, head, s = program() // H, program() % H, tl.arange(0, BS)[None, :]
    bias, before = tl.load(dt_bias + head).to(tl.float32), tl.zeros((1, BS), tl.float32)
    for first in range(0, L, T):
        t = first + tl.arange(0, T)[:, None]
        row, at, live = rest + (line * L + t) * STRIDE, (line * L + t) * H + head, t < L
        dt = softplus(load(row + head, live) + bias)
        own = sigmoid(load(row + 2 * H + head, live)) * dt
        next_dt = softplus(load(row + STRIDE + head, t + 1 < L) + bias)
        carried = sigmoid(-load(row + STRIDE + 2 * H + head, t + 1 < L)) * next_dt
        tl.store(gates[0] + at, -_rate_with_slope(load(row + H + head, live))[0] * dt, live)
        tl.store(gates[1] + at, own + tl.where(t + 1 < L, carried, 0.0), live)
        tl.store(gates[2] + at, own, live)
        turns = _tanh(load(row + 3 * H + s, live & (s < S))) * (PI * dt)
        tl.store(gates[3] + at * S + s, before + tl.cumsum(turns, 0), live & (s < S))
        before += tl.sum(turns, 0)[None, :]


@triton.jit(do_not_specialize=["L"])
def _backward(
    rest: tl.tensor,
    dt_bias: tl.tensor,
    grads: tl.tuple,
    d_rest: tl.tensor,
    d_biases: tl.tensor,
    L: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    BS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A tile's steps run from last to first. ``grads[3]`` gets this head's part of θ's gradient."""
    line, head, s = program() // H, program() % H, tl.arange(0, BS)[None, :]
    bias, after = tl.load(dt_bias + head).to(tl.float32), tl.zeros((1, BS), tl.float32)
    d_bias = tl.zeros((T, 1), tl.float32)
    for done in range(0, L, T):
        t = L - 1 - done - tl.arange(0, T)[:, None]
        row, at, live = (line * L + t) * STRIDE, (line * L + t) * H + head, t >= 0
        delta, tau = load(rest + row + head, live) + bias, load(rest + row + 2 * H + head, live)
        dt = softplus(delta)
        rate, slope = _rate_with_slope(load(rest + row + H + head, live))

        angles, turning = at * S + s, live & (s < S)
        d_angle = load(grads[3] + angles, turning) + load(grads[4] + angles, turning)
        d_turns = (after + tl.cumsum(d_angle, 0)) * PI
        after += tl.sum(d_angle, 0)[None, :]
        tanh = _tanh(load(rest + row + 3 * H + s, turning))
        tl.debug_barrier()  # Several threads may read the value that one of them stores.
        tl.store(grads[3] + angles, d_turns * dt * (1 - tanh * tanh), turning)

        da, d_carried = load(grads[0] + at, live), load(grads[1] + at - H, t >= 1)
        d_own = load(grads[1] + at, live) + load(grads[2] + at, live)
        now, then = sigmoid(tau), sigmoid(-tau)
        d_dt = tl.sum(d_turns * tanh, 1)[:, None] - da * rate + d_own * now + d_carried * then
        d_delta = tl.where(live, d_dt * sigmoid(delta), 0.0)
        d_bias += d_delta
        tl.store(d_rest + row + head, d_delta, live)
        tl.store(d_rest + row + H + head, -da * dt * slope, live)
        tl.store(d_rest + row + 2 * H + head, (d_own - d_carried) * dt * now * then, live)
    tl.store(d_biases + program(), tl.sum(d_bias))
