"""A whole write and the read after it, networks included, as one CPU kernel in each direction.

An item of work is a tile of 16 cells, which goes through every stage while it is in the cache. So
the state is changed in place at each write, for little more than it costs to read it, and there are
no windows. ``fused`` has the layouts, and makes these two functions differentiable.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from td_core.ops.cpu.kernels import helper, kernel, n_parts, run, scratch
from td_core.ops.cpu.simd import LANES, total
from td_core.ops.depth_window import numba_gain, numba_networks, numba_state
from td_core.ops.depth_window.fused import Sizes
from td_core.ops.depth_window.numba_networks import padded
from td_core.ops.depth_window.numba_tiles import (
    FLOAT,
    VECTOR,
    add_rows,
    get,
    pointer,
    take_over,
    to_lanes,
    to_rows,
)


def write(
    sizes: Sizes, x: Tensor | None, delta: Tensor, weights: Tensor,
    before: Tensor | None, after: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """``x + δ``, the next sublayer's input, and what backward needs.

    The state ``after`` is filled in, and may be ``before``. The first write has no ``x`` and no
    ``before``.
    """
    new_x, y, kept = (delta.new_empty(n) for n in (sizes.stream, sizes.stream, sizes.kept))
    streams = _addresses(sizes.stream, x, delta, new_x, y)
    rest = _addresses(sizes.state, before, after) + _addresses((sizes.weights,), weights)
    run(_write, _parts(sizes), sizes.tiles, streams + rest + (kept.data_ptr(),), _numbers(sizes))
    return new_x, y, kept


def write_backward(
    sizes: Sizes, dy: Tensor, x: Tensor, weights: Tensor, kept: Tensor,
    after: tuple[Tensor | None, ...], before: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of δ and of the weights.

    ``after`` is the gradient of ``x``, the state and its gradient, as they are after the write;
    the last write has the state alone. ``before`` is filled in likewise, and may be ``after``.
    """
    parts = _parts(sizes)
    d_delta, d_weights = torch.empty_like(x), x.new_zeros(parts, sizes.weights)
    streams = _addresses(sizes.stream, dy, x, after[0], before[0], d_delta)
    states = _addresses(sizes.state, *after[1:], *before[1:])
    rest = _addresses((sizes.weights,), weights, d_weights[0]) + _addresses(sizes.kept, kept)
    run(_write_backward, parts, sizes.tiles, streams + states + rest, _numbers(sizes))
    return d_delta, d_weights[0] if parts == 1 else d_weights.sum(0)


def _addresses(shape: tuple[int, ...], *tensors: Tensor | None) -> tuple[int, ...]:
    """Good for as long as the caller holds the tensors. None has the address 0."""
    for x in tensors:
        if x is not None and not (
            x.shape == shape and x.dtype == torch.float32 and x.is_cpu and x.is_contiguous()
        ):
            raise ValueError(f"Expected contiguous float32 {shape}: {x.dtype} {x.shape}.")
    return tuple([0 if x is None else x.data_ptr() for x in tensors])


def _parts(sizes: Sizes) -> int:
    return n_parts(sizes.tiles, sizes.state[0])


def _numbers(sizes: Sizes) -> tuple[int, ...]:
    return (*sizes, sizes.channels, sizes.kept[1])


@helper
def _moved(address: int, offset: int) -> int:
    return address + offset if address else 0


@helper
def _layers(weights: int, d: int, H: int, R: int) -> tuple[int, int, int]:
    """Where the second layer, the biases and the rates start."""
    w2 = weights + FLOAT * 2 * H * d
    return w2, w2 + FLOAT * 2 * R * H, w2 + FLOAT * 2 * (R * H + H + R)


@helper
def _fetch_stride(vectors: int, d: int, H: int) -> int:
    """What spreads a tile's state over the steps of one of the first layer's products."""
    return min(VECTOR, VECTOR * vectors * 4 // (d * H))


@kernel
def _write(part: int, start: int, stop: int, addresses: Any, numbers: Any) -> None:
    x, delta, new_x, y, before, after, weights, kept = addresses
    N, d, G, K, H, T, channels, kept_vectors = numbers
    D, R, group_vectors = d // G, G * (K + 1), channels * K + T
    w2, biases, rates = _layers(weights, d, H, R)

    size = VECTOR * padded(max(2 * H, 2 * R, D, 2 * K + 1))
    memory = scratch((5 * size + FLOAT * padded(2 * H) * padded(d)) // FLOAT)
    hidden = np.int64(memory.ctypes.data)
    slope, raw, column, kappa, turned = _five(hidden + size, size)
    query, scale = kappa + VECTOR * K, kappa + VECTOR * 2 * K
    numba_networks.turn_first_layer(turned, weights, d, H)

    for tile in range(start, stop):
        cells, rows = min(LANES, N - LANES * tile), VECTOR * tile * d
        state, z = VECTOR * tile * G * group_vectors, kept + VECTOR * tile * kept_vectors
        add_rows(new_x + rows, _moved(x, rows), delta + rows, cells * d)
        soon = (before or after) + state, _fetch_stride(G * group_vectors, d, H)
        numba_networks.first_layer(z, new_x + rows, turned, (hidden, slope), (cells, d, H), soon)
        numba_networks.second_layer(raw, hidden, slope, z, w2, biases, H, R)
        take_over(after + state, _moved(before, state), G * group_vectors)
        for g in range(G):
            M = after + state + VECTOR * g * group_vectors
            k, q = raw + VECTOR * g * (K + 1), raw + VECTOR * (R + g * (K + 1))
            u = z + VECTOR * (2 * H + 1 + g * channels)
            P, p = M + VECTOR * channels * K, z + VECTOR * (2 * H + 1 + G * channels + g * K)
            gamma_lam = pointer(rates)[g], pointer(rates)[G + g]
            numba_gain.unit(k, scale, K)
            numba_gain.unit(q, scale, K)
            if T:
                if not before:
                    numba_gain.add_identity(P, K)
                numba_gain.times(p, P, k, K, 1.0)
            numba_gain.gains(kappa, query, k, q, p if T else k, gamma_lam, K)
            if T:
                numba_gain.advance(P, kappa, p, gamma_lam[1], K)

            own, ahead = rows + FLOAT * g * D, rows + VECTOR * (d + g * D)
            streams = (x or delta) + ahead, delta + ahead, new_x + ahead, y + ahead
            to_lanes(column, delta + own, FLOAT * d, cells, D)
            keys, next_u = (k, kappa, query), u + VECTOR * kept_vectors
            numba_state.step(M, column, u, keys, channels, K, (*streams, next_u))
            to_rows(y + own, new_x + own, FLOAT * d, cells, D, column)
    memory[0] = 0  # Numba frees an array after its last use.


@kernel
def _write_backward(part: int, start: int, stop: int, addresses: Any, numbers: Any) -> None:
    dy, x, later, dx, d_delta, after, d_after, before, d_before = addresses[:9]
    weights, d_weights, kept = addresses[9:]
    N, d, G, K, H, T, channels, kept_vectors = numbers
    D, R, group_vectors = d // G, G * (K + 1), channels * K + T
    w2, biases, rates = _layers(weights, d, H, R)
    d_weights += part * (rates + FLOAT * 2 * G - weights)
    dw2, d_biases, _ = _layers(d_weights, d, H, R)

    size, n_sums = VECTOR * padded(max(2 * H + 1, 2 * R, D, 4 * K + 2)), 2 * (H + R + G)
    memory = scratch((7 * size + VECTOR * n_sums) // FLOAT)
    hidden = np.int64(memory.ctypes.data)
    slope, raw, column, kappa, d_raw = _five(hidden + size, size)
    query, dkappa, spare, k_scale, _ = _five(kappa + VECTOR * K, VECTOR * K)
    dz, sums, q_scale = d_raw + size, d_raw + 2 * size, k_scale + VECTOR

    for tile in range(start, stop):
        cells, rows = min(LANES, N - LANES * tile), VECTOR * tile * d
        state, z = VECTOR * tile * G * group_vectors, kept + VECTOR * tile * kept_vectors
        numba_networks.second_layer(raw, hidden, slope, z, w2, biases, H, R)
        take_over(before + state, after + state, G * group_vectors)
        take_over(d_before + state, _moved(d_after, state), G * group_vectors)
        for g in range(G):
            group = state + VECTOR * g * group_vectors
            M, dM = before + group, d_before + group
            k, q = raw + VECTOR * g * (K + 1), raw + VECTOR * (R + g * (K + 1))
            dk, dq = k - raw + d_raw, q - raw + d_raw
            u = z + VECTOR * (2 * H + 1 + g * channels)
            p = z + VECTOR * (2 * H + 1 + G * channels + g * K) if T else k
            gamma_lam = pointer(rates)[g], pointer(rates)[G + g]
            numba_gain.unit(k, k_scale, K)
            numba_gain.unit(q, q_scale, K)
            numba_gain.gains(kappa, query, k, q, p, gamma_lam, K)

            own, ahead = rows + FLOAT * g * D, rows + VECTOR * (d + g * D)
            streams = x + ahead, dx + ahead, dy + ahead, d_delta + ahead
            to_lanes(column, dy + own, FLOAT * d, cells, D)
            keys, d_keys, next_u = (k, kappa, query), (dk, dkappa, dq), u + VECTOR * kept_vectors
            soon = (*streams, next_u)
            numba_state.step_backward(M, dM, column, u, keys, d_keys, channels, K, soon)
            to_rows(d_delta + own, 0, FLOAT * d, cells, D, column)

            P, dP = M + VECTOR * channels * K if T else 0, dM + VECTOR * channels * K
            d_gamma = sums + VECTOR * (2 * (H + R) + g)
            d_rates = d_gamma, d_gamma + VECTOR * G
            numba_gain.gains_backward(
                P, dP, (k, q), (dk, dq), kappa, p, dkappa, spare, gamma_lam, d_rates, K
            )
            numba_gain.unit_backward(dk, k, k_scale, K)
            numba_gain.unit_backward(dq, q, q_scale, K)

        numba_networks.second_layer_backward(dz, d_raw, hidden, slope, w2, dw2, sums, (cells, H, R))
        following, stride = (
            state + VECTOR * G * group_vectors,
            _fetch_stride(G * group_vectors, d, H),
        )
        states = (after + following, stride), (d_before + following, stride)
        numba_networks.first_layer_backward(
            dx + rows, _moved(later, rows), dy + rows, dz, z, x + rows, weights, d_weights,
            (cells, d, H), states,
        )  # fmt: skip
        add_rows(d_delta + rows, d_delta + rows, dx + rows, cells * d)
    for i in range(n_sums):
        pointer(d_biases)[i] = total(get(sums, i))
    memory[0] = 0  # Numba frees an array after its last use.


@helper
def _five(first: int, size: int) -> tuple[int, int, int, int, int]:
    """Blocks of ``size`` bytes, one after the other."""
    return first, first + size, first + 2 * size, first + 3 * size, first + 4 * size
