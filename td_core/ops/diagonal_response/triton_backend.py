"""A program takes one channel, in tiles of (modes, steps)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.common.triton_support import block, launch, load, program
from td_core.ops.dispatch.trial import Shapes

# A channel's modes stay in one program's registers.
MOST_MODES = 1024
TILE = 1024


def declines(shapes: Shapes) -> str | None:
    modes = shapes[1][1]
    return f"it takes up to {MOST_MODES} modes, not {modes}" if modes > MOST_MODES else None


def forward(weights: Tensor, log_d: Tensor, length: int) -> Tensor:
    y = weights.new_empty(*weights.shape[:2], length)
    launch(_forward, len(log_d), y, weights, log_d, y, length, **_sizes(weights))
    return y


def backward(grad: Tensor, weights: Tensor, log_d: Tensor, length: int) -> tuple[Tensor, Tensor]:
    grads = torch.empty_like(weights), torch.empty_like(log_d)
    launch(_backward, len(log_d), grad, grad, weights, log_d, *grads, length, **_sizes(weights))
    return grads


def _sizes(weights: Tensor) -> dict[str, int]:
    K, E, N, _ = weights.shape
    return {"K": K, "E": E, "N": N, "BN": block(N), "BL": min(32, TILE // block(N))}


@triton.jit
def _pairs(array: tl.tensor, row: tl.tensor, n: tl.tensor, N: tl.constexpr) -> tl.tuple:
    return load(array + (row * N + n) * 2, n < N), load(array + (row * N + n) * 2 + 1, n < N)


@triton.jit
def _doubled_powers(log_d: tl.tuple, steps: tl.tensor, L: tl.tensor) -> tl.tuple:
    size, angle = tl.where(steps < L, 2 * tl.exp(log_d[0] * steps), 0.0), log_d[1] * steps
    return size * tl.cos(angle), size * tl.sin(angle)


@triton.jit(do_not_specialize=["L"])
def _forward(
    weights: tl.tensor,
    logs: tl.tensor,
    y: tl.tensor,
    L: tl.tensor,
    K: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    BN: tl.constexpr,
    BL: tl.constexpr,
) -> None:
    n = tl.arange(0, BN)[:, None]
    log_d = _pairs(logs, program(), n, N)
    for first in range(0, L, BL):
        steps = first + tl.arange(0, BL)[None, :]
        real, imag = _doubled_powers(log_d, steps, L)
        for k in range(K):
            a, b = _pairs(weights, k * E + program(), n, N)
            taps = tl.sum(a * real - b * imag, 0)[None, :]
            tl.store(y + (k * E + program()) * L + steps, taps, steps < L)


@triton.jit(do_not_specialize=["L"])
def _backward(
    grad: tl.tensor,
    weights: tl.tensor,
    logs: tl.tensor,
    dweights: tl.tensor,
    dlogs: tl.tensor,
    L: tl.tensor,
    K: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    BN: tl.constexpr,
    BL: tl.constexpr,
) -> None:
    n = tl.arange(0, BN)[:, None]
    log_d = _pairs(logs, program(), n, N)
    dsize, dangle = tl.zeros((BN, BL), tl.float32), tl.zeros((BN, BL), tl.float32)
    for k in range(K):
        row = k * E + program()
        a, b = _pairs(weights, row, n, N)
        da, db = tl.zeros((BN, BL), tl.float32), tl.zeros((BN, BL), tl.float32)
        for first in range(0, L, BL):
            steps = first + tl.arange(0, BL)[None, :]
            real, imag = _doubled_powers(log_d, steps, L)
            g = load(grad + row * L + steps, steps < L)
            da += g * real
            db -= g * imag
            dsize += g * steps * (a * real - b * imag)
            dangle -= g * steps * (a * imag + b * real)
        tl.store(dweights + (row * N + n) * 2, tl.sum(da, 1)[:, None], n < N)
        tl.store(dweights + (row * N + n) * 2 + 1, tl.sum(db, 1)[:, None], n < N)
    tl.store(dlogs + (program() * N + n) * 2, tl.sum(dsize, 1)[:, None], n < N)
    tl.store(dlogs + (program() * N + n) * 2 + 1, tl.sum(dangle, 1)[:, None], n < N)
