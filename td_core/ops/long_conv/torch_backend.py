"""A Toeplitz matrix product for short lines, and an FFT for long ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_TOEPLITZ = 128


def run(x: Tensor, kernel: Tensor) -> Tensor:
    M, L, E = x.shape
    if L > LONGEST_TOEPLITZ:
        zero = kernel.shape[1] - L
        return convolve(x.transpose(1, 2), kernel, zero + L)[..., zero:].transpose(1, 2)
    # Flattening copies, in backward too, so the product never meets a strided batch.
    channels_first = x.permute(2, 0, 1).flatten().view(E, M, L)
    y = (channels_first @ toeplitz(kernel, L).mT).flatten().view(E, M, L)
    return y.permute(1, 2, 0).contiguous()


def toeplitz(kernel: Tensor, L: int) -> Tensor:
    """``(..., L, L)`` matrices whose entry ``[t, s]`` is the kernel at lag ``t - s``."""
    steps = torch.arange(L, device=kernel.device)
    lags = (steps[:, None] - steps + L - 1).flatten()
    two_sided = F.pad(kernel, (2 * L - 1 - kernel.shape[-1], 0))
    return two_sided.index_select(-1, lags).unflatten(-1, (L, L))


def convolve(a: Tensor, b: Tensor, n_terms: int) -> Tensor:
    """The first ``n_terms`` of the full convolution along the last dimension, by FFT."""
    size = 1
    while size < max(a.shape[-1] + b.shape[-1] - 1, n_terms):
        size *= 2
    return torch.fft.irfft(torch.fft.rfft(a, size) * torch.fft.rfft(b, size), size)[..., :n_terms]
