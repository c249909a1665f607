"""An item of work is one row."""

from typing import Any

import torch
from torch import Tensor

from td_core.ops.cpu.kernels import floats, kernel, n_parts, run
from td_core.ops.cpu.simd import LANES, load, store
from td_core.ops.cpu.simd_maths import sigmoid


def forward(x: Tensor) -> Tensor:
    (halves,) = floats(x.reshape(-1, 2, x.shape[-1] // 2))
    y = torch.empty_like(halves[:, 0], memory_format=torch.contiguous_format)
    run(_forward, n_parts(len(y), x.numel()), len(y), halves, y)
    return y.view(*x.shape[:-1], -1)


def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
    grad, halves = floats(grad.reshape(-1, grad.shape[-1]), x.reshape(-1, 2, grad.shape[-1]))
    dx = torch.empty_like(halves)
    run(_backward, n_parts(len(dx), x.numel()), len(dx), grad, halves, dx)
    return (dx.view(x.shape),)


@kernel
def _forward(part: int, start: int, stop: int, x: Any, y: Any) -> None:
    for i in range(start, stop):
        for e in range(0, y.shape[1], LANES):
            store(y, (i, e), load(x, (i, 0, e)) * sigmoid(load(x, (i, 1, e))))


@kernel
def _backward(part: int, start: int, stop: int, grad: Any, x: Any, dx: Any) -> None:
    for i in range(start, stop):
        for e in range(0, grad.shape[1], LANES):
            gate = sigmoid(load(x, (i, 1, e)))
            d_value = load(grad, (i, e)) * gate
            store(dx, (i, 0, e), d_value)
            store(dx, (i, 1, e), d_value * load(x, (i, 0, e)) * (1 - gate))
