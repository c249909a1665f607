"""The convolution summed directly, on the lines as they lie. A tile is (lines, channels).

A program holds ``SPAN`` outputs of its tile, and takes ``SPAN`` steps at a time, so that it loads
less than half a value for each product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.common.triton_support import (
    BUSY_WARPS,
    block,
    cdiv,
    launch,
    load,
    partials,
    program,
)

SPAN = tl.constexpr(8)
TILE = 256
WARPS = 4


def forward(x: Tensor, kernel: Tensor) -> Tensor:
    return _convolved(x, kernel.T.contiguous(), transposed=False)


def backward(grad: Tensor, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    (M, L, E), K, sizes = x.shape, kernel.shape[1], _sizes(x)
    per_worker = cdiv(K, SPAN.value) * cdiv(E, sizes["BE"])
    workers = min(cdiv(M, sizes["LINES"]), cdiv(BUSY_WARPS, WARPS * per_worker))
    sums = partials(x, workers, E, K)
    launch(_correlate, workers * per_worker, x, grad, x, sums, M, L, K, workers, **sizes)
    return _convolved(grad, kernel.T.contiguous(), transposed=True), sums.sum(0)


def _convolved(x: Tensor, taps: Tensor, transposed: bool) -> Tensor:
    (M, L, E), sizes, y = x.shape, _sizes(x), torch.empty_like(x)
    programs = cdiv(M, sizes["LINES"]) * cdiv(L, SPAN.value) * cdiv(E, sizes["BE"])
    launch(_convolve, programs, x, x, taps, y, M, L, len(taps), -1 if transposed else 1, **sizes)
    return y


def _sizes(x: Tensor) -> dict[str, int]:
    BE = block(x.shape[2], 16, 64)
    return {"E": x.shape[2], "BE": BE, "LINES": TILE // BE, "num_warps": WARPS}


@triton.jit
def _steps(
    first: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    sign: tl.tensor,
    size: tl.tensor,
    E: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """The rows ``start``, ``start + sign``, ... after ``first``; zero outside 0 to ``size``."""
    rows: tl.tuple = ()
    for i in tl.static_range(COUNT):
        row = start + i * sign
        rows += (load(first + row * E, live & (row >= 0) & (row < size)),)
    return rows


@triton.jit
def _zeros(LINES: tl.constexpr, BE: tl.constexpr) -> tl.tuple:
    totals: tl.tuple = ()
    for _ in tl.static_range(SPAN):
        totals += (tl.zeros((LINES, BE), tl.float32),)
    return totals


@triton.jit(do_not_specialize=["M", "L", "K", "sign"])
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    L: tl.tensor,
    K: tl.tensor,
    sign: tl.tensor,
    E: tl.constexpr,
    BE: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """``y_t = Σ_s k_{sign (t - s)} x_s``. ``taps`` is (K, E), with lag 0 in row K - L."""
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    e, spans = tl.program_id(0) % BLOCKS * BE + tl.arange(0, BE)[None, :], tl.cdiv(L, SPAN)
    t = tl.program_id(0) // BLOCKS % spans * SPAN
    lines = program() // BLOCKS // spans * LINES + tl.arange(0, LINES)[:, None]
    at, live, totals = lines * L * E + e, (lines < M) & (e < E), _zeros(LINES, BE)
    start = tl.where((K == L) & (sign < 0), t, 0)  # A causal kernel has only one side.
    stop = tl.where((K == L) & (sign > 0), t + 1, L)
    for s in range(start, stop, SPAN):
        values = _steps(x + at, live, s, 1, L, E, SPAN)
        k = _steps(taps + e, e < E, K - L + sign * (t - s - SPAN + 1), sign, K, E, 2 * SPAN - 1)
        updated: tl.tuple = ()
        for i in tl.static_range(SPAN):
            total = totals[i]
            for j in tl.static_range(SPAN):
                total += k[i - j + SPAN - 1] * values[j]
            updated += (total,)
        totals = updated
    for i in tl.static_range(SPAN):
        tl.store(y + at + (t + i) * E, totals[i], live & (t + i < L))


@triton.jit(do_not_specialize=["M", "L", "K", "workers"])
def _correlate(
    grad: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    M: tl.tensor,
    L: tl.tensor,
    K: tl.tensor,
    workers: tl.tensor,
    E: tl.constexpr,
    BE: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """``sums`` (workers, E, K) gets each worker's ``Σ_s grad_{s + lag} x_s``."""
    BLOCKS: tl.constexpr = (E + BE - 1) // BE
    e, spans = tl.program_id(0) % BLOCKS * BE + tl.arange(0, BE)[None, :], tl.cdiv(K, SPAN)
    tap, worker = tl.program_id(0) // BLOCKS % spans * SPAN, program() // BLOCKS // spans
    lag, totals = tap - (K - L), _zeros(LINES, BE)
    for first in range(worker * LINES, M, workers.to(tl.int64) * LINES):
        lines = first + tl.arange(0, LINES).to(tl.int64)[:, None]
        at, live = lines * L * E + e, (lines < M) & (e < E)
        for s in range(tl.maximum(-lag - SPAN + 1, 0), tl.minimum(L - lag, L), SPAN):
            values = _steps(x + at, live, s, 1, L, E, SPAN)
            dy = _steps(grad + at, live, s + lag, 1, L, E, 2 * SPAN - 1)
            updated: tl.tuple = ()
            for i in tl.static_range(SPAN):
                total = totals[i]
                for j in tl.static_range(SPAN):
                    total += dy[i + j] * values[j]
                updated += (total,)
            totals = updated
    for i in tl.static_range(SPAN):
        total = tl.sum(totals[i], 0)[None, :]
        tl.store(sums + (worker * E + e) * K + tap + i, total, (e < E) & (tap + i < K))
